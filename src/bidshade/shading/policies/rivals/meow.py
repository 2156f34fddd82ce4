"""MEOW (Zhang et al., KDD 2021): exponential weights over candidate prices, in adaptive bins of the value.

A bid is a candidate drawn with probability proportional to exp(score). Given the minimum to win, each candidate's
score increases by its counterfactual surplus. The candidates are periodically re-centred on the best one. Here the bins
form a tree: an octave of the value, then the placement, then successive halves of the octave. A parent bin continues to
train and is used in place of a child with few outcomes, which implements the paper's merge.

Without a minimum to win, a candidate whose result is unknown is credited with its estimated conditional win rate.

- `rate`: the learning rate, for scores in units of the octave's maximum value.
- `split`, `merge`: a bin with more than `split` outcomes has children; one with fewer than `merge` is not used.
- `decay`: the factor applied to counts and scores per 1,000 auctions.
- `regrid`: the number of outcomes in a bin between updates of its candidate prices.
- `finest`: the minimum spacing of candidates, as a fraction of the best candidate's price.

The paper's split of 10,000, merge of 2,500 and decay of 0.99 suit higher traffic than these defaults do.

>>> from bidshade import Shader
>>> shader = Shader("meow", seed=0)
>>> for _ in range(2_000):
...     bid = shader.bid(2.40)
...     shader.observe(bid, won=bid.price >= 0.70, min_to_win=0.70)
>>> 0.70 <= shader.bid(2.40).price <= 0.80
True
"""

import math
from typing import Any

import numpy as np

from bidshade.core.categories import FNV_OFFSET_BASIS, hash_combine
from bidshade.core.jit import kernel
from bidshade.core.rng import draw_uniform
from bidshade.core.spec import Parameter
from bidshade.shading.policy import Auction, Model, Outcome, Policy
from bidshade.shading.table import NULL_ROW, claim, find

_CANDIDATE_COUNT, _REGRID_RADIUS = 20, 7
# Row columns. Candidate i has the price _FIRST_PRICE + i * _PRICE_STEP; _WIN_COUNTS holds its counterfactual wins.
_OUTCOME_COUNT, _LAST_UPDATE, _OUTCOMES_SINCE_REGRID, _FIRST_PRICE, _PRICE_STEP, _TOTAL_WEIGHT, _SCORES = range(7)
_WIN_COUNTS = _SCORES + _CANDIDATE_COUNT
_ROW_WIDTH = _WIN_COUNTS + _CANDIDATE_COUNT
_GLOBAL_LEVEL, _PLACEMENT_LEVEL, _LEVEL_COUNT = 0, 1, 6
_MAX_INHERITED_WEIGHT = 20.0  # the maximum weight, in outcomes, of the statistics that a new bin copies from its parent
_INITIAL_BID_RATIO = 0.5  # bid / value before a bin has any outcome
_EXTRAPOLATION_PENALTY = 0.02  # per price step outside the previous range; a round number


@kernel
def _make_bin_key(auction: Auction, level: int) -> np.uint64:
    index = int(math.log2(auction.value) * (1 << max(level - _PLACEMENT_LEVEL, 0)) + 1e-6)
    return hash_combine(FNV_OFFSET_BASIS if level == _GLOBAL_LEVEL else auction.placement, index * _LEVEL_COUNT + level)


@kernel
def _get_bin_max_value(auction: Auction) -> float:
    return 2.0 ** (int(math.log2(auction.value) + 1e-6) + 1)


@kernel
def _get_decay_factor(model: Model, row: Any) -> float:
    """Return the decay factor accumulated since the bin's last update."""
    return model.own.decay ** ((model.table.clock - row[_LAST_UPDATE]) / 1_000)


@kernel
def _get_candidate_price(row: Any, auction: Auction, candidate: int) -> int:
    return max(int(row[_FIRST_PRICE] + candidate * row[_PRICE_STEP] + 0.5), auction.low)


@kernel
def choose_bid(model: Model, auction: Auction) -> int:
    row_index = find(model, _make_bin_key(auction, _GLOBAL_LEVEL))
    for level in range(_PLACEMENT_LEVEL, _LEVEL_COUNT):
        child_index = find(model, _make_bin_key(auction, level))
        child_row = model.rows[child_index]
        if child_index == NULL_ROW or child_row[_OUTCOME_COUNT] * _get_decay_factor(model, child_row) < model.own.merge:
            break
        row_index = child_index
    row = model.rows[row_index]
    best_ticks, max_score = max(auction.low, int(auction.effective_value * _INITIAL_BID_RATIO)), -math.inf
    if row_index != NULL_ROW:
        rate = model.own.rate / _get_bin_max_value(auction)
        for candidate in range(_CANDIDATE_COUNT):
            price = _get_candidate_price(row, auction, candidate)
            if price <= auction.high:
                # The Gumbel-max trick samples in proportion to exp(score).
                noisy_score = rate * row[_SCORES + candidate] - math.log(-math.log(draw_uniform(model.rng)))
                if noisy_score > max_score:
                    best_ticks, max_score = price, noisy_score
    return best_ticks


@kernel
def _initialize_bin(model: Model, auction: Auction, row: Any, parent_index: int) -> None:
    if parent_index == NULL_ROW:
        row[_FIRST_PRICE] = row[_PRICE_STEP] = _get_bin_max_value(auction) / (_CANDIDATE_COUNT + 1)
        # The prior: two pseudo-outcomes with a minimum to win that is uniform up to the bin's maximum value.
        row[_TOTAL_WEIGHT] = 2.0
        for candidate in range(_CANDIDATE_COUNT):
            row[_WIN_COUNTS + candidate] = row[_TOTAL_WEIGHT] * (candidate + 1) / (_CANDIDATE_COUNT + 1)
    else:
        parent_row = model.rows[parent_index]
        row[_FIRST_PRICE], row[_PRICE_STEP] = parent_row[_FIRST_PRICE], parent_row[_PRICE_STEP]
        for column in range(_TOTAL_WEIGHT, _ROW_WIDTH):
            row[column] = parent_row[column] * min(1.0, _MAX_INHERITED_WEIGHT / parent_row[_TOTAL_WEIGHT])


@kernel
def _interpolate_statistic(row: Any, start: int, position: float) -> float:
    """Linearly interpolate the statistic at column `start` at a fractional candidate index, clamped to the range."""
    position = min(max(position, 0.0), _CANDIDATE_COUNT - 1.0)
    left = min(int(position), _CANDIDATE_COUNT - 2)
    return row[start + left] + (position - left) * (row[start + left + 1] - row[start + left])


@kernel
def _update_scores(row: Any, auction: Auction, outcome: Outcome) -> None:
    wins_at_bid = _interpolate_statistic(row, _WIN_COUNTS, (outcome.price_ticks - row[_FIRST_PRICE]) / row[_PRICE_STEP])
    min_to_win = outcome.min_to_win_ticks or outcome.reported_min_ticks
    for candidate in range(_CANDIDATE_COUNT):
        price, wins = _get_candidate_price(row, auction, candidate), row[_WIN_COUNTS + candidate]
        if min_to_win:
            win_probability = 1.0 if price >= min_to_win else 0.0
        elif outcome.won:
            win_probability = 1.0 if price >= outcome.price_ticks else min(wins / (wins_at_bid + 1e-9), 1.0)
        elif price <= outcome.price_ticks:
            win_probability = 0.0
        else:
            win_probability = max(wins - wins_at_bid, 0.0) / (row[_TOTAL_WEIGHT] - wins_at_bid + 1e-9)
        row[_WIN_COUNTS + candidate] += min(win_probability, 1.0)
        row[_SCORES + candidate] += min(win_probability, 1.0) * max(auction.value - price, 0.0)
    row[_TOTAL_WEIGHT] += 1


@kernel
def _regrid_candidates(model: Model, auction: Auction, row: Any) -> None:
    """Re-centre the candidate prices on the best one, and interpolate their statistics."""
    old_row, best_index = model.scratch.row_copy, 0
    for column in range(_ROW_WIDTH):
        old_row[column] = row[column]
    for candidate in range(_CANDIDATE_COUNT):
        if old_row[_SCORES + candidate] > old_row[_SCORES + best_index]:
            best_index = candidate
    max_value = _get_bin_max_value(auction)
    centre, max_step = old_row[_FIRST_PRICE] + best_index * old_row[_PRICE_STEP], max_value / (_CANDIDATE_COUNT + 1)
    step = max(old_row[_PRICE_STEP] * 2 * _REGRID_RADIUS / (_CANDIDATE_COUNT - 1), centre * model.own.finest, 1.0)
    # If the best candidate is at either end, the optimum may be outside the range, so double the step.
    step = min(old_row[_PRICE_STEP] * 2 if best_index == 0 or best_index == _CANDIDATE_COUNT - 1 else step, max_step)
    # Keep the best price on the new grid: it is often just above a discontinuity of the win curve.
    lower_count = max(_CANDIDATE_COUNT // 2, _CANDIDATE_COUNT - 1 - int((max_value - centre) / step))
    row[_FIRST_PRICE], row[_PRICE_STEP] = centre - step * min(lower_count, max(int((centre - 1.0) / step), 0)), step
    for candidate in range(_CANDIDATE_COUNT):
        position = (row[_FIRST_PRICE] + candidate * step - old_row[_FIRST_PRICE]) / old_row[_PRICE_STEP]
        # A price outside the previous range has no statistics, so it gets a discounted copy of the nearest score.
        overshoot = max(-position, position - (_CANDIDATE_COUNT - 1), 0.0)
        penalty = 1.0 + _EXTRAPOLATION_PENALTY * overshoot
        row[_SCORES + candidate] = _interpolate_statistic(old_row, _SCORES, position) / penalty
        row[_WIN_COUNTS + candidate] = _interpolate_statistic(old_row, _WIN_COUNTS, position)
    row[_OUTCOMES_SINCE_REGRID] = 0


@kernel
def learn_outcome(model: Model, auction: Auction, outcome: Outcome) -> None:
    parent_index = NULL_ROW
    for level in range(_LEVEL_COUNT):
        row_index = claim(model, _make_bin_key(auction, level))
        row = model.rows[row_index]
        if not row[_PRICE_STEP]:
            _initialize_bin(model, auction, row, parent_index)
        else:
            decay = _get_decay_factor(model, row)
            row[_OUTCOME_COUNT] *= decay
            for column in range(_TOTAL_WEIGHT, _ROW_WIDTH):
                row[column] *= decay
        row[_LAST_UPDATE] = model.table.clock
        row[_OUTCOME_COUNT] += 1
        row[_OUTCOMES_SINCE_REGRID] += 1
        _update_scores(row, auction, outcome)
        if row[_OUTCOMES_SINCE_REGRID] >= model.own.regrid:
            _regrid_candidates(model, auction, row)
        if level != _GLOBAL_LEVEL and row[_OUTCOME_COUNT] <= model.own.split:
            break
        parent_index = row_index


MEOW = Policy(
    choose_bid,
    learn_outcome,
    {
        "rate": Parameter(30, 0, 1e6),
        "split": Parameter(500),
        "merge": Parameter(1),
        "decay": Parameter(0.97, 0, 1),
        "regrid": Parameter(500, 1),
        "finest": Parameter(0.05, 0, 1),
    },
    scratch_fields=(("row_copy", "f8", _ROW_WIDTH),),
    row_width=lambda parameters, tick: _ROW_WIDTH,
    needs_min_to_win=True,
)
