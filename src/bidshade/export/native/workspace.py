"""A thread's workspace: its random state and scratch, and the layout that joins them to a shared snapshot."""

from typing import Any

import numpy as np

from bidshade.core.jit import kernel, outlined_kernel
from bidshade.core.memory import view_memory
from bidshade.export.native.loader import view_header
from bidshade.export.native.records import CACHE_LINE_BYTES, WORKSPACE, WORKSPACE_MAGIC
from bidshade.export.snapshot_format import (
    CAMPAIGNS_SECTION,
    CONSTANTS_SECTION,
    STATE_SECTION,
    get_section_offset,
    get_table_section,
)
from bidshade.shading.runtime.arrays import write_model_layout


@kernel
def view_workspace(address: int) -> Any:
    return view_memory(address + -address % CACHE_LINE_BYTES, (1,), WORKSPACE)[0]


@kernel
def get_address(array: Any) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


def init_workspace(address: int, seed: int) -> int:
    if address:
        workspace = view_workspace(address)
        workspace.magic, workspace.rng[0], workspace.model_address = WORKSPACE_MAGIC, seed, 0
    return 0


@kernel
def _get_table_layout(snapshot_address: int, table_index: int) -> tuple[int, ...]:
    """Return a table's `TableArrays.get_layout()`. It has the shader's capacity, but bids read only the used rows."""
    header, section = view_header(snapshot_address), get_table_section(table_index)
    table = header.tables[table_index]
    return (
        snapshot_address + get_section_offset(header, section),
        snapshot_address + get_section_offset(header, section + 1),
        snapshot_address + get_section_offset(header, section + 2),
        snapshot_address + get_section_offset(header, section + 3),
        table.capacity,
        table.row_width,
        table.chain_count,
    )


@outlined_kernel
def _rebind_workspace(workspace: Any, snapshot_address: int) -> None:
    header = view_header(snapshot_address)
    addresses = (
        snapshot_address + get_section_offset(header, STATE_SECTION),
        get_address(workspace.rng),
        get_address(workspace.scratch),
        get_address(workspace.feature_buffer),
        snapshot_address + get_section_offset(header, CONSTANTS_SECTION),
    )
    tables = _get_table_layout(snapshot_address, 0) + _get_table_layout(snapshot_address, 1)
    write_model_layout(workspace.layout, addresses, (header.tick_numerator, header.tick_denominator), tables)
    for index in range(len(workspace.scratch)):  # it caches values that depend on the model
        workspace.scratch[index] = 0
    workspace.campaigns_address = snapshot_address + get_section_offset(header, CAMPAIGNS_SECTION)
    workspace.bound_address = get_address(workspace.scratch)
    workspace.model_address, workspace.model_checksum = snapshot_address, header.checksum


@kernel
def bind_workspace(workspace: Any, snapshot_address: int) -> None:
    """Prepare `workspace` for a snapshot, unless it was last used with that one."""
    if (
        workspace.model_address != snapshot_address
        or workspace.model_checksum != view_header(snapshot_address).checksum  # a new snapshot can reuse an address
        or workspace.bound_address != get_address(workspace.scratch)  # the caller has copied the workspace
    ):
        _rebind_workspace(workspace, snapshot_address)
