"""Normalization of loosely formatted configuration values, such as "10%" or "yes", before schema validation."""

import re
from datetime import date
from typing import Any

import pyarrow as pa
from msgspec import inspect

from bidshade.budgeting.budget import parse_flight_time
from bidshade.core.errors import InputError
from bidshade.logs.parsing.numbers import PARSE_FAILURE, AmbiguousCellError, NumberParser, parse_flags


def normalize_setting(value: Any, type_info: inspect.Type | None, name: str = "", timezone: Any = None) -> Any:
    """Convert `value` towards `type_info`, recursively. A value that cannot be converted is left for validation.

    `name` is the setting's key, and `timezone` is that of its table, for dates without an offset.
    """
    match type_info, value:
        case inspect.UnionType(types=member_types), _:
            return normalize_setting(value, member_types[0], name, timezone)
        case inspect.StructType(fields=fields), dict():
            types = {field.name: field.type for field in fields}
            table = {_normalize_name(key, "_"): entry for key, entry in value.items()}
            if len(table) < len(value):
                raise InputError(f"duplicate setting among {', '.join(value)}; case, spaces and hyphens are ignored")
            timezone = table.get("timezone")
            return {key: normalize_setting(entry, types.get(key), key, timezone) for key, entry in table.items()}
        case inspect.DictType(value_type=entry_type), dict():
            return {key: normalize_setting(entry, entry_type, key) for key, entry in value.items()}
        case inspect.LiteralType(), str():
            return _normalize_name(value, "-")
        case inspect.BoolType(), str():
            return {0.0: False, 1.0: True}.get(parse_flags(pa.array([value]))[0], value)
        case inspect.IntType(), date() | str() if name in ("start", "end") and not str(value).isdecimal():
            return int(parse_flight_time(str(value), name, timezone))
        case inspect.IntType(le=maximum) | inspect.FloatType(le=maximum), str():
            return _parse_number(value, name, is_fraction=maximum == 1 or name == "max_overspend")
    return value


def _normalize_name(name: str, separator: str) -> str:
    return re.sub(r"[ _-]", separator, name.strip().lower())


def _parse_number(text: str, name: str, is_fraction: bool) -> float | str:
    """Return the number in `text`, or `text` itself if it has none. Percentages are accepted only if `is_fraction`."""
    try:
        (number,) = NumberParser(None, False).parse_columns({name: pa.array([text])}, (name,) * is_fraction)[name]
    except AmbiguousCellError:
        raise InputError(f"{name} = {text!r} is ambiguous; write it without a comma") from None
    return float(number) if number < PARSE_FAILURE else text
