"""Measure `Buyer` on impressions that several exchanges offer: surplus, speed, and routing combined with shading.

Usage: python benchmarks/paths.py [paths] [together] [speed]
"""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import DATA_DIRECTORY, get_log_path, measure_min_seconds, print_table, run_benchmarks

from bidshade import Buyer, Offer, Router, Shader, read_log
from bidshade.backtest.exchange_loading import load_exchanges
from bidshade.backtest.exchange_study.strategies import Marketplace, compare_strategies
from bidshade.backtest.markets import PRESETS, simulate


def table_to_rows(table):
    """Return (domain, value, floor, market price) tuples. A log without domains gets 200 random ones."""
    table = table.sort_by("timestamp") if "timestamp" in table.column_names else table[:50_000]
    columns = table.to_pydict()
    domains = columns.get("domain") or np.random.default_rng(0).integers(200, size=len(table)).astype(str).tolist()
    floors = columns.get("floor") or [0.0] * len(table)
    return [*zip(domains, columns["value"], floors, columns["market_price"], strict=True)]


def simulate_surplus(rows, markups, floor_mode, selection, seed):
    """Return the total surplus when each domain's exchanges have a random permutation of the price `markups`.

    `floor_mode` sets the floor that each exchange reports: none ("hidden"), the log's ("equal"), the log's times the
    markup ("marked up"), or the log's times an independent permutation of the markups ("misleading").
    `selection` sets the offers that `Buyer` receives: a random one ("random"), the cheapest ("oracle"), or all
    ("buyer").
    """
    rng, exchanges = np.random.default_rng(seed), [f"adx{index}" for index in range(len(markups))]
    buyer = Buyer(Router(exchanges, seed=seed), Shader(seed=seed))
    permutations, total_surplus = {}, 0.0
    random_indexes = rng.integers(len(exchanges), size=len(rows))
    for (domain, value, floor, price), random_index in zip(rows, random_indexes, strict=True):
        if domain not in permutations:
            permutations[domain] = [rng.permutation(markups).tolist() for _ in range(2)]
        true_markups, misleading_markups = permutations[domain]
        floor_factors = {
            "hidden": [0.0] * len(exchanges),
            "equal": [1.0] * len(exchanges),
            "marked up": true_markups,
            "misleading": misleading_markups,
        }[floor_mode]
        offered_indexes = {
            "random": [random_index],
            "oracle": [true_markups.index(min(true_markups))],
            "buyer": range(len(exchanges)),
        }[selection]
        offers = {exchanges[index]: Offer(value, domain, floor * floor_factors[index]) for index in offered_indexes}
        purchase = buyer.bid(offers)
        if purchase.price:
            markup = true_markups[exchanges.index(purchase.exchange)]
            won = purchase.price >= (max(price, floor, 0.01) if floor_mode == "hidden" else price) * markup - 1e-9
            buyer.observe(purchase, won)
            total_surplus += won * (value - purchase.price) / 1000
    return total_surplus


def report_paths(seeds=range(100, 103)):
    week_rows, three_markups = table_to_rows(pq.read_table(get_log_path("week"))), (1, 1.3, 1.6)
    simulated_rows = table_to_rows(pa.Table.from_batches(simulate(PRESETS["default"], 50_000, seed=9)))
    cases = [
        ("week", week_rows, three_markups, floor_mode) for floor_mode in ("hidden", "equal", "marked up", "misleading")
    ]
    cases += [
        ("week", week_rows, np.linspace(1, max_markup, path_count).round(2), "hidden")
        for path_count, max_markup in ((2, 1.2), (5, 2), (10, 1.9))
    ]
    cases += [
        (name, table_to_rows(pq.read_table(get_log_path(name))), (1, 1.15, 1.8), "hidden") for name in ("2259", "2997")
    ]
    cases += [("simulated", simulated_rows, (1, 1.2, 1.4, 1.6), floor_mode) for floor_mode in ("equal", "marked up")]

    def compute_row(name, rows, markups, floor_mode):
        random_surplus, buyer_surplus, oracle_surplus = (
            float(np.mean([simulate_surplus(rows, markups, floor_mode, selection, seed) for seed in seeds]))
            for selection in ("random", "buyer", "oracle")
        )
        description = f"{len(markups)}, up to {max(markups)}"
        return (
            name,
            description,
            floor_mode,
            random_surplus,
            buyer_surplus,
            oracle_surplus,
            f"{(buyer_surplus - random_surplus) / (oracle_surplus - random_surplus):.0%}",
        )

    headers = ("Log", "Paths", "Floors", "Random path", "`Buyer`", "Cheapest path (oracle)", "Gap closed")
    print_table("Surplus", headers, (compute_row(*case) for case in cases))


def report_routing_with_shading(round_count=200_000):
    def compute_row(path, log):
        marketplace = Marketplace(load_exchanges(path), log, round_count=round_count)
        results = compare_strategies(marketplace, runs=2, seed=100).results
        return path.stem, *(f"{result.clicks:.1f} for {result.spend:.1f}" for result in results)

    cases = [
        *((path, None) for path in sorted((DATA_DIRECTORY / "exchanges").glob("*.csv"))),
        (get_log_path("1458"), read_log(get_log_path("1458"))),
    ]
    print_table(
        "Clicks for the same budget",
        ("Exchanges", "Both", "Routing", "Shading", "Neither"),
        (compute_row(*case) for case in cases),
    )


def report_speed(call_count=30_000):
    rows, exchanges = table_to_rows(pq.read_table(get_log_path("week")))[:call_count], ("adx1", "adx2", "adx3")
    buyer = Buyer(Router(exchanges), Shader())
    offers = [{name: Offer(value, domain, floor) for name in exchanges} for domain, value, floor, _ in rows]
    for impression_offers, (*_, price) in zip(offers, rows, strict=True):
        purchase = buyer.bid(impression_offers)
        buyer.observe(purchase, bool(purchase.price and purchase.price >= price))

    def bid_on_single_exchange():
        for domain, value, floor, _ in rows:
            buyer.shader.bid(value, domain, floor, {"exchange": "adx1"})

    def bid_on_offers():
        return any(not buyer.bid(impression_offers) for impression_offers in offers)

    single_microseconds, offers_microseconds = (
        measure_min_seconds(function) / call_count * 1e6 for function in (bid_on_single_exchange, bid_on_offers)
    )
    print_table(
        "Microseconds",
        ("A single bid", "Three offers", "Ratio"),
        [(single_microseconds, offers_microseconds, offers_microseconds / single_microseconds)],
    )


if __name__ == "__main__":
    run_benchmarks({"paths": report_paths, "together": report_routing_with_shading, "speed": report_speed}, __doc__)
