"""The current rollout, synchronized between processes through the store."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import asdict

from bidshade.service.config import RolloutConfig
from bidshade.service.storage.records import RolloutChange, decode, encode
from bidshade.service.storage.sqlite_store import call_inline_or_in_thread
from bidshade.service.storage.store import Store, StoreError, wrap_decode_errors

_MIN_TIME_STEP_SECONDS = 0.001  # keeps the times of changes increasing if the clock steps back


class RolloutSwitch:
    """`current` is the configured rollout, overridden by the latest change made through any process's API."""

    def __init__(self, configured: RolloutConfig, store: Store) -> None:
        self.current = self._configured = configured
        self._store = store
        self._is_unsaved = False
        self._changed_at: float | None = None  # None until the store has been read
        self._sync_lock = asyncio.Lock()

    def set_rollout(self, rollout: RolloutConfig) -> None:
        """Apply `rollout` before it is stored, so that `mode = "off"` works even while the store is failing."""
        self.current, self._is_unsaved = rollout, True
        self._changed_at = max(time.time(), (self._changed_at or 0) + _MIN_TIME_STEP_SECONDS)

    def apply_configured_rollout(self, rollout: RolloutConfig) -> None:
        """Apply the fields of a reloaded `[rollout]` table that differ from the previous one."""
        if rollout != self._configured:
            previous, self._configured = self._configured, rollout
            self.set_rollout(_apply_config_edits(self.current, previous, rollout))

    async def try_save(self) -> bool:
        """Try to store the current rollout, and return whether it is stored."""
        with suppress(StoreError):
            await self.sync_with_store()
        return not self._is_unsaved

    async def sync_with_store(self) -> Mapping[str, bytes]:
        """Adopt a newer stored change, or store the local one. Return all of the store's settings."""
        async with self._sync_lock:
            stored_settings = await call_inline_or_in_thread(self._store, self._store.get_settings)
            with wrap_decode_errors(self._store.name):
                self._apply_stored_change(stored_settings.get("rollout"))
            if self._is_unsaved:
                change = RolloutChange(self._configured, self.current, self._changed_at or 0.0)
                await asyncio.to_thread(self._store.set_setting, "rollout", encode(change))
                self._is_unsaved = self.current is not change.rollout
        return stored_settings

    def _apply_stored_change(self, data: bytes | None) -> None:
        """Adopt the stored change if it is the latest. At startup, configuration edits made since then override it."""
        local_time, self._changed_at = self._changed_at, self._changed_at or 0.0
        if data is None:
            return
        change = decode(data, type=RolloutChange)
        # Once the local change is stored, any different stored change is later, whatever its host's clock says.
        if change.time > (local_time or 0) or not (self._is_unsaved or change.time == local_time):
            self._changed_at, self._is_unsaved = change.time, False
            self.current = change.rollout
            if local_time is None and change.configured != self._configured:
                self.set_rollout(_apply_config_edits(change.rollout, change.configured, self._configured))


def _apply_config_edits(current: RolloutConfig, before: RolloutConfig, after: RolloutConfig) -> RolloutConfig:
    """Apply only the fields and rules that differ between two configurations, so a new rule cannot undo `off`."""

    def merge_edits(current: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
        edited = {name for name in before | after if before.get(name) != after.get(name)}
        unedited = {name: entry for name, entry in current.items() if name not in edited}
        return unedited | {name: after[name] for name in edited & after.keys()}

    versions = [*map(asdict, (current, before, after))]
    rules: dict[str, Any] = {
        table: merge_edits(*(version[table] for version in versions)) for table in ("campaigns", "exchanges")
    }
    return RolloutConfig(**merge_edits(*versions) | rules)
