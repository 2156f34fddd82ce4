from hypothesis import given
from hypothesis import strategies as st

from bidshade.service.learning.pending_bids import PendingBidQueues, PendingQueueKey
from bidshade.service.storage.records import BidEvent

STEPS = st.lists(st.tuples(st.sampled_from([1.0, 3.0, 8.0]), st.sampled_from(["", "save", "restart"])), max_size=40)


def get_timeout(queue):
    return queue.timeout_seconds


@given(STEPS, st.integers(1, 12))
def test_restart_from_checkpoint_preserves_queues_and_leaves_no_stale_keys(steps, limit):
    reference, queues, state = PendingBidQueues(limit, {}), PendingBidQueues(limit, {}), {}
    for now, (timeout, action) in enumerate(steps):
        bids = [BidEvent(b"%d" % now, "", "", None, 1.0, 0, 0.0)]
        key = PendingQueueKey(timeout, 1, 0)
        assert queues.add(bids, key, now) == reference.add(bids, key, now)
        assert [*queues.pop_due_batches(now, get_timeout)] == [*reference.pop_due_batches(now, get_timeout)]
        if action:
            reference.collect_changes()
            state = {key: blob for key, blob in (state | queues.collect_changes()).items() if blob}
        if action == "restart":
            queues = PendingBidQueues(limit, state)
    assert [*queues.pop_due_batches(100, get_timeout)] == [*reference.pop_due_batches(100, get_timeout)]
    assert len([blob for blob in (state | queues.collect_changes()).values() if blob]) == 1
