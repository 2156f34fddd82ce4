"""The auctions that each exchange offers when routing and shading are simulated together."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from bidshade.backtest.exchange_study.exchange_table import ExchangeTable
from bidshade.backtest.markets import PRESETS, simulate
from bidshade.logs.log import Log

# Exchange name -> one row per auction: value, floor and market price, in CPM.
Supply = dict[str, NDArray[np.float64]]

_MAX_AUCTION_COUNT = 100_000
_SUPPLY_MARKET = replace(PRESETS["calm"], rows=_MAX_AUCTION_COUNT, placements=1, level_spread=0, floors=0)


def read_logged_supply(log: Log, names: Iterable[str]) -> Supply:
    """Return up to _MAX_AUCTION_COUNT initial auctions of each exchange. `log` must have every market price."""
    supply = {name: np.zeros((0, 3)) for name in names}
    for batch in log.batches():
        floor = np.zeros(len(batch)) if batch.floor is None else np.nan_to_num(batch.floor)
        auctions = np.array([batch.value, floor, batch.market_price]).T
        for name, exchange_auctions in supply.items():
            if len(exchange_auctions) < _MAX_AUCTION_COUNT:
                mask = pc.equal(batch.features["exchange"], name).fill_null(False)
                supply[name] = np.concatenate([exchange_auctions, auctions[np.asarray(mask)]])[:_MAX_AUCTION_COUNT]
    return supply


def simulate_supply(table: ExchangeTable, seed: int) -> Supply:
    """Simulate one market, scaled per exchange so that prices average its CPM and values follow its CTR."""
    market = pa.Table.from_batches(simulate(_SUPPLY_MARKET, seed=seed))
    auctions = np.array([market[column].to_numpy() for column in ("value", "floor", "market_price")]).T
    auctions /= auctions[:, 2].mean()
    mean_ctr, mean_cpm = np.mean(table.ctr), np.mean(table.cpm)
    return {
        name: auctions * [mean_cpm * (ctr / mean_ctr if mean_ctr else 1.0), cpm, cpm]
        for name, ctr, cpm in zip(table.names, table.ctr, table.cpm, strict=True)
    }
