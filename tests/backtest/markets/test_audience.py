from dataclasses import replace

import numpy as np
import pytest

from bidshade.backtest.markets import AUDIENCE_FEATURES, PRESETS
from bidshade.backtest.markets.auctions import AuctionGenerator
from bidshade.backtest.markets.prices import compute_optimal_bids, compute_win_probabilities
from bidshade.logs.options import LogOptions
from bidshade.logs.reader import read_log

FEATURE_RICH_MARKET = PRESETS["feature-rich"]


def draw_chunk(market, row_count=20_000, seed=0):
    return next(AuctionGenerator(market, seed).generate_chunks(row_count))


def compute_effects(**settings):
    """Return the log, with the change that `settings` cause in each auction's true log price and log value."""
    market = replace(PRESETS["calm"], placements=20)
    baseline, chunk = draw_chunk(market), draw_chunk(replace(market, **settings))
    return chunk.log.to_pandas().assign(
        price_effect=chunk.ground_truth["open_market_log_median"] - baseline.ground_truth["open_market_log_median"],
        value_effect=np.log(chunk.ground_truth["value_ticks"] / baseline.ground_truth["value_ticks"]),
    )


def test_feature_rich_preset_has_ten_features():
    log = read_log(draw_chunk(FEATURE_RICH_MARKET, 2000).log, LogOptions(features=AUDIENCE_FEATURES))
    assert (log.rows, len(log.features)) == (2000, 10)


def test_optimal_bids_win_10_to_15_percent():
    truths = np.concatenate([draw_chunk(FEATURE_RICH_MARKET, 5000, seed).ground_truth for seed in range(8)])
    assert 0.10 < compute_win_probabilities(truths, compute_optimal_bids(truths)).mean() < 0.15


def test_features_change_no_other_random_draw():
    market = replace(PRESETS["informed"], rows=3000)
    # The effects are too small to change a price, so any difference is from a shared generator.
    with_features = AuctionGenerator(replace(market, audience=1e-15), 0).generate_chunks(1000)
    for chunk, baseline in zip(with_features, AuctionGenerator(market, 0).generate_chunks(1000), strict=True):
        assert chunk.log.drop_columns(AUDIENCE_FEATURES) == baseline.log


def test_interactions_are_a_function_of_the_logged_categories():
    auctions = compute_effects(interactions=0.2)
    cells = auctions.groupby(["placement", "country", "device_type", "browser", "connection"])
    assert cells.price_effect.std().max() < 1e-9
    assert (auctions.value_effect == 0).all()
    # Additive effects would make the gap between two devices equal on every placement.
    by_device = auctions.pivot_table("price_effect", "placement", "device_type")
    assert (by_device.phone - by_device.desktop).std() > 0.1


def test_price_effect_is_linear_in_the_numeric_features():
    auctions = compute_effects(audience=0.3).query(
        "country == 'US' and device_type == 'phone' and browser == 'chrome' and connection == 'wifi'"
    )
    recency = np.exp(-auctions.hours_since_visit / 12)
    design = np.column_stack([auctions.viewability, auctions.user_score, recency, np.ones(len(auctions))])
    coefficients = np.linalg.lstsq(design, auctions.price_effect)[0]
    assert (coefficients[:3] > 0.2).all()
    assert design @ coefficients == pytest.approx(auctions.price_effect.to_numpy())
