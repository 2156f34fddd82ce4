"""The location-scale model of ln(minimum to win) that the parametric baselines share.

The location and the log scale are sums of one weight per term. Each weight takes diagonal Newton steps, which shrink
as its Fisher information accumulates. The information decays, so the learning rate stays positive.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from bidshade.core.jit import kernel
from bidshade.core.rng import draw_normal
from bidshade.core.spec import Parameter
from bidshade.shading.policies.features import (
    CONSTANT,
    FEATURE_STATE,
    MAX_BASELINE_TERMS,
    count_outcome,
    create_term_fields,
    extract_features,
    get_typical_log_value,
    prepare_term_rows,
)
from bidshade.shading.policies.serve_rate import (
    LOG_DISCOUNT,
    SERVE_RATE_CONSTANTS,
    SERVE_RATE_ROW_WIDTH,
    log_discount_to_serve_rate,
    update_serve_rates,
)
from bidshade.shading.policy import Auction, Model, Outcome, Policy

# Row layout: the outcome count, a (weight, information) pair for the location and for the log scale, the serve rate.
_LOCATION_COLUMN, _SCALE_COLUMN = 1, 3
_VALUE_WEIGHT_VARIANCE = 0.05  # the prior variance of the coefficient of the log value
_GLOBAL_SCALE_VARIANCE = 0.05  # the prior variance of the constant term's log scale weight
_MIN_LOG_SCALE, _MAX_LOG_SCALE = -4.0, 1.5
_NOISE_DECAY_OUTCOMES, _MIN_TO_WIN_WINDOW_OUTCOMES = 1_000, 1_000.0  # round numbers
_STATE_FIELDS = (*FEATURE_STATE, ("min_to_win_fraction", "f8"), ("value_weight", "f8"), ("value_information", "f8"))


class PriceDistribution(NamedTuple):
    """The location and scale of ln(minimum to win in ticks)."""

    location: float
    scale: float


class LocationScaleGradient(NamedTuple):
    """The score and Fisher information with respect to the location (in units of the scale) and the log scale."""

    location_score: float
    location_information: float
    scale_score: float
    scale_information: float


@kernel
def compute_z_score(distribution: PriceDistribution, ticks: float) -> float:
    return (math.log(ticks) - distribution.location) / distribution.scale


@kernel
def compute_bounded_scale(log_scale: float) -> float:
    return math.exp(min(max(log_scale, _MIN_LOG_SCALE), _MAX_LOG_SCALE))


@kernel
def get_censored_observation(auction: Auction, outcome: Outcome, depth: float) -> tuple[float, bool, bool]:
    """Return (price in ticks, whether that price wins, whether it is the exact minimum to win).

    A minimum to win is censored above the value and below `depth` times the value. No bid depends on those tails,
    and fitting them would distort the parametric curve.
    """
    # Only `reported_min_ticks` is set for a bid that won its auction and was not served.
    min_to_win = outcome.min_to_win_ticks or outcome.reported_min_ticks
    if not min_to_win:
        return float(outcome.price_ticks), outcome.won, False
    lower_limit = max(auction.low, int(auction.high * depth))
    if min_to_win > auction.high:
        return float(auction.high), False, False
    if min_to_win <= lower_limit:
        return float(lower_limit), True, False
    return min_to_win - 0.5, True, True


@kernel
def compute_result_gradient(
    model: Model, outcome: Outcome, z: float, cdf: float, density: float, won: bool
) -> LocationScaleGradient:
    """Return the gradient for a win or loss at `z`, where the standardised CDF is `cdf` and the PDF is `density`."""
    # A result derived from a minimum to win does not depend on serving.
    serve_rate = 1.0 if outcome.reported_min_ticks else model.scratch.serve_rate
    cdf, density = cdf * serve_rate, density * serve_rate
    error_weight = density / max(cdf * (1.0 - cdf), 1e-300)
    score, information = (cdf - won) * error_weight, density * error_weight
    return LocationScaleGradient(score, information, score * z, information * z * z)


@kernel
def predict_distribution(model: Model, auction: Auction) -> PriceDistribution:
    """Return the auction's price distribution, and write its terms and serve rate to scratch."""
    state, scratch, log_value = model.own, model.scratch, math.log(auction.value)
    extract_features(model, auction, log_value)
    typical_log_value = get_typical_log_value(model, log_value)
    location = typical_log_value + math.log(state.start) + state.value_weight * (log_value - typical_log_value)
    log_scale, log_discount = math.log(state.spread), 0.0
    for index in range(scratch.term_count):
        row = model.rows[scratch.term_rows[index]]
        location += row[_LOCATION_COLUMN]
        log_scale += row[_SCALE_COLUMN]
        log_discount = max(log_discount, row[LOG_DISCOUNT])
    scratch.serve_rate = log_discount_to_serve_rate(log_discount)
    return PriceDistribution(location, compute_bounded_scale(log_scale))


@kernel
def add_exploration_noise(model: Model, auction: Auction, ticks: int) -> int:
    """Return `ticks` with log-normal noise, which identifies the scale where no minimum to win is reported."""
    state = model.own
    noise_decay = 0.2 + 0.8 / math.sqrt(1.0 + state.outcome_count / _NOISE_DECAY_OUTCOMES)  # from 1 to 0.2
    noise = state.noise * (1.0 - state.min_to_win_fraction) * noise_decay
    return max(auction.low, int(min(ticks * math.exp(noise * draw_normal(model.rng)) + 0.5, auction.high)))


@kernel
def _get_weight_variance(model: Model, index: int, column: int) -> float:
    state, scratch = model.own, model.scratch
    prior = state.variance if column == _LOCATION_COLUMN else state.spread_variance
    if column == _SCALE_COLUMN and scratch.term_kinds[index] == CONSTANT:
        prior = _GLOBAL_SCALE_VARIANCE
    return prior / (1.0 + prior * model.rows[scratch.term_rows[index], column + 1])


@kernel
def _update_weights(model: Model, column: int, score: float, information: float, decay: float) -> float:
    """Take a Newton step on each term's weight in `column`. Return the damping that prevents a joint overshoot."""
    variance_sum = 0.0
    for index in range(model.scratch.term_count):
        variance_sum += _get_weight_variance(model, index, column)
    damping = 1.0 / (1.0 + (information + abs(score)) * variance_sum)
    for index in range(model.scratch.term_count):
        row = model.rows[model.scratch.term_rows[index]]
        row[column] += _get_weight_variance(model, index, column) * score * damping
        row[column + 1] = row[column + 1] * decay + information * damping
    return damping


@kernel
def update_model(
    model: Model, auction: Auction, outcome: Outcome, distribution: PriceDistribution, gradient: LocationScaleGradient,
    win_probability: float,
) -> None:  # fmt: skip
    """Train on the outcome of the auction last passed to `predict_distribution`."""
    state, log_value, row_weight = model.own, math.log(auction.value), outcome.weight
    decay = max(1.0 - row_weight / state.memory, 0.0)
    prepare_term_rows(model, auction)
    count_outcome(model, log_value)
    update_serve_rates(model, win_probability, outcome, outcome.min_to_win_ticks or outcome.reported_min_ticks)
    fraction_error = (outcome.reported_min_ticks > 0) - state.min_to_win_fraction
    window_weight = min(state.outcome_count, _MIN_TO_WIN_WINDOW_OUTCOMES) - 1.0 + row_weight
    state.min_to_win_fraction += row_weight * fraction_error / window_weight
    scale = distribution.scale
    score = row_weight * gradient.location_score / scale
    information = row_weight * gradient.location_information / scale**2
    damping = _update_weights(model, _LOCATION_COLUMN, score, information, decay)
    # Anti-windup: skip the update if it would push the scale further past its bound.
    if compute_bounded_scale(math.log(scale) + math.copysign(1e-3, gradient.scale_score)) != scale:
        _update_weights(
            model, _SCALE_COLUMN, row_weight * gradient.scale_score, row_weight * gradient.scale_information, decay
        )
    value_offset = log_value - state.typical_log_value
    state.value_information = state.value_information * decay + information * damping * value_offset**2
    state.value_weight += score * damping * value_offset / (1.0 / _VALUE_WEIGHT_VARIANCE + state.value_information)


def create_location_scale_policy(
    choose: Callable[[Model, Auction], int],
    learn: Callable[[Model, Auction, Outcome], None],
    predict_win_probability: Callable[[Model, Auction, int], float],
    top_bid_fraction: float,
    **defaults: float,
) -> Policy:
    """Return a policy with the given kernels. `defaults` holds the default of each parameter."""
    limits = {
        "start": (1e-3, 1e3), "spread": (0.02, 4), "variance": (0, 100), "spread_variance": (0, 100),
        "memory": (1, 1e15), "noise": (0, 10), "depth": (0, 1),
    }  # fmt: skip
    return Policy(
        choose,
        learn,
        {name: Parameter(defaults[name], *limits[name]) for name in limits},
        state_fields=_STATE_FIELDS,
        scratch_fields=create_term_fields(MAX_BASELINE_TERMS),
        row_width=lambda parameters, tick: SERVE_RATE_ROW_WIDTH,
        constants=SERVE_RATE_CONSTANTS | {"top_bid_fraction": top_bid_fraction, "top_win_probability": 0.51},
        structural_parameters=("start", "spread"),
        predict_win_probability=predict_win_probability,
        supports_weights=True,
    )
