"""Maximise the expected surplus under a log-normal distribution of the minimum to win.

After Zhou et al. (arXiv:2107.06650), with mu and log sigma linear in the terms of features.py instead of a
factorisation machine. It maximises the likelihood of the minimum to win where that is reported, and otherwise that of
the win or loss.

The parameters are those of `logistic`, with sigma as the scale.

>>> from bidshade import Shader
>>> shader = Shader("lognormal", seed=0)
>>> for _ in range(2_000):
...     bid = shader.bid(2.40)
...     shader.observe(bid, won=bid.price >= 0.70, min_to_win=0.70)
>>> 0.70 <= shader.bid(2.40).price <= 0.90
True
"""

import math

from bidshade.core.jit import kernel
from bidshade.shading.policies.rivals.location_scale import (
    LocationScaleGradient,
    PriceDistribution,
    add_exploration_noise,
    compute_result_gradient,
    compute_z_score,
    create_location_scale_policy,
    get_censored_observation,
    predict_distribution,
    update_model,
)
from bidshade.shading.policy import Auction, Model, Outcome

_INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_MAX_Z_SCORE = 4.0  # clips outliers, because real prices have heavier tails than a log-normal


@kernel
def compute_normal_cdf(z: float) -> float:
    return 0.5 * math.erfc(-z * math.sqrt(0.5))


@kernel
def compute_normal_pdf(z: float) -> float:
    return math.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)


@kernel
def _compute_expected_surplus(curve: PriceDistribution, value: float, ticks: float) -> float:
    return (value - ticks) * compute_normal_cdf(compute_z_score(curve, ticks))


@kernel
def find_best_price(curve: PriceDistribution, value: float, low: int, high: int) -> int:
    """Return the optimal bid in ticks by golden-section search. Ties move up, as the CDF underflows at low prices."""
    left, right = float(low), float(high)
    lower, upper = right - _INVERSE_GOLDEN_RATIO * (right - left), left + _INVERSE_GOLDEN_RATIO * (right - left)
    lower_surplus = _compute_expected_surplus(curve, value, lower)
    upper_surplus = _compute_expected_surplus(curve, value, upper)
    while right - left > 1.0:
        if lower_surplus > upper_surplus:
            right, upper, upper_surplus = upper, lower, lower_surplus
            lower = right - _INVERSE_GOLDEN_RATIO * (right - left)
            lower_surplus = _compute_expected_surplus(curve, value, lower)
        else:
            left, lower, lower_surplus = lower, upper, upper_surplus
            upper = left + _INVERSE_GOLDEN_RATIO * (right - left)
            upper_surplus = _compute_expected_surplus(curve, value, upper)
    best_ticks, max_surplus = low, -math.inf
    for ticks in range(max(int(left), low), min(math.ceil(right), high) + 1):
        surplus = _compute_expected_surplus(curve, value, ticks)
        if surplus >= max_surplus:
            best_ticks, max_surplus = ticks, surplus
    return best_ticks


@kernel
def choose_bid(model: Model, auction: Auction) -> int:
    ticks = find_best_price(predict_distribution(model, auction), auction.effective_value, auction.low, auction.high)
    return add_exploration_noise(model, auction, ticks)


@kernel
def learn_outcome(model: Model, auction: Auction, outcome: Outcome) -> None:
    curve = predict_distribution(model, auction)
    price, won, is_exact = get_censored_observation(auction, outcome, model.own.depth)
    z = min(max(compute_z_score(curve, price), -_MAX_Z_SCORE), _MAX_Z_SCORE)
    cdf = compute_normal_cdf(z)
    if is_exact:
        gradient = LocationScaleGradient(z, 1.0, z * z - 1.0, 2.0)
    else:
        gradient = compute_result_gradient(model, outcome, z, cdf, compute_normal_pdf(z), won)
    update_model(model, auction, outcome, curve, gradient, cdf)


@kernel
def predict_win_probability(model: Model, auction: Auction, ticks: int) -> float:
    return compute_normal_cdf(compute_z_score(predict_distribution(model, auction), ticks)) * model.scratch.serve_rate


LOGNORMAL = create_location_scale_policy(
    choose_bid, learn_outcome, predict_win_probability, top_bid_fraction=0.03,
    start=0.3, spread=0.5, variance=0.015, spread_variance=0.01, memory=10_000, noise=0.2, depth=0.1,
)  # fmt: skip
