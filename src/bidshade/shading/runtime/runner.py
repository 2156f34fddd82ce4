"""Batch preparation and execution on one model, shared by Shader and the backtests."""

import math
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidshade.core.errors import InputError
from bidshade.core.jit import compile_nogil
from bidshade.core.prices import MAX_TICKS, ticks_to_price
from bidshade.core.validation import to_float, validate_integer, validate_positive
from bidshade.shading import inputs
from bidshade.shading.auctions import PreparedAuctions
from bidshade.shading.limits import NO_LIMITS, KernelLimits
from bidshade.shading.policy import Policy, ignore_outcome
from bidshade.shading.registry import POLICIES
from bidshade.shading.runtime.arrays import ModelArrays
from bidshade.shading.runtime.budget_calls import NO_BUDGET
from bidshade.shading.runtime.campaigns import CampaignRegistry
from bidshade.shading.runtime.engine import AUCTION_ROW, PATH_ROW, get_engine

MAX_OFFERS = 64
INCOMPATIBLE_BID_MESSAGE = "cannot learn from a bid made by a shader with other budgets or another tick"
_DEFAULT_ROW = np.zeros(1, AUCTION_ROW)
_DEFAULT_ROW[["min_to_win", "paid", "submitted_price", "current_bid", "time", "win_rate"]] = math.nan
_DEFAULT_ROW[[*KernelLimits._fields, "account_index", "weight", "shaded"]] = (*NO_LIMITS, NO_BUDGET, 1.0, True)


class BatchRunner:
    """A model's arrays together with its compiled engine, its campaigns and the lock that guards them."""

    def __init__(self, name: str, arrays: ModelArrays) -> None:
        self.name, self.arrays, self.engine = name, arrays, get_engine(arrays.policy)
        self.max_price = ticks_to_price(arrays.tick, MAX_TICKS)
        self.campaigns = CampaignRegistry(arrays)
        self.lock = threading.RLock()
        self.path_buffer = np.zeros(MAX_OFFERS, PATH_ROW)  # reused by calls to `engine.estimate_paths`

    def prepare_auctions(
        self,
        values: Any,
        placement: Any = None,
        floor: Any = None,
        features: Mapping[str, Any] | Iterable[str] | None = None,
        *,
        timestamp: Any = None,
        campaign: Any = None,
        win_rate: Any = None,
        auction: Any = None,
        current_bid: Any = None,
        min_bid: Any = None,
        max_bid: Any = None,
        max_shade: Any = None,
    ) -> PreparedAuctions:
        """Validate and encode columns for `run_batch`. A scalar applies to all rows. See `Shader.bid_many`."""
        names = getattr(values, "column_names", getattr(values, "columns", None))
        if names is not None:
            arguments = {"placement": placement, "floor": floor, "timestamp": timestamp, "campaign": campaign}
            arguments |= {"win_rate": win_rate, "auction": auction, "current_bid": current_bid}
            arguments |= {"min_bid": min_bid, "max_bid": max_bid, "max_shade": max_shade}
            return self.prepare_auctions(**inputs.extract_frame_columns(values, list(names), features, arguments))
        tick = self.arrays.tick
        values = inputs.parse_price_column(values, "value", tick)
        row_count = len(values)
        # As words, because NumPy fills a record array one field at a time.
        rows = np.tile(_DEFAULT_ROW.view(np.int64), row_count).view(AUCTION_ROW)
        rows["value"] = values
        for name, limits in inputs.parse_limit_columns(min_bid, max_bid, max_shade, row_count).items():
            rows[name] = limits
        if floor is not None:
            rows["floor"] = inputs.parse_price_column(floor, "floor", tick, row_count, missing=0.0)
        if current_bid is not None:
            rows["current_bid"] = inputs.parse_price_column(
                current_bid, "current_bid", tick, row_count, missing=math.nan
            )
        if timestamp is not None:
            rows["time"] = inputs.parse_timestamp_column(timestamp, row_count)
        if win_rate is not None:
            rows["win_rate"] = inputs.parse_win_rate_column(win_rate, row_count)
            self.validate_win_rate(1.0)  # checks that the policy supports win rates
        if auction is not None:
            rows["shaded"] = inputs.compute_shaded_mask(auction, row_count)
        features = inputs.validate_features(features)
        keys = inputs.compute_key_matrix(placement, features, row_count)
        if "exchange" in features:
            rows["exchange_key"] = keys[:, 1 + 2 * [*features].index("exchange")]
        if campaign is not None and self.campaigns.limits:
            self.campaigns.fill_limit_fields(rows, inputs.parse_category_column(campaign, "campaign", row_count))
        if campaign is not None and self.campaigns.by_name:
            self.campaigns.fill_budget_fields(rows, inputs.parse_category_column(campaign, "campaign", row_count))
            names = inputs.parse_category_column(features.get("exchange"), "exchange", row_count)
            self.campaigns.register_exchanges(names.unique().to_pylist())
        return PreparedAuctions(rows, keys)

    def run_batch(self, auctions: PreparedAuctions, first_bid: int, delay: int) -> None:
        """Bid on the rows from `first_bid` on, and observe each row that has a result `delay` rows later."""
        first_bid, delay = validate_integer(first_bid, "first_bid", 0), validate_integer(delay, "delay", 0)
        self.validate_auctions(auctions)
        with self.lock:
            self.engine.run_batch(self.arrays.address, auctions.rows, auctions.keys, first_bid, delay)

    def predict_win_probabilities(self, auctions: PreparedAuctions, prices: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the win probability of each auction at each CPM price in its row of `prices`."""
        self.require_win_curve()
        if prices.ndim != 2 or len(prices) != len(auctions):
            raise InputError(f"prices must be 2-dimensional with {len(auctions)} rows, got shape {prices.shape}")
        self.validate_auctions(auctions)
        probabilities = np.empty(prices.shape)
        with self.lock:
            self.engine.predict_win_probabilities(
                self.arrays.address, auctions.rows, auctions.keys, np.array(prices, order="C"), probabilities
            )
        return probabilities

    def validate_auctions(self, auctions: PreparedAuctions) -> None:
        """Raise InputError for a price or account index outside this model's range. Kernels do not check bounds."""
        if not _are_rows_in_bounds(auctions.rows, self.max_price, len(self.campaigns.by_name)):
            raise InputError(INCOMPATIBLE_BID_MESSAGE)

    def require_win_curve(self) -> None:
        self._require_support("does not model the win probability", lambda policy: policy.predict_win_probability)

    def validate_win_rate(self, win_rate: float) -> float:
        self._require_support("takes no win_rate", lambda policy: policy.supports_win_rate)
        return validate_positive(win_rate, "win_rate", 1)

    def validate_weight(self, weight: Any) -> float:
        if not inputs.is_valid_weight(number := to_float(weight, "weight")):
            raise inputs.create_weight_error(weight)
        if number != 1 and self.arrays.policy.learn is not ignore_outcome:
            message = f"takes no weight other than 1, got {weight!r}"
            self._require_support(message, lambda policy: policy.supports_weights)
        return number

    def validate_weights(self, column: Any, row_count: int) -> NDArray[np.float64]:
        weights = inputs.parse_weight_column(column, row_count)
        self.validate_weight(float(weights.max(initial=1.0)))
        return weights

    def _require_support(self, message: str, is_supported: Callable[[Policy], Any]) -> None:
        """Raise InputError with `message` and the supporting policies' names, unless this policy is one of them."""
        if not is_supported(self.arrays.policy):
            names = ", ".join(name for name, policy in POLICIES.items() if is_supported(policy))
            raise InputError(f"{self.name} {message}; policies that support it: {names}")


def get_runner(shader: Any) -> BatchRunner:
    """Return a Shader's BatchRunner. Internal: replays use it to bid and learn in one compiled loop."""
    return shader._runner


@compile_nogil
def _are_rows_in_bounds(rows: Any, max_price: float, budget_count: int) -> bool:
    is_valid = True
    for index in range(len(rows)):
        row = rows[index]
        is_valid &= (row.value <= max_price) & (row.floor <= max_price) & (row.account_index < budget_count)
    return is_valid
