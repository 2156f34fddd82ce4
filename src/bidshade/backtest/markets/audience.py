"""Per-auction features, and their effects on the buyer's value and competitors' bids.

The distributions and coefficients in this module are modelling choices, not measurements.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from bidshade.backtest.markets.inventory import IndexArray, Inventory, draw_power_law_ranks
from bidshade.backtest.markets.prices import FloatArray
from bidshade.backtest.markets.settings import Market

# The categories of each feature, by descending traffic.
_CATEGORIES = {
    "country": ("US", "GB", "DE", "FR", "CA", "BR", "JP", "AU", "ES", "IN"),
    "device_type": ("phone", "desktop", "tablet", "tv"),
    "browser": ("chrome", "safari", "edge", "firefox", "other"),
    "connection": ("wifi", "cellular", "ethernet"),
}
AUDIENCE_FEATURES = (*_CATEGORIES, "viewability", "user_score", "hours_since_visit")
_INTERACTIONS = (("domain", "device_type"), ("exchange", "country"), ("size", "device_type"), ("browser", "connection"))
_RECENCY_DECAY_HOURS = 12.0


class AudienceSample(NamedTuple):
    """Log columns, and the terms that they add to the logarithms of the value, price and price spread."""

    columns: dict[str, Any]
    log_value: FloatArray | float = 0.0
    log_price: FloatArray | float = 0.0
    log_spread: FloatArray | float = 0.0


class AudienceModel:
    """The feature effects of one run. It draws only from `rng`, so enabling it changes no other random draw."""

    def __init__(self, market: Market, inventory: Inventory, rng: np.random.Generator) -> None:
        self._market, self._rng = market, rng
        self._placement_categories = inventory.category_indices
        counts = {name: len(categories) for name, categories in _CATEGORIES.items()}
        counts |= {name: int(indices.max()) + 1 for name, indices in self._placement_categories.items()}
        self._value_effects = {name: rng.normal(0, 0.5, counts[name]) for name in _CATEGORIES}
        self._price_effects = {name: rng.normal(0, 0.5, counts[name]) for name in _CATEGORIES}
        self._pair_effects = {pair: rng.standard_normal([counts[name] for name in pair]) for pair in _INTERACTIONS}
        # A mean of 0 keeps the typical price and value near their settings for every seed.
        for effects in (*self._value_effects.values(), *self._price_effects.values(), *self._pair_effects.values()):
            effects -= effects.mean()
        self._score_slopes = rng.uniform(0.2, 1.2, counts["device_type"])
        self._spread_effects = rng.normal(0, 0.5, counts["device_type"])
        self._mean_viewability = rng.uniform(0.3, 0.85, market.placements)

    def draw_sample(self, placements: IndexArray) -> AudienceSample:
        """Draw the features of one auction for each placement index in `placements`."""
        market, rng, row_count = self._market, self._rng, len(placements)
        codes = {name: draw_power_law_ranks(rng, len(names), 1.0, row_count) for name, names in _CATEGORIES.items()}
        columns = {name: pa.array(_CATEGORIES[name]).take(code) for name, code in codes.items()}
        codes |= {name: indices[placements] for name, indices in self._placement_categories.items()}

        # Effects use the rounded values, so the ground truth depends only on what the log contains.
        mean_viewability = self._mean_viewability[placements]
        viewability = rng.beta(8 * mean_viewability, 8 * (1 - mean_viewability)).round(4)
        user_score = rng.standard_normal(row_count).round(4)
        hours = (24 * rng.lognormal(0, 1.3, row_count)).round(4)
        columns |= {"viewability": viewability, "user_score": user_score, "hours_since_visit": hours}

        common_effect = sum(effects[codes[name]] for name, effects in self._value_effects.items())
        common_effect += 2 * (viewability - 0.6) + 0.5 * user_score
        price_effect = sum(effects[codes[name]] for name, effects in self._price_effects.items())
        price_effect += self._score_slopes[codes["device_type"]] * user_score
        price_effect += 2 * (np.exp(-hours / _RECENCY_DECAY_HOURS) - 0.25)
        pair_effect = sum(effects[codes[row], codes[column]] for (row, column), effects in self._pair_effects.items())
        return AudienceSample(
            columns,
            log_value=market.audience * common_effect,
            log_price=market.audience * (common_effect + price_effect) + market.interactions * pair_effect,
            log_spread=market.audience * self._spread_effects[codes["device_type"]],
        )
