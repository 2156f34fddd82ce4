"""Generate a simulated market's auctions in time order, with their ground truth."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from bidshade.backtest.markets.audience import AudienceModel, AudienceSample
from bidshade.backtest.markets.dynamics import MarketDynamics, days_to_epoch_milliseconds
from bidshade.backtest.markets.inventory import IndexArray, Inventory, draw_power_law_ranks
from bidshade.backtest.markets.prices import GROUND_TRUTH, TICKS_PER_UNIT, CompetitorBids, draw_competitor_bids
from bidshade.backtest.markets.settings import Market
from bidshade.core.rng import create_random_state

CHUNK_ROWS = 65_536
SHOCKED_PLACEMENT_INDEX = 0
# Keeps the tails of extreme settings within the price range that a shader accepts.
_MAX_PRICE_TICKS = 1e8
_INFORMED_BID_MARKUP = 1.6


@dataclass(frozen=True)
class SimulatedAuctions:
    """A chunk of consecutive auctions: the log's columns, and the ground truth that a real log lacks."""

    log: pa.RecordBatch
    row_indices: IndexArray
    placement_indices: IndexArray
    ground_truth: NDArray[Any]
    competitor_bids: CompetitorBids


class AuctionGenerator:
    """One seeded run of a market. A reaction may change `inventory.floor_ticks` and `open_market_ratio` in place."""

    def __init__(self, market: Market, seed: int) -> None:
        self.market = market
        self._rng = np.random.default_rng(create_random_state(seed))
        self.inventory = Inventory(market, self._rng)
        self._dynamics = MarketDynamics(market, self.inventory, self._rng)
        # Optional conditions use a separate generator, so that enabling one does not change the base columns.
        self.condition_rng = np.random.default_rng([seed, 1])
        domain_draws = self.condition_rng.random(int(self.inventory.domain_indices.max()) + 1)
        self._domain_serve_rates = market.served * np.where(
            domain_draws < market.thin_sellers, np.where(domain_draws < market.thin_sellers / 2, 0.05, 0.3), 1.0
        )
        self.open_market_ratio = np.ones(market.placements)
        self._audience = None
        if market.audience or market.interactions:
            self._audience = AudienceModel(market, self.inventory, np.random.default_rng([seed, 2]))

    def generate_chunks(self, size: int = CHUNK_ROWS) -> Iterator[SimulatedAuctions]:
        """Yield all of the market's auctions, in chunks of at most `size` rows."""
        for start in range(0, self.market.rows, size):
            yield self._generate_chunk(np.arange(start, min(start + size, self.market.rows)))

    def _generate_chunk(self, rows: IndexArray) -> SimulatedAuctions:
        market, rng = self.market, self._rng
        placements = draw_power_law_ranks(rng, market.placements, market.tail, len(rows))
        days = self._dynamics.rows_to_days(rows)
        audience = self._audience.draw_sample(placements) if self._audience else AudienceSample({})
        truth = self._draw_ground_truth(rows, placements, days, audience)
        competitor_bids = draw_competitor_bids(truth, rng)
        clicked = rng.random(len(rows)) < market.ctr / self.inventory.median_value_ticks * truth["value_ticks"]
        columns = {
            "timestamp": pa.array(days_to_epoch_milliseconds(days), pa.timestamp("ms", "UTC")),
            **self.inventory.get_category_columns(placements),
            **audience.columns,
            "floor": truth["floor_ticks"] / TICKS_PER_UNIT,
            "value": np.rint(truth["value_ticks"] * 100) / (100 * TICKS_PER_UNIT),
            "market_price": np.minimum(np.maximum(*competitor_bids), _MAX_PRICE_TICKS) / TICKS_PER_UNIT,
            "click": clicked.astype(np.int8),
        }
        self._add_condition_columns(columns, placements, truth)
        return SimulatedAuctions(pa.record_batch(columns), rows, placements, truth, competitor_bids)

    def _add_condition_columns(self, columns: dict[str, Any], placements: IndexArray, truth: NDArray[Any]) -> None:
        """Add the columns of the optional conditions that the market enables."""
        market, price, floor = self.market, columns["market_price"], columns["floor"]
        if market.served < 1 or market.thin_sellers:
            columns["served_share"] = self._domain_serve_rates[self.inventory.domain_indices[placements]]
        if market.exchange_price:
            log_median, log_sd = truth["open_market_log_median"], truth["open_market_log_sd"]
            exchange_ticks = market.exchange_price * self.condition_rng.lognormal(log_median, log_sd)
            columns["exchange_minimum"] = np.clip(np.ceil(exchange_ticks) / TICKS_PER_UNIT, floor, price)
        if market.informed:
            bids = _INFORMED_BID_MARKUP * price * self.condition_rng.lognormal(0, market.informed, len(price))
            max_bids = np.floor(truth["value_ticks"]) / TICKS_PER_UNIT
            columns["current_bid"] = np.clip(bids.round(2), floor, max_bids)

    def _draw_ground_truth(
        self, rows: IndexArray, placements: IndexArray, days: NDArray[np.float64], audience: AudienceSample
    ) -> NDArray[Any]:
        market, inventory = self.market, self.inventory
        log_shift = self._dynamics.compute_log_price_shift(days, placements)
        value_noise = self._rng.normal(0, market.value_spread, len(rows))
        shock = np.where((rows >= market.shock_row_index) & (placements == SHOCKED_PLACEMENT_INDEX), market.shock, 1.0)
        log_price = inventory.log_price[placements] + market.coupling * value_noise + log_shift + np.log(shock)
        log_price += audience.log_price
        log_value = inventory.log_value[placements] + value_noise + audience.log_value
        truth = np.empty(len(rows), GROUND_TRUTH)
        truth["value_ticks"] = np.exp(log_value).clip(max=_MAX_PRICE_TICKS).round(2)
        truth["floor_ticks"] = inventory.floor_ticks[placements].clip(max=_MAX_PRICE_TICKS).round()
        truth["open_market_log_median"] = log_price + np.log(self.open_market_ratio[placements])
        truth["open_market_log_sd"] = inventory.log_price_sd[placements] * np.exp(audience.log_spread)
        truth["rounding_probability"], truth["rounding_step_ticks"] = market.spikes, inventory.rounding_step_ticks
        truth["retargeter_log_median"] = log_price + inventory.retargeter_log_premium[placements]
        truth["retargeter_probability"] = inventory.retargeter_probability[placements]
        truth["fixed_bid_ticks"] = np.ceil(inventory.fixed_bid_ticks[placements] * shock)
        truth["fixed_bid_probability"] = inventory.fixed_bid_probability[placements]
        return truth
