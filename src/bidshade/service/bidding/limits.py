"""Selection of the limits that apply to a bid. The shader enforces them."""

from collections.abc import Mapping

from bidshade.budgeting.budget import normalize_campaign_name
from bidshade.service.config import LimitsConfig

UNLIMITED = LimitsConfig()
PRICE_LIMIT_NAMES = LimitsConfig.__struct_fields__  # these are also values of `Bid.binding_limit`


def create_limits(min_bid: float | None, max_bid: float | None, max_shade: float | None) -> LimitsConfig:
    """Return a request's limits, or UNLIMITED if it has none. Raise InputError if `min_bid` exceeds `max_bid`."""
    if min_bid is None and max_bid is None and max_shade is None:
        return UNLIMITED
    return LimitsConfig(min_bid, max_bid, max_shade)


class CampaignLimits:
    """The `[limits]` tables, by normalized campaign name."""

    def __init__(self, tables: Mapping[str, LimitsConfig]) -> None:
        self._defaults = {normalize_campaign_name(name): limits for name, limits in tables.items()}

    def resolve_limits(self, campaign: str | None, overrides: LimitsConfig) -> LimitsConfig:
        """Return the campaign's limits with `overrides` applied. If they conflict, `min_bid` becomes `max_bid`."""
        if campaign is None or not self._defaults:
            return overrides
        defaults = self._defaults.get(normalize_campaign_name(campaign), UNLIMITED)
        if overrides is UNLIMITED:
            return defaults
        min_bid = defaults.min_bid if overrides.min_bid is None else overrides.min_bid
        max_bid = defaults.max_bid if overrides.max_bid is None else overrides.max_bid
        max_shade = defaults.max_shade if overrides.max_shade is None else overrides.max_shade
        return LimitsConfig(
            min_bid if min_bid is None or max_bid is None else min(min_bid, max_bid), max_bid, max_shade
        )
