"""A float64 reference implementation of `landscape`, with prices in ticks.

It omits the serve rate bound, change detection, the pair search, numeric features, hours and the current bid.
A vector of four effects holds the level, the log slope, the floor's log-odds and the value weight.
"""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
from scipy.special import expit

from bidshade.core.simd import LANE_COUNT
from bidshade.shading.policies.landscape import groups
from bidshade.shading.policies.landscape.constants import CONSTANTS
from bidshade.shading.policies.price_grid import GRID_TICKS

REFERENCE_CONSTANTS = SimpleNamespace(**CONSTANTS)
PRICES = GRID_TICKS[:256]
CELLS, LOG_PRICES = np.arange(len(PRICES)), np.log(np.maximum(PRICES, 1))
SERVE_RATE, PRIOR_UPDATE_INTERVAL = 0.998, 61


class Hyperparameter:
    """A parameter that takes Newton steps on the out-of-sample likelihood."""

    def __init__(self, value):
        self.value, self.score, self.information, self.total_information = value, 0.0, 0.0, 0.0

    def add_gradient(self, derivative, score, information):
        self.score += derivative * score
        self.information += derivative**2 * information

    def pop_step(self, prior_information):
        self.total_information = self.total_information * (1 - REFERENCE_CONSTANTS.prior_decay) + self.information
        step, self.score, self.information = self.score / (self.total_information + prior_information), 0.0, 0.0
        return step


class Group:
    """The learned priors of one group of terms."""

    def __init__(self, kind):
        index = {groups.CONSTANT: 0, groups.PAIR: 2}.get(kind, 1)
        shape_variances = (
            REFERENCE_CONSTANTS.slope_variance,
            REFERENCE_CONSTANTS.floor_log_odds_variance,
            REFERENCE_CONSTANTS.value_weight_variance,
        )
        variance = np.array(
            [REFERENCE_CONSTANTS.level_variance[kind], *(variances[index] for variances in shape_variances)]
        )
        self.kind, self.variance = kind, Hyperparameter(np.maximum(variance, 1e-5))
        self.drift, self.trust = (Hyperparameter(REFERENCE_CONSTANTS.term_drift * variance), Hyperparameter(1.0))

    def update_priors(self):
        for parameter, prior_information, limits in (
            (self.variance, REFERENCE_CONSTANTS.variance_prior_information, (1e-5, 2)),
            (self.drift, REFERENCE_CONSTANTS.drift_prior_information, (1e-13, 1e-4)),
        ):
            step = np.clip(parameter.pop_step(prior_information), -0.2, 0.2)
            parameter.value = np.clip(parameter.value * (2 + step) / (2 - step), *limits)
        recovery = 0 if self.trust.information else REFERENCE_CONSTANTS.trust_recovery_rate
        trust = self.trust.value + self.trust.pop_step(REFERENCE_CONSTANTS.trust_prior_information)
        self.trust.value = np.clip(trust + (1 - trust) * recovery, 0, REFERENCE_CONSTANTS.max_trust)


class Term:
    """The four effects and the per-price curve of one category."""

    def __init__(self, group):
        self.group, self.outcome_count, self.updated_at = group, 0, None
        self.weighted_sum, self.information, self.trace = np.zeros((3, 4))
        self.curve, self.variance_reduction = np.zeros((2, len(PRICES)))

    def get_posterior(self):
        variance = 1 / (self.information + 1 / self.group.variance.value)
        return self.weighted_sum * variance, variance

    def update_effects(self, score, information, damping, clock, mean_information):
        (effect, variance), group = self.get_posterior(), self.group
        group.variance.add_gradient(effect * variance / group.variance.value, score, information)
        group.drift.add_gradient(self.trace, score, information)
        score, information = score * damping, information * damping
        variance_ratio = np.maximum(1 - variance * information, 0.25)
        drift = group.drift.value * (clock - (self.updated_at or clock))
        decay = 1 / (1 + drift * (self.information + information / variance_ratio))
        self.information = (self.information + information / variance_ratio) * decay
        self.weighted_sum = (self.weighted_sum + (score + information * effect) / variance_ratio) * decay
        elasticity = np.minimum(drift / (drift + variance**2 * mean_information), 0.5)
        self.trace = self.trace * variance_ratio * decay + elasticity * variance * score
        self.outcome_count, self.updated_at = self.outcome_count + 1, clock


class ReferenceLandscape:
    """The model: global weights, terms and groups."""

    def __init__(self):
        self.groups, self.terms, self.pairs, self.value_counts = {}, {}, [], defaultdict(int)
        # The log slope, the floor's log-odds, and the level's four inputs.
        self.weights = np.array(
            [
                np.log(REFERENCE_CONSTANTS.prior_slope),
                REFERENCE_CONSTANTS.prior_floor_log_odds,
                REFERENCE_CONSTANTS.prior_level,
                REFERENCE_CONSTANTS.prior_value_weight,
                0,
                0,
            ]
        )
        self.covariance = np.diag(REFERENCE_CONSTANTS.weight_variance[:6])
        self.mean_weights, self.result_counts = {False: 1.0, True: 1.0}, {False: 0, True: 0}
        self.log_values, self.min_to_win_count, self.mean_information = [], 0, 0.2

    def get_term(self, kind, category, name=None):
        group = self.groups.setdefault((kind, name), Group(kind))
        return self.terms.setdefault((kind, name, category), Term(group))

    def get_terms(self, value, floor, placement, features):
        terms = [self.get_term(groups.CONSTANT, None), self.get_term(groups.VALUE, int(4 * np.log2(value)))]
        if self.value_counts[value] >= 2:
            terms.append(self.get_term(groups.EXACT_VALUE, value))
        if floor:
            terms.append(self.get_term(groups.FLOOR, floor))
        terms.append(self.get_term(groups.PLACEMENT, placement))
        if terms[-1].outcome_count * self.mean_information >= REFERENCE_CONSTANTS.min_cross_information:
            terms.append(self.get_term(groups.PLACEMENT_VALUE, (placement, int(2 * np.log2(value)))))
        category_terms = {name: self.get_term(groups.CATEGORY, category, name) for name, category in features.items()}
        return [*terms, *category_terms.values()] + [
            self.get_term(groups.PAIR, tuple(features[name] for name in pair), pair)
            for pair in self.pairs
            if min(category_terms[name].outcome_count for name in pair) * self.mean_information
            >= REFERENCE_CONSTANTS.min_pair_information
        ]

    def predict_win_curve(self, value, floor, placement, features):
        terms = self.get_terms(value, floor, placement, features)
        effects, variances = np.sum([term.get_posterior() for term in terms], axis=0)
        typical_log_value = np.mean(self.log_values[:50] or [np.log(value)])
        floor_inputs = (1, 1 + np.log(floor) - typical_log_value) if floor else (0, 0)
        inputs = np.array([0, 0, 1, np.log(value) - typical_log_value, *floor_inputs])
        attenuation = (1 + REFERENCE_CONSTANTS.attenuation_coefficient * variances[0]) ** -0.5
        level = attenuation * (self.weights @ inputs + effects[0] + effects[3] * inputs[3])
        slope = attenuation * np.exp(max(self.weights[0] + effects[1], REFERENCE_CONSTANTS.min_log_slope))
        floor_log_odds, log_pivot = (
            np.clip(self.weights[1] + effects[2], -10, 3),
            np.log(value) + REFERENCE_CONSTANTS.log_pivot_ratio,
        )
        logistic = level + slope * (LOG_PRICES - log_pivot)
        # The kernel's polynomial approximation of logaddexp(logistic, floor_log_odds).
        overlap = np.maximum(1 - abs(logistic - floor_log_odds) / (8 * np.log(2)), 0)
        log_odds = np.maximum(logistic, floor_log_odds) + np.log(2) * overlap**4
        priors, curves = (
            REFERENCE_CONSTANTS.min_to_win_curve_variance
            if self.min_to_win_count > 20
            else REFERENCE_CONSTANTS.curve_variance,
            {},
        )
        for term in terms:
            prior, trust = priors[term.group.kind], term.group.trust.value
            has_information = (
                prior * trust * (term.outcome_count + 1) * self.mean_information
                > REFERENCE_CONSTANTS.min_curve_information
            )
            if (
                has_information
                and trust > REFERENCE_CONSTANTS.min_trust
                and term.group.kind != groups.PAIR
                and len(curves) < LANE_COUNT
            ):
                curves[term], log_odds = prior, log_odds + trust * term.curve
        return SimpleNamespace(
            value=value, min_price=max(floor, 1), terms=terms, curves=curves, variances=variances, inputs=inputs,
            attenuation=attenuation, level=level, slope=slope, floor_log_odds=floor_log_odds, log_pivot=log_pivot,
            log_odds=log_odds, win_probabilities=SERVE_RATE * expit(log_odds),
        )  # fmt: skip

    def update_model(self, prediction, bid, won, weight, min_to_win=None):
        """Train on one outcome. `bid` is a grid price. Pass `min_to_win` for all outcomes or for none."""
        cell = np.searchsorted(PRICES, bid)
        self.log_values.append(np.log(prediction.value))
        clock, probability = len(self.log_values), expit(prediction.log_odds[cell])
        self.min_to_win_count += min_to_win is not None
        self.value_counts[prediction.value] += 1
        if self.value_counts[prediction.value] == 2:
            self.get_term(groups.EXACT_VALUE, prediction.value).updated_at = clock

        # The score and Fisher information of the win or loss, with respect to the log-odds at the bid.
        served_probability = probability * (1 if min_to_win else SERVE_RATE)
        derivative = (1 - probability) / (1 - served_probability)
        self.mean_weights[won] += (weight - self.mean_weights[won]) / min(self.result_counts[won] + 1, 100)
        self.result_counts[won] += 1
        weight /= max(self.mean_weights.values()) if min_to_win else self.mean_weights[won]
        odds = (
            served_probability
            / (1 - served_probability)
            * (1 if min_to_win else self.mean_weights[False] / self.mean_weights[True])
        )
        sampled_win_rate = odds / (1 + odds)
        score, information = (
            weight
            * derivative
            * np.array([won - sampled_win_rate, sampled_win_rate * (1 - sampled_win_rate) * derivative])
        )
        self.mean_information += (max(information, 1e-4) - self.mean_information) / (clock + 100)
        curve_variance = 0
        for term, prior in prediction.curves.items():
            curve_variance += prior * (1 - term.variance_reduction[cell]) * term.group.trust.value
            term.group.trust.add_gradient(term.curve[cell], score, information)

        if min_to_win:
            scores, informations = weight * score_min_to_win(prediction, min_to_win)
            gradient, linear_score, linear_information = (
                prediction.attenuation * prediction.inputs,
                scores[0],
                informations[0],
            )
        else:
            derivatives = get_derivatives(prediction, bid)
            scores, informations = score * derivatives, information * derivatives**2
            gradient = np.r_[derivatives[1:], prediction.attenuation * derivatives[0] * prediction.inputs[2:]]
            linear_score, linear_information = score, information
        effect_derivatives = np.array([prediction.attenuation, 1, 1, prediction.attenuation * prediction.inputs[3]])
        scores, informations = (
            scores[[0, 1, 2, 0]] * effect_derivatives,
            informations[[0, 1, 2, 0]] * effect_derivatives**2,
        )
        gains = self.covariance @ gradient
        variance = gains @ gradient + (0 if min_to_win else curve_variance)
        term_variance = informations @ (prediction.variances * [max(1 - 1 / weight, 0), 1, 1, 1])
        damping = 1 / (1 + linear_information * variance + term_variance)

        self.weights = self.weights + gains * linear_score * damping
        self.weights[0] = max(self.weights[0], REFERENCE_CONSTANTS.min_log_slope)
        self.covariance = self.covariance - np.outer(gains, gains) * linear_information * damping
        for term in prediction.terms:
            term.update_effects(scores, informations, damping, clock, self.mean_information)
        if min_to_win:
            update_curves_from_min_to_win(prediction, min_to_win, curve_variance + prediction.variances[0], weight)
        else:
            update_curves_from_result(prediction, cell, score * damping, information * damping)
        if clock % PRIOR_UPDATE_INTERVAL == 0:
            prior_covariance = np.diag(REFERENCE_CONSTANTS.weight_variance[:6])
            self.covariance += (
                REFERENCE_CONSTANTS.weight_drift * PRIOR_UPDATE_INTERVAL * (prior_covariance - self.covariance)
            )
            for term in prediction.terms:
                term.group.update_priors()


def get_core_odds(prediction, price):
    """Return (logistic log-odds minus the level, logistic odds, floor odds) at `price`."""
    slope_term = np.clip(prediction.slope * (np.log(price) - prediction.log_pivot), -12, 12)
    return slope_term, np.exp(np.clip(prediction.level + slope_term, -12, 12)), np.exp(prediction.floor_log_odds)


def get_derivatives(prediction, price):
    """Return the derivatives of the log-odds at `price` by the level, the log slope and the floor's log-odds."""
    slope_term, odds, floor_odds = get_core_odds(prediction, price)
    return np.array([odds, odds * slope_term, floor_odds]) / (odds + floor_odds)


def score_min_to_win(prediction, min_to_win):
    """Return the scores and informations of the density at `min_to_win`, or of the tail if it is censored."""
    low, high = (
        max(prediction.min_price, int(prediction.value * REFERENCE_CONSTANTS.lower_censoring_ratio)),
        prediction.value * REFERENCE_CONSTANTS.upper_censoring_ratio,
    )
    if not low < min_to_win <= high:
        price = np.clip(min_to_win, low, high)
        derivatives, cdf = get_derivatives(prediction, price), 1 - 1 / (1 + sum(get_core_odds(prediction, price)[1:]))
        return np.array([((min_to_win <= price) - cdf) * derivatives, cdf * (1 - cdf) * derivatives**2])
    slope_term, odds, floor_odds = get_core_odds(prediction, min_to_win - 0.5)
    mass, floor_mass = np.array([odds, floor_odds]) / (1 + odds + floor_odds)
    score, information = 1 - 2 * mass, (2 * mass * (1 - mass) + 1 / 3) / 2  # mean of observed and Fisher information
    scores = [score, 1 + score * slope_term, -2 * floor_mass]
    return np.array([scores, [information, 1 + information * slope_term**2, 2 * floor_mass * (1 - floor_mass)]])


def get_window(prediction):
    """Return a mask of the cells that are trained: the blocks of LANE_COUNT cells that contain a valid bid."""
    return np.isin(
        CELLS // LANE_COUNT, CELLS[(prediction.min_price <= PRICES) & (prediction.value >= PRICES)] // LANE_COUNT
    )


def update_curves_from_result(prediction, cell, score, information):
    window = get_window(prediction) & (
        abs(CELLS // LANE_COUNT - cell // LANE_COUNT) <= int(REFERENCE_CONSTANTS.kernel_blocks)
    )
    distance = abs(LOG_PRICES - LOG_PRICES[cell]) + REFERENCE_CONSTANTS.log_odds_distance * abs(
        prediction.log_odds - prediction.log_odds[cell]
    )
    for term, prior in prediction.curves.items():
        relative_variance = max(1 - term.variance_reduction[cell], 1e-6)
        kernel = np.where(
            distance,
            REFERENCE_CONSTANTS.neighbour_weight
            / (1 + REFERENCE_CONSTANTS.sharpness * distance / relative_variance**0.5) ** 2,
            1,
        )
        covariance = window * kernel * np.minimum(1 - term.variance_reduction, relative_variance)
        term.curve += prior * covariance * score
        reduction = np.minimum(
            term.variance_reduction + prior * covariance**2 * information * REFERENCE_CONSTANTS.result_information, 1
        )
        term.variance_reduction = np.maximum(reduction - window * REFERENCE_CONSTANTS.curve_drift, 0)


def update_curves_from_min_to_win(prediction, min_to_win, variance, weight):
    window, probabilities = get_window(prediction), expit(prediction.log_odds)
    errors = (np.maximum(PRICES, prediction.min_price) >= min_to_win) - probabilities
    informations = probabilities * (1 - probabilities)
    for term, prior in prediction.curves.items():
        gains = window * prior * (1 - term.variance_reduction) * weight / (1 + informations * variance * weight)
        term.curve += gains * errors - window * 1e-5 * term.curve
        increase = gains * (1 - term.variance_reduction) * informations * REFERENCE_CONSTANTS.min_to_win_information
        term.variance_reduction = np.clip(
            term.variance_reduction + increase - window * REFERENCE_CONSTANTS.curve_drift, 0, 1
        )
