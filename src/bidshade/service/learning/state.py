"""The state that bidders read: models, router, budget accounts and results."""

import io
from collections.abc import Iterable, Mapping
from typing import Any

from bidshade.core import saved
from bidshade.core.errors import InputError
from bidshade.routing.migrations import migrate_router_state
from bidshade.routing.router import Router
from bidshade.service.learning.budgets import BudgetAccounts
from bidshade.service.reporting.stats import SegmentQuery, StatsBuilder
from bidshade.service.scheduling import iterate_cooperatively
from bidshade.service.settings import ServiceSettings
from bidshade.service.storage.identity import ARMS, CAMPAIGNS
from bidshade.service.storage.model_pages import (
    apply_model_changes,
    encode_model_changes,
    is_current_format,
    is_page_key,
    load_stored_shader,
    parse_arm_name,
)
from bidshade.service.storage.records import ROUTER_KEY, SUMMARY_KEY
from bidshade.service.storage.store import StateChanges
from bidshade.service.storage.summary import LearnerSummary, decode_summary, encode_summary
from bidshade.shading.limits import Limits
from bidshade.shading.shader import Shader

MAX_ROUTED_EXCHANGE_COUNT = 64
_NOT_STORED = -1  # in place of an outcome count, for a model that must be written in full


class SharedState:
    """The leader modifies this state, and each replica updates its copy from checkpoints."""

    def __init__(self, settings: ServiceSettings, records: Mapping[str, bytes]) -> None:
        self.settings = settings
        self.shaders: dict[str, Shader] = {}
        self._stored_outcome_counts: dict[str, int] = {}
        for arm in settings.arms:
            shader = load_stored_shader(arm, records)
            if shader and not shader.outcome_count and settings.initial_model and not settings.is_store_shared:
                shader = None  # the `--model` file replaces a stored model that has never been trained
            policy = settings.arms[arm].policy
            self.replace_shader(arm, _resume_shader(arm, shader, policy) if shader else settings.create_shader(arm))
            if shader and is_current_format(arm, records):
                self._stored_outcome_counts[arm] = shader.outcome_count
        arm_ids = settings.name_registry.ids_by_name[ARMS]
        parameters = {arm_ids[arm]: shader.parameters for arm, shader in self.shaders.items()}
        self.accounts = BudgetAccounts(settings.exact_tick, parameters)
        self.accounts.set_budgets(settings.campaigns.budgets)
        self._page_keys = {key for key in records if is_page_key(key)}
        self.summary = LearnerSummary()
        self._published_records: StateChanges = {}
        self.router: Router | None = None
        self._load_non_model_state(records)
        if exchanges := settings.config.routing.exchanges:
            self.get_or_create_router(exchanges)

    def replace_shader(self, arm: str, shader: Shader) -> None:
        """Configure `shader` for the service, and make it the model of `arm`."""
        shader.declare_numeric_features(self.settings.config.amounts)
        shader.disable_loss_inference()
        for campaign in shader.settings["limits"]:  # only `[limits]` applies, so that all arms have the same limits
            shader.set_limits(campaign, Limits())
        if self.settings.is_store_shared:
            shader.reseed(None)  # otherwise all replicas would draw the same random numbers
        self.shaders[arm], self._stored_outcome_counts[arm] = shader, _NOT_STORED

    def get_or_create_router(self, exchanges: tuple[str, ...]) -> Router:
        """Return the router, after adding any of `exchanges` that it lacks."""
        current_names = self.router.exchanges if self.router else ()
        new_names = [name for name in exchanges if name not in current_names]
        if (count := len(current_names) + len(new_names)) > MAX_ROUTED_EXCHANGE_COUNT:
            raise InputError(f"routing takes at most {MAX_ROUTED_EXCHANGE_COUNT} exchanges, got {count}")
        if self.router is None:
            self.router = self._reseed_if_shared(self.settings.create_router(exchanges))
        else:
            for name in new_names:
                self.router.add_exchange(name)
        return self.router

    def apply_checkpoint(self, records: Mapping[str, bytes]) -> bool:
        """Apply the leader's changed `records`. Return False if a model was deployed, which requires a reload."""
        deployments = self.summary.deployments
        self._load_non_model_state(records)
        if self.summary.deployments != deployments:
            self.summary.deployments = deployments  # this process uses the previous model until it reloads
            return False
        for arm, shader in self.shaders.items():
            apply_model_changes(arm, shader, records)
        return True

    def collect_changes(self) -> StateChanges:
        """Return the records that have changed since the last call."""
        records: StateChanges = {SUMMARY_KEY: encode_summary(self.summary)}
        # A migrated or replaced model may have different page boundaries, so its old pages are deleted.
        reset_arms = {arm for arm, count in self._stored_outcome_counts.items() if count == _NOT_STORED}
        old_pages = {key for key in self._page_keys if parse_arm_name(key) in reset_arms} if reset_arms else set()
        if self.router:
            buffer = io.BytesIO()
            saved.write_state(buffer, "router", self.router.state())
            records[ROUTER_KEY] = buffer.getvalue()
        for arm, shader in self.shaders.items():
            records |= encode_model_changes(arm, shader, self._stored_outcome_counts[arm])
            self._stored_outcome_counts[arm] = shader.outcome_count
        # Omit unchanged records, which an idle service would otherwise write and fetch at every checkpoint.
        changes = {key: blob for key, blob in records.items() if blob != self._published_records.get(key)}
        self._published_records = {key: blob for key, blob in records.items() if not is_page_key(key)}
        self._page_keys = self._page_keys - old_pages | set(filter(is_page_key, changes))
        return dict.fromkeys(old_pages) | changes | self.accounts.collect_changes()

    async def get_budget_statuses(self, now: float, campaign_ids: Iterable[int] | None = None) -> dict[str, Any]:
        """Return budget statuses by campaign name, for `campaign_ids` or for all configured budgets."""
        names, statuses = self.settings.name_registry.names_by_id[CAMPAIGNS], {}
        async for campaign_id in iterate_cooperatively(self.accounts.budgets if campaign_ids is None else campaign_ids):
            if campaign_id in self.accounts.budgets:
                # Use whole seconds, so that all processes report the same status.
                statuses[names[campaign_id]] = _round_floats(self.accounts.get_status(campaign_id, int(now)))
        return statuses

    async def get_stats(self, now: float, segments: SegmentQuery | None) -> dict[str, Any]:
        """Return the part of the /v1/stats body that is the same in every process."""
        builder = StatsBuilder(self.settings, self.summary)
        stats = builder.compute_overall_stats() | {
            "learned": {arm: shader.outcome_count for arm, shader in self.shaders.items()},
            "budgets": await self.get_budget_statuses(now),
            "deployments": {
                arm: {"time": deployment.time, "outcomes": deployment.outcome_count}
                for arm, deployment in self.summary.deployments.items()
                if not deployment.error
            },
            "routing": {name: vars(totals) for name, totals in self.router.totals().items()} if self.router else {},
        }
        if segments:
            await builder.add_segments(stats, segments)
        return stats

    def _load_non_model_state(self, records: Mapping[str, bytes]) -> None:
        if SUMMARY_KEY in records:
            self.summary = decode_summary(records[SUMMARY_KEY])
        self.accounts.apply_checkpoint(records)
        if ROUTER_KEY in records:
            router = saved.read_state(io.BytesIO(records[ROUTER_KEY]), "router", self._restore_router, "the router")
            self.router = self._reseed_if_shared(router)

    def _restore_router(self, state: saved.State) -> Router:
        """Return a router with the stored statistics and the current settings."""
        state = migrate_router_state(state)
        initial_state = self.settings.create_router(state.settings["exchanges"]).state()
        arrays = state.arrays
        if state.settings["policy"] != initial_state.settings["policy"]:
            arrays = {name: state.arrays[name] for name in ("arm_statistics", "quality_statistics")}
        return Router.from_state(saved.State(initial_state.settings, {**initial_state.arrays, **arrays}))

    def _reseed_if_shared(self, router: Router) -> Router:
        if self.settings.is_store_shared:
            router.reseed(None)
        return router


def _round_floats(status: Any) -> Any:
    """Round all floats in the nested dictionary `status` to 12 significant digits."""
    if isinstance(status, dict):
        return {name: _round_floats(entry) for name, entry in status.items()}
    return float(f"{status:.12g}") if isinstance(status, float) else status


def validate_policy_change(arm: str, shader: Shader, policy: str) -> None:
    """Raise InputError unless the trained `shader` can continue under `policy`."""
    try:
        shader.parse_compatible_parameters(policy)
    except InputError as error:
        raise InputError(f"arm {arm!r}: {error}; configure the new policy under a new arm name") from error


def _resume_shader(arm: str, shader: Shader, policy: str) -> Shader:
    validate_policy_change(arm, shader, policy)
    return shader if shader.policy == policy else shader.with_policy(policy)
