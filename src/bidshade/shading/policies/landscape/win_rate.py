"""The win rate objective: bid the lowest price that reaches the target, corrected by an integral controller."""

import math

from bidshade.core.jit import kernel
from bidshade.core.rng import draw_uniform
from bidshade.shading.policies.landscape.price_selection import find_min_price
from bidshade.shading.policy import Auction, Model

_TARGET_BUCKET_COUNT = 20  # targets that round to the same multiple of 0.05 share a controller
WIN_RATE_STATE = (("win_rate_corrections", "f8", _TARGET_BUCKET_COUNT + 1),)
_CONTROLLER_GAIN = 0.05
# A log-odds correction below -_SKIP_THRESHOLD means that even the floor wins too often. The probability of skipping
# a bid then rises linearly, to 1 at twice the threshold.
_SKIP_THRESHOLD = 4.0
# Anti-windup: at most 2,000 wins that were missed while the target was unreachable are recovered later.
_MAX_CORRECTION = 2_000 * _CONTROLLER_GAIN
_MAX_SCALED_TARGET = 0.95  # caps target / serve rate, which can exceed 1


@kernel
def get_target_win_rate(model: Model, auction: Auction) -> float:
    """Return the auction's target win rate, or 0 if it has none."""
    state, tick = model.own, model.tick
    if not math.isnan(auction.win_rate):
        return auction.win_rate
    if auction.goal:
        return 0.0
    is_high_value = auction.value * tick.numerator >= state.high_value * tick.denominator * (1 - 1e-13)
    return state.high_win_rate if state.high_win_rate and is_high_value else state.win_rate


@kernel
def _get_controller_index(target: float) -> int:
    return int(target * _TARGET_BUCKET_COUNT + 0.5)


@kernel
def compute_win_rate_bid(model: Model, auction: Auction, target: float) -> int:
    probability = min(target / model.scratch.serve_rate, max(target, _MAX_SCALED_TARGET))
    correction = model.own.win_rate_corrections[_get_controller_index(target)]
    return find_min_price(model, auction, math.log(probability / (1.0 - probability + 1e-12)) + correction)


@kernel
def should_skip_bid(model: Model, target: float) -> bool:
    excess = -model.own.win_rate_corrections[_get_controller_index(target)] / _SKIP_THRESHOLD - 1.0
    return excess > 0 and draw_uniform(model.rng) < excess


@kernel
def update_win_rate_controller(model: Model, target: float, missing_wins: float) -> None:
    corrections, index = model.own.win_rate_corrections, _get_controller_index(target)
    correction = corrections[index] + _CONTROLLER_GAIN * missing_wins
    corrections[index] = min(max(correction, -2 * _SKIP_THRESHOLD), _MAX_CORRECTION)
