"""The layout of a snapshot file, which docs/formats.md specifies. Python and the native loader share these kernels."""

import hashlib
from typing import Any

import numpy as np

from bidshade.core.jit import kernel
from bidshade.core.saved import FORMAT_VERSION
from bidshade.export.status import Status
from bidshade.shading.limits import KernelLimits
from bidshade.shading.policy import Policy
from bidshade.shading.runtime.arrays import create_constants_dtype, create_state_dtype
from bidshade.shading.table import TABLE_ENTRY, TABLE_HEADER

SNAPSHOT_FILE_NAME = "model.snapshot"
MAGIC = int.from_bytes(b"BIDSHADE", "little")
CHECKSUM_START = 16  # the CRC-32 covers the file from this offset on
_ALIGNMENT_BYTES = 64
_MAX_COUNT = 2**29  # for each size or count in the header, so that no section size overflows

SNAPSHOT_TABLE = np.dtype([(name, "<i8") for name in ("capacity", "row_count", "row_width", "chain_count")])
SNAPSHOT_HEADER = np.dtype(
    [
        ("magic", "<i8"), ("format_version", "<u4"), ("checksum", "<u4"), ("file_size", "<i8"), ("policy_id", "<i8"),
        ("model_version", "<u8"), ("random_state", "<u8"), ("tick_numerator", "<i8"), ("tick_denominator", "<i8"),
        *((name, "<i8") for name in ("metadata_size", "state_size", "constants_size", "campaign_count", "item_size")),
        ("tables", SNAPSHOT_TABLE, 2),
    ],
    align=True,
)  # fmt: skip
# Sorted by `key`, which is `budgeting.goals.hash_campaign_name` of the normalized name.
SNAPSHOT_CAMPAIGN = np.dtype(
    [("key", "<i8"), ("goal", "<i8"), *((name, "<f8") for name in ("goal_target", *KernelLimits._fields))], align=True
)
HEADER_SIZE, _CAMPAIGN_SIZE = SNAPSHOT_HEADER.itemsize, SNAPSHOT_CAMPAIGN.itemsize
_TABLE_HEADER_SIZE, _ENTRY_SIZE = TABLE_HEADER.itemsize, TABLE_ENTRY.itemsize

# The sections in file order. Each of the two tables has four, starting at `get_table_section`.
METADATA_SECTION, STATE_SECTION, CONSTANTS_SECTION, CAMPAIGNS_SECTION, _FIRST_TABLE_SECTION = range(5)
ROWS_SECTION, TABLE_HEADER_SECTION, ENTRIES_SECTION, CHAINS_SECTION, _TABLE_SECTION_COUNT = range(5)
SECTION_COUNT = _FIRST_TABLE_SECTION + 2 * _TABLE_SECTION_COUNT


def compute_policy_id(name: str, policy: Policy) -> int:
    """Return a hash of the policy's name and state layout. A reader serves only the ids that it computes itself."""
    layout = (
        name,
        create_state_dtype(policy).descr,
        create_constants_dtype(policy).descr,
        np.dtype(policy.row_type).str,
    )
    return int.from_bytes(hashlib.sha256(repr(layout).encode()).digest()[:7], "little")


@kernel
def get_table_section(table_index: int) -> int:
    return _FIRST_TABLE_SECTION + table_index * _TABLE_SECTION_COUNT


@kernel
def get_section_size(header: Any, section: int) -> int:
    """Return the size of a section in bytes, without its padding."""
    if section < _FIRST_TABLE_SECTION:
        sizes = (header.metadata_size, header.state_size, header.constants_size, header.campaign_count * _CAMPAIGN_SIZE)
        return sizes[section]
    table_index, kind = divmod(section - _FIRST_TABLE_SECTION, _TABLE_SECTION_COUNT)
    table = header.tables[table_index]
    rows_size = table["row_count"] * table["row_width"] * header.item_size
    return (rows_size, _TABLE_HEADER_SIZE, table["row_count"] * _ENTRY_SIZE, table["chain_count"] * 4)[kind]


@kernel
def get_section_offset(header: Any, section: int) -> int:
    """Return the offset of a section in the file. That of SECTION_COUNT is the file's size."""
    offset = HEADER_SIZE + -HEADER_SIZE % _ALIGNMENT_BYTES
    for earlier_section in range(section):
        size = get_section_size(header, earlier_section)
        offset += size + -size % _ALIGNMENT_BYTES
    return offset


@kernel
def validate_header(header: Any, file_size: int) -> Status:
    """Check that every section lies within a file of `file_size` bytes. `header` is zero-padded if that is shorter."""
    if header.magic != MAGIC:
        return Status.NOT_A_SNAPSHOT
    if file_size >= CHECKSUM_START and header.format_version != FORMAT_VERSION:
        return Status.UNSUPPORTED_VERSION
    if file_size < max(header.file_size, HEADER_SIZE):
        return Status.TRUNCATED_SNAPSHOT
    is_valid = header.tick_numerator > 0 and header.tick_denominator > 0 and 0 < header.item_size <= 8
    for count in (header.metadata_size, header.state_size, header.constants_size, header.campaign_count):
        is_valid &= 0 <= count <= _MAX_COUNT
    for table_index in range(2):
        table = header.tables[table_index]
        is_valid &= 1 <= table["row_count"] <= min(table["capacity"], _MAX_COUNT)
        is_valid &= 0 <= table["row_width"] <= _MAX_COUNT and 1 <= table["chain_count"] <= 4 * _MAX_COUNT
    if is_valid and file_size == header.file_size == get_section_offset(header, SECTION_COUNT):
        return Status.OK
    return Status.CORRUPT_SNAPSHOT
