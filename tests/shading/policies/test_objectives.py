"""Tests of the objectives of `landscape`, and of the calibration of the win curve that they use."""

import numpy as np
import pytest
from shading.markets import (
    compute_surplus_fraction,
    generate_auctions,
    replay_auctions,
    slice_auctions,
    to_bid_arguments,
)

from bidshade import Shader
from bidshade.shading.runtime.runner import get_runner

AUCTIONS = generate_auctions(40_000)


@pytest.mark.parametrize("has_min_to_win", [False, True])
@pytest.mark.parametrize("target", [0.7, 0.925])
def test_keep_wins_meets_target_at_lower_price(target, has_min_to_win):
    auctions = generate_auctions(40_000, level=1.2)
    rows = replay_auctions(Shader(f"landscape:keep_wins={target}"), auctions, report_min_to_win=has_min_to_win)
    unshaded_rows = replay_auctions(Shader("unshaded"), auctions)
    assert rows["won"].sum() / unshaded_rows["won"].sum() == pytest.approx(target, abs=0.015)
    assert rows["price"][rows["won"]].mean() < 0.85 * unshaded_rows["price"][unshaded_rows["won"]].mean()


def test_keep_wins_of_one_bids_the_value():
    rows = replay_auctions(Shader("landscape:keep_wins=1"), generate_auctions(500))
    assert (rows["price"] == rows["value"]).all()


@pytest.mark.parametrize("delay", [0, 2_000])
@pytest.mark.parametrize("rate", [0.1, 0.6, 0.9])
def test_win_rate_is_within_one_percentage_point_of_target(rate, delay):
    rows = replay_auctions(Shader(f"landscape:win_rate={rate}"), AUCTIONS, delay, report_min_to_win=False)
    assert rows["won"][2 * delay :].mean() == pytest.approx(rate, abs=0.01)


def test_unreachable_win_rate_bids_the_value():
    rows = replay_auctions(
        Shader("landscape:win_rate=0.9"), generate_auctions(10_000, level=3), report_min_to_win=False
    )[5_000:]
    assert (rows["price"] == rows["value"]).mean() > 0.95


def test_win_rate_below_floor_win_rate_skips_bids():
    auctions = AUCTIONS | {"floor": np.full(40_000, 1.0), "price_to_beat": np.maximum(AUCTIONS["price_to_beat"], 1.0)}
    rows = replay_auctions(Shader("landscape:win_rate=0.2"), auctions, report_min_to_win=False)
    assert rows["won"].mean() == pytest.approx(0.2, abs=0.01)


def test_per_bid_win_rate_overrides_policy_target():
    rates = np.tile([0.3, 0.8], 20_000)
    won = replay_auctions(Shader("landscape:win_rate=0.5"), AUCTIONS | {"win_rate": rates}, report_min_to_win=False)[
        "won"
    ]
    assert [won[0::2].mean(), won[1::2].mean()] == pytest.approx([0.3, 0.8], abs=0.01)


def test_high_win_rate_applies_from_high_value():
    shader = Shader("landscape:win_rate=0.4,high_value=2.5,high_win_rate=0.9")
    won, is_high_value = replay_auctions(shader, AUCTIONS, report_min_to_win=False)["won"], AUCTIONS["value"] >= 2.5
    assert [won[~is_high_value].mean(), won[is_high_value].mean()] == pytest.approx([0.4, 0.9], abs=0.01)


def test_min_chance_skips_low_probability_bids_and_detects_change():
    is_unwinnable = AUCTIONS["placement"] == "video"
    auctions = AUCTIONS | {"price_to_beat": np.where(is_unwinnable, 9.0, AUCTIONS["price_to_beat"])}
    assert replay_auctions(Shader(), auctions, report_min_to_win=False)["price"].all()
    shader = Shader("landscape:min_chance=0.1")
    has_bid = replay_auctions(shader, auctions, report_min_to_win=False)["price"][20_000:] > 0
    assert 0.01 < has_bid[is_unwinnable[20_000:]].mean() < 0.15
    assert has_bid[~is_unwinnable[20_000:]].mean() > 0.98
    has_bid = replay_auctions(shader, AUCTIONS, report_min_to_win=False)["price"][20_000:] > 0
    assert has_bid[is_unwinnable[20_000:]].mean() > 0.9


@pytest.mark.parametrize("reported_on_wins", [False, True], ids=["losses", "wins"])
def test_one_sided_min_to_win_does_not_bias_win_curve(reported_on_wins):
    """The curve is calibrated at the bids, and above them if losses report minimums. Win-only minimums are unused."""
    higher_prices = [] if reported_on_wins else [1.4, 1.5]
    shader, test_auctions = Shader(), generate_auctions(5_000, seed=1)
    for start in range(0, 40_000, 100):
        auctions = slice_auctions(AUCTIONS, start, start + 100)
        bids = shader.bid_many(**to_bid_arguments(auctions))
        won = bids.prices >= auctions["price_to_beat"]
        shader.observe_many(bids, won, np.where(won == reported_on_wins, auctions["price_to_beat"], np.nan))
    prices = np.column_stack(
        [np.tile(higher_prices, (5_000, 1)), shader.bid_many(**to_bid_arguments(test_auctions)).prices]
    )
    probabilities = get_runner(shader).predict_win_probabilities(
        get_runner(shader).prepare_auctions(**to_bid_arguments(test_auctions)), prices
    )
    assert probabilities.mean(axis=0) == pytest.approx(
        (prices >= test_auctions["price_to_beat"][:, None]).mean(axis=0), abs=0.04
    )
    control = Shader()
    replay_auctions(control, AUCTIONS, report_min_to_win=False)
    rows, control_rows = (replay_auctions(model, test_auctions, delay=5_000) for model in (shader, control))
    assert compute_surplus_fraction(rows) > compute_surplus_fraction(control_rows) - 0.01
