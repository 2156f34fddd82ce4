"""The budget check that every budgeted bid passes, in the library, the replay and the service."""

import math
from typing import Any, NamedTuple

from bidshade.budgeting.account import MIN_MEASURED_WIN_COUNT, advance_account, get_unmeasured_allowance
from bidshade.budgeting.controller import PacingInput, get_multiplier, is_ahead_of_plan, update_controller
from bidshade.budgeting.periods import (
    find_slot,
    get_carry_over,
    get_period_index,
    get_plan_fraction,
    get_unconfirmed_spend,
)
from bidshade.budgeting.plan import count_auctions
from bidshade.core.jit import kernel, outlined_kernel

# An exchange whose timeout is this many times the shortest, plus 1% of the period, may use only half of the headroom.
_SLOW_EXCHANGE_FACTOR = 4.0
_RESERVE_MARGIN = 2.5  # the minimum `reserve_fraction`, as a multiple of the cost ratio

# Why a bid is declined or lowered. The names are public.
REASONS = (
    None, "paced", "ahead_of_plan", "hard_limit", "exchange_allowance", "amount_spent", "carry_over",
    "not_started", "ended"
)  # fmt: skip
(
    UNRESTRICTED, PACED, AHEAD_OF_PLAN, HARD_LIMIT, EXCHANGE_ALLOWANCE, AMOUNT_SPENT, CARRY_OVER, NOT_STARTED, ENDED
) = range(len(REASONS))  # fmt: skip


class Allowance(NamedTuple):
    """A budget's limits on one bid."""

    multiplier: float  # of the value; 0 for no bid
    max_bid: int  # in ticks
    reason: int  # an index into REASONS
    # A process that bids before the account is updated must reserve this fraction of each price, to stay within both
    # the amount and the hard limit.
    reserve_fraction: float


@kernel
def _decline_bid(reason: int) -> Allowance:
    return Allowance(0.0, 0, reason, 1.0)


@kernel
def get_pacing_input(account: Any, time: float, spend_scale: float) -> PacingInput:
    """Return the controller's inputs for the period that contains `time`.

    `spend_scale` is an arm's fraction of the spend divided by its fraction of the traffic, or 1 for the campaign.
    """
    period_index = get_period_index(account, time)
    slot, committed, in_flight, assumed = find_slot(account, period_index), 0.0, 0.0, 0.0
    if slot >= 0:
        period = account.periods[slot]
        committed, carried_over = period.confirmed + get_unconfirmed_spend(period), period.carried_over
        in_flight, assumed = min(period.estimated, period.open_sum), period.assumed + period.gap_cost
    else:
        carried_over = get_carry_over(account, period_index) if period_index > account.closed_index else account.limit
    limit = max(account.limit - carried_over, 0.0)
    planned = limit * get_plan_fraction(account, time)
    return PacingInput(
        limit, planned, committed * spend_scale, in_flight, assumed * spend_scale, account.win_count, account.mean_cost
    )


@outlined_kernel
def get_allowance(
    account: Any, exchange: Any, controller: Any, time: float, value: float, spend_scale: float, is_guaranteed: bool
) -> Allowance:
    """Return the limits on a bid at `time` on `exchange`, without changing any state.

    A guaranteed bid is not paced: only the flight, the amount and the hard limit apply to it.
    """
    if not account.start <= time < account.end:
        return _decline_bid(NOT_STARTED if time < account.start else ENDED)
    state, slot = get_pacing_input(account, time, 1.0), find_slot(account, get_period_index(account, time))
    # `remaining` is what the amount still allows, and `headroom` what the hard limit allows.
    remaining, headroom = state.limit - state.committed, state.limit + account.max_overspend * account.limit
    exposure = 0.0
    if slot >= 0:
        period = account.periods[slot]
        # Reserve two standard deviations of the cost in flight, plus one win.
        margin = 2 * math.sqrt(state.in_flight * account.mean_cost) + account.mean_cost
        remaining -= min(margin, period.open_sum - state.in_flight)
        headroom -= period.confirmed + period.assumed + period.gap_cost
        exposure = min(period.exposure, period.open_sum)
    if remaining < 1:
        return _decline_bid(CARRY_OVER if state.limit < 1 <= account.limit else AMOUNT_SPENT)
    arm_state = state if spend_scale == 1.0 else get_pacing_input(account, time, spend_scale)
    multiplier = 1.0 if is_guaranteed else get_multiplier(controller, arm_state)
    if not multiplier or (is_ahead_of_plan(state) and not is_guaranteed):
        return _decline_bid(AHEAD_OF_PLAN)
    if account.min_timeout_seconds < math.inf and not is_guaranteed:
        allowance = get_unmeasured_allowance(account)
        if exchange.mature_win_count < MIN_MEASURED_WIN_COUNT and exchange.unconfirmed >= allowance:
            return _decline_bid(EXCHANGE_ALLOWANCE)
        if exchange.timeout_seconds > _SLOW_EXCHANGE_FACTOR * account.min_timeout_seconds + account.period / 100:
            headroom /= 2
    headroom -= exposure
    # A bid is declined rather than lowered to the headroom, where it would be unlikely to win.
    if headroom < min(value * min(multiplier, 1.0), remaining):
        return _decline_bid(HARD_LIMIT)
    reserve_fraction = max(_RESERVE_MARGIN * exchange.cost_ratio, remaining / headroom, 1.0 * is_guaranteed)
    reason = PACED if multiplier < 1 else UNRESTRICTED
    return Allowance(multiplier, int(min(remaining, headroom)), reason, min(reserve_fraction, 1.0))


@outlined_kernel
def record_auction(
    account: Any, exchanges: Any, index: int, controller: Any, time: float, value: float, spend_scale: float
) -> Allowance:
    """Record an auction on `exchanges[index]`, whether or not it gets a bid, and return its allowance."""
    count_auctions(account.profile, time, 1)
    advance_account(account, exchanges)
    now = account.profile.clock
    if account.start <= now < account.end:
        state = get_pacing_input(account, now, spend_scale)
        update_controller(controller, state, get_period_index(account, now), now, account.feedback_delay_seconds)
    allowance = get_allowance(account, exchanges[index], controller, time, value, spend_scale, False)
    has_open_bids = account.periods[account.current_slot].open_sum > 0
    account.is_blocked = AHEAD_OF_PLAN <= allowance.reason <= AMOUNT_SPENT and has_open_bids
    if allowance.reason == HARD_LIMIT:
        account.hard_limit_time = now
    return allowance
