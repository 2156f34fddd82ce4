"""A fixed-capacity hash table of rows. When it is full, the least frequently used row of a small sample is evicted."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidshade.core.jit import kernel
from bidshade.core.memory import prefetch
from bidshade.shading.policy import Model, RowTable

# Row 0 has no key and stays zero. It is the result of a failed lookup, and it terminates every hash chain.
NULL_ROW = 0

# Both dtypes are part of the saved format, where fields are matched by position.
# `clock` counts learned outcomes, `last_update` is its value at a row's last write, and `cache_age` is the initial
# `use_count` of a new row.
TABLE_HEADER = np.dtype([("row_count", "i8"), ("clock", "i8"), ("eviction_cursor", "i8"), ("cache_age", "i8")])
TABLE_ENTRY = np.dtype([("key", "u8"), ("next_row", "i8"), ("use_count", "i8"), ("last_update", "i8")])

_EVICTION_SAMPLE_SIZE = 8


@kernel
def find(model: Model | RowTable, key: np.uint64) -> int:
    """Look up the row of `key`, for reading.

    Parameters
    ----------
    model : Model or RowTable
        The model, for its main table, or `model.curves`.
    key : numpy.uint64
        A nonzero hash key, such as `auction.placement`.

    Returns
    -------
    int
        An index into `model.rows`. An unknown key gives NULL_ROW, which is all zeros and must not be written.
    """
    row = int(model.chains[_get_chain_index(model.chains, key)])
    while row != NULL_ROW and model.entries[row].key != key:
        row = model.entries[row].next_row
    return row


@kernel
def prefetch_chain(model: Model | RowTable, key: np.uint64) -> None:
    prefetch(model.chains, np.int64(_get_chain_index(model.chains, key)))


@kernel
def get_chain_head(model: Model | RowTable, key: np.uint64) -> int:
    """Return the first row of the hash chain of `key`, which is nearly always its row, and prefetch its entry."""
    row = int(model.chains[_get_chain_index(model.chains, key)])
    prefetch(model.entries, row)
    return row


@kernel
def claim(model: Model | RowTable, key: np.uint64) -> int:
    """Get or create the row of `key`, for writing. Call it only while learning.

    If the table is full, a rarely used row is evicted, but never one that was claimed for the current outcome.

    Parameters
    ----------
    model : Model or RowTable
        The model, for its main table, or `model.curves`.
    key : numpy.uint64
        A nonzero hash key, such as `auction.placement`.

    Returns
    -------
    int
        An index into `model.rows`. A new row is all zeros.
    """
    row = find(model, key)
    if row == NULL_ROW:
        row = _allocate_row(model)
        set_row_key(model.entries, model.chains, row, key)
        model.entries[row].use_count = model.table.cache_age
    mark_row_used(model, row)
    return row


@kernel
def mark_row_used(model: Model | RowTable, row: int) -> None:
    """Count a write to `row`, which also protects it from eviction until the table's clock advances."""
    model.entries[row].use_count += 1
    model.entries[row].last_update = model.table.clock


@kernel
def set_row_key(entries: NDArray[Any], chains: NDArray[np.int32], row: int, key: np.uint64) -> None:
    """Move `row` from the hash chain of its current key to that of `key`. Key 0 means no chain."""
    entry = entries[row]
    if entry.key:
        chain = _get_chain_index(chains, entry.key)
        previous_row = np.int64(chains[chain])
        if previous_row == row:
            chains[chain] = entry.next_row
        else:
            while entries[previous_row].next_row != row:
                previous_row = entries[previous_row].next_row
            entries[previous_row].next_row = entry.next_row
    entry.key = key
    if key:
        chain = _get_chain_index(chains, key)
        entry.next_row = chains[chain]
        chains[chain] = row


@kernel
def _get_chain_index(chains: NDArray[np.int32], key: np.uint64) -> np.uint64:
    return (key >> np.uint64(20)) & np.uint64(len(chains) - 1)


@kernel
def _allocate_row(model: Model | RowTable) -> int:
    """Return a zeroed row: an unused one if any is left, otherwise an evicted one."""
    table = model.table
    if table.row_count < len(model.entries):
        table.row_count += 1
        return table.row_count - 1
    victim, sample_count = NULL_ROW, 0
    while victim == NULL_ROW or sample_count < _EVICTION_SAMPLE_SIZE:
        table.eviction_cursor = table.eviction_cursor + 1 if table.eviction_cursor + 1 < table.row_count else 1
        entry = model.entries[table.eviction_cursor]
        if entry.last_update != table.clock and (
            victim == NULL_ROW or entry.use_count < model.entries[victim].use_count
        ):
            victim = table.eviction_cursor
        sample_count += 1
    # LFU with dynamic aging: new rows start at `cache_age` uses, which rises, so formerly frequent keys are evicted.
    table.cache_age += model.entries[victim].use_count > table.cache_age + 1
    values = model.rows[victim]
    for column in range(len(values)):
        values[column] = 0
    return victim
