"""The engine's calls into `budgeting`.

They go through function pointers, so they are compiled once for all policies, and only if a shader has a budget.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from bidshade.budgeting.account import add_exchange, record_bid, record_notice
from bidshade.budgeting.gate import get_allowance, record_auction
from bidshade.budgeting.plan import copy_daily_profile, count_auctions
from bidshade.core.jit import compile_callback, kernel
from bidshade.core.memory import call_address
from bidshade.core.prices import MAX_TICKS
from bidshade.shading.bids import KernelBidContext
from bidshade.shading.runtime.arrays import EngineState, view_engine_state

NO_BUDGET = -1  # the `account_index` of a bid without a budget
_COST_TOLERANCE_TICKS = 1e-6  # keeps floating-point error from rounding a cost up by a tick


@kernel
def apply_budget(
    state: EngineState, context: KernelBidContext, exchange: np.uint64, value: float, is_counted: bool
) -> tuple[float, int]:
    """Return the pacing multiplier and the maximum bid in ticks.

    `value` is in ticks. With `is_counted` false, as for a path estimate, the auction is not counted as traffic.
    """
    if context.account_index == NO_BUDGET:
        if is_counted and not math.isnan(context.time):
            count_auctions(state.traffic_profile, context.time, 1)
        return 1.0, MAX_TICKS
    arguments = _get_arguments(state, context, exchange, value)
    call_address(state.decide_auction_address, (*arguments, context.time, np.int64(is_counted)))
    return state.allowance[0], int(state.allowance[1])


@kernel
def record_budget_bid(
    state: EngineState, context: KernelBidContext, exchange: np.uint64, value: float, price: int
) -> None:
    if context.account_index != NO_BUDGET and price:
        call_address(state.record_bid_address, (*_get_arguments(state, context, exchange, value), price))


@kernel
def record_budget_notice(
    state: EngineState, context: KernelBidContext, exchange: np.uint64, value: float, price: int,
    won: bool, was_lost: bool, cost: float,
) -> None:  # fmt: skip
    """Record a result in the bid's budget. Prices are in ticks. `was_lost` reverses a previously recorded loss."""
    if context.account_index != NO_BUDGET and price:
        changes = (np.int64(won), np.int64(not won) - was_lost, math.ceil(cost - _COST_TOLERANCE_TICKS) * won)
        call_address(state.record_notice_address, (*_get_arguments(state, context, exchange, value), price, *changes))


@kernel
def _get_arguments(state: EngineState, context: KernelBidContext, exchange: np.uint64, value: float) -> tuple[Any, ...]:
    return state.address, np.int64(context.account_index), exchange, context.budget_time, value


@cache
def compile_budget_calls() -> tuple[int, int, int]:
    """Compile the three callbacks, and return their addresses in the order of EngineState's fields."""
    common_arguments = (0, 0, np.uint64(0), 0.0, 0.0)  # the types that `_get_arguments` returns
    return (
        compile_callback(_decide_auction, *common_arguments, 0.0, 0),
        compile_callback(_record_bid, *common_arguments, 0),
        compile_callback(_record_notice, *common_arguments, 0, 0, 0, 0),
    )


@kernel
def find_exchange_spend(account: Any, exchanges: Any, key: np.uint64) -> int:
    """Return the index of an exchange's spend record, creating it if needed. Excess exchanges share the last one."""
    for index in range(account.exchange_count):
        if exchanges[index].key == key | np.uint64(1) or index == len(exchanges) - 1:
            return index
    index = account.exchange_count
    exchanges[index].key = key | np.uint64(1)
    add_exchange(account, exchanges[index])
    return index


def _decide_auction(
    address: int, account_index: int, key: np.uint64, budget_time: float, value: float, time: float, is_counted: int
) -> None:
    """Write the pacing multiplier and the maximum bid in ticks to `EngineState.allowance`."""
    state = view_engine_state(address)
    account, exchanges = state.accounts[account_index], state.exchange_spend[account_index]
    index, controller = find_exchange_spend(account, exchanges, key), state.controllers[account_index]
    if is_counted:
        utc_offset = account.utc_offset if math.isnan(time) else budget_time - time
        if not account.profile.auction_count:
            copy_daily_profile(account.profile, state.traffic_profile, utc_offset)
        count_auctions(state.traffic_profile, budget_time - utc_offset, 1)
        allowance = record_auction(account, exchanges, index, controller, budget_time, value, 1.0)
    else:
        allowance = get_allowance(account, exchanges[index], controller, budget_time, value, 1.0, False)
    state.allowance[0], state.allowance[1] = allowance.multiplier, allowance.max_bid


def _record_bid(address: int, account_index: int, key: np.uint64, budget_time: float, value: float, price: int) -> None:
    state = view_engine_state(address)
    account, exchanges = state.accounts[account_index], state.exchange_spend[account_index]
    record_bid(account, exchanges, find_exchange_spend(account, exchanges, key), budget_time, price, value)


def _record_notice(
    address: int, account_index: int, key: np.uint64, budget_time: float, value: float, price: int,
    win_change: int, loss_change: int, cost: int,
) -> None:  # fmt: skip
    state = view_engine_state(address)
    account, exchanges = state.accounts[account_index], state.exchange_spend[account_index]
    index, delay = find_exchange_spend(account, exchanges, key), account.profile.clock - budget_time
    record_notice(account, exchanges, index, budget_time, price, value, win_change, loss_change, cost, delay)
