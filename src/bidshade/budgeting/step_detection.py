"""Detection of a step, an abrupt fall in the win rate, on one exchange or on several at once.

Each bucket boundary is a candidate. The buckets before it, the baseline, predict the wins after it, adjusted for the
bid level. The shortfall is scored in standard deviations, allowing for sampling noise and for gradual price drift.
`first` and `stop` bound a half-open range of bucket indices.
"""

import math
from typing import Any

from bidshade.budgeting.buckets import (
    BucketTotals,
    count_buckets_before,
    find_window_start,
    get_bid_level,
    get_open_count,
    sum_buckets,
)
from bidshade.budgeting.plan import DAY_SECONDS
from bidshade.core.jit import outlined_kernel
from bidshade.feedback.outage import MIN_MISSING_WINS, compute_outage_threshold

SUSPECTED_SCORE, CONFIRMED_SCORE = 2.7, 4.5  # in standard deviations; the first is charged, the second also alerts
_MAX_SUSPECTED_WIN_COUNT = 1_200  # once this many wins were expected since a step, it is confirmed or dismissed
# The win rate varies as a power of the bid level. A fall is tested with whichever bound expects fewer wins.
LOW_ELASTICITY, ELASTICITY, HIGH_ELASTICITY = 2, 3, 5
_MAX_PREDICTED_RISE = 1.5  # of the win rate, since the power law holds only near the baseline
# The minimum wins in a baseline, and the wins since a candidate beyond which older candidates are not tested.
_MIN_BASELINE_WIN_COUNT, _MAX_TESTED_WIN_COUNT = 200, 3_000
_COMMON_BASELINE_FACTOR = 2.0  # the duration of a common step's baseline, divided by the time since the step
# The standard deviation of drift in the log win rate: a minimum, and a prior per hour until a day has been observed.
_MIN_DRIFT, _PRIOR_HOURLY_DRIFT = 0.04, 0.13
_WARMUP_WIN_COUNT = 300.0  # an exchange's first wins reflect the policy's learning, not the market's drift


@outlined_kernel
def find_step(exchange: Any, oldest: int, stop: int) -> tuple[int, float]:
    """Return the first bucket index and the score of the most significant step. The index is `stop` if none."""
    best_index, best_score = stop, SUSPECTED_SCORE
    for index in range(stop - 1, oldest, -1):
        after = sum_buckets(exchange, index, stop)
        if exchange.buckets[index].assumed_cost or after.win_count > _MAX_TESTED_WIN_COUNT:
            break
        first = max(find_window_start(exchange, index, max(_MIN_BASELINE_WIN_COUNT, 2 * after.win_count)), oldest)
        baseline, win_ratio = _compare_with_baseline(exchange, index, stop, first, index)
        expected = baseline.assumed_win_count * win_ratio
        missing_wins = expected - after.win_count
        if (
            missing_wins < MIN_MISSING_WINS or get_open_count(after) < missing_wins / 2
        ):  # too few, or explained by losses
            continue
        distance = (exchange.buckets[stop - 1].end - exchange.buckets[first].start) / 2
        history = _measure_overdispersion(exchange, oldest, index, _WARMUP_WIN_COUNT)
        score = _score_win_rate_drop(expected, after.win_count, baseline.assumed_win_count, history, distance)
        if not after.win_count and is_win_notice_outage(exchange, index, stop, first, index):
            score = max(score, CONFIRMED_SCORE)
        if score >= best_score:
            best_index, best_score = index, score
    return best_index, best_score


@outlined_kernel
def sum_weights(exchange: Any, first: int, stop: int, elasticity: int = ELASTICITY) -> float:
    """Sum the bid counts, each times its bid level ** `elasticity`. Expected wins are proportional to this sum."""
    total = 1e-300
    for index in range(first, stop):
        total += exchange.buckets[index].bid_count * get_bid_level(exchange.buckets[index]) ** elasticity
    return total


@outlined_kernel
def _compare_with_baseline(
    exchange: Any, first: int, stop: int, baseline_first: int, baseline_stop: int
) -> tuple[BucketTotals, float]:
    """Return the baseline's totals, and the minimum expected wins from `first` to `stop` per baseline win."""
    baseline = sum_buckets(exchange, baseline_first, baseline_stop)
    win_ratio = _MAX_PREDICTED_RISE * (sum_buckets(exchange, first, stop).bid_count / baseline.bid_count)
    for elasticity in (LOW_ELASTICITY, HIGH_ELASTICITY):
        baseline_weight = sum_weights(exchange, baseline_first, baseline_stop, elasticity)
        win_ratio = min(sum_weights(exchange, first, stop, elasticity) / baseline_weight, win_ratio)
    return baseline, win_ratio


@outlined_kernel
def is_win_notice_outage(exchange: Any, first: int, stop: int, baseline_first: int, baseline_stop: int) -> bool:
    """Return whether the buckets in [first, stop) have too many open bids to have no wins at the baseline's rate."""
    baseline, win_ratio = _compare_with_baseline(exchange, first, stop, baseline_first, baseline_stop)
    outage, win_count = sum_buckets(exchange, first, stop), max(baseline.assumed_win_count, 1.0)
    open_count = min(baseline.bid_count * win_ratio, outage.bid_count) * get_open_count(outage) / outage.bid_count
    return open_count > compute_outage_threshold(win_count, baseline.bid_count - win_count)


@outlined_kernel
def find_common_step(exchanges: Any, exchange_count: int, now: float) -> tuple[float, float]:
    """Return the time and score of the most significant step that several exchanges share, or a score of 0.

    A fault in the buyer's endpoint drops notices from all exchanges, each of which may have too few wins to show it.
    Each exchange is compared with its own baseline, so a shift of traffic between them is not a step.
    """
    # The candidate times are the bucket starts of the exchange with the most buckets.
    best_time, best_score, reference = math.inf, 0.0, 0
    for index in range(exchange_count):
        if exchanges[index].bucket_count > exchanges[reference].bucket_count:
            reference = index
    for bucket_index in range(exchanges[reference].bucket_count - 1 if exchange_count > 1 else 0, 0, -1):
        time = exchanges[reference].buckets[bucket_index].start
        expected = wins = baseline_wins = max_missing = excess = history_wins = span = 0.0
        for index in range(exchange_count):
            exchange = exchanges[index]
            oldest = count_buckets_before(exchange, exchange.baseline_start)
            first = count_buckets_before(exchange, time)
            stop = count_buckets_before(exchange, now - exchange.timeout_seconds)
            baseline_first = max(count_buckets_before(exchange, time - _COMMON_BASELINE_FACTOR * (now - time)), oldest)
            if exchange.are_losses_complete or not baseline_first < first < stop:
                continue
            # Wins assumed for an earlier step, now ended, count as received, so that it is not detected again.
            split = min(max(count_buckets_before(exchange, exchange.step_start), first), stop)
            count = sum_buckets(exchange, first, split).assumed_win_count + sum_buckets(exchange, split, stop).win_count
            baseline, win_ratio = _compare_with_baseline(exchange, first, stop, baseline_first, first)
            expected += baseline.win_count * win_ratio
            wins += count
            baseline_wins += baseline.win_count
            max_missing = max(max_missing, baseline.win_count * win_ratio - count)
            history = _measure_overdispersion(exchange, oldest, first, _WARMUP_WIN_COUNT / exchange_count)
            excess, history_wins, span = excess + history[0], history_wins + history[1], max(span, history[2])
        if wins > _MAX_TESTED_WIN_COUNT:
            break
        # A shortfall that is mostly on one exchange is left to `find_step`.
        if expected - wins >= max(MIN_MISSING_WINS, 2 * max_missing):
            distance = (1 + _COMMON_BASELINE_FACTOR) * (now - time) / 2
            score = _score_win_rate_drop(expected, wins, baseline_wins, (excess, history_wins, span), distance)
            if score > best_score:
                best_time, best_score = time, score
    return best_time, best_score


@outlined_kernel
def _measure_overdispersion(exchange: Any, oldest: int, stop: int, warmup_wins: float) -> tuple[float, float, float]:
    """Measure how much the win rate varied between buckets in the day before bucket `stop`.

    Return Pearson's chi-squared statistic less its expectation, the win count, and the duration in seconds.
    """
    end, first, skipped_wins = exchange.buckets[stop].start, oldest, 0.0
    while first < stop and (skipped_wins < warmup_wins or exchange.buckets[first].end < end - DAY_SECONDS):
        skipped_wins += exchange.buckets[first].win_count
        first += 1
    wins = weights = squares = 1e-9
    for index in range(first, stop):
        bucket, weight = exchange.buckets[index], sum_weights(exchange, index, index + 1)
        count = bucket.assumed_win_count or bucket.win_count
        wins, weights, squares = wins + count, weights + weight, squares + count * count / weight
    duration = min(end - exchange.buckets[first].start, DAY_SECONDS)
    return squares * weights / wins - wins - (stop - first), wins, duration


@outlined_kernel
def _score_win_rate_drop(
    expected: float, win_count: float, baseline_wins: float, history: tuple[float, float, float], distance: float
) -> float:
    """Return the shortfall of `win_count` from `expected` in standard deviations, or 0 if no step is suspected.

    The score is the root of the Poisson deviance, reduced for the variance of the predicted log win rate: the
    baseline's sampling error, plus drift over `distance` seconds. `history`, from `_measure_overdispersion`, gives the
    measured drift. The threshold rises from SUSPECTED_SCORE to CONFIRMED_SCORE as `expected` grows.
    """
    excess, history_wins, span = history
    prior_drift = _PRIOR_HOURLY_DRIFT * distance / 3_600
    variance = 1 / baseline_wins + _MIN_DRIFT**2 + (1 - span / DAY_SECONDS) * prior_drift**2
    variance += max(excess, 0.0) / history_wins * min(2 * math.pi * distance / (span + 1e-9), 1.0) ** 2
    deviance = 2 * (win_count * math.log((win_count + 1e-9) / expected) + expected - win_count)
    score = math.sqrt(deviance / (1 + math.sqrt(expected * (win_count + 1)) * variance))
    sample_fraction = min(expected / _MAX_SUSPECTED_WIN_COUNT, 1.0)
    return score * (score >= SUSPECTED_SCORE + (CONFIRMED_SCORE - SUSPECTED_SCORE) * sample_fraction)
