"""Prediction of the win curve: P(served) = serve rate * P(the price wins the auction).

The odds that a price wins are the odds at the floor plus the odds of a logistic function of the log price. Per-price
weights (curves.py) are added to the log-odds of this smooth core. docs/algorithms.md has the equations.
"""

import math
from typing import Any

import numpy as np

from bidshade.core.categories import hash_combine
from bidshade.core.jit import kernel
from bidshade.core.logistic import sigmoid
from bidshade.core.memory import prefetch
from bidshade.core.simd import LANE_COUNT, absolute, broadcast, load_vector, maximum, minimum, store_vector
from bidshade.shading.policies.features import FEATURE_STATE, compute_value_bucket, make_exact_value_key
from bidshade.shading.policies.landscape import groups, linear, terms
from bidshade.shading.policies.landscape.curves import CURVE_CELL_COUNT, CURVE_SCRATCH, cell_to_column, select_curves
from bidshade.shading.policies.landscape.groups import FLOOR_LOG_ODDS, LEVEL, LOG_SLOPE, VALUE_WEIGHT
from bidshade.shading.policies.landscape.pairs import PAIR_SCRATCH, PAIR_STATE
from bidshade.shading.policies.price_grid import GRID_PRICES, GRID_TICKS, LOG_PRICES, ticks_to_cell
from bidshade.shading.policies.serve_rate import SERVE_RATE_ROW_WIDTH, log_discount_to_serve_rate
from bidshade.shading.policy import Auction, Model
from bidshade.shading.table import get_chain_head, prefetch_chain

# The lowest bid is this many cells below the value, at most value / 50. The margin allows alignment to whole blocks.
_WINDOW_CELL_COUNT = CURVE_CELL_COUNT - 2 * LANE_COUNT
_MAX_LOG_SLOPE, _MIN_FLOOR_LOG_ODDS, _MAX_FLOOR_LOG_ODDS = 5.0, -10.0, 3.0  # loose bounds that keep exp finite
_SOFTPLUS_RANGE = 8 * math.log(2)  # ln(1 + exp(-x)) is within 0.02 of ln 2 (1 - x / _SOFTPLUS_RANGE)^4
_INITIAL_MEAN_INFORMATION = 0.2  # per outcome
_MIN_PREFETCH_ROW_COUNT = 5_000  # smaller tables fit in the CPU cache

WIN_CURVE_STATE = (
    *groups.GROUP_STATE, *terms.TERM_STATE, *linear.LINEAR_STATE, *PAIR_STATE, *FEATURE_STATE,
    *((name, "f8") for name in ("win_count", "missing_win_count", "revised_fraction")),
    ("serve_rate_bound", "f8", SERVE_RATE_ROW_WIDTH), ("mean_win_rate", "f8"), ("log_discount", "f8"),
    ("has_min_to_win", "?"), ("mean_shade", "f8"),
    ("mean_sample_weights", "f8", 2), ("sample_weight_counts", "f8", 2),  # indexed by `won`
)  # fmt: skip
# The win curve covers `first_cell` to `last_cell`. Its arrays start at `base_cell` and have `cell_count` items.
WIN_CURVE_SCRATCH = (
    *((name, "f4", CURVE_CELL_COUNT) for name in ("log_odds", "log_odds_variances", "prices")),
    *CURVE_SCRATCH, *linear.LINEAR_SCRATCH, *terms.TERM_SCRATCH, *PAIR_SCRATCH,
    *((name, "i8") for name in ("base_cell", "cell_count", "first_cell", "last_cell")),
    *((name, "f8") for name in ("log_value", "log_current_bid", "log_pivot", "level", "slope", "attenuation")),
    ("floor_log_odds", "f8"), ("is_at_min_slope", "?"), ("auction_hash", "u8"), ("prefetched_keys", "u8", 3),
)  # fmt: skip


def initialize_state(policy_state: Any, constants: Any) -> None:
    """Set the fields of a new policy state that are not zero-initialised."""
    linear.initialize_weights(policy_state, constants)
    policy_state.mean_information, policy_state.mean_sample_weights = _INITIAL_MEAN_INFORMATION, 1.0
    for kind in range(groups.CATEGORY + 1):
        groups.reset_group(policy_state.groups[kind], constants, kind)
    policy_state.groups[groups.CATEGORY :] = policy_state.groups[groups.CATEGORY]


@kernel
def compute_current_bid_step(model: Model, log_price: Any) -> Any:
    """Return a ramp from -1 below the current bid to 1 above it, for a SIMD vector of log prices."""
    return minimum(maximum((log_price - model.scratch.log_current_bid) * model.constants.step_steepness, -1.0), 1.0)


@kernel
def _hash_auction(auction: Auction) -> np.uint64:
    auction_hash = auction.placement + np.uint64(auction.low)
    for key in auction.feature_keys:
        auction_hash += key
    for number in (auction.value, auction.time, auction.current_bid):
        auction_hash = hash_combine(auction_hash, np.float64(number).view(np.int64))
    return auction_hash


@kernel
def _predict_core(model: Model) -> None:
    """Write the level, slope, pivot and floor log-odds of the smooth core to scratch."""
    scratch, state, constants, effects = model.scratch, model.own, model.constants, model.scratch.effect_sum
    terms.sum_effects(model)
    relative_value, variances = scratch.inputs[linear.LOG_VALUE], scratch.variance_sum
    level = effects[LEVEL] + effects[VALUE_WEIGHT] * relative_value + linear.compute_weighted_sum(state, scratch)
    log_slope = state.weights[linear.BASE_LOG_SLOPE] + effects[LOG_SLOPE]
    slope = math.exp(min(max(log_slope, constants.min_log_slope), np.float32(_MAX_LOG_SLOPE)))
    scratch.is_at_min_slope = log_slope < constants.min_log_slope  # blocks further negative slope updates
    # Marginalising over the level's posterior flattens the curve.
    scratch.attenuation = 1.0 / math.sqrt(1.0 + constants.attenuation_coefficient * variances[LEVEL])
    scratch.level, scratch.slope = level * scratch.attenuation, slope * scratch.attenuation
    scratch.log_pivot = scratch.log_value + constants.log_pivot_ratio
    floor_log_odds = state.weights[linear.BASE_FLOOR_LOG_ODDS] + effects[FLOOR_LOG_ODDS]
    scratch.floor_log_odds = min(max(floor_log_odds, _MIN_FLOOR_LOG_ODDS), _MAX_FLOOR_LOG_ODDS)


@kernel
def predict_win_curve(model: Model, auction: Auction) -> None:
    """Write the auction's win curve to scratch, unless it is already cached there."""
    scratch, rows, auction_hash = model.scratch, model.curves.rows, _hash_auction(auction)
    if auction_hash == scratch.auction_hash:
        return
    scratch.auction_hash, scratch.log_value = auction_hash, math.log(auction.value)
    scratch.log_current_bid = math.log(max(auction.current_bid, 1.0)) if auction.current_bid else 0.0
    terms.extract_terms(model, auction, scratch.log_value)
    _predict_core(model)
    variance, scratch.serve_rate = select_curves(model), log_discount_to_serve_rate(model.own.log_discount)

    scratch.last_cell = ticks_to_cell(int(auction.value + 1e-3))
    scratch.first_cell = max(ticks_to_cell(auction.low), scratch.last_cell - _WINDOW_CELL_COUNT)
    scratch.base_cell = scratch.first_cell & -LANE_COUNT
    scratch.cell_count = ((scratch.last_cell | (LANE_COUNT - 1)) + 1) - scratch.base_cell
    log_pivot, slope = broadcast(scratch.log_pivot), broadcast(scratch.slope)
    level, floor_log_odds = broadcast(scratch.level), broadcast(scratch.floor_log_odds)
    for offset in range(0, scratch.cell_count, LANE_COUNT):
        cell = scratch.base_cell + offset
        log_prices = load_vector(LOG_PRICES, cell)
        logistic = (log_prices - log_pivot) * slope + level
        # A polynomial approximation of logaddexp(logistic, floor_log_odds).
        overlap = maximum(1.0 - absolute(logistic - floor_log_odds) * (1 / _SOFTPLUS_RANGE), 0.0)
        overlap *= overlap
        log_odds, variances = maximum(logistic, floor_log_odds) + overlap * overlap * math.log(2), broadcast(variance)
        if auction.current_bid:
            log_odds += compute_current_bid_step(model, log_prices) * model.own.weights[linear.CURRENT_BID_STEP]
        for index in range(np.uint64(scratch.curve_count)):
            start = scratch.curve_offsets[index] + cell_to_column(cell)
            log_odds += load_vector(rows, start) * scratch.curve_trusts[index]
            variances -= load_vector(rows, start + LANE_COUNT) * scratch.exploration_variances[index]
        store_vector(scratch.log_odds, offset, log_odds)
        store_vector(scratch.log_odds_variances, offset, maximum(variances, 0.0))
        # Many auctions clear at the floor, so the floor's cell has exactly that price.
        store_vector(scratch.prices, offset, maximum(load_vector(GRID_PRICES, cell), auction.low))


@kernel
def prefetch_rows(model: Model, placement: np.uint64, value: float) -> None:
    """Prefetch a later auction's rows. With many placements, cache misses are a large part of the bid latency."""
    if model.table.row_count < _MIN_PREFETCH_ROW_COUNT or value < 1:
        return
    previous_keys = model.scratch.prefetched_keys
    # A two-stage pipeline, so that neither stage stalls: this call's hash chains, and the previous call's rows.
    cross_key = terms.make_placement_value_key(placement, compute_value_bucket(math.log(value)))
    for index, key in enumerate((placement, cross_key, make_exact_value_key(value))):
        prefetch(model.rows, get_chain_head(model, previous_keys[index]) * terms.ROW_WIDTH)
        previous_keys[index] = key
        prefetch_chain(model, key)


@kernel
def cell_to_ticks(auction: Auction, cell: int) -> int:
    return max(GRID_TICKS[cell], auction.low)


@kernel
def get_log_odds(model: Model, auction: Auction, ticks: int) -> float:
    """Return the predicted log-odds at `ticks`, extrapolated from its cell with a slope of 1 in log price."""
    scratch = model.scratch
    cell = min(max(ticks_to_cell(ticks), scratch.first_cell), scratch.last_cell)
    cell_ticks = cell_to_ticks(auction, cell)
    return scratch.log_odds[cell - scratch.base_cell] + (0.0 if ticks == cell_ticks else math.log(ticks / cell_ticks))


@kernel
def get_win_probability(model: Model, auction: Auction, ticks: int) -> float:
    """Return the predicted probability that a bid of `ticks` wins and is served."""
    return model.scratch.serve_rate * sigmoid(get_log_odds(model, auction, ticks))
