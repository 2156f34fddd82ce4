"""Detection of mature buckets that lack win notices, and the spend assumed for them.

An exchange's loss notices are complete if it reports every loss. A mature open bid is then a win whose notice was
dropped, unless the evidence shows that losses are being dropped instead. Without complete loss notices most open bids
are losses, and only a fall in the win rate can reveal dropped wins (step_change.py).
"""

import math
from typing import Any

from bidshade.budgeting.buckets import (
    BucketTotals,
    count_buckets_before,
    find_window_start,
    get_loss_timeout,
    get_open_count,
    get_open_sum,
    release_assumed_spend,
    set_assumed_spend,
    sum_buckets,
)
from bidshade.budgeting.estimator import MIN_WIN_COUNT
from bidshade.budgeting.step_change import (
    assume_baseline_spend,
    check_initial_outage,
    check_step,
    end_step,
    release_delivered_steps,
)
from bidshade.budgeting.step_detection import sum_weights
from bidshade.core.jit import kernel, outlined_kernel

# Loss notices count as complete while the open bids are at most this fraction of this many recent wins.
_MAX_OPEN_FRACTION, _RECENT_WIN_COUNT = 0.03, 100
_ALERT_OPEN_COUNT = 3  # open bids beyond that fraction that are tolerated before wins count as missing
_COMPARED_WIN_COUNT = 600  # the wins on each side of a change whose rates are compared
_RATE_DRIFT = 0.06  # the relative error of a predicted win rate
# The log likelihood ratio that is decisive in either direction, and the standard deviations by which the open bids
# may exceed the expected wins and still be wins.
_MIN_LOG_LIKELIHOOD_RATIO, _MAX_EXCESS_SCORE = 5.0, 3.5
_FINAL_LOG_LIKELIHOOD_RATIO = -1.5  # suffices to classify the open bids as losses once the sample is complete


@outlined_kernel
def check_notices(
    exchange: Any, now: float, allowance: float, trial_bid_count: float, common_step: tuple[float, float]
) -> None:
    """Update the assumed spend of the exchange's mature buckets, and `is_missing_wins`.

    Until the exchange's first win, its open bids are assumed won, except for those of the first `trial_bid_count`
    that `allowance` ticks cannot cover. `common_step` is the result of `find_common_step`.
    """
    mature_count = count_buckets_before(exchange, now - exchange.timeout_seconds)
    release_assumed_spend(exchange, mature_count, exchange.bucket_count)  # in case the timeout has grown
    if not exchange.win_delays.sample_count:
        totals = sum_buckets(exchange, 0, exchange.bucket_count)
        free_bid_count = trial_bid_count - allowance * totals.bid_count / (totals.bid_sum + 1e-9)
        _assume_open_bids_won(exchange, 0, mature_count, free_bid_count)
        exchange.is_missing_wins = sum_buckets(exchange, 0, mature_count).assumed_cost > 0
        return
    check_initial_outage(exchange, mature_count)
    resolved_count = min(mature_count, count_buckets_before(exchange, now - get_loss_timeout(exchange)))
    exchange.is_missing_wins = False
    if _check_loss_notices(exchange, resolved_count):
        # Undecided. Charging the earlier win rate keeps the bid level steady, so that the rates stay comparable.
        first = count_buckets_before(exchange, exchange.complete_end)
        baseline_first = find_window_start(exchange, first, _COMPARED_WIN_COUNT)
        assume_baseline_spend(exchange, first, resolved_count, baseline_first, first)
    elif exchange.are_losses_complete:
        end_step(exchange)
        _assume_open_bids_won(exchange, count_buckets_before(exchange, exchange.complete_start), resolved_count, 0.0)
    else:
        check_step(exchange, mature_count, common_step)
    release_delivered_steps(exchange, mature_count)
    exchange.is_missing_wins |= exchange.is_step_confirmed


@outlined_kernel
def _assume_open_bids_won(exchange: Any, first: int, stop: int, free_bid_count: float) -> None:
    """Assume that the open bids of the buckets in [first, stop) won, except among the first `free_bid_count` bids."""
    for index in range(first, stop):
        bucket = exchange.buckets[index]
        weight = min(max(1.0 - free_bid_count / bucket.bid_count, 0.0), 1.0)
        free_bid_count -= bucket.bid_count
        open_count = weight * get_open_count(bucket)
        if open_count:
            cost = bucket.cost + weight * get_open_sum(bucket) * exchange.paid_ratio
            set_assumed_spend(bucket, bucket.win_count + open_count, cost, False)
        else:
            set_assumed_spend(bucket, 0.0, 0.0, False)


@outlined_kernel
def _check_loss_notices(exchange: Any, stop: int) -> bool:
    """Set `are_losses_complete`: whether the open bids of the first `stop` buckets are dropped wins.

    If loss notices were complete, they stay so until the evidence says otherwise, because that errs toward
    underspending. Return True while the evidence about a recent change is still being collected.
    """
    first = find_window_start(exchange, stop, _RECENT_WIN_COUNT)
    recent, was_complete = sum_buckets(exchange, first, stop), exchange.are_losses_complete
    if recent.assumed_win_count < MIN_WIN_COUNT:
        return False
    open_count, max_open_count = get_open_count(recent), _MAX_OPEN_FRACTION * recent.win_count
    if open_count <= max_open_count:
        exchange.complete_start = exchange.complete_start if was_complete else exchange.buckets[first].start
        exchange.are_losses_complete, exchange.complete_end = True, exchange.buckets[first].start
        return False
    # Open bids have accumulated since `complete_end`. Test whether they are wins or losses.
    first = count_buckets_before(exchange, exchange.complete_end)
    after_change = sum_buckets(exchange, first, stop)
    possible_win_count = after_change.win_count + get_open_count(after_change)
    # Win rates are compared only soon after the change. Later, merged buckets and price drift would bias the test.
    is_recent = first > 0 and possible_win_count < 2 * _COMPARED_WIN_COUNT
    log_ratio = _compare_prices(after_change) + (_compare_win_rates(exchange, first, stop) if is_recent else 0.0)
    # Without an earlier baseline, open bids that outnumber the wins are more likely losses.
    is_complete = was_complete if first else get_open_count(after_change) <= after_change.win_count
    is_collecting = possible_win_count < _COMPARED_WIN_COUNT
    loss_threshold = -_MIN_LOG_LIKELIHOOD_RATIO if is_collecting or not is_recent else _FINAL_LOG_LIKELIHOOD_RATIO
    if log_ratio > _MIN_LOG_LIKELIHOOD_RATIO or log_ratio < loss_threshold:
        is_complete, is_collecting = log_ratio > 0, False
    exchange.are_losses_complete = is_complete and recent.loss_count > open_count
    if exchange.are_losses_complete:
        exchange.complete_start = min(exchange.complete_start, exchange.complete_end)
        exchange.is_missing_wins = open_count > max_open_count + _ALERT_OPEN_COUNT
    elif was_complete:
        release_assumed_spend(exchange, first, stop)
    has_baseline = sum_buckets(exchange, 0, first).win_count >= _RECENT_WIN_COUNT
    return exchange.are_losses_complete and is_collecting and has_baseline


@kernel
def _compare_prices(totals: BucketTotals) -> float:
    """Return the log likelihood ratio that the open bids are wins rather than losses, from the mean bid of each."""
    open_count, mean = get_open_count(totals), totals.bid_sum / max(totals.bid_count, 1.0)
    if min(open_count, totals.win_count, totals.loss_count) < MIN_WIN_COUNT:
        return 0.0
    variance = totals.squared_bid_sum / totals.bid_count - mean * mean + 1e-6 * mean * mean
    open_mean = get_open_sum(totals) / open_count
    loss_distance = (open_mean - totals.lost_sum / totals.loss_count) ** 2 / (1 / open_count + 1 / totals.loss_count)
    win_distance = (open_mean - totals.won_sum / totals.win_count) ** 2 / (1 / open_count + 1 / totals.win_count)
    return (loss_distance - win_distance) / (2 * variance)


@kernel
def _compare_win_rates(exchange: Any, first: int, stop: int) -> float:
    """Return the log likelihood ratio that the open bids in [first, stop) are wins, from the win rate.

    The rate before bucket `first` predicts a win count, which is compared with the wins with and without the open bids.
    """
    baseline_first, end, possible_win_count = find_window_start(exchange, first, _COMPARED_WIN_COUNT), first, 0.0
    while end < stop and possible_win_count < _COMPARED_WIN_COUNT:
        possible_win_count += exchange.buckets[end].win_count + get_open_count(exchange.buckets[end])
        end += 1
    baseline_wins = sum_buckets(exchange, baseline_first, first).assumed_win_count
    after = sum_buckets(exchange, first, end)
    if baseline_wins < MIN_WIN_COUNT or end == first:
        return 0.0
    expected = baseline_wins * sum_weights(exchange, first, end) / sum_weights(exchange, baseline_first, first)
    deviation = expected * math.sqrt(1 / expected + 1 / baseline_wins + _RATE_DRIFT**2)
    win_score, open_score = (after.win_count - expected) / deviation, get_open_count(after) / deviation
    if min(win_score + open_score, open_score) > _MAX_EXCESS_SCORE:  # too many to all be wins
        return -math.inf
    return (win_score**2 - (win_score + open_score) ** 2) / 2
