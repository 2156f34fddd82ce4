"""Tests of the baseline policies: their optimisers against brute force, and their learning."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from shading.markets import compute_surplus_fraction, generate_auctions, replay_auctions, to_bid_arguments

from bidshade import Shader
from bidshade.shading.policies.rivals import logistic, lognormal
from bidshade.shading.policies.rivals.location_scale import PriceDistribution
from bidshade.shading.runtime.runner import get_runner

BASELINES = ["logistic", "lognormal", "meow", "particle-ts"]


@pytest.mark.parametrize(("module", "family"), [(logistic, stats.logistic), (lognormal, stats.norm)])
@given(
    location=st.floats(0, 9),
    scale=st.floats(0.02, 4),
    high=st.integers(1, 3_000),
    floor_ratio=st.floats(0, 1),
    fraction=st.floats(0, 0.99),
)
def test_find_best_price_matches_brute_force(module, family, location, scale, high, floor_ratio, fraction):
    low, effective_value = max(1, int(high * floor_ratio)), high + fraction
    ticks = np.arange(low, high + 1)
    surplus = (effective_value - ticks) * family.cdf(np.log(ticks), location, scale)
    best_ticks = module.find_best_price(PriceDistribution(location, scale), effective_value, low, high)
    assert low <= best_ticks <= high
    assert surplus[best_ticks - low] == pytest.approx(surplus.max(), rel=1e-9, abs=1e-200)


@pytest.mark.parametrize("has_min_to_win", [False, True])
@pytest.mark.parametrize("policy", BASELINES)
def test_baseline_surplus_approaches_best_fixed_ratio(policy, has_min_to_win):
    auctions = generate_auctions(20_000)
    fixed_ratio_results = [
        replay_auctions(Shader(f"fixed-ratio:ratio={ratio / 10}"), auctions) for ratio in range(2, 9)
    ]
    surplus_fraction = compute_surplus_fraction(
        replay_auctions(Shader(policy), auctions, report_min_to_win=has_min_to_win)[10_000:]
    )
    assert surplus_fraction > max(map(compute_surplus_fraction, fixed_ratio_results)) - (0 if has_min_to_win else 0.03)


@pytest.mark.parametrize("policy", BASELINES)
def test_baseline_surplus_is_independent_of_tick_size(policy):
    cent_tick_fraction = compute_surplus_fraction(replay_auctions(Shader(policy), generate_auctions(10_000)))
    micro_tick_fraction = compute_surplus_fraction(
        replay_auctions(Shader(policy, tick=1e-6), generate_auctions(10_000))
    )
    assert micro_tick_fraction == pytest.approx(cent_tick_fraction, abs=0.03)


@pytest.mark.parametrize("level", [0.4, 1.6])
@pytest.mark.parametrize("policy", BASELINES)
def test_baseline_adapts_to_price_level_change(policy, level):
    shader, shifted_auctions = Shader(policy), generate_auctions(60_000, seed=1, level=level)
    replay_auctions(shader, generate_auctions(100_000))
    cold_start_fraction = compute_surplus_fraction(replay_auctions(Shader(policy), shifted_auctions)[-15_000:])
    assert compute_surplus_fraction(replay_auctions(shader, shifted_auctions)[-15_000:]) > 0.93 * cold_start_fraction


@pytest.mark.parametrize("policy", ["logistic", "lognormal", "particle-ts"])
def test_baseline_win_probabilities_are_calibrated(policy):
    shader, test_auctions = Shader(policy), generate_auctions(4_000, seed=1)
    replay_auctions(shader, generate_auctions(20_000))
    prices = np.tile([0.6, 0.9, 1.3], (4_000, 1))
    probabilities = get_runner(shader).predict_win_probabilities(
        get_runner(shader).prepare_auctions(**to_bid_arguments(test_auctions)), prices
    )
    assert probabilities.mean(axis=0) == pytest.approx(
        (prices >= test_auctions["price_to_beat"][:, None]).mean(axis=0), abs=0.05
    )


def test_meow_samples_candidates_in_proportion_to_exp_surplus():
    # Values from 128 to 256 ticks share a bin, whose candidates are 256 / 21 ticks apart.
    shader = Shader("meow:rate=2,decay=1,merge=1e9,regrid=1e9")
    min_to_win_prices = [0.3, 0.7, 0.7, 0.9]
    for min_to_win in min_to_win_prices:
        bid = shader.bid(2.0)
        shader.observe(bid, bid.price >= min_to_win, min_to_win)
    candidates = np.round(np.arange(1, 17) * 256 / 21) / 100
    weights = np.exp(
        2 / 2.56 * sum((2.0 - candidates) * (candidates >= min_to_win) for min_to_win in min_to_win_prices)
    )
    counts = (shader.bid_many(np.full(20_000, 2.0)).prices[:, None] == candidates).sum(axis=0)
    assert stats.chisquare(counts, 20_000 * weights / weights.sum()).pvalue > 1e-4


def test_logistic_reaches_published_surplus_fraction_on_real_logs(shared_directory):
    surplus_fractions = []
    for name in ("1458", "2997", "2259", "week"):
        log, shader = (pd.read_parquet(shared_directory / "data" / f"ipinyou-{name}.parquet"), Shader("logistic"))
        auctions = get_runner(shader).prepare_auctions(log)
        auctions.rows["price_to_beat"] = np.maximum(log["market_price"], log.get("floor", 0)).clip(0.01).round(2)
        get_runner(shader).run_batch(auctions, 0, 0)
        surplus_fractions.append(compute_surplus_fraction(auctions.rows))
    assert np.mean(surplus_fractions) >= 0.611
