"""Ablation tests of the mechanisms of `landscape`, and tests in markets that are difficult to learn."""

import numpy as np
import pytest
from shading.markets import generate_auctions, to_bid_arguments

from bidshade import Shader
from bidshade.shading.policies.landscape.constants import CONSTANTS
from bidshade.shading.runtime.runner import get_runner

DISABLED, WEIGHT_VARIANCES = 1e9, CONSTANTS["weight_variance"]  # DISABLED is an unreachable threshold


def create_shader(optimism=None, **constants):
    shader = Shader("landscape" if optimism is None else f"landscape:optimism={optimism}")
    get_runner(shader).arrays.set_constants(constants)
    return shader


def compute_mean_surplus(shader, auctions, serve_rate=1.0, min_to_win=None, start_index=0, **columns):
    """Replay `auctions`, and return the mean expected surplus from the row `start_index` on."""
    batch = get_runner(shader).prepare_auctions(**to_bid_arguments(auctions) | columns)
    rows, draws = batch.rows, np.random.default_rng(1).random(len(auctions["value"]))
    rows["price_to_beat"] = np.where(draws < serve_rate, auctions["price_to_beat"], np.inf)
    rows["min_to_win"] = np.nan if min_to_win is None else min_to_win
    get_runner(shader).run_batch(batch, 0, 0)
    return (serve_rate * (rows["value"] - rows["price"]) * (rows["price"] >= auctions["price_to_beat"]))[
        start_index:
    ].mean()


DEFAULT_MARKET, AUCTION_COUNT = generate_auctions(60_000), 60_000
RNG = np.random.default_rng(2)
SINGLE_VALUE_MARKET = DEFAULT_MARKET | {"value": np.full(AUCTION_COUNT, 2.4), "floor": np.zeros(AUCTION_COUNT)}
LOW_VARIANCE_MARKET = SINGLE_VALUE_MARKET | {
    "price_to_beat": np.where(np.arange(AUCTION_COUNT) < 20_000, 0.7, 1.6) * RNG.lognormal(0, 0.1, AUCTION_COUNT)
}
DISCRETE_PRICE_MARKET = SINGLE_VALUE_MARKET | {
    "price_to_beat": RNG.choice([0.3, 1.0, 2.2], AUCTION_COUNT, p=[0.35, 0.5, 0.15])
}
PLACEMENTS = RNG.integers(600, size=AUCTION_COUNT)
MANY_PLACEMENT_MARKET = DEFAULT_MARKET | {
    "placement": PLACEMENTS,
    "price_to_beat": DEFAULT_MARKET["price_to_beat"] * RNG.lognormal(0, 0.6, 600)[PLACEMENTS],
}
INFORMATIVE_CURRENT_BIDS = np.minimum(
    1.6 * DEFAULT_MARKET["price_to_beat"] * RNG.lognormal(0, 0.2, AUCTION_COUNT), DEFAULT_MARKET["value"]
).round(2)
STEEP_MARKET = DEFAULT_MARKET | {"price_to_beat": 1.6 * RNG.lognormal(0, 0.1, AUCTION_COUNT)}
HAS_JUMPED = (np.arange(AUCTION_COUNT) > 50_000) & (DEFAULT_MARKET["placement"] == "top")
PRICE_JUMP_MARKET = DEFAULT_MARKET | {"price_to_beat": DEFAULT_MARKET["price_to_beat"] * np.where(HAS_JUMPED, 3, 1)}


@pytest.mark.parametrize(
    ("ablation", "conditions", "min_gain"),
    [
        ({"market_prior_wins": DISABLED}, {"auctions": DISCRETE_PRICE_MARKET, "serve_rate": 0.1}, 0.02),
        ({"min_curve_information": DISABLED}, {"auctions": DISCRETE_PRICE_MARKET}, 0.02),
        ({"level_variance": 0, "variance_prior_information": DISABLED}, {"auctions": MANY_PLACEMENT_MARKET}, 0.002),
        (
            {"weight_variance": (*WEIGHT_VARIANCES[:6], 0, 0, 0, 0)},
            {"auctions": DEFAULT_MARKET, "current_bid": INFORMATIVE_CURRENT_BIDS},
            0.002,
        ),
        ({"weight_variance": (0, *WEIGHT_VARIANCES[1:]), "slope_variance": 0}, {"auctions": STEEP_MARKET}, 0.002),
        ({"change_threshold": DISABLED}, {"auctions": PRICE_JUMP_MARKET, "start_index": 50_000}, 0.002),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_disabling_mechanism_reduces_surplus(ablation, conditions, min_gain):
    assert compute_mean_surplus(Shader(), **conditions) > (1 + min_gain) * compute_mean_surplus(
        create_shader(**ablation), **conditions
    )


def test_price_change_in_low_variance_market_is_tracked():
    assert compute_mean_surplus(Shader(), LOW_VARIANCE_MARKET, start_index=20_000) > 0.93 * 0.528


@pytest.mark.parametrize("serve_rate", [1.0, 0.3])
def test_min_to_win_before_second_auction_does_not_reduce_surplus(serve_rate):
    first_auction_prices = (0.45 * np.random.default_rng(5).lognormal(0, 0.4, AUCTION_COUNT)).round(2).clip(0.01)
    auctions = DEFAULT_MARKET | {"price_to_beat": np.maximum(first_auction_prices, DEFAULT_MARKET["price_to_beat"])}
    surplus_with_minimums, surplus_without_minimums = (
        sum(compute_mean_surplus(Shader(seed=seed), auctions, serve_rate, min_to_win) for seed in range(6))
        for min_to_win in (first_auction_prices, None)
    )
    assert surplus_with_minimums > 0.99 * surplus_without_minimums


def test_untrained_model_bids_near_current_bid():
    assert Shader().bid(2.4, current_bid=2.0).price == pytest.approx(2.0, abs=0.05)


@pytest.mark.parametrize("scale", [1e-4, 1e3])
def test_numeric_feature_matches_decile_categories(scale):
    score = DEFAULT_MARKET["price_to_beat"] * np.random.default_rng(3).lognormal(0, 0.3, AUCTION_COUNT) * scale
    bins = np.searchsorted(np.quantile(score, np.arange(1, 10) / 10), score)
    numeric_surplus, binned_surplus = (
        compute_mean_surplus(Shader(), DEFAULT_MARKET, features={"score": feature}) for feature in (score, bins)
    )
    assert numeric_surplus > 0.995 * binned_surplus > 1.03 * compute_mean_surplus(Shader(), DEFAULT_MARKET)


def test_integer_feature_declared_in_amounts_increases_surplus():
    features = {
        "score": (
            DEFAULT_MARKET["price_to_beat"] * 1e6 * np.random.default_rng(3).lognormal(0, 0.3, AUCTION_COUNT)
        ).astype(int)
    }
    numeric_surplus, categorical_surplus = (
        compute_mean_surplus(Shader(amounts=names), DEFAULT_MARKET, features=features) for names in (["score"], [])
    )
    assert numeric_surplus > 1.03 * categorical_surplus


@pytest.mark.parametrize("initial_loss_count", [0, 1])
def test_win_only_feedback_does_not_collapse_bids(initial_loss_count):
    shader = Shader()
    for _ in range(initial_loss_count):
        shader.observe(shader.bid(2.4), False)
    for price_to_beat in DEFAULT_MARKET["price_to_beat"][:3_000] * 1.5:
        if (bid := shader.bid(2.4)).price >= price_to_beat:
            shader.observe(bid, True)
    assert shader.bid(2.4).price > 0.8 * Shader().bid(2.4).price


def test_bids_rise_above_current_bid_that_never_wins():
    auctions = SINGLE_VALUE_MARKET | {"price_to_beat": np.full(AUCTION_COUNT, 0.7)}
    assert compute_mean_surplus(Shader(), auctions, current_bid=0.5, start_index=5_000) > 1.5


@pytest.mark.parametrize("seed", range(3))
def test_surplus_recovers_after_price_jump_at_low_serve_rate(seed):
    auctions = LOW_VARIANCE_MARKET | {
        "price_to_beat": LOW_VARIANCE_MARKET["price_to_beat"]
        * np.where(np.arange(AUCTION_COUNT) < 20_000, 1, 1.9 / 1.6)
    }
    # At a serve rate of 1, the optimal surplus is 0.31.
    assert compute_mean_surplus(Shader(seed=seed), auctions, 0.1, start_index=30_000) > 0.1 * 0.15


def test_second_auction_on_small_exchange_does_not_reduce_its_surplus():
    rng = np.random.default_rng(4)
    is_small = rng.random(AUCTION_COUNT) < 0.04
    auctions = DEFAULT_MARKET | {
        "exchange": np.where(is_small, "b", "a"),
        "price_to_beat": DEFAULT_MARKET["price_to_beat"] * (1 + 0.4 * is_small),
    }
    min_to_win = np.where(
        is_small,
        np.minimum(0.4 * rng.lognormal(0, 0.2, AUCTION_COUNT), auctions["price_to_beat"]),
        auctions["price_to_beat"],
    )

    def compute_small_exchange_surplus(reported_min_to_win):
        shader = Shader()
        compute_mean_surplus(shader, auctions, min_to_win=reported_min_to_win)
        prices = shader.bid_many(**to_bid_arguments(auctions)).prices
        return ((auctions["value"] - prices) * (prices >= auctions["price_to_beat"]))[is_small].mean()

    assert compute_small_exchange_surplus(min_to_win) > 0.9 * compute_small_exchange_surplus(None)
