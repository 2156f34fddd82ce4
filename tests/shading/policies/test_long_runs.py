"""Stability of the interacting learning rules of `landscape` over long runs with large price shocks."""

import numpy as np
import pyarrow as pa
import pytest

from bidshade import Shader
from bidshade.backtest.markets import PRESETS, simulate
from bidshade.shading.runtime.runner import get_runner

ROW_COUNT = 60_000


@pytest.fixture(scope="module")
def market():
    table = pa.Table.from_batches(simulate(PRESETS["calm"], rows=ROW_COUNT, seed=11))
    return get_runner(Shader("unshaded")).prepare_auctions(table), table["market_price"].to_numpy()


def compute_surplus(shader, market, has_min_to_win, factor=1.0):
    auctions, market_prices = market
    rows = auctions.rows
    rows["price_to_beat"] = np.maximum(np.maximum((market_prices * factor).round(2), rows["floor"]), 0.01)
    rows["min_to_win"] = np.where(has_min_to_win, rows["price_to_beat"], np.nan)
    get_runner(shader).run_batch(auctions, first_bid=0, delay=0)
    return (rows["value"] - rows["price"])[rows["won"]].sum()


@pytest.mark.parametrize(
    "has_min_to_win", [False, True, np.arange(ROW_COUNT) % 3 == 0], ids=["win-loss", "min-to-win", "partial-min-to-win"]
)
def test_surplus_recovers_after_price_shocks(market, has_min_to_win):
    shader, rng = Shader(), np.random.default_rng(0)
    initial_surplus = compute_surplus(shader, market, has_min_to_win)
    for factor in (1e3, 1e-3, 1e3, 1, 0.1, 10):
        compute_surplus(shader, market, has_min_to_win, factor)
    for interval in (100, 1_000, 10_000):
        compute_surplus(
            shader, market, has_min_to_win, np.repeat(rng.lognormal(0, 1.5, ROW_COUNT // interval), interval)
        )
    for _ in range(20):
        compute_surplus(shader, market, has_min_to_win, rng.lognormal(0, 0.05, ROW_COUNT))
    assert compute_surplus(shader, market, has_min_to_win) > 0.99 * initial_surplus
