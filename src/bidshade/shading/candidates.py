"""The internal auction, which selects the buyer's ad with the highest effective CPM."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from bidshade.core.errors import InputError
from bidshade.core.validation import validate_number

_MAX_PRICE = 1e15  # a round bound that only rejects absurd values; the shader applies its own maximum


@dataclass(frozen=True)
class Candidate:
    """One of the buyer's ads, priced either by `cpm` or by `cpc` and `ctr`.

    Parameters
    ----------
    id : str, optional
        The caller's identifier for the ad.
    cpm : float, optional
        The value of 1,000 impressions, >= 0.
    cpc : float, optional
        The value of one click, >= 0.
    ctr : float, optional
        The predicted click-through rate, from 0 to 1.
    campaign : str, optional
        The campaign whose budget the ad spends. It overrides the `campaign` argument of the bid.

    Raises
    ------
    InputError
        If a number is out of range, or the prices are neither `cpm` alone nor `cpc` with `ctr`.

    Examples
    --------
    >>> Candidate("sale", cpc=0.50, ctr=0.004).ecpm
    2.0
    """

    id: str | None = None
    cpm: float | None = None
    cpc: float | None = None
    ctr: float | None = None
    campaign: str | None = None

    def __post_init__(self) -> None:
        prices = {name: number for name in ("cpm", "cpc", "ctr") if (number := getattr(self, name)) is not None}
        if prices.keys() not in ({"cpm"}, {"cpc", "ctr"}):
            raise InputError(f"candidate {self.id!r} needs either cpm, or both cpc and ctr, got {[*prices]}")
        for name, number in prices.items():
            validate_number(number, f"the {name} of candidate {self.id!r}", 0, 1 if name == "ctr" else _MAX_PRICE)

    @property
    def ecpm(self) -> float:
        """The effective CPM: `cpm`, or `cpc` * `ctr` * 1000."""
        if self.cpm is not None:
            return float(self.cpm)
        # Round to 14 digits, so that floating-point error in the product cannot lower the value by a tick.
        return float(f"{float(self.cpc or 0) * float(self.ctr or 0) * 1000:.14g}")


def select_candidate(candidates: Iterable[Candidate | Mapping[str, Any]]) -> Candidate | None:
    """Return the first candidate with the highest eCPM, or None if there are no candidates."""
    try:
        ads = [ad if isinstance(ad, Candidate) else Candidate(**ad) for ad in candidates]
    except TypeError as error:
        raise InputError(f"candidates take id, cpm, cpc, ctr and campaign: {error}") from error
    return max(ads, key=lambda ad: ad.ecpm, default=None)


def select_candidates(column: Any) -> list[Candidate | None]:
    """Apply `select_candidate` to each row of a column of candidate lists."""
    winners: list[Candidate | None] = []
    try:
        for ads in column.to_pylist() if hasattr(column, "to_pylist") else column:
            winners.append(select_candidate(() if ads is None else ads))
    except (InputError, TypeError) as error:
        raise InputError(f"candidates, at index {len(winners)}: {error}") from error
    return winners
