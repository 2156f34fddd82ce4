"""Run the `bidshade` command in a subprocess."""

import json
import subprocess
import sys

BIDSHADE_COMMAND = [sys.executable, "-m", "bidshade"]


def run_command(*arguments, cwd=None, status=0):
    """Run the command, assert that it exits with `status` and prints no traceback, and return the result."""
    result = subprocess.run(
        [*BIDSHADE_COMMAND, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def run_json_command(*arguments, cwd=None):
    """Run the command with `--json`, assert that standard output is exactly one JSON object, and return it."""
    body = json.loads(run_command(*arguments, "--json", cwd=cwd).stdout)
    assert isinstance(body, dict)
    return body
