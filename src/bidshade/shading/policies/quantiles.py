"""Online quantile binning of numeric features, which gives equally populated bins at any scale.

Each feature has a reservoir sample (Vitter's algorithm R). A feature becomes numeric at its first non-integer value,
or when it is declared in `amounts`.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from bidshade.core.categories import hash_feature_name
from bidshade.core.errors import InputError
from bidshade.core.jit import kernel
from bidshade.core.numeric_features import get_name_bits, is_fraction, is_number, unpack_number
from bidshade.core.rng import splitmix64_mix
from bidshade.core.simd import LANE_COUNT, broadcast, load_vector, reduce_sum
from bidshade.shading.policy import MAX_FEATURES, Model

_RESERVOIR_SIZE = 256
_MAX_POPULATION_SIZE = 200_000  # bounds the replacement probability from below, so the sample tracks a change of scale
NUMERIC_FEATURE_STATE = (
    ("numeric_feature_names", "u8", MAX_FEATURES), ("numeric_value_counts", "i8", MAX_FEATURES),
    ("numeric_last_used", "i8", MAX_FEATURES), ("numeric_samples", "f4", (MAX_FEATURES, _RESERVOIR_SIZE)),
)  # fmt: skip


@kernel
def find_numeric_feature_slot(model: Model, packed_number: np.uint64) -> int:
    """Return the index of the feature's reservoir, or -1 if the feature or this value is not numeric."""
    names = model.own.numeric_feature_names
    for slot in range(MAX_FEATURES if is_number(packed_number) else 0):
        if names[slot] == get_name_bits(packed_number):
            return slot
        if not names[slot]:
            break
    return -1


@kernel
def _get_sample_size(model: Model, slot: int) -> int:
    return min(max(model.own.numeric_value_counts[slot], 0), _RESERVOIR_SIZE)


@kernel
def compute_quantile_bin(model: Model, slot: int, packed_number: np.uint64, bin_count: int) -> int:
    """Return the value's bin in [0, bin_count), or -1 if `slot` is -1 or has fewer than LANE_COUNT samples."""
    if slot < 0:
        return -1
    value, samples, ranks = unpack_number(packed_number), model.own.numeric_samples[slot], broadcast(0.0)
    size = _get_sample_size(model, slot)
    for start in range(0, size - LANE_COUNT + 1, LANE_COUNT):
        ranks += load_vector(samples, start) < value
    return int(reduce_sum(ranks) + 0.5) * bin_count // ((size & -LANE_COUNT) + 1) if size >= LANE_COUNT else -1


@kernel
def update_reservoir(model: Model, packed_number: np.uint64) -> None:
    """Add a value to its feature's reservoir, allocating one at the feature's first non-integer value."""
    state, slot = model.own, find_numeric_feature_slot(model, packed_number)
    if slot < 0:
        if not is_fraction(packed_number):
            return
        slot = 0
        for index in range(MAX_FEATURES):  # select the first free slot, or the least recently used
            slot = index if state.numeric_last_used[index] < state.numeric_last_used[slot] else slot
        state.numeric_feature_names[slot], state.numeric_value_counts[slot] = get_name_bits(packed_number), 0
    value_counts, sample_index = state.numeric_value_counts, _get_sample_size(model, slot)
    if sample_index == _RESERVOIR_SIZE:
        # Hash the clock instead of drawing from `rng`: learning must not depend on a replica's random state.
        random_bits = int(splitmix64_mix(np.uint64(model.table.clock)) >> np.uint64(1))
        sample_index = random_bits % min(value_counts[slot] + 1, _MAX_POPULATION_SIZE)
    if sample_index < _RESERVOIR_SIZE:
        state.numeric_samples[slot, sample_index] = unpack_number(packed_number)
    value_counts[slot] += 1
    state.numeric_last_used[slot] = max(state.numeric_last_used[slot], model.table.clock)


def declare_numeric_features(policy_state: Any, names: Iterable[str]) -> None:
    """Reserve a reservoir for each of `names`. Raise InputError if more than MAX_FEATURES would be needed."""
    name_hashes = policy_state["numeric_feature_names"]
    for name in names:
        name_hash = get_name_bits(hash_feature_name(name))
        if name_hash not in name_hashes:
            if name_hashes.all():
                raise InputError(f"cannot add {name!r} to amounts: a model takes at most {MAX_FEATURES} amounts")
            name_hashes[np.count_nonzero(name_hashes)] = name_hash
        policy_state["numeric_last_used"][name_hashes == name_hash] = np.iinfo(np.int64).max  # never evicted
