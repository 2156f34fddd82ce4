import numpy as np
import pytest

from bidshade.backtest.markets import PRESETS, Market
from bidshade.backtest.markets.auctions import AuctionGenerator
from bidshade.backtest.markets.prices import (
    compute_expected_surplus,
    compute_optimal_bids,
    compute_win_probabilities,
    draw_competitor_bids,
)


def generate_first_chunk(market, rows):
    return next(AuctionGenerator(market, seed=1).generate_chunks(rows))


@pytest.mark.parametrize("preset", ["default", "thesis-1", "thesis-2", "rarely-won", "feature-rich"])
def test_optimal_bid_matches_exhaustive_search(preset):
    truth = generate_first_chunk(PRESETS[preset], 200).ground_truth
    ticks = np.arange(int(truth["value_ticks"].max()) + 1)
    surplus = np.array([compute_expected_surplus(truth, np.full(len(truth), tick)) for tick in ticks])
    optimal_bids = compute_optimal_bids(truth)
    np.testing.assert_allclose(compute_expected_surplus(truth, optimal_bids), surplus.max(axis=0), rtol=1e-12)
    assert ((optimal_bids == 0) == (np.maximum(truth["floor_ticks"], 1) > truth["value_ticks"])).all()


@pytest.mark.parametrize("row", range(5))
def test_win_curve_matches_sampled_prices(row):
    auction = generate_first_chunk(Market(spikes=0.4), 5).ground_truth[row : row + 1]
    prices = np.sort(np.maximum(*draw_competitor_bids(auction.repeat(100_000), np.random.default_rng(row))))
    ticks = np.arange(2000.0)
    sampled = np.searchsorted(prices, ticks, side="right") / len(prices)
    np.testing.assert_allclose(compute_win_probabilities(auction.repeat(len(ticks)), ticks), sampled, atol=0.006)


@pytest.mark.parametrize("market", [Market(), Market(audience=0.3, interactions=0.15)])
def test_realised_surplus_of_optimal_bids_matches_the_expected_surplus(market):
    chunk = generate_first_chunk(market, 100_000)
    bids = compute_optimal_bids(chunk.ground_truth)
    won = bids / 100 >= chunk.log["market_price"].to_numpy()
    surplus = (chunk.log["value"].to_numpy() - bids / 100)[won].sum()
    assert surplus == pytest.approx(compute_expected_surplus(chunk.ground_truth, bids).sum() / 100, rel=0.015)
