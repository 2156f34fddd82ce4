"""Bandits with knapsacks, after Badanidiyuru et al.: maximize clicks within a budget and a horizon.

An impression consumes two resources, one round and some money. A dual price from 0 to 1 weights money against rounds,
and the arm with the highest upper click-rate bound per weighted unit is chosen. `alpha` is not used.
"""

import math

from bidshade.core.jit import kernel
from bidshade.core.rng import RandomState
from bidshade.core.spec import Parameter
from bidshade.routing.arm_statistics import (
    COST,
    IS_ELIGIBLE,
    IS_HALTED,
    PARAMETERS_OFFSET,
    POLICY_STATE_OFFSET,
    PRICE_FLAG,
    SCORE,
    ArmIndexArray,
    FloatArray,
    compute_upper_bound,
    find_max_score_arm,
    update_arm_statistics,
)
from bidshade.routing.policies.policy import BOUND_PARAMETERS, ROUND_COUNT_INDEX, RoutingPolicy, compute_bound_level

_BUDGET = PARAMETERS_OFFSET + len(BOUND_PARAMETERS)
_PURCHASE_COUNT, _TOTAL_SPEND, _MAX_OBSERVED_PRICE, _DUAL_PRICE = range(POLICY_STATE_OFFSET, POLICY_STATE_OFFSET + 4)
# Keeps a free exchange's score finite.
_MIN_RESOURCE_COST = 1e-9


@kernel
def _compute_affordable_cpm(settings: FloatArray, policy_state: FloatArray) -> float:
    """Return the CPM that would spend the remaining budget evenly over the remaining rounds."""
    remaining_rounds = max(settings[ROUND_COUNT_INDEX] - policy_state[_PURCHASE_COUNT], 1.0)
    return 1000 * (settings[_BUDGET] - policy_state[_TOTAL_SPEND]) / remaining_rounds


@kernel
def choose_arms(
    arms: FloatArray, settings: FloatArray, policy_state: FloatArray, rng: RandomState, order: ArmIndexArray
) -> int:
    level = compute_bound_level(settings)
    dual_price, affordable_cpm = policy_state[_DUAL_PRICE], _compute_affordable_cpm(settings, policy_state)
    for arm in range(len(arms)):
        if arms[arm, IS_ELIGIBLE]:
            resource_cost = 1.0 - dual_price + dual_price * arms[arm, COST] / affordable_cpm
            arms[arm, SCORE] = compute_upper_bound(arms, arm, level) / max(resource_cost, _MIN_RESOURCE_COST)
    order[0] = find_max_score_arm(arms)
    return 1


@kernel
def update_policy(
    arms: FloatArray, settings: FloatArray, policy_state: FloatArray, arm: int, new_flags: int, price: float
) -> None:
    """Take a gradient step on the dual price, and halt once the budget cannot cover the highest price seen."""
    update_arm_statistics(arms, settings, policy_state, arm, new_flags, price)
    if not new_flags & PRICE_FLAG:
        return
    if not policy_state[IS_HALTED]:
        step = (price / _compute_affordable_cpm(settings, policy_state) - 1.0) / math.sqrt(settings[ROUND_COUNT_INDEX])
        policy_state[_DUAL_PRICE] = min(max(policy_state[_DUAL_PRICE] + step, 0.0), 1.0)
    policy_state[_PURCHASE_COUNT] += 1.0
    policy_state[_TOTAL_SPEND] += price / 1000
    policy_state[_MAX_OBSERVED_PRICE] = max(policy_state[_MAX_OBSERVED_PRICE], price)
    if policy_state[_TOTAL_SPEND] + policy_state[_MAX_OBSERVED_PRICE] / 1000 > settings[_BUDGET]:
        policy_state[IS_HALTED] = 1.0


KNAPSACK = RoutingPolicy(
    choose_arms, BOUND_PARAMETERS | {"budget": Parameter(1000.0, low=1e-9)}, update_policy, state_size=4
)
