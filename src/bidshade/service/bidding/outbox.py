"""Batched writes of this process's events to the journal, through a local spool while the store is unavailable."""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Callable
from typing import Any

from bidshade.core.errors import InputError
from bidshade.service.clock import Clock
from bidshade.service.failures import SHARED_STORE_COMPONENT, STORAGE_COMPONENT, ComponentFailures
from bidshade.service.storage.records import BidEvent, EventBatch, LeaseReturnEvent, TrafficSplit, encode
from bidshade.service.storage.sqlite_store import call_inline_or_in_thread
from bidshade.service.storage.store import START_POSITION, Store, StoreError

_SEND_SECONDS, _HEARTBEAT_SECONDS, _RETRY_SECONDS = 0.01, 0.1, 0.25
_MAX_UNSENT_EVENT_COUNT = 100_000
_DRAIN_BATCH_COUNT = 200


def acquire_spool(spool: Store, key: bytes) -> None:
    """Bind the spool to the store whose id key is `key`. Raise InputError if it holds another store's batches.

    Batch numbers are unique only within one store. In another, they would make real batches look like duplicates.
    """
    owner = hashlib.sha256(key).digest()
    if (previous_owner := spool.get_settings().get("owner")) != owner:
        if previous_owner is not None and spool.read(START_POSITION, 1):
            raise InputError(f"{spool.name} holds events for another store; serve that store, or delete the file")
        spool.drop_counters([*spool.get_counters()])
    spool.set_setting("owner", owner)


def _count_spooled_bytes(spool: Store) -> int:
    size, position = 0, START_POSITION
    while entries := spool.read(position, _DRAIN_BATCH_COUNT):
        size, position = size + sum(len(entry.batch) for entry in entries), entries[-1].position
    return size


class Outbox:
    """Buffers journal events. Append to `events` for best-effort delivery, or await `store_events` for durability."""

    def __init__(
        self, store: Store, spool: Store | None, max_spool_bytes: float, process_epoch: int,
        failures: ComponentFailures, clock: Clock,
    ) -> None:  # fmt: skip
        self.events: list[Any] = []
        self.counters: Counter[str] = Counter()
        self.splits: dict[int, TrafficSplit] = {}  # sent in every batch, since any may be lost; the latest is last
        self._store, self._spool, self._process_epoch, self._failures = store, spool, process_epoch, failures
        self._max_spool_bytes, self.clock = max_spool_bytes, clock
        self.spooled_bytes = _count_spooled_bytes(spool) if spool else 0
        self._awaited_events: list[Any] = []
        self._waiters: list[asyncio.Future[bool]] = []
        self._sequence_number = 0
        self._wake_event, self._write_lock = asyncio.Event(), asyncio.Lock()

    def store_events(self, *events: Any) -> "asyncio.Future[bool]":
        """Return a future of whether `events`, and all earlier ones, were stored. On failure `events` are dropped."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        self._awaited_events += events
        self._wake_event.set()
        return waiter

    async def run_send_loop(self, is_stopping: Callable[[], bool]) -> None:
        """Send batches until `is_stopping()`. An idle process sends heartbeats, which advance the journal's clock."""
        loop, sent_at = asyncio.get_running_loop(), 0.0
        while not is_stopping():
            delay = _RETRY_SECONDS if STORAGE_COMPONENT in self._failures.causes else _SEND_SECONDS
            timer = loop.call_later(delay, self._wake_event.set)
            await self._wake_event.wait()
            timer.cancel()
            self._wake_event.clear()
            if self.events or self._waiters or loop.time() - sent_at >= _HEARTBEAT_SECONDS:
                await self.send_batch()
                sent_at = loop.time()

    async def send_batch(self) -> None:
        """Write the buffered events as one batch, and resolve the futures of `store_events`."""
        events, counts, awaited, waiters = self.events, self.counters, self._awaited_events, self._waiters
        self.events, self.counters, self._awaited_events, self._waiters = [], Counter(), [], []
        self._sequence_number += 1
        failure, times = None, (self.clock.get_time(), self.clock.get_uptime_seconds())
        try:
            async with self._write_lock:
                batch = EventBatch(
                    self._process_epoch, self._sequence_number, events + awaited, dict(counts), False, self.splits,
                    *times,
                )  # fmt: skip
                await self._write_batch(batch)
        except StoreError as error:
            failure = error
            self._requeue_events(events, counts)
        self._failures.set_error(STORAGE_COMPONENT, failure)
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(failure is None)

    async def _write_batch(self, batch: EventBatch) -> None:
        # While anything is spooled, later batches queue behind it, to keep their order.
        if not self.spooled_bytes:
            try:
                return await call_inline_or_in_thread(self._store, self._store.append, encode(batch))
            except StoreError as error:
                if self._spool is None:
                    raise
                self._failures.set_error(SHARED_STORE_COMPONENT, error)
        batch.is_late = True
        data = encode(batch)
        if self._spool is None or self.spooled_bytes + len(data) > self._max_spool_bytes:
            raise StoreError(f"the spool is full: it has reached spool_mb ({self._max_spool_bytes:,} bytes)")
        await asyncio.to_thread(self._spool.append, data)
        self.spooled_bytes += len(data)

    def _requeue_events(self, events: list[Any], counts: Counter[str]) -> None:
        for event in events:
            if type(event) is BidEvent:
                event.context = None  # its notice may have been rejected, so a timeout must not train as a loss
        # The failed write may have been applied anyway, and a lease that is returned twice could be spent twice.
        self.events[:0] = [event for event in events if type(event) is not LeaseReturnEvent]
        self.counters += counts
        self.counters["dropped"] += max(len(self.events) - _MAX_UNSENT_EVENT_COUNT, 0)
        del self.events[:-_MAX_UNSENT_EVENT_COUNT]

    async def drain_spool(self) -> None:
        """Move the spooled batches to the store. A batch that is moved twice, after a crash, is applied once."""
        if not (self._spool and self.spooled_bytes):
            return
        while await self._forward_spooled_batches(self._spool) == _DRAIN_BATCH_COUNT:
            pass
        # Block new batches during the last few, or the spool of a busy process would never become empty.
        async with self._write_lock:
            while self.spooled_bytes and await self._forward_spooled_batches(self._spool):
                pass

    async def _forward_spooled_batches(self, spool: Store) -> int:
        """Move up to _DRAIN_BATCH_COUNT batches to the store, and return their count."""

        def move_batches() -> list[int]:
            entries = spool.read(START_POSITION, _DRAIN_BATCH_COUNT)
            if entries:
                # One write: if Redis synced each batch separately, draining could be slower than spooling.
                self._store.append(*(entry.batch for entry in entries))
                spool.commit({}, entries[-1].position)
            return [len(entry.batch) for entry in entries]

        sizes = await asyncio.to_thread(move_batches)
        self.spooled_bytes -= sum(sizes)
        return len(sizes)
