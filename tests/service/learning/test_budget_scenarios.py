"""The service's budgeted spend, as measured by the simulated exchanges' billing records."""

from dataclasses import replace

import pytest
from exchange_simulator import Scenario, ServiceBuyer, run_scenario
from fleet.fixtures import REDIS_SERVER_PATH, RedisProcess
from simulated_service import SimulatedService


def run_service(directory, scenario, redis_url=None):
    with SimulatedService(directory, scenario.config, redis_url=redis_url) as service:
        return run_scenario(ServiceBuyer(service), scenario)


@pytest.mark.parametrize(
    "overrides",
    [
        {"repeats": 0.2},
        {"loss_notices": False, "served": 0.1, "auctions": 50_000},
        {"loss_notices": False, "second_price": True},
        {"loss_notices": False, "goal": "value", "budget": 1.3, "delays": (20,)},
    ],
    ids=str,
)
def test_hourly_budget_is_fully_spent(tmp_path, overrides):
    ledger = run_service(tmp_path, Scenario(**{"auctions": 15_000} | overrides))
    assert 0.98 <= ledger.billed[0] <= 1.01 and not ledger.problem_kinds


@pytest.mark.parametrize(
    "overrides",
    [
        {"wins_stop": (0.15, 9)},
        {"wins_stop": (0.15, 9), "losses_stop": (0.15, 9)},
        {"dropped_wins": 0.2},
        {"late_fraction": 0.2, "late_delay": 2_100},
        {"delays": (900,), "served": 0.3, "budget": 0.1, "goal": "value"},
        {
            "late_start": 0.6,
            "late_fraction": 1,
            "late_delay": 900,
            "loss_notices": False,
            "budget": 0.05,
            "goal": "value",
        },
    ],
    ids=str,
)
def test_notice_failures_keep_spend_within_budget_and_raise_alert(tmp_path, overrides):
    ledger = run_service(tmp_path, Scenario(**{"auctions": 15_000} | overrides))
    assert ledger.billed[0] <= 1.05 and ledger.problem_kinds
    assert ledger.billed[0] >= (0.3 if ledger.is_hard_limited[0] else 0.9)


@pytest.mark.skipif(
    REDIS_SERVER_PATH is None, reason="redis-server, or the program that REDIS_SERVER names, is not on PATH"
)
@pytest.mark.parametrize(
    ("fault", "low", "high", "problem_kind"),
    [
        ({}, 0.97, 1.02, None),
        ({"dropped_wins": 0.6}, 0.9, 1.05, "unreported_wins"),
        ({"loss_notices": True, "dropped_losses": 0.5}, 0.95, 1.02, None),
        ({"delays": (1, 1, 1), "wins_stop": (0, 9), "faulty_exchanges": (2,)}, 0.9, 1.05, "no_notices"),
    ],
    ids=str,
)
def test_two_instances_on_redis_enforce_one_budget(tmp_path, fault, low, high, problem_kind):
    scenario = replace(Scenario(400, 10_000, 2, served=0.5, budget=0.3, loss_notices=False, drop_start=1.4), **fault)
    with RedisProcess(tmp_path / "redis") as redis:
        redis.client.config_set("appendfsync", "no")
        ledger = run_service(tmp_path, scenario, redis.url)
    assert low <= ledger.billed.min() and ledger.billed.max() <= high
    problem_kinds = ledger.problem_kinds - {"clock"}  # the simulated clock is not that of Redis
    assert problem_kind in problem_kinds if problem_kind else not problem_kinds


def test_price_collapse_keeps_spend_within_hard_limit(tmp_path):
    collapse = {"price_change_start": 1.4, "price_factor": 0.25, "delays": (300,), "delay_spread": 0.05}
    scenario = Scenario(900, 15_000, 2, price_level=2, budget=0.1, loss_notices=False, max_overspend=0.2, **collapse)
    ledger = run_service(tmp_path, scenario)
    # The hard limit does not count the 2% of wins that come after the measured delay.
    assert 0.5 < ledger.billed[1] <= 1.2 * 1.02 and "hard_limit" in ledger.problem_kinds
