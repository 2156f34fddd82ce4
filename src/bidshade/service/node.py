"""One service process: its components, and the background jobs that drive them."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from bidshade.budgeting.budget import FIXED_SCHEDULE_MESSAGE
from bidshade.core.errors import InputError
from bidshade.service.bidding.bidder import Bidder
from bidshade.service.bidding.leases import LEASE_REVIEW_SECONDS, LeaseManager
from bidshade.service.bidding.outbox import Outbox, acquire_spool
from bidshade.service.bidding.rollout import RolloutSwitch
from bidshade.service.clock import Clock
from bidshade.service.config import BudgetConfig, RolloutConfig, ServiceConfig
from bidshade.service.failures import (
    SHARED_STORE_COMPONENT,
    STORAGE_COMPONENT,
    STORE_HISTORY_COMPONENT,
    ComponentFailures,
)
from bidshade.service.learning.checkpoints import CheckpointManager
from bidshade.service.learning.election import LeaderElection
from bidshade.service.learning.state import validate_policy_change
from bidshade.service.reporting.problems import (
    Problem,
    ProblemTracker,
    find_budget_problems,
    find_learning_problems,
    get_budget_notes,
)
from bidshade.service.reporting.stats import SegmentQuery
from bidshade.service.settings import ServiceSettings, resolve_settings
from bidshade.service.storage.identity import CAMPAIGNS
from bidshade.service.storage.records import BACKUP_TIME_SETTING, BackupRestoreEvent
from bidshade.service.storage.rollback import RollbackGuard
from bidshade.service.storage.store import Store, StoreError, wrap_decode_errors
from bidshade.service.warmup import warm_up_kernels

_JOURNAL_POLL_SECONDS, _SYNC_INTERVAL_SECONDS, _LEADER_RENEWAL_SECONDS = 0.01, 0.25, 1.0
# In a cluster, replicas get model updates from checkpoints, so these are frequent. A standalone process needs them
# only to trim its journal, but a longer interval makes each one larger, and bids wait while it is collected.
_FLEET_CHECKPOINT_SECONDS, _STANDALONE_CHECKPOINT_SECONDS = 0.25, 2.0
_CATCH_UP_TIMEOUT_SECONDS, _CLOCK_STEP_ALERT_SECONDS = 2.0, 60.0
_LEASE_BATCH_SIZE, _COUNTER_CLEANUP_SECONDS = 50, 600.0
# Each background job may block a thread on a hung store. Threads must remain to write notices to the spool.
_THREAD_COUNT = 16
_TIMER_TOLERANCE_SECONDS = 0.001  # the event loop's timers have millisecond resolution
_ROLLBACK_ALERT_SECONDS = 86_400
_ROLLBACK_MESSAGE = "Redis reverted to an earlier state, so some wins are missing. Money leased since counts as spent"

log = logging.getLogger("bidshade")


class Node:
    """Connects the bidder, outbox, leases and checkpoints of one process. Only a shared `store` needs a `spool`."""

    def __init__(self, settings: ServiceSettings, store: Store, spool: Store | None = None) -> None:
        self.settings, self._store = settings, store
        self.failures, self.clock, self._problems = ComponentFailures(), Clock(), ProblemTracker()
        self._last_synced_settings: object = None  # the stored settings that `_sync_settings` last applied
        if spool:
            acquire_spool(spool, settings.cipher_key)
        max_spool_bytes = settings.config.spool_mb * 2**20
        self.outbox = Outbox(store, spool, max_spool_bytes, settings.process_epoch, self.failures, self.clock)
        self.checkpoints = CheckpointManager(settings, store, self.failures)
        self.rollout = RolloutSwitch(settings.config.rollout, store)
        self._leases, self._rollback_guard = LeaseManager(), RollbackGuard(store, spool)
        self.bidder = Bidder(settings, self.checkpoints, self.rollout, self._leases, self.outbox)
        self._election = LeaderElection(store, self.checkpoints)
        self._is_stopping = False
        self._budget_statuses: dict[str, dict[str, Any]] = {}  # of campaigns that may have a problem or a note
        self._failing_jobs: set[object] = set()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Load the stored state, and acquire a lease on each budget."""
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREAD_COUNT))
        await self._check_rollback()
        await self._election.join_fleet()
        await asyncio.to_thread(self.settings.save_to_store, self._store)
        await self._sync_settings()
        await self._report_restore()
        await self._replenish_leases()
        await self.outbox.send_batch()

    @property
    def job_intervals(self) -> dict[Callable[[], Awaitable[object]], float]:
        """Each background job, and the interval between its runs in seconds."""
        checkpoint_seconds = _FLEET_CHECKPOINT_SECONDS if self._store.is_shared else _STANDALONE_CHECKPOINT_SECONDS
        return {
            self.checkpoints.read_journal: _JOURNAL_POLL_SECONDS,
            self.checkpoints.commit_checkpoint: checkpoint_seconds,
            self._election.update_role: _SYNC_INTERVAL_SECONDS,
            self._election.renew_lease: _LEADER_RENEWAL_SECONDS,
            self._replenish_leases: LEASE_REVIEW_SECONDS,
            self._sync_settings: _SYNC_INTERVAL_SECONDS,
            self.outbox.drain_spool: _SYNC_INTERVAL_SECONDS,
            self._check_rollback: _SYNC_INTERVAL_SECONDS,
            self._delete_outdated_counters: _COUNTER_CLEANUP_SECONDS,
            self.update_problems: _SYNC_INTERVAL_SECONDS,
        }

    def start_background_jobs(self) -> None:
        self._tasks = [asyncio.create_task(self._run_job_periodically(*item)) for item in self.job_intervals.items()]
        self._tasks.append(asyncio.create_task(self.outbox.run_send_loop(lambda: self._is_stopping)))

    async def wait_for_job_failure(self) -> None:
        """Raise the exception of the first background job that crashes, since bidding without it would lose money."""
        for task in (await asyncio.wait(self._tasks, return_when=asyncio.FIRST_EXCEPTION))[0]:
            task.result()

    async def stop(self) -> None:
        """Stop the background jobs, return the unspent leases, and commit a final checkpoint."""
        self._is_stopping = True
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self.outbox.events += self._leases.release_all_leases()
        await self.outbox.send_batch()
        try:
            await self.outbox.drain_spool()
            await self.checkpoints.read_journal()
            await self.checkpoints.commit_checkpoint(is_closing=True)
            await self.checkpoints.commit_checkpoint()  # records that the bid log's last file is written
        except StoreError as error:
            log.error("stopped without a final checkpoint; the journal and spool are retained: %s", error)

    async def set_budget(self, campaign: str, budget: BudgetConfig | None) -> None:
        """Store a budget. It applies to this process before the call returns, and to the others within a second."""
        self.settings.validate_goal(budget.goal if budget else None)
        await asyncio.to_thread(self.settings.campaigns.save_budget, self._store, campaign, budget)
        await self._sync_settings()
        await self._replenish_leases()

    async def set_rollout(self, rollout: RolloutConfig) -> bool:
        """Apply `rollout` to this process immediately, and return whether it was also stored."""
        self.rollout.set_rollout(rollout)
        self._sync_arm_assignment()
        return await self.rollout.try_save()

    async def sync_journal(self) -> None:
        """On the leader, flush the outbox and apply the journal. Give up silently if the store fails or is slow."""
        checkpoints = self.checkpoints
        with suppress(StoreError, TimeoutError):
            if checkpoints.is_leader and await asyncio.wait_for(self.outbox.store_events(), _CATCH_UP_TIMEOUT_SECONDS):
                await asyncio.wait_for(asyncio.shield(checkpoints.read_journal()), _CATCH_UP_TIMEOUT_SECONDS)

    async def get_stats(self, segments: SegmentQuery | None = None) -> dict[str, Any]:
        """Return the body of `GET /v1/stats`."""
        await self.sync_journal()
        stats = await self.checkpoints.state.get_stats(self.clock.get_time(), segments)
        return stats | {
            "rollout": self.rollout.current.to_dict(),
            "guarded": [*self.bidder.arm_assigner.guarded_arms],
            "problems": await self.update_problems(),
            "notes": self.get_notes(),
            "process": {
                "is_learner": self.checkpoints.is_leader,
                "trouble": self.failures.causes,
                "spooled_bytes": self.outbox.spooled_bytes,
            },
        }

    async def update_problems(self) -> list[Problem]:
        """Recompute and return the current problems, without accessing the store."""
        state, campaigns = self.checkpoints.state, self.settings.name_registry.names_by_id[CAMPAIGNS]
        statuses = state.accounts.get_flagged_statuses(self.clock.get_time())
        self._budget_statuses = {campaigns[number]: statuses[number] for number in sorted(statuses)}
        mismatched = [campaigns[number] for number in sorted(state.accounts.mismatched_ids)]
        problems = [
            Problem(component, "", f"{component.capitalize()}: {cause}.")
            for component, cause in self.failures.causes.items()
        ]
        problems += [
            *find_learning_problems(state.summary, self.settings.config),
            *find_budget_problems(self._budget_statuses, mismatched),
        ]
        problems += [
            Problem("guard", arm, f"Arm {arm} was significantly worse than the holdout; the guard stopped it.")
            for arm in self.bidder.arm_assigner.guarded_arms
        ]
        now, (step_uptime, step_seconds) = self.clock.get_time(), self.clock.last_step
        if self.clock.get_uptime_seconds() - step_uptime < _CLOCK_STEP_ALERT_SECONDS:
            cause = f"This host's clock stepped by {step_seconds:+,.0f} seconds. It applies after a minute."
            problems.append(Problem("clock", "", cause))
        return self._problems.update_problems(problems, now)

    def get_notes(self) -> list[Problem]:
        """Return the budget notes as of the last call of `update_problems`."""
        return [*get_budget_notes(self._budget_statuses)]

    async def apply_config(self, config: ServiceConfig) -> None:
        """Apply a reloaded configuration atomically. Raise InputError, and change nothing, if it is invalid."""
        if (config.spool, config.spool_mb) != (self.settings.config.spool, self.settings.config.spool_mb):
            raise InputError(f"changing spool or spool_mb requires a restart, got {config.spool} and {config.spool_mb}")
        settings = await asyncio.to_thread(
            resolve_settings, config, self._store, self.settings.initial_model, self.settings.process_epoch
        )
        for number, budget in self.settings.campaigns.budgets.items():
            if settings.campaigns.budgets.get(number, budget).schedule != budget.schedule:
                campaign = settings.name_registry.names_by_id[CAMPAIGNS][number]
                raise InputError(f"campaign {campaign!r}: {FIXED_SCHEDULE_MESSAGE}")
        for arm, shader in self.checkpoints.state.shaders.items():  # these may not be in the store yet
            if arm in settings.arms:
                validate_policy_change(arm, shader, settings.arms[arm].policy)
        await asyncio.to_thread(warm_up_kernels, settings)
        await self.sync_journal()
        await self.checkpoints.commit_checkpoint()
        await self.checkpoints.reload_state(self.checkpoints.is_leader, settings)
        self.settings, self._last_synced_settings = settings, None
        self.bidder.apply_settings(settings)
        self.rollout.apply_configured_rollout(config.rollout)
        self._sync_arm_assignment()
        await asyncio.to_thread(settings.save_to_store, self._store)
        await self.checkpoints.read_journal()

    async def try_job(self, job: Callable[[], Awaitable[object]]) -> bool:
        """Run `job` once. If it raises StoreError, record the failure and return False."""
        try:
            await job()
        except StoreError as error:
            self._failing_jobs.add(job)
            self.failures.set_error(SHARED_STORE_COMPONENT if self._store.is_shared else STORAGE_COMPONENT, error)
            return False
        self._failing_jobs.discard(job)
        if not (self._failing_jobs or self.outbox.spooled_bytes):
            self.failures.set_error(SHARED_STORE_COMPONENT, None)
        return True

    async def _run_job_periodically(self, job: Callable[[], Awaitable[object]], interval: float) -> None:
        due_time = time.monotonic() + interval
        while not self._is_stopping:
            await asyncio.sleep(min(due_time - time.monotonic(), _SYNC_INTERVAL_SECONDS))
            if time.monotonic() + _TIMER_TOLERANCE_SECONDS >= due_time:
                succeeded = await self.try_job(job)
                due_time = time.monotonic() + (interval if succeeded else max(interval, _SYNC_INTERVAL_SECONDS))

    def _sync_arm_assignment(self) -> None:
        self.bidder.arm_assigner.update_split(self.settings, self.checkpoints.state.summary)

    async def _replenish_leases(self) -> None:
        """Request a grant from the store's counters for each lease that is running low."""
        self._sync_arm_assignment()
        accounts, now = self.checkpoints.state.accounts, self.clock.get_time()
        requests, events = self._leases.review_leases(accounts, now)
        self.outbox.events += events
        for start in range(0, len(requests), _LEASE_BATCH_SIZE):
            batch = [
                (lease, ticks, accounts.get_lease_counter_name(*key), accounts.get_lease_limit_ticks(*key))
                for lease, ticks in requests[start : start + _LEASE_BATCH_SIZE]
                # The budget may have been removed while an earlier batch was awaited.
                if (key := (lease.campaign_number, lease.period_index))[0] in accounts.budgets
            ]
            grants: list[range] = []
            try:
                calls = (self._rollback_guard.increment_counter(name, ticks, limit) for _, ticks, name, limit in batch)
                await asyncio.to_thread(grants.extend, calls)
            finally:  # grants that were made before a failure are valid
                for (lease, ticks, *_), grant in zip(batch, grants, strict=False):
                    self._leases.record_grant(lease, ticks, len(grant), now)

    async def _report_restore(self) -> None:
        """Journal a restore from a backup. Spend since the backup is unrecorded, and is charged at the planned rate."""
        if backup_time := (await asyncio.to_thread(self._store.get_settings)).get(BACKUP_TIME_SETTING):
            await self.checkpoints.read_journal()
            is_stored = self.outbox.store_events(BackupRestoreEvent(float(backup_time), self.clock.get_time()))
            await self.outbox.send_batch()
            if await is_stored:
                await asyncio.to_thread(self._store.set_setting, BACKUP_TIME_SETTING, b"")
                await self.checkpoints.read_journal()

    async def _check_rollback(self) -> None:
        if self._store.is_shared:
            await asyncio.to_thread(self._rollback_guard.check_rollback)

    async def _delete_outdated_counters(self) -> None:
        await asyncio.to_thread(self._rollback_guard.drop_expired_counters, self.clock.get_time())

    async def _sync_settings(self) -> None:
        """Apply changes to the stored rollout, names and budgets, including those made by other processes."""
        stored_settings = await self.rollout.sync_with_store()
        with wrap_decode_errors(self._store.name):
            if stored_settings is not self._last_synced_settings:
                self.settings.name_registry.load_settings(stored_settings)
                self.settings.campaigns.refresh_budgets(stored_settings)
                self._last_synced_settings = stored_settings
            is_recent = self.clock.get_time() - int(stored_settings.get("rolled-back", 0)) < _ROLLBACK_ALERT_SECONDS
        self.failures.set_error(STORE_HISTORY_COMPONENT, StoreError(_ROLLBACK_MESSAGE) if is_recent else None)
        accounts = self.checkpoints.state.accounts
        if accounts.budgets is not self.settings.campaigns.budgets:
            accounts.set_budgets(self.settings.campaigns.budgets)
