"""Estimate wins, spend and surplus, with 95% intervals, for bids whose result the log does not determine.

If a random sample of rows has market prices, the estimate extrapolates from those rows. Otherwise it needs randomised
logged bids. Auctions are stratified by the position of the policy's bid. In each stratum the win rate is a function of
the distance log(logged bid / policy's bid), observed in cells, and Gaussian process regression predicts it at distance
0. The model allows a discontinuity at 0, because policies target the prices at which competitors' bids cluster, and is
averaged over several priors.

Each auction has one weight per metric: 1 for wins, the bid for spend, and value minus bid for surplus. The numeric
settings in this module are tuned values.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidshade.backtest.estimation.aggregates import REPLAY_AGGREGATES, accumulate_auctions
from bidshade.backtest.estimation.observations import ReplayedBatch
from bidshade.backtest.estimation.randomization import LogRandomization
from bidshade.core.jit import compile_cached, kernel
from bidshade.core.statistics import Z_95, divide_or_nan
from bidshade.logs.batch import FloatArray

ESTIMATED_FIELDS = ("win_count", "cost_sum", "surplus_sum")
_UNDECIDED_FIELDS = ("undecided_count", "undecided_cost_sum", "undecided_surplus_sum")
# Edges of the distance cells. A stratum has a cell between each pair of edges, and a last one for default bids.
_DISTANCE_EDGES = np.array([-0.8, -0.55, -0.35, -0.2, -0.1, -0.04, 0, 0.04, 0.1, 0.2, 0.35, 0.55, 0.8, 1.2])
_CELLS_PER_STRATUM = len(_DISTANCE_EDGES)
_DEFAULT_BID_CELL = _CELLS_PER_STRATUM - 1
# A stratum is a kind and a bin of log(policy's bid / reference price).
_MIN_LOG_RATIO, _RATIO_BIN_WIDTH, _RATIO_BIN_COUNT = -3.9, 0.15, 36
# 18 kinds: 3 ranges of value / reference price, 3 ranges of bid / floor, and whether the value is only a few ticks.
_STRATUM_COUNT = 18 * _RATIO_BIN_COUNT
_COARSE_VALUE_TICKS = 30
# In log ratio, beyond the range of the random bids. Bids further out contribute only their hard bounds.
_MAX_EXTRAPOLATION_BELOW, _MAX_EXTRAPOLATION_ABOVE = 0.7, 0.2
_MIN_PRICED_COUNT = 20
_MAX_RELATIVE_INTERVAL_WIDTH = 1.2  # the width of the surplus interval, divided by its estimate
_MAX_CELL_COUNT = 1_000  # bounds the size of the linear systems
_INTERVAL_Z_SCORE = 2.3  # above 1.96, because strata are not quite homogeneous
_RBF_KERNEL_PRIORS = (0.08, 0.4), (0.15, 0.28), (0.25, 0.14)  # (amplitude, length scale) of the win curve
_DISCONTINUITY_PRIORS = (0.01, 0.025), (0.06, 0.06), (0.25, 0.15)  # (mean, standard deviation) of its jump at 0


class CounterfactualEstimator:
    """Accumulates the statistics of one replay. The first axis of the moment arrays follows ESTIMATED_FIELDS."""

    def __init__(self, randomization: LogRandomization, tick: float) -> None:
        self._randomization, self._tick = randomization, tick
        # Index 1 for auctions that the random bids cover, and 0 for the others.
        self._aggregates = np.zeros(2, REPLAY_AGGREGATES)
        # With w for an auction's weight, the sums of: w, w^2.
        self._stratum_weights = np.zeros((3, _STRATUM_COUNT, 2))
        # Sums of: w, w^2, w * won, w * distance. Here w includes the inverse propensity.
        self._cell_moments = np.zeros((3, _STRATUM_COUNT * _CELLS_PER_STRATUM, 4))
        # Sums over priced rows of: w, w^2, w * won, w^2 * won. Then the sum of w^2 over unpriced rows.
        self._priced_moments = np.zeros((3, 5))

    def add_batch(self, replayed: ReplayedBatch) -> None:
        start, batch, auctions, observations = replayed
        randomization, rows = self._randomization, auctions.rows
        references = randomization.get_reference_prices(np.array(rows["value"]), batch.current_bid)
        is_default = randomization.is_default_bid(observations["logged_bid"], references, rows["floor"], self._tick)
        weights, covered = np.ones(len(rows)), rows["shaded"] & (observations["logged_bid"] > 0)
        if randomization.has_propensities and batch.explore_chance is not None:
            weights = np.nan_to_num(divide_or_nan(1.0, batch.explore_chance))
            covered &= (weights > 0) | randomization.covers_unmarked_rows
        with np.errstate(divide="ignore", invalid="ignore"):
            log_ratios = np.log(rows["price"] / references)
        covered &= log_ratios > randomization.min_log_ratio - _MAX_EXTRAPOLATION_BELOW
        covered &= log_ratios < randomization.max_log_ratio + _MAX_EXTRAPOLATION_ABOVE
        accumulate_auctions(self._aggregates, covered.astype(np.int64), *replayed.policy_scoring_inputs)
        dither = np.random.default_rng(start).random(len(rows))
        _accumulate_priced_moments(self._priced_moments, rows, observations)
        if not randomization.rejection_reason:
            _accumulate_cell_moments(
                self._stratum_weights, self._cell_moments, rows, observations, covered, log_ratios, is_default, weights,
                dither, self._tick,
            )  # fmt: skip

    def compute_estimate(self) -> NDArray[np.float64] | None:
        """Return a row of (estimate, low, high) per entry of ESTIMATED_FIELDS, or None if the data is insufficient."""
        decided, undecided = (
            np.array([self._aggregates[name] for name in names]) for names in (ESTIMATED_FIELDS, _UNDECIDED_FIELDS)
        )
        if self._randomization.has_random_price_sample and self._priced_moments[0, 0] >= _MIN_PRICED_COUNT:
            estimate = decided.sum(axis=1)[:, None] + [
                *map(_estimate_from_prices, self._priced_moments, undecided.sum(axis=1))
            ]
        elif self._randomization.rejection_reason or not self._cell_moments[0, :, 0].any():
            return None
        else:
            estimate = np.array([*map(_estimate_from_random_bids, self._stratum_weights, self._cell_moments)])
            estimate = (
                np.clip(estimate, decided[:, 1:], (decided + undecided)[:, 1:])
                + decided[:, :1]
                + undecided[:, :1] * [0.5, 0, 1]
            )
        return estimate if estimate[2, 2] - estimate[2, 1] <= _MAX_RELATIVE_INTERVAL_WIDTH * estimate[2, 0] else None


@kernel
def _get_metric_weight(metric: int, row: Any) -> float:
    return 1.0 if metric == 0 else row.price if metric == 1 else row.value - row.price


@compile_cached
def _accumulate_priced_moments(moments: Any, rows: Any, observations: Any) -> None:
    """Add to `moments` the bids whose result does not follow from the logged bid's result."""
    for index in range(len(rows)):
        row, observed = rows[index], observations[index]
        if row.price and (row.price < observed.logged_bid if observed.logged_won else row.price > observed.logged_bid):
            won = (row.price >= observed.min_to_win_high) * observed.serve_rate
            for metric in range(3):
                weight = _get_metric_weight(metric, row)
                if observed.min_to_win_low == observed.min_to_win_high:
                    for column, term in enumerate((1.0, weight, won, won * weight)):
                        moments[metric, column] += weight * term
                else:
                    moments[metric, 4] += weight * weight


@compile_cached
def _accumulate_cell_moments(
    stratum_weights: Any, cells: Any, rows: Any, observations: Any, covered: Any, log_ratios: Any, is_default: Any,
    weights: Any, dither: Any, tick: float,
) -> None:  # fmt: skip
    """Add each covered auction to its stratum, and its logged result to the cell for its distance."""
    for index in range(len(rows)):
        if not covered[index]:
            continue
        row, logged_bid = rows[index], observations[index].logged_bid
        value_ratio, floor_ratio = row.value / row.price * math.exp(log_ratios[index]), row.price / max(row.floor, tick)
        at_floor = row.price < max(row.floor, tick) + tick * 0.999
        kind = (value_ratio > 1.03) + (value_ratio > 1.3) + 3 * (0 if at_floor else 1 + (floor_ratio > 1.4))
        kind += 9 * (row.value < _COARSE_VALUE_TICKS * tick)
        ratio_bin = int((log_ratios[index] - _MIN_LOG_RATIO) / _RATIO_BIN_WIDTH)
        stratum = kind * _RATIO_BIN_COUNT + min(max(ratio_bin, 0), _RATIO_BIN_COUNT - 1)
        # A logged bid represents any price up to the next tick.
        distance = math.log((logged_bid + dither[index] * tick) / row.price)
        cell, inverse_propensity = _DEFAULT_BID_CELL, 1.0
        if not is_default[index]:
            cell, inverse_propensity = -1, weights[index]
            for edge in _DISTANCE_EDGES:
                cell += distance >= edge - 1e-9
            # Whether a bid is clipped to the floor or the value depends on the auction, so clipped bids are not random.
            is_clipped = logged_bid < row.floor + tick * 0.999 or logged_bid > row.value - tick
            if cell == _DEFAULT_BID_CELL or (is_clipped and abs(logged_bid - row.price) > tick / 2):
                cell = -1
        for metric in range(3):
            weight = _get_metric_weight(metric, row)
            stratum_weights[metric, stratum, 0] += weight
            stratum_weights[metric, stratum, 1] += weight * weight
            weight *= inverse_propensity
            if cell >= 0:
                for column, term in enumerate((1.0, weight, 1.0 * observations[index].logged_won, distance)):
                    cells[metric, stratum * _CELLS_PER_STRATUM + cell, column] += weight * term


def _estimate_from_prices(moments: NDArray[np.float64], undecided_weight: float) -> NDArray[np.float64]:
    """Return (estimate, low, high) of the part of `undecided_weight` that wins, from the priced rows' win rate."""
    weight, squares, won, won_squares, unpriced_squares = moments
    if not weight:
        return np.array([0.5, 0, 1]) * undecided_weight
    rate = won / weight
    # Add the variance of one more win and loss, so the interval is not empty if the sample lacks wins or losses.
    variance = won_squares * (1 - 2 * rate) + rate**2 * squares + (squares / weight) ** 2
    error = math.sqrt(variance * (undecided_weight**2 / weight**2 + unpriced_squares / squares))
    return np.clip(rate * undecided_weight + Z_95 * error * np.array([0, -1, 1]), 0, undecided_weight)


def _estimate_from_random_bids(stratum_weights: NDArray[np.float64], cells: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return (estimate, low, high) of one metric over the covered auctions, by Gaussian process regression."""
    strata = np.flatnonzero(stratum_weights[:, 0])
    cell_ids = np.flatnonzero(cells[:, 0])
    cell_ids = cell_ids[np.abs(cells[cell_ids, 3] / cells[cell_ids, 0]) <= _DISTANCE_EDGES[-1]]
    cell_ids = cell_ids[
        np.argsort(-stratum_weights[cell_ids // _CELLS_PER_STRATUM, 0], kind="stable")[:_MAX_CELL_COUNT]
    ]
    weight, squares, won, distance = cells[cell_ids].T
    totals, rate = stratum_weights[strata, 0], won.sum() / weight.sum() if len(cell_ids) else 0.5
    # If few wins are served, all win rates and their differences are small, so scale the priors down.
    scale = min(max(2.5 * rate, 0.02), 1.0)
    observed, distance, count = won / weight, distance / weight, len(cell_ids)
    points = np.concatenate([cell_ids // _CELLS_PER_STRATUM, strata]), np.concatenate([distance, np.zeros(len(strata))])
    min_noise = (np.where(cell_ids % _CELLS_PER_STRATUM == _DEFAULT_BID_CELL, 0.03, 0.005) * scale) ** 2
    rates, fits = np.full(count, rate), []
    for prior, jump in _generate_priors(*points):
        prior, expected = prior * scale**2, rate - jump * scale * (distance < 0)
        noise = np.maximum(rates * (1 - rates), 0.08 * scale) * squares / weight**2 + min_noise
        covariance, cross = prior[:count, :count] + np.diag(noise), prior[:count, count:] @ totals
        residual_weights, cross_weights = np.linalg.solve(covariance, np.transpose([observed - expected, cross])).T
        log_likelihood = -((observed - expected) @ residual_weights + np.linalg.slogdet(covariance)[1]) / 2
        variance = totals @ prior[count:, count:] @ totals - cross @ cross_weights
        fits.append((log_likelihood, rate * totals.sum() + cross @ residual_weights, variance))
        if len(fits) == 1:  # the first fit only provides the win rates that set each cell's noise variance
            rates = expected + prior[:count, :count] @ residual_weights
    log_likelihoods, means, variances = np.transpose(fits[1:])
    likelihoods = np.exp(log_likelihoods - log_likelihoods.max())
    mean = np.average(means, weights=likelihoods)
    variance = np.average(variances + (means - mean) ** 2, weights=likelihoods)
    variance += rate * (1 - rate) * stratum_weights[:, 1].sum()  # the Bernoulli variance of the auctions' own results
    return mean + _INTERVAL_Z_SCORE * math.sqrt(variance) * np.array([0, -1, 1])


def _generate_priors(strata: NDArray[np.int64], distances: FloatArray) -> Iterator[tuple[FloatArray, float]]:
    """Yield (covariance, mean jump) for a pilot fit, then for each prior.

    A covariance is that of a curve common to all strata, plus deviations that are correlated between similar strata.
    """

    def compute_rbf(points: NDArray[Any], length: float) -> FloatArray:
        return np.exp(-0.5 * (np.subtract.outer(points, points) / length) ** 2)

    kinds, ratio_bins = np.divmod(strata, _RATIO_BIN_COUNT)
    neighbours = compute_rbf(ratio_bins * _RATIO_BIN_WIDTH, 0.7) * (1 + np.equal.outer(kinds, kinds)) / 2
    linear = np.outer(distances, distances)
    brownian = np.minimum.outer(np.abs(distances), np.abs(distances)) * (linear > 0)  # independent on each side of 0
    base = 0.5**2 + 0.7**2 * linear + 0.04**2 * brownian + neighbours * (0.3**2 + 0.3**2 * linear)
    base += 0.05**2 * np.equal.outer(strata, strata)
    jumps = np.outer(distances < 0, distances < 0) * (1 + neighbours)
    pilot_prior = _RBF_KERNEL_PRIORS[1], _DISCONTINUITY_PRIORS[1]
    for (amplitude, length), (jump_mean, jump_sd) in (pilot_prior, *product(_RBF_KERNEL_PRIORS, _DISCONTINUITY_PRIORS)):
        yield (
            base + amplitude**2 * compute_rbf(distances, length) * (1 + neighbours / 2) + jump_sd**2 * jumps,
            jump_mean,
        )
