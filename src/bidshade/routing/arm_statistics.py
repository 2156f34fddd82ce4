"""The layout of the routing arrays, and the kernels that policies share. `arms` has one row for each exchange."""

import math

import numpy as np
from numpy.typing import NDArray

from bidshade.core.jit import kernel

FloatArray = NDArray[np.float64]
ArmIndexArray = NDArray[np.int64]

# What a report can contain, as bit flags. The first four columns of `arms` count them, in the same order.
BID_FLAG, IMPRESSION_FLAG, CLICK_FLAG, PRICE_FLAG = 1, 2, 4, 8
FLAG_COUNT = 4
BID_COUNT, IMPRESSION_COUNT, CLICK_COUNT, PRICE_COUNT, PRICE_SUM = range(5)
# The columns above decay if the router has a half-life. They are repeated from TOTALS_OFFSET on, without decay.
TOTALS_OFFSET = 5
# Consecutive lost bids, and the number beyond which the exchange is eligible less often.
LOSS_STREAK, MAX_LOSS_STREAK = 10, 11
SAVED_COLUMN_COUNT = 12
# Scratch columns, valid for one choice: whether the exchange may be chosen, its mean CPM, and three for the policy.
IS_ELIGIBLE, COST, SCORE, ESTIMATE, VARIANCE = range(12, 17)
ARM_COLUMN_COUNT = 17

# Indexes into `settings`. A policy's parameters follow, in the order in which it declares them.
ALPHA, DECAY_FACTOR, PARAMETERS_OFFSET = range(3)
# Indexes into `policy_state`. A policy sets IS_HALTED to stop buying, and defines the other elements itself.
IS_HALTED, POLICY_STATE_OFFSET = range(2)


@kernel
def increment_counts(row: FloatArray, first_column: int, new_flags: int, price: float) -> None:
    """Add the flags in `new_flags`, and `price` if it is among them, to the columns from `first_column` on."""
    for bit in range(FLAG_COUNT):
        row[first_column + bit] += (new_flags >> bit) & 1
    if new_flags & PRICE_FLAG:
        row[first_column + PRICE_SUM] += price


@kernel
def update_arm_statistics(
    arms: FloatArray, settings: FloatArray, policy_state: FloatArray, arm: int, new_flags: int, price: float
) -> None:
    """Decay all counts if the report has an impression, then add it to `arm`. This is the default `update_policy`."""
    if new_flags & IMPRESSION_FLAG and settings[DECAY_FACTOR] < 1.0:
        for decayed_arm in range(len(arms)):
            for column in range(TOTALS_OFFSET):
                arms[decayed_arm, column] *= settings[DECAY_FACTOR]
    increment_counts(arms[arm], 0, new_flags, price)


@kernel
def compute_click_rate(arms: FloatArray, arm: int) -> float:
    # A late click can outweigh its impression, which has decayed since.
    return min(arms[arm, CLICK_COUNT] / arms[arm, IMPRESSION_COUNT], 1.0)


@kernel
def compute_upper_bound(arms: FloatArray, arm: int, level: float) -> float:
    """Return Chernoff's upper bound on the click rate, which fails with probability at most exp(-level)."""
    rate, scaled_level = compute_click_rate(arms, arm), level / arms[arm, IMPRESSION_COUNT]
    return min(rate + scaled_level + math.sqrt(scaled_level * (2 * rate + scaled_level)), 1.0)


@kernel
def compute_lower_bound(arms: FloatArray, arm: int, level: float) -> float:
    """Return Bernstein's lower bound on the click rate, which fails with probability at most exp(-level)."""
    rate, scaled_level = compute_click_rate(arms, arm), level / arms[arm, IMPRESSION_COUNT]
    return max(rate + scaled_level * 2 / 3 - math.sqrt(scaled_level * (2 * rate + scaled_level * 4 / 9)), 0.0)


@kernel
def find_max_score_arm(arms: FloatArray) -> int:
    """Return the first eligible arm with the highest SCORE."""
    best = -1
    for arm in range(len(arms)):
        if arms[arm, IS_ELIGIBLE] and (best < 0 or arms[arm, SCORE] > arms[best, SCORE]):
            best = arm
    return best


@kernel
def find_min_qualifying_arm(arms: FloatArray, column: int, threshold: float) -> int:
    """Return the first arm with the minimum in `column`, among eligible arms with SCORE >= `threshold`; or -1."""
    best = -1
    for arm in range(len(arms)):
        qualifies = arms[arm, IS_ELIGIBLE] and arms[arm, SCORE] >= threshold
        if qualifies and (best < 0 or arms[arm, column] < arms[best, column]):
            best = arm
    return best


@kernel
def find_cheapest_feasible_arm(arms: FloatArray, alpha: float) -> int:
    """Return the eligible arm with the lowest COST whose SCORE is at least (1 - alpha) times the highest."""
    return find_min_qualifying_arm(arms, COST, (1.0 - alpha) * arms[find_max_score_arm(arms), SCORE])
