"""A budget's status report: spend by kind and by exchange, and the reason why bids are lowered or declined."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bidshade.budgeting.account import refresh_estimate
from bidshade.budgeting.buckets import EXCHANGE_SPEND
from bidshade.budgeting.budget import Budget
from bidshade.budgeting.controller import MAX_LEAD_FRACTION
from bidshade.budgeting.estimator import estimate_spend, get_measured_delay
from bidshade.budgeting.gate import HARD_LIMIT, REASONS, Allowance, get_allowance, get_pacing_input
from bidshade.budgeting.periods import find_slot, get_carry_over, get_period_index
from bidshade.core.jit import compile_monomorphic
from bidshade.core.prices import Tick

SPEND_KINDS = ("confirmed", "estimated", "presumed")
# An exchange's assumed spend raises an alert above this fraction of its confirmed spend plus this many mean wins.
_ALERT_FRACTION, _ALERT_WIN_COUNT = 0.01, 3
# The hard limit declines bids intermittently, so it is reported for this fraction of a period after it last did.
_HARD_LIMIT_REPORT_FRACTION = 0.25
_EXCHANGE_STATUS = np.dtype(
    [
        *((name, "f8") for name in (*SPEND_KINDS, "notice_delay", "reconciled_until")),
        ("wins_unreported", "?"), ("reason", "i8"),
    ],
    align=True,
)  # fmt: skip


class CampaignAccount(NamedTuple):
    """One campaign's records. `account` is an array of one ACCOUNT, and `exchange_names` is parallel to `exchanges`."""

    budget: Budget
    tick: Tick
    account: NDArray[Any]
    exchanges: NDArray[Any]
    exchange_names: Sequence[str]


def get_budget_status(
    campaign: CampaignAccount, arms: Sequence[tuple[NDArray[Any], float, float]], time: float
) -> dict[str, Any]:
    """Return the status of the period that contains the local time `time`. docs/budgets.md lists the fields.

    Each of `arms` is a tuple of an array of one CONTROLLER, the arm's fraction of the traffic, and its spend scale.
    """
    budget, account, names = campaign.budget, campaign.account.copy(), campaign.exchange_names
    exchanges = np.zeros(len(names) + 1, EXCHANGE_SPEND)  # the last stands for the campaign as a whole
    exchanges[:-1], rows = campaign.exchanges[: len(names)], np.zeros(len(names), _EXCHANGE_STATUS)
    *amounts, period_start = _summarize_account(account, exchanges, arms[0][0], rows, float(time))
    confirmed, gap_cost, planned, carried_over, limit = (_ticks_to_money(campaign, ticks) for ticks in amounts)
    by_exchange = {
        name: {kind: _ticks_to_money(campaign, row[kind]) for kind in SPEND_KINDS}
        | {
            "notice_delay": None if math.isnan(row["notice_delay"]) else float(row["notice_delay"]),
            "reconciled_until": budget.to_utc_time(float(until))
            if (until := row["reconciled_until"]) > -math.inf
            else None,
            "wins_unreported": bool(row["wins_unreported"]),
            "held_back": REASONS[row["reason"]],
        }
        for name, row in zip(names, rows, strict=True)
    }
    estimated_ticks, assumed_ticks = rows["estimated"].sum(), rows["presumed"].sum() + amounts[1]
    estimated, assumed = _ticks_to_money(campaign, estimated_ticks), _ticks_to_money(campaign, assumed_ticks)
    allowances = [
        (_get_campaign_allowance(account, exchanges, controller, float(time), float(spend_scale)), traffic_fraction)
        for controller, traffic_fraction, spend_scale in arms
    ]
    reason = max(allowances, key=lambda pair: pair[1])[0].reason  # of the arm with the most traffic
    is_behind = confirmed + estimated + assumed < planned - MAX_LEAD_FRACTION / 2 * limit
    if is_behind and 0 <= time - account["hard_limit_time"][0] < _HARD_LIMIT_REPORT_FRACTION * budget.period:
        reason = max(reason, HARD_LIMIT)
    multiplier = sum(allowance.multiplier * fraction for allowance, fraction in allowances)
    if budget.amount == math.inf:
        limit, planned, multiplier = math.inf, math.inf, min(multiplier, 1.0)
    return {
        "limit": limit,
        "spent": confirmed,
        "held": _ticks_to_money(campaign, estimated_ticks + assumed_ticks),
        "planned": planned,
        "confirmed": confirmed,
        "estimated": estimated,
        "presumed": assumed,
        "unreported": assumed,
        "restored_gap": gap_cost if account["gap_start"][0] > -math.inf else 0.0,
        "carried_over": carried_over,
        "hard_limit": max(limit * (1 + budget.max_overspend) - carried_over, 0.0),
        "period_start": budget.to_utc_time(period_start),
        "period_end": min(budget.to_utc_time(period_start + budget.period), budget.end or math.inf),
        "share": multiplier,
        "held_back": REASONS[reason],
        "wins_unreported": bool(rows["wins_unreported"].any()),
        "exchanges": by_exchange,
    }


def _ticks_to_money(campaign: CampaignAccount, ticks: float) -> float:
    return float(ticks) * campaign.tick.numerator / (campaign.tick.denominator * 1000)


@compile_monomorphic
def _get_campaign_allowance(accounts: Any, exchanges: Any, controllers: Any, time: float, scale: float) -> Allowance:
    return get_allowance(accounts[0], exchanges[-1], controllers[0], time, accounts[0].mean_cost, scale, False)


@compile_monomorphic
def _summarize_account(accounts: Any, exchanges: Any, controllers: Any, rows: Any, time: float) -> tuple[float, ...]:
    """Fill `rows`, one for each exchange. This modifies the account, which must be a copy.

    Return the period's confirmed spend, gap cost, planned spend, carry-over and limit in ticks, and its start time.
    """
    account = accounts[0]
    now, period_index = account.profile.clock, get_period_index(account, time)
    account.is_catching_up = True  # skip `check_notices`: only the account's owner knows whether notices are queued
    refresh_estimate(account, exchanges, now)
    slot = find_slot(account, period_index)
    for index in range(len(rows)):
        exchange, row = exchanges[index], rows[index]
        row.reconciled_until = exchange.reconciled_until[slot] if slot >= 0 else -math.inf
        row.confirmed = exchange.confirmed[slot] if slot >= 0 else 0
        row.estimated, row.presumed, _ = estimate_spend(exchange, period_index, row.reconciled_until, math.inf, now)
        row.notice_delay = get_measured_delay(exchange) if exchange.win_delays.sample_count else math.nan
        # Include the previous period, so that an alert does not clear when a period begins.
        assumed = row.presumed + estimate_spend(exchange, period_index - 1, -math.inf, math.inf, now).assumed
        threshold = _ALERT_FRACTION * row.confirmed + _ALERT_WIN_COUNT * account.mean_cost
        row.wins_unreported = exchange.is_missing_wins and assumed > threshold
        row.reason = get_allowance(account, exchange, controllers[0], time, account.mean_cost, 1.0, False).reason
    state, period = get_pacing_input(account, time, 1.0), account.periods[max(slot, 0)]
    return (
        float(period.confirmed * (slot >= 0)),
        period.gap_cost * (slot >= 0),
        state.planned * (account.start <= time < account.end),
        get_carry_over(account, period_index),
        float(account.limit),
        account.start + period_index * account.period,
    )
