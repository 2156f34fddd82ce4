"""Running aggregates for each arm and stratum, segmented by day, placement, exchange and campaign."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bidshade.core.jit import kernel
from bidshade.core.timestamps import SECONDS_PER_DAY
from bidshade.service.ids import EPOCH_COUNT, EPOCH_PHASE_MASK, EPOCH_SHIFT, PHASE_COUNT, extract_epoch_and_phase
from bidshade.service.learning.events import KernelPayload
from bidshade.service.learning.hash_table import (
    MISSING_ROW,
    HashTableArrays,
    RecordHashTable,
    find_row,
    get_or_create_row,
)
from bidshade.service.learning.name_index import NameIndex
from bidshade.service.reporting.segments import count_auctions_by_segment, get_row_segments
from bidshade.service.storage.records import ADMISSION_SHIFT, IS_OUTLIER, BidEvent, BidTokenPayload, TrafficSplit
from bidshade.service.storage.summary import (
    AGGREGATES_DTYPE,
    CAMPAIGN_SEGMENT,
    DAY_SEGMENT,
    EXCHANGE_SEGMENT,
    OTHER_PLACEMENTS,
    OUTLIER_KEY_BIT,
    PLACEMENT_SEGMENT,
    SEGMENT_SHIFT,
    SPLIT_SHIFT,
    UNBUDGETED_SEGMENT,
    AuctionAggregates,
    PlacementSample,
    ServiceResults,
    SplitPeriod,
    compute_segment_key,
)

MAX_PLACEMENT_COUNT, MAX_CAMPAIGN_COUNT = 1_000, 1_000
SEGMENTS_PER_BID = 4
_OUTLIER_LOG_RATIO = math.log(50)  # a value above 50 times the geometric mean is an outlier
_MIN_VALUE_SAMPLE_COUNT, _MAX_VALUE_SAMPLE_COUNT = 10, 10_000  # at the maximum, the mean becomes a moving average
_NOT_ADMITTED = 127  # the largest admission number that fits in the state flags


class AggregationArrays(NamedTuple):
    """The state of a ResultAggregator, as kernels take it."""

    aggregates: HashTableArrays
    placements: HashTableArrays  # the tracked placements, which have separate aggregates
    split_indices: NDArray[np.int32]  # ServiceResults.split_indices, indexed by `extract_epoch_and_phase`
    typical_value: NDArray[Any]
    admission_number: int  # assigned to newly tracked placements


class ResultAggregator:
    """Maintains `results`, and the hash tables through which kernels update it."""

    def __init__(self, results: ServiceResults) -> None:
        self._results, self._aggregates = results, RecordHashTable(results.aggregates)
        self.campaign_indices = NameIndex(results.unbudgeted_campaigns, MAX_CAMPAIGN_COUNT)
        self._index_by_split = {period.split: index for index, period in enumerate(results.splits, start=1)}
        self._split_indices = np.zeros(EPOCH_COUNT * PHASE_COUNT, np.int32)
        for phase, index in results.split_indices.items():
            self._split_indices[extract_epoch_and_phase(phase)] = index
        self._placements = RecordHashTable(results.tracked_placements, MAX_PLACEMENT_COUNT)

    def reserve_capacity(self, bid_count: int) -> AggregationArrays:
        """Return arrays with capacity for `bid_count` more bids. Call `update_results` after the kernel has run."""
        self._aggregates.reserve_capacity(SEGMENTS_PER_BID * bid_count)
        results, placements = self._results, self._placements.arrays
        admission_number = results.merge_count % (_NOT_ADMITTED - 1) + 1
        return AggregationArrays(
            self._aggregates.arrays, placements, self._split_indices, results.typical_value, admission_number
        )

    def update_results(self) -> None:
        self._results.aggregates, self._results.tracked_placements = self._aggregates.rows, self._placements.rows

    def record_splits(self, splits: Mapping[int, TrafficSplit]) -> None:
        """Register the split of each phase. `splits` is keyed by the EPOCH_PHASE_MASK bits of a serial."""
        for phase, split in splits.items():
            if (index := self._index_by_split.get(split)) is None:
                self._results.splits.append(SplitPeriod(split))
                index = self._index_by_split[split] = len(self._results.splits)
            if self._results.split_indices.get(phase) != index:
                self._results.split_indices[phase] = self._split_indices[extract_epoch_and_phase(phase)] = index

    def record_holdout(self, payload: BidTokenPayload, has_current_bid: bool) -> None:
        if index := self._results.split_indices.get(payload.serial_and_currency & EPOCH_PHASE_MASK):
            period = self._results.splits[index - 1]
            period.first_time, period.last_time = period.first_time or payload.timestamp, payload.timestamp
            period.holdout_count += 1
            period.current_bid_count += has_current_bid

    def record_placement_name(self, payload: BidTokenPayload, bid: BidEvent) -> None:
        sample = self._results.placements.setdefault(payload.placement_crc, PlacementSample())
        sample.name = bid.placement
        if bid.price and bid.context:
            sample.recent_context = bid.context

    def retain_epochs(self, process_epochs: Iterable[int]) -> None:
        """Drop the split indices of all processes except those in `process_epochs`."""
        epochs, split_indices = {epoch % EPOCH_COUNT for epoch in process_epochs}, self._results.split_indices
        for phase in [phase for phase in split_indices if phase >> EPOCH_SHIFT not in epochs]:
            del split_indices[phase]
            self._split_indices[extract_epoch_and_phase(phase)] = 0

    def merge_low_traffic_placements(self) -> None:
        """Merge the tenth of the tracked placements with the fewest auctions into OTHER_PLACEMENTS.

        This happens only if the table is full and untracked placements have traffic, so that a busy one can get a row.
        """
        if len(self._placements.rows) < MAX_PLACEMENT_COUNT:
            return
        auction_counts = count_auctions_by_segment(self._results, PLACEMENT_SEGMENT)
        if auction_counts.pop(OTHER_PLACEMENTS, None) is None:
            return
        evicted_crcs = sorted(auction_counts, key=auction_counts.__getitem__)[: MAX_PLACEMENT_COUNT // 10]
        rows = self._aggregates.rows
        is_merged = np.isin(get_row_segments(rows, PLACEMENT_SEGMENT), [*evicted_crcs, OTHER_PLACEMENTS])
        keys, indices = np.unique(rows["key"][is_merged] % (1 << SEGMENT_SHIFT), return_inverse=True)
        merged_rows = np.zeros(len(keys), AGGREGATES_DTYPE)
        merged_rows["key"] = keys | compute_segment_key(PLACEMENT_SEGMENT, OTHER_PLACEMENTS)
        for name in AuctionAggregates.__struct_fields__:
            np.add.at(merged_rows[name], indices, rows[name][is_merged])
        self._aggregates.replace_rows(np.concatenate((rows[~is_merged], merged_rows)))
        for crc in evicted_crcs:
            self._results.placements.pop(crc, None)
        tracked_rows = self._placements.rows
        self._placements.replace_rows(tracked_rows[~np.isin(tracked_rows["key"], evicted_crcs)], MAX_PLACEMENT_COUNT)
        self._results.merge_count += 1
        self.update_results()


@kernel
def classify_value_outlier(arrays: AggregationArrays, payload: KernelPayload) -> bool:
    """Update the mean log value, and return whether this auction's value is an outlier.

    Outliers form a separate stratum, so that one auction cannot dominate a comparison. The value is fixed before the
    arm is drawn, so the stratification is unbiased.
    """
    if payload.value_ticks * payload.quantity <= 0:
        return False
    statistics = arrays.typical_value[0]
    log_ratio = math.log(payload.value_ticks * payload.quantity) - statistics.mean_log_value
    statistics.sample_count += statistics.sample_count < _MAX_VALUE_SAMPLE_COUNT
    statistics.mean_log_value += log_ratio / statistics.sample_count
    return log_ratio > _OUTLIER_LOG_RATIO and statistics.sample_count > _MIN_VALUE_SAMPLE_COUNT


@kernel
def admit_placement(arrays: AggregationArrays, payload: KernelPayload) -> int:
    """Track the bid's placement if the table has capacity. Return its admission number, or _NOT_ADMITTED."""
    placements = arrays.placements
    row = find_row(placements, payload.placement_crc)
    if row == MISSING_ROW and placements.row_count[0] < MAX_PLACEMENT_COUNT:
        row = get_or_create_row(placements, payload.placement_crc)
        placements.rows[row].admission_number = arrays.admission_number
    return _NOT_ADMITTED if row == MISSING_ROW else placements.rows[row].admission_number


@kernel
def get_segment_rows(
    arrays: AggregationArrays, payload: KernelPayload, flags: int, exchange_index: int, unbudgeted_index: int
) -> tuple[int, int, int, int]:
    """Return the aggregate rows of a bid's day, placement, exchange and campaign, creating them as needed.

    `exchange_index` and `unbudgeted_index` are 1-based, or 0 for none. An absent segment's row is MISSING_ROW.
    """
    table, placements = arrays.aggregates, arrays.placements
    split_index = arrays.split_indices[extract_epoch_and_phase(payload.serial)]
    key = split_index << SPLIT_SHIFT | bool(flags & IS_OUTLIER) * OUTLIER_KEY_BIT | payload.arm_id
    row = find_row(placements, payload.placement_crc)
    # `flags` is 0 for a click that arrives after its bid was pruned.
    is_tracked = row != MISSING_ROW and (not flags or placements.rows[row].admission_number == flags >> ADMISSION_SHIFT)
    placement = payload.placement_crc if is_tracked else OTHER_PLACEMENTS
    campaign_key = (
        compute_segment_key(CAMPAIGN_SEGMENT, payload.campaign_id)
        if payload.campaign_id
        else compute_segment_key(UNBUDGETED_SEGMENT, unbudgeted_index)
    )
    exchange_key = compute_segment_key(EXCHANGE_SEGMENT, exchange_index)
    return (
        get_or_create_row(table, compute_segment_key(DAY_SEGMENT, payload.timestamp // SECONDS_PER_DAY) | key),
        get_or_create_row(table, compute_segment_key(PLACEMENT_SEGMENT, placement) | key),
        get_or_create_row(table, exchange_key | key) if exchange_index else MISSING_ROW,
        get_or_create_row(table, campaign_key | key) if payload.campaign_id or unbudgeted_index else MISSING_ROW,
    )


@kernel
def acquire_name_update(arrays: AggregationArrays, payload: KernelPayload, has_sample: bool) -> bool:
    """Return whether to update the placement's PlacementSample: at its first bid, then at most once a second.

    `has_sample` is whether the bid has a price and a context to store.
    """
    row = find_row(arrays.placements, payload.placement_crc)
    if row == MISSING_ROW:
        return False
    placement = arrays.placements.rows[row]
    is_due = not placement.name_update_time or (has_sample and placement.name_update_time != payload.timestamp)
    if is_due:
        placement.name_update_time = payload.timestamp if has_sample else 1
    return is_due
