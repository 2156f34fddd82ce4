"""The native library's snapshot loader. It trusts no byte of a file before validating it."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from bidshade.core.jit import kernel
from bidshade.core.memory import view_memory
from bidshade.export.native.records import MODEL
from bidshade.export.snapshot_format import (
    CHAINS_SECTION,
    CHECKSUM_START,
    ENTRIES_SECTION,
    HEADER_SIZE,
    SNAPSHOT_FILE_NAME,
    SNAPSHOT_HEADER,
    get_section_offset,
    get_table_section,
    validate_header,
)
from bidshade.export.status import Status
from bidshade.shading.table import TABLE_ENTRY

_int, _long = types.int32, types.int64
# On both targets, pointers and the optional argument of the open functions are passed like integers.
_open = types.ExternalFunction("open", _int(_long, _int, _int))
_openat = types.ExternalFunction("openat", _int(_int, _long, _int, _int))
_close = types.ExternalFunction("close", _int(_int))
_lseek = types.ExternalFunction("lseek", _long(_int, _long, _int))
_pread = types.ExternalFunction("pread", _long(_int, _long, _long, _long))
_mmap = types.ExternalFunction("mmap", _long(_long, _long, _int, _int, _int, _long))
_madvise = types.ExternalFunction("madvise", _int(_long, _long, _int))
_mprotect = types.ExternalFunction("mprotect", _int(_long, _long, _int))
_munmap = types.ExternalFunction("munmap", _int(_long, _long))
# Linux's values, which are the same on x86-64 and aarch64. O_NONBLOCK keeps a FIFO from blocking the caller.
_OPEN_FLAGS = 0o2000000 | 0o4000  # O_RDONLY | O_CLOEXEC | O_NONBLOCK
_SEEK_END, _PROT_READ, _PROT_READ_WRITE, _MAP_PRIVATE_ANONYMOUS, _MADV_HUGEPAGE = 2, 1, 3, 0x22, 14
_FILE_NAME = np.frombuffer(SNAPSHOT_FILE_NAME.encode() + b"\0", np.uint8)
# For slicing-by-8: entry [k, byte] is the CRC register after `byte` and k zero bytes, starting from a register of 0.
_CRC_TABLES = np.array(
    [[zlib.crc32(bytes([byte, *[0] * k]), 0xFFFFFFFF) ^ 0xFFFFFFFF for byte in range(256)] for k in range(8)], np.uint32
)


@kernel
def view_header(address: int) -> Any:
    return view_memory(address, (1,), SNAPSHOT_HEADER)[0]


@kernel
def _compute_crc32(words: Any) -> int:
    """Return `zlib.crc32` of an int64 array."""
    register: Any = 0xFFFFFFFF
    for index in range(len(words)):
        word, register = words[index] ^ register, 0
        for position in range(8):
            register ^= np.int64(_CRC_TABLES[7 - position, word >> 8 * position & 0xFF])
    return register ^ 0xFFFFFFFF


@kernel
def _has_valid_chains(address: int, table_index: int) -> bool:
    """Return whether every lookup in a table stays within its rows and terminates."""
    header, section = view_header(address), get_table_section(table_index)
    row_count, chain_count = header.tables[table_index].row_count, header.tables[table_index].chain_count
    entries = view_memory(address + get_section_offset(header, section + ENTRIES_SECTION), (row_count,), TABLE_ENTRY)
    chains = view_memory(address + get_section_offset(header, section + CHAINS_SECTION), (chain_count,), np.int32)
    is_valid = chain_count & (chain_count - 1) == 0
    for index in range(chain_count):
        is_valid &= 0 <= chains[index] < row_count
    for row in range(1, row_count):
        is_valid &= 0 <= entries[row].next_row < row
    return is_valid


@kernel
def _read_range(descriptor: int, address: int, start: int, end: int) -> Status:
    """Read the file's bytes from `start` to `end` into the same offsets of the mapping at `address`."""
    while start < end:
        byte_count = _pread(descriptor, address + start, end - start, start)
        if byte_count <= 0:
            return Status.IO_ERROR if byte_count else Status.TRUNCATED_SNAPSHOT
        start += byte_count
    return Status.OK


@kernel
def _read_snapshot(descriptor: int, address: int, size: int) -> Status:
    """Read and validate a file of `size` bytes. The header is checked first, so a wrong file fails quickly."""
    status = _read_range(descriptor, address, 0, min(size, HEADER_SIZE))
    if status == Status.OK:
        status = validate_header(view_header(address), size)
    if status == Status.OK:
        status = _read_range(descriptor, address, HEADER_SIZE, size)
    if status != Status.OK:
        return status
    words = view_memory(address + CHECKSUM_START, ((size - CHECKSUM_START) // 8,), np.int64)
    if _compute_crc32(words) != view_header(address).checksum:
        return Status.CORRUPT_SNAPSHOT
    return Status.OK if _has_valid_chains(address, 0) and _has_valid_chains(address, 1) else Status.CORRUPT_SNAPSHOT


@kernel
def _open_snapshot_file(path: int) -> int:
    """Return a descriptor for the file at `path`, or for the snapshot in it if it is a directory, or -1."""
    descriptor = _open(path, _OPEN_FLAGS, 0)
    if descriptor < 0 or _pread(descriptor, _FILE_NAME.ctypes.data, 0, 0) == 0:  # reading a directory fails
        return descriptor
    file_descriptor = _openat(descriptor, _FILE_NAME.ctypes.data, _OPEN_FLAGS, 0)
    _close(descriptor)
    return file_descriptor


def create_open_function(policy_layouts: Any) -> Callable[[int, int], int]:
    """Return bidshade_open. Each row of `policy_layouts` has a policy's id, state, constants and item size."""

    def open_model(model_address: int, path: int) -> int:
        if not (model_address and path):
            return Status.INVALID_ARGUMENT.value
        descriptor = _open_snapshot_file(path)
        if descriptor < 0:
            return Status.IO_ERROR.value
        # Not a mapping of the file: truncating or overwriting that would crash every thread that bids from it.
        size, status = _lseek(descriptor, 0, _SEEK_END), Status.IO_ERROR
        mapped_size = max(size, HEADER_SIZE)
        address = -1 if size < 0 else _mmap(0, mapped_size, _PROT_READ_WRITE, _MAP_PRIVATE_ANONYMOUS, -1, 0)
        if address != -1:
            _madvise(address, mapped_size, _MADV_HUGEPAGE)  # a bid reads scattered rows, so TLB misses matter
            status = _read_snapshot(descriptor, address, size)
        _close(descriptor)
        if status == Status.OK:
            header, status = view_header(address), Status.UNKNOWN_POLICY
            for index in range(len(policy_layouts)):
                fields = (header.policy_id, header.state_size, header.constants_size, header.item_size)
                if fields == policy_layouts[index]:
                    _mprotect(address, size, _PROT_READ)
                    model = view_memory(model_address, (1,), MODEL)[0]
                    model.address, model.size, model.policy_index = address, size, index
                    return Status.OK.value
        if address != -1:
            _munmap(address, mapped_size)
        return status.value

    return open_model


def close_model(model_address: int) -> int:
    model = view_memory(model_address, (1,), MODEL)[0]
    if model_address and model.address:
        _munmap(model.address, model.size)
        model.address = 0
    return 0


def get_model_version(model_address: int) -> Any:
    model = view_memory(model_address, (1,), MODEL)[0]
    return np.int64(view_header(model.address).model_version if model_address and model.address else np.uint64(0))
