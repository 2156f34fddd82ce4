"""Conversion between CPM prices and integer ticks. Integers make the floor and value bounds exact."""

import math
from fractions import Fraction
from typing import NamedTuple

from bidshade.core.errors import InputError
from bidshade.core.jit import kernel
from bidshade.core.validation import validate_number

MAX_TICKS = 10**12
_CONVERSION_TOLERANCE = 1e-13  # relative; absorbs the floating-point error of a unit or currency conversion


class Tick(NamedTuple):
    """The tick size as a ratio of integers. 401 / 100 equals the float 4.01, whereas 401 * 0.01 does not."""

    numerator: float
    denominator: float


def create_tick(tick: float) -> Tick:
    """Return the Tick for a tick size from 1e-9 to 1e9, rounded to 7 significant digits."""
    ratio = Fraction(f"{validate_number(tick, 'tick', 1e-9, 1e9):.7g}")
    return Tick(float(ratio.numerator), float(ratio.denominator))


def create_price_error(name: str, price: object, tick: Tick) -> InputError:
    return InputError(f"{name} must be a price from 0 to {ticks_to_price(tick, MAX_TICKS):g}, got {price!r}")


@kernel
def is_valid_price(tick: Tick, price: float) -> bool:
    """Return whether `price` is from 0 to MAX_TICKS ticks, elementwise for an array. NaN is invalid."""
    return (price >= 0.0) & (price * tick.denominator <= MAX_TICKS * tick.numerator)


@kernel
def ticks_to_price(tick: Tick, ticks: float) -> float:
    return ticks * tick.numerator / tick.denominator


@kernel
def price_to_ticks(tick: Tick, price: float) -> float:
    return price * tick.denominator / tick.numerator


@kernel
def round_down_to_ticks(tick: Tick, price: float) -> int:
    nearest = int(price_to_ticks(tick, price) + 0.5)
    return nearest - (ticks_to_price(tick, nearest) > price)


@kernel
def round_up_to_ticks(tick: Tick, price: float) -> int:
    nearest = int(price_to_ticks(tick, price) + 0.5)
    return nearest + (ticks_to_price(tick, nearest) < price)


@kernel
def compute_matching_ticks(tick: Tick, price: float) -> int:
    """Return the minimum bid in ticks, at least 1, that matches a competitor's `price`."""
    return max(1, math.ceil(price_to_ticks(tick, price) * (1.0 - _CONVERSION_TOLERANCE)))


@kernel
def compute_bid_range(tick: Tick, floor: float, value: float) -> tuple[int, int]:
    """Return the minimum and maximum valid bid in ticks. No bid is valid if the minimum exceeds the maximum."""
    return max(1, round_up_to_ticks(tick, floor)), round_down_to_ticks(tick, value)
