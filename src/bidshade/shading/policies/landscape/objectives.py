"""Goals other than surplus. Each maximises surplus for an effective value that a feedback controller sets.

The effective value corresponds to the Lagrange multiplier of the goal's constraint. A controller evaluates the bid that
the policy would make now, corrected by each outcome's prediction error, so delayed feedback causes no overshoot.
"""

import math
from typing import Any

import numpy as np

from bidshade.budgeting.goals import GOAL_TARGETS, KEEP_VALUE, KEEP_WINS, ROAS, SURPLUS, VALUE, get_goal_kind
from bidshade.core.categories import FNV_OFFSET_BASIS, hash_combine
from bidshade.core.jit import kernel, slicing_kernel
from bidshade.core.spec import Parameter
from bidshade.shading.policies.features import get_typical_log_value
from bidshade.shading.policies.landscape.min_to_win import get_min_to_win_fraction, has_min_to_win_on_all_losses
from bidshade.shading.policies.landscape.price_selection import find_best_price
from bidshade.shading.policies.landscape.win_curve import get_win_probability
from bidshade.shading.policy import Auction, Model, Outcome
from bidshade.shading.table import claim, find

# A value of 0 disables the parameter.
OBJECTIVE_PARAMETERS = {
    **GOAL_TARGETS,
    "win_rate": Parameter(0, 0, 1),
    "high_value": Parameter(0),
    "high_win_rate": Parameter(0, 0, 1),
    "min_chance": Parameter(0, 0, 1),
}

# Controller columns. The policy's controller is `goal_controller`; each campaign's is a row of the main table.
LOG_MULTIPLIER, RECENT_GAIN, RECENT_BID_COUNT, PROBED_LOSS, PREDICTED_LOSS, RECENT_WIN_COUNT, SLACK = range(1, 8)
CONTROLLER_STATE = (("goal_controller", "f4", 8),)

_RETENTION_GAIN, _ROAS_GAIN = 0.01, 0.01
_PRIOR_LOSS, _DECAY, _SLOW_DECAY = 15.0, 0.999, 0.9999
_SLACK_CORRECTION_WINS, _MAX_SLACK_WINS = 400.0, 1_500.0
_MAX_LOG_MULTIPLIER, _MAX_LOG_STEP = 8.0, 0.5
_MIN_ROAS_LOG_MULTIPLIER, _MAX_ROAS_LOG_MULTIPLIER = -0.5, 4.0  # round numbers


@kernel
def get_goal(model: Model, auction: Auction) -> tuple[int, float]:
    """Return the goal's kind and target. A campaign's goal overrides the policy's parameters."""
    state = model.own
    if auction.goal:
        return get_goal_kind(auction.goal), auction.goal_target
    if state.keep_wins:
        return KEEP_WINS, state.keep_wins
    return (KEEP_VALUE, state.keep_value) if state.keep_value else (ROAS, state.roas) if state.roas else (SURPLUS, 0.0)


@kernel
def _make_controller_key(auction: Auction) -> np.uint64:
    return hash_combine(FNV_OFFSET_BASIS ^ np.uint64(1), auction.goal)


@kernel
def _get_log_multiplier(model: Model, auction: Auction) -> float:
    if auction.goal:
        return model.rows[find(model, _make_controller_key(auction)), LOG_MULTIPLIER]
    return model.own.goal_controller[LOG_MULTIPLIER]


@slicing_kernel
def _get_or_create_controller(model: Model, auction: Auction) -> Any:
    return model.rows[claim(model, _make_controller_key(auction))] if auction.goal else model.own.goal_controller[:]


@kernel
def compute_effective_value(model: Model, auction: Auction, kind: int, target: float) -> float:
    """Return the value, in ticks, for which the goal maximises surplus."""
    if kind in (SURPLUS, VALUE):
        return auction.effective_value
    constants, log_multiplier = model.constants, _get_log_multiplier(model, auction)
    if kind == KEEP_WINS:  # the cost per win is lowest when all impressions have the same effective value
        log_ratio = constants.initial_wins_log_multiplier + log_multiplier
        return math.exp(get_typical_log_value(model, math.log(auction.value)) + log_ratio)
    ratio = constants.initial_value_multiplier if kind == KEEP_VALUE else constants.initial_roas_multiplier / target
    return min(auction.value * ratio * math.exp(log_multiplier), auction.max_effective_value)


@kernel
def compute_goal_bid(
    model: Model, auction: Auction, kind: int, target: float, ucb_coefficient: float, value_multiplier: float
) -> int:
    """Return the goal's bid in ticks, or 0 if the floor exceeds the effective value (except for KEEP_WINS).

    `value_multiplier` scales the effective value, for exploration.
    """
    if kind in (KEEP_WINS, KEEP_VALUE) and target == 1:
        return auction.high
    effective_value = compute_effective_value(model, auction, kind, target)
    if kind != KEEP_WINS and effective_value * (1 + 1e-12) < auction.low:
        return 0
    ticks = find_best_price(model, auction, effective_value * value_multiplier, ucb_coefficient)
    # Reserve `auction.high` for probes, so that their outcomes can be identified as an unbiased sample.
    if kind in (KEEP_WINS, KEEP_VALUE) and _get_log_multiplier(model, auction) < _MAX_LOG_MULTIPLIER / 2:
        return max(min(ticks, auction.high - 1), auction.low)
    return ticks


@kernel
def get_value_probe_fraction(model: Model) -> float:
    """Return the fraction of bids to make at the value, which measure the wins of unshaded bidding."""
    constants = model.constants
    fraction = min(constants.value_probe_fraction / model.scratch.serve_rate, constants.max_value_probe_fraction)
    return fraction * (1.0 - get_min_to_win_fraction(model, False))


@kernel
def _step_multiplier(controller: Any, excess: float, acquired: float, row_weight: float) -> None:
    """Decrease the log multiplier in proportion to `excess`, normalised by the recent mean of `acquired`."""
    controller[RECENT_GAIN] = controller[RECENT_GAIN] * _DECAY + acquired * row_weight
    controller[RECENT_BID_COUNT] = controller[RECENT_BID_COUNT] * _DECAY + row_weight
    step = _RETENTION_GAIN * excess * row_weight * (controller[RECENT_BID_COUNT] + 1.0)
    step = min(max(step / max(controller[RECENT_GAIN] + 1.0, 1.0), -_MAX_LOG_STEP), _MAX_LOG_STEP)
    controller[LOG_MULTIPLIER] = min(max(controller[LOG_MULTIPLIER] - step, -_MAX_LOG_MULTIPLIER), _MAX_LOG_MULTIPLIER)


@kernel
def update_retention_controller(
    model: Model, auction: Auction, outcome: Outcome, kind: int, target: float, ticks: int
) -> None:
    """Update the controller of `keep_wins` or `keep_value`. Call it before the model is trained on `outcome`.

    `ticks` is the bid that the policy would make now.
    """
    controller, serve_rate = _get_or_create_controller(model, auction), model.scratch.serve_rate
    typical_value = math.exp(get_typical_log_value(model, math.log(auction.value)))
    weight = 1.0 if kind == KEEP_WINS else auction.value / typical_value
    # The wins lost to shading are predicted by the curve, and calibrated against probes and minimums to win.
    # The errors of other bids are subtracted from those of probes, so that a uniform bias of the curve cancels.
    probe_fraction, is_probe = get_value_probe_fraction(model), outcome.price_ticks == auction.high > ticks
    error_weight = weight * (1.0 if is_probe else -probe_fraction / (1.0 - probe_fraction)) * (ticks < auction.high)
    if outcome.is_revision or not auction.shaded:  # shading could not have lost this win
        controller[RECENT_BID_COUNT] -= outcome.is_revision
        controller[PROBED_LOSS] += error_weight * auction.shaded
        acquired = outcome.won * weight
        return _step_multiplier(controller, (1.0 - target) * acquired, acquired, outcome.weight)
    win_probability = get_win_probability(model, auction, ticks) if ticks else 0.0
    error = outcome.won - get_win_probability(model, auction, outcome.price_ticks)

    lost_wins = max(get_win_probability(model, auction, auction.high) - win_probability, 0.0)
    has_min_to_win = has_min_to_win_on_all_losses(model)
    if ticks < auction.high and (has_min_to_win or is_probe):
        wins_at_value = outcome.won + serve_rate * (outcome.price_ticks < outcome.min_to_win_ticks <= auction.high)
        probed_loss, row_weight = wins_at_value - win_probability - error * has_min_to_win, weight * outcome.weight
        controller[PROBED_LOSS] = controller[PROBED_LOSS] * _SLOW_DECAY + probed_loss * row_weight
        controller[PREDICTED_LOSS] = controller[PREDICTED_LOSS] * _SLOW_DECAY + lost_wins * row_weight
    else:
        controller[PROBED_LOSS] += error * error_weight * outcome.weight
    lost_wins *= max(controller[PROBED_LOSS] + _PRIOR_LOSS, 0.0) / (controller[PREDICTED_LOSS] + _PRIOR_LOSS)

    unshaded_wins = win_probability + error + lost_wins
    excess = (1.0 - target) * unshaded_wins - lost_wins * (1.0 - probe_fraction)
    _step_multiplier(controller, excess * weight, unshaded_wins * weight, outcome.weight)


@kernel
def update_roas_controller(model: Model, auction: Auction, outcome: Outcome, target: float, ticks: int) -> None:
    """Update the controller of `roas`. `ticks` is the bid that the policy would make now.

    SLACK is an integral term, in wins, that corrects past deviations so that the cumulative return meets `target`.
    """
    controller = _get_or_create_controller(model, auction)
    margin = expected_margin = outcome.won * (auction.value - target * outcome.paid_ticks)
    if auction.shaded and not outcome.is_revision:
        price = outcome.price_ticks
        expected_margin -= get_win_probability(model, auction, price) * (auction.value - target * price)
        expected_margin += (
            get_win_probability(model, auction, ticks) * (auction.value - target * ticks) if ticks else 0.0
        )
    margin, expected_margin = margin * outcome.weight, expected_margin * outcome.weight
    decay = _DECAY if outcome.won else 1.0
    controller[RECENT_GAIN] = controller[RECENT_GAIN] * decay + outcome.won * auction.value
    controller[RECENT_WIN_COUNT] = controller[RECENT_WIN_COUNT] * decay + outcome.won
    value_per_win = (controller[RECENT_GAIN] + auction.value) / (controller[RECENT_WIN_COUNT] + 1.0)
    slack = min(max(controller[SLACK] + margin / value_per_win, -_MAX_SLACK_WINS), _MAX_SLACK_WINS)
    controller[SLACK] = slack
    gain = _ROAS_GAIN + 1.0 / (controller[RECENT_WIN_COUNT] + 10.0)  # starts about 0.1 higher
    # The integral term saturates at 1/6 per win.
    step = gain * (expected_margin / value_per_win + outcome.won * slack / (_SLACK_CORRECTION_WINS + 6 * abs(slack)))
    log_multiplier = controller[LOG_MULTIPLIER] + min(max(step, -_MAX_LOG_STEP), _MAX_LOG_STEP)
    controller[LOG_MULTIPLIER] = min(max(log_multiplier, _MIN_ROAS_LOG_MULTIPLIER), _MAX_ROAS_LOG_MULTIPLIER)
