"""Detect whether a log's bids or market prices are a random sample, as a counterfactual estimate requires.

A bid that depends on the placement, or on anything else that predicts the price, is confounded with its result. So
unless the log marks its random bids with `explore_chance`, they must have the distribution of deliberate exploration,
and be independent of every logged column. The thresholds in this module are tuned values.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from bidshade.logs.batch import FloatArray
from bidshade.logs.log import Log

_MAX_SAMPLE_ROWS, _MIN_RANDOM_BID_COUNT = 400_000, 200
_MIN_REFERENCE_TICKS = 30  # below this reference price, rounding to a tick hides the bid's ratio
_MIN_DEFAULT_BID_FRACTION, _DOMINANT_DEFAULT_FRACTION, _RATIO_BIN_WIDTH = 0.3, 0.7, 0.005
_MAX_KOLMOGOROV_DISTANCE, _NEAR_BID_PRICE_RATIO = 0.06, 2.0
# A dependence must exceed this many standard errors, and explain this fraction of the variance.
_DEPENDENCE_Z_THRESHOLD, _MIN_EXPLAINED_VARIANCE = 4.0, 0.002

TOO_FEW_RANDOM_BIDS_REASON = "too few of its bids were made at random"


class LogRandomization(NamedTuple):
    """How a log's bids were randomised. A bid's ratio is the bid divided by its reference price."""

    rejection_reason: str | None = None  # why the bids cannot support an estimate; None if they can
    has_random_price_sample: bool = False  # whether the rows with a market price appear to be a random sample
    has_propensities: bool = False  # whether any row has a positive `explore_chance`
    covers_unmarked_rows: bool = True  # whether rows without `explore_chance` could also have been randomised
    is_relative_to_current_bid: bool = False  # whether the reference price is the current bid, not the value
    default_ratio: float = math.nan  # the constant ratio of the non-random bids, if there is one
    min_log_ratio: float = 0.0  # the 1st and 99th percentiles of the random bids' log ratios
    max_log_ratio: float = 0.0

    def get_reference_prices(self, value: FloatArray, current_bid: FloatArray | None) -> FloatArray:
        if self.is_relative_to_current_bid and current_bid is not None:
            return np.where(current_bid > 0, current_bid, value)
        return value

    def is_default_bid(
        self, bid: FloatArray, reference: FloatArray, floor: FloatArray, tick: float
    ) -> NDArray[np.bool_]:
        """Return a mask of the bids that equal the buyer's non-random bid, allowing for rounding."""
        if self.is_relative_to_current_bid:
            return np.abs(bid - reference) <= 1e-6 * reference
        default = reference * self.default_ratio  # a bidder may or may not raise this to the floor
        return np.minimum(abs(bid - default), abs(bid - np.maximum(default, floor))) <= 1.01 * tick + 0.002 * reference


def detect_randomization(log: Log, tick: float) -> LogRandomization:
    """Test a sample of `log` for randomised bids and for randomly reported market prices."""
    columns, categories = _sample_columns(log)
    value, floor, bid, propensity = (columns[name] for name in ("value", "floor", "bid", "explore_chance"))
    categories |= {"value": _compute_decile_indices(value), "time": np.arange(len(value)) * 20 // len(value)}
    categories["floor"] = _compute_decile_indices(floor)
    is_priced = ~np.isnan(columns["market_price"])
    has_bid = (bid > 0) & (value > 0)
    outcomes = {"result": columns["won"] + 2 * has_bid}
    is_marked = bool((propensity > 0).any())
    result = LogRandomization(
        has_random_price_sample=_has_prices_far_from_bids(columns["market_price"], bid)
        and not _find_dependent_feature(is_priced, categories | outcomes),
        has_propensities=is_marked,
        is_relative_to_current_bid=bool(np.mean(np.isclose(bid, columns["current_bid"])) > _MIN_DEFAULT_BID_FRACTION)
        or (is_marked and "current_bid" in log.columns),
    )
    reference = result.get_reference_prices(value, columns["current_bid"])
    is_usable = has_bid & (reference >= _MIN_REFERENCE_TICKS * tick)
    if not result.is_relative_to_current_bid and is_usable.any():
        default_ratio = _estimate_default_ratio(bid[is_usable], value[is_usable], floor[is_usable], tick)
        result = result._replace(default_ratio=default_ratio)
    is_default = result.is_default_bid(bid, reference, floor, tick)
    is_random = is_usable & ~is_default & ((propensity > 0) | (not is_marked))
    if is_random.sum() < _MIN_RANDOM_BID_COUNT:
        return result._replace(rejection_reason=TOO_FEW_RANDOM_BIDS_REASON)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio, min_ratio, max_ratio = (np.log(price / reference) for price in (bid + tick / 2, floor + tick, value))
    min_log_ratio, max_log_ratio = np.quantile(ratio[is_random], (0.01, 0.99))
    result = result._replace(min_log_ratio=float(min_log_ratio), max_log_ratio=float(max_log_ratio))
    if is_marked:
        return result._replace(
            covers_unmarked_rows=bool(np.mean(is_default[propensity > 0]) < _MIN_DEFAULT_BID_FRACTION)
        )
    # Bids are clipped to the floor and the value, so test only a range of ratios that most auctions do not clip.
    low, high = np.quantile(min_ratio[is_random], 0.7), np.quantile(max_ratio[is_random], 0.3)
    unclipped = is_random & (min_ratio <= low) & (max_ratio >= high) & (ratio > low + 0.02) & (ratio < high - 0.02)
    if unclipped.sum() < _MIN_RANDOM_BID_COUNT / 2:
        return result._replace(rejection_reason=TOO_FEW_RANDOM_BIDS_REASON)
    # Bids from a model with unlogged features pass the tests below, but they are neither rare nor uniform.
    is_uniform = _is_uniform(ratio[unclipped]) or _is_uniform(np.exp(ratio[unclipped]))
    if np.mean(is_default[is_usable]) < _DOMINANT_DEFAULT_FRACTION and not is_uniform:
        return result._replace(rejection_reason="its bids vary like a model's, and nothing shows that they were random")
    ranks = _compute_percentile_ranks(ratio[unclipped])
    predictors = {name: column[unclipped] for name, column in categories.items()}
    predictors["previous bid"] = _compute_decile_indices(np.roll(ranks, 1))
    # A random bid is easier to distinguish from the default bid where the floor is low.
    low_floor = is_usable & (min_ratio <= low)
    cause = _find_dependent_feature(ranks, predictors) or _find_dependent_feature(
        is_random[low_floor], {name: column[low_floor] for name, column in categories.items()}, 0.01
    )
    if cause:
        return result._replace(rejection_reason=f"its bids depend on the {cause}, so they are not a random sample")
    won = columns["won"][unclipped]
    if not won.std() or np.corrcoef(ranks, won)[0, 1] * math.sqrt(len(won)) < 2:
        return result._replace(
            rejection_reason="its higher bids do not win more often, so they seem to track the price"
        )
    return result


def _sample_columns(log: Log) -> tuple[dict[str, FloatArray], dict[str, NDArray[Any]]]:
    """Return about _MAX_SAMPLE_ROWS evenly spaced rows at most: numeric columns, and codes of categorical columns."""
    step = -(-log.rows // _MAX_SAMPLE_ROWS)
    names = ("value", "floor", "bid", "won", "market_price", "current_bid", "explore_chance")
    numeric: dict[str, list[FloatArray]] = {name: [] for name in names}
    categorical: defaultdict[str, list[pa.Array]] = defaultdict(list)
    for batch in log.batches():
        rows = np.arange(0, len(batch), step)
        for name in names:
            column, default = getattr(batch, name), 0.0 if name == "floor" else np.nan
            numeric[name].append(np.full(len(rows), default) if column is None else column[rows])
        for name, column in ({"placement": batch.placement, "campaign": batch.campaign} | batch.features).items():
            if column is not None:
                categorical[name].append(column.take(rows))
    return {name: np.concatenate(chunks) for name, chunks in numeric.items()}, {
        name: pa.concat_arrays(chunks).dictionary_encode(null_encoding="encode").indices.to_numpy()
        for name, chunks in categorical.items()
    }


def _estimate_default_ratio(bid: FloatArray, value: FloatArray, floor: FloatArray, tick: float) -> float:
    """Return the most common ratio of bid to value, or NaN if too few bids have it."""
    ratios = ((bid + tick / 2) / value)[bid > floor + tick]
    if not len(ratios):
        return math.nan
    bins, counts = np.unique(np.round(ratios / _RATIO_BIN_WIDTH), return_counts=True)
    modal_ratios = ratios[np.abs(ratios / _RATIO_BIN_WIDTH - bins[counts.argmax()]) <= 3]
    return float(np.median(modal_ratios)) if len(modal_ratios) > _MIN_DEFAULT_BID_FRACTION * len(ratios) else math.nan


def _is_uniform(values: FloatArray) -> bool:
    """Return whether `values` are approximately uniform, by the Kolmogorov-Smirnov distance."""
    low, high = np.quantile(values, (0.002, 0.998))
    distance = np.abs(np.sort(values) - np.linspace(low, high, len(values))).max() / max(high - low, 1e-9)
    return bool(distance < _MAX_KOLMOGOROV_DISTANCE + 1.4 / math.sqrt(len(values)))


def _has_prices_far_from_bids(prices: FloatArray, bids: FloatArray) -> bool:
    """Return whether over 1% of prices are far from the bid. If not, only near misses may have been reported."""
    ratios = (prices / np.where(bids > 0, bids, np.nan))[~np.isnan(prices)]
    return bool(len(ratios) and np.mean((ratios > 1 / _NEAR_BID_PRICE_RATIO) & (ratios < _NEAR_BID_PRICE_RATIO)) < 0.99)


def _compute_percentile_ranks(values: FloatArray) -> FloatArray:
    return np.searchsorted(np.sort(values), values) / len(values)


def _compute_decile_indices(values: FloatArray) -> NDArray[np.int64]:
    return (_compute_percentile_ranks(values) * 10).astype(np.int64)


def _find_dependent_feature(
    values: NDArray[Any], categories: Mapping[str, NDArray[Any]], min_explained: float = _MIN_EXPLAINED_VARIANCE
) -> str | None:
    """Return the first name in `categories` whose groups differ in the mean of `values`, by analysis of variance."""
    if not (variance := values.var()):
        return None
    deviations = values - values.mean()
    kurtosis = np.mean(deviations**4) / variance**2 - 3
    for name, column in categories.items():
        _, groups, sizes = np.unique(column, return_inverse=True, return_counts=True)
        excess = (np.bincount(groups, deviations) ** 2 / sizes).sum() / variance - (len(sizes) - 1)
        standard_error = math.sqrt(2 * len(sizes) + max(kurtosis, 0) * (1 / sizes).sum())
        if excess > _DEPENDENCE_Z_THRESHOLD * standard_error + 10 and excess > min_explained * len(values):
            return name
    return None
