"""Totals and means of one arm, with anytime-valid confidence intervals (valid however often they are read)."""

import math
from typing import Any

from bidshade.core.statistics import (
    Estimate,
    compute_anytime_z,
    compute_return_metrics,
    compute_wilson_interval,
    divide_or_nan,
    estimate_mean,
    return_metrics_to_dict,
)
from bidshade.experiments.savings import estimates_to_json
from bidshade.service.storage.summary import AuctionAggregates


def ticks_to_money(ticks: float, tick: float) -> float:
    """Convert a sum of prices in ticks of `tick` CPM to money, rounded to 12 digits to hide floating-point error."""
    return float(f"{ticks * tick / 1000:.12g}")


def compute_totals(sums: AuctionAggregates, tick: float) -> dict[str, Any]:
    """Return the JSON fields for counts, spend, surplus and return metrics. `tick` is the CPM of one price tick."""
    counts = {
        "auctions": sums.auction_count,
        "bids": sums.bid_count,
        "wins": sums.win_count,
        "losses": sums.loss_count,
        "unknown": sums.unknown_count,
    }
    spend, value = ticks_to_money(sums.spend, tick), (sums.spend + sums.surplus) * tick / 1000
    returns = compute_return_metrics(
        sums.known_count, spend, value, sums.value_squared * (tick / 1000) ** 2,
        sums.expected_clicks or math.nan, sums.click_count, sums.conversion_count, compute_anytime_z(sums.known_count),
    )  # fmt: skip
    return counts | {"spend": spend, "surplus": ticks_to_money(sums.surplus, tick)} | return_metrics_to_dict(returns)


def compute_arm_metrics(sums: AuctionAggregates, tick: float) -> dict[str, Any]:
    """Return the fields of `compute_totals`, plus the win rate and mean prices with their intervals."""
    z_score, totals = compute_anytime_z(sums.known_count), compute_totals(sums, tick)
    surplus = estimate_mean(sums.known_count, sums.surplus, sums.surplus_squared)
    means = {
        "win_rate": Estimate(divide_or_nan(sums.win_count, sums.known_count)),
        "avg_bid": estimate_mean(sums.bid_count, sums.bid, sums.bid_squared).scale_by(tick),
        "avg_cpm": estimate_mean(sums.recorded_win_count, sums.price, sums.price_squared).scale_by(tick),
        "surplus_per_auction": surplus.scale_by(tick / 1000),
    }
    metrics = estimates_to_json(means, z_score)
    metrics["intervals"] |= totals["intervals"]
    metrics["intervals"]["win_rate"] = compute_wilson_interval(sums.win_count, sums.known_count, z_score)
    mean_would_bid = sums.would_bid * tick / sums.bid_count if sums.would_bid and sums.bid_count else None
    return totals | {"avg_would_bid": mean_would_bid} | metrics
