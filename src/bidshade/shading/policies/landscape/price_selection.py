"""Selection of a bid price, in ticks, from the win curve in scratch."""

import math

import numpy as np

from bidshade.core.jit import kernel
from bidshade.core.logistic import sigmoid
from bidshade.core.rng import draw_uniform
from bidshade.core.simd import LANE_COUNT, broadcast, load_vector, reduce_max, sqrt, where
from bidshade.shading.policies.landscape.curves import approximate_loss_odds
from bidshade.shading.policies.landscape.win_curve import cell_to_ticks, get_log_odds
from bidshade.shading.policies.price_grid import ticks_to_cell
from bidshade.shading.policy import Auction, Model

LANE_INDEXES = np.arange(LANE_COUNT, dtype=np.float32)
_MAX_LOG_RANGE = 20.0  # effectively unbounded; it keeps exp finite


@kernel
def find_best_price(model: Model, auction: Auction, effective_value: float, ucb_coefficient: float) -> int:
    """Return the price that maximises (effective_value - price) * win probability.

    The log-odds are first raised by `ucb_coefficient` standard deviations.
    """
    scratch = model.scratch
    last_cell = min(ticks_to_cell(auction.high), scratch.last_cell)
    best_surplus, best_cell = broadcast(-np.inf), broadcast(scratch.first_cell)
    for offset in range(0, last_cell + 1 - scratch.base_cell, LANE_COUNT):
        cells = load_vector(LANE_INDEXES, 0) + (scratch.base_cell + offset)
        bonus = sqrt(load_vector(scratch.log_odds_variances, offset)) * ucb_coefficient
        log_odds = load_vector(scratch.log_odds, offset) + bonus
        surplus = (effective_value - load_vector(scratch.prices, offset)) / (1.0 + approximate_loss_odds(log_odds))
        is_better = where(cells < scratch.first_cell, 0.0, where(last_cell < cells, 0.0, best_surplus < surplus))
        best_surplus, best_cell = where(is_better, surplus, best_surplus), where(is_better, cells, best_cell)
    max_surplus = reduce_max(best_surplus)
    ticks = cell_to_ticks(auction, int(-reduce_max(where(best_surplus < max_surplus, -np.inf, 0.0 - best_cell))))
    # `auction.high` may lie between grid prices.
    if effective_value > auction.value and cell_to_ticks(auction, last_cell) == ticks:
        high_surplus = (effective_value - auction.high) * sigmoid(get_log_odds(model, auction, auction.high))
        return auction.high if high_surplus > max_surplus else ticks
    return ticks


@kernel
def find_min_price(model: Model, auction: Auction, log_odds: float) -> int:
    """Return the lowest price whose log-odds are >= `log_odds`, or `auction.high` if there is none."""
    scratch = model.scratch
    for cell in range(scratch.first_cell, min(ticks_to_cell(auction.high), scratch.last_cell) + 1):
        if scratch.log_odds[cell - scratch.base_cell] >= log_odds:
            return cell_to_ticks(auction, cell)
    return auction.high


@kernel
def apply_upward_probe(model: Model, auction: Auction, ticks: int, probability: float) -> int:
    """Raise `ticks` by a random factor with the given `probability`, to detect a curve steeper than predicted."""
    draw = draw_uniform(model.rng)
    if draw >= probability:
        return ticks
    return min(math.ceil(ticks * (1.0 + model.constants.max_probe_increase * draw / probability)), auction.high)


@kernel
def clamp_to_current_bid_range(model: Model, auction: Auction, ticks: int) -> int:
    """Clamp `ticks` to a range around the current bid, which widens as outcomes accumulate."""
    if not auction.current_bid:
        return ticks
    centre = min(auction.current_bid, auction.value) * min(auction.effective_value / auction.value, 1.0)
    constants, state = model.constants, model.own
    max_log_range = constants.initial_log_range + constants.log_range_per_win * state.win_count
    # Randomised, because bids at a constant distance would not identify the curve's slope.
    max_ratio = math.exp(min(max_log_range * (1.0 - draw_uniform(model.rng) / 2), _MAX_LOG_RANGE))
    # Losses raise the upper limit; otherwise a current bid that never wins would constrain the model permanently.
    loss_count = state.outcome_count - state.win_count
    upper_limit = centre * max_ratio * math.exp(min(constants.log_range_per_loss * loss_count, _MAX_LOG_RANGE))
    return min(max(int(min(max(ticks, centre / max_ratio), upper_limit) + 0.5), auction.low), auction.high)
