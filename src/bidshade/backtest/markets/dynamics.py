"""Time dependence of a simulated market: auction times, daily cycles, drift and price jumps."""

import math

import numpy as np

from bidshade.backtest.markets.inventory import IndexArray, Inventory
from bidshade.backtest.markets.prices import FloatArray
from bidshade.backtest.markets.settings import Market
from bidshade.core.timestamps import SECONDS_PER_DAY

_START_TIMESTAMP_SECONDS = 1_736_121_600  # Monday 6 January 2025, 00:00 UTC
_PEAK_TRAFFIC_DAY_FRACTION = 19 / 24
_TRAFFIC_AMPLITUDE = 0.5
_GRID_POINTS_PER_DAY = 96
# Domains and placements reuse a fixed set of random walks, so memory does not grow with their number.
_WALK_COUNT, _WALK_STEP_COUNT = 128, 2048
_JUMP_LOG_SD = 0.3
_MEAN_REVERSION_DAYS = 14


class MarketDynamics:
    """Maps row indices to times, and times to shifts of each placement's log price."""

    def __init__(self, market: Market, inventory: Inventory, rng: np.random.Generator) -> None:
        self._market = market
        self._day_grid = days = np.linspace(0, market.days, 2 + int(market.days * _GRID_POINTS_PER_DAY))
        # The integral of a sinusoidal traffic rate.
        traffic = days + _TRAFFIC_AMPLITUDE / math.tau * np.sin(math.tau * (days - _PEAK_TRAFFIC_DAY_FRACTION))
        self._cumulative_row_counts = (traffic - traffic[0]) / (traffic[-1] - traffic[0]) * market.rows

        step_days, shape = market.days / _WALK_STEP_COUNT, (_WALK_STEP_COUNT, _WALK_COUNT)
        self._drift_walks = _accumulate_random_walk(rng.normal(0, market.drift * step_days**0.5, shape), step_days)
        jump_counts = rng.poisson(market.jumps * step_days, shape)
        self._jump_walks = _accumulate_random_walk(rng.normal(0, _JUMP_LOG_SD, shape) * np.sqrt(jump_counts), step_days)
        self._drift_walk_indices = inventory.domain_indices % _WALK_COUNT
        # Audiences differ, so each domain's price peaks at a different time, with a standard deviation of 2 hours.
        self._peak_price_day_fractions = rng.normal(_PEAK_TRAFFIC_DAY_FRACTION, 2 / 24, _WALK_COUNT)

    def rows_to_days(self, row_indices: IndexArray) -> FloatArray:
        """Return the time of each row, in days from the start of the log."""
        return np.interp(row_indices, self._cumulative_row_counts, self._day_grid)

    def compute_log_price_shift(self, days: FloatArray, placement_indices: IndexArray) -> FloatArray:
        """Return the sum of the daily cycle, drift and jumps in each auction's log price."""
        steps = np.minimum((days * (_WALK_STEP_COUNT / self._market.days)).astype(np.int64), _WALK_STEP_COUNT - 1)
        walks = self._drift_walk_indices[placement_indices]
        cycle = self._market.cycle * np.cos(math.tau * (days - self._peak_price_day_fractions[walks]))
        return cycle + self._drift_walks[steps, walks] + self._jump_walks[steps, placement_indices % _WALK_COUNT]


def days_to_epoch_milliseconds(days: FloatArray) -> IndexArray:
    return ((_START_TIMESTAMP_SECONDS + days * SECONDS_PER_DAY) * 1000).astype(np.int64)


def _accumulate_random_walk(increments: FloatArray, step_days: float) -> FloatArray:
    """Accumulate `increments` in place with exponential decay, which keeps prices bounded in a long run."""
    decay_factor = math.exp(-step_days / _MEAN_REVERSION_DAYS)
    for step in range(1, len(increments)):
        increments[step] += decay_factor * increments[step - 1]
    return increments
