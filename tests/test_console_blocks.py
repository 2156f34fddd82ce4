"""Run the manual's console examples, including those that start servers, with free ports substituted."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from doc_examples import REPOSITORY_ROOT
from server_process import STARTUP_TIMEOUT_SECONDS, wait_until

CODE_BLOCK_PATTERN = re.compile(r"^```(python|console|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# Explicit forms of each command's default options, added so that `substitute_ports` can replace the ports.
DEFAULT_OPTIONS = {
    "bidshade serve": "--port 8000",
    **dict.fromkeys(("bidshade drive", "bidshade deploy", "bidshade backup"), "--url http://127.0.0.1:8000"),
    "redis-server": "--port 6379 --bind 127.0.0.1",
    "dask scheduler": "--port 8786 --dashboard-address 127.0.0.1:0",
    "dask worker": "--dashboard-address 127.0.0.1:0",
}


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


class Terminal(ExitStack):
    """Runs code blocks in order, and terminates their background processes on exit."""

    def __init__(self):
        super().__init__()
        self.namespace, self.processes = {}, []
        probes = {
            default_port: socket.create_server(("127.0.0.1", 0))
            for default_port in ("8000", "8001", "8002", "6379", "8786")
        }
        self.ports = {default_port: str(probe.getsockname()[1]) for default_port, probe in probes.items()}
        for probe in probes.values():
            probe.close()

    def substitute_ports(self, text):
        return re.sub(rf"\b({'|'.join(self.ports)})\b", lambda default_port: self.ports[default_port[0]], text)

    def run_command(self, line):
        command = line.removeprefix("$ ").removesuffix(" &")
        for prefix, default_options in DEFAULT_OPTIONS.items():
            if command.startswith(prefix) and default_options.split()[0] not in command:
                command += f" {default_options}"
        command = self.substitute_ports(command)
        if not line.endswith("&"):
            result = subprocess.run(shlex.split(command), capture_output=True, text=True, timeout=300)
            assert result.returncode == 0, f"{command}\n{result.stderr}"
            return
        self.processes.append(process := subprocess.Popen(shlex.split(command)))
        self.callback(process.wait)
        self.callback(process.terminate)
        if port := re.search(r"--port (\d+)", command):
            wait_until(lambda: process.poll() is not None or is_listening(int(port[1])), STARTUP_TIMEOUT_SECONDS)
        assert process.poll() is None, command

    def run_blocks(self, blocks):
        assert blocks
        for language, code in blocks:
            if language == "python":
                exec(self.substitute_ports(code), self.namespace)
            elif language == "toml":
                Path("bidshade.toml").write_text(code)
            else:
                for line in code.splitlines():
                    self.run_command(line)


@pytest.fixture
def terminal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with Terminal() as terminal:
        yield terminal


def read_code_blocks(page, *languages):
    return [
        block
        for block in CODE_BLOCK_PATTERN.findall((REPOSITORY_ROOT / "docs" / page).read_text())
        if block[0] in languages
    ]


def test_walkthrough_examples_run(terminal):
    terminal.run_blocks(read_code_blocks("walkthrough.md", "python", "console", "toml"))
    assert terminal.namespace["service"].get("/v1/rollout").json()["share"] == 1


@pytest.mark.parametrize(("page", "block_index"), [("service.md", 0), ("operations.md", 0), ("operations.md", 1)])
def test_service_console_examples_run(terminal, page, block_index):
    terminal.run_blocks([read_code_blocks(page, "console")[block_index]])


def test_fleet_console_examples_run(terminal):
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not on PATH")
    start_block, (_, copy_state_commands) = read_code_blocks("fleet.md", "console")
    terminal.run_blocks([start_block])
    for process in terminal.processes[1:]:
        process.terminate()
        process.wait()
    terminal.run_blocks([("console", copy_state_commands)])


def test_dask_console_examples_run(terminal):
    terminal.run_command("bidshade simulate --rows 2000 --out auctions.parquet")
    terminal.run_blocks(read_code_blocks("backtesting.md", "console"))
