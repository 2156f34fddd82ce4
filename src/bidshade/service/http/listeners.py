"""Listening sockets, and the uvicorn servers that accept connections on them."""

import asyncio
import errno
import resource
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn

from bidshade.core.errors import InputError
from bidshade.service.http.app import AsgiApp
from bidshade.service.http.connection import (
    IDLE_TIMEOUT_SECONDS,
    REQUEST_TIMEOUT_SECONDS,
    ConnectionLimits,
    LimitedConnection,
)

_LISTEN_BACKLOG = 2_048
_SHUTDOWN_TIMEOUT_SECONDS = 3  # for responses that are pending at shutdown
_API_LIMITS = ConnectionLimits(max_connections=4_096, max_header_bytes=2**16)
_NOTICE_LIMITS = ConnectionLimits(max_connections=1_024, max_header_bytes=2**14)
_TIMEOUT_CHECK_SECONDS = 1
_RESERVED_FILE_COUNT = 128  # file descriptors for everything but connections
_MAX_OPEN_FILE_COUNT = 16_384  # enough for the connection limits of both ports


def bind_tcp_socket(host: str, port: int) -> socket.socket:
    """Bind without listening, so that a port conflict fails early and clients cannot connect during startup."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    return listener


@contextmanager
def bind_unix_socket(path: Path) -> Iterator[socket.socket]:
    """Bind a Unix socket, replacing a stale one, and remove it on exit."""
    with socket.socket(socket.AF_UNIX) as listener:
        if path.is_socket():
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(str(path)) == errno.ECONNREFUSED:  # left by a process that was killed
                    path.unlink()
        try:
            listener.bind(str(path))
        except OSError as error:
            raise InputError(f"cannot listen on {path}: {error.strerror or error}") from error
        path.chmod(0o660)
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)


def format_listener_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class HttpServer:
    """A uvicorn server with connection limits."""

    def __init__(self, app: AsgiApp, is_for_notices: bool) -> None:
        limits = _NOTICE_LIMITS if is_for_notices else _API_LIMITS
        # The API may use half of the remaining file descriptors, and the notice port a quarter.
        file_count = (_raise_open_file_limit() - _RESERVED_FILE_COUNT) // (4 if is_for_notices else 2)
        limits = limits._replace(max_connections=min(limits.max_connections, file_count))
        self._connections: set[LimitedConnection] = set()
        protocol_factory: Any = partial(LimitedConnection, limits, self._connections)
        config = uvicorn.Config(
            partial(LimitedConnection.run_app, app), http=protocol_factory, ws="none", lifespan="off",
            interface="asgi3", log_config=None, log_level="error", access_log=False, proxy_headers=False,
            server_header=False, timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
            # uvicorn sees a request only once its headers are complete, so its idle timeout must be the longer one.
            timeout_keep_alive=IDLE_TIMEOUT_SECONDS + REQUEST_TIMEOUT_SECONDS,
            # Connections are accepted in bursts of this many, before any can be closed.
            backlog=min(_LISTEN_BACKLOG, limits.max_connections // 2),
        )  # fmt: skip
        self._server = uvicorn.Server(config)

    @property
    def is_started(self) -> bool:
        return self._server.started

    async def serve(self, sockets: list[socket.socket]) -> None:
        """Serve until `stop` is called. uvicorn replaces the SIGINT and SIGTERM handlers when it starts."""
        server_task = asyncio.create_task(self._server.serve(sockets))
        while not server_task.done():
            await asyncio.wait([server_task], timeout=_TIMEOUT_CHECK_SECONDS)
            for connection in [*self._connections]:
                connection.abort_if_timed_out()
        await server_task

    def stop(self) -> None:
        self._server.should_exit = True
        for connection in [*self._connections]:
            connection.close_if_uploading()


def _raise_open_file_limit() -> int:
    """Raise the soft limit on open files towards _MAX_OPEN_FILE_COUNT, and return the number that may be used."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = _MAX_OPEN_FILE_COUNT if hard == resource.RLIM_INFINITY else min(_MAX_OPEN_FILE_COUNT, hard)
    if 0 <= soft < limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit
