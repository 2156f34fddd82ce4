"""Spend as measured by the simulated exchanges' ledger, over random combinations of conditions and faults."""

import copy
from dataclasses import replace

import numpy as np
import pytest
from exchange_simulator import (
    DAY_SECONDS,
    HOUR_SECONDS,
    MIDNIGHT_TIMESTAMP,
    LibraryBuyer,
    Scenario,
    draw_faulty_scenario,
    draw_healthy_scenario,
    draw_slow_scenario,
    is_drop_observable,
    run_scenario,
)

from bidshade import Budget, Shader

# So high that the hard limit never binds, for tests of the estimate alone.
NON_BINDING_MAX_OVERSPEND = 100.0


def run_library(scenario, seed=0):
    return run_scenario(LibraryBuyer(scenario), scenario, seed)


def run_value_goal(seed=0, **settings):
    return run_library(Scenario(**{"periods": 2, "served": 0.2, "budget": 0.05, "goal": "value"} | settings), seed)


def assert_billed(ledger, low, high):
    """Assert that each period billed from `low` to `high` times the amount. A hard-limited period may bill less."""
    assert ledger.billed.max() <= high and ((ledger.billed >= low) | ledger.is_hard_limited).all(), ledger


@pytest.mark.parametrize("seed", range(1, 9))
def test_budget_is_spent_with_healthy_feedback(seed):
    ledger = run_library(draw_healthy_scenario(seed), seed)
    assert ledger.billed.min() >= 0.98 and ledger.billed.max() <= 1.01 and not ledger.alerted_exchanges


@pytest.mark.parametrize("seed", [seed for seed in range(20) if is_drop_observable(draw_faulty_scenario(seed))][:12])
def test_spend_stays_in_bounds_with_faulty_notices(seed):
    assert_billed(run_library(draw_faulty_scenario(seed), seed), 0.9, 1.05)


@pytest.mark.parametrize("seed", [1, 2, 3, 3_034])
def test_spend_stays_in_bounds_with_slow_notices(seed):
    assert_billed(run_library(draw_slow_scenario(seed), seed), 0.9, 1.05)


@pytest.mark.parametrize("loss_notices", [True, False])
@pytest.mark.parametrize(("delay", "spread"), [(1_200, 0.5), (1_200, 1), (3_600, 0.5)])
def test_no_overspend_with_widely_spread_win_delays(delay, spread, loss_notices):
    ledger = run_value_goal(
        auctions=15_000, budget=0.2, delays=(delay,), delay_spread=spread, loss_notices=loss_notices
    )
    assert ledger.billed.max() <= 1.01 and ledger.billed.min() >= 0.98 * loss_notices


@pytest.mark.parametrize("loss_notices", [True, False])
def test_spend_stays_in_bounds_when_all_wins_become_hours_late(loss_notices):
    backlog = {"late_start": 0.8, "late_fraction": 1, "late_delay": 10_800}
    ledger = run_value_goal(
        period=DAY_SECONDS, loss_notices=loss_notices, max_overspend=NON_BINDING_MAX_OVERSPEND, **backlog
    )
    assert ledger.billed.max() <= 1.01 and ledger.billed[1] >= 0.95 and ledger.alerted_exchanges


def test_estimate_scales_with_bid_level_of_open_bids():
    backlog = {"late_start": 0.5, "late_fraction": 1, "late_delay": 1_200}
    billed = run_value_goal(
        2, auctions=40_000, loss_notices=False, max_overspend=NON_BINDING_MAX_OVERSPEND, **backlog
    ).billed
    assert billed.max() <= 1.05 and billed[1] >= 0.9


def test_out_of_order_wins_raise_no_alert():
    ledger = run_value_goal(
        period=DAY_SECONDS,
        loss_notices=False,
        late_fraction=0.8,
        late_delay=HOUR_SECONDS,
        max_overspend=NON_BINDING_MAX_OVERSPEND,
    )
    assert ledger.billed.min() >= 0.9 and ledger.billed.max() <= 1.01 and not ledger.alerted_exchanges


def test_spend_recovers_after_long_bidding_stop():
    settings = {
        "delays": (HOUR_SECONDS,),
        "delay_spread": 1,
        "loss_notices": False,
        "max_overspend": NON_BINDING_MAX_OVERSPEND,
    }
    billed = np.array(
        [run_value_goal(seed, period=DAY_SECONDS, auctions=60_000, budget=0.02, **settings).billed for seed in range(4)]
    )
    # A period buys about 200 wins, and 2% of their notices are delayed by over a third of the period.
    assert billed.max() <= 1.06 and billed.mean() >= 0.9


@pytest.mark.parametrize(
    "notices", [{"delays": (HOUR_SECONDS,), "delay_spread": 0.25}, {"batch_interval": 1_800}], ids=str
)
def test_catch_up_after_pause_does_not_overspend_with_delayed_wins(notices):
    settings = {"period": DAY_SECONDS, "auctions": 60_000, "budget": 0.01, "served": 1, "loss_notices": False}
    billed = run_value_goal(pause=(1.4, 1.7), max_overspend=NON_BINDING_MAX_OVERSPEND, **settings, **notices).billed
    assert billed.min() >= 0.9 and billed.max() <= 1.03


def test_raised_amount_is_spread_over_remaining_period():
    class RaisingBuyer(LibraryBuyer):
        def wait_until(self, time):
            self.now = time
            if len(spent) < int((time - MIDNIGHT_TIMESTAMP) // 360):
                spent.append(self.shader.spending("c")["spent"] / scenario.amount)
                if len(spent) == 5:
                    self.shader.set_budget("c", Budget(scenario.amount, HOUR_SECONDS, goal="value"))

    scenario, spent = Scenario(budget=0.1, goal="value"), []
    (billed,) = run_scenario(RaisingBuyer(replace(scenario, budget=0.05)), scenario).billed
    assert billed == pytest.approx(1, abs=0.01) and np.diff(spent).max() < 0.3


@pytest.mark.parametrize("budget", [0.1, 1.3])
def test_coarse_timestamps_are_not_treated_as_pauses(budget):
    class CoarseBuyer(LibraryBuyer):
        def wait_until(self, time):
            self.now = time // 7_200 * 7_200

    scenario = Scenario(period=DAY_SECONDS, periods=2, auctions=10_000, budget=budget, goal="value")
    billed = run_scenario(CoarseBuyer(scenario), scenario).billed
    assert billed.min() >= 0.9 and billed.max() <= 1.01


@pytest.mark.parametrize("loss_notices", [True, False])
def test_batched_notices_raise_no_alert(loss_notices):
    ledger = run_value_goal(batch_interval=300, served=1, budget=0.2, loss_notices=loss_notices)
    assert ledger.billed.min() >= 0.94 and ledger.billed.max() <= 1.01 and not ledger.alerted_exchanges


def test_spend_stays_in_bounds_while_notice_backlog_grows():
    billed = run_value_goal(
        late_start=1.2, backlog_growth=0.6, served=1, budget=0.1, max_overspend=NON_BINDING_MAX_OVERSPEND
    ).billed
    assert billed.min() >= 0.9 and billed.max() <= 1.05


def test_next_period_spends_amount_less_carry_over():
    settings = {"periods": 3, "served": 1, "budget": 0.2, "batch_interval": 300, "loss_notices": False}
    billed = run_value_goal(price_change_start=1.85, **settings).billed
    assert billed[1] <= 2 and 0.9 <= billed[2] + max(billed[1] - 1, 0) <= 1.02


def test_delivered_backlog_causes_no_underspend_in_next_period():
    settings = {"period": DAY_SECONDS, "periods": 3, "served": 1, "budget": 0.2, "batch_interval": HOUR_SECONDS}
    billed = run_value_goal(wins_buffered=(1.3, 1.7), **settings).billed
    assert billed.max() <= 1.01 and billed[2] >= 0.95


@pytest.mark.parametrize(("delay", "spread", "loss_notices"), [(300, 0.05, False), (300, 0.05, True), (140, 1, False)])
def test_overspend_is_bounded_when_outage_follows_first_wins(delay, spread, loss_notices):
    settings = {"delays": (delay,), "delay_spread": spread, "loss_notices": loss_notices}
    ledger = run_value_goal(wins_stop=(0.015, 0.45), served=0.5, budget=0.2, **settings)
    assert ledger.billed.max() <= 1.05 and ledger.alerted_exchanges


def test_first_batch_of_wins_causes_no_underspend():
    (billed,) = run_library(Scenario(batch_interval=60, loss_notices=False, served=0.3, budget=0.3)).billed
    assert 0.97 <= billed <= 1.01


def test_no_overspend_without_any_notices():
    ledger = run_library(Scenario(wins_stop=(0, 9), loss_notices=False, periods=2))
    assert ledger.billed.max() <= 1 and ledger.alerted_exchanges


@pytest.mark.parametrize("mode", ["singly", "a copy", "after loading", "in batches", "in one batch"])
def test_win_after_loss_is_charged_once_and_not_trained_on(mode, tmp_path):
    shader = Shader(budgets={"c": Budget(1.0)})
    bids = shader.bid_many([2.4], campaign="c", timestamp=MIDNIGHT_TIMESTAMP + 40_000)
    if mode == "in one batch":
        shader.observe_many(bids, [False, True, True, False], rows=[0] * 4)
    elif mode == "in batches":
        for won in (False, False, True, True, False, True):
            shader.observe_many(bids, won)
    else:
        bid = shader.bid(2.4, campaign="c", timestamp=MIDNIGHT_TIMESTAMP + 40_000)
        copies = [copy.copy(bid) if mode != "singly" else bid for _ in range(5)]
        for reported_bid, won in zip(copies, (False, True, True, False, True), strict=True):
            shader.observe(reported_bid, won)
            if mode == "after loading":
                shader.save(tmp_path / "model")
                shader = Shader.load(tmp_path / "model")
    price = bids.prices[0] if "batch" in mode else bid.price
    assert shader.spending("c")["spent"] == pytest.approx(price / 1000) and shader.outcome_count == 1
