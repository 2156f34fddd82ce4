"""The service's budget accounts: each campaign's spend, and how much of its budget bidders may lease."""

import math
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidshade.budgeting.account import ACCOUNT
from bidshade.budgeting.buckets import EXCHANGE_SPEND
from bidshade.budgeting.budget import Budget, reset_account
from bidshade.budgeting.controller import CONTROLLER
from bidshade.budgeting.gate import Allowance
from bidshade.budgeting.plan import TRAFFIC_PROFILE
from bidshade.budgeting.reconciliation import ALL_EXCHANGES, UNNAMED_EXCHANGE, apply_report, charge_gap
from bidshade.budgeting.status import CampaignAccount, get_budget_status
from bidshade.core.prices import Tick
from bidshade.service.learning import budget_calls
from bidshade.service.storage.lease_counters import format_lease_counter_name
from bidshade.service.storage.records import (
    BUDGET_PREFIX,
    RESERVATION_RELEASED,
    SPEND_RECORDED,
    TRAFFIC_PROFILE_KEY,
    BidTokenPayload,
    CampaignState,
    ReconciliationEvent,
    compute_cost_ticks,
    decode_campaign,
    encode_campaign,
)
from bidshade.service.storage.store import StateChanges, select_by_prefix
from bidshade.shading.runtime.campaigns import has_spending_objective

_MAX_OTHER_PERIOD_COUNT, _STATUS_CHECK_BATCH_SIZE, _MAX_REPORT_ID_COUNT = 2, 40, 16
_PRIOR_ARM_WIN_COUNT = 5  # an arm's fraction of the spend starts at its fraction of the traffic, with this weight
_AUCTION_COUNT_DIVISOR = 1_000  # a new period inherits the arms' traffic proportions with this much less weight
# After a gap in the journal, notices are still being retried or drained, so none counts as missing for this long.
_CATCH_UP_SECONDS = 30.0


class BudgetAccounts:
    """The accounts of all campaigns, by campaign id.

    Leases enforce a campaign's limit. Its arms share one account, and each arm has a separate pacing controller.
    """

    def __init__(self, tick: Tick, parameters: Mapping[int, Mapping[str, float]]) -> None:
        """`parameters` maps each arm id to the parameters of its policy."""
        self.budgets: Mapping[int, Budget] = {}  # those in this process's settings
        # Includes removed budgets and those of other processes, because their bids must still be charged.
        self._all_budgets: dict[int, Budget] = {}
        # Campaigns whose schedule differs between the leader and this process, which does not bid for them.
        self.mismatched_ids: set[int] = set()
        self._tick, self._arm_parameters, self._is_leader = tick, parameters, False
        self._campaigns: dict[int, CampaignState] = {}
        self._dirty_ids: set[int] = set()
        self._active_ids: set[int] = set()  # changed since the last `advance_accounts`
        self._unchecked_ids: dict[int, None] = {}  # an ordered set: the queue of `get_flagged_statuses`
        self._flagged_statuses: dict[int, dict[str, Any]] = {}
        self._traffic_profile, self._is_profile_changed = np.zeros(1, TRAFFIC_PROFILE), False
        self._catch_up_end_time = -math.inf
        self._is_catching_up = False

    def enter_leader_mode(self) -> None:
        self._is_leader, self.mismatched_ids = True, set()

    def set_budgets(self, budgets: Mapping[int, Budget]) -> None:
        previous_budgets, self.budgets = self.budgets, budgets
        self.mismatched_ids &= budgets.keys()
        for campaign_id, budget in budgets.items():
            if budget is not previous_budgets.get(campaign_id):
                self._apply_budget(campaign_id, budget)
                self._active_ids.add(campaign_id)

    def register_budget(self, campaign_id: int, budget: Budget) -> None:
        """Add a budget that another process bids under, unless this process's settings have one for the campaign."""
        if campaign_id not in self.budgets:
            self._apply_budget(campaign_id, budget)
            self._active_ids.add(campaign_id)

    def get_period_index(self, campaign_id: int, time: float) -> int:
        budget = self._all_budgets[campaign_id]
        return int((budget.to_local_time(time) - budget.local_start) // budget.period)

    def get_limit_ticks(self, campaign_id: int) -> int:
        return int(self._campaigns[campaign_id].account["limit"][0])

    def get_lease_counter_name(self, campaign_id: int, period_index: int) -> str:
        budget = self._all_budgets[campaign_id]
        start = budget.start + period_index * budget.period
        return format_lease_counter_name(campaign_id, budget.period, start, budget.timezone)

    def get_lease_limit_ticks(self, campaign_id: int, period_index: int) -> int:
        """Return the maximum total of a period's leases: its limit, plus what was reserved but is not committed."""
        state = self._campaigns[campaign_id]
        refund = min(state.refunded_ticks, _get_unspent_ticks(state)) if state.period_index == period_index else 0
        return self.get_limit_ticks(campaign_id) + refund

    def get_remaining_ticks(self, campaign_id: int, period_index: int) -> int:
        account = self._campaigns[campaign_id].account
        return self.get_limit_ticks(campaign_id) - budget_calls.get_committed_ticks(account, period_index)

    def get_allowance(
        self, campaign_id: int, arm: int, exchange: str, now: float, value: float, is_guaranteed: bool
    ) -> Allowance:
        """Return the limits on the next bid, without changing any state. `value` is in ticks."""
        state = self._campaigns[campaign_id]
        return budget_calls.get_allowance(
            state.account, state.exchanges, state.exchange_indices.get(exchange, -1),
            self._get_controller(campaign_id, arm), self._all_budgets[campaign_id].to_local_time(float(int(now))),
            value, state.spend_scales.get(arm, 1.0), is_guaranteed,
        )  # fmt: skip

    def record_batch(self, auction_count: int, journal_time: float, wall_time: float, is_late: bool) -> None:
        """Update the catch-up state and the traffic profile for one journal entry."""
        self._catch_up_end_time = journal_time + _CATCH_UP_SECONDS if is_late else self._catch_up_end_time
        self._is_catching_up = journal_time < self._catch_up_end_time
        if auction_count and not is_late:
            budget_calls.count_auctions(self._traffic_profile, wall_time, auction_count)
            self._is_profile_changed = True

    def record_auction(self, payload: BidTokenPayload, exchange: str, reserved_ticks: int) -> None:
        """Record an auction of a campaign, with or without a bid. `reserved_ticks` is as in BidEvent."""
        campaign_id, arm = payload.campaign_id, payload.arm_id
        if campaign_id not in self._all_budgets:
            return
        time = self._all_budgets[campaign_id].to_local_time(float(payload.timestamp))
        state = self._enter_period(campaign_id, self.get_period_index(campaign_id, payload.timestamp))
        state.used_ticks += reserved_ticks
        state.auction_counts[arm] = state.auction_counts.get(arm, 0) + 1
        index = self._get_or_create_exchange(campaign_id, exchange)
        controller = state.controllers[arm] = self._get_controller(campaign_id, arm)
        budget_calls.record_auction(
            state.account, state.exchanges, index, controller, self._traffic_profile, time, time - payload.timestamp,
            payload.value_ticks * payload.quantity, compute_cost_ticks(payload.price_ticks, payload.quantity),
            state.spend_scales.get(arm, 1.0), self._is_catching_up,
        )  # fmt: skip
        (carry_over_ticks, until), state.carry_over = state.carry_over, (0, 0.0)
        if payload.timestamp < until:
            budget_calls.charge_unattributed(state.account, state.exchanges, time, carry_over_ticks)

    def record_notice(
        self,
        payload: BidTokenPayload,
        exchange: str | None,
        old_flags: int,
        new_flags: int,
        cost_change: int,
        delay: float,
    ) -> None:
        """Apply a change in a bid's state flags, and `cost_change` in ticks, to its campaign's account.

        `exchange` is None if the notice precedes its bid in the journal. `delay` is in seconds, or NaN if unknown.
        """
        if (campaign_id := payload.campaign_id) not in self._all_budgets:
            return
        state = self._campaigns[campaign_id]
        time = self._all_budgets[campaign_id].to_local_time(float(payload.timestamp))
        if self.get_period_index(campaign_id, payload.timestamp) == state.period_index:
            state.arm_costs[payload.arm_id] = state.arm_costs.get(payload.arm_id, 0) + cost_change
        if exchange is None:
            self._mark_active(campaign_id)
            return budget_calls.charge_unattributed(state.account, state.exchanges, time, cost_change)
        index = self._get_or_create_exchange(campaign_id, exchange)
        win_change = bool(new_flags & SPEND_RECORDED) - bool(old_flags & SPEND_RECORDED)
        loss_change = bool(new_flags & RESERVATION_RELEASED) - bool(old_flags & RESERVATION_RELEASED) - win_change
        budget_calls.record_notice(
            state.account, state.exchanges, index, time, compute_cost_ticks(payload.price_ticks, payload.quantity),
            payload.value_ticks * payload.quantity, win_change, loss_change, cost_change, delay,
        )  # fmt: skip

    def reconcile_spend(self, report: ReconciliationEvent, wall_time: float) -> None:
        """Apply a billing report to its campaign's account."""
        if (campaign_id := report.campaign_id) not in self._all_budgets:
            return
        state, budget, index = self._campaigns[campaign_id], self._all_budgets[campaign_id], ALL_EXCHANGES
        if report.exchange is not None or not state.exchange_indices:
            index = self._get_or_create_exchange(campaign_id, report.exchange or UNNAMED_EXCHANGE)
        until, now = budget.to_local_time(report.until), budget.to_local_time(wall_time)
        apply_report(state.account, state.exchanges, index, report.spent_ticks, until, now)
        state.report_ids = [*state.report_ids, report.id][-_MAX_REPORT_ID_COUNT:]
        self._mark_active(campaign_id)

    def has_report(self, report: ReconciliationEvent) -> bool:
        return report.id in self._campaigns[report.campaign_id].report_ids

    def charge_gap(self, start: float, end: float) -> None:
        """Charge every budget at its planned rate from `start` to `end`, an interval that the store has lost."""
        for campaign_id, budget in self._all_budgets.items():
            if budget.amount < math.inf:
                state = self._campaigns[campaign_id]
                charge_gap(state.account, state.exchanges, budget.to_local_time(start), budget.to_local_time(end))
                self._mark_active(campaign_id)

    def record_lease_return(self, campaign_id: int, period_index: int, ticks: int) -> None:
        """Count `ticks` that a bidder has returned as used, so that `advance_accounts` refunds them."""
        state = self._campaigns.get(campaign_id)
        if state and campaign_id in self._all_budgets:
            self._active_ids.add(campaign_id)
            if period_index in state.other_periods:
                used_ticks, refunded_ticks = state.other_periods[period_index]
                state.other_periods[period_index] = used_ticks + ticks, refunded_ticks
            elif period_index == state.period_index:
                state.used_ticks += ticks
            elif period_index > state.period_index:
                retained_periods = dict(islice(state.other_periods.items(), _MAX_OTHER_PERIOD_COUNT))
                state.other_periods = {period_index: (ticks, 0), **retained_periods}

    def advance_accounts(self, wall_time: float) -> None:
        """Refund unspent reservations and rebalance the arms. Do not call this while wins may be in a spool."""
        active_ids, self._active_ids = self._active_ids, set()
        for campaign_id in active_ids:
            state = self._campaigns[campaign_id]
            time = self._all_budgets[campaign_id].to_local_time(float(int(wall_time)))
            budget_calls.advance_account(state.account, state.exchanges, time, self._is_catching_up)
            prior = _PRIOR_ARM_WIN_COUNT * float(state.account["mean_cost"][0]) + 1
            total_cost, auction_count = sum(state.arm_costs.values()), sum(state.auction_counts.values())
            state.spend_scales = {
                arm: (state.arm_costs.get(arm, 0) * auction_count / count + prior) / (max(total_cost, 0) + prior)
                for arm, count in state.auction_counts.items()
            }
            state.refunded_ticks = _get_unspent_ticks(state)
            self._dirty_ids.add(campaign_id)
            self._unchecked_ids[campaign_id] = None

    def get_flagged_statuses(self, now: float) -> dict[int, dict[str, Any]]:
        """Return the statuses of campaigns that have assumed spend or are at their hard limit.

        Each call refreshes at most _STATUS_CHECK_BATCH_SIZE campaigns, in FIFO order.
        """
        for campaign_id in [*islice(self._unchecked_ids, _STATUS_CHECK_BATCH_SIZE)]:
            del self._unchecked_ids[campaign_id]
            self._flagged_statuses.pop(campaign_id, None)
            if campaign_id in self.budgets and budget_calls.may_be_flagged(self._campaigns[campaign_id].account):
                self._flagged_statuses[campaign_id] = self.get_status(campaign_id, now)
                self._unchecked_ids[campaign_id] = None  # check again, because a new period may clear the condition
        return self._flagged_statuses

    def get_account(self, campaign_id: int) -> CampaignAccount:
        state = self._campaigns[campaign_id]
        return CampaignAccount(
            self._all_budgets[campaign_id], self._tick, state.account, state.exchanges, [*state.exchange_indices]
        )

    def get_status(self, campaign_id: int, now: float) -> dict[str, Any]:
        """Return the status in the format of `Shader.budget_status`, with the key "goal" added."""
        state, budget = self._campaigns[campaign_id], self._all_budgets[campaign_id]
        auction_counts = state.auction_counts or {0: 1}
        total, scales = sum(auction_counts.values()), state.spend_scales
        arms = [
            (self._get_controller(campaign_id, arm), count / total, scales.get(arm, 1.0))
            for arm, count in auction_counts.items()
        ]
        return get_budget_status(self.get_account(campaign_id), arms, budget.to_local_time(now)) | {"goal": budget.goal}

    def collect_changes(self) -> StateChanges:
        dirty_ids, self._dirty_ids = self._dirty_ids, set()
        changes: StateChanges = {
            f"{BUDGET_PREFIX}{campaign_id}": encode_campaign(self._campaigns[campaign_id]) for campaign_id in dirty_ids
        }
        if self._is_profile_changed:
            changes[TRAFFIC_PROFILE_KEY], self._is_profile_changed = self._traffic_profile.tobytes(), False
        return changes

    def apply_checkpoint(self, records: Mapping[str, bytes]) -> None:
        """Load the campaigns in `records`, including any whose budget is not in this process's settings yet."""
        if TRAFFIC_PROFILE_KEY in records:
            self._traffic_profile = np.frombuffer(records[TRAFFIC_PROFILE_KEY], TRAFFIC_PROFILE).copy()
        for key, data in select_by_prefix(records, BUDGET_PREFIX).items():
            campaign_id = int(key)
            state = self._campaigns[campaign_id] = decode_campaign(data)
            self._unchecked_ids[campaign_id] = None
            self.mismatched_ids.discard(campaign_id)
            if budget := self.budgets.get(campaign_id, state.budget):
                self._apply_budget(campaign_id, budget)

    def _apply_budget(self, campaign_id: int, budget: Budget) -> None:
        """Apply `budget`. A new schedule starts a new account, which inherits the current period's committed spend."""
        self._all_budgets[campaign_id], state = budget, self._campaigns.get(campaign_id)
        schedule = (int(budget.period), int(budget.start), budget.timezone)
        if state is None or state.schedule != schedule:
            if state and state.budget and not self._is_leader:
                self.mismatched_ids.add(campaign_id)
            account, carry_over = np.zeros(1, ACCOUNT), _compute_carry_over(state) if state else (0, 0.0)
            reset_account(account[0])
            state = CampaignState(schedule, account, np.zeros(0, EXCHANGE_SPEND), carry_over=carry_over)
            self._campaigns[campaign_id] = state
        state.budget = budget
        budget.configure_account(state.account[0], self._tick)
        for arm, controller in state.controllers.items():
            controller["max_multiplier"] = self._get_max_multiplier(campaign_id, arm)

    def _get_max_multiplier(self, campaign_id: int, arm: int) -> float:
        parameters = self._arm_parameters.get(arm, {})
        return self._all_budgets[campaign_id].get_max_multiplier(has_spending_objective(parameters))

    def _get_controller(self, campaign_id: int, arm: int) -> NDArray[Any]:
        """Return the arm's controller, or a new one that is not stored, because bidders must not change the state."""
        controller = self._campaigns[campaign_id].controllers.get(arm)
        if controller is None:
            controller = np.zeros(1, CONTROLLER)
            controller["max_multiplier"] = self._get_max_multiplier(campaign_id, arm)
        return controller

    def _get_or_create_exchange(self, campaign_id: int, exchange: str) -> int:
        state = self._campaigns[campaign_id]
        self._mark_active(campaign_id)
        if exchange not in state.exchange_indices:
            state.exchange_indices[exchange], previous = len(state.exchanges), state.exchanges
            state.exchanges = np.zeros(len(previous) + 1, EXCHANGE_SPEND)
            state.exchanges[:-1] = previous
            budget_calls.add_last_exchange(state.account, state.exchanges)
        return state.exchange_indices[exchange]

    def _mark_active(self, campaign_id: int) -> None:
        self._active_ids.add(campaign_id)
        self._dirty_ids.add(campaign_id)

    def _enter_period(self, campaign_id: int, period_index: int) -> CampaignState:
        """Make `period_index` current. It is that of the latest auction, so it decreases if a clock steps back."""
        state = self._campaigns[campaign_id]
        if period_index != state.period_index:
            if period_index not in state.other_periods:
                counts = state.auction_counts
                state.auction_counts = {arm: count // _AUCTION_COUNT_DIVISOR + 1 for arm, count in counts.items()}
                state.arm_costs = {}
            periods = {state.period_index: (state.used_ticks, state.refunded_ticks), **state.other_periods}
            state.period_index = period_index
            state.used_ticks, state.refunded_ticks = periods.pop(period_index, (0, 0))
            state.other_periods = dict(islice(periods.items(), _MAX_OTHER_PERIOD_COUNT))
        return state


def _get_unspent_ticks(state: CampaignState) -> int:
    return state.used_ticks - budget_calls.get_committed_ticks(state.account, state.period_index)


def _compute_carry_over(state: CampaignState) -> tuple[int, float]:
    """Return the `carry_over` for an account that replaces `state`: (committed ticks, UTC end time of the period)."""
    if not state.auction_counts:
        return state.carry_over
    period, start, timezone = state.schedule
    budget = Budget(period=period, start=start, timezone=timezone)
    end = budget.to_utc_time(budget.local_start + (state.period_index + 1) * period)
    return budget_calls.get_committed_ticks(state.account, state.period_index), end
