"""The step-change rule: after an abrupt fall in an exchange's win rate, bids stay charged at the earlier rate.

The controller responds to missing wins with higher bids, which would hide the fall. A step is therefore charged as
soon as it is suspected: that keeps the bid level steady, so the win rate can confirm or refute it. The baseline is the
range of buckets that gives the earlier rate. `first` and `stop` bound a half-open range of bucket indices.
"""

import math
from typing import Any

from bidshade.budgeting.buckets import (
    count_buckets_before,
    find_window_start,
    release_assumed_spend,
    set_assumed_spend,
    sum_buckets,
)
from bidshade.budgeting.step_detection import CONFIRMED_SCORE, find_step, is_win_notice_outage, sum_weights
from bidshade.core.jit import kernel, outlined_kernel

# The wins in the baseline that is charged, and the safety margin on its cost in standard errors.
_CHARGED_BASELINE_WIN_COUNT, _CHARGE_MARGIN = 1_500, 1.5
# Wins are no longer missing at this fraction of the assumed ones. A recovery also needs this log likelihood ratio.
_DELIVERED_FRACTION, _RECOVERY_LOG_LIKELIHOOD = 0.88, 8.0


@outlined_kernel
def check_step(exchange: Any, mature_count: int, common_step: tuple[float, float]) -> None:
    """Detect, charge or end the exchange's step. `common_step` is the result of `find_common_step`."""
    oldest_index = count_buckets_before(exchange, exchange.baseline_start)
    first, score = count_buckets_before(exchange, exchange.step_start), CONFIRMED_SCORE
    if not exchange.is_step_confirmed:  # a suspected step is searched for again at each check
        release_assumed_spend(exchange, first, mature_count)
        first, score = find_step(exchange, oldest_index, mature_count)
        if common_step[1] > (score if first < mature_count else 0.0):
            first, score = count_buckets_before(exchange, common_step[0]), common_step[1]
    if not oldest_index < first < mature_count:
        end_step(exchange)
        return
    exchange.step_start, exchange.is_step_confirmed = exchange.buckets[first].start, score >= CONFIRMED_SCORE
    baseline_first = max(find_window_start(exchange, first, _CHARGED_BASELINE_WIN_COUNT), oldest_index)
    assume_baseline_spend(exchange, first, mature_count, baseline_first, first)
    recovery_index = _find_recovery(exchange, first, mature_count)
    if recovery_index < mature_count:
        release_assumed_spend(exchange, recovery_index, mature_count)
        end_step(exchange)


@kernel
def end_step(exchange: Any) -> None:
    """Stop charging new buckets for the step. Spend that is already assumed stays charged."""
    exchange.step_start, exchange.is_step_confirmed = math.inf, False


@kernel
def accept_step(exchange: Any) -> None:
    """Release a confirmed step and start a new baseline there, because a billing report showed no missing wins."""
    if exchange.is_step_confirmed:
        exchange.baseline_start, exchange.is_missing_wins = exchange.step_start, False
        release_assumed_spend(exchange, count_buckets_before(exchange, exchange.step_start), exchange.bucket_count)
        end_step(exchange)


@outlined_kernel
def check_initial_outage(exchange: Any, mature_count: int) -> None:
    """Charge the bids before an exchange's first win if they were an outage, with the later bids as the baseline."""
    stop = 0
    while stop < mature_count and not exchange.buckets[stop].win_count:
        stop += 1
    if 0 < stop < mature_count:
        if is_win_notice_outage(exchange, 0, stop, stop, mature_count):
            assume_baseline_spend(exchange, 0, stop, stop, mature_count)
        else:
            release_assumed_spend(exchange, 0, stop)


@outlined_kernel
def release_delivered_steps(exchange: Any, mature_count: int) -> None:
    """Release the assumed spend of each run of step buckets whose missing wins have since arrived."""
    first = 0
    for stop in range(mature_count + 1):
        if stop < mature_count and exchange.buckets[stop].is_step:
            continue
        totals = sum_buckets(exchange, first, stop)
        if stop > first and totals.win_count >= _DELIVERED_FRACTION * totals.assumed_win_count:
            release_assumed_spend(exchange, first, stop)
            if stop == mature_count:
                end_step(exchange)
        first = stop + 1


@outlined_kernel
def assume_baseline_spend(exchange: Any, first: int, stop: int, baseline_first: int, baseline_stop: int) -> None:
    """Charge the buckets in [first, stop) at the baseline's win rate, adjusted to each bucket's bid level."""
    baseline = sum_buckets(exchange, baseline_first, baseline_stop)
    win_count = max(baseline.assumed_win_count, 1.0)
    rate = win_count / sum_weights(exchange, baseline_first, baseline_stop)
    margin = 1 + _CHARGE_MARGIN / math.sqrt(win_count)
    for index in range(first, stop):
        bucket = exchange.buckets[index]
        expected_wins = min(rate * sum_weights(exchange, index, index + 1), bucket.bid_count)
        # Winning bids cost this many times the mean bid.
        cost_factor = baseline.assumed_cost / win_count * baseline.bid_count / baseline.bid_sum
        set_assumed_spend(
            bucket, expected_wins, expected_wins * margin * cost_factor * bucket.bid_sum / bucket.bid_count, True
        )


@outlined_kernel
def _find_recovery(exchange: Any, first: int, stop: int) -> int:
    """Return the bucket index from which wins fit the baseline rate far better than the reduced rate, or `stop`."""
    best_index, best_score = stop, _RECOVERY_LOG_LIKELIHOOD
    for index in range(stop - 1, first, -1):
        during, after = sum_buckets(exchange, first, index), sum_buckets(exchange, index, stop)
        fraction = (during.win_count + 1) / (during.assumed_win_count + 1)
        # The Poisson log likelihood ratio of the baseline rate against `fraction` times that rate.
        score = -after.win_count * math.log(fraction) - after.assumed_win_count * (1 - fraction)
        if fraction < 1 and score > best_score and after.win_count > _DELIVERED_FRACTION * after.assumed_win_count:
            best_index, best_score = index, score
    return best_index
