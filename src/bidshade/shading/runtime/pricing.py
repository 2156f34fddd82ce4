"""The final price of a bid: the policy's choice, bounded by the floor, the value, pacing and the caller's limits.

Every interface, including the native library, gets its prices from the kernel that `create_price_kernel` returns.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from bidshade.core.jit import kernel
from bidshade.core.prices import (
    Tick,
    compute_matching_ticks,
    price_to_ticks,
    round_down_to_ticks,
    round_up_to_ticks,
    ticks_to_price,
)
from bidshade.core.rng import draw_uniform
from bidshade.feedback.outage import PROBE_FRACTION
from bidshade.shading.bids import KernelBidContext
from bidshade.shading.limits import (
    BUDGET_LIMIT,
    FLOOR_LIMIT,
    MAX_BID_LIMIT,
    MAX_SHADE_LIMIT,
    MIN_BID_LIMIT,
    NO_LIMIT,
    PACE_LIMIT,
    VALUE_LIMIT,
    KernelLimits,
)
from bidshade.shading.policy import PASS_THROUGH, Auction, Model, Policy


class Pacing(NamedTuple):
    pace: float  # the caller's multiplier on the value
    budget_multiplier: float
    max_ticks: int  # the highest bid that the budget allows


class PricedBid(NamedTuple):
    price: float  # in CPM, or 0 for no bid
    ticks: int  # `price` rounded down
    binding_limit: int  # an index into BINDING_LIMITS


@kernel
def apply_pacing(auction: Auction, pacing: Pacing) -> Auction:
    """Return `auction` with its effective value and maximum bid lowered or raised by `pacing`."""
    multiplier = pacing.pace * pacing.budget_multiplier
    effective_value = auction.value * multiplier
    # A multiplier of 1 must leave `high` unchanged, and `int` could lower it by a tick.
    high = min(auction.high, pacing.max_ticks, auction.high if multiplier >= 1.0 else int(effective_value))
    return Auction(
        auction.value, effective_value, auction.low, high, auction.time, auction.win_rate, auction.placement,
        auction.feature_keys, auction.packed_numbers, auction.current_bid,
        effective_value if multiplier != 1.0 else math.inf, auction.shaded, auction.goal, auction.goal_target,
    )  # fmt: skip


@kernel
def _apply_limits(
    tick: Tick, limits: KernelLimits, context: KernelBidContext, auction: Auction, price: float, ticks: int
) -> PricedBid:
    """Move a bid of `price` into `limits`, but not above the value. The result is no bid if it is below the floor."""
    limit = NO_LIMIT
    if price < limits.min_bid and ticks < auction.high:
        ticks, limit = round_up_to_ticks(tick, min(limits.min_bid, context.value)), MIN_BID_LIMIT
    if limits.max_shade < 1.0:
        min_price = (1.0 - limits.max_shade) * (context.current_bid if context.current_bid > 0 else context.value)
        min_ticks = compute_matching_ticks(tick, min_price)
        if price < min_price and ticks < min(min_ticks, auction.high):
            ticks, limit = min_ticks, MAX_SHADE_LIMIT
    if limit != NO_LIMIT:
        ticks = min(ticks, auction.high)
        price = ticks_to_price(tick, ticks)
    if price > limits.max_bid:
        ticks, limit = round_down_to_ticks(tick, limits.max_bid), MAX_BID_LIMIT
        ticks *= ticks >= auction.low
        price = ticks_to_price(tick, ticks)
    return PricedBid(price, ticks, limit)


@kernel
def _find_implicit_limit(context: KernelBidContext, auction: Auction, pacing: Pacing, ticks: int) -> int:
    """Return which of the floor, the budget, the pace and the value determined a bid of `ticks`, or of 0 for none."""
    if context.floor and (ticks == auction.low or auction.low > auction.high):
        return FLOOR_LIMIT
    if pacing.budget_multiplier < 1.0 or max(ticks, auction.low) >= pacing.max_ticks:
        return BUDGET_LIMIT
    if pacing.pace < 1.0:
        return PACE_LIMIT
    return VALUE_LIMIT if ticks == auction.high else NO_LIMIT


@cache
def create_price_kernel(policy: Policy) -> Callable[..., PricedBid]:
    """Return the kernel that prices an auction with `policy`. It changes only the model's random state and scratch."""
    choose, choose_unshaded, is_control = policy.choose, policy.choose_unshaded, policy.is_control

    @kernel
    def compute_price(
        model: Model, context: KernelBidContext, unpaced: Auction, pacing: Pacing, limits: KernelLimits, is_probe: bool
    ) -> PricedBid:
        """With `is_probe`, a random PROBE_FRACTION of the bids are raised to the maximum."""
        auction, ticks = apply_pacing(unpaced, pacing), 0
        if not context.shaded and context.current_bid >= 0:
            ticks = PASS_THROUGH
        elif auction.low <= auction.high or (is_control and context.shaded):
            ticks = choose(model, auction) if context.shaded else choose_unshaded(model, auction)
            if is_probe and context.shaded and ticks > 0 and draw_uniform(model.rng) < PROBE_FRACTION:
                ticks = auction.high
        if (is_control or ticks == PASS_THROUGH) and context.current_bid == 0:
            ticks = 0
        elif ticks == PASS_THROUGH and math.isnan(context.current_bid):
            ticks = auction.high

        is_passed_through = ticks == PASS_THROUGH
        if is_passed_through:
            ticks, price = round_down_to_ticks(model.tick, context.current_bid), context.current_bid
        elif ticks > 0 and auction.low <= auction.high:
            ticks = min(max(ticks, auction.low), auction.high)
            price = ticks_to_price(model.tick, ticks)
        else:
            return PricedBid(0.0, 0, _find_implicit_limit(context, unpaced, pacing, 0))
        bid = _apply_limits(model.tick, limits, context, unpaced, price, ticks)

        if is_passed_through:  # pacing throttles these bids at random instead of lowering them
            multiplier = pacing.pace * pacing.budget_multiplier
            is_affordable = price_to_ticks(model.tick, bid.price) <= pacing.max_ticks
            is_allowed = is_affordable and (multiplier >= 1.0 or draw_uniform(model.rng) < multiplier)
        else:  # a lower limit must not undo pacing, so it skips the auctions that pacing cannot afford
            is_affordable, is_allowed = bid.ticks <= pacing.max_ticks, bid.ticks <= auction.high
        if not is_allowed:
            return PricedBid(0.0, 0, PACE_LIMIT if is_affordable and pacing.budget_multiplier >= 1.0 else BUDGET_LIMIT)
        if bid.binding_limit != NO_LIMIT or is_passed_through:
            return bid
        return PricedBid(price, ticks, _find_implicit_limit(context, unpaced, pacing, ticks))

    return compute_price


@cache
def create_probability_kernel(policy: Policy) -> Callable[[Model, Auction, float], float]:
    """Return the kernel for the win probability at a CPM price, which is capped at the value and 0 below the floor."""
    predict = policy.predict_win_probability

    @kernel
    def predict_at_price(model: Model, auction: Auction, price: float) -> float:
        ticks = min(round_down_to_ticks(model.tick, price), auction.high)
        return predict(model, auction, ticks) if ticks >= auction.low else 0.0  # type: ignore[misc]

    return predict_at_price
