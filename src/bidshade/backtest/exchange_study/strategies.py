"""Compare routing and shading together with each alone and with neither."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidshade.backtest.estimation.aggregates import divide_or_none
from bidshade.backtest.exchange_study.exchange_table import ExchangeTable
from bidshade.backtest.exchange_study.supply import read_logged_supply, simulate_supply
from bidshade.backtest.replay.jobs import LogFiles, resolve_log
from bidshade.backtest.replay.workers import MapFunction
from bidshade.budgeting.budget import Budget
from bidshade.core.timestamps import SECONDS_PER_DAY
from bidshade.logs.log import Log
from bidshade.routing.buyer import Buyer
from bidshade.routing.paths import Offer
from bidshade.routing.router import Router
from bidshade.shading.shader import Shader

# Strategy name -> (uses routing, uses shading). Without routing, exchanges are chosen round-robin.
STRATEGIES = {
    "both": (True, True),
    "routing alone": (True, False),
    "shading alone": (False, True),
    "neither": (False, False),
}
_SAMPLE_BATCH_SIZE = 4096
_BUDGET_FRACTION = 0.25  # of the spend of bidding the value on exchanges chosen round-robin


@dataclass(frozen=True)
class Marketplace:
    """A simulation in which every exchange offers one auction per round, and the buyer may bid in one of them."""

    table: ExchangeTable
    log: Log | LogFiles | None = None  # the source of values and prices; None to simulate them
    auction_formats: Mapping[str, str] = field(default_factory=dict)  # formats other than first-price
    alpha: float = 0.1
    round_count: int = 100_000
    tick: float = 0.01


@dataclass(frozen=True)
class StrategyResult:
    """Means over the runs. `clicks` is the expected click count of the impressions won, which has less variance."""

    strategy: str
    impressions: float
    clicks: float
    spend: float
    avg_cpm: float | None
    cost_per_click: float | None
    shares: dict[str, float | None]  # fraction of the impressions, by exchange


@dataclass(frozen=True)
class StrategyComparison:
    """The result of `compare_strategies`."""

    marketplace: Marketplace
    run_count: int
    results: tuple[StrategyResult, ...]  # in the order of STRATEGIES


def compare_strategies(
    marketplace: Marketplace, runs: int = 3, seed: int = 0, mapper: MapFunction = map
) -> StrategyComparison:
    """Simulate every strategy. Within a run, all get the same auctions and the same value-maximising budget."""
    jobs = [(marketplace, strategy, seed + run) for strategy in STRATEGIES for run in range(runs)]
    run_totals, table, results = iter(mapper(_simulate_strategy, jobs)), marketplace.table, []
    for strategy in STRATEGIES:
        wins, cpm_sums, expected_clicks = np.mean(list(islice(run_totals, runs)), axis=0)
        impressions, clicks, spend = float(wins.sum()), float(expected_clicks.sum()), float(cpm_sums.sum()) / 1000
        fractions = {name: divide_or_none(count, impressions) for name, count in zip(table.names, wins, strict=True)}
        costs = divide_or_none(spend * 1000, impressions), divide_or_none(spend, clicks)
        results.append(StrategyResult(strategy, impressions, clicks, spend, *costs, fractions))
    return StrategyComparison(marketplace, runs, tuple(results))


def _simulate_strategy(job: tuple[Marketplace, str, int]) -> NDArray[Any]:
    """Return three rows with a column per exchange: impressions won, sum of CPMs paid, and expected clicks."""
    marketplace, strategy, seed = job
    (uses_routing, uses_shading), table, tick = STRATEGIES[strategy], marketplace.table, marketplace.tick
    names, log = table.names, marketplace.log
    supply = read_logged_supply(resolve_log(log), names) if log else simulate_supply(table, seed)
    unshaded_cpm = np.mean([np.mean(rows[:, 0] * (rows[:, 0] >= rows[:, 1:].max(axis=1))) for rows in supply.values()])
    budget = Budget(_BUDGET_FRACTION * unshaded_cpm * marketplace.round_count / 1000, SECONDS_PER_DAY, goal="value")
    shader = Shader("landscape" if uses_shading else "unshaded", seed, tick, budgets={"all": budget})
    buyer = Buyer(Router(names, marketplace.alpha, seed), shader, marketplace.auction_formats)
    # Within an exchange, an impression's click probability is proportional to its value.
    ctr_per_value = {name: ctr / (supply[name][:, 0].mean() or 1.0) for name, ctr in zip(names, table.ctr, strict=True)}
    rng, clicks = np.random.default_rng(seed), dict.fromkeys(names, 0.0)
    for start in range(0, marketplace.round_count, _SAMPLE_BATCH_SIZE):
        count = min(_SAMPLE_BATCH_SIZE, marketplace.round_count - start)
        samples = {name: rng.choice(auctions, count).tolist() for name, auctions in supply.items()}
        for step, click_draw in enumerate(rng.random(count).tolist()):
            exchanges = names if uses_routing else (names[(start + step) % len(names)],)
            now = (start + step) * SECONDS_PER_DAY / marketplace.round_count
            purchase = buyer.bid(
                {
                    name: Offer(samples[name][step][0], name, samples[name][step][1], None, now, "all")
                    for name in exchanges
                }
            )
            if purchase.exchange is None or purchase.price is None:
                continue
            price_to_beat = max(*samples[purchase.exchange][step][1:], tick)
            won = purchase.price >= price_to_beat
            buyer.observe(purchase, won, price_to_beat if purchase.exchange in buyer.auctions else None)
            click_probability = won * min(ctr_per_value[purchase.exchange] * purchase.value, 1.0)
            clicks[purchase.exchange] += click_probability
            if click_draw < click_probability:
                buyer.click(purchase)
    totals = buyer.router.totals()
    return np.array([(totals[name].impressions, totals[name].spend * 1000, clicks[name]) for name in names]).T
