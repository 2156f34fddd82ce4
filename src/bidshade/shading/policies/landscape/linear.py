"""The global linear weights, trained by a Kalman filter with a full covariance matrix."""

from typing import Any

import numpy as np

from bidshade.core.jit import kernel
from bidshade.core.simd import LANE_COUNT, broadcast, load_vector, reduce_sum, store_vector
from bidshade.shading.policy import MAX_FEATURES

# Weight indexes. BASE_LOG_SLOPE, BASE_FLOOR_LOG_ODDS and CURRENT_BID_STEP set the curve's shape; the others multiply
# inputs of the level. Inputs that are often absent come last, so that loops can stop before them.
(
    BASE_LOG_SLOPE, BASE_FLOOR_LOG_ODDS, INTERCEPT, LOG_VALUE, HAS_FLOOR, LOG_FLOOR, HAS_CURRENT_BID, LOG_CURRENT_BID,
    CURRENT_BID_STEP, FIRST_NUMERIC_FEATURE,
) = range(10)  # fmt: skip
LINEAR_SIZE = (FIRST_NUMERIC_FEATURE + MAX_FEATURES + LANE_COUNT - 1) & -LANE_COUNT
LINEAR_STATE = (
    ("weights", "f4", LINEAR_SIZE), ("covariance", "f4", (LINEAR_SIZE, LINEAR_SIZE)), ("weight_count", "i8"),
)  # fmt: skip
# Inputs from `input_count` on are 0. Training scales the others in place into derivatives of the log-odds.
LINEAR_SCRATCH = (("inputs", "f4", LINEAR_SIZE), ("gains", "f4", LINEAR_SIZE), ("input_count", "i8"))


@kernel
def get_prior_variance(constants: Any, index: int) -> float:
    return constants.weight_variance[min(index, FIRST_NUMERIC_FEATURE)]


def initialize_weights(policy_state: Any, constants: Any) -> None:
    policy_state.weights[:] = 0
    policy_state.weights[BASE_LOG_SLOPE] = np.log(constants.prior_slope)
    policy_state.weights[BASE_FLOOR_LOG_ODDS] = constants.prior_floor_log_odds
    policy_state.weights[[INTERCEPT, LOG_VALUE]] = constants.prior_level, constants.prior_value_weight
    policy_state.covariance[:] = np.diag([get_prior_variance(constants, index) for index in range(LINEAR_SIZE)])


@kernel
def compute_weighted_sum(policy_state: Any, scratch: Any) -> float:
    products = broadcast(0.0)
    for start in range(0, scratch.input_count, LANE_COUNT):
        products += load_vector(scratch.inputs, start) * load_vector(policy_state.weights, start)
    return reduce_sum(products)


@kernel
def compute_gains(policy_state: Any, scratch: Any) -> float:
    """Write covariance @ inputs to `scratch.gains`, and return the variance of weights @ inputs."""
    policy_state.weight_count = min(max(policy_state.weight_count, scratch.input_count), LINEAR_SIZE)
    variance, covariance = broadcast(0.0), policy_state.covariance
    for start in range(0, policy_state.weight_count, LANE_COUNT):
        gains = broadcast(0.0)
        for index in range(np.uint64(scratch.input_count)):
            gains += load_vector(covariance, np.int64(index) * LINEAR_SIZE + start) * scratch.inputs[index]
        store_vector(scratch.gains, start, gains)
        variance += gains * load_vector(scratch.inputs, start)
    return max(reduce_sum(variance), 0.0)


@kernel
def update_weights(policy_state: Any, scratch: Any, score: float, information: float) -> None:
    """Apply the Kalman update for a damped `score` and `information`. Call `compute_gains` first."""
    covariance = policy_state.covariance
    for start in range(0, policy_state.weight_count, LANE_COUNT):
        gains = load_vector(scratch.gains, start)
        store_vector(policy_state.weights, start, load_vector(policy_state.weights, start) + gains * score)
        gains *= information
        for index in range(np.uint64(policy_state.weight_count)):
            offset = np.int64(index) * LINEAR_SIZE + start
            store_vector(covariance, offset, load_vector(covariance, offset) - gains * scratch.gains[index])


@kernel
def inflate_covariance(policy_state: Any, constants: Any, outcome_count: int) -> None:
    """Move the covariance towards the prior by the drift of `outcome_count` outcomes, so the gains stay positive."""
    fraction, covariance = constants.weight_drift * outcome_count, policy_state.covariance
    for index in range(min(policy_state.weight_count, LINEAR_SIZE)):
        for start in range(index * LINEAR_SIZE, index * LINEAR_SIZE + policy_state.weight_count, LANE_COUNT):
            store_vector(covariance, start, load_vector(covariance, start) * (1 - fraction))
        covariance[index, index] += fraction * get_prior_variance(constants, index)
