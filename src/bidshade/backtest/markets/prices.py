"""The true distribution of an auction's price: sampling, win probabilities and optimal bids. Prices are in ticks.

The price is the maximum of the floor and three independent competitors' bids, so the win probability is a product.
The competitors are the open market (log-normal, sometimes rounded up), a retargeter (log-logistic) and a fixed-CPM
campaign.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bidshade.core.jit import compile_cached, kernel

FloatArray = NDArray[np.float64]

TICKS_PER_UNIT = 100
OPEN_MARKET_PROBABILITY = 0.95  # the probability that the open market bids in an auction
RETARGETER_LOGISTIC_SCALE = 0.35

# The parameters of one auction's price distribution. `*_log_*` fields are natural logarithms of ticks. An open-market
# bid is rounded up to a multiple of `rounding_step_ticks` with `rounding_probability`. The other `*_probability`
# fields are the probability that the competitor bids.
GROUND_TRUTH = np.dtype(
    [
        ("value_ticks", "f8"), ("floor_ticks", "f8"),
        ("open_market_log_median", "f8"), ("open_market_log_sd", "f8"),
        ("rounding_probability", "f8"), ("rounding_step_ticks", "f8"),
        ("retargeter_log_median", "f8"), ("retargeter_probability", "f8"),
        ("fixed_bid_ticks", "f8"), ("fixed_bid_probability", "f8"),
    ]
)  # fmt: skip


class CompetitorBids(NamedTuple):
    """The competitors' bids in each auction."""

    open_market_ticks: FloatArray  # 0 where the open market does not bid
    other_max_ticks: FloatArray  # the maximum of the other competitors' bids, the floor and one tick


def draw_competitor_bids(truth: NDArray[Any], rng: np.random.Generator) -> CompetitorBids:
    """Sample the competitors' bids for each GROUND_TRUTH record in `truth`."""
    row_count = len(truth)
    open_market_draws, rounding_draws, retargeter_draws, fixed_bid_draws = rng.random((4, row_count))
    open_market = np.exp(truth["open_market_log_median"] + truth["open_market_log_sd"] * rng.standard_normal(row_count))
    step = np.where(rounding_draws < truth["rounding_probability"], truth["rounding_step_ticks"], 1.0)
    retargeter = np.exp(truth["retargeter_log_median"] + rng.logistic(0, RETARGETER_LOGISTIC_SCALE, row_count))
    other_max_ticks = np.maximum(
        np.ceil(retargeter) * (retargeter_draws < truth["retargeter_probability"]),
        truth["fixed_bid_ticks"] * (fixed_bid_draws < truth["fixed_bid_probability"]),
    )
    return CompetitorBids(
        np.ceil(open_market / step) * step * (open_market_draws < OPEN_MARKET_PROBABILITY),
        np.maximum(other_max_ticks, np.maximum(truth["floor_ticks"], 1.0)),
    )


@kernel
def _compute_open_market_cdf(truth: Any, bid: float) -> float:
    if bid <= 0.0:
        return 0.0
    return 0.5 * math.erfc((truth.open_market_log_median - math.log(bid)) / (truth.open_market_log_sd * math.sqrt(2.0)))


@kernel
def _compute_win_probability(truth: Any, bid: float) -> float:
    if bid < max(truth.floor_ticks, 1.0):
        return 0.0
    exact_cdf = _compute_open_market_cdf(truth, bid)
    rounded_cdf = _compute_open_market_cdf(
        truth, math.floor(bid / truth.rounding_step_ticks) * truth.rounding_step_ticks
    )
    open_market_wins = OPEN_MARKET_PROBABILITY * (
        1.0 - exact_cdf - truth.rounding_probability * (rounded_cdf - exact_cdf)
    )
    odds_against_retargeter = math.exp((math.log(bid) - truth.retargeter_log_median) / RETARGETER_LOGISTIC_SCALE)
    retargeter_wins = truth.retargeter_probability / (1.0 + odds_against_retargeter)
    fixed_wins = truth.fixed_bid_probability if bid < truth.fixed_bid_ticks else 0.0
    return (1.0 - open_market_wins) * (1.0 - retargeter_wins) * (1.0 - fixed_wins)


@compile_cached
def _fill_win_probabilities(truths: Any, bids: FloatArray, out: FloatArray) -> None:
    for index in range(len(truths)):
        out[index] = _compute_win_probability(truths[index], bids[index])


@compile_cached
def _fill_optimal_bids(truths: Any, out: FloatArray) -> None:
    for index in range(len(truths)):
        truth = truths[index]
        min_bid, bid = max(truth.floor_ticks, 1.0), np.floor(truth.value_ticks)
        # A good initial guess lets the downward search skip more bids.
        out[index] = max(min_bid, np.floor(0.6 * truth.value_ticks)) if min_bid <= bid else 0.0
        best_surplus = (truth.value_ticks - out[index]) * _compute_win_probability(truth, out[index])
        while bid >= min_bid:
            win_probability = _compute_win_probability(truth, bid)
            if win_probability == 0.0:
                break
            if (truth.value_ticks - bid) * win_probability > best_surplus:
                best_surplus, out[index] = (truth.value_ticks - bid) * win_probability, bid
            # The win probability cannot rise as the bid falls, so skip bids whose margin cannot beat `best_surplus`.
            bid = min(bid - 1.0, np.floor(truth.value_ticks - best_surplus / win_probability))


def compute_win_probabilities(truth: NDArray[Any], bids: FloatArray) -> FloatArray:
    """Return the true win probability of each bid."""
    out = np.empty(len(truth))
    _fill_win_probabilities(np.ascontiguousarray(truth), np.ascontiguousarray(bids, np.float64), out)
    return out


def compute_expected_surplus(truth: NDArray[Any], bids: FloatArray) -> FloatArray:
    """Return the true expected surplus of each bid, in ticks."""
    return (truth["value_ticks"] - bids) * compute_win_probabilities(truth, bids)


def compute_optimal_bids(truth: NDArray[Any]) -> FloatArray:
    """Return the bids that maximise expected surplus exactly, with 0 where the floor exceeds the value."""
    out = np.empty(len(truth))
    _fill_optimal_bids(np.ascontiguousarray(truth), out)
    return out
