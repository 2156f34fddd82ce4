"""The C interface: agreement with Python, invalid input, and the loader under fuzzing."""

import ctypes
import errno
import math
import os
import random
import re
import shutil
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
from export.models import train_shader
from export.native_library import NativeScorer, build_library, to_pointer

import bidshade
from bidshade import InputError, Limits, Scorer, Shader
from bidshade.core.saved import FORMAT_VERSION
from bidshade.export import snapshot_format
from bidshade.export.native import records
from bidshade.export.snapshot import write_snapshot
from bidshade.export.status import STATUS_MESSAGES, Status
from bidshade.export.vectors import generate_requests, score_request
from bidshade.shading.limits import BINDING_LIMITS
from bidshade.shading.registry import POLICIES
from bidshade.shading.runtime.arrays import get_record

HEADER_PATH = Path(bidshade.__file__).parent / "export" / "templates" / "bidshade.h"


def save_snapshot(shader, directory, version=1):
    write_snapshot(shader, directory / "model.snapshot", version)
    return directory / "model.snapshot"


@pytest.fixture(scope="module")
def snapshot_path(tmp_path_factory):
    return save_snapshot(train_shader(auction_count=1_500), tmp_path_factory.mktemp("snapshot"))


@pytest.mark.parametrize("policy", POLICIES)
def test_native_results_equal_pythons_for_every_policy(policy, tmp_path):
    path = save_snapshot(train_shader(policy, 1_500), tmp_path)
    scorer, native = Scorer(path), NativeScorer(tmp_path)
    for request in generate_requests(scorer, 600):
        vector, result = score_request(scorer, request), native.bid(request)
        assert (result.status, result.model_version) == (Status.OK, 1)
        assert (result.price or None, BINDING_LIMITS[result.binding_limit]) == (
            vector["price"],
            vector["binding_limit"],
        )
        if "win_probability" in vector:
            assert native.predict_win_probability(request, result.price) == (Status.OK, vector["win_probability"])


def test_batch_equals_single_calls_and_continues_after_invalid_request(snapshot_path):
    requests = [request | {"seed": 0} for request in generate_requests(Scorer(snapshot_path), 200)]
    requests[5:7] = {"value": -1.0}, {"value": 1.0, "pace": -1.0}
    single = NativeScorer(snapshot_path)
    status, results = NativeScorer(snapshot_path).bid_batch(requests)
    assert status == Status.INVALID_VALUE
    assert results.tolist() == [single.bid(request).item() for request in requests]


def test_campaign_names_are_normalized_as_in_python(tmp_path):
    rng, shader = random.Random(0), Shader("unshaded")
    alphabet = "aZ9 \t\x1f\x85\xa0\u3000ßẞİΐﬃΣςÉ東🙂𐐀"
    names = ["x" * length for length in (63, 64, 65, 128, 1024)] + ["ΐ" * 512]
    names += ["".join(rng.choices(alphabet, k=rng.randrange(1, 70))) for _ in range(300)]
    for index, name in enumerate(names):
        shader.set_limits(name, Limits(max_bid=1 + index))
    native = NativeScorer(save_snapshot(shader, tmp_path))
    for name in names:
        assert native.bid({"value": 1e3, "campaign": name}).price == shader.bid(1e3, campaign=name).price < 1e3
    assert native.bid({"value": 1e3, "campaign": "unknown"}).price == 1e3


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        *(({"value": number}, "VALUE") for number in (math.nan, math.inf, -0.01, 1e11)),
        *(({"floor": number}, "FLOOR") for number in (math.nan, -1.0)),
        ({"current_bid": math.inf}, "CURRENT_BID"),
        ({"timestamp": 1.7e12}, "TIMESTAMP"),
        *(({"pace": number}, "PACE") for number in (math.nan, -1.0, 65.0)),
        *((limits, "LIMITS") for limits in ({"min_bid": 2.0, "max_bid": 1.0}, {"max_shade": 1.5}, {"max_bid": -1.0})),
        *(({"win_rate": number}, "WIN_RATE") for number in (0.0, 1.5)),
        *((goal, "GOAL") for goal in ({"goal": 6}, {"goal": -1}, {"goal": "roas"}, {"goal": 2, "goal_target": 2.0})),
        ({"auction": 3}, "AUCTION"),
        *(({"placement_length": length}, "PLACEMENT") for length in (3, -1)),
        *(({"campaign": name}, "CAMPAIGN") for name in ("x" * 1025, b"\xff", b"\xe6\x9d")),
        ({"feature_count": 2}, "FEATURES"),
        ({"features": {str(index): "x" for index in range(33)}}, "FEATURES"),
        ({"features": [("size", "1"), ("size", "2")]}, "FEATURES"),
        ({"features": {"size": "x" * (2**20 + 1)}}, "FEATURES"),
    ],
    ids=lambda parameter: str(parameter)[:40],
)
def test_invalid_request_returns_error_and_no_bid(snapshot_path, fields, status):
    result = NativeScorer(snapshot_path).bid({"value": 2.4} | fields)
    assert (Status(result.status), result.price) == (Status[f"INVALID_{status}"], 0)


def test_extreme_valid_requests_stay_within_floor_and_value(snapshot_path):
    native, rng = NativeScorer(snapshot_path), random.Random(0)
    numbers = (0.0, 5e-324, 1e-9, 0.005, 0.01, 2.4, 1e6, 1e10)
    for _ in range(5_000):
        request = {name: rng.choice(numbers) for name in ("value", "floor", "current_bid", "timestamp", "min_bid")}
        features = {
            str(index): rng.choice(("1e+37", "-1e+37", "9" * 500, "0.5", rng.randbytes(4))) for index in range(32)
        }
        result = native.bid(request | {"pace": rng.choice((0.0, 1e-9, 1.0, 64.0)), "features": features})
        assert result.status == Status.OK
        assert not result.price or request["floor"] <= result.price <= request["value"]


def test_unsupported_operations_and_invalid_handles_return_errors(tmp_path):
    native = NativeScorer(save_snapshot(Shader("unshaded"), tmp_path))
    assert native.predict_win_probability({"value": 2.4}, 1.0) == (Status.NO_WIN_CURVE, 0)
    assert native.bid({"value": 2.4, "win_rate": 0.5}).status == Status.INVALID_WIN_RATE
    assert native.bid({"value": 2.4, "goal": "roas", "goal_target": 2.0}).status == Status.INVALID_GOAL
    arrays = [native.model, native.workspace, native.encode_request({"value": 2.4}), np.zeros(1, records.RESULT)]
    for index in range(4):
        pointers = [None if position == index else to_pointer(array) for position, array in enumerate(arrays)]
        assert native.library.bidshade_bid(*pointers) == Status.INVALID_ARGUMENT
    workspace, native.workspace = native.workspace, np.zeros_like(native.workspace)
    assert native.bid({"value": 2.4}).status == Status.INVALID_ARGUMENT
    native.workspace = workspace
    native.close()
    native.close()
    assert native.bid({"value": 2.4}).status == Status.INVALID_ARGUMENT


def test_workspace_follows_model_change_and_model_survives_file_overwrite(snapshot_path, tmp_path):
    request = {"value": 2.4, "placement": "top", "seed": 1}
    native, path = NativeScorer(), Path(shutil.copy(snapshot_path, tmp_path))
    for shader in (None, Shader(), None):
        shutil.copy(snapshot_path, path) if shader is None else save_snapshot(shader, tmp_path)
        expected = score_request(Scorer(path), request)["price"]
        assert native.open(path) == Status.OK
        path.write_bytes(b"")
        assert native.bid(request).price == expected
        native.close()


def test_loader_reports_each_kind_of_invalid_file(snapshot_path, tmp_path):
    native, content, path = NativeScorer(), snapshot_path.read_bytes(), tmp_path / "file"
    assert native.open(path) == Status.IO_ERROR and ctypes.get_errno() == errno.ENOENT
    assert native.open(tmp_path) == Status.IO_ERROR
    os.mkfifo(tmp_path / "fifo")
    assert native.open(tmp_path / "fifo") == Status.IO_ERROR
    for file_content, status in (
        (b"", Status.NOT_A_SNAPSHOT),
        (b"PK" + content, Status.NOT_A_SNAPSHOT),
        (content[:8] + bytes([FORMAT_VERSION + 1]) + content[9:], Status.UNSUPPORTED_VERSION),
        *((content[:length], Status.TRUNCATED_SNAPSHOT) for length in (8, 100, 4096, -1)),
        (content + b"\0", Status.CORRUPT_SNAPSHOT),
        (content[:-1] + b"\xff", Status.CORRUPT_SNAPSHOT),
        (update_checksum(content[:24] + b"\x01" * 8 + content[32:]), Status.UNKNOWN_POLICY),
    ):
        path.write_bytes(file_content)
        assert native.open(path) == status and not native.model.any()
        with pytest.raises(InputError, match=re.escape(STATUS_MESSAGES[status])):
            Scorer(path)


def update_checksum(content):
    return content[:12] + zlib.crc32(content[16:]).to_bytes(4, "little") + content[16:]


def test_fuzzed_snapshots_are_rejected_without_crash_or_leak(snapshot_path, tmp_path):
    native, content, path, rng = NativeScorer(), snapshot_path.read_bytes(), tmp_path / "file", random.Random(0)
    descriptor_count = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    for iteration in range(1_500):
        mutated = bytearray(content)
        start = rng.randrange(snapshot_format.HEADER_SIZE if iteration % 2 else len(content))
        mutated[start] ^= 1 << rng.randrange(8)
        mutated[start + 1 : start + 1 + rng.choice((0, 0, 8, 500))] = rng.randbytes(rng.choice((0, 0, 8)))
        path.write_bytes(mutated)
        assert native.open(path) != Status.OK
    assert len(os.listdir("/proc/self/fd")) == descriptor_count  # noqa: PTH208


def test_fuzzed_structure_with_valid_checksum_is_rejected_or_safe(snapshot_path, tmp_path):
    native, content, path, rng = NativeScorer(), snapshot_path.read_bytes(), tmp_path / "file", random.Random(0)
    header = get_record(np.frombuffer(content, snapshot_format.SNAPSHOT_HEADER, 1))
    ranges, requests = [(16, snapshot_format.HEADER_SIZE - 16)], [*generate_requests(Scorer(snapshot_path), 10)]
    for table_index in range(2):
        for kind in (snapshot_format.ENTRIES_SECTION, snapshot_format.CHAINS_SECTION):
            section = snapshot_format.get_table_section(table_index) + kind
            ranges.append(
                (snapshot_format.get_section_offset(header, section), snapshot_format.get_section_size(header, section))
            )
    statuses = set()
    for _ in range(1_500):
        start, size = rng.choice([ranges[0], rng.choice(ranges)])
        offset = start + 8 * rng.randrange(size // 8)
        old_word = int.from_bytes(content[offset : offset + 8], "little")
        word = rng.choice((0, 1, -1, 2**31, 2**63, 2**61 + old_word, old_word + 1, old_word - 1, rng.randrange(5_000)))
        path.write_bytes(
            update_checksum(content[:offset] + (word % 2**64).to_bytes(8, "little") + content[offset + 8 :])
        )
        statuses.add(status := native.open(path))
        if status == Status.OK:
            native.bid_batch(requests)
            native.close()
    assert statuses == {Status.OK, Status.CORRUPT_SNAPSHOT, Status.TRUNCATED_SNAPSHOT, Status.UNKNOWN_POLICY}


def test_library_imports_only_unversioned_libc_and_libm_symbols(tmp_path):
    (tmp_path / "library").write_bytes(build_library())
    lines = subprocess.check_output(["nm", "--dynamic", tmp_path / "library"], text=True).splitlines()
    symbols = {kind: {line.split()[-1] for line in lines if line.split()[-2] == kind} for kind in "UT"}
    assert symbols["T"] == set(re.findall(r"\b(bidshade_\w+)\(", HEADER_PATH.read_text()))
    system_calls = {"open", "openat", "close", "lseek", "pread", "mmap", "madvise", "mprotect", "munmap"}
    math_functions = {"erfc", "exp", "exp2", "expf", "hypot", "log", "log2", "pow"}
    assert symbols["U"] - math_functions - {"memset", "memcpy", "memmove"} == system_calls
    sections = subprocess.check_output(["objdump", "--section-headers", tmp_path / "library"], text=True)
    assert not re.search(r"\.(bss|data) +0*[1-9a-f]", sections)  # no mutable global state


def test_header_matches_python_definitions(tmp_path):
    if not shutil.which("cc"):
        pytest.skip("there is no cc on PATH")
    native = NativeScorer()
    expected = {f"BIDSHADE_{status.name}": status.value for status in Status} | {
        "BIDSHADE_FORMAT_VERSION": FORMAT_VERSION,
        "BIDSHADE_MAX_CAMPAIGN_BYTES": records.MAX_CAMPAIGN_BYTES,
        "BIDSHADE_MAX_STRING_BYTES": records.MAX_STRING_BYTES,
        f"(sizeof(bidshade_model) >= {records.MODEL.itemsize})": 1,
        f"(sizeof(bidshade_workspace) >= {records.WORKSPACE.itemsize + records.CACHE_LINE_BYTES})": 1,
    }
    expected |= {f"BIDSHADE_LIMIT_{str(name).upper()}": code for code, name in enumerate(BINDING_LIMITS[:-1])}
    for struct, dtype in (("request", records.REQUEST), ("result", records.RESULT), ("feature", records.FEATURE)):
        expected[f"sizeof(bidshade_{struct})"] = dtype.itemsize
        for name, (_, offset) in dtype.fields.items():
            expected[f"offsetof(bidshade_{struct}, {name.replace('_length', '.length')})"] = offset
    assertions = (
        f'_Static_assert({expression} == {number}, "{expression}");' for expression, number in expected.items()
    )
    (tmp_path / "check.c").write_text("\n".join([f'#include "{HEADER_PATH}"', *assertions]))
    subprocess.run(["cc", "-fsyntax-only", "-std=c11", "-Wall", "-Werror", tmp_path / "check.c"], check=True)
    messages = [native.library.bidshade_get_status_message(code).decode() for code in (*Status, -1, 99)]
    assert messages == [*(STATUS_MESSAGES[status] for status in Status), "unknown status", "unknown status"]
