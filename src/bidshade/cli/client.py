"""A minimal HTTP client for a running service."""

import http.client
import os
from typing import Any
from urllib.parse import urlencode, urlsplit

import msgspec

from bidshade.core.errors import InputError

_MAX_ERROR_BODY_BYTES = 300


class ServiceClient:
    """A client with one keep-alive connection. `key` is the API key, and `timeout` is in seconds.

    Connection failures and statuses other than 200 raise InputError.
    """

    def __init__(self, url: str, key: str | None = None, timeout: float = 10) -> None:
        self._url = url
        try:
            url_parts = urlsplit(url)
            connection_class = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}[
                url_parts.scheme
            ]
            self._connection = connection_class(url_parts.hostname or "", url_parts.port, timeout=timeout)
        except (KeyError, ValueError, http.client.HTTPException):
            raise InputError(f"the service URL must have the form http://127.0.0.1:8000, got {url!r}") from None
        self._path_prefix = url_parts.path.rstrip("/")
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})

    def request_json(self, path: str, body: Any = None) -> Any:
        """POST `body` as JSON, or GET if it is None, and return the decoded response."""
        try:
            return msgspec.json.decode(self.request_bytes(path, None if body is None else msgspec.json.encode(body)))
        except msgspec.DecodeError as error:
            raise InputError(f"no bidshade service responds at {self._url}: {error}") from error

    def request_bytes(self, path: str, data: bytes | None = None) -> bytes:
        """POST `data`, or GET if it is None, and return the response body."""
        try:
            self._connection.request("GET" if data is None else "POST", self._path_prefix + path, data, self._headers)
            response = self._connection.getresponse()
            content = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise InputError(f"no bidshade service responds at {self._url}: {error}") from error
        if response.status != 200:
            detail = content[:_MAX_ERROR_BODY_BYTES].decode(errors="replace")
            raise InputError(f"{self._url} returned status {response.status}: {detail}")
        return content


def create_operator_client(url: str, timeout_seconds: float = 300) -> ServiceClient:
    """Create a client with the key in BIDSHADE_API_KEY. The default timeout allows for a large model."""
    return ServiceClient(url, os.environ.get("BIDSHADE_API_KEY"), timeout_seconds)


def format_arm_query(arm: str | None) -> str:
    return "" if arm is None else f"?{urlencode({'arm': arm})}"
