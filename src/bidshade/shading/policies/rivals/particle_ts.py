"""Thompson sampling with a particle filter over a log-normal distribution of the minimum to win.

After Jauvion et al. (arXiv:1807.03299). Each value bin has weighted (mu, sigma) particles. A bid is the optimum under
one particle, sampled by weight. Each outcome perturbs all particles, to track a non-stationary market, and reweights
them by its likelihood. They are resampled when the effective sample size falls below half the particle count.

- `particles`: the particle count per bin. `bins`: the bin count per octave of the value.
- `start`, `spread`: the prior median price, as a fraction of the value, and the prior sigma.
- `jitter`: the minimum standard deviation of the perturbation. It is larger in a new bin.
- `warm`: the outcome count after which a placement gets separate bins, copied from the global ones.
- `depth`: a minimum to win below this fraction of the value is censored.

>>> from bidshade import Shader
>>> shader = Shader("particle-ts", seed=0)
>>> for _ in range(2_000):
...     bid = shader.bid(2.40)
...     shader.observe(bid, won=bid.price >= 0.70)
>>> 0.70 <= shader.bid(2.40).price <= 1.00
True
"""

import math
from typing import Any

import numpy as np

from bidshade.core.categories import FNV_OFFSET_BASIS, hash_combine
from bidshade.core.jit import kernel
from bidshade.core.rng import draw_normal, draw_uniform
from bidshade.core.spec import Parameter
from bidshade.shading.policies.features import OUTCOME_COUNT
from bidshade.shading.policies.rivals.location_scale import (
    PriceDistribution,
    compute_bounded_scale,
    compute_z_score,
    get_censored_observation,
)
from bidshade.shading.policies.rivals.lognormal import compute_normal_cdf, compute_normal_pdf, find_best_price
from bidshade.shading.policies.serve_rate import (
    LOG_DISCOUNT,
    SERVE_RATE_CONSTANTS,
    SERVE_RATE_ROW_WIDTH,
    log_discount_to_serve_rate,
    update_serve_rate_bound,
)
from bidshade.shading.policy import Auction, Model, Outcome, Policy
from bidshade.shading.table import NULL_ROW, claim, find, mark_row_used

# Row layout: the outcome count, then three columns per particle. The weights sum to 1.
_MU, _LOG_SIGMA, _WEIGHT = 1, 2, 3
_PARTICLE_WIDTH = 3
_MAX_PARTICLE_COUNT = 1_000
_MU_DEVIATION, _LOG_SIGMA_DEVIATION = 0.7, 0.4  # the prior's standard deviations
_INITIAL_JITTER = 0.5  # decays as 1 / outcome count
_MAX_INHERITED_OUTCOME_COUNT = 10  # caps the outcome count of a copied bin
_MIN_LIKELIHOOD = 1e-3  # so that one outlier cannot eliminate accurate particles


@kernel
def _make_bin_key(model: Model, auction: Auction, parent_key: np.uint64) -> np.uint64:
    return hash_combine(parent_key, int(math.log2(auction.value) * model.own.bins + 1e-6))


@kernel
def _find_bin_row(model: Model, auction: Auction) -> int:
    row_index = find(model, _make_bin_key(model, auction, auction.placement))
    return row_index if row_index != NULL_ROW else find(model, _make_bin_key(model, auction, FNV_OFFSET_BASIS))


@kernel
def _sample_prior(model: Model, auction: Auction) -> tuple[float, float]:
    mu = math.log(auction.value * model.own.start) + _MU_DEVIATION * draw_normal(model.rng)
    return mu, math.log(model.own.spread) + _LOG_SIGMA_DEVIATION * draw_normal(model.rng)


@kernel
def _get_particle_distribution(row: Any, offset: int) -> PriceDistribution:
    return PriceDistribution(row[offset + _MU], compute_bounded_scale(row[offset + _LOG_SIGMA]))


@kernel
def choose_bid(model: Model, auction: Auction) -> int:
    row = model.rows[_find_bin_row(model, auction)]
    if row[0]:
        offset, remaining_weight = 0, draw_uniform(model.rng) - row[_WEIGHT]
        while remaining_weight > 0 and offset + _PARTICLE_WIDTH + _WEIGHT < len(row):
            offset += _PARTICLE_WIDTH
            remaining_weight -= row[offset + _WEIGHT]
        distribution = _get_particle_distribution(row, offset)
    else:
        mu, log_sigma = _sample_prior(model, auction)
        distribution = PriceDistribution(mu, compute_bounded_scale(log_sigma))
    return find_best_price(distribution, auction.effective_value, auction.low, auction.high)


@kernel
def _get_or_create_bin_row(model: Model, auction: Auction) -> int:
    source_index = _find_bin_row(model, auction)
    if source_index != NULL_ROW:
        mark_row_used(model, source_index)
    # A placement's first `warm` outcomes train the global bins.
    placement_row = model.rows[claim(model, auction.placement)]
    placement_row[0] += 1
    parent_key = auction.placement if placement_row[0] > model.own.warm else FNV_OFFSET_BASIS
    row_index = claim(model, _make_bin_key(model, auction, parent_key))
    row = model.rows[row_index]
    if not row[0] and source_index != NULL_ROW:
        for column in range(len(row)):
            row[column] = model.rows[source_index, column]
        row[0] = min(row[0], _MAX_INHERITED_OUTCOME_COUNT)
    elif not row[0]:
        for offset in range(0, len(row) - 1, _PARTICLE_WIDTH):
            row[offset + _MU], row[offset + _LOG_SIGMA] = _sample_prior(model, auction)
            row[offset + _WEIGHT] = 1.0 / model.own.particles
    return row_index


@kernel
def _resample_particles(model: Model, row: Any) -> None:
    """Apply systematic resampling: evenly spaced draws along the cumulative sum of the weights."""
    old_row, uniform_weight = model.scratch.row_copy, 1.0 / model.own.particles
    for column in range(len(row)):
        old_row[column] = row[column]
    source_offset, remaining_weight = 0, draw_uniform(model.rng) * uniform_weight - old_row[_WEIGHT]
    for offset in range(0, len(row) - 1, _PARTICLE_WIDTH):
        while remaining_weight > 0 and source_offset + _PARTICLE_WIDTH + _WEIGHT < len(row):
            source_offset += _PARTICLE_WIDTH
            remaining_weight -= old_row[source_offset + _WEIGHT]
        row[offset + _MU], row[offset + _LOG_SIGMA] = old_row[source_offset + _MU], old_row[source_offset + _LOG_SIGMA]
        row[offset + _WEIGHT] = uniform_weight
        remaining_weight += uniform_weight


@kernel
def learn_outcome(model: Model, auction: Auction, outcome: Outcome) -> None:
    row = model.rows[_get_or_create_bin_row(model, auction)]
    row[0] += 1
    price, won, is_exact = get_censored_observation(auction, outcome, model.own.depth)
    jitter, log_price = max(model.own.jitter, _INITIAL_JITTER / (row[0] + 2.0)), math.log(price)
    bound, weight_sum, squared_weight_sum, mean_cdf = model.own.serve_rate_bound, 0.0, 0.0, 0.0
    serve_rate = log_discount_to_serve_rate(bound[LOG_DISCOUNT])
    applied_serve_rate = 1.0 if outcome.reported_min_ticks else serve_rate
    for offset in range(0, len(row) - 1, _PARTICLE_WIDTH):
        row[offset + _MU] += jitter * draw_normal(model.rng)
        sigma = compute_bounded_scale(row[offset + _LOG_SIGMA] + jitter * draw_normal(model.rng))
        row[offset + _LOG_SIGMA] = math.log(sigma)
        z = (log_price - row[offset + _MU]) / sigma
        cdf = 0.0 if is_exact else compute_normal_cdf(z)
        likelihood = compute_normal_pdf(z) / sigma if is_exact else cdf if won else 1.0 - applied_serve_rate * cdf
        mean_cdf += row[offset + _WEIGHT] * cdf
        row[offset + _WEIGHT] *= likelihood + _MIN_LIKELIHOOD
        weight_sum += row[offset + _WEIGHT]
        squared_weight_sum += row[offset + _WEIGHT] ** 2
    for offset in range(0, len(row) - 1, _PARTICLE_WIDTH):
        row[offset + _WEIGHT] /= weight_sum
    bound[OUTCOME_COUNT] += 1
    constants, win_probability = model.constants, min(mean_cdf, 1.0)
    update_serve_rate_bound(
        bound, constants, constants.market_prior_wins, serve_rate, win_probability, outcome, outcome.reported_min_ticks
    )
    if weight_sum * weight_sum < squared_weight_sum * model.own.particles / 2:
        _resample_particles(model, row)


@kernel
def predict_win_probability(model: Model, auction: Auction, ticks: int) -> float:
    row = model.rows[_find_bin_row(model, auction)]
    if not row[0]:
        location, scale = math.log(auction.value * model.own.start), math.hypot(model.own.spread, _MU_DEVIATION)
        return compute_normal_cdf(compute_z_score(PriceDistribution(location, scale), ticks))
    probability = 0.0
    for offset in range(0, len(row) - 1, _PARTICLE_WIDTH):
        z = compute_z_score(_get_particle_distribution(row, offset), ticks)
        probability += row[offset + _WEIGHT] * compute_normal_cdf(z)
    return min(probability, 1.0) * log_discount_to_serve_rate(model.own.serve_rate_bound[LOG_DISCOUNT])


PARTICLE_TS = Policy(
    choose_bid,
    learn_outcome,
    {
        "particles": Parameter(100, 2, _MAX_PARTICLE_COUNT, whole=True),
        "bins": Parameter(3, 0, 64),
        "start": Parameter(0.55, 1e-3, 1e3),
        "spread": Parameter(0.5, 0.02, 4),
        "jitter": Parameter(0.004, 0, 1),
        "warm": Parameter(5),
        "depth": Parameter(0.1, 0, 1),
    },
    constants=SERVE_RATE_CONSTANTS,
    state_fields=(("serve_rate_bound", "f8", SERVE_RATE_ROW_WIDTH),),  # one serve rate for all auctions
    scratch_fields=(("row_copy", "f8", 1 + _PARTICLE_WIDTH * _MAX_PARTICLE_COUNT),),
    row_width=lambda parameters, tick: 1 + _PARTICLE_WIDTH * int(parameters["particles"]),
    structural_parameters=("particles", "bins"),
    predict_win_probability=predict_win_probability,
)
