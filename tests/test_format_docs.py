"""Check that the tables in docs/formats.md list the fields of every stored record, in their stored order."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest
from msgspec import Struct

from bidshade.budgeting import account, buckets, controller, periods, plan
from bidshade.budgeting.budget import Budget
from bidshade.export import snapshot_format
from bidshade.feedback import delays
from bidshade.routing import path_sums
from bidshade.service.config import RolloutRule
from bidshade.service.storage import records, summary
from bidshade.shading import table
from bidshade.shading.registry import POLICIES
from bidshade.shading.runtime import pending
from bidshade.shading.runtime.arrays import create_constants_dtype

PAGE_TEXT = (Path(__file__).parents[1] / "docs" / "formats.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^### ([^\n]+)\n(.*?)(?=^#|\Z)", PAGE_TEXT, re.MULTILINE | re.DOTALL))
# Every dtype and Struct that these modules define or import is stored, except for EXCLUDED_NAMES.
RECORD_MODULES = (
    account,
    buckets,
    controller,
    periods,
    plan,
    delays,
    path_sums,
    table,
    pending,
    records,
    summary,
    snapshot_format,
)
# Two base classes, and two Structs that are stored as PAYLOAD_DTYPE and AGGREGATES_DTYPE.
EXCLUDED_NAMES = {"Struct", "JournalEvent", "BidTokenPayload", "AuctionAggregates"}
RECORDS = {"RolloutRule": RolloutRule} | {
    name: member for module in RECORD_MODULES for name, member in vars(module).items() if name not in EXCLUDED_NAMES
}
DTYPES = {name: member for name, member in RECORDS.items() if isinstance(member, np.dtype)}
STRUCTS = {name: member for name, member in RECORDS.items() if isinstance(member, type) and issubclass(member, Struct)}


def get_section(name, heading_prefix=""):
    """Return the text of the one section whose heading starts with `heading_prefix` and has `name` in backticks."""
    headings = [heading for heading in SECTIONS if heading.startswith(heading_prefix) and f"`{name}`" in heading]
    assert len(headings) == 1, f"expected one heading for {name!r} in formats.md, got {headings}"
    return SECTIONS[headings[0]]


def parse_field_types(section):
    """Return (field name, type) for each row of the first table in `section`."""
    rows = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].splitlines()[2:]
    return [tuple(cell.strip(" `") for cell in row.split("|")[1:3]) for row in rows]


def parse_field_names(section):
    return [name for name, _ in parse_field_types(section)]


def format_field_type(dtype):
    """Return `dtype` in the page's notation, such as "f4[32, 256]" or "PERIOD[4]"."""
    base = dtype.base
    name = next(name for name in DTYPES if DTYPES[name] == base) if base.names else base.str[1:]
    return f"{name}{list(dtype.shape) or ''}"


def list_field_types(dtype):
    return [(name, format_field_type(dtype[name])) for name in dtype.names]


@pytest.mark.parametrize("name", DTYPES)
def test_dtype_fields_and_size_are_documented(name):
    section = get_section(name)
    assert parse_field_types(section) == list_field_types(DTYPES[name])
    assert f"A binary record of {DTYPES[name].itemsize:,} bytes." in section


@pytest.mark.parametrize("name", STRUCTS)
def test_struct_fields_and_encoding_are_documented(name):
    section, config = get_section(name), STRUCTS[name].__struct_config__
    assert parse_field_names(section) == list(STRUCTS[name].__struct_encode_fields__)
    assert f"A MessagePack {'array' if config.array_like else 'map'}" in section
    assert config.tag is None or f"the tag {config.tag}." in section


def test_budget_fields_are_documented():
    assert parse_field_names(get_section("Budget")) == [field.name for field in dataclasses.fields(Budget)]


@pytest.mark.parametrize("name", [name for name, policy in POLICIES.items() if policy.state_fields])
def test_policy_state_fields_are_documented(name):
    expected = list_field_types(np.dtype(list(POLICIES[name].state_fields)))
    assert parse_field_types(get_section(name, "State of")) == expected


@pytest.mark.parametrize("name", [name for name, policy in POLICIES.items() if policy.constants])
def test_policy_constants_are_documented(name):
    expected = list_field_types(create_constants_dtype(POLICIES[name]))
    assert parse_field_types(get_section(name, "Constants of")) == expected
