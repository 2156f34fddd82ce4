"""The default routing policy: the cheapest exchange that may be within alpha of the best, with no fixed horizon.

- Each click rate is shrunk toward a prior that is pooled over the exchanges and adjusted slightly for price. The
  shrinkage weakens for an exchange that deviates from the prior, and for all of them when they differ widely.
- An exchange's upper confidence bound widens with the impressions bought elsewhere, so the most used exchange has a
  narrow bound, and none is excluded permanently.
- The candidate is the cheapest exchange whose bound is within alpha of the best estimate. It is chosen, unless the
  highest bound would disqualify it and belongs to an exchange with too few impressions, which is then explored.

All variances are binomial, so one set of constants serves click rates from 0.0005 to 0.9. docs/algorithms.md has the
formulas.
"""

import math

from bidshade.core.jit import kernel
from bidshade.core.rng import RandomState
from bidshade.core.spec import Parameter
from bidshade.routing.arm_statistics import (
    ALPHA,
    CLICK_COUNT,
    COST,
    ESTIMATE,
    IMPRESSION_COUNT,
    IS_ELIGIBLE,
    PARAMETERS_OFFSET,
    POLICY_STATE_OFFSET,
    PRICE_COUNT,
    PRICE_FLAG,
    PRICE_SUM,
    SCORE,
    VARIANCE,
    ArmIndexArray,
    FloatArray,
    find_max_score_arm,
    update_arm_statistics,
)
from bidshade.routing.policies.policy import RoutingPolicy

# The defaults of the policy's parameters, tuned by `benchmarks/tune_constants.py router`.
CONSTANTS = {
    "prior_clicks": 30,  # the weight of the prior, in clicks
    "prior_tails": 1.6,  # the squared standardized residual at which that weight is halved
    "slope_weight": 1.5,  # w: the prior odds of a click are proportional to price ** (w / (1 + w))
    "neglect_weight": 3,  # scales the mean impression count in the logarithmic exploration term
    "best_bonus": 0.62,  # the UCB coefficient for whether an exchange may be the best
    "cheap_bonus": 0.64,  # the UCB coefficient for whether it may be within alpha of the best
    "bargain_bonus": 0.38,  # added to `cheap_bonus`, times the fraction of the price saved
    "retest_ratio": 0.5,  # the highest-bound arm is explored once the candidate has this fraction of its impressions
}
# At these defaults they have no effect.
_OPTIONAL_PARAMETERS = {
    "prior_optimism": Parameter(1, 1e-3, 1e4),  # multiplies the prior odds of a click
    "head_start": Parameter(0, 0, 1e4),  # pseudo-impressions, in expected clicks, that narrow a new exchange's bound
    "tolerance": Parameter(0, 0, 1e4),  # standard deviations by which a cheaper exchange may fall short
    "bargain": Parameter(1, 1e-3, 1e4),  # the price ratio below which `bargain_bonus` applies
}
# The indexes of those parameters in `settings`, in the same order.
(
    _PRIOR_CLICK_COUNT, _PRIOR_RESIDUAL_SCALE, _SLOPE_WEIGHT, _EXPLORATION_LOG_WEIGHT,
    _BEST_UCB_COEFFICIENT, _FEASIBLE_UCB_COEFFICIENT, _SAVING_UCB_COEFFICIENT, _RETEST_RATIO,
    _PRIOR_ODDS_FACTOR, _PSEUDO_CLICK_COUNT, _TOLERANCE, _SAVING_COST_RATIO,
) = range(PARAMETERS_OFFSET, PARAMETERS_OFFSET + len(CONSTANTS) + len(_OPTIONAL_PARAMETERS))  # fmt: skip
# Indexes into `policy_state`: the sum and the count of squared relative deviations of prices from their arm's mean.
_PRICE_SQUARED_ERROR_SUM, _PRICE_ERROR_COUNT = range(POLICY_STATE_OFFSET, POLICY_STATE_OFFSET + 2)
_MAX_PRICE_PREMIUM = 0.4  # a larger relative difference from the mean price does not move the prior further
# With many clicks, an exchange needs no prior, and exploration costs little compared with a wrong choice. So from
# about this click count the shrinkage weakens, and the variance grows at this rate.
_LARGE_SAMPLE_CLICK_COUNT, _VARIANCE_GROWTH_RATE = 2000.0, 0.3


@kernel
def _compute_relative_difference(price: float, reference: float) -> float:
    """Return an approximation of ln(price / reference) that is bounded by -2 and 2, and defined for prices of 0."""
    return 2.0 * (price - reference) / (price + reference) if price != reference else 0.0


@kernel
def _get_click_count(arms: FloatArray, arm: int) -> float:
    # A late click can outweigh its impression, which has decayed since.
    return min(arms[arm, CLICK_COUNT], arms[arm, IMPRESSION_COUNT])


@kernel
def _set_priors(
    arms: FloatArray, settings: FloatArray, mean_cost: float, total_count: float, unit_variance: float
) -> float:
    """Set ESTIMATE to each arm's prior click rate, and SCORE to its squared residual. Return the residuals' sum."""
    prior_impressions, smoothing = settings[_PRIOR_CLICK_COUNT] / unit_variance, 1.0 / total_count
    # An arm's weight in the pooled rate saturates at 1, so that one arm with many impressions cannot dominate it.
    weight_sum = clicks = premium_sum = 0.0
    for arm in range(len(arms)):
        if arms[arm, IS_ELIGIBLE]:
            count = arms[arm, IMPRESSION_COUNT]
            scale = 1.0 / (count + prior_impressions)
            premium = _compute_relative_difference(arms[arm, COST], mean_cost)
            premium = min(max(premium, -_MAX_PRICE_PREMIUM), _MAX_PRICE_PREMIUM)
            arms[arm, ESTIMATE] = premium
            weight_sum += scale * count
            clicks += scale * _get_click_count(arms, arm)
            premium_sum += scale * count * premium
    half_click = 0.5 * smoothing * weight_sum
    clicks, non_clicks = (clicks + half_click) * settings[_PRIOR_ODDS_FACTOR], weight_sum - clicks + half_click
    slope, mean_premium = settings[_SLOPE_WEIGHT] / (1.0 + settings[_SLOPE_WEIGHT]), premium_sum / weight_sum
    residual_sum = 0.0
    for arm in range(len(arms)):
        if arms[arm, IS_ELIGIBLE]:
            count, shift = arms[arm, IMPRESSION_COUNT], slope * (arms[arm, ESTIMATE] - mean_premium)
            # Multiply the pooled odds by (2 + shift) / (2 - shift), which approximates exp(shift).
            shifted_clicks = clicks * (2.0 + shift)
            prior = shifted_clicks / (shifted_clicks + non_clicks * (2.0 - shift))
            variance = count * prior * (1.0 - prior)
            arms[arm, ESTIMATE] = prior
            residual = _get_click_count(arms, arm) - count * prior
            arms[arm, SCORE] = residual**2 / (variance * (1.0 + variance / settings[_PRIOR_CLICK_COUNT]))
            residual_sum += arms[arm, SCORE]
    return residual_sum


@kernel
def _compute_click_rate_bound(arms: FloatArray, arm: int, coefficient: float) -> float:
    """Return the upper bound (sqrt(rate) + sqrt(width) / 2) ** 2, which stays above 0 for an arm without clicks."""
    rate = arms[arm, ESTIMATE]
    width = coefficient * coefficient * arms[arm, VARIANCE]
    return rate + math.sqrt(rate * width) + 0.25 * width


@kernel
def _update_estimates(arms: FloatArray, settings: FloatArray, policy_state: FloatArray) -> float:
    """Set each arm's ESTIMATE, its upper bound in SCORE, and an optimistic COST. Return the highest estimate.

    VARIANCE is set to the estimate's variance divided by the estimate, times `log_term`, the UCB exploration term.
    """
    arm_count = impressions = clicks = cost_sum = 0.0
    for arm in range(len(arms)):
        if arms[arm, IS_ELIGIBLE]:
            arm_count += 1.0
            impressions += arms[arm, IMPRESSION_COUNT]
            clicks += _get_click_count(arms, arm)
            cost_sum += arms[arm, COST]
    pooled = (clicks + 0.5) / (impressions + 1.0)
    variance = pooled * (1.0 - pooled)
    base_residual = 0.5 * _set_priors(arms, settings, cost_sum / arm_count, impressions, variance) / arm_count
    # Near 0 below _LARGE_SAMPLE_CLICK_COUNT clicks, and logarithmic in the clicks above it.
    log_volume = math.log(1.0 + (impressions * variance / _LARGE_SAMPLE_CLICK_COUNT) ** 2)
    scaled_mean_count = settings[_EXPLORATION_LOG_WEIGHT] * impressions / arm_count
    price_variance = policy_state[_PRICE_SQUARED_ERROR_SUM] / (policy_state[_PRICE_ERROR_COUNT] + 1.0)
    best_rate = 0.0
    for arm in range(len(arms)):
        if arms[arm, IS_ELIGIBLE]:
            count, prior, prices = arms[arm, IMPRESSION_COUNT], arms[arm, ESTIMATE], arms[arm, PRICE_COUNT]
            prior_variance = prior * (1.0 - prior)
            misfit = (arms[arm, SCORE] + base_residual) / settings[_PRIOR_RESIDUAL_SCALE]
            prior_count = settings[_PRIOR_CLICK_COUNT] / (prior_variance * (1.0 + misfit * misfit) * (1.0 + log_volume))
            rate = (_get_click_count(arms, arm) + prior_count * prior) / (count + prior_count)
            inverse_count = prior_variance / (count * prior_variance + settings[_PSEUDO_CLICK_COUNT])
            log_term = math.log(1.0 + scaled_mean_count * inverse_count)
            arms[arm, ESTIMATE] = rate
            arms[arm, VARIANCE] = (1.0 - rate) * inverse_count * log_term * (1.0 + _VARIANCE_GROWTH_RATE * log_volume)
            arms[arm, SCORE] = _compute_click_rate_bound(arms, arm, settings[_BEST_UCB_COEFFICIENT])
            # A few expensive impressions must not exclude an exchange, even if prices have been constant so far.
            arms[arm, COST] *= prices / (prices + math.sqrt(log_term * (1.0 + price_variance * prices)))
            best_rate = max(best_rate, rate)
    return best_rate


@kernel
def _compute_click_rate_variance(arms: FloatArray, arm: int) -> float:
    return arms[arm, ESTIMATE] * (1.0 - arms[arm, ESTIMATE]) / arms[arm, IMPRESSION_COUNT]


@kernel
def choose_arms(
    arms: FloatArray, settings: FloatArray, policy_state: FloatArray, rng: RandomState, order: ArmIndexArray
) -> int:
    min_ratio = 1.0 - settings[ALPHA]
    threshold = min_ratio * _update_estimates(arms, settings, policy_state)
    best = find_max_score_arm(arms)
    order[0], min_cost = best, arms[best, COST]
    for arm in range(len(arms)):
        if arms[arm, IS_ELIGIBLE] and arms[arm, COST] < min_cost:
            saving = max(settings[_SAVING_COST_RATIO] - arms[arm, COST] / arms[best, COST], 0.0)
            coefficient = settings[_FEASIBLE_UCB_COEFFICIENT] + settings[_SAVING_UCB_COEFFICIENT] * saving
            bound = _compute_click_rate_bound(arms, arm, coefficient)
            if settings[_TOLERANCE]:
                threshold_variance = min_ratio * min_ratio * _compute_click_rate_variance(arms, best)
                bound += settings[_TOLERANCE] * math.sqrt(_compute_click_rate_variance(arms, arm) + threshold_variance)
            if bound >= threshold:
                is_feasible = bound >= min_ratio * arms[best, SCORE]
                is_undersampled = arms[arm, IMPRESSION_COUNT] < settings[_RETEST_RATIO] * arms[best, IMPRESSION_COUNT]
                order[0], min_cost = arm if is_feasible or is_undersampled else best, arms[arm, COST]
    return 1


@kernel
def update_policy(
    arms: FloatArray, settings: FloatArray, policy_state: FloatArray, arm: int, new_flags: int, price: float
) -> None:
    if new_flags & PRICE_FLAG and arms[arm, PRICE_COUNT] > 0.0:
        mean_price = arms[arm, PRICE_SUM] / arms[arm, PRICE_COUNT]
        policy_state[_PRICE_SQUARED_ERROR_SUM] += _compute_relative_difference(price, mean_price) ** 2
        policy_state[_PRICE_ERROR_COUNT] += 1.0
    update_arm_statistics(arms, settings, policy_state, arm, new_flags, price)


AUTO = RoutingPolicy(
    choose_arms,
    {name: Parameter(number, 1e-3, 1e4) for name, number in CONSTANTS.items()} | _OPTIONAL_PARAMETERS,
    update_policy,
    state_size=2,
)
