"""FIFO queues of the bids whose attribution timeout has not elapsed."""

import hashlib
from collections import deque
from collections.abc import Callable, Mapping
from itertools import groupby, takewhile
from typing import NamedTuple

import msgspec

from bidshade.service.storage.records import (
    PENDING_CURSORS_KEY,
    PENDING_PREFIX,
    BidEvent,
    PendingBatch,
    PendingQueueCursor,
    decode,
    encode,
)
from bidshade.service.storage.store import StateChanges, select_by_prefix

decode_bids = msgspec.msgpack.Decoder(list[BidEvent]).decode
_decode_batches = msgspec.msgpack.Decoder(list[PendingBatch]).decode
_SAMPLE_CAPACITY_FRACTION = 0.9  # sampling targets this fraction of the limit, to allow for random variation


class PendingQueueKey(NamedTuple):
    """Identifies a queue. All bids in a queue have the same timeout."""

    timeout_seconds: float
    exchange_index: int
    delay_class: int


def get_queue_key(record: PendingBatch | PendingQueueCursor) -> PendingQueueKey:
    return PendingQueueKey(record.timeout_seconds, record.exchange_index, record.delay_class)


class PendingBidQueues:
    """Holds up to `limit` bids. With more in flight, it holds a random sample, drawn before any result is known.

    A checkpoint stores all new batches under one key, because a key for each would lock the store and delay notices.
    """

    def __init__(self, limit: int, records: Mapping[str, bytes]) -> None:
        self.bid_count = self._unsampled_count = 0
        self._max_bid_count = limit
        self._queues: dict[PendingQueueKey, deque[PendingBatch]] = {}
        data = records.get(PENDING_CURSORS_KEY)
        cursors = decode(data, type=list[PendingQueueCursor]) if data is not None else []
        self._cursors = {get_queue_key(cursor): cursor.sequence for cursor in cursors}
        self._stored_sequences: deque[int] = deque()  # the last sequence number under each key, which names the key
        blobs = select_by_prefix(records, PENDING_PREFIX).values()
        for batches in sorted(map(_decode_batches, blobs), key=lambda batches: batches[0].sequence):
            self._stored_sequences.append(batches[-1].sequence)
            for batch in batches:
                if batch.sequence > self._cursors.get(get_queue_key(batch), 0):
                    self._push_batch(batch)
        self._last_sequence = self._last_stored_sequence = max([0, *self._stored_sequences, *self._cursors.values()])

    def add(self, bids: list[BidEvent], key: PendingQueueKey, now: float) -> int:
        """Enqueue `bids` at the journal time `now`, and return how many of them sampling dropped."""
        sample, in_flight_count = bids, self.bid_count + self._unsampled_count + len(bids)
        if in_flight_count > self._max_bid_count:
            probability = _SAMPLE_CAPACITY_FRACTION * self._max_bid_count / in_flight_count
            free_count = max(self._max_bid_count - self.bid_count, 0)
            sample = [bid for bid in bids if _hash_to_unit_interval(bid) < probability][:free_count]
        dropped_count, queue = len(bids) - len(sample), self._queues.get(key)
        if sample or not queue or queue[-1].sequence <= self._last_stored_sequence:
            batch = PendingBatch(
                self._last_sequence + 1, key.timeout_seconds, now + key.timeout_seconds, len(sample), encode(sample),
                key.exchange_index, key.delay_class, dropped_count,
            )  # fmt: skip
            self._push_batch(batch)
        else:
            queue[-1].unsampled_count += dropped_count
            self._unsampled_count += dropped_count
        return dropped_count

    def pop_due_batches(self, now: float, get_timeout: Callable[[PendingQueueKey], float]) -> list[list[PendingBatch]]:
        """Remove and return the batches whose timeout has elapsed, oldest first, grouped by `due_time`.

        `get_timeout` returns a queue's current timeout in seconds, which is at least the configured one.
        """
        batches = []
        for key, queue in self._queues.items():
            if queue and queue[0].due_time <= now:
                cutoff = now - (get_timeout(key) - key.timeout_seconds)
                while queue and queue[0].due_time <= cutoff:
                    batches.append(batch := queue.popleft())
                    self.bid_count -= batch.bid_count
                    self._unsampled_count -= batch.unsampled_count
                    self._cursors[key] = batch.sequence
        batches.sort(key=lambda batch: batch.sequence)
        return [[*group] for _, group in groupby(batches, lambda batch: batch.due_time)]

    def get_oldest_time(self, now: float) -> float:
        """Return the journal time at which the oldest pending bid arrived, or `now` if there is none."""
        return min(
            (queue[0].due_time - key.timeout_seconds for key, queue in self._queues.items() if queue), default=now
        )

    def collect_changes(self) -> StateChanges:
        cursors = [
            PendingQueueCursor(queue.timeout_seconds, sequence, queue.exchange_index, queue.delay_class)
            for queue, sequence in self._cursors.items()
        ]
        changes: StateChanges = {PENDING_CURSORS_KEY: encode(cursors)}
        min_sequence = min(
            (queue[0].sequence for queue in self._queues.values() if queue), default=self._last_sequence + 1
        )
        while self._stored_sequences and self._stored_sequences[0] < min_sequence:
            changes[f"{PENDING_PREFIX}{self._stored_sequences.popleft()}"] = None
        new_batches = [
            batch
            for queue in self._queues.values()
            for batch in takewhile(lambda batch: batch.sequence > self._last_stored_sequence, reversed(queue))
        ]
        if new_batches:
            new_batches.sort(key=lambda batch: batch.sequence)
            self._stored_sequences.append(new_batches[-1].sequence)
            changes[f"{PENDING_PREFIX}{new_batches[-1].sequence}"] = encode(new_batches)
        self._last_stored_sequence = self._last_sequence
        return changes

    def _push_batch(self, batch: PendingBatch) -> None:
        self._queues.setdefault(get_queue_key(batch), deque()).append(batch)
        self._last_sequence = batch.sequence
        self.bid_count += batch.bid_count
        self._unsampled_count += batch.unsampled_count


def _hash_to_unit_interval(bid: BidEvent) -> float:
    """Return a pseudorandom number in [0, 1) that depends only on the bid, so that a journal replay reproduces it."""
    return int.from_bytes(hashlib.blake2s(bid.payload, digest_size=4).digest()) / 2**32
