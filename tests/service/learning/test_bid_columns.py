"""RecordHashTable and BidColumns, compared with a dict as the reference implementation."""

import random

import numpy as np

from bidshade.core.jit import compile_cached
from bidshade.feedback.delays import DELAY_CLASS_BOUNDS
from bidshade.service.learning.bid_columns import BidColumns
from bidshade.service.learning.hash_table import MISSING_ROW, RecordHashTable, find_row, get_or_create_row

ROW_DTYPE = np.dtype([("key", int), ("count", int)], align=True)


@compile_cached
def count_key(table, key):
    was_present = find_row(table, key) != MISSING_ROW
    table.rows[get_or_create_row(table, key)].count += 1
    return was_present


def test_hash_table_matches_dict_through_growth_and_removal():
    rng, table, expected = random.Random(0), RecordHashTable(np.zeros(0, ROW_DTYPE)), {}
    for step in range(3_000):
        key = rng.randrange(-200, 200) << rng.choice([0, 27, 54])
        table.reserve_capacity(1)
        assert count_key(table.arrays, key) == (key in expected)
        expected[key] = expected.get(key, 0) + 1
        if step % 700 == 0:
            table.replace_rows(table.rows[table.rows["count"] > 1])
            expected = {key: count for key, count in expected.items() if count > 1}
    assert dict(table.rows.tolist()) == expected


def test_state_flags_match_dict_through_pruning_and_restarts():
    rng, columns, expected, records = random.Random(0), BidColumns({}), {}, {}
    for now in range(1, 600):
        serials = [4_096 * now + rng.randrange(-4_000, 4_000) for _ in range(5)]
        for serial in serials:
            assert columns.get_state_flags(serial) == expected.get(serial, 0)
            expected[serial] = rng.randrange(1, 2**25)
            columns.set_state_flags(serial, now, expected[serial])
        records = {key: blob for key, blob in (records | columns.collect_changes(now)).items() if blob}
        if now % 50 == 0:
            cutoffs = [now - 20] * len(DELAY_CLASS_BOUNDS)
            expired_chunks = columns.find_expired_chunks(cutoffs, cutoffs)
            columns.drop_chunks([*expired_chunks], 0)
            expected = {serial: flags * (serial > max(expired_chunks)) for serial, flags in expected.items()}
        if now % 330 == 0:
            columns = BidColumns(records)
    assert {serial: columns.get_state_flags(serial) for serial in expected} == expected
    assert len(records) < 75
