"""Run `bidshade serve` in a subprocess on a free loopback port."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx

STARTUP_TIMEOUT_SECONDS = 180  # the first start compiles the kernels


def wait_until(condition, timeout_seconds=30):
    """Poll until `condition()` returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} was still false after {timeout_seconds} s"
        time.sleep(0.03)
    return result


class ServerProcess:
    """A server that runs in `directory`. After `stop` or `kill` it can restart, with the same state and a new port.

    `config` is TOML text, and `options` are command-line arguments: `ServerProcess(directory, "", "--state", url)`.
    """

    def __init__(self, directory, config="", *options, env=None):
        self.directory, self.config, self.options, self.env = Path(directory), config, options, env or {}
        self.process = self.http = self.url = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *exc_info):
        self.kill()

    def launch(self):
        """Start the process without waiting for it."""
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / "config.toml").write_text(self.config, encoding="utf-8")
        command = [sys.executable, "-m", "bidshade", "serve", "--port", "0", "--config", "config.toml"]
        with (self.directory / "server.log").open("wb") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, self.options)],
                cwd=self.directory,
                env=os.environ | self.env,
                stdout=log,
                stderr=log,
            )
        return self

    def start(self):
        return self.launch().wait_until_ready()

    def wait_until_ready(self):
        try:
            self.url = self._wait_for_logged_url("ready at")
        except BaseException:
            self.kill()
            raise
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=30)
        return self

    def get_startup_error(self):
        """Launch the server, assert that it exits with code 1 and no traceback, and return its log."""
        try:
            assert self.launch().process.wait(STARTUP_TIMEOUT_SECONDS) == 1, self.log_text
        finally:
            self.kill()
        assert "Traceback" not in self.log_text, self.log_text
        return self.log_text

    def stop(self, signal_number=signal.SIGTERM):
        """Send `signal_number` and assert that the server exits with code 0."""
        self.http.close()
        self.process.send_signal(signal_number)
        assert self.process.wait(STARTUP_TIMEOUT_SECONDS) == 0, self.log_text

    def kill(self):
        self.process.kill()
        self.process.wait()
        if self.http:
            self.http.close()

    def reload_config(self, config):
        """Write `config`, send SIGHUP, and return the logged result: "reread" or "rejected"."""
        log_offset = len(self.log_text)
        (self.directory / "config.toml").write_text(config, encoding="utf-8")
        self.process.send_signal(signal.SIGHUP)
        return self._wait_for_log_match("the settings were (reread|rejected)", log_offset)

    @property
    def log_text(self):
        return (self.directory / "server.log").read_text(encoding="utf-8")

    @property
    def notice_url(self):
        return self._wait_for_logged_url("notices only at")

    def get(self, path, **query):
        return _parse_json_response(self.http.get(path, params=query))

    def post(self, path, **body):
        return _parse_json_response(self.http.post(path, json=body))

    def request_bid(self, value=2.0, **body):
        return self.post("/v1/bid", value=value, **body)

    def send_notice(self, kind, bid_id, **query):
        """Send a win, loss or billing notice, and return the HTTP status."""
        return self.http.get(f"/v1/notice/{kind}", params={"id": bid_id, **query}).status_code

    def get_stats(self):
        return self.get("/v1/stats")

    def _wait_for_logged_url(self, prefix):
        return self._wait_for_log_match(rf"{prefix} (http://[^\s,]+)[\s,]")

    def _wait_for_log_match(self, pattern, log_offset=0):
        def search_log():
            assert self.process.poll() is None, self.log_text
            return re.search(pattern, self.log_text[log_offset:])

        return wait_until(search_log, STARTUP_TIMEOUT_SECONDS)[1]


def _parse_json_response(response):
    assert response.status_code == 200, response.text
    return response.json()
