"""The compilation cache is invalidated by source changes and tolerates corrupt files."""

import os
import subprocess
import sys

import pytest

from bidshade import Shader
from bidshade.core.jit import kernel
from bidshade.shading.policy import Policy
from bidshade.shading.registry import POLICIES

POLICY_SOURCE = """
import steps
from bidshade import Shader
from bidshade.core.jit import kernel
from bidshade.shading.policy import Policy
from bidshade.shading.registry import POLICIES

OFFSET = 0

@kernel
def choose(model, auction):
    return auction.high - steps.step() - OFFSET - 0

POLICIES["custom"] = Policy(choose)
print(Shader("custom").bid(2.0).price)
"""
# Compiles far faster than a policy's engine.
FUNCTION_SOURCE = """
import steps
from bidshade.core.jit import compile_cached

OFFSET = 0
print(compile_cached(lambda high: high - steps.step() - OFFSET - 0)(200) / 100)
"""
STEPS_SOURCE = "from bidshade.core.jit import kernel\n\n@kernel\ndef step():\n    return 10\n"


@pytest.fixture
def run_script(tmp_path):
    (tmp_path / "main.py").write_text(POLICY_SOURCE)
    (tmp_path / "steps.py").write_text(STEPS_SOURCE)

    def run():
        settings = {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "NUMBA_DEBUG_CACHE": "1"}
        command = [sys.executable, "-B", "main.py"]
        output = subprocess.check_output(command, cwd=tmp_path, env=os.environ | settings, text=True)
        return float(output.split()[-1]), "compiled" if "data saved" in output else "cached"

    return run


def test_external_policy_is_recompiled_after_dependency_edit(run_script, tmp_path):
    assert [run_script(), run_script()] == [(1.9, "compiled"), (1.9, "cached")]
    (tmp_path / "steps.py").write_text(STEPS_SOURCE.replace("10", "20"))
    assert run_script() == (1.8, "compiled")


def test_edit_to_referenced_code_or_constant_invalidates_cache(run_script, tmp_path):
    (tmp_path / "main.py").write_text(FUNCTION_SOURCE)
    assert [run_script(), run_script()] == [(1.9, "compiled"), (1.9, "cached")]
    edits = [
        ("main.py", "- 0", "- 1", 1.89),
        ("main.py", "OFFSET = 0", "OFFSET = 2", 1.87),
        ("steps.py", "10", "20", 1.77),
    ]
    for name, old, new, price in edits:
        (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new))
        assert run_script() == (price, "compiled")


def test_empty_cache_file_causes_recompilation(run_script, tmp_path):
    (tmp_path / "main.py").write_text(FUNCTION_SOURCE)
    run_script()
    for suffix in ("nbi", "nbc"):
        for path in (tmp_path / "cache").rglob(f"*.{suffix}"):
            path.write_bytes(b"")
        assert run_script() == (1.9, "compiled")
    assert run_script() == (1.9, "cached")


def test_reregistered_policy_runs_new_code(monkeypatch):
    for step in (1, 2):
        namespace = {"kernel": kernel}
        exec(f"@kernel\ndef choose(model, auction):\n    return auction.high - {step}", namespace)
        monkeypatch.setitem(POLICIES, "custom", Policy(namespace["choose"]))
        assert Shader("custom").bid(2.0).price == 2.0 - step / 100


def test_bounds_check_detects_out_of_bounds_read():
    program = """
import numpy as np
from bidshade.core.jit import compile_cached
from bidshade.core.simd import load_vector, reduce_sum
for read in (lambda row: row[20], lambda row: reduce_sum(load_vector(row, 5))):
    try:
        compile_cached(read)(np.zeros(20, np.float32))
    except IndexError:
        print("caught")
"""
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment).split() == [b"caught"] * 2
