"""An in-memory buffer of timed-out bids, so that a late win can still be trained on. It is not checkpointed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from bidshade.service.learning.pending_bids import PendingQueueKey, decode_bids, get_queue_key
from bidshade.service.storage.records import BidEvent, PendingBatch

_SERIAL_BLOCK_BITS = 6  # batches are indexed by blocks of 64 consecutive serials


class TimedOutBids:
    """Holds up to `limit` bids, evicting the oldest batch first."""

    def __init__(self, limit: int) -> None:
        self._max_bid_count, self._bid_count = limit, 0
        self._batches: deque[tuple[PendingBatch, set[int]]] = deque()
        self._batches_by_block: dict[int, list[PendingBatch]] = {}
        self._skipped_batches: dict[PendingQueueKey, deque[PendingBatch]] = {}
        self._requeued_batches: dict[PendingQueueKey, deque[PendingBatch]] = {}

    def add(self, batch: PendingBatch, serials: Iterable[int], was_skipped: bool) -> None:
        """Retain `batch` for lookups of `serials`. `was_skipped` means that an outage excluded it from training."""
        blocks = {serial >> _SERIAL_BLOCK_BITS for serial in serials}
        self._batches.append((batch, blocks))
        self._bid_count += batch.bid_count
        for block in blocks:
            self._batches_by_block.setdefault(block, []).append(batch)
        if was_skipped:
            self._skipped_batches.setdefault(get_queue_key(batch), deque()).append(batch)
        while self._bid_count > self._max_bid_count:
            self._drop_oldest_batch()

    def find_bid(self, payload: bytes, serial: int) -> tuple[PendingBatch, BidEvent] | None:
        for batch in self._batches_by_block.get(serial >> _SERIAL_BLOCK_BITS, ()):
            if payload in batch.encoded_bids:
                return next(((batch, bid) for bid in decode_bids(batch.encoded_bids) if bid.payload == payload), None)
        return None

    def requeue_skipped_batches(self, first_batch: PendingBatch) -> None:
        """Requeue `first_batch` and all later skipped batches of its queue: a late win has disproved the outage."""
        queue, batches = self._skipped_batches.get(get_queue_key(first_batch), deque()), []
        while queue and queue[-1].sequence >= first_batch.sequence:
            batches.append(queue.pop())
        self._requeued_batches.setdefault(get_queue_key(first_batch), deque()).extendleft(batches)

    def pop_due_batches(self, now: float, get_timeout: Callable[[PendingQueueKey], float]) -> Iterator[PendingBatch]:
        """Remove and yield the requeued batches whose timeout, in seconds from `get_timeout`, has elapsed."""
        for key, queue in self._requeued_batches.items():
            while queue and queue[0].due_time - key.timeout_seconds + get_timeout(key) <= now:
                yield queue.popleft()

    def prune_expired(self, cutoffs: Sequence[float]) -> None:
        """Drop the oldest batches while they were due before `cutoffs`, a journal time for each delay class."""
        while self._batches and self._batches[0][0].due_time < cutoffs[self._batches[0][0].delay_class]:
            self._drop_oldest_batch()

    def _drop_oldest_batch(self) -> None:
        batch, blocks = self._batches.popleft()
        self._bid_count -= batch.bid_count
        for block in blocks:
            del self._batches_by_block[block][0]
            if not self._batches_by_block[block]:
                del self._batches_by_block[block]
        if (queue := self._skipped_batches.get(get_queue_key(batch))) and queue[0] is batch:
            queue.popleft()
