"""Tests of the goals other than surplus, with unserved wins, delayed feedback and second-price auctions."""

import numpy as np
import pytest
from shading.markets import generate_auctions, to_bid_arguments

from bidshade import Budget, InputError, Shader
from bidshade.shading.runtime.engine import NOTICE_IMMEDIATE, NOTICE_LATE_WIN
from bidshade.shading.runtime.runner import get_runner

AUCTION_COUNT = 150_000
AUCTIONS = generate_auctions(AUCTION_COUNT, level=1.2) | {
    "timestamp": np.arange(AUCTION_COUNT) * 86_400 / AUCTION_COUNT
}
CONDITIONS = [{}, {"serve_rate": 0.3}, {"delay": 2_000}, {"delay": 500, "late_fraction": 0.3}]


def get_tolerance(conditions):
    """Return a wider tolerance where wins are unserved or late, since probes then measure unshaded wins less well."""
    return 0.03 if "serve_rate" in conditions or "late_fraction" in conditions else 0.015


def run_auctions(shader, serve_rate=1.0, delay=0, late_fraction=0.0, second_price_fraction=0.0, **columns):
    """Return the rows, the price paid per auction, and whether a bid at the value would have been served."""
    auctions = get_runner(shader).prepare_auctions(**to_bid_arguments(AUCTIONS), **columns)
    rows, draws = auctions.rows, np.random.default_rng(1).random((3, AUCTION_COUNT))
    rows["price_to_beat"] = np.where(draws[0] < serve_rate, AUCTIONS["price_to_beat"], np.inf)
    rows["shaded"] = draws[1] >= second_price_fraction
    if late_fraction:
        rows["notice_timing"] = np.where(draws[2] < late_fraction, NOTICE_LATE_WIN, NOTICE_IMMEDIATE)
    get_runner(shader).run_batch(auctions, 0, delay)
    assert (rows["price"] <= rows["value"]).all()
    costs = np.where(rows["shaded"], rows["price"], AUCTIONS["price_to_beat"]) * rows["won"]
    return rows, costs, rows["value"] >= rows["price_to_beat"]


@pytest.mark.parametrize("conditions", [*CONDITIONS, {"second_price_fraction": 0.4}], ids=str)
def test_roas_goal_meets_target(conditions):
    rows, costs, _ = run_auctions(Shader("landscape:roas=2"), **conditions)
    assert rows["value"][rows["won"]].sum() / costs.sum() == pytest.approx(2, rel=0.02)


@pytest.mark.parametrize("conditions", [*CONDITIONS, {"second_price_fraction": 0.4}], ids=str)
def test_keep_value_goal_meets_target(conditions):
    rows, _, is_winnable = run_auctions(Shader("landscape:keep_value=0.85"), **conditions)
    assert rows["value"][rows["won"]].sum() / rows["value"][is_winnable].sum() == pytest.approx(
        0.85, abs=get_tolerance(conditions)
    )


@pytest.mark.parametrize("conditions", CONDITIONS, ids=str)
def test_keep_wins_and_win_rate_goals_meet_targets(conditions):
    rows, _, is_winnable = run_auctions(Shader("landscape:keep_wins=0.85"), **conditions)
    assert rows["won"].sum() / is_winnable.sum() == pytest.approx(0.85, abs=get_tolerance(conditions))
    rows, _, _ = run_auctions(Shader("landscape:win_rate=0.2"), **conditions)
    assert rows["won"].mean() == pytest.approx(0.2, abs=0.01)


def test_campaign_goals_are_controlled_independently():
    budgets = {"a": Budget(goal="roas=2"), "b": Budget(goal="roas=2.5"), "c": Budget(50, goal="value"), "d": Budget(75)}
    campaigns = np.resize([*budgets], AUCTION_COUNT)
    rows, costs, _ = run_auctions(Shader(budgets=budgets), campaign=campaigns)
    value, spend = (
        {name: column[campaigns == name].sum() / 1000 for name in budgets}
        for column in (rows["value"] * rows["won"], costs)
    )
    assert [value[name] / spend[name] for name in "ab"] == pytest.approx([2, 2.5], rel=0.02)
    assert spend["c"] == pytest.approx(50, rel=0.01)
    assert spend["d"] < 40  # surplus maximisation does not exhaust a non-binding budget


@pytest.mark.parametrize("goal", ["clicks", "roas", "roas=0", "keep_value=2", "value=1"])
def test_invalid_goal_is_rejected(goal):
    with pytest.raises(InputError, match="goal"):
        Budget(1, goal=goal)
