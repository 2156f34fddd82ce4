"""Estimation of what an exchange will bill beyond its confirmed wins. `exchange` is an EXCHANGE_SPEND record.

A market that became more expensive and win notices that became late look the same until the notices arrive. The
estimator does not try to distinguish them. It charges recent bids at the highest cost ratio that the data supports:

1. `update_timeout`: a bucket is mature once its bids are older than the exchange's timeout, about 1.2 times the 98th
   percentile of its win delays. A mature bucket costs what was confirmed, plus any assumed spend.
2. `update_cost_ratio`: the recent buckets are grouped into windows, and each window gives a cost ratio, its cost
   divided by its sum of bids. Late wins can only raise a ratio, so each is a lower bound, and the maximum is used.
3. `get_cost_ratio`: higher bids win more often, so the ratios are scaled to the bid level of the bids being estimated.
4. `estimate_spend`: the immature buckets are charged that ratio times their bids, less their confirmed cost.

For example, with a cost ratio of 0.1, immature bids of 10,000 ticks are expected to cost 1,000. If 300 of that are
confirmed, the estimated spend is 700.
"""

import math
from typing import Any, NamedTuple

from bidshade.budgeting.buckets import (
    count_buckets_before,
    find_window_start,
    get_bid_level,
    get_loss_timeout,
    get_open_sum,
    get_overlap,
    sum_buckets,
)
from bidshade.core.jit import kernel, outlined_kernel
from bidshade.feedback.delays import get_late_fraction, get_timeout

WINDOW_WIN_COUNT, MATURE_WIN_COUNT = 60, 100  # the minimum wins in a recent window, and in the mature window
PRIOR_WIN_COUNT = 2.0  # winning pseudo-bids added to the mature window, so that few bids give a ratio near 1
MIN_WIN_COUNT = 10  # with fewer wins, a win is taken to cost its full bid


class SpendEstimate(NamedTuple):
    """Unconfirmed spend, in ticks."""

    estimated: float  # the expected cost of wins in flight
    assumed: float  # the cost of wins that are overdue
    exposure: float  # the full price of open bids that are younger than the measured delay


@kernel
def get_cost_ratio(exchange: Any, bid_level: float) -> float:
    """Return the expected cost per tick bid at `bid_level`, at most 1.

    A window with ratio c at level r predicts c * (bid_level / r) ** p, where p is 2.5 above r and 1.5 below it: always
    the larger of the two. The maximum over all windows is therefore
    max(upward_coefficient * bid_level ** 2.5, downward_coefficient * bid_level ** 1.5).
    """
    coefficient = max(exchange.upward_coefficient * bid_level, exchange.downward_coefficient)
    return min(coefficient * bid_level * math.sqrt(bid_level), 1.0)


@outlined_kernel
def update_timeout(exchange: Any, default_timeout: float) -> None:
    """Set `timeout_seconds`, which is `default_timeout` until a win's delay is measured, and `paid_ratio`."""
    is_measured = exchange.win_delays.sample_count > 0
    exchange.timeout_seconds = get_timeout(exchange.win_delays) if is_measured else default_timeout
    totals = sum_buckets(exchange, 0, exchange.bucket_count)
    exchange.paid_ratio = totals.cost / totals.won_sum if totals.win_count >= MIN_WIN_COUNT else 1.0


@outlined_kernel
def update_cost_ratio(exchange: Any, now: float) -> None:
    """Set the coefficients of `get_cost_ratio`, `mature_win_count`, and `cost_ratio` at the current bid level."""
    mature_count = count_buckets_before(exchange, now - exchange.timeout_seconds)
    # The mature window has at least MATURE_WIN_COUNT wins, and reaches back at least twice the timeout.
    first = find_window_start(exchange, mature_count, MATURE_WIN_COUNT)
    first = min(first, count_buckets_before(exchange, now - 2 * exchange.timeout_seconds))
    mature = sum_buckets(exchange, first, mature_count)
    exchange.mature_win_count = mature.win_count
    exchange.upward_coefficient = exchange.downward_coefficient = math.inf  # without data, the cost ratio is 1
    if mature.bid_count and exchange.win_delays.sample_count:
        exchange.upward_coefficient = exchange.downward_coefficient = 0.0
        prior = PRIOR_WIN_COUNT * mature.bid_sum / mature.bid_count
        cost = (mature.assumed_cost + prior) * mature.bid_sum / (mature.bid_sum + prior)
        _raise_coefficients(exchange, first, mature_count, cost)
        # The recent windows, newest first. Each cost is reduced by one standard error, or the maximum would
        # select noise.
        stop = exchange.bucket_count
        while stop > mature_count:
            first = find_window_start(exchange, stop, WINDOW_WIN_COUNT)
            window = sum_buckets(exchange, first, stop)
            _raise_coefficients(exchange, first, stop, window.cost * (1 - 1 / math.sqrt(max(window.win_count, 1.0))))
            stop = first
    newest = sum_buckets(exchange, max(exchange.bucket_count - 2, 0), exchange.bucket_count)
    exchange.cost_ratio = get_cost_ratio(exchange, get_bid_level(newest))


@kernel
def _raise_coefficients(exchange: Any, first: int, stop: int, cost: float) -> None:
    """Raise both coefficients until each predicts at least `cost` for the buckets in [first, stop)."""
    downward_weight = upward_weight = 1e-300
    for index in range(first, stop):
        level = get_bid_level(exchange.buckets[index])
        weight = exchange.buckets[index].bid_sum * level * math.sqrt(level)
        downward_weight, upward_weight = downward_weight + weight, upward_weight + weight * level
    exchange.downward_coefficient = max(exchange.downward_coefficient, cost / downward_weight)
    exchange.upward_coefficient = max(exchange.upward_coefficient, cost / upward_weight)


@kernel
def get_measured_delay(exchange: Any) -> float:
    """Return the 98th percentile of the win delays in seconds, or the timeout before the first win."""
    return exchange.win_delays.measured_delay if exchange.win_delays.sample_count else exchange.timeout_seconds


@outlined_kernel
def estimate_spend(exchange: Any, period_index: int, start: float, end: float, now: float) -> SpendEstimate:
    """Return the unconfirmed spend of the bids of period `period_index` that were made in [start, end)."""
    exposure = inferred_cost = unconfirmed = in_flight = immature_open_sum = assumed = mature_open_sum = 0.0
    exposure_start, immature_start = now - get_measured_delay(exchange), now - exchange.timeout_seconds
    # Where every loss is reported, a bid that is still open after the losses' timeout has won.
    won_end = now - get_loss_timeout(exchange) if exchange.are_losses_complete else -math.inf
    for index in range(exchange.bucket_count):
        bucket = exchange.buckets[index]
        weight = get_overlap(bucket, start, end) if bucket.period_index == period_index else 0.0
        if not weight:
            continue
        open_sum = weight * get_open_sum(bucket)
        exposure += open_sum * (bucket.end >= exposure_start)
        if bucket.assumed_cost:  # `check_notices` found that wins are missing
            assumed += weight * (bucket.assumed_cost - bucket.cost)
            mature_open_sum += open_sum
        elif bucket.end < won_end:
            inferred_cost += open_sum * exchange.paid_ratio * (bucket.start >= exchange.complete_start)
        elif bucket.end >= immature_start:
            cost = weight * get_cost_ratio(exchange, get_bid_level(bucket)) * bucket.bid_sum
            unconfirmed += cost - weight * bucket.cost
            in_flight += cost * get_late_fraction(exchange.win_delays, now - (bucket.start + bucket.end) / 2)
            immature_open_sum += open_sum
    # `unconfirmed` is the expected cost less the confirmed cost. `in_flight`, the part of the expected cost whose
    # notices are not yet due, is a lower bound: many early wins do not make later ones less likely. Open bids cost at
    # most their price. The bounds apply to the totals, so that the noise of single buckets cancels.
    estimated = inferred_cost + min(max(unconfirmed, in_flight), immature_open_sum)
    return SpendEstimate(estimated, min(max(assumed, 0.0), mature_open_sum), exposure)
