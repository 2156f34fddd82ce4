"""CC-UCB (cost-aware cascading UCB), from section 3.3 of Xiang, cited in docs/exchanges.md.

An arm's score is its upper click-rate bound divided by its lower cost bound. The cascade lists the arms within alpha
of the highest score, in descending order.
"""

from bidshade.core.jit import kernel
from bidshade.core.rng import RandomState
from bidshade.core.spec import Parameter
from bidshade.routing.arm_statistics import (
    ALPHA,
    COST,
    IS_ELIGIBLE,
    PARAMETERS_OFFSET,
    SCORE,
    ArmIndexArray,
    FloatArray,
    compute_click_rate,
    find_max_score_arm,
)
from bidshade.routing.policies.cs_ucb import PADDING_PARAMETERS, compute_padding
from bidshade.routing.policies.policy import RoutingPolicy

_TOP_PRICE = PARAMETERS_OFFSET + len(PADDING_PARAMETERS)
# In the paper the cost's lower bound can reach 0, and is then used as a divisor.
MIN_COST = 1e-6


@kernel
def choose_arms(
    arms: FloatArray, settings: FloatArray, policy_state: FloatArray, rng: RandomState, order: ArmIndexArray
) -> int:
    for arm in range(len(arms)):
        if arms[arm, IS_ELIGIBLE]:
            padding = compute_padding(arms, settings, arm)
            cost = max(arms[arm, COST] / settings[_TOP_PRICE] - padding, MIN_COST)
            arms[arm, SCORE] = (compute_click_rate(arms, arm) + padding) / cost
    threshold = (1.0 - settings[ALPHA]) * arms[find_max_score_arm(arms), SCORE]
    length = 0
    for arm in range(len(arms)):
        if arms[arm, IS_ELIGIBLE] and arms[arm, SCORE] >= threshold:
            index = length  # insertion sort
            while index and arms[order[index - 1], SCORE] < arms[arm, SCORE]:
                order[index] = order[index - 1]
                index -= 1
            order[index] = arm
            length += 1
    return length


CC_UCB = RoutingPolicy(choose_arms, PADDING_PARAMETERS | {"top_price": Parameter(10.0, low=1e-9)})
