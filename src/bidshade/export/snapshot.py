"""Writing a shader's snapshot, and reading one back as a model that only bids."""

import json
import os
import zlib
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bidshade.budgeting.budget import normalize_campaign_name
from bidshade.budgeting.goals import Goal, hash_campaign_name
from bidshade.core.errors import InputError
from bidshade.core.files import write_atomically
from bidshade.core.prices import Tick
from bidshade.core.saved import FORMAT_VERSION
from bidshade.core.spec import parse_policy_name
from bidshade.export import snapshot_format as layout
from bidshade.export.snapshot_format import SNAPSHOT_CAMPAIGN, SNAPSHOT_HEADER
from bidshade.export.status import STATUS_MESSAGES, Status
from bidshade.shading.limits import Limits
from bidshade.shading.policy import Policy, ignore_outcome
from bidshade.shading.registry import POLICIES
from bidshade.shading.runtime.arrays import ModelArrays, get_record
from bidshade.shading.runtime.campaigns import CampaignRegistry
from bidshade.shading.runtime.runner import BatchRunner, get_runner
from bidshade.shading.runtime.tables import TableArrays
from bidshade.shading.shader import Shader
from bidshade.shading.table import TABLE_ENTRY, TABLE_HEADER


class Snapshot(NamedTuple):
    policy: str  # the specification, with parameters
    runner: BatchRunner
    model_version: int
    checksum: int


def write_snapshot(shader: Shader, path: str | os.PathLike[str], model_version: int) -> None:
    """Atomically write everything that the shader's bids depend on, except its budgets and pending bids."""
    runner = get_runner(shader)
    with runner.lock:
        arrays, campaigns = runner.arrays, runner.campaigns
        metadata = {
            "policy": shader.policy,
            "parameters": shader.parameters,
            "memory_mb": shader.memory_mb,
            "goals": {
                name: campaign.budget.goal for name, campaign in campaigns.by_name.items() if campaign.budget.goal
            },
            "limits": {name: asdict(limits) for name, limits in campaigns.limits.items()},
        }
        sections = [np.frombuffer(json.dumps(metadata).encode(), np.uint8), arrays.policy_state, arrays.constants]
        sections.append(_build_campaign_table(campaigns))
        table_sizes = []
        for table in arrays.tables:
            compact = _compact_table(table)
            sections += (compact.rows, compact.header, compact.entries, compact.chains)
            table_sizes.append((len(table.entries), *compact.rows.shape, len(compact.chains)))
        fields = (
            layout.MAGIC, FORMAT_VERSION, 0, 0, layout.compute_policy_id(shader.name, arrays.policy), model_version,
            arrays.rng[0], *map(int, arrays.tick), *(section.nbytes for section in sections[:3]),
            len(sections[layout.CAMPAIGNS_SECTION]), arrays.tables[0].rows.itemsize, table_sizes,
        )  # fmt: skip
        headers = np.array([fields], SNAPSHOT_HEADER)
        header = get_record(headers)
        header.file_size = layout.get_section_offset(header, layout.SECTION_COUNT)
        content = np.zeros(header.file_size, np.uint8)
        for index, section in enumerate(sections):
            _view_section(content, header, index, np.uint8)[:] = section.reshape(-1).view(np.uint8)
    content[: layout.HEADER_SIZE] = headers.view(np.uint8)
    _view_header(content).checksum = zlib.crc32(content[layout.CHECKSUM_START :].data)
    with write_atomically(path) as temporary_path:
        content.tofile(temporary_path)


def find_snapshot(path: str | os.PathLike[str]) -> Path:
    """Return `path` if it is a file, or the snapshot in it if it is a directory."""
    return Path(path, layout.SNAPSHOT_FILE_NAME) if Path(path).is_dir() else Path(path)


def read_snapshot(path: Path) -> Snapshot:
    """Load a snapshot file. Raise InputError if it is invalid, and OSError if it cannot be read."""
    with path.open("rb") as file:
        header = _view_header(np.frombuffer(file.read(layout.HEADER_SIZE).ljust(layout.HEADER_SIZE, b"\0"), np.uint8))
        status = layout.validate_header(header, os.fstat(file.fileno()).st_size)
        if status == Status.OK:
            file.seek(0)
            content = np.fromfile(file, np.uint8)
            if zlib.crc32(content[layout.CHECKSUM_START :].data) != header.checksum:
                status = Status.CORRUPT_SNAPSHOT
    if status != Status.OK:
        raise InputError(f"cannot load {path}: {STATUS_MESSAGES[status]}")
    try:
        return _restore_snapshot(content, header)
    except (LookupError, TypeError, ValueError) as error:
        status = Status.CORRUPT_SNAPSHOT
        cause = error if isinstance(error, InputError) else f"{STATUS_MESSAGES[status]} ({error})"
        raise InputError(f"cannot load {path}: {cause}") from error


def _restore_snapshot(content: NDArray[np.uint8], header: Any) -> Snapshot:
    metadata = json.loads(_view_section(content, header, layout.METADATA_SECTION, np.uint8).tobytes())
    name = parse_policy_name(metadata["policy"])
    if name not in POLICIES or layout.compute_policy_id(name, POLICIES[name]) != header.policy_id:
        raise InputError(f"{STATUS_MESSAGES[Status.UNKNOWN_POLICY]}: {name!r}")
    tick, rng = Tick(float(header.tick_numerator), float(header.tick_denominator)), np.array([header.random_state])
    arrays = ModelArrays(_freeze_policy(POLICIES[name]), metadata["parameters"], tick, metadata["memory_mb"], rng)
    arrays.policy_state[:] = _view_section(content, header, layout.STATE_SECTION, arrays.policy_state.dtype)
    arrays.constants[:] = _view_section(content, header, layout.CONSTANTS_SECTION, arrays.constants.dtype)
    for index, table in enumerate(arrays.tables):
        first_section = layout.get_table_section(index)
        rows, table_header, entries = (
            _view_section(content, header, first_section + offset, dtype)
            for offset, dtype in enumerate((table.rows.dtype, TABLE_HEADER, TABLE_ENTRY))
        )
        table.load_header({f"{table.prefix}table": table_header})
        table.load_rows(0, entries, rows.reshape(len(entries), table.rows.shape[1]))
    arrays.validate_state()
    runner = BatchRunner(name, arrays)
    for campaign, goal in metadata["goals"].items():
        runner.campaigns.set_goal(campaign, goal)
    for campaign, fields in metadata["limits"].items():
        runner.campaigns.set_limits(campaign, Limits(**fields))
    return Snapshot(metadata["policy"], runner, int(header.model_version), int(header.checksum))


@cache
def _freeze_policy(policy: Policy) -> Policy:
    """Return `policy` without learning, so that the engine neither changes its state nor tracks its bids."""
    return replace(policy, learn=ignore_outcome, learn_unshaded=ignore_outcome, observe_no_bid=ignore_outcome)


def _build_campaign_table(campaigns: CampaignRegistry) -> NDArray[Any]:
    goals = {normalize_campaign_name(name): campaign.goal for name, campaign in campaigns.by_name.items()}
    names = {name for name, goal in goals.items() if goal.code} | campaigns.limits.keys()
    records = [(hash_campaign_name(name), *goals.get(name, Goal()), *campaigns.get_limits(name)) for name in names]
    return np.array(sorted(records), SNAPSHOT_CAMPAIGN)


def _compact_table(table: TableArrays) -> TableArrays:
    """Return a copy with no unused rows. Rows are inserted in order, so each hash chain has descending row indexes."""
    count = table.row_count
    compact = TableArrays(table.prefix, count, table.rows.shape[1], table.rows.dtype.type)
    compact.header[:] = table.header
    compact.load_rows(0, table.entries[:count], table.rows[:count])
    return compact


def _view_header(content: NDArray[np.uint8]) -> Any:
    return get_record(content[: layout.HEADER_SIZE].view(SNAPSHOT_HEADER))


def _view_section(content: NDArray[np.uint8], header: Any, section: int, dtype: Any) -> NDArray[Any]:
    offset = layout.get_section_offset(header, section)
    return content[offset : offset + layout.get_section_size(header, section)].view(dtype)
