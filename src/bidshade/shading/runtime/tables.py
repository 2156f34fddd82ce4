"""Allocation, saving and loading of a policy's tables. The operating system commits their memory on first use."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidshade.core.errors import InputError
from bidshade.core.jit import compile_cached, slicing_kernel
from bidshade.core.memory import view_memory
from bidshade.core.saved import validate_field, validate_finite
from bidshade.shading.policy import Policy, RowTable
from bidshade.shading.table import TABLE_ENTRY, TABLE_HEADER, set_row_key

TABLE_PREFIXES = ("", "curves.")  # prefixes of the saved array names of the main table and the curve table
TABLE_LAYOUT_SIZE = 7  # the length of `TableArrays.get_layout()`
# Together these guarantee more rows than one auction can claim, so eviction always finds a victim.
_MIN_ROW_COUNT, _MIN_TABLE_BYTES = 64, 2**16
_CACHE_LINE_BYTES = 64
_CHAIN_BYTES = 16  # the maximum size of `chains` per row


class TableArrays:
    """The arrays that back one RowTable of `capacity` rows with `width` values each."""

    def __init__(self, prefix: str, capacity: int, width: int, row_type: type) -> None:
        self.prefix = prefix
        self.rows = create_aligned_zeros(capacity * width, row_type).reshape(capacity, width)
        self.header = np.zeros(1, TABLE_HEADER)
        self.header["row_count"] = 1
        self.entries = np.zeros(capacity, TABLE_ENTRY)
        self.chains = np.zeros(2 << capacity.bit_length(), np.int32)

    @property
    def row_count(self) -> int:
        return int(self.header["row_count"][0])

    def get_layout(self) -> tuple[int, ...]:
        """Return the addresses and sizes that `view_table` reads."""
        arrays = (self.rows, self.header, self.entries, self.chains)
        return (*(array.ctypes.data for array in arrays), *self.rows.shape, len(self.chains))

    def copy_rows(self) -> dict[str, NDArray[Any]]:
        count = self.row_count
        return {f"{self.prefix}entries": self.entries[:count].copy(), f"{self.prefix}rows": self.rows[:count].copy()}

    def load_header(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        name = f"{self.prefix}table"
        header = arrays[name].astype(TABLE_HEADER, casting="safe")
        validate_field(name, header, "row_count", 1, len(self.entries))
        validate_field(name, header, "eviction_cursor", 0, header["row_count"] - 1)
        self.header[:] = header

    def load_rows(self, first_row: int, entries: NDArray[Any], rows: NDArray[Any]) -> None:
        """Overwrite consecutive rows from `first_row` on, and update the hash chains."""
        target = self.rows[first_row : first_row + len(entries)]
        if target.shape != rows.shape:
            raise ValueError(f"array '{self.prefix}rows' has shape {rows.shape}, expected {target.shape}")
        target[:] = rows
        _load_entries(self.entries, self.chains, first_row, entries.astype(TABLE_ENTRY, casting="safe"))

    def validate_rows(self) -> None:
        """Raise ValueError for a non-finite number, a key in row 0, or a `last_update` after the table's clock."""
        name = f"{self.prefix}entries"
        validate_finite(f"{self.prefix}rows", self.rows[: self.row_count])
        validate_field(name, self.entries[:1], "key", 0, 0)
        validate_field(name, self.entries[: self.row_count], "last_update", 0, self.header["clock"])


def create_tables(policy: Policy, row_width: int, memory_mb: float) -> list[TableArrays]:
    """Allocate the main table and the curve table. `memory_mb` is split equally among those with a nonzero width."""
    widths = (row_width, policy.curve_width)
    row_bytes = [width * np.dtype(policy.row_type).itemsize + TABLE_ENTRY.itemsize + _CHAIN_BYTES for width in widths]
    table_count = sum(map(bool, widths))
    min_bytes = table_count * max(_MIN_ROW_COUNT * row_bytes[0], _MIN_TABLE_BYTES)
    if memory_mb * 2**20 < min_bytes:
        raise InputError(f"memory_mb must be at least {min_bytes // 2**20 + 1} for these parameters, got {memory_mb:g}")
    try:
        return [
            TableArrays(prefix, int(memory_mb * 2**20 / table_count / size) if width else 1, width, policy.row_type)
            for prefix, width, size in zip(TABLE_PREFIXES, widths, row_bytes, strict=True)
        ]
    except MemoryError:
        raise InputError(f"memory_mb exceeds what this machine can allocate, got {memory_mb:.0f}") from None


def create_aligned_zeros(count: int, dtype: Any) -> NDArray[Any]:
    byte_count = count * np.dtype(dtype).itemsize
    block = np.zeros(byte_count + _CACHE_LINE_BYTES, np.uint8)
    offset = -block.ctypes.data % _CACHE_LINE_BYTES
    return block[offset : offset + byte_count].view(dtype)


@slicing_kernel
def view_table(layout: NDArray[np.int64], start: int, row_type: Any) -> RowTable:
    """Return the RowTable described by the `TableArrays.get_layout()` values at `layout[start:]`."""
    capacity = layout[start + 4]
    return RowTable(
        view_memory(layout[start], (capacity, layout[start + 5]), row_type),
        view_memory(layout[start + 1], (1,), TABLE_HEADER)[0],
        view_memory(layout[start + 2], (capacity,), TABLE_ENTRY),
        view_memory(layout[start + 3], (layout[start + 6],), np.int32),
    )


@compile_cached
def _load_entries(entries: Any, chains: Any, first_row: int, new_entries: Any) -> None:
    for offset in range(len(new_entries)):
        entry, new_entry = entries[first_row + offset], new_entries[offset]
        if entry.key != new_entry.key:
            set_row_key(entries, chains, first_row + offset, new_entry.key)
        entry.use_count, entry.last_update = new_entry.use_count, new_entry.last_update
