"""Online search for interacting pairs of features.

A candidate pair does not affect bids. It accumulates the model's residuals by hashed pair key, and is promoted to a
group of terms once those sums significantly predict later residuals. A pair that adds nothing to its parents is
therefore not promoted.
"""

import math
from typing import Any

import numpy as np

from bidshade.core.categories import FNV_OFFSET_BASIS, hash_combine
from bidshade.core.jit import kernel, outlined_kernel
from bidshade.core.rng import splitmix64_mix
from bidshade.core.simd import LANE_COUNT, broadcast, store_vector
from bidshade.shading.policies.landscape.curves import CURVE_CELL_COUNT, CURVE_WIDTH
from bidshade.shading.policies.landscape.groups import (
    EFFECT_VARIANCE,
    FIRST_FEATURE_GROUP,
    FIRST_PAIR_GROUP,
    HOUR,
    MAX_PAIRS,
    PAIR,
    PLACEMENT,
    VALUE,
    reset_group,
)
from bidshade.shading.policies.landscape.terms import get_pair_key
from bidshade.shading.policy import Model
from bidshade.shading.table import claim

MAX_CANDIDATES = 96
# Columns of `candidate_sums`: the sum of predicted times actual residuals, its variance, and the total information.
_SCORE, _SCORE_VARIANCE, _INFORMATION = range(3)
PAIR_STATE = (
    ("candidate_parents", "u1", (MAX_CANDIDATES, 2)), ("candidate_sums", "f4", (MAX_CANDIDATES, 3)),
    ("candidate_count", "i8"), ("candidate_cursor", "i8"), ("group_last_seen", "i8", FIRST_PAIR_GROUP),
)  # fmt: skip
PAIR_SCRATCH = (("active_groups", "u1", FIRST_PAIR_GROUP),)
_ACTIVE_WINDOW_OUTCOMES = 20_000  # a group must have been sampled this recently to enter a candidate
_RETENTION_Z_SCORE = 1.5  # a candidate with a higher z-score is not replaced


@kernel
def _get_or_create_sums_row(model: Model, index: int) -> int:
    """Return the index of the candidate's row in the curve table: a (score, information) pair per hash bucket."""
    return claim(model.curves, hash_combine(FNV_OFFSET_BASIS ^ np.uint64(2), index))


@kernel
def _get_max_candidates(model: Model) -> int:
    return min(MAX_CANDIDATES, len(model.curves.entries) // 4)


@kernel
def screen_candidates(model: Model, score: float, information: float) -> None:
    """Update the candidates' sums. `score` and `information` are with respect to the log-odds.

    Outcomes are sampled in proportion to |score|, because most carry little information.
    """
    state, constants, rows = model.own, model.constants, model.curves.rows
    probability = min(abs(score) * constants.screening_rate / state.mean_information, 1.0)
    # Hash the clock instead of drawing from `rng`: learning must not depend on a replica's random state.
    if np.int64(splitmix64_mix(np.uint64(model.table.clock)) >> np.uint64(11)) * 2.0**-53 >= probability:
        return
    score, information = score / probability, information / probability
    precision = 1.0 / constants.candidate_variance
    for index in range(min(state.candidate_count, _get_max_candidates(model))):
        key, totals = get_pair_key(model, state.candidate_parents[index]), state.candidate_sums[index]
        totals[_INFORMATION] += information
        if key:
            row_index = _get_or_create_sums_row(model, index)
            column = 2 * (int(key >> np.uint64(40)) % CURVE_CELL_COUNT)
            product = score * rows[row_index, column] / (rows[row_index, column + 1] + precision)
            totals[_SCORE] += product
            totals[_SCORE_VARIANCE] += product * product
            rows[row_index, column] += score
            rows[row_index, column + 1] += information


@kernel
def _exceeds_z_score(totals: Any, z_score: float) -> bool:
    return totals[_SCORE] > z_score * math.sqrt(totals[_SCORE_VARIANCE])


@kernel
def _contains_pair(pairs: Any, count: int, first: int, second: int) -> bool:
    is_present = False
    for index in range(min(count, len(pairs))):
        is_present |= pairs[index, 0] == first and pairs[index, 1] == second
    return is_present


@kernel
def _promote_candidate(policy_state: Any, constants: Any, index: int) -> None:
    """Make candidate `index` a pair group. If all are in use, replace the one with the lowest effect variance."""
    slot = int(policy_state.pair_count)
    if slot < MAX_PAIRS:
        policy_state.pair_count += 1
    else:
        slot = 0
        for pair_index in range(MAX_PAIRS):
            variance = policy_state.groups[FIRST_PAIR_GROUP + pair_index, EFFECT_VARIANCE]
            slot = pair_index if variance < policy_state.groups[FIRST_PAIR_GROUP + slot, EFFECT_VARIANCE] else slot
    reset_group(policy_state.groups[FIRST_PAIR_GROUP + slot], constants, PAIR)
    for side in range(2):
        policy_state.pair_parents[slot, side] = policy_state.candidate_parents[index, side]
        policy_state.candidate_parents[index, side] = 0
    policy_state.candidate_sums[index, _SCORE] = 0


@kernel
def _find_free_slot(model: Model) -> int:
    """Return an unused slot, or that of the insignificant candidate with the most information, or -1 if none."""
    state, slot, max_information = model.own, -1, model.constants.trial_information
    for index in range(_get_max_candidates(model)):
        totals = state.candidate_sums[index]
        if not state.candidate_parents[index, 0]:
            return index
        if totals[_INFORMATION] > max_information and not _exceeds_z_score(totals, _RETENTION_Z_SCORE):
            slot, max_information = index, totals[_INFORMATION]
    return slot


@outlined_kernel
def review_candidates(model: Model, promotion_z: float) -> None:
    """Promote the candidates whose z-score exceeds `promotion_z`, and fill free slots round-robin with other pairs."""
    state, active_groups, active_count = model.own, model.scratch.active_groups, 0
    for index in range(min(state.candidate_count, MAX_CANDIDATES)):
        if _exceeds_z_score(state.candidate_sums[index], promotion_z):
            _promote_candidate(state, model.constants, index)
    for group in range(FIRST_PAIR_GROUP):
        is_parent = group >= FIRST_FEATURE_GROUP or group in (VALUE, PLACEMENT, HOUR)
        if is_parent and state.group_last_seen[group] > max(model.table.clock - _ACTIVE_WINDOW_OUTCOMES, 0):
            active_groups[active_count] = group
            active_count += 1
    slot = _find_free_slot(model)
    for _ in range(active_count * active_count):
        if slot < 0:
            return
        state.candidate_cursor = cursor = (state.candidate_cursor + 1) % (active_count * active_count)
        first, second = active_groups[cursor // active_count], active_groups[cursor % active_count]
        if not (
            first >= second
            or (first == VALUE and second == PLACEMENT)  # already a built-in term
            or _contains_pair(state.pair_parents, state.pair_count, first, second)
            or _contains_pair(state.candidate_parents, state.candidate_count, first, second)
        ):
            state.candidate_parents[slot, 0], state.candidate_parents[slot, 1] = first, second
            state.candidate_count = max(state.candidate_count, slot + 1)
            for column in range(3):
                state.candidate_sums[slot, column] = 0
            start = _get_or_create_sums_row(model, slot) * CURVE_WIDTH
            for offset in range(start, start + CURVE_WIDTH, LANE_COUNT):
                store_vector(model.curves.rows, offset, broadcast(0.0))
            slot = _find_free_slot(model)
