"""Training of the win curve on one outcome: the likelihood's score and information, and the Kalman updates."""

import math
from typing import Any, NamedTuple

import numpy as np

from bidshade.core.jit import kernel, outlined_kernel
from bidshade.core.logistic import sigmoid
from bidshade.core.numeric_features import get_name_bits
from bidshade.core.simd import (
    LANE_COUNT,
    broadcast,
    create_quad,
    extract_first,
    load_quad,
    load_vector,
    reduce_sum,
    store_vector,
)
from bidshade.shading.policies.features import OUTCOME_COUNT, count_outcome, prepare_term_rows
from bidshade.shading.policies.landscape import curves, groups, linear, terms
from bidshade.shading.policies.landscape.groups import LEVEL
from bidshade.shading.policies.landscape.min_to_win import (
    filter_min_to_win,
    get_min_to_win_fraction,
    has_min_to_win_on_all_losses,
    has_second_auction,
    is_unbiased_sample,
)
from bidshade.shading.policies.landscape.pairs import review_candidates, screen_candidates
from bidshade.shading.policies.landscape.win_curve import compute_current_bid_step, get_log_odds
from bidshade.shading.policies.price_grid import ticks_to_cell
from bidshade.shading.policies.serve_rate import (
    LOG_DISCOUNT,
    get_market_prior_wins,
    log_discount_to_serve_rate,
    update_serve_rate_bound,
)
from bidshade.shading.policy import Auction, Model, Outcome
from bidshade.shading.table import NULL_ROW

_MIN_PRICE_COUNT, _MIN_WIN_COUNT = 20, 30
_REVISED_FRACTION_STEP = 0.002
_INFORMATION_WINDOW_OUTCOMES, _INFORMATION_PRIOR_OUTCOMES = 10_000.0, 100.0
_WIN_RATE_WINDOW_OUTCOMES = 4_000.0  # the mean starts at 0, so a new model's errors are not attributed to serving
_WEIGHT_WINDOW_OUTCOMES = 100.0
_MIN_INFORMATION = 1e-4
_PRIOR_UPDATE_INTERVAL = 61  # outcomes; a prime, so that periodic traffic is sampled evenly
_PAIR_REVIEW_INTERVAL = 16 * _PRIOR_UPDATE_INTERVAL
_MAX_LOG_ODDS = 12.0
_LOCATION_INFORMATION = 1 / 3  # the standard logistic's Fisher information; averaged with the observed information


class LikelihoodDerivatives(NamedTuple):
    """The score and information with respect to the logistic log-odds, the log slope and the floor's log-odds."""

    score: float
    information: float
    slope_score: float
    slope_information: float
    floor_score: float
    floor_information: float


@kernel
def _get_odds(scratch: Any, price: float) -> tuple[float, float, float]:
    """Return (logistic log-odds minus the level, logistic odds, floor odds) at `price`, in ticks."""
    slope_term = min(max((math.log(price) - scratch.log_pivot) * scratch.slope, -_MAX_LOG_ODDS), _MAX_LOG_ODDS)
    log_odds = min(max(slope_term + scratch.level, -_MAX_LOG_ODDS), _MAX_LOG_ODDS)
    return slope_term, math.exp(np.float32(log_odds)), math.exp(np.float32(scratch.floor_log_odds))


@kernel
def _split_score(score: float, information: float, slope_term: float, fraction: float) -> LikelihoodDerivatives:
    """Apply the chain rule to a win or loss at a price where the logistic component has `fraction` of the odds."""
    slope_derivative, floor_derivative = fraction * slope_term, 1.0 - fraction
    return LikelihoodDerivatives(
        score * fraction, information * fraction * fraction,
        score * slope_derivative, information * slope_derivative * slope_derivative,
        score * floor_derivative, information * floor_derivative * floor_derivative,
    )  # fmt: skip


@kernel
def _score_min_to_win(model: Model, auction: Auction, min_to_win: int, weight: float) -> LikelihoodDerivatives:
    """Return the derivatives of the log density at `min_to_win`, or of the tail probability if it is censored."""
    constants = model.constants
    lower_limit = max(auction.low, int(auction.value * constants.lower_censoring_ratio))
    upper_limit = auction.value * constants.upper_censoring_ratio
    is_exact = lower_limit < min_to_win <= upper_limit
    price = min(max(min_to_win, lower_limit), upper_limit) - 0.5 * is_exact
    slope_term, odds, floor_odds = _get_odds(model.scratch, price)
    mass, floor_mass = odds / (1.0 + odds + floor_odds), floor_odds / (1.0 + odds + floor_odds)
    if not is_exact:
        cdf = mass + floor_mass
        score = weight * ((min_to_win <= price) - cdf)
        return _split_score(score, weight * cdf * (1.0 - cdf), slope_term, mass / cdf)
    score, information = weight * (1.0 - 2.0 * mass), weight * (mass * (1.0 - mass) + _LOCATION_INFORMATION / 2)
    return LikelihoodDerivatives(
        score, information, weight + score * slope_term, weight + information * slope_term * slope_term,
        -2.0 * weight * floor_mass, 2.0 * weight * floor_mass * (1.0 - floor_mass),
    )  # fmt: skip


@kernel
def _prepare_terms(model: Model, auction: Auction) -> None:
    """Record the outcomes elapsed since each term's last update, and allocate missing rows and feature groups."""
    scratch, state, clock = model.scratch, model.own, model.table.clock
    for index in range(np.uint64(scratch.term_count)):
        row_index = np.uint64(scratch.term_rows[index])
        scratch.term_elapsed_outcomes[index] = (
            clock - model.entries[row_index].last_update if row_index != NULL_ROW else 0
        )
    prepare_term_rows(model, auction)
    for packed_number in auction.packed_numbers:
        index = groups.find_feature_group(state, get_name_bits(packed_number)) - groups.FIRST_FEATURE_GROUP
        state.group_name_hashes[index] = state.group_name_hashes[index] or get_name_bits(packed_number)
    model.curves.table.clock = clock


@kernel
def _update_sample_weights(policy_state: Any, outcome: Outcome) -> tuple[float, float]:
    """Return the factor by which sampling multiplies the odds of a win, and the outcome's normalised weight.

    The weight is divided by the mean weight of outcomes with the same result. Training on the sample's win rate keeps
    every step small; a loss with a weight of 10 would be damped more than a win, and would bias the model.
    """
    means, counts, result = policy_state.mean_sample_weights, policy_state.sample_weight_counts, int(outcome.won)
    counts[result] = min(counts[result] + 1.0, _WEIGHT_WINDOW_OUTCOMES)
    means[result] += (outcome.weight - means[result]) / counts[result]
    return means[0] / means[1], outcome.weight / means[result]


@kernel
def _get_sampled_win_rate(win_rate: float, odds_ratio: float) -> float:
    return win_rate * odds_ratio / (1.0 + win_rate * (odds_ratio - 1.0))


@kernel
def update_model(model: Model, auction: Auction, outcome: Outcome) -> None:
    """Train on the outcome of the auction whose win curve is in scratch."""
    scratch, state, constants = model.scratch, model.own, model.constants
    cell = min(ticks_to_cell(outcome.price_ticks), scratch.last_cell)
    if cell < scratch.first_cell:
        return
    scratch.auction_hash = 0
    _prepare_terms(model, auction)
    count_outcome(model, scratch.log_value)
    state.win_count += outcome.won
    state.revised_fraction += (outcome.is_revision - state.revised_fraction) * _REVISED_FRACTION_STEP
    probability = sigmoid(get_log_odds(model, auction, outcome.price_ticks))
    min_to_win = 0 if outcome.is_revision else filter_min_to_win(model, outcome, probability)
    are_losses_explained = not outcome.is_revision and has_min_to_win_on_all_losses(model)
    if min_to_win and has_second_auction(model, outcome):
        min_to_win, are_losses_explained = 0, False
    win_odds_ratio, weight = _update_sample_weights(state, outcome)
    # At a low serve rate a loss carries little price information, so a long run of losses is attributed to price.
    expected_wins = _get_sampled_win_rate(probability * scratch.serve_rate, win_odds_ratio)
    state.missing_win_count = 0.0 if outcome.won else state.missing_win_count + expected_wins
    is_outbid = (
        state.missing_win_count > constants.max_missing_wins and state.win_count > _MIN_WIN_COUNT and not min_to_win
    )
    serve_rate = log_discount_to_serve_rate(0.0) if is_outbid else scratch.serve_rate
    uses_density = min_to_win > 0 and is_unbiased_sample(model)
    state.has_min_to_win |= (
        min_to_win > 0 and state.min_to_win_counts[0] + state.min_to_win_counts[1] > _MIN_PRICE_COUNT
    )

    # The score and information of the win or loss, with respect to the log-odds at the bid.
    served_probability = probability * (1.0 if uses_density else serve_rate)
    derivative = 1.0 if uses_density else (1.0 - probability) / (1.0 - served_probability)
    has_won = min_to_win <= outcome.price_ticks if uses_density else outcome.won
    price_weight = outcome.weight / max(state.mean_sample_weights[0], state.mean_sample_weights[1])
    weight, odds_ratio = (price_weight, 1.0) if uses_density else (weight, win_odds_ratio)
    expected = _get_sampled_win_rate(served_probability, odds_ratio)
    score = weight * (has_won - expected) * derivative
    information = weight * served_probability * (1.0 - probability) * derivative
    information *= odds_ratio / (1.0 + served_probability * (odds_ratio - 1.0)) ** 2
    if outcome.is_revision:  # the score of a win minus that of the loss which it replaces
        score, information = min(derivative, 1.0), 0.0
    rate = 1.0 / min(state.outcome_count + _INFORMATION_PRIOR_OUTCOMES, _INFORMATION_WINDOW_OUTCOMES)
    state.mean_information += (max(information, _MIN_INFORMATION) - state.mean_information) * rate

    is_prior_step = int(state.outcome_count) % _PRIOR_UPDATE_INTERVAL == 0
    if is_prior_step:
        _record_effects(model)  # before the inputs are scaled
    # Wins first trained as losses cause runs of errors in a stationary market, and their revisions arrive after the
    # curve has changed shape. So the shape and the priors learn more slowly as `revised_fraction` rises.
    slowdown = 1.0 + (constants.revision_sensitivity * state.revised_fraction) ** 2
    shape_rate, attenuation = 1.0 / math.sqrt(slowdown), scratch.attenuation
    derivatives = create_quad(attenuation, shape_rate, shape_rate, attenuation * scratch.inputs[linear.LOG_VALUE])
    if uses_density:  # the constant term learns the slope and the floor, instead of the global weights
        core = _score_min_to_win(model, auction, min_to_win, weight)
        linear_score, linear_information = core.score, core.information
        _scale_inputs(scratch, attenuation)
    else:
        slope_term, odds, floor_odds = _get_odds(scratch, outcome.price_ticks)
        odds_fraction = odds / (odds + floor_odds)
        core = _split_score(score, information, slope_term, odds_fraction)
        linear_score, linear_information = score, information
        _scale_inputs(scratch, attenuation * odds_fraction)
        scratch.inputs[linear.BASE_LOG_SLOPE] = slope_term * odds_fraction * shape_rate
        scratch.inputs[linear.BASE_FLOOR_LOG_ODDS] = (1.0 - odds_fraction) * shape_rate
        if auction.current_bid:
            step = compute_current_bid_step(model, broadcast(math.log(outcome.price_ticks)))
            scratch.inputs[linear.CURRENT_BID_STEP] = extract_first(step)

    slope_score = max(core.slope_score, 0.0) if scratch.is_at_min_slope else core.slope_score
    scores = derivatives * create_quad(core.score, slope_score, core.floor_score, core.score)
    informations = (derivatives * derivatives) * create_quad(
        core.information, core.slope_information, core.floor_information, core.information
    )
    # The attenuation already accounts for the level's variance, for an outcome of weight 1.
    term_variances = load_quad(scratch.variance_sum, 0) * create_quad(max(1 - 1 / weight, 0.0), 1, 1, 1)
    curve_variance = curves.prepare_curve_rows(model, cell, score, information)
    variance = linear.compute_gains(state, scratch) + curve_variance * (not uses_density)
    damping = 1.0 / (1.0 + linear_information * variance + reduce_sum(informations * term_variances))

    linear.update_weights(state, scratch, linear_score * damping, linear_information * damping)
    state.weights[linear.BASE_LOG_SLOPE] = max(state.weights[linear.BASE_LOG_SLOPE], constants.min_log_slope)
    terms.update_terms(model, scores, informations, damping)
    if min_to_win:
        variance = curve_variance + scratch.variance_sum[LEVEL]
        curves.update_curves_from_min_to_win(
            model, outcome.price_ticks, min_to_win, probability, variance, uses_density, price_weight
        )
    if not uses_density:
        curves.update_curves_from_result(model, cell, score * damping, information * damping)
    _detect_changes(model, core.score, core.information, constants.change_threshold * slowdown)
    if state.candidate_count:
        screen_candidates(model, core.score, core.information)
    if not is_outbid:
        # If every loss reports a minimum to win, a bid without one has won its auction.
        known_min_to_win = (min_to_win or outcome.price_ticks) if are_losses_explained else min_to_win * uses_density
        _update_serve_rate(model, auction, probability, outcome, known_min_to_win)
    if is_prior_step:
        _update_priors(model, slowdown)


@kernel
def _scale_inputs(scratch: Any, factor: float) -> None:
    for start in range(0, scratch.input_count, LANE_COUNT):
        store_vector(scratch.inputs, start, load_vector(scratch.inputs, start) * factor)


@kernel
def _detect_changes(model: Model, score: float, information: float, threshold: float) -> None:
    """Detect a change in a term's market from a run of same-signed errors, and then cap the term's information."""
    scratch, constants, decay = model.scratch, model.constants, model.constants.error_decay
    error, error_variance, squared_threshold = np.float32(score), np.float32(information), np.float32(threshold)
    for term_index in range(np.uint64(scratch.single_term_count)):
        row = model.rows[np.uint64(scratch.term_rows[term_index])]
        error_sum = row[terms.ERROR_SUM] = row[terms.ERROR_SUM] * decay + error
        variance = row[terms.ERROR_VARIANCE] = row[terms.ERROR_VARIANCE] * decay * decay + error_variance
        if error_sum * error_sum > squared_threshold * (variance + constants.error_variance_offset):
            precision = model.own.groups[scratch.term_groups[term_index], groups.PRECISION + LEVEL]
            capped_information = min(row[terms.INFORMATION_SUM + LEVEL], constants.information_after_change)
            row[terms.ERROR_SUM], row[terms.INFORMATION_SUM + LEVEL] = 0, capped_information
            row[terms.WEIGHTED_SUM + LEVEL] = scratch.effects[term_index, LEVEL] * (capped_information + precision)
            curves.inflate_curve_variance(model, scratch.term_keys[term_index])


@kernel
def _update_serve_rate(model: Model, auction: Auction, probability: float, outcome: Outcome, min_to_win: int) -> None:
    """Update the serve rate. `min_to_win` is in ticks, or 0 if unknown or not an unbiased sample."""
    state, constants, bound = model.own, model.constants, model.own.serve_rate_bound
    bound[OUTCOME_COUNT] += outcome.weight
    rate = min(outcome.weight / _WIN_RATE_WINDOW_OUTCOMES, 1.0)
    state.mean_win_rate += (outcome.won - state.mean_win_rate * (not outcome.is_revision)) * rate
    state.mean_shade += (1.0 - outcome.price_ticks / auction.value - state.mean_shade) * rate
    prior_wins = get_market_prior_wins(constants, bound[OUTCOME_COUNT])
    update_serve_rate_bound(bound, constants, prior_wins, model.scratch.serve_rate, probability, outcome, min_to_win)
    # At a low auction win rate, even the top bids may win less often than the bound assumes, so the bound applies only
    # if it is too low for that explanation. Bids that a tight budget holds far below the value give no information.
    log_discount = bound[LOG_DISCOUNT]
    win_rate = state.mean_win_rate / log_discount_to_serve_rate(log_discount)
    fraction = max(
        _compute_ramp(win_rate, constants.bound_win_rates), _compute_ramp(log_discount, constants.bound_log_discounts)
    )
    fraction *= _compute_ramp(1.0 - state.mean_shade, constants.bound_bid_ratios)
    # Minimums to win measure the serve rate directly.
    reported_fraction = max(get_min_to_win_fraction(model, True), get_min_to_win_fraction(model, False))
    log_discount *= max(fraction, min(reported_fraction / constants.bound_min_to_win_fraction, 1.0))
    # Offset the change of serve rate in the intercept; otherwise the slope would absorb part of the resulting errors.
    state.weights[linear.INTERCEPT] += (log_discount - state.log_discount) * (1.0 - reported_fraction)
    state.log_discount = log_discount


@kernel
def _compute_ramp(value: float, limits: Any) -> float:
    """Return a linear ramp from 0 at `limits[0]` to 1 at `limits[1]`."""
    return min(max((value - limits[0]) / (limits[1] - limits[0]), 0.0), 1.0)


@outlined_kernel
def _record_effects(model: Model) -> None:
    scratch, state = model.scratch, model.own
    for term_index in range(scratch.term_count):
        effect = scratch.effects[term_index, LEVEL] + terms.get_linear_effect(state, scratch, term_index)
        groups.record_effect(state.groups[scratch.term_groups[term_index]], effect)


@outlined_kernel
def _update_priors(model: Model, slowdown: float) -> None:
    scratch, state, constants = model.scratch, model.own, model.constants
    linear.inflate_covariance(state, constants, _PRIOR_UPDATE_INTERVAL)
    for term_index in range(scratch.term_count):
        groups.update_priors(state.groups[scratch.term_groups[term_index]], constants, 1.0 / slowdown)
        if term_index < scratch.single_term_count:
            state.group_last_seen[scratch.term_groups[term_index]] = model.table.clock
    if int(state.outcome_count) % _PAIR_REVIEW_INTERVAL == 0:
        review_candidates(model, constants.promotion_z * math.sqrt(slowdown))
