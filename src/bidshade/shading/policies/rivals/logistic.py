"""Maximise the expected surplus under a logistic win curve, F(b) = sigmoid(a + beta ln b).

This is the model of Pan et al. (arXiv:2009.09259), fitted online on the terms of features.py, with beta = 1 / scale
and a = -location / scale. It trains on the minimum to win where that is reported.

- `start`, `spread`: the prior median price, as a fraction of the typical value, and the prior scale.
- `variance`, `spread_variance`: the prior variances of a term's weights on the location and the log scale. The paper
  has one beta for all auctions, which is `spread_variance=0`.
- `memory`: the time constant, in outcomes, with which a term's information decays.
- `noise`: the initial standard deviation of the exploration noise on the log bid. It decays to a fifth of that.
- `depth`: a minimum to win below this fraction of the value is censored.

>>> from bidshade import Shader
>>> shader = Shader("logistic", seed=0)
>>> for _ in range(2_000):
...     bid = shader.bid(2.40)
...     shader.observe(bid, won=bid.price >= 0.70)
>>> 0.70 <= shader.bid(2.40).price <= 1.00
True
"""

import math

from bidshade.core.jit import kernel
from bidshade.core.logistic import sigmoid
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

# The Fisher information of the standard logistic distribution about its location and its log scale.
_LOCATION_INFORMATION, _SCALE_INFORMATION = 1 / 3, (math.pi**2 + 3) / 9
_MAX_Z_SCORE = 8.0  # bounds the gradient of an outlier


@kernel
def _compute_expected_surplus(curve: PriceDistribution, value: float, ticks: int) -> float:
    return (value - ticks) / (1.0 + math.exp(min(-compute_z_score(curve, ticks), 700.0)))  # exp overflows at 710


@kernel
def find_best_price(curve: PriceDistribution, value: float, low: int, high: int) -> int:
    """Return the optimal bid b in ticks, by bisecting beta v - (beta + 1) b - e^a b^(beta + 1), which decreases."""
    beta = 1.0 / curve.scale
    while high - low > 1:
        middle = (low + high) // 2
        odds = math.exp(min(compute_z_score(curve, middle), 600.0))
        if beta * value > middle * (beta + 1.0 + odds):
            low = middle
        else:
            high = middle
    return low if _compute_expected_surplus(curve, value, low) > _compute_expected_surplus(curve, value, high) else high


@kernel
def choose_bid(model: Model, auction: Auction) -> int:
    ticks = find_best_price(predict_distribution(model, auction), auction.effective_value, auction.low, auction.high)
    return add_exploration_noise(model, auction, ticks)


@kernel
def learn_outcome(model: Model, auction: Auction, outcome: Outcome) -> None:
    curve = predict_distribution(model, auction)
    price, won, is_exact = get_censored_observation(auction, outcome, model.own.depth)
    z = min(max(compute_z_score(curve, price), -_MAX_Z_SCORE), _MAX_Z_SCORE)
    cdf = sigmoid(z)
    if is_exact:
        score = 2.0 * cdf - 1.0
        gradient = LocationScaleGradient(score, _LOCATION_INFORMATION, score * z - 1.0, _SCALE_INFORMATION)
    else:
        gradient = compute_result_gradient(model, outcome, z, cdf, cdf * (1.0 - cdf), won)
    update_model(model, auction, outcome, curve, gradient, cdf)


@kernel
def predict_win_probability(model: Model, auction: Auction, ticks: int) -> float:
    return sigmoid(compute_z_score(predict_distribution(model, auction), ticks)) * model.scratch.serve_rate


LOGISTIC = create_location_scale_policy(
    choose_bid, learn_outcome, predict_win_probability, top_bid_fraction=0.04,
    start=0.3, spread=0.3, variance=0.01, spread_variance=0.003, memory=10_000, noise=0.2, depth=0.1,
)  # fmt: skip
