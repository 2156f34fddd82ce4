"""Detection of a store that has reverted to an earlier state, such as a Redis restored from a snapshot."""

import time

from bidshade.service.storage.lease_counters import find_expired_counters
from bidshade.service.storage.store import Store

_HEARTBEAT_COUNTER = "heartbeat"
_MAX_HEARTBEAT_COUNT = 2**52  # never reached, and exact in Lua's floating-point numbers


class RollbackGuard:
    """Keeps each counter's highest observed value in the local `spool`, and restores it after a rollback."""

    def __init__(self, store: Store, spool: Store | None) -> None:
        self._store, self._spool = store, spool
        self._max_counts = spool.get_counters() if spool else {}
        self._unsaved_counters: set[str] = set()

    def increment_counter(self, counter: str, amount: int, limit: int) -> range:
        granted = self._store.increment_counter(counter, amount, limit, self._max_counts.get(counter, 0))
        if self._spool:
            self._max_counts[counter] = granted.stop
            self._unsaved_counters.add(counter)
        return granted

    def check_rollback(self) -> None:
        """Increment the shared heartbeat counter. If it has decreased, record a rollback and restore all counters.

        The heartbeat reveals lost writes even when there are no budgets.
        """
        if not self._spool:
            return
        previous_count = self._max_counts.get(_HEARTBEAT_COUNTER, 0)
        heartbeat = self._store.increment_counter(_HEARTBEAT_COUNTER, 1, _MAX_HEARTBEAT_COUNT)
        if heartbeat.start < previous_count:
            self._store.set_setting("rolled-back", b"%d" % time.time())
            for counter, count in dict(self._max_counts).items():
                self._store.increment_counter(counter, 0, 0, count)
        self._max_counts[_HEARTBEAT_COUNTER] = max(heartbeat.stop, previous_count)
        for counter in (*self._unsaved_counters.copy(), _HEARTBEAT_COUNTER):
            self._unsaved_counters.discard(counter)
            count = self._max_counts.get(counter, 0)
            self._spool.increment_counter(counter, count, count)

    def drop_expired_counters(self, now: float) -> None:
        for store in filter(None, (self._store, self._spool)):
            store.drop_counters(names := find_expired_counters(store.get_counters(), now))
            for name in names:
                self._max_counts.pop(name, None)
