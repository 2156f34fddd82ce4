"""Validation of scalar arguments. Each function raises an InputError that contains `name` and the value."""

import math
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from bidshade.core.errors import InputError


def to_float(number: object, name: str) -> float:
    """Convert a real number to float. Booleans and strings are rejected; an overflow gives infinity."""
    if isinstance(number, bool) or not isinstance(number, Real | Decimal):
        raise InputError(f"{name} must be a number, got {number!r}")
    if isinstance(number, np.float32):
        return float(str(number))  # 0.7, not 0.699999988
    try:
        return float(number)
    except OverflowError:
        return math.inf
    except ValueError:  # Decimal's signalling NaN
        return math.nan


def validate_number(number: object, name: str, low: float, high: float = math.inf) -> float:
    """Return `number` as a float if `low` <= `number` <= `high`."""
    if not low <= (value := to_float(number, name)) <= high:
        raise InputError(f"{name} must be a number {_format_range(low, high)}, got {number!r}")
    return value


def validate_positive(number: object, name: str, high: float) -> float:
    if not 0 < (value := to_float(number, name)) <= high:
        raise InputError(f"{name} must be above 0 and at most {high:,.12g}, got {number!r}")
    return value


def validate_integer(number: Any, name: str, low: float, high: float = math.inf) -> int:
    if isinstance(number, bool) or not isinstance(number, Real) or not low <= number <= high or number % 1:  # type: ignore[operator]
        raise InputError(f"{name} must be an integer {_format_range(low, high)}, got {number!r}")
    return int(number)  # type: ignore[call-overload]


def validate_boolean(flag: object, name: str) -> bool:
    if not isinstance(flag, Real | np.bool_) or flag not in (0, 1):
        raise InputError(f"{name} must be true or false, got {flag!r}")
    return bool(flag)


def _format_range(low: float, high: float) -> str:
    return f">= {low:,.12g}" if high == math.inf else f"from {low:,.12g} to {high:,.12g}"
