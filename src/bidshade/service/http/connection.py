"""Connection limits that uvicorn lacks, enforced by an asyncio protocol between the socket and uvicorn.

The protocol parses each request and forwards it only if it is within the limits. It treats uvicorn's
protocol as an opaque `asyncio.Protocol`, and tracks responses as ASGI middleware.
"""

import asyncio
from collections.abc import Awaitable
from http import HTTPStatus
from time import monotonic
from typing import Any, NamedTuple

import httptools
import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from bidshade.service.errors import HttpError
from bidshade.service.http.app import AsgiApp, Message, Receive, Send

IDLE_TIMEOUT_SECONDS = 75
# A request must arrive within the timeout, which grows by 1 s for each _MIN_BYTES_PER_SECOND received.
REQUEST_TIMEOUT_SECONDS, _MIN_BYTES_PER_SECOND = 10, 2**18
_MAX_PIPELINED_REQUESTS = 32


class ConnectionLimits(NamedTuple):
    max_connections: int
    max_header_bytes: int


class _CorkedTransport:
    """The transport that uvicorn writes to. It sends a response's headers and body in one system call."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._buffer = transport, b""
        self.is_closing = transport.is_closing  # bound here because `__getattr__` is slow
        self.is_corked = self.is_write_closed = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        self._buffer += data
        if not self.is_corked:
            self.flush()

    def flush(self) -> None:
        data, self._buffer = self._buffer, b""
        if data and not (self.is_write_closed or self.is_closing()):
            self._transport.write(data)

    def close(self) -> None:
        self.flush()
        self._transport.close()


class LimitedConnection(asyncio.Protocol):
    """One client connection. The `on_*` methods are httptools' parser callbacks."""

    def __init__(
        self, limits: ConnectionLimits, connections: set["LimitedConnection"], **uvicorn_arguments: Any
    ) -> None:
        self._limits, self._connections = limits, connections
        uvicorn_arguments["app_state"] = {"connection": self}  # becomes the ASGI scope's `state`
        self._protocol: Any = HttpToolsProtocol(**uvicorn_arguments)
        self._parser = httptools.HttpRequestParser(self)
        self._accepted_data: list[bytes] = []  # parsed, and not yet forwarded to uvicorn
        self._last_active_time = monotonic()
        self._request_bytes = 0  # received for the current request; 0 between requests
        self._header_bytes = 0  # received for the current header or trailer section
        self._unsent_bytes = self._pending_response_count = 0
        self._is_reading_body = self._is_write_paused = self._is_rejected = self._has_eof = False

    def abort_if_timed_out(self) -> None:
        """Enforce the request and idle timeouts. Call about once a second."""
        previous_unsent_bytes, self._unsent_bytes = self._unsent_bytes, self._transport.get_write_buffer_size()
        if self._request_bytes:
            timeout_seconds = REQUEST_TIMEOUT_SECONDS + self._request_bytes / _MIN_BYTES_PER_SECOND
        else:
            timeout_seconds = IDLE_TIMEOUT_SECONDS
            if self._unsent_bytes != previous_unsent_bytes:  # the client is reading a large response
                self._last_active_time = monotonic()
            if self._pending_response_count and not self._is_write_paused:  # a handler is running
                return
        if monotonic() > self._last_active_time + timeout_seconds:
            self._transport.abort()

    def close_if_uploading(self) -> None:
        """At shutdown, do not wait for the rest of a request body."""
        if self._is_reading_body and self._pending_response_count <= 1:
            self._transport.close()

    def connection_made(self, transport: Any) -> None:
        if len(self._connections) >= self._limits.max_connections:
            # Evict rather than reject, so that idle clients cannot lock out new ones.
            oldest = min(self._connections, key=lambda connection: connection._last_active_time)
            self._connections.discard(oldest)
            oldest._transport.abort()
        self._connections.add(self)
        self._transport: Any = _CorkedTransport(transport)
        self._protocol.connection_made(self._transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._connections.discard(self)
        self._protocol.connection_lost(error)
        del self._protocol, self._parser  # break the reference cycles, to free buffered data at once

    def pause_writing(self) -> None:
        self._is_write_paused = True
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._is_write_paused = False
        self._protocol.resume_writing()

    def eof_received(self) -> bool:
        """Keep a half-closed connection open until its complete requests are answered."""
        self._has_eof = True
        return self._pending_response_count > 0 and not self._is_reading_body

    def data_received(self, data: bytes) -> None:
        if self._is_rejected:  # closing with unread input could reset the connection and lose the response
            return
        self._header_bytes += len(data)
        if self._request_bytes:
            self._request_bytes += len(data)
        try:
            self._parser.feed_data(data)
            self._validate_header_size(self._header_bytes)
        except httptools.HttpParserUpgrade as upgrade:
            # Java's client offers HTTP/2 by default. The parser skips the body of such a request,
            # so parse it again without the Upgrade header.
            self._parser = httptools.HttpRequestParser(self)
            return self.data_received(self._request_head + data[upgrade.args[0] :])
        except (httptools.HttpParserError, HttpError) as error:
            cause = error if isinstance(error, HttpError) else error.__context__  # a parser callback's exception
            self._reject_request(
                cause if isinstance(cause, HttpError) else HttpError(400, f"invalid HTTP/1.1 request: {error}")
            )
        if self._accepted_data:
            data, self._accepted_data = b"".join(self._accepted_data), []
            self._protocol.data_received(data)

    def on_message_begin(self) -> None:
        self._last_active_time, self._request_bytes, self._header_bytes = monotonic(), 1, 0
        self._url, self._header_lines, self._is_chunked = b"", bytearray(), False

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"transfer-encoding" and value:
            self._is_chunked = True
        elif name != b"upgrade":
            self._header_lines += b"%s:%s\r\n" % (name, value)

    def on_headers_complete(self) -> None:
        parser, method = self._parser, self._parser.get_method()
        self._validate_header_size(len(self._url) + len(self._header_lines))
        if self._pending_response_count > _MAX_PIPELINED_REQUESTS:
            raise HttpError(429, f"a connection may have at most {_MAX_PIPELINED_REQUESTS} pipelined requests")
        if method == b"CONNECT":
            raise HttpError(400, "HTTP method CONNECT is not supported")
        httptools.parse_url(self._url).path.decode("ascii")  # raises for a URL that uvicorn would reject
        if self._is_chunked:
            self._header_lines += b"transfer-encoding:chunked\r\n"
        version = parser.get_http_version().encode()
        self._request_head = b"%s %s HTTP/%s\r\n%s\r\n" % (method, self._url, version, self._header_lines)
        if not parser.should_upgrade():
            self._accepted_data.append(self._request_head)
            self._pending_response_count += 1
            self._is_reading_body, self._header_bytes = True, 0

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        self._accepted_data.append(b"%x\r\n%s\r\n" % (len(body), body) if self._is_chunked else body)

    def on_message_complete(self) -> None:
        if self._is_chunked and self._is_reading_body:
            self._accepted_data.append(b"0\r\n\r\n")
        self._is_reading_body, self._request_bytes = False, 0

    @staticmethod
    async def run_app(app: AsgiApp, scope: Message, receive: Receive, send: Send) -> None:
        """ASGI middleware that reports each response to the request's connection."""
        connection: LimitedConnection = scope["state"]["connection"]
        transport = connection._transport

        def send_message(message: Message) -> Awaitable[None]:
            transport.is_corked = message["type"] == "http.response.start"
            if connection._is_rejected and transport.is_corked and connection._pending_response_count == 1:
                message["headers"].append((b"connection", b"close"))
            return send(message)

        try:
            await app(scope, receive, send_message)
        finally:
            transport.flush()  # a response to HEAD has no body
            connection._pending_response_count -= 1
            if (connection._has_eof or connection._is_rejected) and not connection._pending_response_count:
                transport.close()

    def _validate_header_size(self, byte_count: int) -> None:
        if byte_count > self._limits.max_header_bytes:
            raise HttpError(431, f"the URL and headers are larger than {self._limits.max_header_bytes} bytes")

    def _reject_request(self, error: HttpError) -> None:
        """Discard further input, and send `error` unless responses to earlier requests are pending."""
        self._is_rejected, self._request_bytes = True, 1
        if self._pending_response_count and not self._is_reading_body:
            return  # `run_app` closes the connection after the last response
        if self._pending_response_count > 1:
            return self._transport.abort()
        body, status = msgspec.json.encode({"error": str(error)}), HTTPStatus(error.status)
        head = f"HTTP/1.1 {status} {status.phrase}\r\ncontent-type: application/json\r\nconnection: close\r\n"
        self._transport.write(b"%scontent-length: %d\r\n\r\n%s" % (head.encode(), len(body), body))
        self._transport.flush()
        self._transport.write_eof()
        self._transport.is_write_closed = True
