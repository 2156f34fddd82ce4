"""The placements of a simulated market: their categories and price distributions."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from bidshade.backtest.markets.prices import TICKS_PER_UNIT, FloatArray
from bidshade.backtest.markets.settings import Market

IndexArray = NDArray[np.int64]

_AD_SIZES = ("300x250", "728x90", "320x50", "160x600", "300x600", "970x250")
# Decomposition of the variance of log price between placements. The fractions sum to 1.
_EXCHANGE_VARIANCE_FRACTION = 0.15
_DOMAIN_VARIANCE_FRACTION = 0.4
_SIZE_VARIANCE_FRACTION = 0.15
_PLACEMENT_VARIANCE_FRACTION = 0.3
_VALUE_PRICE_ELASTICITY = 0.7
_ROUND_PRICE_TICKS = np.unique(np.ceil(np.outer(10.0 ** np.arange(10), (1, 1.5, 2, 2.5, 3, 4, 5, 7.5))))


def draw_power_law_ranks(rng: np.random.Generator, rank_count: int, tail: float, count: int) -> IndexArray:
    """Draw `count` ranks in [0, rank_count) by inverting a continuous power law, which needs no probability table."""
    uniform, power = rng.random(count), 1 - tail
    if abs(power) < 1e-6:
        samples = np.exp(uniform * math.log(rank_count + 1))
    else:
        samples = (1 + uniform * ((rank_count + 1) ** power - 1)) ** (1 / power)
    return np.minimum(samples.astype(np.int64), rank_count) - 1


def _round_price(log_ticks: FloatArray) -> FloatArray:
    """Return the entry of _ROUND_PRICE_TICKS whose logarithm is nearest to each of `log_ticks`."""
    log_prices = np.log(_ROUND_PRICE_TICKS)
    return _ROUND_PRICE_TICKS[np.searchsorted((log_prices[1:] + log_prices[:-1]) / 2, log_ticks)]


def _create_numbered_names(prefix: str, count: int, suffix: str = "") -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(np.arange(1, count + 1)).cast(pa.string()), suffix, "")


class Inventory:
    """Arrays with one entry per placement, in descending order of traffic. Prices are in ticks.

    The parameters of the distributions are modelling choices, not measurements.
    """

    def __init__(self, market: Market, rng: np.random.Generator) -> None:
        count, domain_count = market.placements, math.ceil(market.placements**0.7)
        self.exchange_indices = draw_power_law_ranks(rng, market.exchanges, 0.5, count)
        self.domain_indices = draw_power_law_ranks(rng, domain_count, 0.7, count)
        self.size_indices = draw_power_law_ranks(rng, len(_AD_SIZES), 1.0, count)
        self.category_indices = {
            "exchange": self.exchange_indices,
            "domain": self.domain_indices,
            "size": self.size_indices,
        }
        self._category_names = {
            "placement": _create_numbered_names("slot-", count),
            "exchange": _create_numbered_names("adx", market.exchanges),
            "domain": _create_numbered_names("site", domain_count, ".example"),
            "size": pa.array(_AD_SIZES),
        }

        def draw_correlated_normals() -> FloatArray:
            """Draw a standard normal value per placement, correlated within an exchange, a domain and a size."""
            return (
                rng.normal(0, _EXCHANGE_VARIANCE_FRACTION**0.5, market.exchanges)[self.exchange_indices]
                + rng.normal(0, _DOMAIN_VARIANCE_FRACTION**0.5, domain_count)[self.domain_indices]
                + rng.normal(0, _SIZE_VARIANCE_FRACTION**0.5, len(_AD_SIZES))[self.size_indices]
                + rng.normal(0, _PLACEMENT_VARIANCE_FRACTION**0.5, count)
            )

        def draw_probabilities(mean: float) -> FloatArray:
            """Draw a probability per placement, uniformly distributed around `mean`."""
            return mean + min(mean, 1 - mean) * rng.uniform(-1, 1, count)

        price_ticks, level = market.price * TICKS_PER_UNIT, market.level_spread * draw_correlated_normals()
        self.median_value_ticks = price_ticks * market.value_ratio
        self.log_price = math.log(price_ticks) + level
        self.log_value = math.log(self.median_value_ticks) + _VALUE_PRICE_ELASTICITY * level
        self.log_price_sd = market.price_spread * np.exp(0.4 * market.level_spread * draw_correlated_normals())
        self.rounding_step_ticks = 10.0 ** max(0, round(math.log10(price_ticks)) - 1)
        self.retargeter_log_premium = rng.uniform(0.4, 1.2, count)
        self.retargeter_probability = draw_probabilities(market.retargeting)
        self.fixed_bid_ticks = _round_price(self.log_price + self.log_price_sd * rng.uniform(-0.5, 1.5, count))
        self.fixed_bid_probability = draw_probabilities(market.spikes)
        floors = _round_price(self.log_price + np.log(rng.uniform(0.2, 0.9, count)))
        self.floor_ticks = floors * (rng.random(count) < market.floors)

    def get_category_columns(self, placements: IndexArray) -> dict[str, Any]:
        """Return the log's categorical columns for auctions on the placement indices in `placements`."""
        codes = {"placement": placements} | {
            name: indices[placements] for name, indices in self.category_indices.items()
        }
        return {name: self._category_names[name].take(indices) for name, indices in codes.items()}
