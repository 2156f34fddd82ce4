"""Compute what a constant multiple of a baseline's bids would spend to buy a given total value."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bidshade.backtest.estimation.observations import ReplayedBatch
from bidshade.core.jit import compile_nogil, kernel

_MULTIPLIER_STEP_COUNT, _MAX_MULTIPLIER = 8_000, 4.0


class EqualValueBaseline(NamedTuple):
    """The multiplier that buys the requested value, and its spend in currency units."""

    multiplier: float
    spend: float


class MultiplierCurve:
    """Value bought and spend as functions of a bid multiplier. Every auction must have a market price.

    A bid is the multiplier times the base bid, clipped to the floor and the value.
    """

    def __init__(self, tick: float) -> None:
        self._tick = tick
        # Increments at each multiplier step of: value bought, fixed spend, and spend per unit of multiplier.
        # The last row collects the increments beyond _MAX_MULTIPLIER.
        self._increments = np.zeros((_MULTIPLIER_STEP_COUNT + 2, 3))

    def add_batch(self, replayed: ReplayedBatch, bases: NDArray[np.float64]) -> None:
        rows = replayed.auctions.rows
        _accumulate_increments(self._increments, rows, replayed.observations, np.array(bases), self._tick)

    def solve_for_value(self, value: float) -> EqualValueBaseline | None:
        """Return the baseline that buys `value`, or None if that is outside the range of the multipliers."""
        values, fixed_spend, spend_slope = self._increments[:-1].cumsum(axis=0).T / 1000
        multipliers = np.arange(_MULTIPLIER_STEP_COUNT + 1) * (_MAX_MULTIPLIER / _MULTIPLIER_STEP_COUNT)
        spend = fixed_spend + spend_slope * multipliers
        step = int(np.searchsorted(values, value * (1 - 1e-12)))
        if not 0 < step <= _MULTIPLIER_STEP_COUNT:
            return None
        bracket = slice(step - 1, step + 1)
        return EqualValueBaseline(float(multipliers[step]), float(np.interp(value, values[bracket], spend[bracket])))


@kernel
def _get_step_index(price: float, base: float) -> int:
    """Return the first multiplier step at which a multiple of `base` reaches `price`."""
    return math.ceil(min(price / base * (_MULTIPLIER_STEP_COUNT / _MAX_MULTIPLIER), _MULTIPLIER_STEP_COUNT + 1) - 1e-9)


@compile_nogil
def _accumulate_increments(increments: Any, rows: Any, observations: Any, bases: Any, tick: float) -> None:
    for index in range(len(rows)):
        row, base = rows[index], bases[index]
        price, serve_rate = observations[index].min_to_win_high, observations[index].serve_rate
        max_bid = max(row.value, base)
        if not base or price > (max_bid if row.shaded else base) + 1e-9:
            continue
        min_bid = max(math.ceil(row.floor / tick - 1e-9), 1) * tick
        win_step = 0 if not row.shaded or price < min_bid + tick / 2 else _get_step_index(price, base)
        increments[win_step, 0] += serve_rate * row.value
        increments[win_step, 1] += serve_rate * price
        if row.shaded:
            # Bids are rounded down to a tick, which lowers those above the price by half a tick on average.
            rise_step = max(_get_step_index(price + tick / 2, base), win_step)
            cap_step = max(_get_step_index(max_bid, base), rise_step)
            increments[rise_step, 1] -= serve_rate * (price + tick / 2)
            increments[rise_step, 2] += serve_rate * base
            increments[cap_step, 1] += serve_rate * max_bid
            increments[cap_step, 2] -= serve_rate * base
