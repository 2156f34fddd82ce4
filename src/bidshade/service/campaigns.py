"""Campaign budgets and goals: those in the configuration file, merged with changes made through the API."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from bidshade.budgeting.budget import Budget, normalize_campaign_name
from bidshade.service.config import BudgetConfig, ServiceConfig
from bidshade.service.storage.identity import CAMPAIGNS, NameRegistry, register_names
from bidshade.service.storage.records import BUDGET_PREFIX, BudgetChange, decode, encode
from bidshade.service.storage.store import Store

# Cached so that changing one budget does not rebuild the others, which `LeaseManager` compares by identity.
_CACHE_SIZE = 2**16  # more than the number of campaigns that a store can register
_cached_to_budget = lru_cache(_CACHE_SIZE)(BudgetConfig.to_budget)


@lru_cache(_CACHE_SIZE)
def _decode_changed_budget(data: bytes) -> BudgetConfig | None:
    return decode(data, type=BudgetChange).budget


class CampaignBudgets:
    """The current budget of each campaign. `budgets` maps campaign numbers to budgets.

    A change made through the API is stored, and survives restarts until that campaign's configuration is edited.
    """

    def __init__(self, config: ServiceConfig, names: NameRegistry, stored_settings: Mapping[str, bytes]) -> None:
        self._config, self._names = config, names
        self._configured_budgets = {normalize_campaign_name(name): budget for name, budget in config.budgets.items()}
        # Stored changes to campaigns whose configuration has been edited since. These are ignored.
        self._outdated_changes = {
            key: data for key, data in stored_settings.items() if key.startswith(BUDGET_PREFIX) and data
            if decode(data, type=BudgetChange).configured
            != self._configured_budgets.get(key.removeprefix(BUDGET_PREFIX))
        }  # fmt: skip
        self._changes: dict[str, bytes] | None = None
        self.budgets: dict[int, Budget] = {}
        self._campaign_numbers: dict[str, int] = {}
        self.refresh_budgets(stored_settings)

    def get_campaign_number(self, campaign: str | None) -> int:
        """Return the campaign's registered number, or 0 if it has no budget or goal."""
        if campaign is None or not self._campaign_numbers:
            return 0
        return self._campaign_numbers.get(campaign) or self._campaign_numbers.get(normalize_campaign_name(campaign), 0)

    def refresh_budgets(self, stored_settings: Mapping[str, bytes]) -> None:
        """Rebuild `budgets` if the budget changes in `stored_settings` differ from those of the last call."""
        changes = {
            key: data
            for key, data in stored_settings.items()
            if key.startswith(BUDGET_PREFIX) and data not in (b"", self._outdated_changes.get(key))
        }
        if changes == self._changes:
            return
        self._changes = changes
        overrides = {key.removeprefix(BUDGET_PREFIX): _decode_changed_budget(data) for key, data in changes.items()}
        ids_by_name = self._names.ids_by_name[CAMPAIGNS]
        # If several names normalize alike, use the number of the configured one, or else of the first registered.
        numbers = {
            normalize_campaign_name(name): ids_by_name[name]
            for name in (*sorted(ids_by_name, key=ids_by_name.__getitem__, reverse=True), *self._config.budgets)
            if name in ids_by_name
        }
        budgets = {key: budget for key, budget in (self._configured_budgets | overrides).items() if budget}
        self._campaign_numbers = {key: numbers[key] for key in budgets}
        self.budgets = {
            numbers[key]: _cached_to_budget(budget, self._config.horizon) for key, budget in budgets.items()
        }

    def delete_outdated_changes(self, store: Store) -> None:
        """Clear the ignored changes, which would otherwise apply again if the configuration edit were reverted."""
        for key in self._outdated_changes:
            store.set_setting(key, b"")

    def save_budget(self, store: Store, campaign: str, budget: BudgetConfig | None) -> None:
        """Store an API change to the campaign's budget. A `budget` of None removes it."""
        key = normalize_campaign_name(campaign)
        register_campaigns(store, [campaign])
        store.set_setting(BUDGET_PREFIX + key, encode(BudgetChange(self._configured_budgets.get(key), budget)))
        self._outdated_changes.pop(BUDGET_PREFIX + key, None)


def register_campaigns(store: Store, campaigns: Iterable[str]) -> None:
    """Register new campaigns. A name that normalizes to a registered one keeps that number, and so its spend."""
    registered = {*map(normalize_campaign_name, NameRegistry(store.get_settings()).ids_by_name[CAMPAIGNS])}
    register_names(store, CAMPAIGNS, (name for name in campaigns if normalize_campaign_name(name) not in registered))
