"""Columnar storage of 32-bit values for each recent bid, indexed by serial.

A process allocates serials consecutively, so they fill fixed-size chunks, and a chunk is dropped when its newest bid
expires. Each column has separate chunks, which are allocated at the first nonzero write.
"""

import ctypes
import mmap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bidshade.core.jit import compile_monomorphic, kernel
from bidshade.core.memory import view_memory
from bidshade.service.ids import extract_delay_class
from bidshade.service.learning.hash_table import (
    MISSING_ROW,
    HashTableArrays,
    RecordHashTable,
    find_row,
    get_or_create_row,
)
from bidshade.service.storage.records import BID_COLUMN_PREFIXES, SerialChunk, decode, encode
from bidshade.service.storage.store import StateChanges, select_by_prefix

# The submitted and quantity columns are 0 where the bid token's value applies, and the paid column is 0 where the
# submitted price applies.
(
    FLAGS_COLUMN, MIN_TO_WIN_COLUMN, PAID_COLUMN, QUANTITY_COLUMN, CTR_COLUMN, UNBUDGETED_INDEX_COLUMN,
    SUBMITTED_COLUMN,
) = range(len(BID_COLUMN_PREFIXES))  # fmt: skip
_CHUNK_BITS, _COLUMN_BITS = 12, 3
_CHUNK_LENGTH, _MAX_COLUMN_COUNT = 1 << _CHUNK_BITS, 1 << _COLUMN_BITS
_CHUNK_BYTES = 4 * _CHUNK_LENGTH  # the state flags are uint32, and the other columns float32
_CHUNKS_PER_MAPPING = 256
# The two times are as in SerialChunk. `is_dirty` is set if the chunk has changed since the last checkpoint.
_CHUNK_DTYPE = np.dtype(
    [("key", int), ("address", int), ("max_bid_time", int), ("update_time", float), ("is_dirty", int)], align=True
)


class ChunkArrays(NamedTuple):
    """The state of BidColumns, as kernels take it."""

    table: HashTableArrays
    free_list: NDArray[np.int64]  # the number of free chunks, followed by their addresses


class BidColumns:
    """Owns the chunks' memory, and loads, checkpoints and prunes them."""

    def __init__(self, records: Mapping[str, bytes]) -> None:
        self._mappings: list[NDArray[np.uint8]] = []
        self._free_list, self._dropped_keys = np.zeros(1, np.int64), set[int]()
        self._table = RecordHashTable(np.zeros(0, _CHUNK_DTYPE))
        blobs = {
            int(name) << _COLUMN_BITS | column: blob
            for column, prefix in enumerate(BID_COLUMN_PREFIXES)
            for name, blob in select_by_prefix(records, prefix).items()
        }
        self.reserve_capacity(len(blobs))
        rows = np.zeros(len(blobs), _CHUNK_DTYPE)
        for row, (key, blob) in enumerate(blobs.items()):
            chunk, address = decode(blob, type=SerialChunk), self._free_list[self._free_list[0]]
            self._free_list[0] -= 1
            _view_cells(address)[:] = np.frombuffer(chunk.cell_bytes, np.uint32)
            rows[row] = key, address, chunk.max_bid_time, chunk.update_time, False
        self._table.replace_rows(rows)

    def reserve_capacity(self, chunk_count: int) -> ChunkArrays:
        """Return arrays in which a kernel can allocate up to `chunk_count` more chunks."""
        self._table.reserve_capacity(chunk_count)
        if self._free_list[0] < chunk_count:
            # An anonymous mapping uses memory only for the pages written, whereas NumPy would request huge pages.
            byte_count = max(chunk_count, _CHUNKS_PER_MAPPING) * _CHUNK_BYTES
            self._mappings.append(np.frombuffer(mmap.mmap(-1, byte_count, access=mmap.ACCESS_COPY), np.uint8))
            self._release_chunks(self._mappings[-1].ctypes.data + np.arange(0, byte_count, _CHUNK_BYTES))
        return ChunkArrays(self._table.arrays, self._free_list)

    def get_state_flags(self, serial: int) -> int:
        return _get_state_flags(self.reserve_capacity(0), serial)

    def set_state_flags(self, serial: int, timestamp: int, flags: int) -> None:
        _set_state_flags(self.reserve_capacity(1), serial, timestamp, flags)

    def find_expired_chunks(self, update_cutoffs: Sequence[float], bid_cutoffs: Sequence[float]) -> dict[int, int]:
        """Return the last serial of each expired chunk of state flags, mapped to the chunk's latest bid timestamp.

        A chunk has expired if its last update precedes `update_cutoffs` (journal time) and its latest bid precedes
        `bid_cutoffs` (wall time). Both are indexed by delay class.
        """
        rows = self._table.rows
        serials = _get_chunk_indices(rows) << _CHUNK_BITS | _CHUNK_LENGTH - 1
        delay_classes = extract_delay_class(serials)
        is_expired = _compute_idle_mask(rows, FLAGS_COLUMN, np.take(update_cutoffs, delay_classes))
        is_expired &= rows["max_bid_time"] < np.take(bid_cutoffs, delay_classes)
        return dict(zip(serials[is_expired].tolist(), rows["max_bid_time"][is_expired].tolist(), strict=True))

    def drop_chunks(self, serials: Sequence[int], min_to_win_cutoff: float) -> None:
        """Drop every column's chunks for `serials`, and min-to-win chunks last updated before `min_to_win_cutoff`."""
        rows = self._table.rows
        is_dropped = np.isin(_get_chunk_indices(rows), np.array(serials, np.int64) >> _CHUNK_BITS)
        is_dropped |= _compute_idle_mask(rows, MIN_TO_WIN_COLUMN, min_to_win_cutoff)
        if is_dropped.any():
            for address in rows["address"][is_dropped]:
                _view_cells(address)[:] = 0
            self._release_chunks(rows["address"][is_dropped])
            self._dropped_keys.update(rows["key"][is_dropped].tolist())
            self._table.replace_rows(rows[~is_dropped])

    def collect_changes(self, now: float) -> StateChanges:
        rows = self._table.rows
        changes: StateChanges = dict.fromkeys(map(_format_store_key, self._dropped_keys))
        dirty_indices, self._dropped_keys = np.flatnonzero(rows["is_dirty"]), set()
        rows["update_time"][dirty_indices], rows["is_dirty"][dirty_indices] = now, False
        for key, address, bid_time, *_ in rows[dirty_indices].tolist():
            changes[_format_store_key(key)] = encode(
                SerialChunk(bid_time, ctypes.string_at(address, _CHUNK_BYTES), now)
            )
        return changes

    def _release_chunks(self, addresses: NDArray[np.int64]) -> None:
        self._free_list = np.concatenate((self._free_list[: self._free_list[0] + 1], addresses))
        self._free_list[0] += len(addresses)


def _view_cells(address: int) -> NDArray[np.uint32]:
    return np.ctypeslib.as_array((ctypes.c_uint32 * _CHUNK_LENGTH).from_address(int(address)))


def _format_store_key(key: int) -> str:
    return f"{BID_COLUMN_PREFIXES[key % _MAX_COLUMN_COUNT]}{key >> _COLUMN_BITS}"


def _get_chunk_indices(rows: NDArray[Any]) -> NDArray[np.int64]:
    return rows["key"] >> _COLUMN_BITS


def _compute_idle_mask(rows: NDArray[Any], column: int, cutoff: Any) -> NDArray[np.bool_]:
    """Return a mask of the chunks of `column` that are checkpointed and were last updated before `cutoff`."""
    return (rows["key"] % _MAX_COLUMN_COUNT == column) & (rows["is_dirty"] == 0) & (rows["update_time"] < cutoff)


@kernel
def _compute_chunk_key(column: int, serial: int) -> int:
    return serial >> _CHUNK_BITS << _COLUMN_BITS | column


@kernel
def read_cell(chunks: ChunkArrays, column: int, serial: int) -> float:
    row = find_row(chunks.table, _compute_chunk_key(column, serial))
    if row == MISSING_ROW:
        return 0.0
    address, cell = chunks.table.rows[row].address, serial % _CHUNK_LENGTH
    if column == FLAGS_COLUMN:
        return np.float64(view_memory(address, (_CHUNK_LENGTH,), np.uint32)[cell])
    return np.float64(view_memory(address, (_CHUNK_LENGTH,), np.float32)[cell])


@kernel
def write_cell(chunks: ChunkArrays, column: int, serial: int, timestamp: int, value: float) -> None:
    """Store `value` in `column` for the bid with this `serial` and `timestamp`."""
    if not value and not read_cell(chunks, column, serial):
        return
    chunk = chunks.table.rows[get_or_create_row(chunks.table, _compute_chunk_key(column, serial))]
    if not chunk.address:
        chunk.address = chunks.free_list[chunks.free_list[0]]
        chunks.free_list[0] -= 1
    chunk.max_bid_time, chunk.is_dirty = max(chunk.max_bid_time, timestamp), True
    if column == FLAGS_COLUMN:
        view_memory(chunk.address, (_CHUNK_LENGTH,), np.uint32)[serial % _CHUNK_LENGTH] = value
    else:
        view_memory(chunk.address, (_CHUNK_LENGTH,), np.float32)[serial % _CHUNK_LENGTH] = value


@kernel
def read_state_flags(chunks: ChunkArrays, serial: int) -> int:
    return int(read_cell(chunks, FLAGS_COLUMN, serial))


@compile_monomorphic
def _get_state_flags(chunks: ChunkArrays, serial: int) -> int:
    return read_state_flags(chunks, serial)


@compile_monomorphic
def _set_state_flags(chunks: ChunkArrays, serial: int, timestamp: int, flags: int) -> None:
    write_cell(chunks, FLAGS_COLUMN, serial, timestamp, float(flags))
