"""The win curve and feature contributions that `Shader.explain` returns."""

import numpy as np
from numpy.typing import NDArray

from bidshade.core.prices import compute_bid_range, round_down_to_ticks, ticks_to_price
from bidshade.shading.bids import Bid, Explanation
from bidshade.shading.runtime.arrays import get_record
from bidshade.shading.runtime.runner import BatchRunner

_CURVE_POINT_COUNT = 200


def explain_bid(runner: BatchRunner, bid: Bid) -> Explanation:
    """Predict the win curve from `bid.floor` to `bid.value`. Contributions are empty if no price is valid."""
    arrays, price, context = runner.arrays, bid.price or bid.value, bid.context
    auction = runner.prepare_auctions(
        [bid.value], bid.placement, bid.floor, bid.features, timestamp=context.time, current_bid=context.current_bid
    )
    low, high = compute_bid_range(arrays.tick, bid.floor, bid.value)
    curve_ticks = np.linspace(low, high, _CURVE_POINT_COUNT if low <= high else 0).round()
    prices = np.union1d(ticks_to_price(arrays.tick, curve_ticks), [bid.price] if bid.price else [])  # type: ignore[arg-type]
    price_ticks, contributions = min(round_down_to_ticks(arrays.tick, price), high), {}
    with runner.lock:  # `get_contributions` reads what the prediction leaves in `scratch`
        curve = runner.predict_win_probabilities(auction, prices[None])[0]
        if price_ticks >= low:
            policy_state, scratch = get_record(arrays.policy_state), get_record(arrays.scratch)
            contributions = arrays.policy.get_contributions(
                policy_state, scratch, arrays.tables[1].rows, [*bid.features], price_ticks
            )
    price_index = int(np.searchsorted(prices, price))
    curve = enforce_monotonicity(curve, price_index)
    win_probability = float(curve[price_index]) if bid.price else 0.0
    expected_surplus = win_probability * (bid.value - price) / 1000
    return Explanation(win_probability, expected_surplus, prices, curve, contributions, bid.binding_limit)


def enforce_monotonicity(win_probabilities: NDArray[np.float64], anchor: int) -> NDArray[np.float64]:
    """Return a non-decreasing copy that is unchanged at `anchor`, the index of the bid, where data is densest."""
    curve = win_probabilities.copy()
    curve[: anchor + 1] = np.minimum.accumulate(curve[: anchor + 1][::-1])[::-1]
    curve[anchor:] = np.maximum.accumulate(curve[anchor:])
    return curve
