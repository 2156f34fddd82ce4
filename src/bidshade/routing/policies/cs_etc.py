"""CS-ETC (cost-subsidized explore-then-commit), after Sinha et al. (arXiv:2011.01488).

It buys (horizon / arm count) ** (2 / 3) impressions on each arm, and then the cheapest arm whose upper bound is within
alpha of the highest lower bound.
"""

from bidshade.core.jit import kernel
from bidshade.core.rng import RandomState
from bidshade.routing.arm_statistics import (
    ALPHA,
    COST,
    IMPRESSION_COUNT,
    IS_ELIGIBLE,
    SCORE,
    ArmIndexArray,
    FloatArray,
    compute_lower_bound,
    compute_upper_bound,
    find_min_qualifying_arm,
)
from bidshade.routing.policies.policy import BOUND_PARAMETERS, ROUND_COUNT_INDEX, RoutingPolicy, compute_bound_level


@kernel
def choose_arms(
    arms: FloatArray, settings: FloatArray, policy_state: FloatArray, rng: RandomState, order: ArmIndexArray
) -> int:
    level, max_lower_bound = compute_bound_level(settings), 0.0
    for arm in range(len(arms)):
        if arms[arm, IS_ELIGIBLE]:
            arms[arm, SCORE] = compute_upper_bound(arms, arm, level)
            max_lower_bound = max(max_lower_bound, compute_lower_bound(arms, arm, level))
    least_sampled_arm = find_min_qualifying_arm(arms, IMPRESSION_COUNT, 0.0)
    if arms[least_sampled_arm, IMPRESSION_COUNT] ** 3 < (settings[ROUND_COUNT_INDEX] / len(arms)) ** 2:
        order[0] = least_sampled_arm
    else:
        order[0] = find_min_qualifying_arm(arms, COST, (1.0 - settings[ALPHA]) * max_lower_bound)
    return 1


CS_ETC = RoutingPolicy(choose_arms, BOUND_PARAMETERS)
