"""Replacement of a period's recorded spend by a billing report, and charging of an interval that has no records."""

import math
from typing import Any

import numpy as np

from bidshade.budgeting.account import refresh_estimate
from bidshade.budgeting.buckets import PERIOD_SLOT_COUNT, get_open_sum, get_overlap
from bidshade.budgeting.budget import MAX_SUM_TICKS
from bidshade.budgeting.estimator import estimate_spend
from bidshade.budgeting.periods import get_or_create_slot, get_period_index, get_plan_fraction, get_reconciled_until
from bidshade.budgeting.status import CampaignAccount
from bidshade.budgeting.step_change import accept_step
from bidshade.core.errors import InputError
from bidshade.core.jit import compile_monomorphic, kernel
from bidshade.core.prices import price_to_ticks
from bidshade.core.validation import validate_number

ALL_EXCHANGES = -1
UNNAMED_EXCHANGE = ""
_MAX_SPENT = 1e12  # equal to the largest amount of a budget
_EPSILON_SECONDS = 1e-4  # converts between inclusive and exclusive ends of intervals


def validate_report(campaign: CampaignAccount, spent: Any, until: float, exchange: str | None) -> int:
    """Return `spent` in ticks. Raise InputError if the account cannot apply the report."""
    money, budget, names = validate_number(spent, "spent", 0, _MAX_SPENT), campaign.budget, campaign.exchange_names
    if not budget.start < until:
        raise InputError(f"until must be after the budget's start, {budget.start:.0f}, got {until:.0f}")
    account, local_until = campaign.account[0], budget.to_local_time(until)
    current_index = account["periods"]["index"][account["current_slot"]]
    period_index = (local_until - _EPSILON_SECONDS - budget.local_start) // budget.period
    if period_index <= max(account["closed_index"], current_index - PERIOD_SLOT_COUNT):
        raise InputError(f"until must be in one of the budget's last {PERIOD_SLOT_COUNT} periods, got {until:.0f}")
    records = campaign.exchanges[: len(names)]
    used_names = [name for name, count in zip(names, records["bucket_count"], strict=True) if count]
    # Spend under a misspelt name would be counted twice. After a gap, an exchange may be missing from the records.
    if exchange is not None and used_names and exchange not in names and account["gap_end"] == -math.inf:
        raise InputError(
            f"exchange must be one that the campaign has bid on, {', '.join(map(repr, used_names))}, "
            f"got {exchange!r}; omit exchange to give the total of all exchanges"
        )
    for slot in np.flatnonzero((account["periods"]["index"] == period_index) & (exchange is None)):
        is_later = records["report_time"][:, slot] > local_until
        if is_later.any() and not is_later.all():
            name = names[int(is_later.argmax())]
            raise InputError(f"until is {until:.0f}, but exchange {name!r} has a later report; reconcile each exchange")
    return min(round(price_to_ticks(campaign.tick, money * 1000)), MAX_SUM_TICKS)


@compile_monomorphic
def apply_report(accounts: Any, exchanges: Any, index: int, spent: int, until: float, now: float) -> None:
    """Apply a report that `exchanges[index]` billed `spent` ticks for a period's bids before `until`.

    A total for ALL_EXCHANGES is divided in proportion to their current charges. `now` is the latest possible bid time,
    so a report whose `until` is in the future does not cover later bids.
    """
    account = accounts[0]
    period_index = get_period_index(account, until - _EPSILON_SECONDS)
    slot, end = get_or_create_slot(account, exchanges, period_index), min(until, now + _EPSILON_SECONDS)
    if slot < 0:
        return
    first, stop = (0, account.exchange_count) if index == ALL_EXCHANGES else (index, index + 1)
    total = 0.0
    for index in range(first, stop):
        if until < exchanges[index].report_time[slot]:  # a later report has already replaced this one
            return
        total += _get_charge(account, exchanges[index], slot, until, end)
    for index in range(first, stop):
        charge = _get_charge(account, exchanges[index], slot, until, end)
        cost = spent if index == stop - 1 else round(spent * charge / total) if total > 0 else 0
        _replace_charge(account, exchanges[index], slot, cost, until, end)
        spent, total = spent - cost, total - charge
    _close_gap(account, exchanges, slot)
    refresh_estimate(account, exchanges, account.profile.clock)


@kernel
def _sum_buckets_between(exchange: Any, period_index: int, start: float, end: float) -> tuple[float, float]:
    """Return the confirmed cost and the open bids' full price, of one period's bids in [start, end)."""
    cost = open_sum = 0.0
    for index in range(exchange.bucket_count):
        bucket = exchange.buckets[index]
        weight = get_overlap(bucket, start, end) * (bucket.period_index == period_index)
        cost, open_sum = cost + weight * bucket.cost, open_sum + weight * get_open_sum(bucket)
    return cost, open_sum


@kernel
def _get_charge(account: Any, exchange: Any, slot: int, until: float, end: float) -> float:
    """Return what is currently charged for the bids that a report up to `until` covers."""
    if until == exchange.report_time[slot]:
        return float(exchange.report_cost[slot])
    period_index, start = account.periods[slot].index, exchange.reconciled_until[slot]
    estimate = estimate_spend(exchange, period_index, start, end, account.profile.clock)
    confirmed = exchange.report_cost[slot] + _sum_buckets_between(exchange, period_index, start, end)[0]
    return confirmed + estimate.estimated + estimate.assumed


@kernel
def _replace_charge(account: Any, exchange: Any, slot: int, cost: int, until: float, end: float) -> None:
    """Replace the exchange's charge for its bids before `end` by the billed `cost`."""
    period, confirmed = account.periods[slot], exchange.confirmed[slot] - exchange.report_cost[slot] + cost
    if until > exchange.report_time[slot]:
        start = exchange.reconciled_until[slot]
        notice_cost, open_sum = _sum_buckets_between(exchange, period.index, start, end)
        assumed = estimate_spend(exchange, period.index, start, end, account.profile.clock).assumed
        # If less than half of the assumed spend was billed, the wins were not missing.
        if cost - exchange.report_cost[slot] - notice_cost < assumed / 2 > 0:
            accept_step(exchange)
        confirmed = cost + round(_sum_buckets_between(exchange, period.index, end, math.inf)[0])
        period.open_sum = max(period.open_sum - round(open_sum), 0)
        exchange.report_time[slot], exchange.reconciled_until[slot] = until, end
    period.confirmed += confirmed - exchange.confirmed[slot]
    exchange.confirmed[slot], exchange.report_cost[slot] = confirmed, cost


@kernel
def _close_gap(account: Any, exchanges: Any, slot: int) -> None:
    """Release the gap's cost and unattributed cost, as far as every exchange has been reconciled."""
    period, covered_until = account.periods[slot], get_reconciled_until(account, exchanges, slot)
    period_start = account.start + period.index * account.period
    period_end = period_start + account.period
    start, end = max(account.gap_start, period_start), min(account.gap_end, period_end)
    if covered_until >= max(end, min(account.unattributed_time + _EPSILON_SECONDS / 2, period_end)):
        period.confirmed = 0
        for index in range(account.exchange_count):
            period.confirmed += exchanges[index].confirmed[slot]
    if covered_until >= end:
        period.gap_cost = 0.0
    elif covered_until > start and period.gap_cost and account.gap_start > -math.inf:
        period.gap_cost *= (end - covered_until) / (end - start)
        account.gap_start = covered_until


@compile_monomorphic
def charge_gap(accounts: Any, exchanges: Any, start: float, end: float) -> None:
    """Assume that the period containing `end` spent as planned from `start` to `end`, as after restoring a backup."""
    account = accounts[0]
    period_index = get_period_index(account, end)
    slot = get_or_create_slot(account, exchanges, period_index) if account.start <= end < account.end else -1
    if slot >= 0:
        start_fraction = get_plan_fraction(account, start) if get_period_index(account, start) == period_index else 0.0
        period = account.periods[slot]
        account.gap_start, account.gap_end = min(start, account.gap_start) if period.gap_cost else start, end
        period.gap_cost += np.floor(max(get_plan_fraction(account, end) - start_fraction, 0.0) * account.limit)
