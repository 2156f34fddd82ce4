"""The expected surplus of an auction, used to choose among several paths to one impression."""

import math

from bidshade.core.jit import kernel
from bidshade.core.simd import LANE_COUNT, broadcast, load_vector, maximum, reduce_max, reduce_sum, where
from bidshade.shading.policies.features import OUTCOME_COUNT
from bidshade.shading.policies.landscape.curves import approximate_loss_odds
from bidshade.shading.policies.landscape.groups import CATEGORY, PLACEMENT
from bidshade.shading.policies.landscape.objectives import compute_effective_value, get_goal
from bidshade.shading.policies.landscape.price_selection import LANE_INDEXES
from bidshade.shading.policies.landscape.win_curve import predict_win_curve
from bidshade.shading.policies.price_grid import LOG_CELL_WIDTHS, ticks_to_cell
from bidshade.shading.policy import Auction, Model


@kernel
def estimate_expected_surplus(model: Model, auction: Auction, markup: float) -> tuple[float, float]:
    """Return the expected surplus and the expected effective value won at the optimal price, in ticks.

    Categories with few outcomes get a log-odds bonus. It is reduced in proportion to `markup`, the log ratio of this
    path's floor to the lowest floor among the paths.
    """
    predict_win_curve(model, auction)
    scratch, constants = model.scratch, model.constants
    kind, target = get_goal(model, auction)
    effective_value, variance = compute_effective_value(model, auction, kind, target), 0.0
    min_outcome_count = math.inf
    for term_index in range(scratch.single_term_count):
        outcome_count = model.rows[scratch.term_rows[term_index], OUTCOME_COUNT]
        if scratch.term_kinds[term_index] in (CATEGORY, PLACEMENT):
            variance += constants.path_prior_count / (constants.path_prior_count + outcome_count)
        if scratch.term_kinds[term_index] == CATEGORY:
            min_outcome_count = min(min_outcome_count, outcome_count)
    bonus = constants.path_ucb_coefficient * math.sqrt(variance)
    bonus -= scratch.slope * markup * constants.markup_half_count / (constants.markup_half_count + min_outcome_count)
    last_cell = min(ticks_to_cell(auction.high), scratch.last_cell)
    best_surplus = best_probability = area = max_probability = broadcast(0.0)
    for offset in range(0, last_cell + 1 - scratch.base_cell, LANE_COUNT):
        cells, prices = load_vector(LANE_INDEXES, 0) + (scratch.base_cell + offset), load_vector(scratch.prices, offset)
        probabilities = 1.0 / (1.0 + approximate_loss_odds(load_vector(scratch.log_odds, offset) + bonus))
        probabilities = where(cells < scratch.first_cell, 0.0, where(last_cell < cells, 0.0, probabilities))
        surpluses = (effective_value - prices) * probabilities
        best_probability = where(best_surplus < surpluses, probabilities, best_probability)
        best_surplus, max_probability = maximum(surpluses, best_surplus), maximum(probabilities, max_probability)
        area = area + probabilities * prices * load_vector(LOG_CELL_WIDTHS, scratch.base_cell + offset)
    surplus = reduce_max(best_surplus)
    probability = reduce_max(where(best_surplus < surplus, 0.0, best_probability))
    if not auction.shaded:  # at second price, the expected surplus is the integral of the win curve
        surplus, probability = max(reduce_sum(area), surplus), reduce_max(max_probability)
    return scratch.serve_rate * surplus, scratch.serve_rate * probability * effective_value
