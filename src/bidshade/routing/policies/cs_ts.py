"""CS-TS (cost-subsidized Thompson sampling), after Sinha et al. (arXiv:2011.01488).

It draws each click rate from its beta posterior, and buys the cheapest arm whose draw is within alpha of the highest.
"""

from bidshade.core.jit import kernel
from bidshade.core.rng import RandomState, draw_beta
from bidshade.routing.arm_statistics import (
    ALPHA,
    CLICK_COUNT,
    IMPRESSION_COUNT,
    IS_ELIGIBLE,
    SCORE,
    ArmIndexArray,
    FloatArray,
    find_cheapest_feasible_arm,
)
from bidshade.routing.policies.policy import RoutingPolicy


@kernel
def choose_arms(
    arms: FloatArray, settings: FloatArray, policy_state: FloatArray, rng: RandomState, order: ArmIndexArray
) -> int:
    for arm in range(len(arms)):
        if arms[arm, IS_ELIGIBLE]:
            non_clicks = max(arms[arm, IMPRESSION_COUNT] - arms[arm, CLICK_COUNT], 0.0)
            arms[arm, SCORE] = draw_beta(rng, 1.0 + arms[arm, CLICK_COUNT], 1.0 + non_clicks)
    order[0] = find_cheapest_feasible_arm(arms, settings[ALPHA])
    return 1


CS_TS = RoutingPolicy(choose_arms, {})
