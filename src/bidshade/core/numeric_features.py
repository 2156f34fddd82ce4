"""Packing of a feature's name and numeric value into 64 bits.

From the most significant bit: 30 bits of the name's key, one bit that is always set, the value as a float32, and one
bit that is set if the value is not an integer. The value is NaN if the feature's text is not a number.
"""

from typing import Any

import numpy as np

from bidshade.core.jit import kernel

_ZERO, _NINE, _POINT, _LETTER_E, _PLUS, _MINUS = b"09.e+-"  # ASCII codes
_MAX_NUMBER_LENGTH = 400  # characters; any float64 written without an exponent is shorter
_MAX_MAGNITUDE = 1e38  # within the range of float32
_NAME_SHIFT = np.uint64(33)  # the bits of the float32 and the fraction flag
_PACKED_NAN = np.uint64(0x7FC00000 << 1)


@kernel
def get_name_bits(key: np.uint64) -> np.uint64:
    """Return the nonzero bits that identify a feature, from its name's key or from a packed number."""
    return (key >> _NAME_SHIFT) | np.uint64(1)


@kernel
def unpack_number(packed: np.uint64) -> Any:
    return np.uint32((packed >> np.uint64(1)) & np.uint64(0xFFFFFFFF)).view(np.float32)


@kernel
def is_number(packed: np.uint64) -> bool:
    return not np.isnan(unpack_number(packed))


@kernel
def is_fraction(packed: np.uint64) -> bool:
    return bool(packed & np.uint64(1))


@kernel
def parse_digits(text: Any, index: int, end: int, number: float) -> tuple[float, int]:
    """Append the decimal digits that start at `index` to `number`. Return it and the index after the last digit."""
    while index < end and _ZERO <= text[np.uint64(index)] <= _NINE:
        number, index = number * 10 + (text[np.uint64(index)] - _ZERO), index + 1
    return number, index


@kernel
def _parse_sign(text: Any, index: int, end: int) -> tuple[int, int]:
    """Return -1 or 1, and the index after an optional sign at `index`."""
    byte = text[np.uint64(index)] if index < end else 0
    return -1 if byte == _MINUS else 1, index + (byte in (_MINUS, _PLUS))


@kernel
def pack_number(text: Any, start: int, end: int, name_key: np.uint64) -> np.uint64:
    """Pack `name_key` with `text[start:end]` parsed as a decimal number, such as 7, -0.25 or 1e-05, or with NaN."""
    packed_name = get_name_bits(name_key) << _NAME_SHIFT
    if start == end or text[np.uint64(start)] > _NINE or end - start > _MAX_NUMBER_LENGTH:
        return packed_name | _PACKED_NAN
    sign, digits_start = _parse_sign(text, start, end)
    number, index = parse_digits(text, digits_start, end, 0.0)
    digit_count, exponent = index - digits_start, 0
    if index < end and text[np.uint64(index)] == _POINT:
        number, stop = parse_digits(text, index + 1, end, number)
        digit_count, exponent, index = digit_count + stop - index - 1, index + 1 - stop, stop
    # An exponent must have a sign, so that an id such as 12e4 stays a category. Bit 5 makes ASCII lowercase.
    if (
        index + 2 < end
        and text[np.uint64(index)] | 32 == _LETTER_E
        and _parse_sign(text, index + 1, end)[1] == index + 2
    ):
        power, stop = parse_digits(text, index + 2, end, 0.0)
        exponent, index = exponent + _parse_sign(text, index + 1, end)[0] * int(min(power, 999)), stop
    number = sign * (number / 10.0**-exponent if exponent < 0 else number * 10.0**exponent)
    if index < end or not digit_count or not abs(number) < _MAX_MAGNITUDE:
        return packed_name | _PACKED_NAN
    bits = np.uint64(np.float32(number).view(np.uint32))
    return packed_name | bits << np.uint64(1) | np.uint64(number != np.floor(number))
