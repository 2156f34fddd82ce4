"""The ASGI application: authentication, body decoding, dispatch to a route's handler, and response encoding."""

import asyncio
import gzip
import logging
import re
from collections.abc import Awaitable, Callable, Mapping
from time import perf_counter
from types import CoroutineType
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from bidshade.core.errors import InputError
from bidshade.service.errors import HttpError, to_http_error
from bidshade.service.http import validation
from bidshade.service.http.routes import JSON_MEDIA_TYPE, NOTICE_PATHS, HttpRoute
from bidshade.service.reporting.request_metrics import RequestMetrics

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_encode_json = msgspec.json.Encoder().encode
_MIN_COMPRESSED_BYTES, _MAX_COMPRESSED_BYTES = 1_024, 2**18  # compression blocks the event loop, so it is bounded
_MAX_QUERY_FIELDS = 100
_MAX_BUFFERED_BYTES = 2**26  # the total of all incomplete request bodies, excluding model uploads
_ESCAPED_AMPERSAND = re.compile(r"&(?:amp(?:;|%3[bB]))+")  # in a URL that was embedded in HTML or XML
_NO_CACHE_HEADERS = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]
_ERROR_HEADERS = [(b"content-type", JSON_MEDIA_TYPE.encode()), *_NO_CACHE_HEADERS]
_CSP_HEADER = (b"content-security-policy", b"default-src 'self'; img-src data:; frame-ancestors 'none'")
_HEADERS_BY_STATUS = {401: [(b"www-authenticate", b'Basic realm="bidshade"')], 503: [(b"retry-after", b"1")]}

log = logging.getLogger("bidshade")


class _Endpoint:
    """A route with its precomputed decoder, response headers and latency histogram."""

    def __init__(self, path: str, route: HttpRoute, metrics: RequestMetrics) -> None:
        self.path, self.route = path, route
        self.decoder: Any = route.decoder or (msgspec.json.Decoder(route.body_type).decode if route.body_type else None)
        self.headers = [(b"content-type", route.media_type.encode()), *_NO_CACHE_HEADERS * (not route.body_type)]
        self.headers += [_CSP_HEADER] * route.media_type.startswith("text/html")
        self.latencies = metrics.latencies[path]


class AsgiApp:
    """Serves `routes`, which are keyed by (method, path). If `api_key` is set, all but public routes require it."""

    def __init__(
        self, routes: Mapping[tuple[str, str], HttpRoute], api_key: str | None, metrics: RequestMetrics
    ) -> None:
        self.api_key, self._status_counts = api_key.encode() if api_key else None, metrics.status_counts
        self._endpoints = {(method, path): _Endpoint(path, route, metrics) for (method, path), route in routes.items()}
        # Notice paths do not accept HEAD, so that a link checker cannot record a win.
        self._endpoints |= {
            ("HEAD", path): endpoint
            for (method, path), endpoint in self._endpoints.items()
            if method == "GET" and path not in NOTICE_PATHS
        }
        validation.exceeds_max_json_depth(b"")  # compile the kernel before the first request
        self._buffered_bytes, self._model_upload_lock = 0, asyncio.Lock()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        start_time, endpoint = perf_counter(), self._endpoints.get((scope["method"], scope["path"]))
        headers = dict(scope["headers"])
        try:
            if endpoint is None:
                methods = ", ".join(method for method, path in self._endpoints if path == scope["path"])
                raise HttpError(405, f"method must be one of {methods}") if methods else HttpError(404, "unknown path")
            route = endpoint.route
            if not route.is_public:
                if self.api_key and not validation.has_valid_api_key(headers, self.api_key):
                    raise HttpError(401, "the API key is missing or wrong; send it as `Authorization: Bearer KEY`")
                validation.validate_browser_origin(headers, bool(self.api_key))
            if endpoint.decoder:
                validation.validate_content_length(headers, validation.MAX_BODY_BYTES)
                message = await receive()
                body = await self._read_body(message, receive) if message.get("more_body", True) else message["body"]
                result = route.handler(endpoint.decoder(validation.decode_body(headers, body)))
            elif route.accepts_file:
                validation.validate_content_length(headers, validation.MAX_MODEL_BYTES)
                async with self._model_upload_lock:
                    model_bytes = await self._read_body(await receive(), receive, is_model=True)
                    result = await route.handler(_parse_query(scope["query_string"]), model_bytes)
            elif route.redacted_handler and self.api_key and not validation.has_valid_api_key(headers, self.api_key):
                result = route.redacted_handler(_parse_query(scope["query_string"]))
            else:
                result = route.handler(_parse_query(scope["query_string"]))
            if type(result) is CoroutineType:
                result = await result
            status, reply_headers = 200, endpoint.headers
            body = result if type(result) is bytes else _encode_json(result)
            is_compressible = _MIN_COMPRESSED_BYTES < len(body) < _MAX_COMPRESSED_BYTES
            if is_compressible and validation.accepts_gzip(headers.get(b"accept-encoding", b"")):
                reply_headers = [*reply_headers, (b"content-encoding", b"gzip"), (b"vary", b"accept-encoding")]
                body = gzip.compress(body, compresslevel=1)
        except Exception as error:
            http_error = to_http_error(error)
            if http_error.status == 500:
                log.error("a request to %s failed", scope["path"], exc_info=error)
            status, body = http_error.status, _encode_json({"error": str(http_error)})
            reply_headers = [*_ERROR_HEADERS, *_HEADERS_BY_STATUS.get(status, ())]
            if status == 405:
                reply_headers.append((b"allow", methods.encode()))
        reply_headers = [*reply_headers, (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": reply_headers})
        await send({"type": "http.response.body", "body": body})
        self._status_counts[endpoint.path if endpoint else "(other)", status] += 1
        if endpoint:
            endpoint.latencies.add(perf_counter() - start_time)

    async def _read_body(self, message: Message, receive: Receive, is_model: bool = False) -> bytes:
        """Read a body that arrives in several messages, of which `message` is the first, within the size limits."""
        body, max_bytes = bytearray(), validation.MAX_MODEL_BYTES if is_model else validation.MAX_BODY_BYTES
        try:
            while True:
                if message["type"] == "http.disconnect":
                    raise HttpError(408, "the connection closed before the request body was complete")
                body += message["body"]
                self._buffered_bytes += len(message["body"]) * (not is_model)
                if len(body) > max_bytes:
                    raise validation.create_too_large_error(max_bytes)
                if self._buffered_bytes > _MAX_BUFFERED_BYTES:
                    raise HttpError(503, "too many request bodies are being uploaded; retry after 1 s")
                if not message["more_body"]:
                    return bytes(body)
                message = await receive()
        finally:
            self._buffered_bytes -= len(body) * (not is_model)


def _parse_query(query: bytes) -> dict[str, str]:
    text = _ESCAPED_AMPERSAND.sub("&", query.decode("latin-1"))
    try:
        return dict(parse_qsl(text, keep_blank_values=True, max_num_fields=_MAX_QUERY_FIELDS))
    except ValueError:
        raise InputError(f"a query may have at most {_MAX_QUERY_FIELDS} fields") from None
