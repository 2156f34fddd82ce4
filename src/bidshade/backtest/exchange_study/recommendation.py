"""Recommend an exchange, with the posterior probability that it is the target exchange."""

import math
from dataclasses import dataclass, replace

import numpy as np

from bidshade.backtest.exchange_study.exchange_table import ExchangeTable, find_target_exchange
from bidshade.routing.arm_statistics import FloatArray

CONFIDENCE_THRESHOLD = 0.95
_POSTERIOR_SAMPLE_COUNT = 4000
_SAMPLE_SIZE_FACTORS = 2.0 ** np.arange(-5, 20, 0.25)  # multiples of the log's size, in steps of 19%
# Candidate strengths of the Beta prior, in clicks. CTRs then vary between exchanges by 100% down to 18%.
_PRIOR_CLICK_COUNTS = np.array([1.0, 2, 4, 8, 16, 32])[:, None]


@dataclass(frozen=True)
class Recommendation:
    """The exchange to buy on for one `alpha`.

    Attributes
    ----------
    alpha : float
        Fraction of the highest CTR that may be given up for a lower price.
    exchange : str
        The recommended exchange.
    best_ctr_exchange : str or None
        The exchange with the highest CTR. None if there are no clicks.
    ctr_given_up, cost_saved : float
        Relative reductions in CTR and CPM against `best_ctr_exchange`.
    confidence, confidence_among_all : float or None
        Posterior probability that `exchange` is the target, among the exchanges not in `too_little_data` and among
        all exchanges. None for a table without counts.
    too_few_clicks : bool
        Whether there are no clicks, or `confidence` is below CONFIDENCE_THRESHOLD.
    more_impressions : int or None
        Additional impressions, distributed as in the log, that would identify the target with that probability.
        None if none are needed, or if about a million times the log would not suffice.
    too_little_data : tuple of str
        Exchanges that were excluded because their CTR cannot be estimated.
    """

    alpha: float
    exchange: str
    best_ctr_exchange: str | None
    ctr_given_up: float
    cost_saved: float
    confidence: float | None = None
    too_few_clicks: bool = False
    more_impressions: int | None = None
    too_little_data: tuple[str, ...] = ()
    confidence_among_all: float | None = None


def recommend_exchange(table: ExchangeTable, alpha: float, seed: int = 0) -> Recommendation:
    """Recommend the most probable target exchange. For a table without counts, the CTRs are taken as exact."""
    ctr, cpm = np.array(table.ctr), np.array(table.cpm)
    if not ctr.any():
        return Recommendation(alpha, table.names[int(cpm.argmin())], None, 0.0, 0.0, too_few_clicks=True)
    if table.impressions is None:
        target_index, best_index = (int(find_target_exchange(ctr, cpm, tolerance)) for tolerance in (alpha, 0.0))
        return _create_recommendation(table, alpha, target_index, best_index)
    rng = np.random.default_rng(seed)
    impressions, clicks = np.array(table.impressions, float), np.array(table.clicks, float)
    eligible = np.flatnonzero(table.has_enough_data)
    ctr_samples = _sample_posterior_ctrs(impressions, clicks, rng)
    targets = eligible[find_target_exchange(ctr_samples[:, eligible], cpm[eligible], alpha)]
    target_index, best_index = (
        int(np.bincount(targets).argmax()),
        int(eligible[ctr_samples[:, eligible].mean(axis=0).argmax()]),
    )
    confidence, more_impressions = float(np.mean(targets == target_index)), None
    for factor in _SAMPLE_SIZE_FACTORS if confidence < CONFIDENCE_THRESHOLD else ():
        extra_counts = np.ceil(np.minimum(impressions * factor, 1e18)).astype(np.int64)[eligible]
        estimates = (clicks[eligible] + rng.binomial(extra_counts, ctr_samples[:, eligible])) / (
            impressions[eligible] + extra_counts
        )
        if np.mean(eligible[find_target_exchange(estimates, cpm[eligible], alpha)] == targets) >= CONFIDENCE_THRESHOLD:
            more_impressions = int(float(f"{extra_counts.sum(dtype=float):.2g}"))
            break
    return replace(
        _create_recommendation(table, alpha, target_index, best_index),
        confidence=confidence,
        too_few_clicks=confidence < CONFIDENCE_THRESHOLD,
        more_impressions=more_impressions,
        too_little_data=tuple(name for index, name in enumerate(table.names) if index not in eligible),
        confidence_among_all=float(np.mean(find_target_exchange(ctr_samples, cpm, alpha) == target_index)),
    )


def _create_recommendation(table: ExchangeTable, alpha: float, target: int, best: int) -> Recommendation:
    ctr_given_up, cost_saved = (
        1 - column[target] / column[best] if column[best] else 0.0 for column in (table.ctr, table.cpm)
    )
    return Recommendation(alpha, table.names[target], table.names[best], ctr_given_up, cost_saved)


def _sample_posterior_ctrs(impressions: FloatArray, clicks: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Sample CTRs (samples by exchanges) from a beta-binomial model, averaged over _PRIOR_CLICK_COUNTS."""
    prior_a = _PRIOR_CLICK_COUNTS
    weights = impressions / (impressions + prior_a * impressions.sum() / clicks.sum())
    prior_mean = np.minimum((weights * clicks / impressions).sum(axis=1) / weights.sum(axis=1), 0.999)[:, None]
    prior_b = prior_a * (1 - prior_mean) / prior_mean
    log_gamma = np.vectorize(math.lgamma)

    def compute_log_beta(a: FloatArray, b: FloatArray) -> FloatArray:
        return log_gamma(a) + log_gamma(b) - log_gamma(a + b)

    log_likelihoods = (
        compute_log_beta(prior_a + clicks, prior_b + impressions - clicks) - compute_log_beta(prior_a, prior_b)
    ).sum(axis=1)
    likelihoods = np.exp(log_likelihoods - log_likelihoods.max())
    prior_indices = rng.choice(len(log_likelihoods), _POSTERIOR_SAMPLE_COUNT, p=likelihoods / likelihoods.sum())
    return rng.beta(prior_a[prior_indices] + clicks, prior_b[prior_indices] + impressions - clicks)
