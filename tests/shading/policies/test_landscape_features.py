"""Tests of feature learning and feature attribution in `landscape`."""

import math
from dataclasses import replace

import numpy as np
import pytest

from bidshade import Shader
from bidshade.backtest.markets import PRESETS
from bidshade.backtest.markets.auctions import AuctionGenerator
from bidshade.backtest.markets.prices import compute_expected_surplus, compute_optimal_bids
from bidshade.shading.policies.landscape import groups
from bidshade.shading.policies.landscape.constants import CONSTANTS
from bidshade.shading.runtime.runner import get_runner

ROW_COUNT = 100_000
SECOND_HALF = slice(ROW_COUNT // 2, None)


def run_market(shader, values, prices, has_min_to_win=False, **columns):
    auctions = get_runner(shader).prepare_auctions(values, **columns)
    auctions.rows["price_to_beat"] = prices
    auctions.rows["min_to_win"] = prices if has_min_to_win else np.nan
    get_runner(shader).run_batch(auctions, 0, 0)
    return auctions.rows


def compute_surplus(rows):
    return (rows["value"] - rows["price"])[rows["won"]].sum()


def create_shader(**constants):
    shader = Shader()
    get_runner(shader).arrays.set_constants(constants)
    return shader


@pytest.fixture(scope="module")
def interacting_market():
    """32 features: `device` and the numeric `score` have main effects, and `country` and `size` only interact."""
    rng = np.random.default_rng(0)
    features = {name: rng.integers(4, size=ROW_COUNT) for name in ("device", "country", "size")}
    features["score"] = rng.lognormal(0, 1, ROW_COUNT)
    features |= {f"label{index}": rng.integers(2 + 3 * index, size=ROW_COUNT) for index in range(14)}
    features |= {f"number{index}": rng.normal(0, 10.0**index, ROW_COUNT) + 0.5 for index in range(-7, 7)}
    log_price = 0.6 * (features["device"] == 0) + 0.3 * np.log(features["score"])
    log_price += np.where((features["country"] + features["size"]) % 2, 0.4, -0.4)
    prices = np.exp(log_price + rng.normal(0, 0.3, ROW_COUNT)).round(2).clip(0.01)
    return {"values": rng.uniform(2, 3, ROW_COUNT).round(2), "prices": prices, "features": features}


@pytest.fixture(scope="module")
def trained_model(interacting_market):
    shader = Shader()
    return shader, run_market(shader, **interacting_market)


def test_pure_interaction_is_detected_among_32_features(interacting_market, trained_model):
    shader, rows = trained_model
    importances = shader.get_importances(interacting_market["features"])
    assert set([*importances][:3]) == {"country x size", "device", "score"}
    assert max([*importances.values()][3:]) < 0.25 * importances["device"]
    rows_without_pairs = run_market(create_shader(promotion_z=1e9), **interacting_market)
    assert compute_surplus(rows[SECOND_HALF]) > 1.05 * compute_surplus(rows_without_pairs[SECOND_HALF])


def test_uninformative_features_cost_under_3_percent_of_surplus(interacting_market, trained_model):
    informative_features = {
        name: interacting_market["features"][name] for name in ("device", "country", "size", "score")
    }
    rows = run_market(Shader(), **interacting_market | {"features": informative_features})
    assert compute_surplus(trained_model[1][SECOND_HALF]) > 0.97 * compute_surplus(rows[SECOND_HALF])


def test_contributions_identify_features_that_change_price(interacting_market, trained_model):
    shader, _ = trained_model
    median_features = {name: np.median(column) for name, column in interacting_market["features"].items()}
    low_price, high_price = (
        shader.explain(shader.bid(2.5, features=median_features | overrides)).contributions
        for overrides in (
            {"device": 1, "country": 0, "size": 0, "score": 0.5},
            {"device": 0, "country": 0, "size": 1, "score": 2.5},
        )
    )
    assert low_price.keys() >= median_features.keys()
    for name in ("device", "score", "country x size"):
        assert low_price[name] > 0.3 and high_price[name] < -0.3
    assert max(abs(low_price[name]) for name in median_features if name.startswith(("label", "number"))) < 0.3


def test_attributions_are_empty_without_bid_training_or_policy_support():
    for shader, floor in ((Shader("logistic"), 0.0), (Shader(), 3.0)):
        assert shader.explain(shader.bid(2.4, floor=floor)).contributions == {}
    assert Shader().get_importances(["device"]) == Shader("ts").get_importances() == {}


def test_learned_prior_variance_tracks_effect_variance():
    rng, variances = np.random.default_rng(1), []
    placements = rng.integers(3_000, size=ROW_COUNT)
    for deviation in (0.0, 0.6):
        shader, prices = (Shader(), rng.lognormal(0, deviation, 3_000)[placements] * rng.lognormal(0, 0.4, ROW_COUNT))
        run_market(shader, np.full(ROW_COUNT, 2.4), prices, placement=placements)
        variances.append(1 / shader.state().arrays["own.groups"][0, groups.PLACEMENT, groups.PRECISION])
    initial_variance = CONSTANTS["level_variance"][groups.PLACEMENT]
    assert variances[0] < initial_variance / 4 and variances[1] > 3 * initial_variance


def test_rare_category_uses_under_200_bytes():
    shader, rng = Shader(), np.random.default_rng(2)
    run_market(shader, np.full(ROW_COUNT, 2.4), rng.lognormal(1.3, 0.5, ROW_COUNT), placement=np.arange(ROW_COUNT))
    assert sum(array.nbytes for array in shader.state().arrays.values()) < 200 * ROW_COUNT


@pytest.mark.parametrize("competitor_count", [1, 4])
def test_surplus_matches_best_fixed_ratio_in_smooth_market_with_fine_tick(competitor_count):
    rng, row_count = np.random.default_rng(competitor_count), 80_000
    values = rng.lognormal(-2.3, 0.4, (row_count, 1)) * rng.lognormal(0, 0.35, (row_count, 1 + competitor_count))
    values, prices = values[:, 0], np.ceil(0.8e5 * values[:, 1:].max(axis=1)) / 1e5
    fixed_ratio_surplus = max(
        (values * (1 - ratio))[values * ratio >= prices].sum() for ratio in np.arange(0.4, 0.95, 0.01)
    )
    assert compute_surplus(run_market(Shader(tick=0.00001), values, prices)) > 0.99 * fixed_ratio_surplus


def test_regret_decreases_with_training():
    """With a single value and no features, only exploration identifies the slope."""
    prices, regrets = np.arange(1, 241) / 100, []
    surpluses = (2.4 - prices) * [math.erfc((1.0 - math.log(price)) / 0.5 / math.sqrt(2)) for price in prices]
    for seed in (3, 4, 5):
        rows = run_market(Shader(), np.full(400_000, 2.4), np.random.default_rng(seed).lognormal(1.0, 0.5, 400_000))
        regrets.append(1 - surpluses[np.rint(rows["price"] * 100).astype(int) - 1] / surpluses.max())
    assert np.mean(regrets, axis=0)[-200_000:].mean() < 0.8 * np.mean(regrets, axis=0)[:25_000].mean()


@pytest.mark.parametrize("has_min_to_win", [False, True])
def test_landscape_outperforms_fixed_ratio_and_logistic_on_feature_rich_traffic(has_min_to_win):
    market = replace(PRESETS["feature-rich"], rows=300_000)
    (chunk,) = AuctionGenerator(market, 5).generate_chunks(market.rows)
    reserved_columns = ("timestamp", "placement", "floor", "value", "market_price", "click")
    features = [name for name in chunk.log.schema.names if name not in reserved_columns]
    scored_rows = slice(market.rows // 2, None, 10)
    ground_truth, surpluses = chunk.ground_truth[scored_rows], {}
    for policy in ("landscape", "logistic", *(f"fixed-ratio:ratio={ratio}" for ratio in (0.55, 0.6, 0.65, 0.7))):
        rows = run_market(Shader(policy), chunk.log, chunk.log["market_price"], has_min_to_win, features=features)
        surpluses[policy] = compute_expected_surplus(ground_truth, np.rint(rows["price"][scored_rows] * 100)).sum()
    optimal_surplus = compute_expected_surplus(ground_truth, compute_optimal_bids(ground_truth)).sum()
    assert optimal_surplus - surpluses.pop("landscape") < 0.8 * (optimal_surplus - max(surpluses.values()))


@pytest.mark.parametrize(("loss_weight", "min_ratio"), [(10, 0.9), (100, 0.88)])
def test_weighted_sample_of_losses_retains_most_surplus(interacting_market, loss_weight, min_ratio):
    values, prices = interacting_market["values"], 3 * interacting_market["prices"]  # about 1 bid in 7 wins
    rng, surpluses = np.random.default_rng(4), []
    for weight in (1, loss_weight):
        shader, bid_prices = Shader(), np.zeros(ROW_COUNT)
        for rows in np.split(np.arange(ROW_COUNT), 50):
            features = {name: column[rows] for name, column in interacting_market["features"].items()}
            bids = shader.bid_many(values[rows], features=features)
            bid_prices[rows], won = bids.prices, bids.prices >= prices[rows]
            sample = np.flatnonzero(won | (rng.random(len(rows)) * weight < 1))
            shader.observe_many(bids, won[sample], rows=sample, weight=np.where(won[sample], 1, weight))
        surpluses.append(((values - bid_prices) * (bid_prices >= prices))[SECOND_HALF].sum())
    assert surpluses[1] > min_ratio * surpluses[0]


def test_saved_model_preserves_constants_and_pairs(interacting_market, tmp_path):
    shader = create_shader(effective_value_noise=3.0, log_pivot_ratio=-0.2)
    run_market(shader, **interacting_market)
    shader.save(tmp_path / "model.bidshade")
    head, pages = shader.get_changes(-1)
    copies = (Shader.load(tmp_path / "model.bidshade"), Shader.from_changes(head, pages), shader)
    loaded, replicated, expected = (run_market(copy, **interacting_market)["price"] for copy in copies)
    assert np.array_equal(loaded, expected) and np.array_equal(replicated, expected)


def test_32_features_train_within_minimum_memory(interacting_market):
    shader = Shader(memory_mb=0.125)
    assert compute_surplus(run_market(shader, **interacting_market, placement=np.arange(ROW_COUNT))) > 0
    assert shader.outcome_count == ROW_COUNT
