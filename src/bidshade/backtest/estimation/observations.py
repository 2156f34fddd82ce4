"""Derive bounds on each auction's minimum to win from the columns of a log."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bidshade.core.jit import compile_nogil
from bidshade.core.prices import Tick, compute_bid_range, compute_matching_ticks, round_down_to_ticks, ticks_to_price
from bidshade.logs.batch import AuctionBatch
from bidshade.shading.auctions import PreparedAuctions
from bidshade.shading.inputs import parse_price_column

# The minimum to win lies from `min_to_win_low` to `min_to_win_high`, which are equal where the log gives it.
# `logged_bid` is 0 where the log has none. `price_paid` is NaN unless it overrides the cost of a win.
# `serve_rate` is the probability that a win is served. `click`, `conversion` and `ctr` are NaN if not logged.
AUCTION_OBSERVATION = np.dtype(
    [
        *((name, "f8") for name in ("min_to_win_low", "min_to_win_high", "logged_bid", "serve_rate", "price_paid")),
        *((name, "f4") for name in ("click", "conversion", "ctr")),
        ("logged_won", "?"), ("pays_bid", "?"),
    ],
    align=True,
)  # fmt: skip


class ReplayedBatch(NamedTuple):
    """A batch of the log after a shader has bid on it, with one AUCTION_OBSERVATION per row."""

    start_index: int  # index in the log of the batch's first row
    batch: AuctionBatch
    auctions: PreparedAuctions
    observations: NDArray[Any]

    @property
    def prices(self) -> NDArray[np.float64]:
        """The shader's bids in CPM, with 0 for no bid."""
        return self.auctions.rows["price"]

    @property
    def win_mask(self) -> NDArray[np.bool_]:
        """Mask of the bids that certainly win."""
        return self.prices >= self.observations["min_to_win_high"]

    @property
    def policy_scoring_inputs(self) -> tuple[NDArray[Any], ...]:
        """The (values, prices, wins, observations) arguments of `accumulate_auctions` for the shader's bids."""
        return self.auctions.rows["value"], self.prices, self.win_mask, self.observations

    @property
    def logged_scoring_inputs(self) -> tuple[NDArray[Any], ...]:
        """The same arguments for the logged bids."""
        observations = self.observations.copy()
        observations["price_paid"] = math.nan if self.batch.paid is None else self.batch.paid
        return self.auctions.rows["value"], observations["logged_bid"], observations["logged_won"].copy(), observations


def create_observations(batch: AuctionBatch, floors: NDArray[np.float64], tick: Tick) -> NDArray[Any]:
    """Return one AUCTION_OBSERVATION per row of `batch`. The caller must set `serve_rate` and `pays_bid`."""
    row_count = len(batch)
    market_prices, bids = (
        np.array(parse_price_column(math.nan if column is None else column, name, tick, row_count, math.nan))
        for name, column in (("market_price", batch.market_price), ("bid", batch.bid))
    )
    won = np.full(row_count, math.nan) if batch.won is None else np.array(batch.won)
    observations = np.empty(row_count, AUCTION_OBSERVATION)
    _fill_observations(observations, tick, floors, market_prices, bids, won)
    observations["price_paid"] = math.nan
    for name in ("click", "conversion", "ctr"):
        observations[name] = math.nan if (column := getattr(batch, name)) is None else np.nan_to_num(column)
    return observations


@compile_nogil
def _fill_observations(observations: Any, tick: Tick, floors: Any, markets: Any, bids: Any, wins: Any) -> None:
    for index in range(len(observations)):
        row, market, bid = observations[index], markets[index], bids[index]
        low_ticks, high_ticks = compute_bid_range(tick, floors[index], 0.0)[0], math.inf
        row.logged_bid, row.logged_won = bid if bid > 0 else 0.0, wins[index] == 1
        if not math.isnan(market):
            low_ticks = max(low_ticks, compute_matching_ticks(tick, market))
            high_ticks = low_ticks
        elif row.logged_won:
            high_ticks = max(low_ticks, compute_matching_ticks(tick, bid))
        elif bid > 0:
            low_ticks = max(low_ticks, round_down_to_ticks(tick, bid) + 1)
        row.min_to_win_low, row.min_to_win_high = ticks_to_price(tick, low_ticks), ticks_to_price(tick, high_ticks)
