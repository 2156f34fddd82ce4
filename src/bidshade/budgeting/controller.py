"""A proportional-integral (PI) controller for the pacing multiplier, which scales an auction's value before shading.

Its error is the lead, committed spend minus planned spend; a negative lead is a lag. It works on the logarithm of the
multiplier, and integrates over spend rather than time. The numeric gains and bounds are tuned values.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from bidshade.core.jit import kernel

MAX_PACING_MULTIPLIER = 64.0  # for a goal that may spend more than maximum surplus would
MAX_LEAD_FRACTION = 0.05  # of the limit; with a larger lead, nothing is bid
_SPEND_ELASTICITY = 2.0  # of spend with respect to the multiplier
_WARMUP_WIN_COUNT = 4  # before which bids are declined rather than lowered
# Higher bids win more often than past ones indicate, so the multiplier rises by at most 30% in one notice delay.
_MAX_LOG_RISE = math.log(1.3)
_MAX_LOG_FALL_AT_STOP = math.log(2.0)  # while bidding is stopped, the integral term at most halves the multiplier
_MIN_LOG_MULTIPLIER = -8.0  # of the integral term: a multiplier of about 0.0003
_INTEGRAL_SPEND_FACTOR = 3.0  # the integral term absorbs a steady error over this many times the correction spend

CONTROLLER = np.dtype(
    [
        ("log_multiplier", "f8"),  # the integral term
        ("delayed_log_multiplier", "f8"),  # the multiplier of about one notice delay ago
        ("max_multiplier", "f8"),  # see Budget.get_max_multiplier
        ("deferred", "f8"),  # in ticks: lag that is excluded from the error, and recovered gradually
        # The inputs at the previous auction. `plan_step` is the last increase of `planned`.
        *((name, "f8") for name in ("time", "period_index", "planned", "committed", "assumed", "plan_step")),
    ]
)


class PacingInput(NamedTuple):
    """The controller's inputs for one period. Money is in ticks."""

    limit: float  # the amount, less carried-over overspend
    planned: float  # the spend due by now
    committed: float  # confirmed + estimated + assumed spend
    in_flight: float  # the estimated part of `committed`
    assumed: float  # the assumed part of `committed`
    win_count: float  # in all periods
    mean_cost: float  # of a recent win


@kernel
def is_ahead_of_plan(state: PacingInput) -> bool:
    return state.committed - state.planned > MAX_LEAD_FRACTION * state.limit


@kernel
def get_multiplier(controller: Any, state: PacingInput) -> float:
    """Return the pacing multiplier, or 0 if nothing may be bid."""
    if is_ahead_of_plan(state):
        return 0.0
    if state.win_count < _WARMUP_WIN_COUNT:  # lower bids would only postpone the wins that show the cost
        is_behind = state.planned - state.committed >= MAX_LEAD_FRACTION * state.limit
        return min(controller.max_multiplier, 2.0) if is_behind else 1.0
    log_multiplier = controller.log_multiplier - _get_control_error(state, _get_deferred_lag(controller, state))
    max_log_multiplier = controller.delayed_log_multiplier + _MAX_LOG_RISE
    return min(math.exp(min(log_multiplier, max_log_multiplier)), controller.max_multiplier)


@kernel
def update_controller(controller: Any, state: PacingInput, period_index: int, now: float, delay: float) -> None:
    """Update a CONTROLLER record, once per auction. `delay` is the seconds until a bid's cost is known."""
    if period_index != controller.period_index:
        controller.period_index = period_index
        controller.planned = controller.committed = controller.assumed = controller.deferred = 0.0
    deferred, plan_step = _get_deferred_lag(controller, state), state.planned - controller.planned
    if state.win_count >= _WARMUP_WIN_COUNT:
        # The integration step is the planned spend, except for jumps, plus the new committed spend.
        due_spend = max(plan_step - deferred + controller.deferred, 0.0)
        progress = due_spend * (due_spend < MAX_LEAD_FRACTION * state.limit) + max(
            state.committed - controller.committed, 0.0
        )
        gain = min(progress / (_INTEGRAL_SPEND_FACTOR * _get_correction_spend(state)), 0.5)
        step = -_get_control_error(state, deferred) * gain
        # Anti-windup: the integral term stays near the multiplier whose effect has been observed.
        integral, delayed = controller.log_multiplier, controller.delayed_log_multiplier
        lower_bound = min(integral, min(delayed, math.log(2.0)) - _MAX_LOG_FALL_AT_STOP)
        upper_bound = min(max(integral, delayed + _MAX_LOG_RISE), math.log(controller.max_multiplier))
        controller.log_multiplier = min(max(integral + step, lower_bound, _MIN_LOG_MULTIPLIER), upper_bound)
    if plan_step > 0:
        controller.plan_step = plan_step
    controller.planned, controller.assumed, controller.deferred = state.planned, state.assumed, deferred
    controller.committed = max(state.committed, controller.committed)
    multiplier, elapsed = get_multiplier(controller, state), max(now - controller.time, 0.0)
    # A multiplier's effect is not observed while bidding is stopped, or in the last 1% of the limit.
    if multiplier and state.committed < (1 - MAX_LEAD_FRACTION / 5) * state.limit:
        weight = min(elapsed / (elapsed + delay), 0.5) if delay else 1.0
        controller.delayed_log_multiplier += weight * (math.log(multiplier) - controller.delayed_log_multiplier)
    controller.time = now


@kernel
def _get_correction_spend(state: PacingInput) -> float:
    """Return the spend in ticks over which a lead is corrected; a larger one gives a slower response.

    A steady multiplier buys the most value, so it grows by 0.3 wins per win, up to 3% of the limit. It shrinks with
    the remaining budget, but stays above 1.5 times the spend in flight, which no correction can affect.
    """
    max_spend = 0.3 * (state.limit - state.committed) + 2 * state.mean_cost
    spend = min((0.3 * state.win_count + 2.0) * state.mean_cost, 0.03 * state.limit, max_spend)
    return max(spend, 1.5 * state.in_flight, 1.0)


@kernel
def _get_control_error(state: PacingInput, deferred: float) -> float:
    """Return the lead over the plan, less the `deferred` lag, in units of log multiplier, clipped to [-1, 1]."""
    lead = state.committed - state.planned + deferred
    return min(max(lead / (_SPEND_ELASTICITY * _get_correction_spend(state)), -1.0), 1.0)


@kernel
def _get_deferred_lag(controller: Any, state: PacingInput) -> float:
    """Return the lag in ticks caused by a pause, a larger amount or a jump in assumed spend.

    Such a lag is no evidence that the multiplier is wrong. It decays with the square of the remaining plan.
    """
    plan_step, remaining = state.planned - controller.planned, max(state.limit - controller.planned, 1.0)
    is_jump = plan_step - 2 * controller.plan_step > MAX_LEAD_FRACTION * state.limit  # coarse timestamps step regularly
    deferred = controller.deferred * min((state.limit - state.planned) / remaining, 1.0) ** 2 + plan_step * is_jump
    assumed_step, lag = state.assumed - controller.assumed, state.planned - state.committed
    deferred -= assumed_step * (abs(assumed_step) > MAX_LEAD_FRACTION / 5 * state.limit)
    return min(max(deferred, min(lag, 0.0)), max(lag, 0.0))
