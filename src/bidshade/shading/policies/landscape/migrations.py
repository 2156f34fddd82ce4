"""Migration of `landscape` models from formats 1 and 2, approximately preserving their win curves.

A row of those formats holds a log-odds bias and a curve. It does not store its term kind, which is recovered by
inverting the hash of its key.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidshade.core.categories import FNV_OFFSET_BASIS
from bidshade.core.simd import LANE_COUNT
from bidshade.shading.policies import features
from bidshade.shading.policies.features import OUTCOME_COUNT, make_bucket_key
from bidshade.shading.policies.landscape import linear, objectives
from bidshade.shading.policies.landscape.curves import CURVE_CELL_COUNT, cell_to_column
from bidshade.shading.policies.landscape.groups import LEVEL, PRECISION
from bidshade.shading.policies.landscape.terms import INFORMATION_SUM, ROW_WIDTH, WEIGHTED_SUM
from bidshade.shading.policies.price_grid import LOG_PRICES, ticks_to_cell
from bidshade.shading.policies.serve_rate import LOG_DISCOUNT, SERVE_RATE_ROW_WIDTH

NamedArrays = dict[str, NDArray[Any]]

# Columns of an old row. Its curve follows the first LANE_COUNT columns, and has the current layout.
_BIAS, _BIAS_VARIANCE_REDUCTION, _FLOOR_WEIGHT = 1, 2, 3
_WEIGHT_COLUMNS = LANE_COUNT + np.array([cell_to_column(cell) for cell in range(CURVE_CELL_COUNT)])
_FORMAT_1_LEVEL, _FORMAT_1_SLOPE, _FORMAT_1_QUADRATIC = 1.8, 1.72, 0.1  # the prior curve of format 1
# All groups get the same prior variance, so that the conversion of a bias does not depend on its kind.
_LEVEL_VARIANCE = 0.1
# Indexed by the current kinds. A curve's variance reductions are relative to these.
_CURVE_VARIANCES = (0.023, 0.053, 0.016, 0.024, 0.56, 0.14, 0.0, 0.035, 0.0, 0.008, 0.003, 0.0)
_FLOOR_LOG_ODDS = -7.0  # negligible, because the old formats have no floor component
_MAX_INFORMATION = 0.25  # per outcome: the maximum of p (1 - p)
_VARIANCE_HALF_COUNT = 200  # the outcome count at which the global weights get half their prior variance
_MIN_VARIANCE_FRACTION = 0.02  # the lower bound of that fraction; a round number
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15  # the multiplier in `hash_combine`


def migrate_landscape_arrays(
    arrays: NamedArrays, version: int, defaults: Mapping[str, NDArray[Any]], curve_capacity: int
) -> None:
    """Convert `arrays` in place from format `version`. `defaults` holds the arrays of a new model."""
    rows, entries = np.array(arrays["rows"]), arrays["entries"]
    state = {name[4:]: array[0] for name, array in arrays.items() if name.startswith("own.")}
    with np.errstate(over="ignore"):
        kinds, buckets, parents = _find_kinds(entries["key"], rows[:, OUTCOME_COUNT])
        if version == 1:
            state |= _migrate_format_1(rows, state, kinds, buckets)
        _merge_removed_kinds(rows, entries["key"], _list_merges(kinds, buckets, parents, entries["key"], state))
    for row in np.flatnonzero(kinds == features.VALUE_MEDIUM):
        _add_quadratic_term(rows[row], buckets[row], state["bend"])
    bound = rows[kinds == features.CONSTANT, :SERVE_RATE_ROW_WIDTH].sum(axis=0, dtype=np.float64)
    # A category whose serve rate was under half of the market's gets a lower level, which preserves its win rate.
    extra_discount = np.where(rows[:, OUTCOME_COUNT] > 0, rows[:, LOG_DISCOUNT] - bound[LOG_DISCOUNT], 0)
    rows[:, _BIAS] -= np.where(extra_discount > math.log(2), extra_discount, 0)

    arrays["constants"] = defaults["constants"].copy()
    arrays["constants"]["curve_variance"] = _CURVE_VARIANCES
    arrays |= _split_rows(rows, entries, arrays["table"], curve_capacity)
    state |= _migrate_global_state(state, defaults) | {"serve_rate_bound": bound, "log_discount": bound[LOG_DISCOUNT]}
    arrays |= {f"own.{name}": np.array([value]) for name, value in state.items()}


def _migrate_format_1(
    rows: NDArray[Any], policy_state: Mapping[str, Any], kinds: NDArray[np.int64], buckets: NDArray[np.int64]
) -> dict[str, Any]:
    """Convert to format 2. Format 1 has a learned factor per kind, and separate weights for bids at the floor."""
    rows[:, _BIAS] *= 1 + policy_state["shift_trust"][kinds]
    rows[:, _WEIGHT_COLUMNS] *= 1 + policy_state["trust"][kinds, None]
    global_floor_weight = rows[kinds == features.CONSTANT, _FLOOR_WEIGHT].sum()
    for row in np.flatnonzero(kinds == features.FLOOR):
        rows[row, LANE_COUNT + cell_to_column(int(buckets[row]))] += rows[row, _FLOOR_WEIGHT] + global_floor_weight
    rows[:, _FLOOR_WEIGHT:LANE_COUNT] = 0
    controller = np.zeros(8, np.float32)
    for column, name in (
        (objectives.LOG_MULTIPLIER, "log_win_worth"), (objectives.RECENT_GAIN, "recent_wins"),
        (objectives.RECENT_BID_COUNT, "recent_bids"), (objectives.PROBED_LOSS, "probed_gain"),
        (objectives.PREDICTED_LOSS, "predicted_gain"),
    ):  # fmt: skip
        controller[column] = policy_state[name]
    level = _FORMAT_1_LEVEL - _FORMAT_1_SLOPE * math.log(2) + policy_state["mood"]
    return {
        "shared": (level, _FORMAT_1_SLOPE, _FORMAT_1_SLOPE + policy_state["value_weight"], 0.0, 0.0),
        "bend": _FORMAT_1_QUADRATIC,
        "controller": controller,
        "wins": policy_state["outcomes"] * policy_state["results"][1] / max(policy_state["results"].sum(), 1.0),
        "uses_minimums": policy_state["has_seen_prices"],
        "outbid": policy_state["results_priced"][0],
    }


def _list_merges(
    kinds: NDArray[np.int64], buckets: NDArray[np.int64], parents: NDArray[np.int64], keys: NDArray[np.uint64],
    policy_state: Mapping[str, Any],
) -> Iterator[tuple[np.uint64, np.uint64]]:  # fmt: skip
    """Yield (source key, target key) for each row of a removed kind and each row that inherits its weights."""
    for row in np.flatnonzero(kinds == features.WEEKDAY):
        yield keys[row], make_bucket_key(features.CONSTANT, FNV_OFFSET_BASIS, 0)
    for row in np.flatnonzero(kinds == features.VALUE_COARSE):
        for bucket in range(4 * buckets[row], 4 * buckets[row] + 4):
            yield keys[row], make_bucket_key(features.VALUE_MEDIUM, FNV_OFFSET_BASIS, bucket)
    for row in np.flatnonzero(kinds == features.PLACEMENT_VALUE_FINE):
        yield keys[row], make_bucket_key(features.PLACEMENT_VALUE, keys[parents[row]], int(buckets[row]) >> 2)
    for name in filter(None, policy_state.get("amount_names", ())):
        for bucket in range(16):
            coarse_key = make_bucket_key(features.NUMERIC_COARSE, name, bucket >> 2)
            yield coarse_key, make_bucket_key(features.NUMERIC_FINE, name, bucket)


def _merge_removed_kinds(
    rows: NDArray[Any], keys: NDArray[np.uint64], merges: Iterator[tuple[np.uint64, np.uint64]]
) -> None:
    row_by_key, columns = dict(zip(keys.tolist(), range(len(keys)), strict=True)), [_BIAS, *_WEIGHT_COLUMNS]
    sources = []
    for source_key, target_key in merges:
        source, target = row_by_key.get(int(source_key)), row_by_key.get(int(target_key))
        if source and target:
            fraction = min(rows[source, OUTCOME_COUNT] / max(rows[target, OUTCOME_COUNT], 1), 1)
            rows[target, columns] += rows[source, columns] * fraction
            sources.append(source)
    rows[sources] = 0


def _add_quadratic_term(row: NDArray[Any], bucket: int, coefficient: float) -> None:
    """Add the old formats' log-odds term, -coefficient * ln(2 price / value)^2, to a value bucket's curve."""
    log_value = (bucket + 0.5) * math.log(2) / 4
    last_cell = ticks_to_cell(int(math.exp(log_value) * 2**0.125) + 1)
    cells = np.arange(max(last_cell + 1 - CURVE_CELL_COUNT, 1), last_cell + 1)
    row[_WEIGHT_COLUMNS[cells % CURVE_CELL_COUNT]] -= coefficient * (LOG_PRICES[cells] - log_value + math.log(2)) ** 2


def _split_rows(old: NDArray[Any], entries: NDArray[Any], table: NDArray[Any], curve_capacity: int) -> NamedArrays:
    """Return the main and curve tables. Curves beyond `curve_capacity`, the least used, are averaged into the level."""
    counts, curve_rows = old[:, OUTCOME_COUNT], np.flatnonzero(old[:, LANE_COUNT:].any(axis=1))
    retained, dropped = np.split(curve_rows[np.argsort(-counts[curve_rows], kind="stable")], [curve_capacity - 1])
    weights, reductions = old[dropped][:, _WEIGHT_COLUMNS], old[dropped][:, _WEIGHT_COLUMNS + LANE_COUNT]
    old[dropped, _BIAS] += (weights * reductions).sum(axis=1) / (reductions.sum(axis=1) + 1e-9)

    rows, reduction = np.zeros((len(old), ROW_WIDTH), np.float32), old[:, _BIAS_VARIANCE_REDUCTION]
    information = np.minimum(reduction / np.maximum(1 - reduction, 1e-4) / _LEVEL_VARIANCE, _MAX_INFORMATION * counts)
    rows[:, OUTCOME_COUNT], rows[:, INFORMATION_SUM + LEVEL] = counts, information
    rows[:, WEIGHTED_SUM + LEVEL] = old[:, _BIAS] * (information + 1 / _LEVEL_VARIANCE)
    is_controller = counts == 0  # a campaign's controller row has no outcome count
    rows[is_controller] = old[is_controller, :ROW_WIDTH]

    retained, curve_table = np.r_[0, retained], table.copy()
    curve_table["used"], curve_table["hand"] = len(retained), 0
    curves = {
        "curves.rows": old[retained, LANE_COUNT:],
        "curves.entries": entries[retained],
        "curves.table": curve_table,
    }
    return {"rows": rows, **curves}


def _migrate_global_state(policy_state: Mapping[str, Any], defaults: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
    level, slope, value_weight, bid_weight, bid_step = policy_state["shared"]
    weights, groups = np.zeros_like(defaults["own.weights"][0]), defaults["own.groups"][0].copy()
    weights[linear.BASE_LOG_SLOPE], weights[linear.BASE_FLOOR_LOG_ODDS] = math.log(slope), _FLOOR_LOG_ODDS
    weights[linear.INTERCEPT] = level + slope * (math.log(2) + defaults["constants"]["log_pivot_ratio"][0])
    weights[[linear.LOG_VALUE, linear.LOG_CURRENT_BID, linear.CURRENT_BID_STEP]] = (value_weight, bid_weight, bid_step)
    groups[:, PRECISION + LEVEL] = 1 / _LEVEL_VARIANCE
    variance_fraction = max(1 / (1 + policy_state["outcomes"] / _VARIANCE_HALF_COUNT), _MIN_VARIANCE_FRACTION)
    return {
        "weights": weights,
        "covariance": defaults["own.covariance"][0] * variance_fraction,
        "groups": groups,
        "mean_win_rate": policy_state["wins"] / max(policy_state["outcomes"], 1),
    }


def _find_kinds(keys: NDArray[np.uint64], outcome_counts: NDArray[np.float32]) -> tuple[NDArray[np.int64], ...]:
    """Return each row's kind, its bucket if it has one, and its placement's row index if it is a value cross."""
    # A placement with this many outcomes would have a value cross, so a row without one is a category.
    # A row with fewer outcomes is ambiguous.
    kinds = np.where(outcome_counts > features.MIN_CROSS_OUTCOME_COUNT, features.CATEGORY, features.PLACEMENT)
    buckets, parent_rows, order = np.zeros(len(keys), np.int64), np.zeros(len(keys), np.int64), np.argsort(keys)
    for lowest_bit in (0, 1):  # `hash_combine` overwrites this bit
        words = _invert_splitmix64_mix(keys & ~np.uint64(1) | np.uint64(lowest_bit))
        payloads = (words - FNV_OFFSET_BASIS) * np.uint64(pow(_GOLDEN_GAMMA, -1, 2**64))
        is_bucket = payloads < 2**44  # an unrelated key gives a uniform 64-bit number
        buckets[is_bucket], kinds[is_bucket] = np.divmod(payloads[is_bucket].astype(np.int64), features.KEY_STRIDE)
        # The bucket counts cover 42 octaves of the value.
        for kind, count in ((features.PLACEMENT_VALUE, 84), (features.PLACEMENT_VALUE_FINE, 336)):
            for bucket in range(count):
                parents = words - np.uint64((bucket * features.KEY_STRIDE + kind) * _GOLDEN_GAMMA % 2**64)
                matches = order[np.minimum(np.searchsorted(keys, parents, sorter=order), len(keys) - 1)]
                is_cross = keys[matches] == parents
                kinds[is_cross], kinds[matches[is_cross]] = kind, features.PLACEMENT
                buckets[is_cross], parent_rows[is_cross] = bucket, matches[is_cross]
    return kinds, buckets, parent_rows


def _invert_splitmix64_mix(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return the inverse of `rng.splitmix64_mix` for each element of `words`."""
    for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
        words = (words ^ words >> np.uint64(shift) ^ words >> np.uint64(2 * shift)) * np.uint64(pow(factor, -1, 2**64))
    return words
