"""The terms of an auction (categories, bins of numeric features, and pairs), and their Kalman updates.

Each term has a row in the main table. For each of its four effects the row holds the natural parameters G
(WEIGHTED_SUM) and H (INFORMATION_SUM) of a Gaussian likelihood. The effect is G / (H + the group's precision), so an
updated prior applies retroactively to all of the term's outcomes.
"""

import math
from typing import Any

import numpy as np

from bidshade.core.categories import FNV_OFFSET_BASIS, hash_combine
from bidshade.core.jit import kernel
from bidshade.core.numeric_features import get_name_bits
from bidshade.core.simd import (
    LANE_COUNT,
    QUAD_LANE_COUNT,
    broadcast,
    create_quad,
    load_quad,
    maximum,
    minimum,
    store_vector,
)
from bidshade.shading.policies import features
from bidshade.shading.policies.features import OUTCOME_COUNT, compute_value_bucket, make_bucket_key
from bidshade.shading.policies.landscape import linear
from bidshade.shading.policies.landscape.groups import (
    CATEGORY,
    CONSTANT,
    CURRENT_BID,
    CURRENT_BID_RATIO,
    DRIFT,
    EXACT_VALUE,
    FIRST_PAIR_GROUP,
    FLOOR,
    GROUP_WIDTH,
    HOUR,
    INFORMATION_OFFSET,
    MAX_PAIRS,
    NUMERIC,
    PAIR,
    PLACEMENT,
    PLACEMENT_VALUE,
    PRECISION,
    SCORE_OFFSET,
    VALUE,
    VALUE_WEIGHT,
    find_feature_group,
)
from bidshade.shading.policies.price_grid import ticks_to_cell
from bidshade.shading.policies.quantiles import compute_quantile_bin, find_numeric_feature_slot
from bidshade.shading.policy import MAX_FEATURES, Auction, Model
from bidshade.shading.table import NULL_ROW

# Row columns after OUTCOME_COUNT. The last three are quads; TRACE is d(effect) / d(log drift rate).
ERROR_SUM, ERROR_VARIANCE, UNSERVED_EXCESS = 1, 2, 3
WEIGHTED_SUM, INFORMATION_SUM, TRACE = 4, 8, 12
ROW_WIDTH = 16

MAX_TERMS = CATEGORY + 2 * MAX_FEATURES + MAX_PAIRS
NUMERIC_BIN_COUNT, _RANK_BIN_COUNT = 16, 256
# The linear input of a numeric feature is the logit of its rank, scaled to unit variance.
_RANK_SCORES = -np.log(_RANK_BIN_COUNT / (np.arange(_RANK_BIN_COUNT) + 0.5) - 1) * math.sqrt(3) / math.pi
_BYTE_VALUE_COUNT = 256  # parent indexes are bytes, so no stored value can index past the parent arrays below
_MIN_VARIANCE_RATIO = 0.25  # bounds the reduction of an effect's variance by one update; a round number
TERM_STATE = (("pair_parents", "u1", (MAX_PAIRS, 2)), ("pair_count", "i8"), ("mean_information", "f8"))
# The first `term_count` terms are valid, and those from `single_term_count` on are pairs. For a group that can be in
# a pair, `parent_keys` has its key and `parent_outcome_counts` that key's outcome count, or 0 if the auction lacks it.
TERM_SCRATCH = (
    *((name, "f4", (MAX_TERMS, QUAD_LANE_COUNT)) for name in ("effects", "effect_variances")),
    *((name, "f4", QUAD_LANE_COUNT) for name in ("effect_sum", "variance_sum")),
    ("parent_outcome_counts", "f4", _BYTE_VALUE_COUNT), ("parent_keys", "u8", _BYTE_VALUE_COUNT),
    *features.create_term_fields(MAX_TERMS), ("single_term_count", "i8"),
    *((name, "i8", MAX_TERMS) for name in ("term_groups", "term_input_indexes", "term_elapsed_outcomes")),
)  # fmt: skip


@kernel
def _add_term(model: Model, kind: int, group: int, key: np.uint64) -> int:
    model.scratch.term_groups[np.uint64(model.scratch.term_count)] = group
    return features.add_term(model, kind, key)


@kernel
def _add_bucket_term(model: Model, kind: int, key_kind: int, parent_key: np.uint64, bucket: int) -> int:
    """Append a term of a built-in `kind`, which is also its group index, and return its row index.

    `key_kind` is the corresponding kind of features.py, which is hashed into the key.
    """
    return _add_term(model, kind, kind, make_bucket_key(key_kind, parent_key, bucket))


@kernel
def _set_parent(model: Model, group: int, key: np.uint64, row_index: int) -> None:
    """Record the key and outcome count with which `group` enters pairs."""
    model.scratch.parent_keys[np.uint64(group)] = key
    model.scratch.parent_outcome_counts[np.uint64(group)] = model.rows[np.uint64(row_index), OUTCOME_COUNT]


@kernel
def get_pair_key(model: Model, parents: Any) -> np.uint64:
    """Return a pair's key, or 0 unless the auction has both parents and each has `min_pair_information`."""
    scratch = model.scratch
    outcome_count = min(scratch.parent_outcome_counts[parents[0]], scratch.parent_outcome_counts[parents[1]])
    if outcome_count * model.own.mean_information < model.constants.min_pair_information:
        return np.uint64(0)
    return hash_combine(scratch.parent_keys[parents[0]], np.int64(scratch.parent_keys[parents[1]]))


@kernel
def make_placement_value_key(placement: np.uint64, value_bucket: int) -> np.uint64:
    return make_bucket_key(features.PLACEMENT_VALUE, placement, value_bucket >> 2)


@kernel
def _add_feature_terms(model: Model, key: np.uint64, packed_number: np.uint64) -> None:
    """Append the category term and the quantile term of one feature, where they apply, and set its linear input."""
    scratch, name_hash = model.scratch, get_name_bits(packed_number)
    group, slot = find_feature_group(model.own, name_hash), find_numeric_feature_slot(model, packed_number)
    row_index = NULL_ROW
    if features.is_category(model, key, packed_number):
        row_index = _add_term(model, CATEGORY, group, key)
        # A numeric feature uses its existing category rows, but gets no new ones.
        scratch.term_count -= row_index == NULL_ROW and slot >= 0
    _set_parent(model, group, key, row_index)
    rank = compute_quantile_bin(model, slot, packed_number, _RANK_BIN_COUNT)
    if rank >= 0:
        input_index = linear.FIRST_NUMERIC_FEATURE + slot
        scratch.term_input_indexes[scratch.term_count] = input_index
        scratch.inputs[input_index] = _RANK_SCORES[rank]
        scratch.input_count = max(scratch.input_count, input_index + 1)
        bin_key = make_bucket_key(features.NUMERIC_FINE, name_hash, rank * NUMERIC_BIN_COUNT // _RANK_BIN_COUNT)
        row_index = _add_term(model, NUMERIC, group, bin_key)
        # Pairs use the quartile.
        _set_parent(model, group, name_hash + np.uint64(rank * 4 // _RANK_BIN_COUNT), row_index)


@kernel
def extract_terms(model: Model, auction: Auction, log_value: float) -> None:
    """Write the auction's terms and linear inputs to scratch. A term with no outcomes has the row index NULL_ROW."""
    scratch, state, inputs = model.scratch, model.own, model.scratch.inputs
    for start in range(0, FIRST_PAIR_GROUP, LANE_COUNT):
        store_vector(scratch.parent_outcome_counts, start, broadcast(0.0))
    for start in range(0, linear.LINEAR_SIZE, LANE_COUNT):
        store_vector(inputs, start, broadcast(0.0))
    typical_log_value, value_bucket = features.get_typical_log_value(model, log_value), compute_value_bucket(log_value)
    inputs[linear.INTERCEPT], inputs[linear.LOG_VALUE] = 1, log_value - typical_log_value
    scratch.term_count, scratch.input_count = 0, linear.LOG_VALUE + 1

    _add_bucket_term(model, CONSTANT, features.CONSTANT, FNV_OFFSET_BASIS, 0)
    row_index = _add_bucket_term(model, VALUE, features.VALUE_MEDIUM, FNV_OFFSET_BASIS, value_bucket >> 1)
    _set_parent(model, VALUE, make_bucket_key(features.VALUE_COARSE, FNV_OFFSET_BASIS, value_bucket >> 3), row_index)
    row_index = _add_term(model, EXACT_VALUE, EXACT_VALUE, features.make_exact_value_key(auction.value))
    scratch.term_count -= not features.is_recurring_value(model, row_index)
    if auction.low > 1:
        _add_bucket_term(model, FLOOR, features.FLOOR, FNV_OFFSET_BASIS, ticks_to_cell(auction.low))
        inputs[linear.HAS_FLOOR], inputs[linear.LOG_FLOOR] = 1, math.log(auction.low * math.e) - typical_log_value
        scratch.input_count = linear.LOG_FLOOR + 1
    if features.has_placement(auction):
        row_index = _add_term(model, PLACEMENT, PLACEMENT, auction.placement)
        _set_parent(model, PLACEMENT, auction.placement, row_index)
        if model.rows[row_index, OUTCOME_COUNT] * state.mean_information >= model.constants.min_cross_information:
            cross_key = make_placement_value_key(auction.placement, value_bucket)
            _add_term(model, PLACEMENT_VALUE, PLACEMENT_VALUE, cross_key)
    if auction.current_bid:
        bid_bucket, ratio_bucket = features.get_current_bid_buckets(auction)
        _add_bucket_term(model, CURRENT_BID, features.CURRENT_BID, features.CURRENT_BID_KEY, bid_bucket)
        _add_bucket_term(model, CURRENT_BID_RATIO, features.CURRENT_BID_RATIO, features.CURRENT_BID_KEY, ratio_bucket)
        inputs[linear.HAS_CURRENT_BID] = 1
        inputs[linear.LOG_CURRENT_BID] = math.log(2 * max(auction.current_bid, 1.0)) - log_value
        scratch.input_count = linear.CURRENT_BID_STEP + 1
    if not math.isnan(auction.time):
        hour = int(auction.time) // 3600 % 24
        row_index = _add_bucket_term(model, HOUR, features.HOUR, FNV_OFFSET_BASIS, hour)
        _set_parent(model, HOUR, make_bucket_key(features.HOUR, FNV_OFFSET_BASIS, hour // 4), row_index)
    for index in range(len(auction.feature_keys)):
        _add_feature_terms(model, auction.feature_keys[index], auction.packed_numbers[index])

    scratch.single_term_count = scratch.term_count
    for index in range(min(state.pair_count, MAX_PAIRS)):
        key = get_pair_key(model, state.pair_parents[index])
        if key:
            _add_term(model, PAIR, FIRST_PAIR_GROUP + index, key)


@kernel
def sum_effects(model: Model) -> None:
    """Write each term's posterior means and variances, and their sums over the terms, to scratch."""
    scratch = model.scratch
    effect_sum = variance_sum = create_quad(0, 0, 0, 0)
    for term_index in range(np.uint64(scratch.term_count)):
        start = scratch.term_rows[term_index] * ROW_WIDTH
        precision = load_quad(model.own.groups, scratch.term_groups[term_index] * GROUP_WIDTH + PRECISION)
        variance = 1.0 / (load_quad(model.rows, start + INFORMATION_SUM) + precision)
        effect = load_quad(model.rows, start + WEIGHTED_SUM) * variance
        store_vector(scratch.effects, np.int64(term_index) * QUAD_LANE_COUNT, effect)
        store_vector(scratch.effect_variances, np.int64(term_index) * QUAD_LANE_COUNT, variance)
        effect_sum, variance_sum = effect_sum + effect, variance_sum + variance
    store_vector(scratch.effect_sum, 0, effect_sum)
    store_vector(scratch.variance_sum, 0, variance_sum)


@kernel
def get_linear_effect(policy_state: Any, scratch: Any, term_index: int) -> float:
    """Return the contribution to the level, at a fixed price, of the linear inputs that correspond to a term."""
    kind, inputs, weights = scratch.term_kinds[term_index], scratch.inputs, policy_state.weights
    if kind == VALUE:  # the pivot also depends on the value
        weight = weights[linear.LOG_VALUE] + scratch.effect_sum[VALUE_WEIGHT] - scratch.slope / scratch.attenuation
        return inputs[linear.LOG_VALUE] * weight
    if kind in (FLOOR, CURRENT_BID):
        index = linear.HAS_FLOOR if kind == FLOOR else linear.HAS_CURRENT_BID
        return inputs[index] * weights[index] + inputs[index + 1] * weights[index + 1]
    index = scratch.term_input_indexes[term_index]
    return inputs[index] * weights[index] if kind == NUMERIC else 0.0


@kernel
def _add_to_group(groups: Any, start: int, derivative: Any, score: Any, information: Any) -> None:
    """Accumulate the score and information of the group's hyperparameter quad at offset `start`."""
    offset = start + SCORE_OFFSET * QUAD_LANE_COUNT
    store_vector(groups, offset, load_quad(groups, offset) + derivative * score)
    offset = start + INFORMATION_OFFSET * QUAD_LANE_COUNT
    store_vector(groups, offset, load_quad(groups, offset) + derivative * derivative * information)


@kernel
def update_terms(model: Model, score: Any, information: Any, damping: float) -> None:
    """Apply a diagonal Kalman update to each term in scratch. `score` and `information` are quads, by effect."""
    scratch, rows, groups = model.scratch, model.rows, model.own.groups
    damped_score, damped_information = score * damping, information * damping
    for term_index in range(np.uint64(scratch.term_count)):
        start, group_start = scratch.term_rows[term_index] * ROW_WIDTH, scratch.term_groups[term_index] * GROUP_WIDTH
        effect = load_quad(scratch.effects, np.int64(term_index) * QUAD_LANE_COUNT)
        variance = load_quad(scratch.effect_variances, np.int64(term_index) * QUAD_LANE_COUNT)
        trace = load_quad(rows, start + TRACE)
        drift = load_quad(groups, group_start + DRIFT) * scratch.term_elapsed_outcomes[term_index]
        prior_derivative = effect * variance * load_quad(groups, group_start + PRECISION)
        _add_to_group(groups, group_start + PRECISION, prior_derivative, score, information)
        _add_to_group(groups, group_start + DRIFT, trace, score, information)

        variance_ratio = maximum(1.0 - variance * damped_information, _MIN_VARIANCE_RATIO)
        scale = 1.0 / variance_ratio
        information_sum = load_quad(rows, start + INFORMATION_SUM) + damped_information * scale
        weighted_sum = load_quad(rows, start + WEIGHTED_SUM) + (damped_score + damped_information * effect) * scale
        decay = 1.0 / (1.0 + drift * information_sum)
        store_vector(rows, start + INFORMATION_SUM, information_sum * decay)
        store_vector(rows, start + WEIGHTED_SUM, weighted_sum * decay)
        # d(log variance) / d(log drift rate) is 1/2 in the steady state, and smaller before it.
        elasticity = minimum(drift / (drift + variance * variance * model.own.mean_information), 0.5)
        store_vector(rows, start + TRACE, trace * variance_ratio * decay + elasticity * variance * damped_score)
