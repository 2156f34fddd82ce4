"""The settings of a simulated market."""

from dataclasses import dataclass, field, fields
from typing import Any

from bidshade.core.validation import validate_integer, validate_number


def _create_bounded_field(default: float, low: float, high: float) -> Any:
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class Market:
    """The settings of a simulated market.

    Prices are CPM. A spread is the standard deviation of the natural logarithm of a price.

    Parameters
    ----------
    rows : int, default 200_000
        Number of auctions, from 1 to 10**10.
    days : float, default 7
        Duration of the log, from 0.001 to 3650 days.
    placements : int, default 200
        Number of placements, from 1 to 10,000,000.
    tail : float, default 1
        Power-law exponent, from 0 to 3. A placement's traffic is proportional to rank ** -tail.
    exchanges : int, default 4
        Number of exchanges, from 1 to 1000.
    level_spread : float, default 0.6
        Spread of the price level between placements, from 0 to 2.
    price : float, default 1
        Median open-market bid on a typical placement, from 0.05 to 1000.
    price_spread : float, default 0.45
        Spread between auctions with the same placement and value, from 0.01 to 2.
    retargeting : float, default 0.15
        Fraction of auctions with a retargeter: a competitor with high, heavy-tailed bids.
    spikes : float, default 0.2
        Fraction of auctions with a fixed-CPM competitor, and fraction of open-market bids that are rounded up.
    floors : float, default 0.6
        Fraction of placements that have a floor.
    value_ratio : float, default 2.2
        The buyer's median value divided by `price`, from 0.01 to 100.
    value_spread : float, default 0.5
        Spread of the value within a placement, from 0 to 2.
    coupling : float, default 0.4
        Fraction of an auction's log-value deviation that is added to competitors' log bids.
    ctr : float, default 0.002
        Click probability at the median value. It is proportional to the value.
    cycle : float, default 0.15
        Amplitude of the daily cycle in log price, from 0 to 1.
    drift : float, default 0.05
        Spread of one day's random walk of the price, from 0 to 1.
    jumps : float, default 0.1
        Mean number of price jumps per placement and day, from 0 to 100.
    shock : float, default 1
        Multiplier of competitors' bids on the highest-traffic placement after `shock_at`, from 0.01 to 100.
    shock_at : float, default 0.5
        Fraction of the rows that precede the shock.
    served : float, default 1
        Fraction of auction wins that are served, from 0.001 to 1.
    thin_sellers : float, default 0
        Fraction of domains whose serve rate is only 0.05 or 0.3 times `served`.
    exchange_price : float, default 0
        Price level of the first of two sequential auctions, as a fraction of the open-market price. A positive
        value adds the column `exchange_minimum`.
    informed : float, default 0
        Spread of the buyer's current bid around 1.6 times the market price, from 0 to 2. A positive value adds the
        column `current_bid`.
    audience : float, default 0
        Scale of the effects of per-auction features, from 0 to 1. A positive value adds the columns in
        `AUDIENCE_FEATURES`.
    interactions : float, default 0
        Spread of the price effect of each pair of features, from 0 to 1. A positive value also adds those columns.

    Raises
    ------
    InputError
        If a setting has the wrong type or is out of range.
    """

    rows: int = _create_bounded_field(200_000, 1, 10**10)
    days: float = _create_bounded_field(7.0, 0.001, 3650)

    placements: int = _create_bounded_field(200, 1, 10_000_000)
    tail: float = _create_bounded_field(1.0, 0, 3)
    exchanges: int = _create_bounded_field(4, 1, 1000)
    level_spread: float = _create_bounded_field(0.6, 0, 2)

    price: float = _create_bounded_field(1.0, 0.05, 1000)
    price_spread: float = _create_bounded_field(0.45, 0.01, 2)
    retargeting: float = _create_bounded_field(0.15, 0, 1)
    spikes: float = _create_bounded_field(0.2, 0, 1)
    floors: float = _create_bounded_field(0.6, 0, 1)

    value_ratio: float = _create_bounded_field(2.2, 0.01, 100)
    value_spread: float = _create_bounded_field(0.5, 0, 2)
    coupling: float = _create_bounded_field(0.4, 0, 1)
    ctr: float = _create_bounded_field(0.002, 0, 1)

    cycle: float = _create_bounded_field(0.15, 0, 1)
    drift: float = _create_bounded_field(0.05, 0, 1)
    jumps: float = _create_bounded_field(0.1, 0, 100)
    shock: float = _create_bounded_field(1.0, 0.01, 100)
    shock_at: float = _create_bounded_field(0.5, 0, 1)
    served: float = _create_bounded_field(1.0, 0.001, 1)
    thin_sellers: float = _create_bounded_field(0.0, 0, 1)
    exchange_price: float = _create_bounded_field(0.0, 0, 1)
    informed: float = _create_bounded_field(0.0, 0, 2)

    audience: float = _create_bounded_field(0.0, 0, 1)
    interactions: float = _create_bounded_field(0.0, 0, 1)

    def __post_init__(self) -> None:
        for setting in fields(self):
            validate = validate_integer if setting.type is int else validate_number
            number = validate(getattr(self, setting.name), setting.name, *setting.metadata["range"])
            object.__setattr__(self, setting.name, number)

    @property
    def shock_row_index(self) -> int:
        """Index of the first row to which `shock` applies."""
        return round(self.rows * self.shock_at)
