"""Estimation of the serve rate: the fraction of auction wins that are served, independent of price.

Wins and losses cannot distinguish a low serve rate from a low bid. Gradient descent converges to a serve rate that is
too low, after which no higher bid appears profitable. This module computes an upper bound instead, by assuming that
the bids with the highest predicted probability win their auction at least `top_win_probability` of the time.
There is one bound for the whole market and one for each category; the lowest applies.
"""

import math
from typing import Any

from bidshade.core.jit import kernel
from bidshade.shading.policies.features import CATEGORY, CONSTANT, OUTCOME_COUNT
from bidshade.shading.policy import Model, Outcome

# Row columns. LOG_DISCOUNT is -ln(serve rate), so that a zero-initialised row has no effect.
LOG_DISCOUNT, TOP_THRESHOLD, TOP_WIN_COUNT, TOP_EXPECTED_WIN_COUNT = range(5, 9)
SERVE_RATE_ROW_WIDTH = 9
SERVE_RATE_CONSTANTS = {
    "top_bid_fraction": 0.015,  # the fraction of bids, ranked by predicted serve probability, that are top bids
    "top_win_probability": 0.588,
    "confident_bid_weight": 5.1,  # the weight of a bid with a win probability of 1; a top bid has weight 1
    "market_prior_wins": 4.0,  # pseudo-count added to the market's wins, which biases the bound upward
    "prior_wins_half_count": 5_000.0,  # outcomes; the pseudo-count starts smaller, to detect a low serve rate early
    "max_win_probability": 1.0,  # the asymptotic cap on a bid's assumed win probability
    "category_prior_wins": 4.0,
}
_MAX_SERVE_RATE = 0.998  # below 1, so that an unserved win has a non-zero likelihood
_WINDOW_OUTCOMES, _EARLY_DECAY_COEFFICIENT = 50_000, 2.5  # early outcomes decay faster: their ranks are unreliable
_THRESHOLD_STEP = 0.03
_CONFIDENT_BID_EXPONENT = 12
_PROBABILITY_CAP_HALF_COUNT = 150_000
_INITIAL_PRIOR_FRACTION = 0.2  # the fraction of `market_prior_wins` that applies before any outcome; tuned


@kernel
def log_discount_to_serve_rate(log_discount: float) -> float:
    return min(math.exp(-log_discount), _MAX_SERVE_RATE) if log_discount else _MAX_SERVE_RATE


@kernel
def update_serve_rate_bound(
    row: Any, constants: Any, prior_wins: float, serve_rate: float, probability: float, outcome: Outcome,
    min_to_win: int,
) -> None:  # fmt: skip
    """Update the serve rate bound in `row`. `min_to_win` is in ticks, or 0 if unknown or not an unbiased sample."""
    if min_to_win > outcome.price_ticks:  # a lost auction carries no information about serving
        return
    is_certain, outcome_count = min_to_win > 0, row[OUTCOME_COUNT]
    probability = 1.0 if is_certain else probability
    # Monotonic in the serve probability; the factor 0.98 keeps the odds finite.
    rank = math.log(serve_rate * probability / (1.0 - 0.98 * probability) + 1e-30)
    is_top = is_certain or rank > row[TOP_THRESHOLD]
    # `expected` is less than `probability` if another row has a lower bound, which then explains the result.
    relative_rate = min(serve_rate * math.exp(row[LOG_DISCOUNT]), 1.0) if row[LOG_DISCOUNT] else serve_rate
    expected = probability * relative_rate
    weight = outcome.weight * (is_top + constants.confident_bid_weight * expected**_CONFIDENT_BID_EXPONENT)
    if not outcome.is_revision:
        if not is_certain:  # stochastic approximation of a quantile, with a step that starts 31 times larger
            step = min(_THRESHOLD_STEP * outcome.weight * (1 + 900 / (30 + outcome_count)), 1.0)
            row[TOP_THRESHOLD] += step * (is_top - constants.top_bid_fraction)
        decay = max(1 - outcome.weight * (1 / _WINDOW_OUTCOMES + _EARLY_DECAY_COEFFICIENT / (outcome_count + 10)), 0.0)
        row[TOP_WIN_COUNT] *= decay
        # Without this cap, a curve that is flat above the policy's bids would eventually confirm any serve rate.
        cap = constants.max_win_probability
        max_probability = cap + (1 - cap) * _PROBABILITY_CAP_HALF_COUNT / (outcome_count + _PROBABILITY_CAP_HALF_COUNT)
        assumed_probability = max(min(expected, max_probability), constants.top_win_probability)
        row[TOP_EXPECTED_WIN_COUNT] = row[TOP_EXPECTED_WIN_COUNT] * decay + weight * assumed_probability
    row[TOP_WIN_COUNT] += weight * outcome.won
    wins, expected_wins = row[TOP_WIN_COUNT] + prior_wins, row[TOP_EXPECTED_WIN_COUNT]
    row[LOG_DISCOUNT] = math.log(expected_wins / wins) if expected_wins > wins else 0.0


@kernel
def get_market_prior_wins(constants: Any, outcome_count: float) -> float:
    """Return the market's pseudo-count of wins, which rises to `market_prior_wins` as `outcome_count` grows."""
    prior_wins, half_count = constants.market_prior_wins, constants.prior_wins_half_count
    return prior_wins * (outcome_count + _INITIAL_PRIOR_FRACTION * half_count) / (outcome_count + half_count)


@kernel
def update_serve_rates(model: Model, probability: float, outcome: Outcome, min_to_win: int) -> None:
    """Call `update_serve_rate_bound` on the constant term and on each category term in scratch."""
    scratch, constants = model.scratch, model.constants
    for index in range(scratch.term_count):
        if scratch.term_kinds[index] in (CONSTANT, CATEGORY):
            row = model.rows[scratch.term_rows[index]]
            prior_wins = (
                constants.category_prior_wins if index else get_market_prior_wins(constants, row[OUTCOME_COUNT])
            )
            update_serve_rate_bound(row, constants, prior_wins, scratch.serve_rate, probability, outcome, min_to_win)
