"""Feature extraction for the model-based policies. Each term (a category or a bin) has a row in the main table."""

import math
from typing import Any

import numpy as np

from bidshade.core.categories import FNV_OFFSET_BASIS, hash_combine
from bidshade.core.jit import kernel
from bidshade.core.numeric_features import get_name_bits, is_fraction, is_number
from bidshade.core.rng import splitmix64_mix
from bidshade.shading.policies.price_grid import ticks_to_cell
from bidshade.shading.policies.quantiles import (
    NUMERIC_FEATURE_STATE,
    compute_quantile_bin,
    find_numeric_feature_slot,
    update_reservoir,
)
from bidshade.shading.policy import MAX_FEATURES, Auction, Model
from bidshade.shading.table import NULL_ROW, claim, find, mark_row_used

# Term kinds. A policy may use a different prior for each kind.
(
    CONSTANT, VALUE_COARSE, VALUE_MEDIUM, VALUE_EXACT, PLACEMENT, PLACEMENT_VALUE, PLACEMENT_VALUE_FINE,
    CATEGORY, FLOOR, HOUR, WEEKDAY, NUMERIC_COARSE, NUMERIC_FINE, CURRENT_BID, CURRENT_BID_RATIO,
) = range(15)  # fmt: skip
MAX_BASELINE_TERMS = 3 * MAX_FEATURES + 15  # a category and two bins for each feature, and one of each kind
# Multiplies the bucket in stored keys, so it cannot change. Kinds >= KEY_STRIDE are distinguished by their parent key.
KEY_STRIDE = 11

OUTCOME_COUNT = 0  # the column of a row that counts its outcomes
_TYPICAL_VALUE_SAMPLE_SIZE = 50
_EXACT_VALUE_STEPS_PER_TICK = 4096  # the resolution at which two values count as equal; a round number
CURRENT_BID_KEY = np.uint64(0x63757272656E74)
_RECENT_VALUE_COUNT, _EXACT_VALUE_TTL_OUTCOMES = 1024, 60_000
FEATURE_STATE = (
    ("recent_value_keys", "u8", _RECENT_VALUE_COUNT),  # a direct-mapped cache that detects repeated values
    *NUMERIC_FEATURE_STATE, ("outcome_count", "f8"), ("typical_log_value", "f8"),
    ("has_fractional_categories", "?"),  # whether the table may have category rows for non-integer feature values
)  # fmt: skip

# The outcomes that a placement needs before it is crossed with half-octave and eighth-octave value buckets.
MIN_CROSS_OUTCOME_COUNT, _MIN_FINE_CROSS_OUTCOME_COUNT = 8, 2_000


def create_term_fields(max_term_count: int) -> tuple[tuple[Any, ...], ...]:
    """Return the scratch fields of one auction. The first `term_count` items of each array are valid."""
    return (
        ("term_count", "i8"),
        ("serve_rate", "f8"),
        ("term_keys", "u8", max_term_count),
        ("term_kinds", "i8", max_term_count),
        ("term_rows", "i8", max_term_count),
    )


@kernel
def add_term(model: Model, kind: int, key: np.uint64) -> int:
    """Append a term to scratch, and return its row index, which is NULL_ROW for an unknown key."""
    scratch = model.scratch
    row_index, term_index = find(model, key), np.uint64(scratch.term_count)
    scratch.term_keys[term_index], scratch.term_kinds[term_index] = key, kind
    scratch.term_rows[term_index] = row_index
    scratch.term_count += 1
    return row_index


@kernel
def make_bucket_key(kind: int, parent_key: np.uint64, bucket: int) -> np.uint64:
    return hash_combine(parent_key, bucket * KEY_STRIDE + kind)


@kernel
def _add_bucket_term(model: Model, kind: int, parent_key: np.uint64, bucket: int) -> None:
    add_term(model, kind, make_bucket_key(kind, parent_key, bucket))


@kernel
def compute_value_bucket(log_value: float) -> int:
    """Return the bucket index of a value, in eighths of an octave. `log_value` is ln(ticks)."""
    return int(log_value * (8 / math.log(2)) + 1e-6)


@kernel
def make_exact_value_key(value: float) -> np.uint64:
    return make_bucket_key(VALUE_EXACT, FNV_OFFSET_BASIS, int(value * _EXACT_VALUE_STEPS_PER_TICK + 0.5))


@kernel
def has_placement(auction: Auction) -> bool:
    """Return whether the placement key differs from the hash of the empty string."""
    return auction.placement != splitmix64_mix(FNV_OFFSET_BASIS) | np.uint64(1)


@kernel
def is_recurring_value(model: Model, row_index: int) -> bool:
    """Return whether an exact value's row exists and was updated within _EXACT_VALUE_TTL_OUTCOMES.

    Equal values often identify the same inventory, but only while they keep recurring.
    """
    return (
        row_index != NULL_ROW and model.table.clock - model.entries[row_index].last_update <= _EXACT_VALUE_TTL_OUTCOMES
    )


@kernel
def is_category(model: Model, key: np.uint64, packed_number: np.uint64) -> bool:
    """Return whether a feature value may be a category. A non-integer is one only if its row already exists."""
    return not is_fraction(packed_number) or (model.own.has_fractional_categories and find(model, key) != NULL_ROW)


@kernel
def get_current_bid_buckets(auction: Auction) -> tuple[int, int]:
    """Return the bucket of `current_bid` in thirds of an octave, and that of `current_bid / value` in eighths."""
    bid_bucket = int(math.log2(max(auction.current_bid, 1.0)) * 3)
    return bid_bucket, int(min(auction.current_bid / auction.value + 1e-3, 1.0) * 8)


@kernel
def extract_features(model: Model, auction: Auction, log_value: float) -> None:
    """Write the auction's terms to scratch. A term with no outcomes has the row index NULL_ROW."""
    model.scratch.term_count = 0
    value_bucket = compute_value_bucket(log_value)
    _add_bucket_term(model, CONSTANT, FNV_OFFSET_BASIS, 0)
    _add_bucket_term(model, VALUE_COARSE, FNV_OFFSET_BASIS, value_bucket >> 3)
    _add_bucket_term(model, VALUE_MEDIUM, FNV_OFFSET_BASIS, value_bucket >> 1)
    if not is_recurring_value(model, add_term(model, VALUE_EXACT, make_exact_value_key(auction.value))):
        model.scratch.term_count -= 1
    if auction.low > 1:
        _add_bucket_term(model, FLOOR, FNV_OFFSET_BASIS, ticks_to_cell(auction.low))
    if has_placement(auction):
        outcome_count = model.rows[add_term(model, PLACEMENT, auction.placement), OUTCOME_COUNT]
        if outcome_count >= MIN_CROSS_OUTCOME_COUNT:
            _add_bucket_term(model, PLACEMENT_VALUE, auction.placement, value_bucket >> 2)
        if outcome_count >= _MIN_FINE_CROSS_OUTCOME_COUNT:
            _add_bucket_term(model, PLACEMENT_VALUE_FINE, auction.placement, value_bucket)
    for index in range(len(auction.feature_keys)):
        key, packed_number = auction.feature_keys[index], auction.packed_numbers[index]
        if is_category(model, key, packed_number):
            add_term(model, CATEGORY, key)
        quantile_bin = compute_quantile_bin(model, find_numeric_feature_slot(model, packed_number), packed_number, 16)
        if quantile_bin >= 0:
            _add_bucket_term(model, NUMERIC_COARSE, get_name_bits(packed_number), quantile_bin >> 2)
            _add_bucket_term(model, NUMERIC_FINE, get_name_bits(packed_number), quantile_bin)
    if auction.current_bid:
        bid_bucket, ratio_bucket = get_current_bid_buckets(auction)
        _add_bucket_term(model, CURRENT_BID, CURRENT_BID_KEY, bid_bucket)
        _add_bucket_term(model, CURRENT_BID_RATIO, CURRENT_BID_KEY, ratio_bucket)
    if not math.isnan(auction.time):
        hours = int(auction.time) // 3600
        _add_bucket_term(model, HOUR, FNV_OFFSET_BASIS, hours % 24)
        _add_bucket_term(model, WEEKDAY, FNV_OFFSET_BASIS, hours // 24 % 7)


@kernel
def prepare_term_rows(model: Model, auction: Auction) -> None:
    """Allocate missing rows for the terms in scratch, count the outcome in each, and record the auction's values."""
    scratch, row_indexes = model.scratch, model.scratch.term_rows
    for term_index in range(scratch.term_count):
        if row_indexes[term_index] != NULL_ROW:
            mark_row_used(model, row_indexes[term_index])
    # Allocate in a second pass, so that it cannot evict this auction's existing rows.
    for term_index in range(scratch.term_count):
        if row_indexes[term_index] == NULL_ROW:
            row_indexes[term_index] = claim(model, scratch.term_keys[term_index])
        model.rows[row_indexes[term_index], OUTCOME_COUNT] += 1
    for packed_number in auction.packed_numbers:
        if is_number(packed_number):
            update_reservoir(model, packed_number)
    key = make_exact_value_key(auction.value)
    cache_index = (key >> np.uint64(40)) % np.uint64(_RECENT_VALUE_COUNT)
    if model.own.recent_value_keys[cache_index] == key:
        claim(model, key)  # an exact value gets a row on its second occurrence
    model.own.recent_value_keys[cache_index] = key


@kernel
def get_typical_log_value(model: Model, log_value: float) -> float:
    """Return the log value on which priors are centred, for scale invariance; `log_value` before any outcome."""
    return model.own.typical_log_value if model.own.outcome_count else log_value


@kernel
def count_outcome(model: Model, log_value: float) -> None:
    """Count an outcome. `typical_log_value` is the mean over the first _TYPICAL_VALUE_SAMPLE_SIZE outcomes."""
    state = model.own
    state.outcome_count += 1
    if state.outcome_count <= _TYPICAL_VALUE_SAMPLE_SIZE:
        state.typical_log_value += (log_value - state.typical_log_value) / state.outcome_count
