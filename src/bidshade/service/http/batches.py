"""Batch requests: JSON arrays in which an invalid item fails without affecting the others."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from bidshade.core.errors import InputError
from bidshade.service.errors import INPUT_ERRORS, HttpError, to_http_error
from bidshade.service.http import schemas


def _split_json_array(body: bytes) -> list[str]:
    """Return each item as JSON text. Unlike msgspec, `json` accepts item-level errors such as a lone surrogate."""
    try:
        items = json.loads(body.decode(errors="surrogateescape"))
    except ValueError as error:
        raise InputError(f"JSON is malformed: {error}") from error
    if len(items) > schemas.MAX_BATCH_SIZE:
        raise InputError(f"a batch may have at most {schemas.MAX_BATCH_SIZE} items, got {len(items)}")
    return [*map(json.dumps, items)]


def create_batch_decoder(body_type: Any, item_type: Any) -> Callable[[bytes], Any]:
    """Return a decoder for `body_type` that replaces each invalid item of an array with its exception."""
    decode_body, decode_item = msgspec.json.Decoder(body_type).decode, msgspec.json.Decoder(item_type).decode

    def try_decode_item(raw: str) -> Any:
        try:
            return decode_item(raw)
        except INPUT_ERRORS as error:
            return error

    def decode_batch(body: bytes) -> Any:
        try:
            return decode_body(body)
        except INPUT_ERRORS:
            if not body.lstrip().startswith(b"["):
                raise
            return [*map(try_decode_item, _split_json_array(body))]

    return decode_batch


def process_batch(handler: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """Return the result of `handler` for each item, or a `Refusal` for one that is invalid."""
    results = []
    for item in items:
        try:
            if isinstance(item, Exception):
                raise item
            results.append(handler(item))
        except (HttpError, *INPUT_ERRORS) as error:
            http_error = to_http_error(error)
            results.append(schemas.Refusal(str(http_error), http_error.status))
    return results
