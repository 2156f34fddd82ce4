"""Measure the regret and the speed of the routing policies.

Usage: python benchmarks/routing.py [tables] [random] [speed]
"""

import argparse

import numpy as np
from common import DATA_DIRECTORY, measure_min_seconds, print_table

from bidshade import Router
from bidshade.backtest.exchange_loading import load_exchanges
from bidshade.backtest.exchange_study.exchange_table import ExchangeTable
from bidshade.backtest.exchange_study.regret import measure_regret
from bidshade.backtest.exchange_study.simulation import RoutingJob, simulate_routing
from bidshade.routing.policies.registry import ROUTING_POLICIES

TABLE_DIRECTORY = DATA_DIRECTORY / "exchanges"
ALPHAS = (0.1, 0.3, 0.5)
ROUND_COUNT = 1_000_000
CTR, CPM = (0.001, 0.0005, 0.0008), (1.0, 0.8, 0.7)


def print_regrets(title, regrets):
    """Print mean regrets. `regrets` maps each policy to a list of (quality regret, cost regret) pairs."""
    rows = ((policy, *np.mean(cases, axis=0)) for policy, cases in regrets.items())
    print_table(title, ("policy", "quality", "cost"), rows)


def report_real_tables(options):
    tables = [load_exchanges(path) for path in sorted(TABLE_DIRECTORY.glob("*.csv"))]
    if not tables:
        raise SystemExit(f"no exchange tables (*.csv) in {TABLE_DIRECTORY}")
    regrets = {policy: [] for policy in options.policy or ROUTING_POLICIES}
    for table_index, table in enumerate(tables):
        seed = options.seed * len(tables) + table_index
        for result in measure_regret(table, list(regrets), ALPHAS, ROUND_COUNT, options.runs, seed):
            regrets[result.policy].append((result.quality_regret, result.cost_regret))
    print_regrets(f"{len(tables)} tables, alpha {ALPHAS}, {options.runs} runs of {ROUND_COUNT:,} rounds", regrets)
    if {"auto", "cs-ucb", "cs-ts"} <= regrets.keys():
        for baseline in ("cs-ucb", "cs-ts"):
            quality, cost = np.mean(regrets["auto"], axis=0) / np.mean(regrets[baseline], axis=0)
            print(f"auto / {baseline}: quality regret {quality:.3f}, cost regret {cost:.3f}")


def draw_random_table(rng, min_exchange_count, max_exchange_count, correlation):
    """Return exchanges with log-normal CTRs around 0.001 and prices around 1, whose logarithms have `correlation`."""
    exchange_count = int(rng.integers(min_exchange_count, max_exchange_count + 1))
    quality_z, noise = rng.normal(size=(2, exchange_count))
    price_z = correlation * quality_z + np.sqrt(1 - correlation**2) * noise
    ctr, cpm = 0.001 * np.exp(0.4 * quality_z), np.exp(0.3 * price_z)
    return ExchangeTable(tuple(f"adx{index}" for index in range(exchange_count)), tuple(ctr), tuple(cpm))


def report_random_tables(options):
    rng = np.random.default_rng(options.seed)
    for min_exchange_count, max_exchange_count, table_count in ((2, 9, 45), (10, 50, 9)):
        for correlation in (0.7, 0.0, -0.5):
            regrets = {policy: [] for policy in options.policy or ("auto", "cs-ts", "cs-ucb")}
            for case_index in range(table_count):
                table = draw_random_table(rng, min_exchange_count, max_exchange_count, correlation)
                for result in measure_regret(
                    table, list(regrets), [ALPHAS[case_index % 3]], ROUND_COUNT, 1, case_index
                ):
                    regrets[result.policy].append((result.quality_regret, result.cost_regret))
            title = (
                f"{table_count} random tables of {min_exchange_count} to {max_exchange_count} exchanges, "
                f"price-CTR correlation {correlation}"
            )
            print_regrets(title, regrets)


def report_speed(options):
    call_count = 50_000
    draws = np.random.default_rng(0).random(call_count).tolist()
    exchanges = ("adx1", "adx2", "adx3")
    ctr, cpm = dict(zip(exchanges, CTR, strict=True)), dict(zip(exchanges, CPM, strict=True))

    def route_with_bidshade(policy):
        router = Router(exchanges, policy=policy)
        for draw in draws:
            choice = router.choose()
            router.observe(choice, clicked=draw < ctr[choice.exchange], price=cpm[choice.exchange])

    def route_with_river():
        river_policy = bandit.UCB(delta=1, seed=0)
        for draw in draws:
            exchange = river_policy.pull(exchanges)
            river_policy.update(exchange, draw < ctr[exchange])

    print(f"\n3 exchanges, one core\n{'policy':10}{'million rounds/s':>18}{'choose + observe, µs':>24}")
    for policy in options.policy or ROUTING_POLICIES:
        job = RoutingJob(CTR, CPM, policy, 0.1, (ROUND_COUNT,), 0)
        rounds_per_second = simulate_routing(job).sum() / measure_min_seconds(lambda job=job: simulate_routing(job))
        call_seconds = measure_min_seconds(lambda policy=policy: route_with_bidshade(policy)) / call_count
        print(f"{policy:10}{rounds_per_second / 1e6:18.1f}{call_seconds * 1e6:24.2f}", flush=True)
    try:
        from river import bandit
    except ImportError:
        print("river is not installed; install bidshade[peers] to time it")
    else:
        print(f"{'river UCB':28}{measure_min_seconds(route_with_river) / call_count * 1e6:24.2f}")


if __name__ == "__main__":
    benchmarks = {"tables": report_real_tables, "random": report_random_tables, "speed": report_speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(benchmarks)}; all by default")
    parser.add_argument("--policy", action="append", help="routing policy to measure; may be repeated")
    parser.add_argument("--runs", type=int, default=10, help="number of runs on each real table")
    parser.add_argument("--seed", type=int, default=0, help="random seed")
    options = parser.parse_args()
    if unknown_names := set(options.names) - benchmarks.keys():
        parser.error(f"unknown benchmark: {', '.join(unknown_names)}")
    for name in options.names or benchmarks:
        benchmarks[name](options)
