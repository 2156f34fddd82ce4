"""The price at which a bid's result is learned, if the caller changes prices before it sends them."""

import math

from bidshade.core.prices import Tick, compute_bid_range, price_to_ticks, ticks_to_price
from bidshade.service.storage.records import BidEvent

_RATIO_WINDOW = 256  # results; the same as in the library's `pending` module
_NEGLIGIBLE_LOG_RATIO = 1e-4


class SubmittedPriceEstimator:
    """Maintains `ratios`, which is `LearnerSummary.submitted_price_ratios`, and applies it to bids with no notice."""

    def __init__(self, tick: Tick, ratios: dict[str, tuple[float, int]]) -> None:
        self._tick, self._ratios = tick, ratios

    def record_result(self, exchange: str, bid: BidEvent, submitted_ticks: float) -> float:
        """Update the exchange's ratio, and return the CPM submitted. A `submitted_ticks` of 0 means unchanged."""
        price = ticks_to_price(self._tick, submitted_ticks) if submitted_ticks else bid.price
        log_ratio, count = self._ratios.get(exchange, (0.0, 0))
        count = min(count + 1, _RATIO_WINDOW)
        log_ratio += (math.log(price / bid.price) - log_ratio) / count
        if submitted_ticks or abs(log_ratio) > _NEGLIGIBLE_LOG_RATIO:
            self._ratios[exchange] = log_ratio, count
        else:
            self._ratios.pop(exchange, None)
        return price

    def estimate_price(self, exchange: str, bid: BidEvent) -> float:
        """Return the estimated CPM submitted for a bid that received no notice."""
        if exchange not in self._ratios or bid.context is None:
            return bid.price
        low, high = compute_bid_range(self._tick, bid.context.floor, bid.context.value)
        ticks = round(price_to_ticks(self._tick, bid.price) * math.exp(self._ratios[exchange][0]))
        # The model ignores prices outside this range, and dropping only losses would bias it.
        is_in_range = low <= high and bid.context.floor <= bid.price <= bid.context.value
        return ticks_to_price(self._tick, min(max(ticks, low), high)) if is_in_range else bid.price
