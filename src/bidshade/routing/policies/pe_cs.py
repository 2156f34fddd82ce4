"""PE-CS (pairwise elimination with cost subsidy), after Juneja et al. (arXiv:2501.10290).

It eliminates arms until the best remains, then tests the others against it, from the cheapest up. The bounds are the
paper's, or Chernoff's and Bernstein's where a low click rate makes those tighter. Eliminations are derived from the
bounds at each choice rather than stored, so the set of available exchanges may change.
"""

import math

from bidshade.core.jit import kernel
from bidshade.core.rng import RandomState
from bidshade.routing.arm_statistics import (
    ALPHA,
    COST,
    ESTIMATE,
    IMPRESSION_COUNT,
    IS_ELIGIBLE,
    SCORE,
    ArmIndexArray,
    FloatArray,
    compute_click_rate,
    compute_lower_bound,
    compute_upper_bound,
    find_min_qualifying_arm,
)
from bidshade.routing.policies.policy import BOUND_PARAMETERS, CONFIDENCE_INDEX, ROUND_COUNT_INDEX, RoutingPolicy


@kernel
def _set_bounds(arms: FloatArray, settings: FloatArray, arm: int) -> None:
    """Set ESTIMATE to the arm's lower bound, and SCORE to its upper bound.

    With horizon T, the paper tests for a gap g after n = 2 L / g^2 impressions, at the level L = ln(T g^2).
    So L = ln(2 L T / n), which two fixed-point iterations solve closely enough.
    """
    impression_count = arms[arm, IMPRESSION_COUNT]
    ratio = max(2.0 * settings[ROUND_COUNT_INDEX] / impression_count, math.e)
    level = settings[CONFIDENCE_INDEX] * math.log(ratio * math.log(ratio * math.log(ratio)))
    rate, radius = compute_click_rate(arms, arm), math.sqrt(0.5 * level / impression_count)
    arms[arm, ESTIMATE] = max(rate - radius, compute_lower_bound(arms, arm, level))
    arms[arm, SCORE] = min(rate + radius, compute_upper_bound(arms, arm, level))


@kernel
def choose_arms(
    arms: FloatArray, settings: FloatArray, policy_state: FloatArray, rng: RandomState, order: ArmIndexArray
) -> int:
    max_lower_bound = 0.0
    for arm in range(len(arms)):
        if arms[arm, IS_ELIGIBLE]:
            _set_bounds(arms, settings, arm)
            max_lower_bound = max(max_lower_bound, arms[arm, ESTIMATE])
    surviving_count = 0
    for arm in range(len(arms)):
        if arms[arm, IS_ELIGIBLE] and arms[arm, SCORE] >= max_lower_bound:
            surviving_count += 1
    reference = order[0] = find_min_qualifying_arm(arms, IMPRESSION_COUNT, max_lower_bound)
    if surviving_count == 1:
        min_ratio = 1.0 - settings[ALPHA]
        candidate = find_min_qualifying_arm(arms, COST, min_ratio * max_lower_bound)
        is_feasible = arms[candidate, ESTIMATE] >= min_ratio * arms[reference, SCORE]
        if is_feasible or arms[candidate, IMPRESSION_COUNT] <= arms[reference, IMPRESSION_COUNT]:
            order[0] = candidate
    return 1


PE_CS = RoutingPolicy(choose_arms, BOUND_PARAMETERS)
