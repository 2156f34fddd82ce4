"""Construction of the Auction that a policy receives, from text or from precomputed keys."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidshade.core.categories import FNV_OFFSET_BASIS, hash_bytes, hash_category, hash_feature_name
from bidshade.core.jit import kernel
from bidshade.core.numeric_features import pack_number
from bidshade.core.prices import compute_bid_range, price_to_ticks
from bidshade.shading.bids import KernelBidContext
from bidshade.shading.policy import Auction, Model

_EXCHANGE_NAME_KEY = hash_feature_name("exchange")


@kernel
def _add_feature(model: Model, count: int, key: np.uint64, packed_number: np.uint64) -> int:
    """Insert a feature and return the new count. Keys stay sorted, so that feature order cannot affect a bid."""
    slot = count
    while slot and model.feature_keys[slot - 1] > key:
        model.feature_keys[slot] = model.feature_keys[slot - 1]
        model.packed_numbers[slot] = model.packed_numbers[slot - 1]
        slot -= 1
    model.feature_keys[slot], model.packed_numbers[slot] = key, packed_number
    return count + 1


@kernel
def add_text_feature(model: Model, count: int, name_key: np.uint64, text: Any, start: int, end: int) -> np.uint64:
    """Insert the feature whose value is `text[start:end]` after `count` others, and return its key."""
    key = hash_category(text, start, end, name_key)
    _add_feature(model, count, key, pack_number(text, start, end, name_key))
    return key


@kernel
def create_auction(model: Model, context: KernelBidContext, placement: np.uint64, count: int) -> Auction:
    value = price_to_ticks(model.tick, context.value)
    low, high = compute_bid_range(model.tick, context.floor, context.value)
    current_bid = price_to_ticks(model.tick, context.current_bid) if context.current_bid > 0 else 0.0
    return Auction(
        value, value, low, high, context.time, context.win_rate, placement, model.feature_keys[:count],
        model.packed_numbers[:count], current_bid, math.inf, context.shaded, context.goal, context.goal_target,
    )  # fmt: skip


@kernel
def keys_to_auction(model: Model, context: KernelBidContext, keys: NDArray[np.uint64]) -> Auction:
    """Build an Auction from one row of `inputs.compute_key_matrix`."""
    count = 0
    for column in range(1, len(keys), 2):
        if keys[column]:
            count = _add_feature(model, count, keys[column], keys[column + 1])
    return create_auction(model, context, keys[0], count)


@kernel
def find_separator(encoded: Any, start: int, end: int) -> int:
    while start < end and encoded[np.uint64(start)]:
        start += 1
    return start


@kernel
def decode_auction(
    model: Model, context: KernelBidContext, encoded: Any, start: int, end: int, feature_count: int
) -> tuple[Auction, np.uint64, bool]:
    """Build an Auction from `encoded[start:end]`, in the format of `BidContext.encoded_categories`.

    Also return the key of the `exchange` feature, or 0, and whether the number of fields matches `feature_count`.
    """
    exchange_key = np.uint64(0)
    name_end = value_end = find_separator(encoded, start, end)
    placement, count = hash_category(encoded, start, name_end, FNV_OFFSET_BASIS), 0
    for _ in range(feature_count):
        value_end = find_separator(encoded, value_end + 1, end)
    for _ in range(feature_count):
        name_start, name_end = name_end + 1, find_separator(encoded, name_end + 1, end)
        value_start, value_end = value_end + 1, find_separator(encoded, value_end + 1, end)
        if value_start < value_end:
            name_key = hash_bytes(encoded, name_start, name_end, FNV_OFFSET_BASIS)
            key, count = add_text_feature(model, count, name_key, encoded, value_start, value_end), count + 1
            exchange_key = key if name_key == _EXCHANGE_NAME_KEY else exchange_key
    return create_auction(model, context, placement, count), exchange_key, value_end == end
