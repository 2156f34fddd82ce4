"""The connection limits, on an in-process server with a minimal ASGI application."""

import asyncio
import socket
import threading
import time
from contextlib import ExitStack, suppress

import pytest
import uvloop

from bidshade.service.http import connection, listeners

GET_REQUEST = b"GET / HTTP/1.1\r\n\r\n"
CHUNKED_HEAD = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n"
PARTIAL_UPLOAD = b"POST / HTTP/1.1\r\nContent-Length: 10\r\n\r\n12345"
LARGE_RESPONSE_BYTES = 2**25  # more than the kernel's socket buffers hold
TIMEOUT_SECONDS, MAX_CONNECTIONS, MAX_HEADER_BYTES = 0.5, 4, 1_024


async def echo_body(scope, receive, send):
    body, message = b"", {"more_body": True}
    while message.get("more_body"):
        message = await receive()
        body += message.get("body", b"")
    if scope["path"] == "/slow":
        await asyncio.sleep(3 * TIMEOUT_SECONDS)
    body = bytes(LARGE_RESPONSE_BYTES) if scope["path"] == "/large" else b"<%s>" % body
    headers = [(b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


class EchoServer:
    def __init__(self, stack):
        self._stack = stack
        self._loop = stack.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop)).get_loop()
        self._server = listeners.HttpServer(echo_body, False)
        listener = socket.create_server(("127.0.0.1", 0))
        self._address = listener.getsockname()
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[self._server.serve([listener])])
        self._thread.start()
        stack.callback(self.stop)

    def send_request(self, data):
        """Open a connection, send `data`, and return the socket."""
        client = self._stack.enter_context(socket.create_connection(self._address, timeout=8))
        client.sendall(data)
        return client

    def stop(self):
        self._loop.call_soon_threadsafe(self._server.stop)
        self._thread.join()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(listeners, "_API_LIMITS", connection.ConnectionLimits(MAX_CONNECTIONS, MAX_HEADER_BYTES))
    monkeypatch.setattr(listeners, "_TIMEOUT_CHECK_SECONDS", 0.05)
    with ExitStack() as stack:
        yield EchoServer(stack)


@pytest.fixture
def short_idle_timeout(monkeypatch):
    monkeypatch.setattr(connection, "IDLE_TIMEOUT_SECONDS", TIMEOUT_SECONDS)


@pytest.fixture
def short_request_timeout(monkeypatch):
    monkeypatch.setattr(connection, "REQUEST_TIMEOUT_SECONDS", TIMEOUT_SECONDS)


def read_until_closed(client, pause_seconds=0):
    data = bytearray()
    with suppress(ConnectionResetError):
        while chunk := client.recv(2**19):
            data += chunk
            time.sleep(pause_seconds)
    return bytes(data)


@pytest.mark.parametrize(("data", "response_count"), [(b"", 0), (GET_REQUEST, 1)])
def test_idle_connection_is_closed(server, short_idle_timeout, data, response_count):
    assert read_until_closed(server.send_request(data)).count(b"200 OK") == response_count


def test_idle_timeout_waits_for_a_running_handler(server, short_idle_timeout):
    assert read_until_closed(server.send_request(b"GET /slow HTTP/1.1\r\n\r\n")).endswith(b"<>")


def test_idle_timeout_waits_for_a_client_that_is_reading(server, short_idle_timeout):
    client = server.send_request(b"GET /large HTTP/1.1\r\n\r\n")
    assert len(read_until_closed(client, pause_seconds=0.02)) > LARGE_RESPONSE_BYTES


def test_client_that_stops_reading_is_disconnected(server, short_idle_timeout):
    client = server.send_request(b"GET /large HTTP/1.1\r\n\r\n" * 2)
    time.sleep(6 * TIMEOUT_SECONDS)
    assert len(read_until_closed(client)) < LARGE_RESPONSE_BYTES


@pytest.mark.parametrize("data", [b"GET / HTTP/1.1\r\nHost:", PARTIAL_UPLOAD], ids=["headers", "body"])
def test_incomplete_request_times_out(server, short_request_timeout, data):
    assert read_until_closed(server.send_request(data)) == b""


def test_request_timeout_grows_with_the_bytes_received(server, short_request_timeout):
    client = server.send_request(b"POST / HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % (2**21 + 1) + bytes(2**21))
    time.sleep(3 * TIMEOUT_SECONDS)
    client.sendall(b"x")
    assert read_until_closed(client).endswith(b"x>")


def test_least_recently_active_connection_is_evicted(server):
    def assert_responds(client):
        client.sendall(GET_REQUEST)
        assert client.recv(1_024).endswith(b"<>")  # the headers and the body come in one write

    clients = []
    for _ in range(MAX_CONNECTIONS):
        clients.append(server.send_request(b""))
        assert_responds(clients[-1])
    assert_responds(clients[0])
    assert_responds(server.send_request(b""))
    assert read_until_closed(clients.pop(1)) == b""
    for client in clients:
        assert_responds(client)


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"GET /%s HTTP/1.1\r\n\r\n" % (b"x" * MAX_HEADER_BYTES), 431),
        (CHUNKED_HEAD + b"\r\n0\r\nTrailer: " + b"x" * 2**20, 431),
        (CHUNKED_HEAD + b"\r\nnot a chunk size\r\n", 400),
        (CHUNKED_HEAD + b"Content-Length: 5\r\n\r\n0\r\n\r\n", 400),
        (b"POST / HTTP/1.1\r\nTransfer-Encoding: gzip\r\n\r\n", 400),
        (b"GET /\xff HTTP/1.1\r\n\r\n", 400),
        (b"GET http://a HTTP/1.1\r\n\r\n", 400),
    ],
    ids=["long-url", "long-trailer", "chunk-size", "two-lengths", "transfer-encoding", "non-ascii-url", "no-path"],
)
def test_invalid_request_gets_one_json_error(server, data, status):
    head, body = read_until_closed(server.send_request(data)).split(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 %d" % status)
    assert body.startswith(b'{"error":') and body.endswith(b"}")


def test_requests_before_an_invalid_one_are_answered(server):
    responses = read_until_closed(server.send_request(GET_REQUEST * 2 + b"nonsense\r\n\r\n"))
    assert (responses.count(b"HTTP/1.1"), responses.count(b"200 OK")) == (2, 2)
    assert responses.count(b"connection: close") == 1


@pytest.mark.parametrize("segment_bytes", [1, 7, 1_000])
@pytest.mark.parametrize("upgrade_headers", [b"", b"Connection: upgrade\r\nUpgrade: h2c\r\n"], ids=["plain", "upgrade"])
def test_bodies_are_forwarded_unchanged(server, segment_bytes, upgrade_headers):
    data = CHUNKED_HEAD + upgrade_headers + b"\r\n2;name=value\r\nab\r\n1\r\nc\r\n0\r\nTrailer: x\r\n\r\n"
    data += b"POST / HTTP/1.1\r\nConnection: close\r\nContent-Length: 2\r\n\r\nde"
    client = server.send_request(b"")
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for offset in range(0, len(data), segment_bytes):
        client.sendall(data[offset : offset + segment_bytes])
        time.sleep(0.001)
    responses = read_until_closed(client)
    assert b"<abc>HTTP/1.1 200" in responses and responses.endswith(b"<de>")


def test_shutdown_responds_to_complete_requests_and_drops_partial_ones(server, caplog):
    complete, partial = server.send_request(b"GET /slow HTTP/1.1\r\n\r\n"), server.send_request(PARTIAL_UPLOAD)
    server.send_request(GET_REQUEST).recv(1_024)  # the server has now read the two earlier requests
    server.stop()
    assert read_until_closed(complete).endswith(b"<>")
    assert read_until_closed(partial) == b""
    assert not caplog.records  # uvicorn logs an error if the graceful shutdown times out
