"""Run the code examples of a manual page."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from bidshade.shading.registry import POLICIES

REPOSITORY_ROOT = Path(__file__).parents[1]
RELEASE_COMMITS = ("7e71674", "c0b9bb5")
CODE_BLOCK_PATTERN = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def read_released_file(path, release=RELEASE_COMMITS[0]):
    """Return the text of `path` at the commit `release`, or skip the test if git cannot provide it."""
    result = shutil.which("git") and subprocess.run(
        ["git", "show", f"{release}:{path}"], cwd=REPOSITORY_ROOT, capture_output=True
    )
    if not result or result.returncode:
        pytest.skip(f"git is not installed, or the clone lacks commit {release}")
    return result.stdout.decode()


@mock.patch.dict(POLICIES)  # one example registers a policy
@mock.patch.dict(os.environ, PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
def run_examples(page_text):
    """Run the Python and sh blocks of the Markdown text `page_text` in order. Python blocks share a namespace."""
    namespace, blocks = {"__name__": "example"}, CODE_BLOCK_PATTERN.findall(page_text)
    assert blocks
    for language, code in blocks:
        if language == "python":
            exec(compile(code, "example", "exec"), namespace)
        else:
            result = subprocess.run(["sh", "-ec", code], capture_output=True, text=True)
            assert result.returncode == 0, f"{code}\n{result.stderr}"
