"""Run Redis on a free loopback port, and service processes that share it. REDIS_SERVER overrides the executable.

bidshade is imported only inside functions, because tests/stored/write_release.py uses this module with a released
version, whose internal modules differ.
"""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from server_process import ServerProcess, wait_until

REDIS_SERVER_PATH = shutil.which(os.environ.get("REDIS_SERVER", "redis-server"))


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def suspend_process(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


class RedisProcess:
    """A Redis server that keeps its port and data across `kill` and `start`. `fsync` matters only on power loss."""

    def __init__(self, directory, fsync="no"):
        self.directory, self.port, self._fsync = Path(directory), find_free_port(), fsync
        self.url = f"redis://127.0.0.1:{self.port}"
        # Not under `directory`, because the length of a Unix socket's path is limited.
        self.socket_path = Path(tempfile.gettempdir(), f"bidshade-test-{self.port}.sock")
        self.client = redis.Redis("127.0.0.1", self.port, retry=Retry(NoBackoff(), 0))

    def __enter__(self):
        return self.start()

    def __exit__(self, *exc_info):
        self.kill()

    def start(self):
        self.directory.mkdir(parents=True, exist_ok=True)
        settings = {"bind": "127.0.0.1", "port": self.port, "dir": self.directory, "logfile": "redis.log"}
        settings |= {"save": "", "appendonly": "yes", "appendfsync": self._fsync}
        settings |= {"unixsocket": self.socket_path, "repl-diskless-sync-delay": 0}
        options = [str(argument) for name, value in settings.items() for argument in (f"--{name}", value)]
        self.process = subprocess.Popen([REDIS_SERVER_PATH, *options])
        wait_until(self._is_ready)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.client.close()
        self.socket_path.unlink(missing_ok=True)

    def replicate_from(self, primary):
        self.client.replicaof("127.0.0.1", primary.port)
        self.wait_for_replication(primary)

    def wait_for_replication(self, primary):
        def is_synchronized():
            replica_info, primary_info = (server.client.info("replication") for server in (self, primary))
            return (
                replica_info["master_link_status"] == "up"
                and replica_info["slave_repl_offset"] >= primary_info["master_repl_offset"]
            )

        wait_until(is_synchronized)

    def _is_ready(self):
        assert self.process.poll() is None, (self.directory / "redis.log").read_text()
        with suppress(redis.ConnectionError):
            return self.client.info()["process_id"] == self.process.pid and self.client.ping()


@cache
def _compile_kernels():
    """Fill the kernel cache, so that processes which start concurrently do not each compile the same kernels."""
    from bidshade.service.config import ServiceConfig
    from bidshade.service.settings import resolve_settings
    from bidshade.service.storage.factory import open_store
    from bidshade.service.warmup import warm_up_kernels

    with tempfile.TemporaryDirectory() as directory, closing(open_store(f"{directory}/state.sqlite")) as store:
        warm_up_kernels(resolve_settings(ServiceConfig(), store))


class Fleet:
    """A Redis server and the service processes that use it. All are killed on exit."""

    def __init__(self, directory, config="", fsync="no"):
        self.directory, self.config = Path(directory), config
        self.redis = RedisProcess(self.directory / "redis", fsync)
        self._servers = []

    def __enter__(self):
        self.redis.start()
        return self

    def __exit__(self, *exc_info):
        for server in self.running_servers:
            server.kill()
        self.redis.kill()

    def create_server(self, config=None):
        """Return a new ServerProcess without starting it."""
        directory = self.directory / f"server-{len(self._servers)}"
        config = self.config if config is None else config
        self._servers.append(ServerProcess(directory, f'spool = "spool.sqlite"\n{config}', "--state", self.redis.url))
        return self._servers[-1]

    def start_servers(self, count):
        """Start `count` servers concurrently, so that they race to initialize the store."""
        _compile_kernels()
        servers = [self.create_server().launch() for _ in range(count)]
        return [server.wait_until_ready() for server in servers]

    @property
    def running_servers(self):
        return [server for server in self._servers if server.process and server.process.poll() is None]

    def create_clients(self):
        from bidshade.cli.client import ServiceClient

        return [ServiceClient(server.url) for server in self.running_servers]

    def wait_for_leader(self, servers=None, timeout_seconds=30):
        """Return the leader once exactly one of `servers` (by default, all running servers) reports that role."""

        def list_leaders():
            return [server for server in servers or self.running_servers if server.get_stats()["process"]["is_learner"]]

        return wait_until(lambda: (leaders := list_leaders()) and len(leaders) == 1 and leaders[0], timeout_seconds)

    def get_follower(self):
        leader = self.wait_for_leader()
        return next(server for server in self.running_servers if server is not leader)

    def wait_for_consistent_stats(self, timeout_seconds=30, **expected):
        """Return the stats once they are equal on all running servers and contain the `expected` entries."""
        server_stats = []

        def is_consistent():
            server_stats[:] = [
                server.get_stats() | {"process": None, "problems": None} for server in self.running_servers
            ]
            return all(stats == server_stats[0] | expected for stats in server_stats)

        try:
            wait_until(is_consistent, timeout_seconds)
        except AssertionError:
            actual = [{name: stats[name] for name in expected} for stats in server_stats]
            raise AssertionError(f"expected {expected} on every server, got {actual}") from None
        return server_stats[0]
