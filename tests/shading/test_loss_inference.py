"""Learning when wins are reported promptly and losses late or never."""

import math
from collections import deque
from statistics import NormalDist

import numpy as np
import pytest

from bidshade import Shader
from bidshade.shading.runtime.pending import MAX_PENDING_BIDS

NEVER = 10**9


def run_auctions(shader, win_lag=0, loss_lag=0, count=30_000, level=1.0, loss_fraction=1.0, exchange="adx", seed=0):
    """Return the mean expected surplus over the last third of the auctions. Lags are in auctions."""
    rng, wins, losses, surplus = np.random.default_rng(seed), deque(), deque(), []
    for index, (price, draw) in enumerate(
        zip((level * rng.lognormal(0, 0.3, count)).tolist(), rng.random(count), strict=True)
    ):
        bid = shader.bid(2.4, features={"exchange": exchange})
        won = bid.price >= price
        if won or draw < loss_fraction:
            (wins if won else losses).append((index + (win_lag if won else loss_lag), bid))
        surplus.append(NormalDist(0, 0.3).cdf(math.log(bid.price / level)) * (2.4 - bid.price))
        for reports in (wins, losses):
            while reports and reports[0][0] <= index:
                shader.observe(reports.popleft()[1], reports is wins)
    return np.mean(surplus[-count // 3 :])


@pytest.mark.parametrize("level", [1.0, 1.4])
@pytest.mark.parametrize(
    "feedback",
    [{"loss_lag": NEVER}, {"loss_lag": 5_000}, {"win_lag": 500, "loss_lag": NEVER}, {"loss_fraction": 0.1}],
    ids=str,
)
def test_partial_feedback_surplus_matches_full_feedback(feedback, level):
    partial, full = (
        sum(run_auctions(Shader(seed=seed), level=level, seed=seed, **arguments) for seed in range(4))
        for arguments in (feedback, {})
    )
    assert partial > 0.98 * full


@pytest.mark.parametrize("seed", [10, 20])
def test_early_rare_wins_do_not_lower_bids_permanently(seed):
    # The optimal bid earns 0.156, and a bid too low to win earns 0.
    assert run_auctions(Shader(), loss_lag=NEVER, level=2.2, seed=seed) > 0.12


def test_cold_start_probes_find_winning_price():
    shader = Shader()
    for _ in range(20_000):
        if (bid := shader.bid(2.4)).price >= 1.6:
            shader.observe(bid, True)
    assert 1.6 <= np.median(shader.bid_many([2.4] * 21).prices) <= 1.9


def test_win_only_feedback_suffices_with_many_exchanges():
    def measure_surplus(has_losses):
        shader, rng, surplus = Shader(), np.random.default_rng(0), 0.0
        for index, (price, draw) in enumerate(zip(rng.lognormal(0, 0.4, 100_000), rng.random(100_000), strict=True)):
            bid = shader.bid(2.4, features={"exchange": str(index % 30)})
            won = bid.price >= price and draw < 0.15
            if won or has_losses:
                shader.observe(bid, won)
            surplus += NormalDist(0, 0.4).cdf(math.log(bid.price)) * (2.4 - bid.price)
        return surplus

    assert measure_surplus(False) > 0.98 * measure_surplus(True)


def test_loss_reported_after_timeout_is_learned_once():
    shader = Shader()
    run_auctions(shader, loss_lag=1_000, count=5_000)
    assert 4_980 <= shader.outcome_count <= 5_000


def test_queue_overflow_learns_unbiased_sample():
    shader, lag, wins = Shader(), 2 * MAX_PENDING_BIDS, deque()
    for index, draw in enumerate(np.random.default_rng(0).random(4 * lag).tolist()):
        bid = shader.bid(2.4)
        if draw < 0.3:
            wins.append((index + lag, bid))
        if wins and wins[0][0] <= index:
            shader.observe(wins.popleft()[1], True)
    arrays = shader.state().arrays
    assert shader.outcome_count > lag / 2 and arrays["own.win_count"][0] / shader.outcome_count == pytest.approx(
        0.3, abs=0.01
    )
    assert len(arrays["pending"]) <= MAX_PENDING_BIDS


def test_outage_is_not_learned_as_losses():
    shader = Shader()
    run_auctions(shader, loss_lag=NEVER, count=5_000)
    learned_count = shader.outcome_count
    run_auctions(shader, win_lag=NEVER, loss_lag=NEVER, count=5_000)
    run_auctions(shader, loss_lag=NEVER, count=100)
    assert shader.outcome_count - learned_count < 200


def test_win_backlog_is_learned_with_inferred_losses():
    shader = Shader()
    expected = run_auctions(shader, loss_lag=NEVER, count=5_000)
    bids = shader.bid_many([2.4] * 3_000, features={"exchange": "adx"})
    run_auctions(shader, loss_lag=NEVER, count=20)
    won = bids.prices >= np.random.default_rng(1).lognormal(0, 0.3, 3_000)
    shader.observe_many(bids, True, rows=np.flatnonzero(won))
    assert run_auctions(shader, loss_lag=NEVER, count=6_000) > 0.98 * expected
    assert shader.outcome_count > 13_900


def test_probes_recover_after_price_jump():
    shader = Shader()
    run_auctions(shader, loss_lag=NEVER, count=5_000, level=0.2)
    assert run_auctions(shader, loss_lag=NEVER, level=1.5) > 0.9 * run_auctions(Shader(), level=1.5)


def test_unobserved_bids_are_not_learned_when_losses_are_reported():
    shader = Shader()
    run_auctions(shader, count=1_000)
    shader.bid_many([2.4] * 100)
    run_auctions(shader, count=1_000)
    assert shader.outcome_count == 2_000


def test_batch_with_wins_reported_before_losses_is_fully_learned():
    shader, prices = Shader(), np.random.default_rng(0).lognormal(0, 0.3, 5_000)
    bids = shader.bid_many([2.4] * 5_000)
    won = bids.prices >= prices
    shader.observe_many(bids, True, rows=np.flatnonzero(won))
    assert shader.outcome_count < 10
    shader.observe_many(bids, False, rows=np.flatnonzero(~won))
    assert shader.outcome_count == 5_000
    assert shader.bid(2.4).price == pytest.approx(1.2, abs=0.2)


def test_loaded_shader_keeps_pending_bids(tmp_path):
    shader = Shader()
    run_auctions(shader, win_lag=50, loss_lag=NEVER, count=3_000)
    shader.save(tmp_path / "model")
    loaded = Shader.load(tmp_path / "model")
    results = [run_auctions(model, win_lag=50, loss_lag=NEVER, count=3_000, seed=1) for model in (shader, loaded)]
    assert results[0] == results[1] and shader.outcome_count == loaded.outcome_count
