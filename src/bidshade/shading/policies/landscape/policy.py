"""The `landscape` policy: learn each price's win probability, and bid the price that optimises the objective.

`optimism` is the UCB coefficient: the number of standard deviations added to each price's log-odds for exploration.

>>> from bidshade import Shader
>>> shader = Shader("landscape", seed=0)
>>> for _ in range(2_000):
...     bid = shader.bid(2.40)
...     shader.observe(bid, won=bid.price >= 0.70)
>>> 0.70 <= shader.bid(2.40).price <= 0.75
True
"""

import math
from collections.abc import Mapping

import numpy as np

from bidshade.budgeting.goals import GOAL_TARGETS, KEEP_VALUE, KEEP_WINS, ROAS
from bidshade.core.errors import InputError
from bidshade.core.jit import kernel
from bidshade.core.prices import Tick
from bidshade.core.rng import draw_uniform
from bidshade.core.spec import Parameter
from bidshade.shading.policies.landscape.attribution import get_contributions, get_importances
from bidshade.shading.policies.landscape.constants import CONSTANTS
from bidshade.shading.policies.landscape.curves import CURVE_WIDTH
from bidshade.shading.policies.landscape.expected_surplus import estimate_expected_surplus
from bidshade.shading.policies.landscape.linear import BASE_LOG_SLOPE
from bidshade.shading.policies.landscape.min_to_win import MIN_TO_WIN_STATE, get_min_to_win_fraction
from bidshade.shading.policies.landscape.model_update import update_model
from bidshade.shading.policies.landscape.objectives import (
    CONTROLLER_STATE,
    OBJECTIVE_PARAMETERS,
    compute_effective_value,
    compute_goal_bid,
    get_goal,
    get_value_probe_fraction,
    update_retention_controller,
    update_roas_controller,
)
from bidshade.shading.policies.landscape.price_selection import apply_upward_probe, clamp_to_current_bid_range
from bidshade.shading.policies.landscape.terms import ROW_WIDTH
from bidshade.shading.policies.landscape.win_curve import (
    WIN_CURVE_SCRATCH,
    WIN_CURVE_STATE,
    get_win_probability,
    initialize_state,
    predict_win_curve,
    prefetch_rows,
)
from bidshade.shading.policies.landscape.win_rate import (
    WIN_RATE_STATE,
    compute_win_rate_bid,
    get_target_win_rate,
    should_skip_bid,
    update_win_rate_controller,
)
from bidshade.shading.policy import Auction, Model, Outcome, Policy
from bidshade.shading.table import NULL_ROW


@kernel
def _get_ucb_coefficient(model: Model) -> float:
    # A win with a minimum to win reveals the result at every lower price, which replaces exploration.
    return model.own.optimism * (1.0 - get_min_to_win_fraction(model, True))


@kernel
def _sample_value_multiplier(model: Model) -> float:
    """Return a random multiplier of the effective value, whose noise shrinks with the log slope's posterior variance.

    Bids must vary to identify the slope. Perturbing the effective value instead of the price keeps a bid on a step of
    the curve when moving off it would lose surplus.
    """
    slope_deviation = math.sqrt(max(model.own.covariance[BASE_LOG_SLOPE, BASE_LOG_SLOPE], 0.0))
    noise = model.constants.effective_value_noise * math.sqrt(slope_deviation) / max(model.scratch.slope, 1.0)
    return 1.0 + (noise if draw_uniform(model.rng) < 0.5 else -noise) * (1.0 - get_min_to_win_fraction(model, False))


@kernel
def choose_bid(model: Model, auction: Auction) -> int:
    predict_win_curve(model, auction)
    state, win_rate, (kind, target) = model.own, get_target_win_rate(model, auction), get_goal(model, auction)
    if win_rate:
        ticks = 0 if should_skip_bid(model, win_rate) else compute_win_rate_bid(model, auction, win_rate)
    elif kind in (KEEP_WINS, KEEP_VALUE) and draw_uniform(model.rng) < get_value_probe_fraction(model):
        return auction.high
    else:
        value_multiplier = _sample_value_multiplier(model)
        ticks = compute_goal_bid(model, auction, kind, target, _get_ucb_coefficient(model), value_multiplier)
        probe_fraction = model.constants.probe_fraction * (1.0 - get_min_to_win_fraction(model, False))
        ticks = ticks and apply_upward_probe(model, auction, ticks, probe_fraction)
    if not ticks:
        return 0
    ticks = clamp_to_current_bid_range(model, auction, ticks)
    is_unlikely = state.min_chance and get_win_probability(model, auction, ticks) < state.min_chance
    return 0 if is_unlikely and draw_uniform(model.rng) >= model.constants.low_probability_probe_fraction else ticks


@kernel
def learn_outcome(model: Model, auction: Auction, outcome: Outcome) -> None:
    predict_win_curve(model, auction)
    win_rate, (kind, target) = get_target_win_rate(model, auction), get_goal(model, auction)
    if win_rate:
        missing_wins = -1.0
        if not outcome.is_revision:
            error = outcome.won - get_win_probability(model, auction, outcome.price_ticks)
            ticks = compute_win_rate_bid(model, auction, win_rate)
            missing_wins = win_rate - get_win_probability(model, auction, ticks) - error
        update_win_rate_controller(model, win_rate, missing_wins * outcome.weight)
    elif target:
        # Protect this auction's rows from eviction when a campaign's controller row is allocated.
        for term_index in range(model.scratch.term_count):
            row_index = model.scratch.term_rows[term_index]
            if row_index != NULL_ROW:
                model.entries[row_index].last_update = model.table.clock
        goal_ticks = compute_goal_bid(model, auction, kind, target, _get_ucb_coefficient(model), 1.0)
        _update_goal_controller(model, auction, outcome, kind, target, goal_ticks)
    update_model(model, auction, outcome)


@kernel
def _update_goal_controller(
    model: Model, auction: Auction, outcome: Outcome, kind: int, target: float, ticks: int
) -> None:
    if kind == ROAS:
        update_roas_controller(model, auction, outcome, target, ticks)
    else:
        update_retention_controller(model, auction, outcome, kind, target, ticks)


@kernel
def choose_unshaded_bid(model: Model, auction: Auction) -> int:
    """Return the effective value in ticks, which is the optimal bid in a second-price or fixed-price auction."""
    kind, target = get_goal(model, auction)
    effective_value = compute_effective_value(model, auction, kind, target) if kind == ROAS else auction.value
    return auction.high if effective_value >= auction.high else int(effective_value) * (effective_value >= auction.low)


@kernel
def learn_unshaded_outcome(model: Model, auction: Auction, outcome: Outcome) -> None:
    kind, target = get_goal(model, auction)
    if kind in (ROAS, KEEP_VALUE):
        model.table.clock += 1
        model.scratch.auction_hash = 0
        _update_goal_controller(model, auction, outcome, kind, target, 0)


@kernel
def record_no_bid(model: Model, auction: Auction, outcome: Outcome) -> None:
    win_rate = get_target_win_rate(model, auction)
    if win_rate:
        update_win_rate_controller(model, win_rate, win_rate * outcome.weight)


@kernel
def predict_win_probability(model: Model, auction: Auction, ticks: int) -> float:
    predict_win_curve(model, auction)
    return get_win_probability(model, auction, ticks)


def _get_row_width(parameters: Mapping[str, float], tick: Tick) -> int:
    """Return the row width. Raise InputError if the objective parameters conflict."""
    objectives = [name for name in (*GOAL_TARGETS, "win_rate") if parameters[name]]
    if parameters["high_win_rate"] and not parameters["win_rate"]:
        objectives.append("high_win_rate")
    if len(objectives) > 1:
        raise InputError(f"landscape takes {objectives[0]} or {objectives[1]}, not both")
    high_value, high_win_rate = parameters["high_value"], parameters["high_win_rate"]
    if bool(high_value) != bool(high_win_rate):
        raise InputError(f"high_value and high_win_rate must be set together, got {high_value} and {high_win_rate}")
    return ROW_WIDTH


LANDSCAPE = Policy(
    choose_bid,
    learn_outcome,
    {**OBJECTIVE_PARAMETERS, "optimism": Parameter(1.5, 0, 10)},
    constants=CONSTANTS,
    state_fields=(*WIN_CURVE_STATE, *MIN_TO_WIN_STATE, *WIN_RATE_STATE, *CONTROLLER_STATE),
    scratch_fields=WIN_CURVE_SCRATCH,
    row_type=np.float32,
    row_width=_get_row_width,
    initialize_state=initialize_state,
    get_contributions=get_contributions,
    get_importances=get_importances,
    curve_width=CURVE_WIDTH,
    predict_win_probability=predict_win_probability,
    estimate_expected_surplus=estimate_expected_surplus,
    prefetch_rows=prefetch_rows,
    observe_no_bid=record_no_bid,
    choose_unshaded=choose_unshaded_bid,
    learn_unshaded=learn_unshaded_outcome,
    supports_win_rate=True,
    supports_goals=True,
    supports_weights=True,
)
