"""Tests of whether reported minimums to win are valid training data.

A minimum to win applies to one exchange's auction. If a second auction follows, it understates the price to beat, and
a curve trained on it bids too low. Minimums are therefore used only while they explain the losses, or while the serve
rate of the bids that exceed them is independent of the price.
"""

import math
from typing import Any

from bidshade.core.jit import kernel
from bidshade.shading.policies.landscape.groups import CATEGORY, PLACEMENT
from bidshade.shading.policies.landscape.terms import UNSERVED_EXCESS
from bidshade.shading.policy import Model, Outcome

# Decayed counts of outcomes and of those with a minimum to win (both indexed by `won`), and of losses that it explains.
# `serve_regression_sums` has the sums of 1, served, x, x * x and x * served for each of two regressors x, over the
# bids above their minimum to win.
MIN_TO_WIN_STATE = (
    ("result_counts", "f8", 2), ("min_to_win_counts", "f8", 2), ("outbid_count", "f8"),
    ("serve_regression_sums", "f8", (2, 5)), ("uses_min_to_win", "?"),
)  # fmt: skip
_COUNT_DECAY, _REGRESSION_DECAY = 0.999, 0.99995
_MIN_COVERAGE_FRACTION, _MAX_UNSERVED_FRACTION, _UNSERVED_COUNT_TOLERANCE = 0.9, 0.03, 2.0
_CATEGORY_UNSERVED_THRESHOLD = 0.2
_MAX_ELASTICITY = 0.2  # the elasticity to the predicted win probability is 1 if a second auction decides every result
_FULL_COVERAGE_FRACTION = 0.99  # a round number


@kernel
def _get_reported_fraction(model: Model, won: bool) -> float:
    return model.own.min_to_win_counts[int(won)] / (model.own.result_counts[int(won)] + 1e-9)


@kernel
def get_min_to_win_fraction(model: Model, won: bool) -> float:
    """Return the fraction of recent wins (or losses, if not `won`) with a minimum to win, or 0 if those are unused."""
    return _get_reported_fraction(model, won) if model.own.uses_min_to_win else 0.0


@kernel
def has_min_to_win_on_all_losses(model: Model) -> bool:
    return get_min_to_win_fraction(model, False) > _FULL_COVERAGE_FRACTION


@kernel
def is_unbiased_sample(model: Model) -> bool:
    """Return whether minimums to win are reported about equally often on wins and on losses."""
    win_fraction, loss_fraction = _get_reported_fraction(model, True), _get_reported_fraction(model, False)
    is_balanced = min(win_fraction, loss_fraction) > _MIN_COVERAGE_FRACTION * max(win_fraction, loss_fraction)
    return is_balanced or min(model.own.result_counts[0], model.own.result_counts[1]) == 0


@kernel
def _is_always_served(model: Model) -> bool:
    sums = model.own.serve_regression_sums[0]
    count, served = sums[0], sums[1]
    return count - served <= _UNSERVED_COUNT_TOLERANCE + _MAX_UNSERVED_FRACTION * count


@kernel
def _is_serve_rate_independent(sums: Any) -> bool:
    """Regress `served` on x, and return whether |elasticity| + 3 standard errors is below _MAX_ELASTICITY."""
    count, served, mean = sums[0], sums[1], sums[2] / sums[0]
    variance = sums[3] / count - mean * mean
    if not (variance > 1e-6 and served > 0):
        return False
    elasticity = (sums[4] / served - mean) * mean / variance
    return abs(elasticity) + 3 * mean * math.sqrt((1 - served / count) / (served * variance)) < _MAX_ELASTICITY


@kernel
def filter_min_to_win(model: Model, outcome: Outcome, win_probability: float) -> int:
    """Record the outcome, and return its minimum to win in ticks, or 0 if that is unknown or must not be used."""
    state, min_to_win, result = model.own, outcome.reported_min_ticks, int(outcome.won)
    state.result_counts[result] = state.result_counts[result] * _COUNT_DECAY + 1
    state.min_to_win_counts[result] = state.min_to_win_counts[result] * _COUNT_DECAY + (min_to_win > 0)
    if not outcome.won:
        state.outbid_count = state.outbid_count * _COUNT_DECAY + (min_to_win >= outcome.price_ticks)
    if not min_to_win:
        return 0
    probability_sums, margin_sums = state.serve_regression_sums[0], state.serve_regression_sums[1]
    if min_to_win < outcome.price_ticks:  # excludes ties, which an exchange may break either way
        for sums, x in ((probability_sums, win_probability), (margin_sums, 1.0 - min_to_win / outcome.price_ticks)):
            for index, term in enumerate((1.0, 1.0 * outcome.won, x, x * x, x * outcome.won)):
                sums[index] = sums[index] * _REGRESSION_DECAY + term * outcome.weight
    if is_unbiased_sample(model):
        state.uses_min_to_win = _is_always_served(model) or (
            _is_serve_rate_independent(probability_sums) and _is_serve_rate_independent(margin_sums)
        )
    else:
        state.uses_min_to_win = state.outbid_count >= _MIN_COVERAGE_FRACTION * state.result_counts[0]
    if not state.uses_min_to_win:
        return 0
    return outcome.min_to_win_ticks if outcome.min_to_win_ticks and _is_always_served(model) else min_to_win


@kernel
def has_second_auction(model: Model, outcome: Outcome) -> bool:
    """Return whether a category in scratch, such as a small exchange, has unserved wins while the market has few.

    It also updates each category's UNSERVED_EXCESS.
    """
    has_excess = False
    for term_index in range(model.scratch.single_term_count):
        if model.scratch.term_kinds[term_index] in (CATEGORY, PLACEMENT):
            row = model.rows[model.scratch.term_rows[term_index]]
            if outcome.reported_min_ticks < outcome.price_ticks:
                excess = outcome.weight * ((not outcome.won) - _CATEGORY_UNSERVED_THRESHOLD)
                row[UNSERVED_EXCESS] = row[UNSERVED_EXCESS] * _COUNT_DECAY + excess
            has_excess |= row[UNSERVED_EXCESS] > _UNSERVED_COUNT_TOLERANCE * outcome.weight
    return has_excess and _is_always_served(model)
