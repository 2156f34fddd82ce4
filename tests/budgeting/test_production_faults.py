"""Budgets under faults that occur in production. Spend is measured by the simulated exchange's ledger."""

from dataclasses import replace

import numpy as np
import pytest
from exchange_simulator import DAY_SECONDS, HOUR_SECONDS, MIDNIGHT_TIMESTAMP, LibraryBuyer, Scenario, run_scenario
from shading.markets import generate_auctions, replay_auctions

from bidshade import Budget, Shader

# About half of the unbudgeted spend, and a win rate near 10%. Faults begin halfway through the second period.
DAILY_SCENARIO = Scenario(
    DAY_SECONDS, 60_000, 2, served=0.14, budget=0.45, loss_notices=False, drop_start=1.5, late_start=1.5
)
HOURLY_SCENARIO = replace(DAILY_SCENARIO, period=HOUR_SECONDS)


def run_library(scenario, **changes):
    scenario = replace(scenario, **changes)
    return run_scenario(LibraryBuyer(scenario), scenario)


@pytest.mark.parametrize("price_factor", [0.5, 0.25])
def test_price_drop_overspend_stays_within_hard_limit_and_carries_over(price_factor):
    expensive_market = {"served": 1, "price_level": 2.5, "budget": 0.075, "periods": 4}
    collapse = {"delays": (1_200,), "delay_spread": 0.05, "price_change_start": 1.5, "price_factor": price_factor}
    billed = run_library(HOURLY_SCENARIO, **expensive_market, **collapse).billed
    assert billed.max() <= 2 and billed[1:].sum() <= 3 * 1.02 and billed[1:].sum() > 2.4


def test_no_overspend_when_most_win_notices_become_late():
    ledger = run_library(HOURLY_SCENARIO, late_fraction=0.8, late_delay=600)
    assert ledger.billed.max() <= 1.02 and ledger.is_hard_limited[1]
    billed = run_library(HOURLY_SCENARIO, late_fraction=0.8, late_delay=600, max_overspend=5).billed
    assert billed.min() >= 0.95 and billed.max() <= 1.02


@pytest.mark.parametrize(
    ("dropped_wins", "goal", "loss_notices"),
    [(0.5, None, False), (0.8, "value", False), (0.8, None, True), (0.8, "value", True), (0.1, None, True)],
)
def test_dropped_wins_stay_charged_and_alert_names_exchange(dropped_wins, goal, loss_notices):
    ledger = run_library(DAILY_SCENARIO, dropped_wins=dropped_wins, goal=goal, loss_notices=loss_notices)
    assert ledger.billed.min() >= 0.9 and ledger.billed.max() <= 1.05 and ledger.alerted_exchanges == {"x0"}


@pytest.mark.parametrize(("dropped_losses", "drop_start"), [(0.1, 1.5), (0.5, 1.5), (0.1, 0)])
def test_dropped_loss_notices_cause_no_underspend(dropped_losses, drop_start):
    billed = run_library(DAILY_SCENARIO, loss_notices=True, dropped_losses=dropped_losses, drop_start=drop_start).billed
    assert billed.min() >= 0.95 and billed.max() <= 1.02


def test_dropped_loss_notices_cause_no_underspend_with_steep_win_curve():
    steep_market = {"served": 1, "price_level": 1.8, "price_spread": 0.1, "budget": 0.25}
    billed = run_library(DAILY_SCENARIO, loss_notices=True, dropped_losses=0.1, **steep_market).billed
    assert 0.95 <= billed[1] <= 1.02


def test_wins_dropped_from_start_are_distinguished_from_dropped_losses():
    billed = run_library(DAILY_SCENARIO, loss_notices=True, dropped_wins=0.8, drop_start=0).billed
    assert billed.min() >= 0.95 and billed.max() <= 1.05


@pytest.mark.parametrize("dropped_wins", [0, 0.5])
def test_common_step_is_detected_across_low_volume_exchanges(dropped_wins):
    ledger = run_library(DAILY_SCENARIO, delays=(1,) * 12, dropped_wins=dropped_wins, periods=3)
    assert ledger.billed.min() >= (0.9 if dropped_wins else 0.97) and ledger.billed.max() <= 1.05
    assert bool(ledger.alerted_exchanges) == bool(dropped_wins)


def test_outage_on_one_exchange_does_not_block_others():
    ledger = run_library(DAILY_SCENARIO, delays=(1, 1, 1), wins_stop=(0, 9), faulty_exchanges=(1,))
    assert ledger.billed.min() >= 0.9 and ledger.billed.max() <= 1.05 and ledger.alerted_exchanges == {"x1"}


def test_hourly_budget_is_spent_despite_slow_exchange():
    billed = run_library(HOURLY_SCENARIO, delays=(1, 300, 1_200), budget=0.25).billed
    # The slow exchange's open bids reach the hard limit in both periods.
    assert billed.min() >= 0.9 and billed.max() <= 1.02


def test_win_only_feedback_matches_full_feedback_in_spend_and_surplus():
    wins_only, full = (run_library(DAILY_SCENARIO, loss_notices=loss_notices) for loss_notices in (False, True))
    assert wins_only.billed.min() >= 0.97 and wins_only.billed.max() <= 1.02 and not wins_only.alerted_exchanges
    assert wins_only.surplus >= 0.98 * full.surplus


@pytest.mark.parametrize("win_count", [3, 20])
def test_small_first_budget_is_spent_to_within_two_wins(win_count):
    scenario = replace(DAILY_SCENARIO, periods=1, budget=win_count / (60_000 * 0.14))
    assert abs(run_library(scenario).billed[0] - 1) <= 2 / win_count


def get_spend_by_day(shader, times):
    rows = replay_auctions(
        shader, generate_auctions(len(times)) | {"timestamp": times, "campaign": np.full(len(times), "c")}
    )
    return np.bincount(
        ((times - times[0] // DAY_SECONDS * DAY_SECONDS) // DAY_SECONDS).astype(int), rows["price"] * rows["won"] / 1000
    )


def create_times(days, first_hour, last_hour, count=10_000):
    hours = np.linspace(first_hour, last_hour, count, endpoint=False)
    return np.concatenate([MIDNIGHT_TIMESTAMP + day * DAY_SECONDS + hours * HOUR_SECONDS for day in days])


def test_plan_follows_daytime_traffic_from_second_day():
    spend = get_spend_by_day(Shader(budgets={"c": Budget(3.0)}), create_times(range(4), 9, 17))
    assert spend[1:] == pytest.approx(3, rel=0.03)


@pytest.mark.parametrize("days", [(0, 1, 5, 6), (0, 4, 5, 6), (0, 1, 2, 6)])
def test_weekly_budget_is_spent_despite_three_day_pause(days):
    shader = Shader(budgets={"c": Budget(8.0, 7 * DAY_SECONDS, MIDNIGHT_TIMESTAMP)})
    assert get_spend_by_day(shader, create_times(days, 0, 24)).sum() == pytest.approx(8, rel=0.03)


@pytest.mark.parametrize("timezone", [None, "Europe/Paris"])
def test_new_budget_inherits_shader_traffic_profile(timezone):
    shader = Shader()
    get_spend_by_day(shader, create_times(range(2), 0, 10))
    shader.set_budget("c", Budget(3.0, timezone=timezone))
    assert get_spend_by_day(shader, create_times([2], 0, 10)) == pytest.approx(3, rel=0.03)
