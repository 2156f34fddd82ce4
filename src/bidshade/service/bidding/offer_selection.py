"""Selection of one exchange among several offers of the same impression."""

import math
from collections.abc import Sequence

from bidshade.routing.choice import validate_exchange_names
from bidshade.routing.paths import Offer, build_path_features, choose_path, supports_path_selection
from bidshade.service.bidding.bidder import Bidder, Opportunity
from bidshade.service.learning.state import SharedState
from bidshade.shading.inputs import FIRST_PRICE


def choose_offer(bidder: Bidder, state: SharedState, offers: Sequence[Opportunity]) -> tuple[Opportunity, str]:
    """Return the offer to bid on, and the experiment arm that was drawn for it.

    An arm without a shader, such as the holdout, gets the control: the first offer with a `current_bid`, or else the
    first offer. The offers are modified in place: all get `is_routed`, and the selected one gets the path features.
    """
    router = state.get_or_create_router(validate_exchange_names(offer.exchange for offer in offers))
    for offer in offers:
        offer.is_routed = True
    control = next((offer for offer in offers if offer.current_bid), offers[0])
    arm, selected = bidder.draw_arm(control), control
    if shader := state.shaders.get(arm):
        eligible = {offer.exchange: offer for offer in offers if _is_rolled_out(bidder, offer, control)}
        # The router's own rule does not know `max_bid`, so remove the offers that it leaves with no valid price.
        eligible = {name: offer for name, offer in eligible.items() if _is_floor_allowed(offer)} or eligible
        if supports_path_selection(router, shader):
            paths = {name: _opportunity_to_offer(offer, bidder.clock.get_time()) for name, offer in eligible.items()}
            auction_types = {
                name: offer.auction_type for name, offer in eligible.items() if offer.auction_type != FIRST_PRICE
            }
            pacing = {name: bidder.get_multiplier_and_goal(offer, arm) for name, offer in eligible.items()}
            max_bids = {
                name: math.nan if offer.limits.max_bid is None else offer.limits.max_bid
                for name, offer in eligible.items()
            }
            exchange, quality_factor = choose_path(
                router, shader, paths, auction_types, fees={}, pacing_by_exchange=pacing, max_bids=max_bids
            )
            selected = eligible[exchange]
            selected.quality_factor = quality_factor
        else:
            selected = eligible.get(router.choose(eligible).exchange or "", control)
        # A current bid of 0 means that the control skips this path; the policy may still bid on it.
        selected.current_bid = selected.current_bid or None
    selected.features = build_path_features(selected.exchange, selected.placement, selected.features)
    return selected, arm


def _is_floor_allowed(offer: Opportunity) -> bool:
    return offer.limits.max_bid is None or offer.floor <= offer.limits.max_bid


def _is_rolled_out(bidder: Bidder, offer: Opportunity, control: Opportunity) -> bool:
    """Draw whether `offer` is rolled out, conditional on `control` having been rolled out."""
    mode, fraction = bidder.arm_assigner.get_rollout_rule(offer.exchange, offer.campaign)
    _, control_fraction = bidder.arm_assigner.get_rollout_rule(control.exchange, control.campaign)
    return mode == "shade" and bidder.draw_bernoulli(fraction / control_fraction)


def _opportunity_to_offer(opportunity: Opportunity, now: float) -> Offer:
    timestamp = now if opportunity.timestamp is None else opportunity.timestamp
    return Offer(
        opportunity.value, opportunity.placement, opportunity.floor, opportunity.features, timestamp, None,
        opportunity.fee_fraction, opportunity.current_bid or None,
    )  # fmt: skip
