from dataclasses import replace

import numpy as np
import pytest

from bidshade import Shader
from bidshade.backtest.markets import PRESETS, Market
from bidshade.backtest.markets.auctions import AuctionGenerator
from bidshade.backtest.markets.bidding import prepare_auctions, simulate_bids
from bidshade.backtest.markets.prices import compute_expected_surplus, compute_optimal_bids
from bidshade.backtest.markets.reactions import AdaptiveFloor, ShadingCompetitors
from bidshade.backtest.scoreboard import SCENARIOS, Scenario, count_recovery_auctions, score_policies
from bidshade.core.errors import InputError


def get_short_scenario(name, rows):
    return replace(SCENARIOS[name], market=replace(SCENARIOS[name].market, rows=rows))


def generate_all_auctions(market, seed=0):
    return next(AuctionGenerator(market, seed).generate_chunks(market.rows))


@pytest.mark.parametrize(
    ("name", "max_regret"),
    [
        ("default", 0.05),
        ("drifting", 0.065),
        ("min-to-win", 0.025),
        ("losses-only", 0.03),
        ("thin", 0.11),
        ("two-stage", 0.055),
    ],
)
def test_landscape_regret_is_within_the_documented_bound(name, max_regret):
    (score,) = score_policies(SCENARIOS[name], ["landscape"], seed=7)
    assert score.regret < max_regret


def test_landscape_regret_stays_low_when_prices_halve_after_a_million_auctions():
    (score,) = score_policies(SCENARIOS["prices-halve"], ["landscape"], seed=0)
    assert score.regret < 0.04


@pytest.mark.parametrize("name", SCENARIOS)
def test_landscape_has_lower_regret_than_unshaded(name):
    unshaded, landscape = score_policies(get_short_scenario(name, 12_000), ["unshaded", "landscape"])
    assert 0.95 < unshaded.regret <= 1
    assert 0 < landscape.regret < 0.6


def test_regret_matches_a_direct_calculation():
    market = Market(rows=5000)
    chunk = generate_all_auctions(market)
    bids = np.nan_to_num(Shader("fixed-ratio").bid_many(chunk.log).prices * 100).round()
    surplus, optimal = (
        compute_expected_surplus(chunk.ground_truth, ticks)
        for ticks in (bids, compute_optimal_bids(chunk.ground_truth))
    )
    (score,) = score_policies(Scenario(market), ["fixed-ratio"])
    assert (score.regret, score.surplus) == pytest.approx((1 - surplus.sum() / optimal.sum(), surplus.mean() / 100))


def test_score_is_independent_of_the_other_policies():
    scenario = get_short_scenario("losses-only", 2000)
    assert [*score_policies(scenario, ["unshaded", "landscape"])][1:] == [*score_policies(scenario, ["landscape"])]


@pytest.mark.parametrize(("name", "is_scored"), [("default", False), ("some-exchanges", True)])
def test_policy_that_needs_min_to_win_is_skipped_without_it(name, is_scored):
    assert bool([*score_policies(get_short_scenario(name, 100), ["meow"])]) == is_scored


@pytest.mark.parametrize(
    ("feedback", "delay", "reports"),
    [
        ("win-loss", 0, lambda auction, won: False),
        ("min-to-win", 40, lambda auction, won: True),
        ("some-exchanges", 0, lambda auction, won: auction["exchange"] in ("adx2", "adx4")),
        ("losses-only", 0, lambda auction, won: not won),
        ("losses-only", 40, lambda auction, won: not won),
    ],
)
def test_feedback_matches_single_calls(feedback, delay, reports):
    scenario, shader = Scenario(Market(rows=600), feedback, delay), Shader()
    generator = AuctionGenerator(scenario.market, 0)
    (chunk,) = generator.generate_chunks()
    auctions, bids, observed_count = chunk.log.to_pylist(), [], 0
    for auction in auctions:
        features = {name: auction[name] for name in ("exchange", "domain", "size")}
        arguments = (auction["value"], auction["placement"], auction["floor"], features)
        bids.append(shader.bid(*arguments, timestamp=auction["timestamp"]))
        while observed_count < len(bids) - delay:
            price = auctions[observed_count]["market_price"]
            won = (bids[observed_count].price or 0) >= price
            shader.observe(bids[observed_count], won, price if reports(auctions[observed_count], won) else None)
            observed_count += 1
    batched = simulate_bids(Shader(), prepare_auctions(shader, chunk, generator, scenario.feedback), scenario.delay)
    assert batched.tolist() == [round((bid.price or 0) * 100) for bid in bids]


def test_recovery_is_the_end_of_the_first_window_above_the_threshold():
    optimal = np.ones(3000)
    assert count_recovery_auctions(optimal, optimal) == 500
    # A window of 500 may hold 41 auctions that each miss 0.6, but not 42.
    assert count_recovery_auctions(np.where(np.arange(3000) < 1000, 0.4, 1.0), optimal) == 1459
    assert count_recovery_auctions(0.9 * optimal, optimal) is None
    assert count_recovery_auctions(optimal[:100], optimal[:100]) is None


@pytest.mark.parametrize("preset", ["prices-double", "prices-halve"])
def test_pre_shock_optimal_bids_do_not_count_as_recovered(preset):
    market = replace(PRESETS[preset], rows=10_000, shock_at=0)
    shocked, calm = generate_all_auctions(market), generate_all_auctions(replace(market, shock=1))
    truth = shocked.ground_truth[shocked.placement_indices == 0]
    stale_bids = compute_optimal_bids(calm.ground_truth[calm.placement_indices == 0])
    surpluses = (compute_expected_surplus(truth, bids) for bids in (stale_bids, compute_optimal_bids(truth)))
    assert count_recovery_auctions(*surpluses) is None


def simulate_reaction(reaction, bid):
    generator = AuctionGenerator(replace(PRESETS["calm"], rows=20_000, placements=1, level_spread=0), 0)
    react = reaction(generator)
    for chunk in generator.generate_chunks(1000):
        react(chunk, np.full(len(chunk.row_indices), bid))
    return generator, chunk


def test_shading_competitors_bid_higher_ratios_against_higher_bids():
    low, high = (simulate_reaction(ShadingCompetitors, bid)[0].open_market_ratio[0] for bid in (0.0, 120.0))
    assert 0.3 <= low < high - 0.05 < 0.9


def test_adaptive_floor_converges_to_90_percent_of_the_bid():
    assert set(simulate_reaction(AdaptiveFloor, 200.0)[1].log["floor"].to_pylist()) == {1.8}
    assert set(simulate_reaction(AdaptiveFloor, 0.0)[1].log["floor"].to_pylist()) == {0.0}


@pytest.mark.parametrize("options", [{"feedback": "all"}, {"delay": -1}, {"delay": 5, "reaction": AdaptiveFloor}])
def test_invalid_scenario_is_rejected(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Scenario(Market(), **options)
