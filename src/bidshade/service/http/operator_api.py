"""Handlers of the routes that operators, the dashboard and Prometheus call."""

import asyncio
import copy
import math
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import UNSET
from msgspec.structs import asdict, replace

from bidshade.budgeting.budget import FIXED_SCHEDULE_MESSAGE, normalize_campaign_name, parse_flight_time
from bidshade.core.errors import InputError
from bidshade.core.timestamps import parse_timestamp
from bidshade.routing.path_ranking import rank_domain_paths
from bidshade.service.config import BudgetConfig
from bidshade.service.deployment import deploy_model, resolve_arm_name
from bidshade.service.errors import HttpError
from bidshade.service.http import schemas
from bidshade.service.learning.deployments import serialize_model
from bidshade.service.node import Node
from bidshade.service.reconciliation import reconcile_spend
from bidshade.service.reporting.history import history_to_json
from bidshade.service.reporting.prometheus import PrometheusCollector
from bidshade.service.reporting.request_metrics import RequestMetrics
from bidshade.service.reporting.stats import SegmentQuery
from bidshade.service.reporting.win_curves import compute_win_curves
from bidshade.service.storage.store import StoreError

Query = Mapping[str, str]
_DEFAULT_DOMAIN_COUNT, _DEFAULT_PLACEMENT_COUNT, _DEFAULT_CAMPAIGN_COUNT = 100, 20, 100  # rows listed in a response


class OperatorApi:
    """Handlers for the rollout, budgets, models, statistics and health."""

    def __init__(self, node: Node, request_metrics: RequestMetrics) -> None:
        self._node, self._request_metrics = node, request_metrics

    async def _get_budget_report(self, campaign_numbers: list[int] | None = None) -> dict[str, Any]:
        return await self._node.checkpoints.state.get_budget_statuses(self._node.clock.get_time(), campaign_numbers)

    async def set_rollout(self, body: schemas.RolloutBody) -> dict[str, Any]:
        """Merge the provided fields and rules into the current rollout."""
        rollout = self._node.rollout.current
        changes = {name: setting for name, setting in asdict(body).items() if setting is not None}
        for table, normalize_name in (("campaigns", normalize_campaign_name), ("exchanges", str)):
            if table in changes:  # a null rule removes the entry
                entries = (*getattr(rollout, table).items(), *changes[table].items())
                rules = {normalize_name(name): rule for name, rule in entries}
                changes[table] = {name: rule for name, rule in rules.items() if rule is not None}
        rollout = replace(rollout, **changes)
        return rollout.to_dict() | {"stored": await self._node.set_rollout(rollout)}

    async def set_budget(self, body: schemas.BudgetBody) -> dict[str, Any]:
        """Create, update or remove a budget, and return its status."""
        fields = {name: entry for name, entry in asdict(body).items() if entry is not UNSET}
        campaign, remove = str(fields.pop("campaign")), fields.pop("remove")
        campaigns = self._node.settings.campaigns
        current = campaigns.budgets.get(campaigns.get_campaign_number(campaign))
        if current:  # omitted fields keep their current values
            fields = {
                "amount": None if current.amount == math.inf else current.amount,
                "goal": current.goal,
                "timezone": current.timezone,
                "end": current.end and int(current.end),
                "max_overspend": current.max_overspend,
                "period": int(current.period),
                "start": int(current.start),
            } | fields
        for name in ("start", "end"):
            if isinstance(fields.get(name), str):
                fields[name] = int(parse_flight_time(fields[name], name, fields.get("timezone")))
        try:
            budget = None if remove else BudgetConfig(**fields)
        except ValueError as error:
            raise InputError(str(error)) from error
        if current and budget and budget.to_budget(1).schedule != current.schedule:
            raise InputError(FIXED_SCHEDULE_MESSAGE)
        try:
            await self._node.set_budget(campaign, budget)
        except StoreError as error:
            raise HttpError(503, f"cannot store the budget of campaign {campaign!r}; retry after 1 s") from error
        await self._node.sync_journal()
        return await self._get_budget_report([self._node.settings.campaigns.get_campaign_number(campaign)])

    async def reconcile_spend(self, body: schemas.ReconcileBody) -> dict[str, Any]:
        exchange = None if body.exchange is None else str(body.exchange)
        until = parse_timestamp(body.until, "until")
        number = await reconcile_spend(self._node, str(body.campaign), body.spent, until, exchange)
        return await self._get_budget_report([number])

    async def get_paths(self, query: Query) -> dict[str, Any]:
        await self._node.sync_journal()
        domains = self._node.checkpoints.state.summary.results.paths
        search = query.get("search", "").casefold()
        matches = {domain: paths for domain, paths in domains.items() if search in domain.casefold()}
        return {"paths": rank_domain_paths(matches, _parse_count_parameter(query, "domains", _DEFAULT_DOMAIN_COUNT))}

    async def get_budgets(self, query: Query) -> dict[str, Any]:
        await self._node.sync_journal()
        return await self._get_budget_report()

    async def get_stats(self, query: Query) -> dict[str, Any]:
        placement_count = _parse_count_parameter(query, "placements", _DEFAULT_PLACEMENT_COUNT)
        campaign_count = _parse_count_parameter(query, "campaigns", _DEFAULT_CAMPAIGN_COUNT)
        return await self._node.get_stats(SegmentQuery(placement_count, campaign_count, query.get("search", "")))

    def get_win_curves(self, query: Query) -> dict[str, Any]:
        state = self._node.checkpoints.state
        return {"curves": compute_win_curves(state.summary.results, state.shaders)}

    def get_history(self, query: Query) -> dict[str, Any]:
        return history_to_json(self._node.checkpoints.state.summary, self._node.settings.tick)

    async def get_metrics(self, query: Query) -> bytes:
        node = self._node
        stats, health = await node.get_stats(), node.checkpoints.state.summary.get_exchange_health()
        request_metrics = copy.deepcopy(self._request_metrics)  # a snapshot for the worker thread
        collector = PrometheusCollector(stats, node.settings.config.exchanges, health, request_metrics)
        return await asyncio.to_thread(collector.render_text)  # slow with thousands of budgets

    async def get_health(self, query: Query) -> dict[str, Any]:
        """Return the problems and notes. The HTTP status is 200 even if storage fails, because bidding continues."""
        problems = await self._node.update_problems()
        return {
            "status": "degraded" if problems else "ok",
            "failing": sorted(self._node.failures.causes),
            "problems": problems,
            "notes": self._node.get_notes(),
        }

    async def get_redacted_health(self, query: Query) -> dict[str, Any]:
        """Return the health without spend amounts, for a caller without the API key."""
        health = await self.get_health(query)
        for name in ("problems", "notes"):
            health[name] = [replace(entry, spend=None) for entry in health[name]]
        return health

    async def upload_model(self, query: Query, model_bytes: bytes) -> dict[str, Any]:
        if not model_bytes:
            raise InputError("the request body must be a model file, but it is empty")
        return await deploy_model(self._node, query.get("arm"), model_bytes)

    async def roll_back_model(self, query: Query) -> dict[str, Any]:
        return await deploy_model(self._node, query.get("arm"), None)

    async def download_model(self, query: Query) -> bytes:
        await self._node.sync_journal()
        arm = resolve_arm_name(self._node.settings, query.get("arm"))
        return await asyncio.to_thread(serialize_model, self._node.checkpoints.state.shaders[arm])

    async def create_backup(self, query: Query) -> bytes:
        await self._node.sync_journal()
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "backup.sqlite")
            try:
                await self._node.checkpoints.write_backup(str(path))
            except StoreError as error:
                raise HttpError(503, f"cannot create a backup: {error}") from error
            return await asyncio.to_thread(path.read_bytes)


def _parse_count_parameter(query: Query, name: str, default: int) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", count := query.get(name, str(default))):
        raise InputError(f"{name} must be an integer from 0 to 999999999, got {count!r:.40}")
    return int(count)
