"""Observation weights for sampled losses."""

import math

import numpy as np
import pytest

from bidshade import Budget, InputError, Shader


def run_auctions(shader, loss_weight, count=30_000, seed=0, **arguments):
    """Report every win and 1 loss in `loss_weight`. Return the prices, the win flags and the report count."""
    rng, prices, wins, report_count = np.random.default_rng(seed), [], [], 0
    for index, (price_to_beat, draw) in enumerate(zip(rng.lognormal(0.7, 0.4, count), rng.random(count), strict=True)):
        bid = shader.bid(2.4, timestamp=float(index), **arguments)
        won = bool(bid.price and bid.price >= price_to_beat)
        if won or draw * loss_weight < 1:
            shader.observe(bid, won, weight=1 if won else loss_weight)
            report_count += 1
        prices.append(bid.price or 0.0)
        wins.append(won)
    return np.array(prices), np.array(wins), report_count


@pytest.mark.parametrize("policy", ["landscape", "logistic", "lognormal"])
def test_weighted_losses_give_true_win_rate(policy):
    shader, rng, errors = Shader(policy), np.random.default_rng(0), []
    for _ in range(300):
        bids = shader.bid_many(np.full(200, 2.4))
        won = bids.prices >= rng.lognormal(0.7, 0.4, 200)
        rows = np.flatnonzero(won | (rng.random(200) < 0.1))
        shader.observe_many(bids, won[rows], rows=rows, weight=np.where(won[rows], 1, 10))
    for _ in range(20):
        bid = shader.bid(2.4)
        true_rate = 0.5 * math.erfc((0.7 - math.log(bid.price)) / 0.4 / math.sqrt(2))
        errors.append(shader.explain(bid).chance - true_rate)
    # The true rate is about 0.3, and the sample's about 0.8.
    assert abs(np.mean(errors)) < 0.03


def test_weighted_single_calls_match_batch():
    single, batch = Shader("logistic"), Shader("logistic")
    won, weights = np.arange(300) % 3 == 0, 1 + np.arange(300) % 4 * 2.5
    for bid, is_won, weight in zip([single.bid(2.4) for _ in won], won, weights, strict=True):
        single.observe(bid, is_won, weight=weight)
    batch.observe_many(batch.bid_many(np.full(300, 2.4)), won, weight=weights)
    assert np.array_equal(single.state().arrays["rows"], batch.state().arrays["rows"])


def test_weight_disables_loss_inference_across_reload(tmp_path):
    shader = Shader("logistic")
    report_count = run_auctions(shader, math.inf, 2_000)[2]
    assert shader.outcome_count > 1.5 * report_count
    run_auctions(shader, 10, 200)
    shader.save(tmp_path / "model.bidshade")
    for copy in (shader, Shader.load(tmp_path / "model.bidshade")):
        before = copy.outcome_count
        report_count = run_auctions(copy, math.inf, 2_000)[2]
        assert copy.outcome_count - before == report_count > 0


@pytest.mark.parametrize("loss_weight", [1.2, 10])
def test_budget_is_met_with_sampled_losses(loss_weight):
    shader = Shader("logistic", budgets={"spring": Budget(5.0, period=30_000)})
    prices, wins, _ = run_auctions(shader, loss_weight, campaign="spring")
    assert 4.75 < prices[wins].sum() / 1000 < 5.05


def test_weighted_win_is_charged_once():
    shader = Shader("logistic", budgets={"spring": Budget(1e6)})
    bid = shader.bid(2.4, campaign="spring")
    shader.observe(bid, True, weight=10)
    assert shader.spending("spring")["spent"] == pytest.approx(bid.price / 1000)


@pytest.mark.parametrize("weight", [0.1, 0, -1, math.nan, math.inf, 10_001])
def test_out_of_range_weight_is_rejected(weight):
    shader = Shader("logistic")
    bid, bids = shader.bid(2.4), shader.bid_many([2.4, 2.4])
    with pytest.raises(InputError, match=f"weight must be from 1 to 10,000 .* got {weight}"):
        shader.observe(bid, False, weight=weight)
    with pytest.raises(InputError, match=f"at index 1: weight must be .* got {weight}"):
        shader.observe_many(bids, False, weight=[1, weight])
    shader.observe(bid, False)
    shader.observe_many(bids, False)
    assert shader.outcome_count == 3


def test_weight_is_rejected_only_by_learning_policy_without_support():
    shader, fixed = Shader("ucb"), Shader("fixed-ratio")
    with pytest.raises(InputError, match=r"ucb takes no weight other than 1, got 10; .*logistic"):
        shader.observe(shader.bid(2.4), False, weight=10)
    with pytest.raises(InputError, match="ucb takes no weight other than 1"):
        shader.observe_many(shader.bid_many([2.4]), False, weight=10)
    fixed.observe(fixed.bid(2.4), False, weight=10)
    assert (shader.outcome_count, fixed.outcome_count) == (0, 1)
