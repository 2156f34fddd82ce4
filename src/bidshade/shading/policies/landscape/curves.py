"""Per-price weights on the log-odds ("curves"), for terms with enough outcomes to estimate them.

The weights store no covariance. A smoothing kernel approximates it, so a result at one price also updates nearby
prices, with a bandwidth that shrinks with the variance. Each group learns a coefficient for its curves (its trust) from
the outcomes of the policy's bids.
"""

from typing import Any

import numpy as np

from bidshade.core.jit import kernel
from bidshade.core.simd import LANE_COUNT, absolute, broadcast, load_vector, maximum, minimum, sqrt, store_vector, where
from bidshade.shading.policies.features import OUTCOME_COUNT
from bidshade.shading.policies.landscape.groups import INFORMATION_OFFSET, SCORE_OFFSET, TRUST
from bidshade.shading.policies.price_grid import LOG_PRICES
from bidshade.shading.policy import Model
from bidshade.shading.table import NULL_ROW, claim, find, mark_row_used

# A row alternates blocks of LANE_COUNT weights and LANE_COUNT variance reductions (1 - variance / prior variance).
# Cell indexes wrap around, so a row fits any price scale. Prices that share a column differ by a factor of >= 150.
CURVE_CELL_COUNT = 256
CURVE_WIDTH = 2 * CURVE_CELL_COUNT
_MAX_CURVES = LANE_COUNT
_WEIGHT_DECAY = 1e-5  # per minimum to win, so that curves and terms cannot diverge in opposite directions
_MAX_LOG_ODDS = 12.0  # bounds the argument of the polynomial approximation of exp
# Steps and gains are by cell. Of the other arrays, the first `curve_count` items are valid. An offset is where the
# curve's row starts in the flattened table.
CURVE_SCRATCH = (
    *((name, "f4", CURVE_CELL_COUNT) for name in ("curve_steps", "curve_gains")),
    *((name, "f4", _MAX_CURVES) for name in ("curve_priors", "curve_trusts", "curve_sharpness")),
    *((name, "f4", _MAX_CURVES) for name in ("exploration_variances", "relative_variances")),
    *((name, "i8", _MAX_CURVES) for name in ("curve_term_indexes", "curve_offsets")),
    ("curve_count", "i8"),
)


@kernel
def cell_to_column(cell: int) -> int:
    """Return the column of a cell's weight. Its variance reduction is LANE_COUNT columns later."""
    return 2 * (cell & (CURVE_CELL_COUNT - LANE_COUNT)) + (cell & (LANE_COUNT - 1))


@kernel
def approximate_loss_odds(log_odds: Any) -> Any:
    """Return exp(-log_odds) for a SIMD vector, within 1% for probabilities from 1% to 99%."""
    # The fourth-order Taylor series of exp(-log_odds / 8), raised to the 8th power.
    x = minimum(maximum(log_odds, -_MAX_LOG_ODDS), _MAX_LOG_ODDS) * (-1 / 8)
    y = 1.0 + x * (1.0 + x * (0.5 + x * (1 / 6 + x * (1 / 24))))
    y *= y
    y *= y
    return y * y


@kernel
def select_curves(model: Model) -> Any:
    """Write the curves of the terms in scratch to scratch, and return the sum of their exploration variances."""
    scratch, state, constants = model.scratch, model.own, model.constants
    priors = constants.min_to_win_curve_variance if state.has_min_to_win else constants.curve_variance
    variance, count = np.float32(0), np.uint64(0)
    threshold = np.float32(constants.min_curve_information / state.mean_information)
    for term_index in range(np.uint64(scratch.single_term_count)):
        prior = priors[np.uint64(scratch.term_kinds[term_index])]
        trust = state.groups[np.uint64(scratch.term_groups[term_index]), TRUST]
        outcome_count = model.rows[np.uint64(scratch.term_rows[term_index]), OUTCOME_COUNT] + np.float32(1)
        if prior * trust * outcome_count > threshold and trust > constants.min_trust and count < _MAX_CURVES:
            scratch.curve_term_indexes[count] = term_index
            scratch.curve_offsets[count] = find(model.curves, scratch.term_keys[term_index]) * CURVE_WIDTH
            scratch.curve_priors[count], scratch.curve_trusts[count] = prior, trust
            # Exploration benefits only terms that recur, so its variance grows with the outcome count.
            half_count = constants.exploration_half_count
            scratch.exploration_variances[count] = prior * trust * trust * outcome_count / (outcome_count + half_count)
            variance += scratch.exploration_variances[count]
            count += np.uint64(1)
    scratch.curve_count = count
    return variance


@kernel
def prepare_curve_rows(model: Model, cell: int, score: float, information: float) -> float:
    """Allocate missing curve rows, accumulate the trust gradients, and return the weights' variance at `cell`."""
    scratch, curves, variance = model.scratch, model.curves, 0.0
    offsets, column = scratch.curve_offsets, cell_to_column(cell)
    for index in range(np.uint64(scratch.curve_count)):
        if offsets[index] != NULL_ROW:
            mark_row_used(curves, offsets[index] // CURVE_WIDTH)
    # Allocate in a second pass, so that it cannot evict this auction's existing rows.
    for index in range(np.uint64(scratch.curve_count)):
        term_index = np.uint64(scratch.curve_term_indexes[index])
        if offsets[index] == NULL_ROW:
            offsets[index] = claim(curves, scratch.term_keys[term_index]) * CURVE_WIDTH
        row = curves.rows[np.uint64(offsets[index] // CURVE_WIDTH)]
        group, weight = model.own.groups[np.uint64(scratch.term_groups[term_index])], row[np.uint64(column)]
        scratch.relative_variances[index] = np.float32(1) - row[np.uint64(column + LANE_COUNT)]
        variance += scratch.curve_priors[index] * scratch.relative_variances[index] * scratch.curve_trusts[index]
        group[TRUST + SCORE_OFFSET] += score * weight
        group[TRUST + INFORMATION_OFFSET] += information * weight * weight
    return variance


@kernel
def inflate_curve_variance(model: Model, key: np.uint64) -> None:
    """Multiply the variance reductions of the curve for `key`, if it exists, by `decay_after_change`."""
    rows, row_index = model.curves.rows, find(model.curves, key)
    if row_index != NULL_ROW:
        mark_row_used(model.curves, row_index)
        for start in range(row_index * CURVE_WIDTH + LANE_COUNT, (row_index + 1) * CURVE_WIDTH, 2 * LANE_COUNT):
            store_vector(rows, start, load_vector(rows, start) * model.constants.decay_after_change)


@kernel
def update_curves_from_result(model: Model, cell: int, score: float, information: float) -> None:
    """Update the curves near `cell` from the damped `score` and `information` of a win or loss."""
    scratch, rows, constants = model.scratch, model.curves.rows, model.constants
    base, bid_log_odds = scratch.base_cell, broadcast(scratch.log_odds[cell - scratch.base_cell])
    neighbour_weight, drift = broadcast(constants.neighbour_weight), broadcast(constants.curve_drift)
    prior = load_vector(scratch.curve_priors, 0)
    relative_variance = maximum(load_vector(scratch.relative_variances, 0), 1e-6)
    store_vector(scratch.relative_variances, 0, relative_variance)
    store_vector(scratch.curve_sharpness, 0, constants.sharpness / sqrt(relative_variance))
    store_vector(scratch.curve_steps, 0, prior * score)
    store_vector(scratch.curve_gains, 0, prior * (information * constants.result_information))
    block, radius = (cell - base) & -LANE_COUNT, int(constants.kernel_blocks) * LANE_COUNT
    # Curves are the inner loop: their count rarely changes, so the loop's branch is well predicted.
    for offset in range(max(block - radius, 0), min(block + radius + LANE_COUNT, scratch.cell_count), LANE_COUNT):
        # The distance includes the log-odds difference, so smoothing does not cross a step in the curve.
        log_odds_gap = absolute(load_vector(scratch.log_odds, offset) - bid_log_odds)
        distance = (
            absolute(load_vector(LOG_PRICES, base + offset) - LOG_PRICES[cell])
            + log_odds_gap * constants.log_odds_distance
        )
        amplitude, column = where(distance, neighbour_weight, 1.0), cell_to_column(base + offset)
        for index in range(np.uint64(scratch.curve_count)):
            start, falloff = scratch.curve_offsets[index] + column, 1.0 + distance * scratch.curve_sharpness[index]
            reduction = load_vector(rows, start + LANE_COUNT)
            covariance = amplitude / (falloff * falloff) * minimum(1.0 - reduction, scratch.relative_variances[index])
            store_vector(rows, start, load_vector(rows, start) + covariance * scratch.curve_steps[index])
            reduction = minimum(reduction + covariance * covariance * scratch.curve_gains[index], 1.0)
            store_vector(rows, start + LANE_COUNT, maximum(reduction - drift, 0.0))


@kernel
def update_curves_from_min_to_win(
    model: Model, bid: int, min_to_win: int, probability: float, variance: float, is_unbiased: bool, weight: float
) -> None:
    """Update the curves at every price from a minimum to win. `bid` and `min_to_win` are in ticks.

    If minimums are reported only for wins or only for losses (`is_unbiased` is False), the update is conditioned on
    the bid's result, which removes the selection bias. `probability` is the predicted win probability of `bid`.
    """
    scratch, rows, constants = model.scratch, model.curves.rows, model.constants
    base, cell_count = scratch.base_cell, scratch.cell_count
    for offset in range(0, cell_count, LANE_COUNT):
        prices = load_vector(scratch.prices, offset)
        expected = 1.0 / (1.0 + approximate_loss_odds(load_vector(scratch.log_odds, offset)))
        if not is_unbiased and min_to_win <= bid:
            expected = where(prices < bid, minimum(expected / probability, 1.0), 1.0)
        elif not is_unbiased:
            expected = where(bid < prices, maximum((expected - probability) / (1.0 - probability), 0.0), 0.0)
        error, information = 1.0 - (prices < min_to_win) - expected, expected * (1.0 - expected)
        damping = weight / (1.0 + information * (variance * weight))
        store_vector(scratch.curve_steps, offset, error * damping)
        store_vector(scratch.curve_gains, offset, information * damping * constants.min_to_win_information)

    for index in range(np.uint64(scratch.curve_count)):
        for offset in range(0, cell_count, LANE_COUNT):
            start = scratch.curve_offsets[index] + cell_to_column(base + offset)
            reduction = load_vector(rows, start + LANE_COUNT)
            cell_variance = scratch.curve_priors[index] * (1.0 - reduction)
            weights = load_vector(rows, start) * (1 - _WEIGHT_DECAY)
            store_vector(rows, start, weights + cell_variance * load_vector(scratch.curve_steps, offset))
            reduction += cell_variance * (1.0 - reduction) * load_vector(scratch.curve_gains, offset)
            store_vector(rows, start + LANE_COUNT, minimum(maximum(reduction - constants.curve_drift, 0.0), 1.0))
