"""Queries on the stored aggregates by segment: a day, an exchange, a campaign or a placement.

A `kind` parameter is one of the `*_SEGMENT` constants. `storage/summary.py` defines the bit layout of the keys.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidshade.service.storage.summary import (
    DAY_SEGMENT,
    KIND_SHIFT,
    OTHER_PLACEMENTS,
    PLACEMENT_SEGMENT,
    SEGMENT_SHIFT,
    SPLIT_SHIFT,
    AggregatesByKey,
    AuctionAggregates,
    PlacementSample,
    ServiceResults,
    compute_segment_key,
    sum_aggregates,
)


def get_row_segments(rows: NDArray[Any], kind: int) -> NDArray[np.int64]:
    """Return the segment number of each row, or -1 for a row that is not of `kind`."""
    keys = rows["key"]
    return np.where(keys >> KIND_SHIFT == kind, keys - compute_segment_key(kind, 0) >> SEGMENT_SHIFT, -1)


def count_auctions_by_segment(results: ServiceResults, kind: int) -> dict[int, int]:
    segments, inverse = np.unique(get_row_segments(results.aggregates, kind), return_inverse=True)
    counts = np.bincount(inverse, results.aggregates["auction_count"]).astype(np.int64)
    return dict(zip(segments[segments >= 0].tolist(), counts[segments >= 0].tolist(), strict=True))


def group_sums_by_segment(
    results: ServiceResults, kind: int, only_segment: int | None = None
) -> dict[int, AggregatesByKey]:
    """Return the aggregates of every segment of `kind`, or of `only_segment`, keyed without the segment bits."""
    segments = get_row_segments(results.aggregates, kind)
    row_mask = segments >= 0 if only_segment is None else segments == only_segment
    groups: dict[int, AggregatesByKey] = {}
    for segment, (key, *sums) in zip(segments[row_mask].tolist(), results.aggregates[row_mask].tolist(), strict=True):
        groups.setdefault(segment, {})[key % (1 << SEGMENT_SHIFT)] = AuctionAggregates(*sums)
    return groups


def get_segment_sums(results: ServiceResults, kind: int, segment: int) -> AggregatesByKey:
    return group_sums_by_segment(results, kind, segment).get(segment, {})


def merge_arm_sums(groups: Iterable[AggregatesByKey], mask: int = -1) -> AggregatesByKey:
    """Add together the aggregates whose keys are equal in the bits of `mask` (all bits by default)."""
    addends_by_key = defaultdict(list)
    for arm_sums in groups:
        for key, sums in arm_sums.items():
            addends_by_key[key & mask].append(sums)
    return {key: sum_aggregates(addends) for key, addends in addends_by_key.items()}


def merge_daily_sums(results: ServiceResults) -> AggregatesByKey:
    """Merge the aggregates of all days. Those with no traffic split get -day as their split, making each a stratum."""
    return merge_arm_sums(
        {key if key >> SPLIT_SHIFT else key | -day << SPLIT_SHIFT: sums for key, sums in arm_sums.items()}
        for day, arm_sums in group_sums_by_segment(results, DAY_SEGMENT).items()
    )


def list_busiest_placements(results: ServiceResults, search: str = "") -> list[tuple[int, PlacementSample]]:
    """Return (segment, sample) for placements whose name contains `search`, by descending auction count."""
    substring, auction_counts = search.casefold(), count_auctions_by_segment(results, PLACEMENT_SEGMENT)
    matches = {
        crc: sample
        for crc, sample in results.placements.items()
        if sample.name is not None and substring in sample.name.casefold()
    }
    if OTHER_PLACEMENTS in auction_counts and not search:
        matches[OTHER_PLACEMENTS] = PlacementSample("(other)")
    return sorted(matches.items(), key=lambda pair: -auction_counts.get(pair[0], 0))
