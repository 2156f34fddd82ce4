"""The mapping from a shader's campaign names to their limits, budgets and records in the engine's arrays."""

import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from bidshade.budgeting.budget import FIXED_SCHEDULE_MESSAGE, Budget, normalize_campaign_name, reset_account
from bidshade.budgeting.goals import Goal, parse_goal
from bidshade.budgeting.reconciliation import ALL_EXCHANGES, UNNAMED_EXCHANGE, apply_report, validate_report
from bidshade.budgeting.status import CampaignAccount, get_budget_status
from bidshade.core.categories import format_category, format_category_column, hash_category_column
from bidshade.core.errors import InputError
from bidshade.core.jit import compile_monomorphic
from bidshade.shading.limits import NO_LIMITS, KernelLimits, Limits
from bidshade.shading.policy import Policy
from bidshade.shading.runtime.arrays import ModelArrays
from bidshade.shading.runtime.budget_calls import NO_BUDGET, compile_budget_calls, find_exchange_spend
from bidshade.shading.runtime.pending import MAX_EXCHANGES

_MAX_EXCHANGE_NAMES = 4_096  # bounds memory; an exchange beyond it is reported by its hex key
_OTHER_EXCHANGES = "(other)"


class BudgetedCampaign(NamedTuple):
    account_index: int
    budget: Budget
    goal: Goal


class CampaignRegistry:
    """The campaigns that have a budget or limits. The caller holds the shader's lock when it modifies them."""

    def __init__(self, arrays: ModelArrays) -> None:
        self._arrays = arrays
        self.by_name: dict[str, BudgetedCampaign] = {}
        self._by_key: dict[str, BudgetedCampaign] = {}
        self.limits: dict[str, Limits] = {}  # by normalized name
        self._kernel_limits: dict[str, KernelLimits] = {}
        self.exchange_keys: dict[str, int] = {}  # name -> hash key; the spend records store only keys

    def find_campaign(self, name: Any) -> BudgetedCampaign | None:
        """Look up a campaign by its exact name, then ignoring case and surrounding spaces."""
        return self.by_name.get(format_category(name)) or self._by_key.get(normalize_campaign_name(name))

    def set_budgets(self, budgets: Iterable[tuple[str, Budget]], is_loading: bool = False) -> None:
        """Add campaigns, or update their budgets.

        With `is_loading`, the loaded accounts are not reset, and names that normalize equally stay separate.
        """
        budgets, arrays = [*budgets], self._arrays
        new_count = sum(is_loading or not self.find_campaign(name) for name, _ in budgets)
        arrays.reserve_accounts(len(self.by_name) + new_count)
        for name, budget in budgets:
            existing = None if is_loading else self.find_campaign(name)
            self._validate_budget(name, budget, existing)
            arrays.set_budget_calls(compile_budget_calls())
            goal = Goal() if budget.goal is None else parse_goal(budget.goal, normalize_campaign_name(name))
            index = existing.account_index if existing else len(self.by_name)
            if existing and name not in self.by_name:
                name = next(stored_name for stored_name, campaign in self.by_name.items() if campaign is existing)
            if not (existing or is_loading):
                reset_account(arrays.accounts[index])
            budget.configure_account(arrays.accounts[index], arrays.tick)
            max_multiplier = budget.get_max_multiplier(has_spending_objective(arrays.parameters))
            arrays.controllers["max_multiplier"][index] = max_multiplier
            self.by_name[name] = self._by_key[normalize_campaign_name(name)] = BudgetedCampaign(index, budget, goal)

    def set_goal(self, name: str, goal: str) -> None:
        """Add a campaign that has a goal but no budget."""
        key = normalize_campaign_name(name)
        self.by_name[name] = self._by_key[key] = BudgetedCampaign(NO_BUDGET, Budget(), parse_goal(goal, key))

    def set_limits(self, name: Any, limits: Limits) -> None:
        if not isinstance(limits, Limits):
            raise InputError(f"the limits of {name!r} must be a Limits, such as Limits(max_bid=5), got {limits!r}")
        key = normalize_campaign_name(name)
        self.limits[key], self._kernel_limits[key] = limits, limits.to_kernel_limits()

    def get_limits(self, name: Any) -> KernelLimits:
        return self._kernel_limits.get(normalize_campaign_name(name), NO_LIMITS)

    def fill_limit_fields(self, rows: NDArray[Any], names: pa.Array) -> None:
        """Set each limit that is NaN in `rows` to that of the row's campaign."""
        encoded = names.dictionary_encode()
        defaults = np.reshape([*map(self.get_limits, encoded.dictionary.to_pylist())], (-1, len(NO_LIMITS)))
        for name, column in zip(KernelLimits._fields, defaults[encoded.indices.to_numpy()].T, strict=True):
            np.copyto(rows[name], column, where=np.isnan(rows[name]))

    def fill_budget_fields(self, rows: NDArray[Any], names: pa.Array) -> None:
        """Set `account_index`, `goal`, `goal_target` and `budget_time` in `rows`, from each row's campaign name."""
        encoded = names.dictionary_encode()
        campaigns = [self.find_campaign(name) for name in encoded.dictionary.to_pylist()]
        codes = encoded.indices.to_numpy()
        fields = [
            (campaign.account_index, *campaign.goal) if campaign else (NO_BUDGET, *Goal()) for campaign in campaigns
        ]
        rows[["account_index", "goal", "goal_target"]] = np.array(fields, "i4,i8,f8")[codes]
        rows["budget_time"] = np.where(np.isnan(rows["time"]), time.time(), rows["time"])
        zones = [campaign and campaign.budget.timezone for campaign in campaigns]
        for zone in set(filter(None, zones)):
            is_in_zone = np.array([campaign_zone == zone for campaign_zone in zones])[codes]
            rows["budget_time"][is_in_zone] = Budget(timezone=zone).to_local_times(rows["budget_time"][is_in_zone])

    def register_exchanges(self, names: Iterable[Any]) -> None:
        """Record exchange names, so that `get_status` can map keys back to them."""
        for name in map(format_category, names):
            if name not in self.exchange_keys and len(self.exchange_keys) < _MAX_EXCHANGE_NAMES:
                self.exchange_keys[name] = _compute_exchange_key(name)

    def get_status(self, name: Any) -> dict[str, Any]:
        index, campaign = self._get_account(name)
        arms = [(self._arrays.controllers[index : index + 1], 1.0, 1.0)]
        return get_budget_status(campaign, arms, _get_latest_time(campaign.account[0]))

    def reconcile_spend(self, name: Any, spent: Any, until: float, exchange: str | None) -> None:
        _, campaign = self._get_account(name)
        ticks, exchange_index = validate_report(campaign, spent, until, exchange), ALL_EXCHANGES
        budget, latest = campaign.budget, _get_latest_time(campaign.account[0])
        # Timestamps may be simulated, so reject `until` only if it is beyond both them and the wall clock.
        has_auctions = campaign.account["profile"]["auction_count"][0]
        if has_auctions and until > max(budget.to_utc_time(latest), time.time()) + budget.period:
            raise InputError(f"until must not be in a future period, got {until:.0f}")
        if exchange is not None or not campaign.exchange_names:
            self.register_exchanges([exchange])
            key = np.uint64(_compute_exchange_key(exchange or UNNAMED_EXCHANGE))
            exchange_index = _find_exchange_spend(campaign.account, campaign.exchanges, key)
        apply_report(campaign.account, campaign.exchanges, exchange_index, ticks, budget.to_local_time(until), latest)

    def _get_account(self, name: Any) -> tuple[int, CampaignAccount]:
        if not (campaign := self.find_campaign(name)):
            raise InputError(f"campaign {name!r} has no budget")
        index, arrays = campaign.account_index, self._arrays
        account, exchanges = arrays.accounts[index : index + 1], arrays.exchange_spend[index]
        names_by_key = {key: name for name, key in reversed(self.exchange_keys.items())} | {1: UNNAMED_EXCHANGE}
        keys = exchanges["key"][: min(account["exchange_count"][0], MAX_EXCHANGES - 1)].tolist()
        names = [names_by_key.get(key, f"{key:x}") for key in keys]
        names += [_OTHER_EXCHANGES] * int(account["exchange_count"][0] == MAX_EXCHANGES)
        return index, CampaignAccount(campaign.budget, arrays.tick, account, exchanges, names)

    def _validate_budget(self, name: str, budget: Budget, existing: BudgetedCampaign | None) -> None:
        if not isinstance(budget, Budget):
            raise InputError(f"the budget of {name!r} must be a Budget, such as Budget(500), got {budget!r}")
        if existing and existing.budget.schedule != budget.schedule:
            raise InputError(FIXED_SCHEDULE_MESSAGE)
        validate_goal(self._arrays.policy, budget.goal)


def _get_latest_time(account: Any) -> float:
    """Return the latest auction's timestamp, even if unconfirmed by a second one, or else the period's start."""
    profile, period_index = account["profile"], account["periods"]["index"][account["current_slot"]]
    if profile["auction_count"]:
        return float(max(profile["last_timestamp"], profile["clock"]))
    return float(account["start"] + period_index * account["period"])


def has_spending_objective(parameters: Mapping[str, float]) -> bool:
    """Return whether the policy's objective may spend more than surplus maximization would."""
    return bool(parameters.get("roas") or parameters.get("keep_value"))


def validate_goal(policy: Policy, goal: str | None) -> None:
    if goal is not None and parse_goal(goal).target and not policy.supports_goals:
        raise InputError(f"goal {goal!r} requires the policy landscape")


def _compute_exchange_key(name: str) -> int:
    keys = np.zeros((1, 2), np.uint64)
    hash_category_column(keys, format_category_column([name]), "exchange")
    return int(keys[0, 0]) | 1


@compile_monomorphic
def _find_exchange_spend(accounts: Any, exchanges: Any, key: np.uint64) -> int:
    return find_exchange_spend(accounts[0], exchanges, key)
