"""Request validation: the API key, browser origins, and limits on body size and JSON depth."""

import base64
import hmac
import ipaddress
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from urllib.parse import urlsplit

import numpy as np

from bidshade.core.jit import compile_monomorphic
from bidshade.service.errors import HttpError

MAX_BODY_BYTES, MAX_DECOMPRESSED_BYTES, MAX_MODEL_BYTES, MAX_JSON_DEPTH = 2**20, 2**21, 500 * 2**20, 128

Headers = Mapping[bytes, bytes]
_QUOTE, _ESCAPE, _OPEN_BRACE, _CLOSE_BRACE = b'"\\{}'
_BRACKET_TO_BRACE_BIT = 0x20  # setting this bit maps [ to { and ] to }
_GZIP_WBITS = zlib.MAX_WBITS | 16  # zlib's code for a gzip header and trailer


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def has_valid_api_key(headers: Headers, key: bytes) -> bool:
    """Accept the key as X-API-Key, a bearer token, or the password of Basic authentication, for browsers."""
    scheme, _, credential = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            credential = base64.b64decode(credential).partition(b":")[2]
    return hmac.compare_digest(headers.get(b"x-api-key", credential), key)


def validate_browser_origin(headers: Headers, has_key: bool) -> None:
    """Reject cross-site request forgery and, if there is no API key, DNS rebinding."""
    host = headers.get(b"host", b"")
    if b"origin" in headers and headers[b"origin"].partition(b"://")[2] != host:
        raise HttpError(403, "cross-site requests are not allowed: the Origin header must match the Host header")
    if not has_key and headers.get(b"user-agent", b"").startswith(b"Mozilla/"):
        with suppress(ValueError):
            if is_loopback(urlsplit(f"//{host.decode()}").hostname or ""):
                return
        raise HttpError(403, "without an API key, browsers must use localhost or 127.0.0.1")


def create_too_large_error(max_bytes: int) -> HttpError:
    return HttpError(413, f"the request is larger than {max_bytes} bytes")


def validate_content_length(headers: Headers, max_bytes: int) -> None:
    if int(headers.get(b"content-length", 0)) > max_bytes:
        raise create_too_large_error(max_bytes)


@lru_cache(maxsize=64)
def accepts_gzip(header: bytes) -> bool:
    """Parse Accept-Encoding (RFC 9110, section 12.5.3): q=0 excludes a coding, and `*` matches any unlisted one."""
    entries = (entry.partition(b";") for entry in header.lower().replace(b" ", b"").split(b","))
    weights = {coding: weight for coding, _, weight in entries}
    return not re.fullmatch(rb"q=0(\.0*)?", weights.get(b"gzip", weights.get(b"*", b"q=0")))


def decode_body(headers: Headers, body: bytes) -> bytes:
    """Return the decompressed body, or `{}` for an empty one. Raise HttpError if it exceeds a limit."""
    if len(body) > MAX_BODY_BYTES:
        raise create_too_large_error(MAX_BODY_BYTES)
    if b"content-encoding" in headers:
        body = _decompress_body(body, headers[b"content-encoding"])
    if len(body) > MAX_JSON_DEPTH and exceeds_max_json_depth(body):
        raise HttpError(400, f"the JSON is nested more than {MAX_JSON_DEPTH} levels deep")
    return body or b"{}"


def _decompress_body(body: bytes, encoding: bytes) -> bytes:
    if encoding.lower() == b"identity":
        return body
    if encoding.lower() != b"gzip":
        raise HttpError(415, f"Content-Encoding must be gzip or identity, got {encoding.decode('latin-1')!r:.40}")
    decompressor = zlib.decompressobj(_GZIP_WBITS)
    try:
        body = decompressor.decompress(body, MAX_DECOMPRESSED_BYTES + 1)
    except zlib.error as error:
        raise HttpError(400, f"the body is not gzip: {error}") from error
    if len(body) > MAX_DECOMPRESSED_BYTES:
        raise HttpError(413, f"the body inflates to more than {MAX_DECOMPRESSED_BYTES} bytes")
    if not decompressor.eof:
        raise HttpError(400, "the gzip body is truncated")
    return body


@compile_monomorphic
def exceeds_max_json_depth(body: bytes) -> bool:
    """Return whether arrays and objects are nested more than MAX_JSON_DEPTH deep, ignoring brackets in strings."""
    depth, offset, in_string = 0, 0, False
    for index in range(len(body)):  # fast path: few bodies have enough opening brackets to need the full scan
        depth += body[np.uint64(index)] | _BRACKET_TO_BRACE_BIT == _OPEN_BRACE
    if depth <= MAX_JSON_DEPTH:
        return False
    depth = 0
    while offset < len(body) and depth <= MAX_JSON_DEPTH:
        byte = body[offset]
        in_string ^= byte == _QUOTE
        if not in_string:
            depth += (byte | _BRACKET_TO_BRACE_BIT == _OPEN_BRACE) - (byte | _BRACKET_TO_BRACE_BIT == _CLOSE_BRACE)
        offset += 1 + (byte == _ESCAPE)
    return depth > MAX_JSON_DEPTH
