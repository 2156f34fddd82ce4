"""The limits and the pace of an OpenRTB bid, which are members of its `ext.bidshade`."""

import msgspec
from msgspec import Struct

from bidshade.core.errors import InputError
from bidshade.core.prices import Tick, compute_bid_range, compute_matching_ticks, round_down_to_ticks
from bidshade.service.bidding.bidder import Opportunity
from bidshade.service.bidding.limits import UNLIMITED, create_limits
from bidshade.service.config import LimitsConfig, Pace, Price, Proportion
from bidshade.service.openrtb.requests import ResponseBid, convert_price, get_member


class BidOptions(Struct, frozen=True):
    """Prices are CPM in the response's currency."""

    min_bid: Price | None = None
    max_bid: Price | None = None
    max_shade: Proportion | None = None
    pace: Pace | None = None

    def __post_init__(self) -> None:
        create_limits(self.min_bid, self.max_bid, self.max_shade)  # validates their order

    def convert_limits(self, rate: float) -> LimitsConfig:
        """Return the limits in the service's currency. `rate` is that of the response's currency."""
        if self is _NO_OPTIONS:
            return UNLIMITED
        min_bid, max_bid = (price and convert_price(price, 1 / rate) for price in (self.min_bid, self.max_bid))
        return create_limits(min_bid, max_bid, self.max_shade)


_NO_OPTIONS, _OPTION_NAMES = BidOptions(), frozenset(BidOptions.__struct_fields__)


def parse_bid_options(bid: ResponseBid) -> BidOptions:
    """Raise InputError for an invalid option, since passing the bid through could break the limit that was meant."""
    extension = get_member(bid.ext, "bidshade")
    if not isinstance(extension, dict) or _OPTION_NAMES.isdisjoint(extension):
        return _NO_OPTIONS
    try:
        return msgspec.convert(extension, BidOptions, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"in ext.bidshade of the bid for impression {bid.impid!r:.100}: {error}") from error


def compute_limited_range(
    tick: Tick, opportunity: Opportunity, price: float, floor: float, value: float, rate: float
) -> tuple[int, int]:
    """Return the range of ticks in the response's currency to which the shader's `price` may be rounded or lowered.

    `price` is in the service's currency, and `floor` and `value` in the response's. The range is empty if `max_bid`
    leaves no tick at or above the floor.
    """
    (low, high), limits = compute_bid_range(tick, floor, value), opportunity.limits
    if limits.max_bid is not None:
        high = min(high, round_down_to_ticks(tick, min(convert_price(limits.max_bid, rate), value)))
    min_price = limits.min_bid or 0.0
    if limits.max_shade is not None:
        min_price = max(min_price, (1 - limits.max_shade) * (opportunity.current_bid or opportunity.value))
    return max(low, min(compute_matching_ticks(tick, min(min_price, price) * rate), high)), high
