"""The interface of a routing policy, and the parameters that several policies share."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from bidshade.core.jit import kernel
from bidshade.core.rng import RandomState
from bidshade.core.spec import Parameter
from bidshade.routing.arm_statistics import PARAMETERS_OFFSET, ArmIndexArray, FloatArray, update_arm_statistics

ChooseArmsKernel = Callable[[FloatArray, FloatArray, FloatArray, RandomState, ArmIndexArray], int]
UpdatePolicyKernel = Callable[[FloatArray, FloatArray, FloatArray, int, int, float], None]

# The number of impressions that a policy plans for.
ROUND_COUNT_PARAMETER = Parameter(1_000_000, low=2, whole=True)
# The first parameters of each policy that uses confidence bounds. `confidence` multiplies a bound's level; the
# bound fails with probability at most exp(-level).
BOUND_PARAMETERS = {"horizon": ROUND_COUNT_PARAMETER, "confidence": Parameter(1.0, low=1e-3, high=100)}
ROUND_COUNT_INDEX, CONFIDENCE_INDEX = range(PARAMETERS_OFFSET, PARAMETERS_OFFSET + 2)


@kernel
def compute_bound_level(settings: FloatArray) -> float:
    return settings[CONFIDENCE_INDEX] * math.log(settings[ROUND_COUNT_INDEX])


@dataclass(frozen=True)
class RoutingPolicy:
    """A routing policy: two kernels over the arrays that arm_statistics.py defines.

    `choose_arms(arms, settings, policy_state, rng, order)` writes eligible arms into `order` and returns their count.
    At least one arm is eligible, and every eligible arm has impressions and a COST.

    `update_policy(arms, settings, policy_state, arm, new_flags, price)` applies the uncounted part of one report.

    `state_size` is the number of elements that the policy uses in `policy_state`, from POLICY_STATE_OFFSET on.
    """

    choose_arms: ChooseArmsKernel
    parameters: Mapping[str, Parameter]
    update_policy: UpdatePolicyKernel = update_arm_statistics
    state_size: int = 0
