"""An open-addressing hash table of NumPy records with integer keys, for kernels.

Kernels cannot allocate, so Python must reserve capacity before a kernel inserts rows.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bidshade.core.jit import compile_cached, kernel
from bidshade.core.rng import splitmix64_mix

MISSING_ROW = -1


class HashTableArrays(NamedTuple):
    """The state of a RecordHashTable, as kernels take it."""

    rows: NDArray[Any]  # records with a `key` field, in insertion order
    slots: NDArray[np.int32]  # a row index plus 1, or 0 if empty; searched by linear probing
    row_count: NDArray[np.int64]  # one element


class RecordHashTable:
    """Owns a table's arrays, and reallocates them when it grows."""

    def __init__(self, rows: NDArray[Any], spare_count: int = 0) -> None:
        self.replace_rows(rows, spare_count)

    @property
    def rows(self) -> NDArray[Any]:
        return self.arrays.rows[: self._row_count[0]]

    def replace_rows(self, rows: NDArray[Any], spare_count: int = 0) -> None:
        """Rebuild the table from `rows`, whose keys must be unique, with capacity for `spare_count` more."""
        self._capacity = 1 << (len(rows) + spare_count).bit_length()
        slots = np.zeros(2 * self._capacity, np.int32)
        self.arrays = HashTableArrays(np.zeros(self._capacity, rows.dtype), slots, np.array([len(rows)], np.int64))
        self.arrays.rows[: len(rows)], self._row_count = rows, self.arrays.row_count.data
        _build_index(slots, rows["key"].copy())

    def reserve_capacity(self, count: int) -> None:
        if self._row_count[0] + count > self._capacity:
            self.replace_rows(self.rows, count)


@kernel
def find_row(table: HashTableArrays, key: int) -> int:
    """Return the index of the row with `key`, or MISSING_ROW."""
    return table.slots[_find_slot(table, key)] - 1


@kernel
def get_or_create_row(table: HashTableArrays, key: int) -> int:
    """Return the index of the row with `key`, first inserting a zeroed row if there is none."""
    slot = _find_slot(table, key)
    if not table.slots[slot]:
        table.rows[table.row_count[0]].key = key
        table.row_count[0] += 1
        table.slots[slot] = table.row_count[0]
    return table.slots[slot] - 1


@kernel
def _compute_first_slot(slots: NDArray[np.int32], key: int) -> int:
    return int(np.int64(splitmix64_mix(np.uint64(key)))) & (len(slots) - 1)


@kernel
def _find_slot(table: HashTableArrays, key: int) -> int:
    slot = _compute_first_slot(table.slots, key)
    while table.slots[slot] and table.rows[table.slots[slot] - 1].key != key:
        slot = (slot + 1) & (len(table.slots) - 1)
    return slot


@compile_cached
def _build_index(slots: NDArray[np.int32], keys: NDArray[np.int64]) -> None:
    for row in range(len(keys)):
        slot = _compute_first_slot(slots, keys[row])
        while slots[slot]:
            slot = (slot + 1) & (len(slots) - 1)
        slots[slot] = row + 1
