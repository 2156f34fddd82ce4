"""The table of exchanges under study, and the definition of the target exchange."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bidshade.core.errors import InputError
from bidshade.core.validation import validate_number
from bidshade.routing.choice import validate_exchange_names

# An exchange has too little data if its expected and its observed click counts are both below these.
_MIN_EXPECTED_CLICKS, _MIN_CLICKS = 3, 4


@dataclass(frozen=True)
class ExchangeTable:
    """Click-through rates and mean prices of at least two exchanges.

    Attributes
    ----------
    names : tuple of str
        Distinct exchange names. The next four attributes have one entry per name.
    ctr : tuple of float
        Click-through rates, from 0 to 1.
    cpm : tuple of float
        Mean prices per 1000 impressions.
    impressions, clicks : tuple of int or None
        The counts behind `ctr`, if known. Both or neither must be set.
    notes : tuple of str
        Sentences on what the reader omitted or assumed.
    """

    names: tuple[str, ...]
    ctr: tuple[float, ...]
    cpm: tuple[float, ...]
    impressions: tuple[int, ...] | None = None
    clicks: tuple[int, ...] | None = None
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if len(validate_exchange_names(self.names)) < 2:
            raise InputError(f"a study needs at least two exchanges, got {list(self.names)}")
        self._validate_column("ctr", 0, 1)
        self._validate_column("cpm", 0, 1e15)
        if (self.impressions is None) != (self.clicks is None):
            raise InputError("impressions and clicks must both be set or both be None")
        if self.impressions is not None and self.clicks is not None:
            self._validate_column("impressions", 1, 1e18)
            self._validate_column("clicks", 0, 1e18)
            for name, impressions, clicks in zip(self.names, self.impressions, self.clicks, strict=True):
                if clicks > impressions:
                    raise InputError(f"exchange {name!r} has more clicks ({clicks}) than impressions ({impressions})")

    @property
    def has_enough_data(self) -> NDArray[np.bool_]:
        """Mask of the exchanges with enough data to estimate a CTR. It is all True if fewer than two have enough."""
        if not (self.impressions and self.clicks):
            return np.ones(len(self.names), bool)
        impressions, clicks = np.array(self.impressions, float), np.array(self.clicks, float)
        is_sparse = (impressions * clicks.sum() / impressions.sum() < _MIN_EXPECTED_CLICKS) & (clicks < _MIN_CLICKS)
        return ~is_sparse | (np.sum(~is_sparse) < 2)

    def impute_sparse_ctrs(self) -> "ExchangeTable":
        """Return a copy with the pooled CTR for each exchange that has too little data, such as 1 click in 20."""
        pooled_ctr = sum(self.clicks or ()) / sum(self.impressions or (1,))
        return replace(self, ctr=tuple(np.where(self.has_enough_data, self.ctr, pooled_ctr).tolist()))

    def _validate_column(self, column: str, low: float, high: float) -> None:
        numbers = getattr(self, column)
        if len(numbers) != len(self.names):
            raise InputError(f"{column} has {len(numbers)} values, expected {len(self.names)} (one per exchange)")
        for name, number in zip(self.names, numbers, strict=True):
            validate_number(number, f"{column} of exchange {name!r}", low, high)


def find_target_exchange(ctr: ArrayLike, cpm: ArrayLike, alpha: float) -> NDArray[np.intp]:
    """Return, for each row of `ctr`, the index of the cheapest exchange with CTR >= (1 - alpha) * the highest CTR.

    Ties in price go to the higher CTR.
    """
    rates = np.asarray(ctr)
    prices = np.where(rates >= (1 - alpha) * rates.max(axis=-1, keepdims=True), cpm, math.inf)
    return np.where(prices == prices.min(axis=-1, keepdims=True), rates, -1.0).argmax(axis=-1)
