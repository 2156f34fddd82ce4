"""Feature attribution: contributions to one auction's log-odds, and importances over recent auctions."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidshade.core.categories import hash_feature_name
from bidshade.core.logistic import sigmoid
from bidshade.core.numeric_features import get_name_bits
from bidshade.shading.policies.landscape import groups
from bidshade.shading.policies.landscape.curves import cell_to_column
from bidshade.shading.policies.landscape.groups import FIRST_FEATURE_GROUP, FIRST_PAIR_GROUP
from bidshade.shading.policies.landscape.terms import get_linear_effect
from bidshade.shading.policies.price_grid import ticks_to_cell

_BUILT_IN_NAMES = {
    groups.VALUE: "value", groups.EXACT_VALUE: "value", groups.FLOOR: "floor", groups.PLACEMENT: "placement",
    groups.PLACEMENT_VALUE: "placement x value", groups.HOUR: "hour", groups.CURRENT_BID: "current_bid",
    groups.CURRENT_BID_RATIO: "current_bid",
}  # fmt: skip


def get_contributions(
    policy_state: Any, scratch: Any, curves: NDArray[Any], features: list[str], ticks: int
) -> dict[str, float]:
    """Return each feature's first-order contribution to the log-odds at `ticks`, for the auction in scratch.

    Levels are centred on their group's mean, because an offset common to all categories is not specific to this one.
    """
    names, totals = _get_group_names(policy_state, features), defaultdict(float, dict.fromkeys(features, 0.0))
    slope_term = (math.log(ticks) - scratch.log_pivot) * scratch.slope
    odds_fraction = sigmoid(slope_term + scratch.level - scratch.floor_log_odds)
    level_derivative = odds_fraction * scratch.attenuation
    # The VALUE_WEIGHT effect is attributed to the value, by `get_linear_effect`.
    derivatives = np.array([level_derivative, odds_fraction * slope_term, 1 - odds_fraction, 0.0])
    contributions = scratch.effects[: scratch.term_count] @ derivatives
    column = cell_to_column(max(ticks_to_cell(ticks), scratch.first_cell))
    for index in range(scratch.curve_count):
        weight = curves.flat[scratch.curve_offsets[index] + column]
        contributions[scratch.curve_term_indexes[index]] += weight * scratch.curve_trusts[index]
    for term_index, contribution in enumerate(contributions):
        group = scratch.term_groups[term_index]
        level = get_linear_effect(policy_state, scratch, term_index)
        if group not in scratch.term_groups[:term_index]:
            level -= policy_state.groups[group, groups.EFFECT_MEAN]
        if group in names:
            totals[names[group]] += contribution + level * level_derivative
    return _sort_by_magnitude(totals)


def get_importances(policy_state: Any, features: list[str]) -> dict[str, float]:
    """Return the standard deviation of each feature's effect on the level over recent auctions, largest first."""
    variances = defaultdict[str, float](float)
    for group, name in _get_group_names(policy_state, features).items():
        if policy_state.groups[group, groups.SAMPLE_COUNT]:
            variances[name] += max(policy_state.groups[group, groups.EFFECT_VARIANCE], 0.0)
    return _sort_by_magnitude({name: math.sqrt(variance) for name, variance in variances.items()})


def _get_group_names(policy_state: Any, features: list[str]) -> dict[int, str]:
    """Return the display name of each group index. A pair is omitted unless both of its parents have a name."""
    names = dict(_BUILT_IN_NAMES)
    for feature in features:
        for slot in np.flatnonzero(policy_state.group_name_hashes == get_name_bits(hash_feature_name(feature))):
            names[FIRST_FEATURE_GROUP + int(slot)] = feature
    for index, parents in enumerate(policy_state.pair_parents[: policy_state.pair_count].tolist()):
        if all(parent in names for parent in parents):
            names[FIRST_PAIR_GROUP + index] = " x ".join(sorted(names[parent] for parent in parents))
    return names


def _sort_by_magnitude(values: dict[str, float]) -> dict[str, float]:
    return {name: float(value) for name, value in sorted(values.items(), key=lambda item: -abs(item[1]))}
