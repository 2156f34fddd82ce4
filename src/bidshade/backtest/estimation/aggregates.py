"""Aggregates over replayed auctions, and the metrics derived from them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidshade.core.jit import compile_nogil
from bidshade.core.statistics import Estimate, compute_return_metrics, divide_or_nan

# Sums of prices are CPM, so dividing by 1000 gives currency units. Wins are weighted by their serve rate.
# `priced_count`, `market_price_sum`, `max_surplus_sum` (of a bid equal to the price) and `overpayment_sum` (cost minus
# price) cover auctions with a known price. `undecided_*` cover bids whose result the log does not determine.
REPLAY_AGGREGATES = np.dtype(
    [
        (name, "f8")
        for name in (
            "auction_count", "value_sum", "priced_count", "market_price_sum", "max_surplus_sum", "bid_count",
            "bid_sum", "win_count", "cost_sum", "surplus_sum", "overpayment_sum", "undecided_count",
            "undecided_cost_sum", "undecided_surplus_sum", "value_squared_sum", "expected_click_count",
            "click_count", "conversion_count",
        )
    ]
)  # fmt: skip


@compile_nogil
def accumulate_auctions(aggregates: Any, groups: Any, values: Any, prices: Any, wins: Any, observations: Any) -> None:
    """Add each auction to `aggregates[groups[index]]`. Skip auctions with a negative group."""
    for index in range(len(values)):
        if groups[index] < 0:
            continue
        total, observation, value, price = aggregates[groups[index]], observations[index], values[index], prices[index]
        total.auction_count += 1
        total.value_sum += value
        total.bid_count += price > 0
        total.bid_sum += price
        won, low, high = wins[index] * observation.serve_rate, observation.min_to_win_low, observation.min_to_win_high
        cost = price if observation.pays_bid or low != high else min(high, price)
        cost = cost if math.isnan(observation.price_paid) else observation.price_paid
        total.win_count += won
        total.cost_sum += won * cost
        total.surplus_sum += won * (value - cost)
        total.value_squared_sum += won * value * value
        total.expected_click_count += won * observation.ctr
        total.click_count += won * observation.click
        total.conversion_count += won * observation.conversion
        if low == high:
            total.priced_count += 1
            total.market_price_sum += high
            total.max_surplus_sum += observation.serve_rate * max(value - high, 0.0)
            total.overpayment_sum += won * (cost - high)
        elif not wins[index] and low <= price < high:
            total.undecided_count += 1
            total.undecided_cost_sum += price
            total.undecided_surplus_sum += value - price


def sum_aggregates(groups: NDArray[Any]) -> NDArray[Any]:
    """Return the field-wise sum of an array of REPLAY_AGGREGATES, as one record."""
    return groups.view(np.float64).reshape(len(groups), -1).sum(axis=0).view(REPLAY_AGGREGATES)[0]


@dataclass(frozen=True)
class ReplayMetrics:
    """Spend, surplus and regret are in currency units. A metric that is undefined or unknown is None."""

    wins: float
    win_rate: float | None
    spend: float
    avg_cpm: float | None
    surplus: float
    surplus_share: float | None = None  # fraction of the maximum possible surplus
    regret: float | None = None  # as in Tilli's thesis: bid minus market price, summed over wins


def compute_metric_columns(aggregates: Any) -> dict[str, Any]:
    """Return the fields of ReplayMetrics for a REPLAY_AGGREGATES record or array, with NaN in place of None.

    They cover only certain wins, so they are exact only if no bid is undecided.
    """
    one_if_priced = np.where(aggregates["priced_count"] == aggregates["auction_count"], 1.0, math.nan)
    return {
        "wins": aggregates["win_count"],
        "win_rate": divide_or_nan(aggregates["win_count"], aggregates["auction_count"]),
        "spend": aggregates["cost_sum"] / 1000,
        "avg_cpm": divide_or_nan(aggregates["cost_sum"], aggregates["win_count"]),
        "surplus": aggregates["surplus_sum"] / 1000,
        "surplus_share": divide_or_nan(aggregates["surplus_sum"], aggregates["max_surplus_sum"]) * one_if_priced,
        "regret": aggregates["overpayment_sum"] / 1000 * one_if_priced,
    }


def compute_goal_metrics(aggregates: Any) -> dict[str, tuple[Any, Any, Any]]:
    """Return value, ROAS, click and conversion metrics, each as (estimate, lower bound, upper bound)."""
    value = (aggregates["cost_sum"] + aggregates["surplus_sum"]) / 1000
    actions = (aggregates[name] for name in ("expected_click_count", "click_count", "conversion_count"))
    return compute_return_metrics(
        aggregates["auction_count"],
        aggregates["cost_sum"] / 1000,
        value,
        aggregates["value_squared_sum"] / 1e6,
        *actions,
    )


def compute_decided_metrics(total: Any) -> ReplayMetrics:
    """Return the metrics of one REPLAY_AGGREGATES record, counting undecided bids as lost."""
    metrics: dict[str, Any] = {
        name: Estimate(value).mean_or_none for name, value in compute_metric_columns(total).items()
    }
    return ReplayMetrics(**metrics | ({"wins": int(total["win_count"])} if total["win_count"] % 1 == 0 else {}))


def compute_savings(auction_count: Any, metrics: Mapping[str, Any], baseline: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of ReplaySaving from two sets of metrics on the same auctions. NaN where one is missing."""

    def get_pair(name: str) -> tuple[Any, Any]:
        return np.asarray(metrics[name], float), np.asarray(baseline[name], float)

    gain = np.subtract(*get_pair("surplus"))
    return {
        "surplus": gain,
        "surplus_per_auction": divide_or_nan(gain, auction_count),
        "cpm_cut": 1 - divide_or_nan(*get_pair("avg_cpm")),
        "wins_lost": 1 - divide_or_nan(*get_pair("win_rate")),
    }


def compute_metric_bounds(aggregates: Any) -> dict[str, tuple[Any, Any]]:
    """Return each metric's bounds: its value if every undecided bid lost, and if every one won."""
    terms = {
        "wins": ("win_count", "undecided_count", 1),
        "win_rate": ("win_count", "undecided_count", aggregates["auction_count"]),
        "spend": ("cost_sum", "undecided_cost_sum", 1000),
        "surplus": ("surplus_sum", "undecided_surplus_sum", 1000),
    }
    return {
        name: (aggregates[decided] / divisor, (aggregates[decided] + aggregates[undecided]) / divisor)
        for name, (decided, undecided, divisor) in terms.items()
    }


def average_aggregates(runs: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Return the element-wise mean of equally long arrays of REPLAY_AGGREGATES."""
    return (reduce(np.add, (aggregates.view(np.float64) for aggregates in runs)) / len(runs)).view(REPLAY_AGGREGATES)


def divide_or_none(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None
