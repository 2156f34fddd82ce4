"""Measure budget accuracy in random scenarios, using the spend that the simulated exchanges bill.

Usage: python benchmarks/budgets.py [library] [service] [drops]
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import print_table, run_benchmarks

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from exchange_simulator import (
    DAY_SECONDS,
    LibraryBuyer,
    Scenario,
    ServiceBuyer,
    draw_faulty_scenario,
    draw_healthy_scenario,
    draw_slow_scenario,
    is_drop_observable,
    run_scenario,
)
from fleet.fixtures import RedisProcess
from simulated_service import SimulatedService

FIRST_SEED = 7_000  # development used seeds under 100
SERVICE_PERIOD_SECONDS = 600  # short, because the simulated service runs its jobs once per simulated second
HEADERS = (
    "Feedback",
    "Periods in range",
    "Under",
    "Over",
    "Lowest",
    "Median",
    "Highest",
    "Hard-limited",
    "Runs with an alert",
)


def run_library(scenario, seed):
    return run_scenario(LibraryBuyer(scenario), scenario, seed)


def run_service(scenario, seed):
    """Run `scenario` on two instances that share a Redis, with 20,000 auctions and delays scaled to a short period."""
    scale = SERVICE_PERIOD_SECONDS / scenario.period
    delays = tuple(delay * scale for delay in scenario.delays)
    scenario = replace(
        scenario, period=SERVICE_PERIOD_SECONDS, auctions=20_000, delays=delays, late_delay=scenario.late_delay * scale
    )
    with tempfile.TemporaryDirectory() as directory, RedisProcess(Path(directory, "redis")) as redis:
        redis.client.config_set("appendfsync", "no")
        with SimulatedService(Path(directory), scenario.config, redis_url=redis.url) as service:
            return run_scenario(ServiceBuyer(service), scenario, seed)


def summarize_ledgers(name, ledgers, min_fraction, max_fraction):
    """Return a table row that counts the periods whose billed fraction is within [min_fraction, max_fraction].

    The lower bound does not apply to a period in which the budget status reported the hard limit.
    """
    billed_fractions = np.concatenate([ledger.billed for ledger in ledgers])
    is_limited = np.concatenate([ledger.is_hard_limited for ledger in ledgers])
    under_count = int(((billed_fractions < min_fraction) & ~is_limited).sum())
    over_count = int((billed_fractions > max_fraction).sum())
    return (
        name, f"{len(billed_fractions) - under_count - over_count} of {len(billed_fractions)}",
        str(under_count), str(over_count),
        *(100 * np.quantile(billed_fractions, [0, 0.5, 1])).tolist(), str(is_limited.sum()),
        f"{sum(bool(ledger.alerted_exchanges) for ledger in ledgers)} of {len(ledgers)}",
    )  # fmt: skip


def measure_scenarios(run_function, run_count, scenario_kinds):
    for name, draw_scenario, min_fraction, max_fraction in scenario_kinds:
        ledgers_by_group = {}
        for seed in range(FIRST_SEED, FIRST_SEED + run_count):
            scenario = draw_scenario(seed)
            group = name if is_drop_observable(scenario) else f"{name}, hard to observe"
            ledgers_by_group.setdefault(group, []).append(run_function(scenario, seed))
        yield from (
            summarize_ledgers(group, ledgers_by_group[group], min_fraction, max_fraction)
            for group in sorted(ledgers_by_group)
        )


# Name, scenario generator, and the accepted range of the billed fraction of the budget.
SCENARIO_KINDS = (("Healthy", draw_healthy_scenario, 0.97, 1.02), ("Faulty", draw_faulty_scenario, 0.9, 1.05))


def report_library():
    scenario_kinds = (*SCENARIO_KINDS, ("Slow", draw_slow_scenario, 0.9, 1.05))
    print_table("Percent of the budget billed, library", HEADERS, measure_scenarios(run_library, 60, scenario_kinds))


def report_service():
    title = "Percent of the budget billed, two instances on Redis"
    print_table(title, HEADERS, measure_scenarios(run_service, 5, SCENARIO_KINDS))


def report_dropped_wins():
    base_scenario = Scenario(DAY_SECONDS, 60_000, 3, served=0.14, budget=0.45, loss_notices=False, drop_start=1.5)

    def measure_drop(fraction, price_cycle):
        scenario = replace(base_scenario, dropped_wins=fraction, price_cycle=price_cycle)
        billed_percents = [100 * run_library(scenario, seed).billed[2] for seed in range(FIRST_SEED, FIRST_SEED + 5)]
        return f"{min(billed_percents):.0f} to {max(billed_percents):.0f}"

    fractions = (0.1, 0.2, 0.3, 0.5, 0.8, 1.0)
    rows = ((f"{cycle:.0%}", *(measure_drop(fraction, cycle) for fraction in fractions)) for cycle in (0, 0.1))
    headers = ("Price cycle", *(f"{fraction:.0%}" for fraction in fractions))
    print_table("Percent of the budget billed on the next day, by fraction of win notices dropped", headers, rows)


if __name__ == "__main__":
    run_benchmarks({"library": report_library, "service": report_service, "drops": report_dropped_wins}, __doc__)
