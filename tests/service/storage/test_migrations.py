"""Migration of old records that are absent from the release archives, which tests/stored/ covers."""

import numpy as np

from bidshade.service.ids import EPOCH_SHIFT, SERIES_SHIFT
from bidshade.service.learning.bid_columns import BidColumns
from bidshade.service.learning.pending_bids import decode_bids
from bidshade.service.storage.migrations import migrate_batch, migrate_checkpoint
from bidshade.service.storage.records import PendingBatch, decode, decode_batch, encode, pack_payload
from bidshade.service.storage.summary import decode_summary

FIRST_SERIAL = 2 << EPOCH_SHIFT
BID_EVENT_1 = [0, pack_payload(FIRST_SERIAL, 1_000, 120.0, 200.0, 2.5, 0, 1, 1, 1), "", "", None, 1.2, 0, 0.0]


def create_checkpoint_1():
    state_flags = np.zeros(4_096, np.uint16)
    state_flags[7] = 0x8005
    records = {
        "summary": {"results": {"days": {}, "placements": {}}, "health": [], "counts": {}, "pending": 0},
        "purse": {},
        "private/progress": {"now": 2_000.0, "forgotten_before": 1_500.5, "runs": {2: [9, 2_000.0]}},
        f"private/facts/{FIRST_SERIAL // 4_096 + 1}": [1_900, state_flags.tobytes()],
    }
    return {key: encode(record) for key, record in records.items()}


def test_format_1_bids_that_were_pruned_by_time_stay_pruned():
    state = create_checkpoint_1()
    migrate_checkpoint(state)
    summary = decode_summary(state["summary"])
    assert summary.is_pruned(FIRST_SERIAL + 7, 1_500)
    assert not summary.is_pruned(FIRST_SERIAL + 7, 1_501)
    assert not summary.is_pruned(FIRST_SERIAL + (1 << SERIES_SHIFT), 1_500)
    assert BidColumns(state).get_state_flags(FIRST_SERIAL + 4_096 + 7) == 0x8005


def test_migration_is_idempotent_after_commit():
    state = create_checkpoint_1()
    committed_state = create_checkpoint_1() | migrate_checkpoint(state)
    assert committed_state.pop("purse") is None
    assert migrate_checkpoint(committed_state) == {}


def test_format_1_batch_gets_store_time_and_reserves_full_cost():
    batch = migrate_batch(decode_batch(encode([2, 1, [BID_EVENT_1], {}, False])), 1_001.0)
    assert (batch.send_time, batch.events[0].reserved_ticks) == (1_001.0, 300)


def test_format_1_bid_pending_in_format_2_is_decodable():
    bids = encode([[*BID_EVENT_1, True, None, 0.0, "", 0.0, 0.0, ""]])
    state = {
        "private/progress": encode({"forgotten_before": 0.0}),
        "private/pending/1": encode([PendingBatch(1, 1.0, 1_001.0, 1, bids)]),
    }
    migrate_checkpoint(state)
    (batch,) = decode(state["private/pending/1"], type=list[PendingBatch])
    assert [bid.payload for bid in decode_bids(batch.encoded_bids)] == [BID_EVENT_1[1]]
