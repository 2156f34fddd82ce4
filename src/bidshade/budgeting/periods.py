"""The last PERIOD_SLOT_COUNT periods of an account, and the overspend that each carries over to the next."""

import math
from typing import Any

import numpy as np

from bidshade.budgeting.buckets import PERIOD_SLOT_COUNT
from bidshade.budgeting.plan import get_cumulative_traffic
from bidshade.core.jit import kernel, outlined_kernel

_PLAN_SPEEDUP_FACTOR = 1.004  # the plan ends slightly early, so that random variation leaves little unspent

PERIOD = np.dtype(
    [
        # `index` counts periods from the budget's start. `last_use` is 0 in an unused slot. The rest is in ticks.
        ("index", "i8"), ("last_use", "i8"),
        ("limit", "i8"), ("confirmed", "i8"), ("open_sum", "i8"),  # `open_sum` is the full price of the open bids
        # The fields of SpendEstimate, summed over exchanges, and the earlier overspend that this period must repay.
        *((name, "f8") for name in ("estimated", "assumed", "exposure", "carried_over")),
        # The spend assumed from `gap_start` to `gap_end`, for which the account has no buckets.
        ("gap_cost", "f8"),
    ]
)  # fmt: skip


@kernel
def get_period_index(account: Any, time: float) -> int:
    return math.floor((time - account.start) / account.period)


@kernel
def find_slot(account: Any, period_index: int) -> int:
    """Return the period's index in `account.periods`, or -1 if it is not retained."""
    for slot in range(PERIOD_SLOT_COUNT):
        if account.periods[slot].index == period_index and account.periods[slot].last_use:
            return slot
    return -1


@kernel
def get_unconfirmed_spend(period: Any) -> float:
    return min(period.estimated + period.assumed, period.open_sum) + period.gap_cost


@outlined_kernel
def get_carry_over(account: Any, period_index: int) -> float:
    """Return the overspend in ticks that period `period_index` inherits. A period without bids repays a whole limit."""
    previous_index, overspend = account.closed_index, account.closed_overspend
    while True:  # visit the retained periods before `period_index`, in order
        slot, next_index = -1, period_index
        for candidate_slot in range(PERIOD_SLOT_COUNT):
            period = account.periods[candidate_slot]
            if period.last_use and previous_index < period.index < next_index:
                slot, next_index = candidate_slot, period.index
        overspend = max(overspend - float(next_index - previous_index - 1) * account.limit, 0.0)
        if slot < 0:
            return overspend
        period, previous_index = account.periods[slot], next_index
        overspend = max(overspend + period.confirmed + get_unconfirmed_spend(period) - period.limit, 0.0)


@kernel
def get_or_create_slot(account: Any, exchanges: Any, period_index: int) -> int:
    """Return the period's slot, allocating one if necessary, or -1 if the period has been evicted."""
    slot = find_slot(account, period_index)
    if slot < 0 and period_index > account.closed_index:
        slot = _replace_period(account, exchanges, period_index)
    if slot >= 0:
        account.periods[slot].last_use = account.profile.auction_count + 1
    return slot


@outlined_kernel
def _replace_period(account: Any, exchanges: Any, period_index: int) -> int:
    """Allocate a slot: an unused one, else a future period's (from an outlying timestamp), else the oldest period's.

    Return -1 if `period_index` is itself the period to evict.
    """
    periods, slot, best_rank = account.periods, 0, math.inf
    newest_index = max(period_index, periods[account.current_slot].index)
    for candidate_slot in range(PERIOD_SLOT_COUNT):
        period = periods[candidate_slot]
        rank = -3.0 if not period.last_use else -2.0 if period.index > newest_index else float(period.index)
        if rank < best_rank and (candidate_slot != account.current_slot or not period.last_use):
            slot, best_rank = candidate_slot, rank
    period = periods[slot]
    if best_rank >= 0:  # close the older of the slot's period and the requested one
        closed_index = min(period.index, period_index)
        if closed_index < periods[account.current_slot].index:
            account.closed_overspend, account.closed_index = get_carry_over(account, closed_index + 1), closed_index
        if account.closed_index == period_index:
            return -1
    period.index, period.limit = period_index, account.limit
    period.confirmed = period.open_sum = period.last_use = 0
    period.estimated = period.assumed = period.exposure = period.gap_cost = 0.0
    period.carried_over = get_carry_over(account, period_index)
    for index in range(account.exchange_count):
        exchange = exchanges[index]
        exchange.confirmed[slot] = exchange.report_cost[slot] = 0
        exchange.report_time[slot] = exchange.reconciled_until[slot] = -math.inf
    return slot


@kernel
def get_plan_fraction(account: Any, time: float) -> float:
    """Return the fraction of its period's limit that is due by `time`. The flight's end shortens the last period."""
    start = account.start + get_period_index(account, time) * account.period
    end, start_traffic = min(start + account.period, account.end), get_cumulative_traffic(account.profile, start)
    traffic = get_cumulative_traffic(account.profile, end) - start_traffic
    if traffic > 1e-7:  # in days of traffic; less is too little to divide by, so the plan is linear in time
        elapsed_traffic = get_cumulative_traffic(account.profile, time) - start_traffic
        return min(elapsed_traffic / traffic * _PLAN_SPEEDUP_FACTOR, 1.0)
    return min((time - start) / (end - start) * _PLAN_SPEEDUP_FACTOR, 1.0) if end > start else 1.0


@kernel
def get_reconciled_until(account: Any, exchanges: Any, slot: int) -> float:
    """Return the time up to which every exchange has been reconciled in `slot`."""
    until = math.inf if account.exchange_count else -math.inf
    for index in range(account.exchange_count):
        until = min(until, exchanges[index].reconciled_until[slot])
    return until
