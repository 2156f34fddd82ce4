"""Means, confidence intervals and return metrics, shared by backtests and the service.

An Estimate holds scalars or arrays. NaN marks a metric or standard error for which there is too little data.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist, fmean, stdev
from typing import Any, NamedTuple

import numpy as np

Z_95 = NormalDist().inv_cdf(0.975)
MIN_SAMPLE_SIZE = 30  # the usual rule of thumb for a normal approximation
_MIXTURE_SAMPLE_SIZE = 300  # anytime intervals are tightest at about ten times this sample size

Interval = tuple[float, float]


class Estimate(NamedTuple):
    """A mean and its standard error."""

    mean: Any
    standard_error: Any = math.nan

    @property
    def mean_or_none(self) -> float | None:
        return None if math.isnan(self.mean) else float(self.mean)

    def get_interval(self, z: float = Z_95) -> Interval | None:
        low, high = float(self.mean - z * self.standard_error), float(self.mean + z * self.standard_error)
        return None if math.isnan(low) else (low, high)

    def scale_by(self, factor: Any) -> "Estimate":
        return Estimate(self.mean * factor, self.standard_error * factor)


def divide_or_nan(numerator: Any, denominator: Any) -> Any:
    """Return `numerator / denominator`, with NaN where `denominator` is 0."""
    if type(denominator) in (int, float):  # NumPy is slow on scalars, and the service calls this while bids are queued
        return numerator / denominator if denominator else numerator * math.nan
    return numerator / np.where(denominator == 0, math.nan, denominator)


def estimate_mean(count: Any, total: Any, squares: Any = math.nan) -> Estimate:
    """Estimate a mean from a count, a sum and a sum of squares. The standard error is NaN below MIN_SAMPLE_SIZE."""
    mean = divide_or_nan(total, count)
    variance = np.maximum(divide_or_nan(squares, count) - mean * mean, 0)
    return Estimate(mean, np.sqrt(variance / np.where(count >= MIN_SAMPLE_SIZE, count - 1, math.nan)))


def compute_anytime_z(count: float, alpha: float = 0.05) -> float:
    """Return the z multiplier of an interval that is valid at all sample sizes at once, with error rate `alpha`.

    This is the asymptotic confidence sequence of Waudby-Smith et al., arXiv:2103.06476. It is about 3 to 4, where a
    fixed-sample 95% interval uses 1.96.
    """
    relative_size = max(count, 1.0) / _MIXTURE_SAMPLE_SIZE
    return math.sqrt((1 + 1 / relative_size) * (math.log1p(relative_size) - 2 * math.log(alpha)))


def compute_wilson_interval(successes: float, count: float, z: float = Z_95) -> Interval | None:
    """Return the Wilson score interval of a proportion, or None if `count` is 0."""
    if not count:
        return None
    successes = min(successes, count)
    centre, half_width = successes + z**2 / 2, z * math.sqrt(successes * (count - successes) / count + z**2 / 4)
    return (centre - half_width) / (count + z**2), (centre + half_width) / (count + z**2)


def compute_t_interval(sample: Sequence[float]) -> Interval:
    """Return the 95% Student's t interval for the mean of `sample`, which needs at least two values."""
    dof = len(sample) - 1
    # The quantile comes from a table where the Cornish-Fisher series is off by more than 0.5%.
    series = Z_95 + (Z_95**3 + Z_95) / (4 * dof) + (5 * Z_95**5 + 16 * Z_95**3 + 3 * Z_95) / (96 * dof**2)
    t_quantile = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571}.get(dof, series)
    margin = t_quantile * stdev(sample) / math.sqrt(len(sample))
    return fmean(sample) - margin, fmean(sample) + margin


def compute_poisson_interval(count: Any, z: float = Z_95) -> tuple[Any, Any]:
    """Return the interval for the mean of a Poisson `count`, by the Wilson-Hilferty approximation."""
    low = count * np.maximum(1 - divide_or_nan(1 / 9, count) - divide_or_nan(z / 3, np.sqrt(count)), 0) ** 3
    return np.where(count == 0, 0.0, low), (count + 1) * (1 - 1 / (9 * (count + 1)) + z / (3 * np.sqrt(count + 1))) ** 3


def compute_return_metrics(
    auctions: Any,
    spend: Any,
    value: Any,
    value_squared: Any,
    expected_clicks: Any,
    clicks: Any,
    conversions: Any,
    z: float = Z_95,
) -> dict[str, tuple[Any, Any, Any]]:
    """Return `(estimate, low, high)` for each return-on-spend metric. Cost intervals treat `spend` as exact."""
    total_value, nan = estimate_mean(auctions, value, value_squared).scale_by(auctions), value * math.nan
    metrics = {
        "value": (value, value - z * total_value.standard_error, value + z * total_value.standard_error),
        "roas": (divide_or_nan(value, spend), nan, nan),
        "expected_clicks": (expected_clicks, nan, nan),
    }
    for name, count in (("click", clicks), ("conversion", conversions)):
        low, high = compute_poisson_interval(count, z)
        metrics[f"{name}s"] = (count, low, high)
        metrics[f"cost_per_{name}"] = tuple(divide_or_nan(spend, divisor) for divisor in (count, high, low))
    return metrics


def return_metrics_to_dict(metrics: Mapping[str, tuple[Any, Any, Any]]) -> dict[str, Any]:
    """Convert a scalar result of `compute_return_metrics` to a JSON-compatible dict, with None for NaN."""
    estimates = {name: Estimate(estimate).mean_or_none for name, (estimate, _, _) in metrics.items()}
    intervals = {
        name: None if math.isnan(low + high) else (float(low), float(high))
        for name, (_, low, high) in metrics.items()
        if name not in ("expected_clicks", "roas")
    }
    return estimates | {"intervals": intervals}
