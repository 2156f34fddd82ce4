"""Compiled entry points from the service into `bidshade.budgeting`.

`accounts`, `controllers` and `profiles` are arrays of one record. `index` selects a record of `exchanges`. Prices,
values and costs are in ticks.
"""

import math
from typing import Any

import numpy as np

from bidshade.budgeting import account, gate, periods, plan
from bidshade.budgeting.account import ACCOUNT
from bidshade.budgeting.buckets import EXCHANGE_SPEND, PERIOD_SLOT_COUNT
from bidshade.budgeting.budget import Budget, reset_account
from bidshade.budgeting.controller import CONTROLLER
from bidshade.budgeting.gate import Allowance
from bidshade.budgeting.reconciliation import apply_report, charge_gap
from bidshade.budgeting.status import CampaignAccount, get_budget_status
from bidshade.core.jit import compile_monomorphic
from bidshade.core.prices import Tick

_NEW_EXCHANGE = np.zeros(1, EXCHANGE_SPEND)
_NEW_EXCHANGE["cost_ratio"] = 1.0


def get_allowance(accounts: Any, exchanges: Any, index: int, *arguments: Any) -> Allowance:
    """Return the limits on a campaign's next bid. `index` is -1 for an exchange that it has not bid on."""
    return Allowance(*_get_allowance(accounts, exchanges if index >= 0 else _NEW_EXCHANGE, max(index, 0), *arguments))


@compile_monomorphic
def _get_allowance(
    accounts: Any, exchanges: Any, index: int, controllers: Any, time: float, value: float, spend_scale: float,
    is_guaranteed: bool,
) -> tuple[Any, ...]:  # fmt: skip
    return gate.get_allowance(accounts[0], exchanges[index], controllers[0], time, value, spend_scale, is_guaranteed)[:]


@compile_monomorphic
def record_auction(
    accounts: Any, exchanges: Any, index: int, controllers: Any, profiles: Any, time: float, utc_offset: float,
    value: float, price: int, spend_scale: float, is_catching_up: bool,
) -> None:  # fmt: skip
    record = accounts[0]
    record.is_catching_up = is_catching_up
    if not record.profile.auction_count:
        plan.copy_daily_profile(record.profile, profiles[0], utc_offset)
    gate.record_auction(record, exchanges, index, controllers[0], time, value, spend_scale)
    if price:
        account.record_bid(record, exchanges, index, time, price, value)


@compile_monomorphic
def record_notice(
    accounts: Any, exchanges: Any, index: int, time: float, price: int, value: float,
    win_change: int, loss_change: int, cost_change: int, delay: float,
) -> None:  # fmt: skip
    account.record_notice(
        accounts[0], exchanges, index, time, price, value, win_change, loss_change, cost_change, delay
    )


@compile_monomorphic
def charge_unattributed(accounts: Any, exchanges: Any, time: float, cost: int) -> None:
    account.charge_unattributed_cost(accounts[0], exchanges, time, cost)


@compile_monomorphic
def advance_account(accounts: Any, exchanges: Any, time: float, is_catching_up: bool) -> None:
    accounts[0].is_catching_up = is_catching_up
    if accounts[0].profile.auction_count:
        plan.advance_clock(accounts[0].profile, time)
        account.advance_account(accounts[0], exchanges)


@compile_monomorphic
def add_last_exchange(accounts: Any, exchanges: Any) -> None:
    account.add_exchange(accounts[0], exchanges[-1])


@compile_monomorphic
def count_auctions(profiles: Any, time: float, auction_count: int) -> None:
    plan.count_auctions(profiles[0], time, auction_count)


@compile_monomorphic
def get_committed_ticks(accounts: Any, period_index: int) -> int:
    """Return the spend of a period that is confirmed, estimated, assumed or carried over."""
    slot = periods.find_slot(accounts[0], period_index)
    if slot < 0:
        return 0
    period = accounts[0].periods[slot]
    return period.confirmed + math.ceil(periods.get_unconfirmed_spend(period) + period.carried_over)


@compile_monomorphic
def may_be_flagged(accounts: Any) -> bool:
    """Return whether the account has assumed spend or recently hit its hard limit. Far cheaper than its status."""
    record = accounts[0]
    is_flagged = record.profile.clock - record.hard_limit_time < record.period
    for slot in range(PERIOD_SLOT_COUNT):
        is_flagged |= record.periods[slot].assumed + record.periods[slot].gap_cost > 0
    return is_flagged


def compile_kernels() -> None:
    """Compile every entry point, so that no bid waits for the compiler. The first call fixes its argument types."""
    accounts, exchanges = np.zeros(1, ACCOUNT), np.zeros(1, EXCHANGE_SPEND)
    controllers, profiles, tick = np.zeros(1, CONTROLLER), np.zeros(1, plan.TRAFFIC_PROFILE), Tick(1.0, 1.0)
    reset_account(accounts[0])
    Budget().configure_account(accounts[0], tick)
    add_last_exchange(accounts, exchanges)
    count_auctions(profiles, 0.0, 1)
    get_allowance(accounts, exchanges, 0, controllers, 0.0, 1.0, 1.0, False)
    record_auction(accounts, exchanges, 0, controllers, profiles, 0.0, 0.0, 1.0, 1, 1.0, False)
    record_notice(accounts, exchanges, 0, 0.0, 1, 1.0, 1, 0, 1, 0.0)
    charge_unattributed(accounts, exchanges, 0.0, 0)
    advance_account(accounts, exchanges, 0.0, False)
    apply_report(accounts, exchanges, 0, 0, 1.0, 1.0)
    charge_gap(accounts, exchanges, 0.0, 1.0)
    get_committed_ticks(accounts, 0)
    may_be_flagged(accounts)
    get_budget_status(CampaignAccount(Budget(), tick, accounts, exchanges, [""]), [(controllers, 1.0, 1.0)], 0.0)
