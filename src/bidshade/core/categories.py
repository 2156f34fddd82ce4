"""Normalization of categories (placements and feature values), and their 64-bit hash keys.

Saved models store the keys, so both the normalization and the hash are part of the file format.
"""

from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from bidshade.core.errors import InputError
from bidshade.core.jit import compile_nogil, kernel
from bidshade.core.numeric_features import pack_number, parse_digits
from bidshade.core.rng import GOLDEN_GAMMA, splitmix64_mix

STANDARD_FEATURES = ("exchange", "domain", "size", "country", "device_type")
FNV_OFFSET_BASIS = np.uint64(0xCBF29CE484222325)
_FNV_PRIME = np.uint64(0x100000001B3)
# Arrow formats floats in this range of magnitudes without an exponent, exactly as `format_category` does.
_MIN_PLAIN_FLOAT, _MAX_PLAIN_FLOAT = 1e-4, 1e7


@kernel
def _hash_byte(key: np.uint64, byte: int) -> np.uint64:
    return (key ^ np.uint64(byte)) * _FNV_PRIME


@kernel
def hash_bytes(text: Any, start: int, end: int, seed: np.uint64) -> np.uint64:
    """Return the mixed FNV-1a hash of `text[start:end]`, starting from `seed`. It is never 0, which means absent."""
    for index in range(start, end):
        seed = _hash_byte(seed, text[np.uint64(index)])
    return splitmix64_mix(seed) | np.uint64(1)


@kernel
def _is_slice_equal(text: Any, start: int, end: int, expected: bytes) -> bool:
    is_equal = end - start == len(expected)
    for offset in range(len(expected) if is_equal else 0):
        is_equal &= text[np.uint64(start + offset)] == expected[offset]
    return is_equal


@kernel
def hash_category(text: Any, start: int, end: int, seed: np.uint64) -> np.uint64:
    """Return `hash_bytes` of a category, after normalizing the forms that pandas writes to CSV files.

    "7.0", "1e-05" and "True" hash as "7", "0.00001" and "true".
    """
    if end - start < 3:
        return hash_bytes(text, start, end, seed)
    first_byte = text[np.uint64(start)]
    if first_byte > ord("9"):
        if _is_slice_equal(text, start, end, b"True") or _is_slice_equal(text, start, end, b"False"):
            return hash_bytes(text, start + 1, end, _hash_byte(seed, first_byte | 32))  # bit 5 makes ASCII lowercase
    elif (
        _is_slice_equal(text, end - 2, end, b".0")
        and parse_digits(text, start + (first_byte == ord("-")), end, 0.0)[1] == end - 2
    ):
        return hash_bytes(text, start, end - 2, seed)
    elif end - start >= 5 and _is_slice_equal(text, end - 4, end - 2, b"e-"):
        exponent, stop = parse_digits(text, end - 2, end, 0.0)
        fraction_start = start + 1 + (text[np.uint64(start + 1)] == ord("."))
        if (
            stop == end
            and first_byte > ord("0")
            and exponent
            and (fraction_start > start + 1 or fraction_start == end - 4)
            and parse_digits(text, fraction_start, end, 0.0)[1] == end - 4
        ):
            seed = _hash_byte(_hash_byte(seed, ord("0")), ord("."))
            for _ in range(int(exponent) - 1):
                seed = _hash_byte(seed, ord("0"))
            return hash_bytes(text, fraction_start, end - 4, _hash_byte(seed, first_byte))
    return hash_bytes(text, start, end, seed)


@kernel
def hash_combine(key: np.uint64, number: int | np.int64) -> np.uint64:
    """Return a nonzero key derived from `key` and an integer."""
    return splitmix64_mix(np.uint64(key) + np.uint64(number) * GOLDEN_GAMMA) | np.uint64(1)


def is_missing(cell: Any) -> bool:
    """Return whether `cell` is None, NaN, NA or NaT. pandas is not a dependency, so its types are matched by name."""
    if isinstance(cell, float | np.floating):
        return bool(cell != cell)
    return cell is None or type(cell).__name__ in ("NAType", "NaTType")


def format_category(category: Any) -> str:
    """Return the canonical string of a category, or "" if it is missing. 7, 7.0 and Decimal("7.0") all give "7"."""
    if isinstance(category, str):
        return category
    if type(category) is int or (type(category) is float and abs(category) >= _MIN_PLAIN_FLOAT and category % 1 > 0):
        return repr(category)  # the same result as the general rules below, and much faster
    if is_missing(category):
        return ""
    if isinstance(category, bytes):
        return category.decode(errors="backslashreplace")
    if isinstance(category, bool | np.bool_):
        return "true" if category else "false"
    if isinstance(category, float | np.floating) and category.is_integer():
        return str(int(category))
    if isinstance(category, float | np.floating | Decimal):
        text = str(category)
        text = format(Decimal(text), "f") if "e" in text or "E" in text else text
        return text.rstrip("0").removesuffix(".") if "." in text else text
    if isinstance(category, Iterable):
        raise InputError(f"a category must be a string or a number, got {type(category).__name__}")
    return str(category)


def format_category_column(categories: Any) -> pa.Array:
    """Return a sequence of categories as an Arrow string array, with `format_category` applied to each."""
    column = categories if isinstance(categories, pa.Array | pa.ChunkedArray) else _to_arrow_array(categories)
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if pa.types.is_nested(column.type):
        raise InputError(f"a category must be a string or a number, got {column.type}")
    if pa.types.is_dictionary(column.type):
        column = format_category_column(column.dictionary).take(column.indices)
    elif column.type not in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
        column = _cast_to_strings(column)
    column = column.cast(pa.string())
    return column.fill_null("") if column.null_count else column


def _to_arrow_array(categories: Any) -> pa.Array:
    try:
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(categories, from_pandas=True)
        return pa.array(map(format_category, categories), pa.string())
    except UnicodeEncodeError as error:
        raise InputError(f"a category is not valid Unicode: {error}") from error


def _cast_to_strings(column: pa.Array) -> pa.Array:
    if pa.types.is_integer(column.type):
        return column.cast(pa.string())
    if column.type not in (pa.float32(), pa.float64()):
        encoded = column.dictionary_encode()
        return pa.array(map(format_category, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)
    # Arrow's cast is far faster than `format_category`, which is only needed outside the plain range.
    numbers = column.to_numpy(zero_copy_only=False)
    needs_formatting = ~((np.abs(numbers) >= _MIN_PLAIN_FLOAT) & (np.abs(numbers) < _MAX_PLAIN_FLOAT))
    unique_numbers, indices = np.unique(numbers[needs_formatting], return_inverse=True)
    replacements = pa.array(map(format_category, unique_numbers), pa.string()).take(indices)
    return pc.replace_with_mask(column.cast(pa.string()), needs_formatting, replacements)


def hash_category_column(keys: NDArray[np.uint64], categories: pa.Array, name: str | None = None) -> None:
    """Write the key of each of `categories`, a result of `format_category_column`, to column 0 of `keys`.

    `name` is the feature's name, or None for placements. For a feature, column 1 receives the packed number, and an
    empty category has key 0.
    """
    _, offsets, text = categories.buffers()
    boundaries = np.frombuffer(offsets, np.int32)[categories.offset : categories.offset + len(categories) + 1]
    text_bytes = np.frombuffer(text or b"", np.uint8)
    boundaries.flags.writeable = text_bytes.flags.writeable = (
        False  # numba specializes on this flag, so make it uniform
    )
    _hash_string_buffer(keys, text_bytes, boundaries, (name or "").encode(), name is not None)


def hash_feature_name(name: str) -> np.uint64:
    """Return the FNV-1a hash of a feature name, mixed by SplitMix64. It is never 0.

    Parameters
    ----------
    name : str
        The feature name, which is hashed as UTF-8.

    Returns
    -------
    numpy.uint64
        The hash, which seeds the hashes of the feature's categories.
    """
    with np.errstate(over="ignore"):
        return hash_bytes(name.encode(), 0, len(name.encode()), FNV_OFFSET_BASIS)


@compile_nogil
def _hash_string_buffer(keys: Any, text: Any, offsets: Any, name: bytes, is_feature: bool) -> None:
    seed = hash_bytes(name, 0, len(name), FNV_OFFSET_BASIS) if is_feature else FNV_OFFSET_BASIS
    for row in range(len(keys)):
        is_absent = is_feature and offsets[row] == offsets[row + 1]
        keys[row, 0] = np.uint64(0) if is_absent else hash_category(text, offsets[row], offsets[row + 1], seed)
        if is_feature:
            keys[row, 1] = pack_number(text, offsets[row], offsets[row + 1], seed)
