"""Groups of terms, such as all placements or all categories of one feature, and their learned priors.

The gradient of a prior variance is the outcome's score times the derivative of the term's effect with respect to that
variance. It is computed before the outcome is trained on, so priors are fitted to out-of-sample predictions.
"""

from typing import Any

import numpy as np

from bidshade.core.jit import kernel
from bidshade.core.simd import QUAD_LANE_COUNT, create_quad, load_quad, maximum, minimum, store_vector

# Term kinds. The first nine are also the indexes of their groups.
(
    CONSTANT, VALUE, EXACT_VALUE, FLOOR, PLACEMENT, PLACEMENT_VALUE, HOUR, CURRENT_BID, CURRENT_BID_RATIO,
    CATEGORY, NUMERIC, PAIR,
) = range(12)  # fmt: skip
# After the built-in groups there is one group per feature name, then one per pair.
FIRST_FEATURE_GROUP, FEATURE_GROUP_COUNT, MAX_PAIRS = 16, 64, 32
FIRST_PAIR_GROUP = FIRST_FEATURE_GROUP + FEATURE_GROUP_COUNT
GROUP_COUNT = FIRST_PAIR_GROUP + MAX_PAIRS

# Each term has an effect on four parameters of the win curve, which are the lanes of a quad.
LEVEL, LOG_SLOPE, FLOOR_LOG_ODDS, VALUE_WEIGHT = range(QUAD_LANE_COUNT)

# Group columns. PRECISION and DRIFT are quads, and TRUST is a scalar. Each is followed by three fields of its own size:
# the score and the information accumulated since its last step, and the decayed information of all previous steps.
PRECISION, DRIFT, TRUST = 0, 16, 32
SCORE_OFFSET, INFORMATION_OFFSET, _TOTAL_INFORMATION_OFFSET = 1, 2, 3
EFFECT_MEAN, EFFECT_VARIANCE, SAMPLE_COUNT = 36, 37, 38
GROUP_WIDTH = 40
GROUP_STATE = (("groups", "f4", (GROUP_COUNT, GROUP_WIDTH)), ("group_name_hashes", "u8", FEATURE_GROUP_COUNT))

_MAX_PROBES = 8
_MAX_LOG_STEP = 0.2
_MIN_PRECISION, MAX_PRECISION = 0.5, 1e5
_MIN_DRIFT, _MAX_DRIFT = 1e-13, 1e-4  # variance added per outcome of the whole model
_EFFECT_WINDOW_SAMPLES = 1_000.0


@kernel
def find_feature_group(policy_state: Any, name_hash: np.uint64) -> int:
    """Return the group index for `name_hash` by linear probing. If no probed slot is free, two names share a group."""
    slot = int(name_hash >> np.uint64(1)) % FEATURE_GROUP_COUNT
    for _ in range(_MAX_PROBES):
        if policy_state.group_name_hashes[slot] == name_hash or not policy_state.group_name_hashes[slot]:
            break
        slot = (slot + 1) % FEATURE_GROUP_COUNT
    return FIRST_FEATURE_GROUP + slot


@kernel
def reset_group(group: Any, constants: Any, kind: int) -> None:
    for column in range(GROUP_WIDTH):
        group[column] = 0
    prior_index = 0 if kind == CONSTANT else 2 if kind == PAIR else 1
    variances = (
        constants.level_variance[kind],
        constants.slope_variance[prior_index],
        constants.floor_log_odds_variance[prior_index],
        constants.value_weight_variance[prior_index],
    )
    for lane, variance in enumerate(variances):
        group[PRECISION + lane] = 1 / max(variance, 1 / MAX_PRECISION)
        group[DRIFT + lane] = constants.term_drift * variance
    group[TRUST] = 1


@kernel
def _take_log_step(group: Any, column: int, prior_information: float, decay: float, scale: float) -> Any:
    """Return the factor, about exp(Newton step), for the variances of the quad at `column`, and reset its sums."""
    score_column = column + SCORE_OFFSET * QUAD_LANE_COUNT
    information_column = column + INFORMATION_OFFSET * QUAD_LANE_COUNT
    total_column = column + _TOTAL_INFORMATION_OFFSET * QUAD_LANE_COUNT
    total_information = load_quad(group, total_column) * (1 - decay) + load_quad(group, information_column)
    step = load_quad(group, score_column) * scale / (total_information + prior_information)
    step = minimum(maximum(step, -_MAX_LOG_STEP), _MAX_LOG_STEP)
    store_vector(group, total_column, total_information)
    store_vector(group, information_column, create_quad(0, 0, 0, 0))
    store_vector(group, score_column, create_quad(0, 0, 0, 0))
    return (2.0 + step) / (2.0 - step)


@kernel
def update_priors(group: Any, constants: Any, scale: float) -> None:
    """Take a Newton step on the group's variances, drift rates and curve trust. `scale` multiplies the first two."""
    decay = constants.prior_decay
    variance_factor = _take_log_step(group, PRECISION, constants.variance_prior_information, decay, scale)
    precision = load_quad(group, PRECISION) / variance_factor
    store_vector(group, PRECISION, minimum(maximum(precision, _MIN_PRECISION), MAX_PRECISION))
    drift = load_quad(group, DRIFT) * _take_log_step(group, DRIFT, constants.drift_prior_information, decay, scale)
    store_vector(group, DRIFT, minimum(maximum(drift, _MIN_DRIFT), _MAX_DRIFT))

    information = group[TRUST + INFORMATION_OFFSET]
    total_information = group[TRUST + _TOTAL_INFORMATION_OFFSET] * (1 - decay) + information
    group[TRUST + _TOTAL_INFORMATION_OFFSET] = total_information
    trust = group[TRUST] + group[TRUST + SCORE_OFFSET] / (total_information + constants.trust_prior_information)
    if not information:  # unused curves slowly regain trust, so that they are eventually evaluated again
        trust += (1 - trust) * constants.trust_recovery_rate
    group[TRUST] = min(max(trust, 0.0), constants.max_trust)
    group[TRUST + SCORE_OFFSET] = group[TRUST + INFORMATION_OFFSET] = 0


@kernel
def record_effect(group: Any, effect: float) -> None:
    """Update the running mean and variance, over auctions, of the group's effect on the level."""
    group[SAMPLE_COUNT] = min(group[SAMPLE_COUNT] + 1, _EFFECT_WINDOW_SAMPLES)
    deviation = effect - group[EFFECT_MEAN]
    group[EFFECT_MEAN] += deviation / group[SAMPLE_COUNT]
    group[EFFECT_VARIANCE] += (deviation * (effect - group[EFFECT_MEAN]) - group[EFFECT_VARIANCE]) / group[SAMPLE_COUNT]
