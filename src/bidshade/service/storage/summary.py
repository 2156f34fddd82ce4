"""LearnerSummary: the aggregated results and each exchange's feedback health. The leader writes it; all read it.

These records are part of the stored format. Arrays are stored as raw bytes. Prices are in ticks.
"""

from collections.abc import Iterable
from typing import Any, get_type_hints

import msgspec
import numpy as np
from msgspec import Struct, field
from msgspec.structs import astuple

from bidshade.core.jit import kernel
from bidshade.feedback.delays import DELAY_CLASS_BOUNDS, DELAY_HISTOGRAM
from bidshade.feedback.outage import OUTAGE_FIELDS
from bidshade.routing.path_sums import Strata
from bidshade.service.ids import SERIES_SHIFT
from bidshade.service.storage.records import TrafficSplit, decode
from bidshade.service.storage.store import STORE_VERSION
from bidshade.shading.bids import BidContext

OTHER_EXCHANGES = "(other)"  # the shared name of all entries beyond the limit of a NameIndex
FEEDBACK_STATUSES = ("waiting", "ok", "never heard", "stopped")
FEEDBACK_WAITING, FEEDBACK_OK, FEEDBACK_NEVER_RECEIVED, FEEDBACK_STOPPED = range(len(FEEDBACK_STATUSES))


class AuctionAggregates(Struct, array_like=True, gc=False):
    """Counts and sums over a set of auctions. A `*_squared` field is a sum of squares, for variances."""

    auction_count: int = 0
    bid_count: int = 0
    bid: float = 0.0
    bid_squared: float = 0.0
    would_bid: float = 0.0  # the policy's bids in shadow mode
    win_count: int = 0
    loss_count: int = 0
    recorded_win_count: int = 0  # wins whose spend is recorded; the price, spend and surplus sums cover these
    price: float = 0.0  # the prices paid
    price_squared: float = 0.0
    spend: float = 0.0  # `price` times the quantity
    surplus: float = 0.0
    surplus_squared: float = 0.0
    value_squared: float = 0.0
    expected_clicks: float = 0.0
    click_count: int = 0
    conversion_count: int = 0
    unknown_count: int = 0  # auctions whose result is unknown, as during a feedback outage
    spend_squared: float = 0.0

    @property
    def known_count(self) -> int:
        return self.auction_count - self.unknown_count


def sum_aggregates(aggregates: Iterable[AuctionAggregates]) -> AuctionAggregates:
    return AuctionAggregates(*map(sum, zip(*map(astuple, aggregates), strict=True)))


# From high bits to low, a key holds the split's 1-based index in ServiceResults.splits, the outlier bit and the arm id.
# Split index 0 means that the split is unknown.
AggregatesByKey = dict[int, AuctionAggregates]
SPLIT_SHIFT, OUTLIER_KEY_BIT, ARM_MASK = 9, 256, 255

# A bid counts in at most one segment of each kind. A segment's number is, respectively, the UTC day, the placement's
# CRC, the index in LearnerSummary.exchanges, the campaign id, or the index in ServiceResults.unbudgeted_campaigns.
DAY_SEGMENT, PLACEMENT_SEGMENT, EXCHANGE_SEGMENT, CAMPAIGN_SEGMENT, UNBUDGETED_SEGMENT = range(5)
OTHER_PLACEMENTS = 1 << 32  # the segment number of all untracked placements; no CRC-32 has this value
KIND_SHIFT, SEGMENT_SHIFT = 60, 27
AGGREGATES_DTYPE = np.dtype([("key", int), *get_type_hints(AuctionAggregates).items()], align=True)


@kernel
def compute_segment_key(kind: int, segment: int) -> int:
    """Return the high bits of an AGGREGATES_DTYPE key. The low bits are an AggregatesByKey key."""
    return kind << KIND_SHIFT | segment << SEGMENT_SHIFT


# One exchange's feedback statistics. Times are journal times unless noted, and `recent_*` counts decay exponentially.
EXCHANGE_HEALTH_DTYPE = np.dtype(
    [
        ("status", int),  # an index in FEEDBACK_STATUSES
        ("bid_count", int),
        ("notice_count", int),
        ("late_win_count", int),  # wins that arrived after the attribution timeout
        ("unlearned_count", int),  # bids that were excluded from training because their result is unknown
        ("first_notified_bid_time", int),  # the timestamp of the earliest bid that received a notice
        ("last_served_time", float),
        *OUTAGE_FIELDS,
        ("recent_win_count", float),
        ("recent_billed_count", float),
        ("last_expired_time", float),  # when a win last arrived after the notice TTL
        ("last_notice_time", float),
        ("last_unknown_time", float),  # when a result was last marked unknown
        ("consecutive_unbilled_count", int),  # consecutive wins with no billing notice
        ("unbilled_fraction", float),  # of recent wins, on an exchange that sends billing notices
        # Decayed count, sum of bids and sum of prices of budgeted wins whose notice had an unauthenticated price.
        *((name, float) for name in ("untrusted_count", "untrusted_bid_sum", "untrusted_price_sum")),
        ("late_win_fraction", float),  # of recent wins, those that arrived after the attribution timeout
        ("delay_counts", int, len(DELAY_CLASS_BOUNDS)),  # of all wins, by delay class
        ("delay_sum", float),  # in seconds
    ],
    align=True,
)

# The distribution of win notice delays for one exchange and delay class.
EXCHANGE_DELAYS_DTYPE = np.dtype(
    [
        ("key", int),
        ("exchange_index", int),
        ("first_bid_time", float),  # in journal time
        ("histogram", DELAY_HISTOGRAM),
        ("timeout_increase_time", float),  # when the measured delay last increased, given enough served wins
        ("previous_timeout_seconds", float),  # the attribution timeout before that increase
    ],
    align=True,
)

# A placement with separate aggregates. `admission_number` distinguishes it from an earlier admission of the same
# placement, whose bids now count under OTHER_PLACEMENTS. `name_update_time` limits updates of its PlacementSample.
TRACKED_PLACEMENT_DTYPE = np.dtype([("key", int), ("admission_number", int), ("name_update_time", int)], align=True)

# The running mean of the logarithm of auction values, for outlier detection.
TYPICAL_VALUE_DTYPE = np.dtype([("sample_count", int), ("mean_log_value", float)], align=True)


def _create_records_field(dtype: np.dtype[Any], count: int = 0) -> Any:
    return field(default_factory=lambda: np.zeros(count, dtype))


class PlacementSample(Struct, array_like=True):
    name: str | None = None  # None until a bid event for the placement arrives
    recent_context: BidContext | None = None  # of a recent bid, for plotting the win curve


class SplitPeriod(Struct, array_like=True):
    """A traffic split and the holdout traffic that ran under it."""

    split: TrafficSplit
    first_time: int = 0  # the timestamps of the first and last holdout auctions
    last_time: int = 0
    holdout_count: int = 0
    current_bid_count: int = 0  # holdout auctions that had a `current_bid`


class ServiceResults(Struct):
    """The aggregates of all auctions, and the tables that their keys refer to."""

    aggregates: Any = _create_records_field(AGGREGATES_DTYPE)
    placements: dict[int, PlacementSample] = {}  # by CRC of the name
    tracked_placements: Any = _create_records_field(TRACKED_PLACEMENT_DTYPE)
    merge_count: int = 0  # how often low-traffic placements have been merged into OTHER_PLACEMENTS
    unbudgeted_campaigns: list[str] = []  # indices into this list and into `splits` are 1-based
    splits: list[SplitPeriod] = []
    split_indices: dict[int, int] = {}  # the index in `splits`, by the EPOCH_PHASE_MASK bits of a serial
    paths: dict[str, dict[str, Strata]] = {}  # by domain and exchange
    typical_value: Any = _create_records_field(TYPICAL_VALUE_DTYPE, 1)


class DeploymentResult(Struct, array_like=True):
    id: str
    time: float
    outcome_count: int  # the number of outcomes that the deployed model was trained on
    error: str | None = None


class HistoryPoint(Struct, array_like=True, gc=False):
    """Cumulative totals at `time`."""

    time: float
    auction_count: int
    win_count: int
    spend: float
    saving: float | None
    margin: float | None


class LearnerSummary(Struct):
    """The results and feedback health that bidders and reports read. Times are journal times unless noted."""

    version: int = STORE_VERSION
    results: ServiceResults = field(default_factory=ServiceResults)
    exchanges: list[str] = []  # an exchange index is a 1-based index into this list
    health: Any = _create_records_field(EXCHANGE_HEALTH_DTYPE)  # one record for each of `exchanges`
    delays: Any = _create_records_field(EXCHANGE_DELAYS_DTYPE)
    event_counts: dict[str, int] = {}
    pending_count: int = 0
    probed_exchanges: set[str] = field(default_factory=set)  # those that get some higher bids, to test for an outage
    delay_classes: dict[str, int] = {}  # of the exchanges whose wins arrive too late for the configured notice TTL
    guarded_arms: dict[int, tuple[int, float]] = {}  # (trial, time) by id, for the arms that the guard has stopped
    max_explore_fraction: float = 1.0  # the largest fraction of bids that can explore within `explore_cost`
    journal_time: float = 0.0  # rounded down; see JournalClock
    # For each of `event_counts`: (time of the last increment, count since the last idle RECENT_WINDOW_SECONDS).
    recent_counts: dict[str, tuple[float, float]] = {}
    # (time, seconds) of the last large difference between a process's clock and the store's.
    clock_skew: tuple[float, float] = (0.0, 0.0)
    # For each series of serials, the highest serial and bid timestamp that the ledger has pruned.
    pruning_watermarks: dict[int, tuple[int, int]] = {}
    deployments: dict[str, DeploymentResult] = {}  # the latest, by arm name
    # By arm id, over a sample of bids: (bid count, predicted win count, actual win count).
    predictions: dict[int, tuple[int, float, int]] = {}
    # By exchange, the moving average of ln(submitted price / bid), and its sample count.
    submitted_price_ratios: dict[str, tuple[float, int]] = {}
    history: dict[int, list[HistoryPoint]] = {}  # keyed by the interval between points, in seconds

    def is_pruned(self, serial: int, timestamp: int) -> bool:
        """Return whether the ledger has pruned a bid, so that duplicates of its notices cannot be detected."""
        last_serial, last_timestamp = self.pruning_watermarks.get(serial >> SERIES_SHIFT, (-1, 0))
        return serial <= last_serial and timestamp <= last_timestamp

    def get_exchange_health(self) -> list[tuple[str, Any]]:
        """Return each exchange's name with a copy of its EXCHANGE_HEALTH_DTYPE record."""
        return [*zip(self.exchanges, self.health.copy().view(np.recarray), strict=True)]

    def get_max_delays(self) -> list[float]:
        """Return each exchange's measured notice delay in seconds, as the maximum over its delay classes."""
        max_delays = np.zeros(len(self.exchanges))
        np.maximum.at(max_delays, self.delays["exchange_index"] - 1, self.delays["histogram"]["measured_delay"])
        return max_delays.tolist()


encode_summary = msgspec.msgpack.Encoder(enc_hook=lambda array: array.view(np.uint8).data).encode


def decode_summary(data: bytes) -> LearnerSummary:
    summary = decode(data, type=LearnerSummary)
    results = summary.results
    results.aggregates = np.frombuffer(results.aggregates, AGGREGATES_DTYPE)
    results.tracked_placements = np.frombuffer(results.tracked_placements, TRACKED_PLACEMENT_DTYPE)
    results.typical_value = np.frombuffer(results.typical_value, TYPICAL_VALUE_DTYPE, 1).copy()
    summary.health = np.frombuffer(summary.health, EXCHANGE_HEALTH_DTYPE, len(summary.exchanges))
    summary.delays = np.frombuffer(summary.delays, EXCHANGE_DELAYS_DTYPE)
    return summary
