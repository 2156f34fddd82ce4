"""Validation of auction arguments and columns, and their conversion to the types that kernels accept."""

import math
import sys
from collections.abc import Iterator, Mapping, Set, Sized
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from bidshade.core.categories import (
    STANDARD_FEATURES,
    format_category,
    format_category_column,
    hash_category_column,
    is_missing,
)
from bidshade.core.errors import InputError
from bidshade.core.prices import Tick, create_price_error, is_valid_price
from bidshade.core.timestamps import MAX_TIMESTAMP_SECONDS, create_timestamp_error, parse_timestamp
from bidshade.core.validation import to_float
from bidshade.shading.limits import KernelLimits, create_limit_order_error
from bidshade.shading.policy import MAX_FEATURES, MAX_WEIGHT

FIRST_PRICE = "first-price"
AUCTION_TYPES = (FIRST_PRICE, "second-price", "fixed-price")


def is_shaded(auction: str) -> bool:
    """Return whether bids are shaded in this type of auction. Raise InputError for an unknown type."""
    if auction not in AUCTION_TYPES:
        raise InputError(f"auction must be one of {', '.join(AUCTION_TYPES)}, got {auction!r}")
    return auction == FIRST_PRICE


def validate_features(features: object) -> Mapping[str, Any]:
    if features is None:
        return {}
    if not isinstance(features, Mapping):
        raise InputError(f"features must be a mapping of names to values, got {type(features).__name__}")
    if len(features) > MAX_FEATURES:
        raise InputError(f"features must have at most {MAX_FEATURES} entries, got {len(features)}")
    return features


def encode_categories(placement: Any, features: Mapping[str, Any]) -> bytes:
    """Return the placement, the feature names and the feature values as NUL-separated UTF-8."""
    fields = (placement, *features, *features.values())
    try:
        return "\0".join([field if type(field) is str else format_category(field) for field in fields]).encode()
    except UnicodeEncodeError as error:
        raise InputError(f"a placement or feature is not valid Unicode: {error}") from error


def parse_number_column(column: Any, name: str, row_count: int | None = None) -> NDArray[np.float64]:
    """Return `column` as float64, with NaN for missing entries. A scalar is broadcast to `row_count` rows."""
    array = np.asarray(column)
    if array.dtype.kind == "O":
        numbers = [math.nan if is_missing(cell) else to_float(cell, name) for cell in array.flat]
        array = np.reshape(numbers, array.shape)
    elif array.dtype == np.float32:
        array = array.astype(str).astype(np.float64)  # 0.7, not 0.699999988
    elif array.dtype.kind not in "fiu":
        raise InputError(f"{name} must contain numbers, got dtype {array.dtype}")
    return _broadcast_column(array, name, row_count).astype(np.float64, copy=False)


def parse_boolean_column(column: Any, name: str, row_count: int) -> NDArray[np.bool_]:
    array = _broadcast_column(np.asarray(column), name, row_count)
    if array.dtype.kind == "O":  # pandas' NA cannot be compared
        array = np.array([None if is_missing(cell) else cell for cell in array], object)
    _reject_invalid_rows(np.isin(array, (0, 1)), array, lambda flag: f"{name} must be true or false, got {flag!r}")
    return array.astype(bool)


def parse_price_column(
    column: Any, name: str, tick: Tick, row_count: int | None = None, missing: float | None = None
) -> Any:
    """Return validated CPM prices. NaN is replaced by `missing`, or rejected if `missing` is None."""
    prices = parse_number_column(column, name, row_count)
    is_valid: Any = is_valid_price(tick, prices)  # type: ignore[arg-type]
    if missing is not None and not np.all(is_valid):
        is_valid, prices = is_valid | np.isnan(prices), np.where(np.isnan(prices), missing, prices)
    _reject_invalid_rows(is_valid, prices, lambda price: create_price_error(name, price, tick))
    return prices


def parse_timestamp_column(column: Any, row_count: int) -> NDArray[np.float64]:
    """Return timestamps in seconds since 1970, with NaN for missing entries."""
    array = np.asarray(column)
    if array.dtype.kind == "M":
        array = (array - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    elif array.dtype.kind in "OU":
        seconds = [math.nan if is_missing(cell) or cell == "" else parse_timestamp(cell) for cell in array.flat]
        array = np.reshape(seconds, array.shape)
    times = parse_number_column(array, "timestamp", row_count)
    _reject_invalid_rows(~((times < 0) | (times > MAX_TIMESTAMP_SECONDS)), times, create_timestamp_error)
    return times


def parse_win_rate_column(column: Any, row_count: int) -> NDArray[np.float64]:
    rates = parse_number_column(column, "win_rate", row_count)
    is_valid = ~((rates <= 0) | (rates > 1))  # NaN means no target
    _reject_invalid_rows(is_valid, rates, lambda rate: f"win_rate must be above 0 and at most 1, got {rate!r}")
    return rates


def parse_limit_columns(min_bid: Any, max_bid: Any, max_shade: Any, row_count: int) -> dict[str, Any]:
    """Return, by name, the validated limits that are not None. Each is a column, with NaN for no limit."""
    columns = {}
    for name, column in zip(KernelLimits._fields, (min_bid, max_bid, max_shade), strict=True):
        if column is not None:
            columns[name] = limits = parse_number_column(column, name, row_count)
            high, expected = (1.0, "from 0 to 1") if name == "max_shade" else (sys.float_info.max, "finite and >= 0")
            is_valid = ~((limits < 0) | (limits > high))
            _reject_invalid_rows(is_valid, limits, f"{name} must be {expected}, got {{!r}}".format)
    if min_bid is not None and max_bid is not None:
        pairs = np.column_stack((columns["min_bid"], columns["max_bid"]))
        _reject_invalid_rows(~(pairs[:, 0] > pairs[:, 1]), pairs, lambda pair: create_limit_order_error(*pair))
    return columns


def is_valid_weight(weight: Any) -> Any:
    """Return whether 1 <= `weight` <= MAX_WEIGHT, elementwise for an array."""
    return (weight >= 1) & (weight <= MAX_WEIGHT)


def parse_weight_column(column: Any, row_count: int) -> NDArray[np.float64]:
    weights = parse_number_column(column, "weight", row_count)
    _reject_invalid_rows(is_valid_weight(weights), weights, create_weight_error)
    return weights


def create_weight_error(weight: Any) -> InputError:
    return InputError(
        f"weight must be from 1 to {MAX_WEIGHT:,.0f} (the inverse of a sampling probability), got {weight!r}"
    )


def parse_category_column(column: Any, name: str, row_count: int) -> pa.Array:
    """Return `column` as normalized Arrow strings. A scalar is broadcast to `row_count` rows."""
    if isinstance(column, str | bytes | Mapping | Set) or not isinstance(column, Sized):
        if isinstance(column, Iterator):
            raise InputError(f"{name} must be a column or a scalar, got an iterator")
        return pa.repeat(format_category(column), row_count)
    if len(column) != row_count:
        raise InputError(f"{name} has {len(column)} rows, expected {row_count}")
    return format_category_column(column)


def compute_key_matrix(placement: Any, features: Mapping[str, Any], row_count: int) -> NDArray[np.uint64]:
    """Return one row per auction: the placement's key, then the key and the packed number of each feature."""
    keys = np.empty((row_count, 1 + 2 * len(features)), np.uint64)
    hash_category_column(keys[:, :1], parse_category_column(placement, "placement", row_count))
    for index, (name, values) in enumerate(features.items()):
        categories = parse_category_column(values, name, row_count)
        hash_category_column(keys[:, 1 + 2 * index :], categories, format_category(name))
    return keys


def compute_shaded_mask(auction: Any, row_count: int) -> Any:
    """Return `is_shaded` for one auction type, or a boolean array for a column of them."""
    if isinstance(auction, str):
        return is_shaded(auction)
    types = parse_category_column(auction, "auction", row_count).dictionary_encode()
    return np.array([is_shaded(name) for name in types.dictionary.to_pylist()], bool)[types.indices.to_numpy()]


def extract_frame_columns(frame: Any, names: list[str], features: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of `BatchRunner.prepare_auctions` for a frame whose columns are `names`.

    An entry of `arguments` or `features` that is not None overrides the frame's column of that name.
    """
    if isinstance(features, str):
        features = [features]
    extra_features = features if isinstance(features, Mapping) else dict.fromkeys(features or ())
    for name in ("value", *(name for name, feature_columns in extra_features.items() if feature_columns is None)):
        if name not in names:
            raise InputError(f"the frame has no column {name!r}; its columns are {', '.join(map(str, names))}")
    requested = dict.fromkeys(name for name in STANDARD_FEATURES if name in names) | dict(extra_features)
    columns = {name: frame[name] if column is None and name in names else column for name, column in arguments.items()}
    feature_columns = {name: frame[name] if column is None else column for name, column in requested.items()}
    return {"values": frame["value"], "features": feature_columns, **columns}


def _broadcast_column(array: NDArray[Any], name: str, row_count: int | None) -> NDArray[Any]:
    if array.ndim == 0 and row_count is not None:
        return np.broadcast_to(array, row_count)
    if array.ndim != 1 or row_count not in (None, len(array)):
        length_text = "" if row_count is None else f" of {row_count} rows"
        raise InputError(f"{name} must be a column{length_text}, got shape {array.shape}")
    return array


def _reject_invalid_rows(is_valid: Any, array: NDArray[Any], format_error: Any) -> None:
    """Raise InputError for the first row where `is_valid` is false, with the text of `format_error(value)`."""
    if not is_valid.all():
        row = int(np.argmin(is_valid))
        raise InputError(f"at index {row}: {format_error(array[row : row + 1].tolist()[0])}")
