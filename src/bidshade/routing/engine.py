"""The select and record steps that the Router and the simulations share.

They implement what is common to all policies: availability, initial exploration, lost bids and the totals.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bidshade.core.jit import compile_cached, kernel
from bidshade.core.rng import RandomState, create_random_state, draw_index, draw_uniform
from bidshade.core.spec import parse_spec
from bidshade.core.validation import validate_number
from bidshade.routing.arm_statistics import (
    ARM_COLUMN_COUNT,
    BID_COUNT,
    BID_FLAG,
    COST,
    IMPRESSION_COUNT,
    IMPRESSION_FLAG,
    IS_ELIGIBLE,
    IS_HALTED,
    LOSS_STREAK,
    MAX_LOSS_STREAK,
    POLICY_STATE_OFFSET,
    PRICE_COUNT,
    PRICE_SUM,
    TOTALS_OFFSET,
    ArmIndexArray,
    FloatArray,
    increment_counts,
)
from bidshade.routing.policies.policy import ChooseArmsKernel, RoutingPolicy, UpdatePolicyKernel
from bidshade.routing.policies.registry import ROUTING_POLICIES

AvailabilityMask = NDArray[np.bool_]

# A losing streak this many times an exchange's mean number of bids per win is unlikely to be random.
_LOSS_STREAK_FACTOR = 20.0
# A count that has decayed below this is treated as 0.
_MIN_DECAYED_COUNT = 1e-6


class RoutingModel(NamedTuple):
    """A policy and the arrays that it runs on."""

    policy: RoutingPolicy
    arms: FloatArray
    settings: FloatArray
    policy_state: FloatArray
    rng: RandomState


def create_routing_model(
    spec: str, arm_count: int, alpha: float, seed: int | None, half_life: float | None
) -> RoutingModel:
    """Create an untrained model from a policy `spec`, such as "cs-ucb:padding=2". `half_life` is in impressions."""
    policy, parameters = parse_spec(spec, ROUTING_POLICIES)
    alpha = validate_number(alpha, "alpha", 0, 1)
    decay = 1.0 if half_life is None else 0.5 ** (1 / validate_number(half_life, "half_life", 1, 1e18))
    settings = np.array([alpha, decay, *parameters.values()], dtype=np.float64)
    state = np.zeros(POLICY_STATE_OFFSET + policy.state_size)
    return RoutingModel(policy, np.zeros((arm_count, ARM_COLUMN_COUNT)), settings, state, create_random_state(seed))


@kernel
def _update_eligibility(arms: FloatArray, available: AvailabilityMask, rng: RandomState) -> None:
    """Set IS_ELIGIBLE from `available`, backing off from exchanges that keep losing.

    Lost bids give no click data, so an exchange that never sells would keep its optimistic score. Beyond
    MAX_LOSS_STREAK it is eligible with probability max_streak / streak, unless no other exchange is eligible.
    """
    has_eligible_arm = False
    for arm in range(len(arms)):
        streak, max_streak = arms[arm, LOSS_STREAK], arms[arm, MAX_LOSS_STREAK]
        is_eligible = available[arm] and (streak <= max_streak or draw_uniform(rng) * streak < max_streak)
        arms[arm, IS_ELIGIBLE] = is_eligible
        has_eligible_arm |= is_eligible
    if not has_eligible_arm:
        for arm in range(len(arms)):
            arms[arm, IS_ELIGIBLE] = available[arm]


@kernel
def select_exchanges(
    choose_arms: ChooseArmsKernel,
    arms: FloatArray,
    settings: FloatArray,
    policy_state: FloatArray,
    rng: RandomState,
    available: AvailabilityMask,
    order: ArmIndexArray,
) -> int:
    """Write the arms to try into `order`, and return their count, which is 0 if the policy has stopped buying."""
    if policy_state[IS_HALTED]:
        return 0
    _update_eligibility(arms, available, rng)
    untried_count = 0
    for arm in range(len(arms)):
        # Check both counts: a late price can arrive after the exchange's impressions have decayed.
        if min(arms[arm, PRICE_COUNT], arms[arm, IMPRESSION_COUNT]) >= _MIN_DECAYED_COUNT:
            arms[arm, COST] = arms[arm, PRICE_SUM] / arms[arm, PRICE_COUNT]
        elif arms[arm, IS_ELIGIBLE]:
            order[untried_count] = arm
            untried_count += 1
    if untried_count:
        # Pick an untried arm at random, so that choices made before any report arrives are spread over the arms.
        order[0] = order[draw_index(rng, untried_count)]
        return 1
    return choose_arms(arms, settings, policy_state, rng, order)


@kernel
def record_outcome(
    update_policy: UpdatePolicyKernel, arms: FloatArray, settings: FloatArray, policy_state: FloatArray,
    arm: int, new_flags: int, price: float,
) -> None:  # fmt: skip
    """Record a report for `arm`. `new_flags` must contain only flags that have not been counted for this choice."""
    row = arms[arm]
    if new_flags & IMPRESSION_FLAG:
        row[LOSS_STREAK] = 0.0
    elif new_flags & BID_FLAG:
        if row[LOSS_STREAK] == 0.0:
            bid_count, win_count = row[TOTALS_OFFSET + BID_COUNT], row[TOTALS_OFFSET + IMPRESSION_COUNT]
            row[MAX_LOSS_STREAK] = _LOSS_STREAK_FACTOR * (bid_count + 1.0) / (win_count + 1.0)
        row[LOSS_STREAK] += 1.0
    increment_counts(row, TOTALS_OFFSET, new_flags, price)
    update_policy(arms, settings, policy_state, arm, new_flags, price)


@cache
def build_select_function(choose_arms: ChooseArmsKernel) -> Callable[..., Any]:
    """Compile `select_exchanges` for one policy.

    The compiled function returns the arm if it selects exactly one, which saves Python an array read. Otherwise it
    returns -1 - n, with the n selected arms in `order`.
    """

    def select_once(
        arms: FloatArray,
        settings: FloatArray,
        policy_state: FloatArray,
        rng: RandomState,
        available: AvailabilityMask,
        order: ArmIndexArray,
    ) -> int:
        length = select_exchanges(choose_arms, arms, settings, policy_state, rng, available, order)
        return order[0] if length == 1 else -1 - length

    return compile_cached(select_once)


@cache
def build_record_function(update_policy: UpdatePolicyKernel) -> Callable[..., Any]:
    """Compile `record_outcome` for one policy."""

    def record_once(
        arms: FloatArray, settings: FloatArray, policy_state: FloatArray, arm: int, new_flags: int, price: float
    ) -> None:
        record_outcome(update_policy, arms, settings, policy_state, arm, new_flags, price)

    return compile_cached(record_once)
