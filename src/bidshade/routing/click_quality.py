"""Each exchange's click quality, and the choice of a path subject to it.

Quality is an exchange's clicks per unit of value bought, divided by that of all exchanges. Dividing by value keeps the
mix of impressions bought on an exchange from affecting its quality, and does not count twice a difference in click
rate that the values already reflect.
"""

import math
from typing import Any

from bidshade.core.jit import compile_monomorphic, kernel
from bidshade.routing.arm_statistics import CLICK_COUNT, IMPRESSION_COUNT, FloatArray

# The columns of `statistics`, which has one row for each exchange: the total value and the count of its wins; the
# moving average of its offer's value over the mean of the competing offers; decayed counts of its bids and results.
WON_VALUE_SUM, WIN_COUNT, RELATIVE_OFFER_VALUE, RECENT_BID_COUNT, RECENT_RESULT_COUNT = range(5)
QUALITY_COLUMN_COUNT = 5
QUALITY_STEP_COUNT = 20  # the discount for quality is quantized, so that equal values stay equal
ARM_CODE_FACTOR = 32  # packs an arm and a quality step into one integer; must exceed QUALITY_STEP_COUNT

_PRIOR_CLICK_COUNT = 6.0  # gives the prior of quality a standard deviation of about 40%
_OFFER_VALUE_LEARNING_RATE = 0.002
_CHALLENGER_BID_FRACTION = 0.1  # of the chosen exchange's bids, at most, go to one that may have a higher click rate
_COUNT_DECAY_FACTOR, _PRIOR_BID_COUNT = 0.9998, 20.0  # per bid; pseudo-bids with a result
_MIN_RELATIVE_GAIN = 0.1  # a path with less than this fraction of the best surplus does not set the quality threshold


@kernel
def _compute_clicks_per_value(arms: FloatArray, statistics: FloatArray) -> float:
    clicks = value_sum = 0.0
    for arm in range(len(arms)):
        if statistics[arm, WIN_COUNT]:
            clicks += arms[arm, CLICK_COUNT]
            value_sum += arms[arm, IMPRESSION_COUNT] * statistics[arm, WON_VALUE_SUM] / statistics[arm, WIN_COUNT]
    return clicks / value_sum if value_sum else 0.0


@kernel
def _estimate_click_quality(arms: FloatArray, statistics: FloatArray, arm: int, rate: float) -> tuple[float, float]:
    """Return the mean of the quality's gamma posterior, and a margin that grows as other arms get more clicks."""
    win_count = statistics[arm, WIN_COUNT]
    if not win_count:
        return 1.0, (rate > 0) / math.sqrt(_PRIOR_CLICK_COUNT)
    expected = _PRIOR_CLICK_COUNT + rate * arms[arm, IMPRESSION_COUNT] * statistics[arm, WON_VALUE_SUM] / win_count
    clicks, max_clicks = _PRIOR_CLICK_COUNT + arms[arm, CLICK_COUNT], 0.0
    for row_index in range(len(arms)):
        max_clicks = max(max_clicks, arms[row_index, CLICK_COUNT])
    log_term = math.log(1.0 + max_clicks / expected)
    return clicks / expected, math.sqrt(clicks * log_term) / expected


@kernel
def record_path_bid(statistics: FloatArray, arm: int) -> None:
    """Decay the recent bid and result counts of all arms, and count a bid on `arm`."""
    for row_index in range(len(statistics)):
        statistics[row_index, RECENT_BID_COUNT] *= _COUNT_DECAY_FACTOR
        statistics[row_index, RECENT_RESULT_COUNT] *= _COUNT_DECAY_FACTOR
    statistics[arm, RECENT_BID_COUNT] += 1


@kernel
def _compute_feedback_rate(statistics: FloatArray, arm: int) -> float:
    """Return the fraction of the arm's bids that got a result.

    It discounts the arm's expected surplus, which would stay optimistic indefinitely without results.
    """
    result_count = statistics[arm, RECENT_RESULT_COUNT] + _PRIOR_BID_COUNT
    return min(result_count / (statistics[arm, RECENT_BID_COUNT] + _PRIOR_BID_COUNT), 1.0)


@compile_monomorphic
def find_best_path(
    arms: FloatArray, statistics: FloatArray, paths: Any, path_count: int, alpha: float, records_bid: bool
) -> int:
    """Choose the path with the highest expected gain, among those whose click rate may be within `alpha` of the best.

    `paths` holds PATH_ROW records. An arm's click score, its quality times its RELATIVE_OFFER_VALUE, is proportional
    to its click rate on these offers. Return arm * ARM_CODE_FACTOR + step, where step / QUALITY_STEP_COUNT is the
    fraction of the offer's value to bid for.
    """
    rate, max_surplus, threshold = _compute_clicks_per_value(arms, statistics), 0.0, 0.0
    mean_value = 1e-12
    for index in range(path_count):
        mean_value += paths[index].gross_value / path_count
    for index in range(path_count):
        path, arm = paths[index], paths[index].exchange_index
        relative_value = statistics[arm, RELATIVE_OFFER_VALUE] or 1.0
        change = (path.gross_value / mean_value - relative_value) * _OFFER_VALUE_LEARNING_RATE * (path_count > 1)
        statistics[arm, RELATIVE_OFFER_VALUE] = relative_value + change
        feedback_rate = _compute_feedback_rate(statistics, arm)
        path.expected_surplus *= feedback_rate
        path.expected_value *= feedback_rate
        max_surplus = max(max_surplus, path.expected_surplus)
    # Find the click score that an arm must reach, and the challenger: the arm with the highest upper bound on it.
    challenger, max_upper_bound = -1, 0.0
    for index in range(path_count):
        path, arm = paths[index], paths[index].exchange_index
        if rate and path.expected_surplus >= _MIN_RELATIVE_GAIN * max_surplus:
            quality, margin = _estimate_click_quality(arms, statistics, arm, rate)
            threshold = max(threshold, (1.0 - alpha) * (quality - margin / 2) * statistics[arm, RELATIVE_OFFER_VALUE])
            upper_bound = (quality + margin) * statistics[arm, RELATIVE_OFFER_VALUE]
            if upper_bound > max_upper_bound:
                challenger, max_upper_bound = arm, upper_bound
    best, max_gain = paths[0].exchange_index, -math.inf
    for index in range(path_count):
        path, arm = paths[index], paths[index].exchange_index
        quality, margin = _estimate_click_quality(arms, statistics, arm, rate) if rate else (1.0, 0.0)
        gain = path.expected_surplus + (quality + margin - 1.0) * path.expected_value
        upper_bound = (quality + margin) * statistics[arm, RELATIVE_OFFER_VALUE]
        if path.expected_surplus > 0 and gain > max_gain and upper_bound >= threshold:
            best, max_gain = arm, gain
    # Explore the challenger: only impressions bought there can show that its click rate is higher by more than alpha.
    quality = _estimate_click_quality(arms, statistics, best, rate)[0]
    is_uncertain = (1.0 - alpha) * max_upper_bound > quality * statistics[best, RELATIVE_OFFER_VALUE]
    max_challenger_bids = _CHALLENGER_BID_FRACTION * statistics[best, RECENT_BID_COUNT]
    if is_uncertain and statistics[challenger, RECENT_BID_COUNT] < max_challenger_bids:
        best, quality = challenger, _estimate_click_quality(arms, statistics, challenger, rate)[0]
    if records_bid:
        record_path_bid(statistics, best)
    return best * ARM_CODE_FACTOR + min(max(math.ceil(quality * QUALITY_STEP_COUNT - 0.5), 1), QUALITY_STEP_COUNT)
