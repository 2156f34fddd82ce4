import numpy as np
import pyarrow as pa
import pytest

from bidshade import read_log
from bidshade.backtest.markets import PRESETS, simulate
from bidshade.backtest.replay.bid_table import generate_bid_batches
from bidshade.backtest.replay.comparison import run_backtest
from bidshade.backtest.replay.config import ReplayConfig
from bidshade.shading.shader import Shader


@pytest.fixture(scope="module")
def market():
    table = pa.Table.from_batches(simulate(PRESETS["default"], rows=100_000, seed=5))
    prices = np.maximum(table["market_price"].to_numpy(), table["floor"].to_numpy())
    return table.drop_columns("market_price"), prices


def create_bid_log(market, ratios, price_where=None):
    table, prices = market
    bids = np.floor(table["value"].to_numpy() * ratios * 100 + 1e-9) / 100
    table = table.append_column("bid", [bids]).append_column("won", [bids >= prices])
    if price_where:
        table = table.append_column("market_price", [np.where(price_where(bids >= prices), prices, np.nan)])
    return read_log(table)


def compute_true_metrics(market, log):
    table, prices = market
    bids = pa.Table.from_batches(generate_bid_batches(log, ["landscape"], ReplayConfig(), 0))["bid"].to_numpy()
    won = bids >= prices
    return {
        "wins": won.sum(),
        "spend": bids[won].sum() / 1000,
        "surplus": (table["value"].to_numpy() - bids)[won].sum() / 1000,
    }


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("ratios", "price_where", "tolerance"),
    [
        (RNG.uniform(0.2, 1, 100_000), None, 0.05),
        (RNG.uniform(0.2, 1, 100_000), lambda won: ~won, 0.05),
        (1.0, lambda won: np.arange(len(won)) % 5 == 0, 0.02),
        (np.where(RNG.random(100_000) < 0.03, RNG.uniform(0.05, 1, 100_000), 0.7), None, 0.12),
    ],
    ids=["varied bids", "prices on losses", "prices on every fifth row", "3% random"],
)
def test_bounds_and_intervals_contain_the_true_metrics(market, ratios, price_where, tolerance):
    log = create_bid_log(market, ratios, price_where)
    result = run_backtest(log).results[0]
    assert result.measured_metrics is None
    for name, expected in compute_true_metrics(market, log).items():
        assert result.metric_bounds[name][0] <= expected <= result.metric_bounds[name][1]
        assert getattr(result.estimated_metrics, name) == pytest.approx(expected, rel=tolerance)
        assert result.estimate_intervals[name][0] <= expected <= result.estimate_intervals[name][1]


def test_log_of_unshaded_bids_gives_no_estimate(market):
    result = run_backtest(create_bid_log(market, 1.0))
    body = result.to_json()["results"][0]
    assert body["surplus"] is body["wins"] is body["estimate"] is None
    assert any("cannot support an estimate" in note and "Collect" in note for note in result.notes)
    assert result.unshaded_result.measured_metrics.wins == result.logged_metrics.wins


@pytest.mark.parametrize("confounder", ["placement", "price"])
def test_confounded_bids_give_no_estimate(market, confounder):
    table, prices = market
    noise = np.random.default_rng(1).lognormal(0, 0.35, len(table))
    codes = table["placement"].combine_chunks().dictionary_encode().indices.to_numpy()
    signal = prices if confounder == "price" else (np.bincount(codes, prices) / np.bincount(codes))[codes]
    result = run_backtest(create_bid_log(market, np.minimum(1.3 * signal * noise / table["value"].to_numpy(), 1)))
    assert result.results[0].estimated_metrics is None
    assert "random" in result.caveats[0].partition("Collect")[0] and "Collect" in result.caveats[0]


def test_marked_random_bids_around_an_informed_current_bid_give_an_estimate(market):
    table, prices = market
    current = np.minimum(1.3 * prices * np.random.default_rng(1).lognormal(0, 0.5, len(table)), table["value"])
    table = table.append_column("current_bid", [current])
    bids = Shader("control:explore=0.05").bid_many(table).prices
    columns = {"bid": bids, "won": bids >= prices, "explore_chance": np.full(len(table), 0.05)}
    log = read_log(pa.table({name: table[name] for name in table.column_names} | columns))
    low, high = run_backtest(log).results[0].estimate_intervals["surplus"]
    assert low <= compute_true_metrics(market, log)["surplus"] <= high < 1.4 * low


def test_bounds_span_the_undecided_bids():
    rows = {"value": [2.0] * 4, "bid": [0.8, 1.0, 1.2, 0.8], "won": [True, False, True, False]}
    result = run_backtest(read_log(pa.table(rows)), ["fixed-ratio:ratio=0.5"]).results[0]
    assert result.metric_bounds["wins"] == (1, 3)
    assert result.metric_bounds["spend"] == pytest.approx((0.001, 0.003))


@pytest.mark.parametrize("columns", [("value", "bid", "won", "market_price"), ("value", "bid", "market_price")])
def test_prices_paid_are_not_treated_as_competitor_bids(columns):
    rows = {"value": [2.0] * 3, "bid": [1.5, 1.4, 0.3], "won": [True, True, False], "market_price": [1.5, 1.4, 0.0]}
    result = run_backtest(read_log(pa.table(rows).select(columns)), ["fixed-ratio:ratio=0.5"])
    assert result.results[0].metric_bounds["wins"] == (0, 3)
    assert result.logged_metrics.wins == 2
    assert "prices paid" in " ".join(result.notes)


def test_zero_market_price_on_a_lost_bid_is_treated_as_missing():
    rows = {"value": [2.0] * 2, "bid": [1.5, 1.4], "won": [True, False], "market_price": [0.6, 0.0]}
    assert run_backtest(read_log(pa.table(rows)), ["fixed-ratio:ratio=0.5"]).results[0].measured_metrics.wins == 1
