"""Named presets of simulated markets."""

from dataclasses import replace

from bidshade.backtest.markets.settings import Market
from bidshade.core.errors import InputError

_STATIONARY_MARKET = Market(cycle=0, drift=0, jumps=0)
_SHOCK_BASE_MARKET = replace(_STATIONARY_MARKET, rows=1_100_000, placements=10, shock_at=10 / 11)
# The logs in Tilli's thesis contain only won auctions, so in these markets the value exceeds nearly every price.
_SINGLE_PUBLISHER_MARKET = Market(placements=1, exchanges=1, level_spread=0, retargeting=0.005, floors=0, jumps=0.5)

PRESETS: dict[str, Market] = {
    "default": Market(),
    "thesis-1": replace(
        _SINGLE_PUBLISHER_MARKET, rows=708_265, days=3, price=0.4, price_spread=0.2, value_ratio=2.2,
        value_spread=0.25, coupling=0.8, spikes=0.05, cycle=0.1, jumps=0.3,
    ),
    "thesis-2": replace(_SINGLE_PUBLISHER_MARKET, rows=348_875, days=7, price=1.5, value_ratio=6, jumps=0.3),
    "calm": _STATIONARY_MARKET,
    "prices-double": replace(_SHOCK_BASE_MARKET, shock=2),
    "prices-halve": replace(_SHOCK_BASE_MARKET, shock=0.5),
    "daily-cycles": replace(_STATIONARY_MARKET, cycle=0.5),
    "drifting": Market(drift=0.2, jumps=1),
    "long-tail": Market(rows=400_000, placements=100_000),
    "rarely-won": Market(value_ratio=0.62),
    "feature-rich": Market(
        rows=400_000, placements=100_000, exchanges=6, value_ratio=0.75, value_spread=0.35, audience=0.3,
        interactions=0.15,
    ),
    "thin": Market(served=0.1),
    "thin-sellers": Market(served=0.9, thin_sellers=2 / 3),
    "two-stage": Market(exchange_price=0.45),
    "informed": Market(informed=0.35),
    "tight": replace(
        _STATIONARY_MARKET, rows=120_000, placements=1, exchanges=1, level_spread=0, price=0.7, price_spread=0.1,
        retargeting=0, spikes=0, floors=0, value_ratio=2.4 / 0.7, value_spread=0, shock=1.6 / 0.7, shock_at=1 / 6,
    ),
}  # fmt: skip


def get_preset(name: str) -> Market:
    """Return the market in `PRESETS` called `name`. Raise InputError if there is none."""
    if name not in PRESETS:
        raise InputError(f"unknown preset {name!r}; choose from {', '.join(PRESETS)}")
    return PRESETS[name]
