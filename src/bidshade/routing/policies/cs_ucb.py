"""CS-UCB (cost-subsidized UCB), from section 3.2 of Xiang, cited in docs/exchanges.md.

It buys the cheapest arm whose upper click-rate bound is within alpha of the highest.
"""

import math

from bidshade.core.jit import kernel
from bidshade.core.rng import RandomState
from bidshade.core.spec import Parameter
from bidshade.routing.arm_statistics import (
    ALPHA,
    IMPRESSION_COUNT,
    IS_ELIGIBLE,
    SCORE,
    ArmIndexArray,
    FloatArray,
    compute_click_rate,
    find_cheapest_feasible_arm,
)
from bidshade.routing.policies.policy import ROUND_COUNT_INDEX, ROUND_COUNT_PARAMETER, RoutingPolicy

PADDING_PARAMETERS = {"horizon": ROUND_COUNT_PARAMETER, "padding": Parameter(4.0, high=100)}
_PADDING_INDEX = ROUND_COUNT_INDEX + 1


@kernel
def compute_padding(arms: FloatArray, settings: FloatArray, arm: int) -> float:
    """Return the confidence radius sqrt(padding * ln(horizon) / impressions)."""
    return math.sqrt(settings[_PADDING_INDEX] * math.log(settings[ROUND_COUNT_INDEX]) / arms[arm, IMPRESSION_COUNT])


@kernel
def choose_arms(
    arms: FloatArray, settings: FloatArray, policy_state: FloatArray, rng: RandomState, order: ArmIndexArray
) -> int:
    for arm in range(len(arms)):
        if arms[arm, IS_ELIGIBLE]:
            arms[arm, SCORE] = min(compute_click_rate(arms, arm) + compute_padding(arms, settings, arm), 1.0)
    order[0] = find_cheapest_feasible_arm(arms, settings[ALPHA])
    return 1


CS_UCB = RoutingPolicy(choose_arms, PADDING_PARAMETERS)
