"""Synchronization of this process's state with the store: loading, reading the journal, and committing."""

import asyncio
import time

from bidshade.core.errors import InputError
from bidshade.service.failures import BID_LOG_COMPONENT, LEARNING_COMPONENT, ComponentFailures
from bidshade.service.learning.learner import Learner
from bidshade.service.learning.state import SharedState
from bidshade.service.scheduling import iterate_cooperatively
from bidshade.service.settings import ServiceSettings
from bidshade.service.storage.migrations import migrate_batch, migrate_checkpoint
from bidshade.service.storage.records import DeploymentEvent, decode_batch
from bidshade.service.storage.sqlite_store import call_inline_or_in_thread
from bidshade.service.storage.state_copy import copy_store
from bidshade.service.storage.store import (
    START_POSITION,
    JournalEntry,
    StateChanges,
    Store,
    StoreError,
    wrap_decode_errors,
)

_READ_BATCH_SIZE = 100
_STALE_GENERATION = -1
_MAX_LAG_SECONDS = 10


class CheckpointManager:
    """On the leader, applies the journal and commits checkpoints. On a replica, fetches the leader's commits."""

    def __init__(self, settings: ServiceSettings, store: Store, failures: ComponentFailures) -> None:
        self._settings, self._store, self._failures = settings, store, failures
        self.state: SharedState
        self._learner: Learner | None = None
        self._position, self._generation = START_POSITION, _STALE_GENERATION
        self._uncommitted_changes: StateChanges = {}
        # Reading continues during a commit, which may wait for the disk. Only a reload takes both locks.
        self._read_lock, self._commit_lock = asyncio.Lock(), asyncio.Lock()

    @property
    def is_leader(self) -> bool:
        return self._learner is not None

    @property
    def is_stale(self) -> bool:
        """Whether the local state must be reloaded before it can apply the leader's updates."""
        return self._generation == _STALE_GENERATION

    @property
    def has_checkpoint(self) -> bool:
        return self.is_leader or self._generation > 0

    async def reload_state(self, is_leader: bool, settings: ServiceSettings | None = None) -> None:
        """Rebuild the state from the store. New `settings` take effect together with that state, or not at all."""

        def load_state() -> tuple[SharedState, Learner | None, str, int, StateChanges]:
            records, position, generation = self._store.load()
            with wrap_decode_errors(self._store.name):
                changes = migrate_checkpoint(records)
                state = SharedState(settings or self._settings, records)
                return state, Learner(state, records) if is_leader else None, position, generation, changes

        async with self._commit_lock, self._read_lock:
            self.resign_leadership()
            result = await asyncio.to_thread(load_state)
            self.state, self._learner, self._position, self._generation, self._uncommitted_changes = result
            self._settings = self.state.settings
            # The budgets may have changed during the load.
            self.state.accounts.set_budgets(self._settings.campaigns.budgets)

    def resign_leadership(self) -> None:
        """Stop learning and mark the local state stale, because it may include uncommitted changes."""
        self._learner, self._generation = None, _STALE_GENERATION

    async def fetch_updates(self) -> None:
        """Apply the leader's commits since the last fetch, or mark the local state stale if that is impossible."""
        records, _, generation = await asyncio.to_thread(self._store.get_updates, self._generation)
        with wrap_decode_errors(self._store.name):
            migrate_checkpoint(records)
            is_applied = self.state.apply_checkpoint(records)
        self._generation = generation if is_applied and generation >= self._generation else _STALE_GENERATION

    async def read_journal(self) -> None:
        """Apply journal entries until none remain or this process loses leadership."""
        has_more, start_time = True, time.monotonic()
        while has_more and self._learner:
            async with self._read_lock:
                learner = self._learner
                entries = await call_inline_or_in_thread(
                    self._store, self._store.read, self._position, _READ_BATCH_SIZE
                )
                async for entry in iterate_cooperatively(entries):
                    if learner:
                        await self._apply_entry(learner, entry)
                    self._position = entry.position
                has_more = len(entries) == _READ_BATCH_SIZE
            is_behind = has_more and time.monotonic() - start_time > _MAX_LAG_SECONDS
            error = StoreError(f"the journal backlog has lasted over {_MAX_LAG_SECONDS} s") if is_behind else None
            self._failures.set_error(LEARNING_COMPONENT, error)

    async def _apply_entry(self, learner: Learner, entry: JournalEntry) -> None:
        with wrap_decode_errors(self._store.name):
            batch = migrate_batch(decode_batch(entry.batch), entry.time)
        # Load the models before changing any state, so that a commit includes all of the batch or none of it.
        events = batch.events if learner.is_new_batch(batch) else []
        deploy_events = [event for event in events if type(event) is DeploymentEvent]
        deployments = [await asyncio.to_thread(learner.deployer.prepare_deployment, event) for event in deploy_events]
        with wrap_decode_errors(self._store.name):
            learner.apply_batch(batch, entry.time)
        for deployment in deployments:
            learner.deployer.apply_deployment(deployment, batch.send_time)

    async def write_backup(self, path: str) -> None:
        await self.commit_checkpoint()
        async with self._commit_lock:
            await asyncio.to_thread(copy_store, self._store, path, is_backup=True)

    async def commit_checkpoint(self, is_closing: bool = False) -> None:
        """On the leader, commit all changes, then write the bid log if it is due or if `is_closing` is true."""
        async with self._commit_lock:
            if (learner := self._learner) is None:
                return
            self._uncommitted_changes |= learner.collect_changes()
            if not await asyncio.to_thread(self._store.commit, self._uncommitted_changes, self._position):
                return self.resign_leadership()
            self._uncommitted_changes = {}
            if learner.bid_log and (blocks := learner.bid_log.get_due_blocks(is_closing)):
                try:
                    await asyncio.to_thread(learner.bid_log.write_file, blocks)
                except InputError as error:
                    return self._failures.set_error(BID_LOG_COMPONENT, error)
                learner.bid_log.mark_written(blocks)
                self._failures.set_error(BID_LOG_COMPONENT, None)
