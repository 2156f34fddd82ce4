"""One campaign's bids on one exchange, summed in time buckets that are merged as they age.

`exchange` is an EXCHANGE_SPEND record, whose buckets are in time order. `first` and `stop` are bucket indices that
bound a half-open range.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from bidshade.core.jit import kernel, outlined_kernel
from bidshade.feedback.delays import DELAY_HISTOGRAM, get_timeout

MAX_BUCKET_COUNT = 48
PERIOD_SLOT_COUNT = 4  # periods retained at once, for late wins and outlying timestamps
# Added to a pair's relative width, so that a merge crosses a step boundary late, and a period boundary last.
_STEP_BOUNDARY_PENALTY, _PERIOD_BOUNDARY_PENALTY = 1e3, 1e6


class BucketTotals(NamedTuple):
    """Sums over the bids of one or more buckets. Money is in ticks."""

    bid_count: float
    win_count: float
    loss_count: float
    bid_sum: float
    squared_bid_sum: float
    value_sum: float
    won_sum: float  # the bid prices of the wins
    lost_sum: float  # the bid prices of the reported losses
    cost: float  # the confirmed cost of the wins
    # Confirmed plus assumed wins, and their cost. A BUCKET stores 0 in both if no wins are assumed.
    assumed_win_count: float
    assumed_cost: float


# `start` and `end` are the times of the first and last bid. `is_step` is 1 if the assumed wins come from a baseline.
BUCKET = np.dtype([(name, "f8") for name in ("start", "end", "period_index", "is_step", *BucketTotals._fields)])

EXCHANGE_SPEND = np.dtype(
    [
        ("key", "u8"),  # identifies the exchange
        ("win_delays", DELAY_HISTOGRAM), ("loss_delays", DELAY_HISTOGRAM),
        # By period slot: the confirmed cost, and the last billing report's cost and `until`. `reconciled_until` is
        # `report_time`, capped at the time when the report was applied.
        ("confirmed", "i8", PERIOD_SLOT_COUNT), ("report_cost", "i8", PERIOD_SLOT_COUNT),
        ("report_time", "f8", PERIOD_SLOT_COUNT), ("reconciled_until", "f8", PERIOD_SLOT_COUNT),
        # Computed at each refresh; see estimator.py. `paid_ratio` is the wins' cost divided by their bid prices, and
        # `unconfirmed` is the current period's estimated plus assumed spend.
        *((name, "f8") for name in ("timeout_seconds", "cost_ratio", "paid_ratio", "mature_win_count")),
        ("unconfirmed", "f8"), ("upward_coefficient", "f8"), ("downward_coefficient", "f8"),
        # The time of the last `check_notices`, the sum of bids since then, and the interval of bid times in which
        # loss notices were complete.
        *((name, "f8") for name in ("check_time", "unchecked_bid_sum", "complete_start", "complete_end")),
        # The start of the current step (else infinity), and the earliest bid time that a baseline may include.
        ("step_start", "f8"), ("baseline_start", "f8"),
        ("are_losses_complete", "?"), ("is_step_confirmed", "?"), ("is_missing_wins", "?"),
        ("bucket_count", "i8"), ("buckets", BUCKET, MAX_BUCKET_COUNT),
    ],
    align=True,
)  # fmt: skip


@kernel
def get_open_count(totals: Any) -> float:
    return max(totals.bid_count - totals.win_count - totals.loss_count, 0.0)


@kernel
def get_open_sum(totals: Any) -> float:
    return max(totals.bid_sum - totals.won_sum - totals.lost_sum, 0.0)


@kernel
def get_bid_level(totals: Any) -> float:
    """Return the sum of bids divided by the sum of values, or 1 if both are 0."""
    return (totals.bid_sum + 1e-9) / (totals.value_sum + 1e-9)


@kernel
def get_loss_timeout(exchange: Any) -> float:
    """Return the age in seconds after which a bid's loss notice is no longer expected.

    The usual timeout is doubled: losses far outnumber wins, so even a few late ones would inflate the inferred wins.
    """
    return 2.0 * get_timeout(exchange.loss_delays)


@outlined_kernel
def sum_buckets(exchange: Any, first: int, stop: int) -> BucketTotals:
    """Sum the buckets in [first, stop). A bucket without assumed wins adds its confirmed ones to `assumed_*`."""
    bids = wins = losses = bid_sum = squares = value_sum = won_sum = lost_sum = cost = all_wins = all_cost = 0.0
    for index in range(first, stop):
        bucket = exchange.buckets[index]
        bids, wins, losses = bids + bucket.bid_count, wins + bucket.win_count, losses + bucket.loss_count
        bid_sum, squares = bid_sum + bucket.bid_sum, squares + bucket.squared_bid_sum
        value_sum, won_sum, lost_sum = (
            value_sum + bucket.value_sum,
            won_sum + bucket.won_sum,
            lost_sum + bucket.lost_sum,
        )
        cost += bucket.cost
        all_wins += bucket.assumed_win_count or bucket.win_count
        all_cost += bucket.assumed_cost or bucket.cost
    return BucketTotals(bids, wins, losses, bid_sum, squares, value_sum, won_sum, lost_sum, cost, all_wins, all_cost)


@kernel
def count_buckets_before(exchange: Any, time: float) -> int:
    """Return the number of leading buckets whose last bid was before `time`."""
    count = exchange.bucket_count
    while count and exchange.buckets[count - 1].end >= time:
        count -= 1
    return count


@kernel
def find_window_start(exchange: Any, stop: int, win_count: float) -> int:
    """Return the largest `first` for which [first, stop) has `win_count` confirmed or assumed wins, or 0."""
    while stop and win_count > 0:
        stop -= 1
        win_count -= exchange.buckets[stop].assumed_win_count or exchange.buckets[stop].win_count
    return stop


@kernel
def set_assumed_spend(bucket: Any, win_count: float, cost: float, is_step: bool) -> None:
    bucket.assumed_win_count, bucket.assumed_cost, bucket.is_step = win_count, cost, is_step


@kernel
def release_assumed_spend(exchange: Any, first: int, stop: int) -> None:
    for index in range(first, stop):
        set_assumed_spend(exchange.buckets[index], 0.0, 0.0, False)


@kernel
def get_overlap(bucket: Any, start: float, end: float) -> float:
    """Return the fraction of the bucket's bids in the time interval [start, end), assuming even spacing."""
    if bucket.end < start or bucket.start >= end:
        return 0.0
    if bucket.start >= start and bucket.end < end:
        return 1.0
    spacing = (bucket.end - bucket.start) / max(bucket.bid_count - 1, 1.0)
    first, stop = np.ceil((start - bucket.start) / spacing), np.ceil((end - bucket.start) / spacing)
    return max(min(stop, bucket.bid_count) - max(first, 0.0), 0.0) / bucket.bid_count


@kernel
def find_bucket(exchange: Any, time: float) -> int:
    """Return the index of the last bucket that starts at or before `time`, or -1."""
    index = exchange.bucket_count - 1
    while index >= 0 and exchange.buckets[index].start > time:
        index -= 1
    return index


@outlined_kernel
def insert_bucket(exchange: Any, time: float, period_index: int, min_age: float) -> int:
    """Insert an empty bucket at `time`, merging two others if the array is full, and return its index."""
    if exchange.bucket_count == MAX_BUCKET_COUNT:
        _merge_buckets(exchange, time, period_index, min_age)
    index = find_bucket(exchange, time) + 1
    if index and exchange.buckets[index - 1].end >= time:  # the merged bucket already covers `time`
        return index - 1
    for shifted_index in range(exchange.bucket_count, index, -1):
        exchange.buckets[shifted_index] = exchange.buckets[shifted_index - 1]
    exchange.bucket_count += 1
    exchange.buckets[index] = _EMPTY_BUCKETS[0]
    bucket = exchange.buckets[index]
    bucket.start, bucket.end, bucket.period_index = time, time, period_index
    return index


_EMPTY_BUCKETS = np.zeros(1, BUCKET)


@kernel
def _merge_buckets(exchange: Any, now: float, period_index: int, min_age: float) -> None:
    """Merge the adjacent pair with the smallest width / (age + `min_age`).

    Widths thus grow with age, and are about equal among the buckets younger than `min_age` seconds.
    """
    buckets, best_index, best_width = exchange.buckets, 0, math.inf
    for index in range(MAX_BUCKET_COUNT - 1):
        older, newer = buckets[index], buckets[index + 1]
        width = (newer.end - older.start) / (abs(now - newer.end) + min_age)
        is_retained = newer.period_index > period_index - PERIOD_SLOT_COUNT
        width += _PERIOD_BOUNDARY_PENALTY * (is_retained and older.period_index != newer.period_index)
        is_step_boundary = (is_retained and older.is_step != newer.is_step) or newer.start == exchange.step_start
        width += _STEP_BOUNDARY_PENALTY * is_step_boundary
        if width < best_width:
            best_index, best_width = index, width
    totals = sum_buckets(exchange, best_index, best_index + 2)
    merged, newer = buckets[best_index], buckets[best_index + 1]
    has_assumed_wins = merged.assumed_cost > 0 or newer.assumed_cost > 0
    merged.end, merged.is_step = newer.end, max(merged.is_step, newer.is_step)
    merged.bid_count, merged.win_count, merged.loss_count = totals[:3]
    merged.bid_sum, merged.squared_bid_sum, merged.value_sum = totals[3:6]
    merged.won_sum, merged.lost_sum, merged.cost = totals[6:9]
    merged.assumed_win_count = totals.assumed_win_count * has_assumed_wins
    merged.assumed_cost = totals.assumed_cost * has_assumed_wins
    exchange.bucket_count -= 1
    for index in range(best_index + 1, exchange.bucket_count):
        buckets[index] = buckets[index + 1]
