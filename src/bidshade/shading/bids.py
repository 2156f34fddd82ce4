"""The results of bidding: Bid, Bids and Explanation. A bid contains all the inputs needed to learn from it later."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from bidshade.shading.auctions import PreparedAuctions
from bidshade.shading.candidates import Candidate


class BidContext(Struct, array_like=True, gc=False):
    """The inputs of one bid. Prices are CPM. The service stores these, so new fields go last and need defaults."""

    encoded_categories: bytes  # separated by NUL: the placement, the features' names, then their values
    feature_count: int
    value: float
    floor: float
    time: float  # seconds since 1970, or NaN
    win_rate: float  # the per-bid target win rate, or NaN
    shaded: bool  # True for a first-price auction
    account_index: int  # the index of the campaign's budget in the shader, or NO_BUDGET
    budget_time: float  # `time`, or the wall clock if that is NaN, in seconds on the budget's local clock
    current_bid: float = math.nan  # 0 if the buyer would not bid, NaN if not provided
    goal: int = 0  # `goal` and `goal_target` are the fields of a budgeting.goals.Goal
    goal_target: float = 0.0

    @property
    def placement(self) -> str | None:
        return self.encoded_categories.partition(b"\0")[0].decode() or None

    @property
    def features(self) -> dict[str, str]:
        _, *tokens = self.encoded_categories.decode().split("\0")
        return dict(zip(tokens[: self.feature_count], tokens[self.feature_count :], strict=True))


class KernelBidContext(NamedTuple):
    """The fields of BidContext from `value` on, in the same order, as a type that kernels accept."""

    value: float
    floor: float
    time: float
    win_rate: float
    shaded: bool
    account_index: int
    budget_time: float
    current_bid: float
    goal: int
    goal_target: float


class Bid(Struct, eq=False, gc=False):
    """The result of `Shader.bid`. Pass it, or a pickled copy, to `Shader.observe` once the outcome is known.

    Attributes
    ----------
    price : float or None
        The CPM price to submit, or None for no bid.
    value, floor : float
        The auction's value and floor, in CPM.
    placement : str or None
        The placement as a normalized string, or None if there was none.
    features : dict of str to str
        The features, with their values as normalized strings.
    candidate : Candidate or None
        The winner of the internal auction, if `candidates` was passed.
    binding_limit : str or None
        What determined the price or prevented a bid, if not the policy alone: "min_bid", "max_bid", "max_shade",
        "floor", "budget", "pace" or "value". The first three take precedence over the others.
    context : BidContext
        The inputs from which the shader learns.
    id : int
        The identifier by which the shader detects repeated reports.
    observed_by : int
        Internal: the id of the shader that observed this bid, negated after a loss, or 0.
    """

    price: float | None
    context: BidContext
    id: int = 0
    candidate: Candidate | None = None
    binding_limit: str | None = None
    observed_by: int = 0

    @property
    def value(self) -> float:
        return self.context.value

    @property
    def floor(self) -> float:
        return self.context.floor

    @property
    def placement(self) -> str | None:
        return self.context.placement

    @property
    def features(self) -> dict[str, str]:
        return self.context.features

    def __repr__(self) -> str:
        return f"Bid(price={self.price}, value={self.value}, floor={self.floor}, placement={self.placement!r})"


class Bids:
    """The result of `Shader.bid_many`. Pass it to `Shader.observe_many`. `len` gives the number of rows.

    Attributes
    ----------
    prices : numpy.ndarray of float64
        The CPM price of each row, or NaN for no bid.
    candidates : list of (Candidate or None), or None
        The winner of each row's internal auction, if `candidates` was passed.
    first_id : int
        The bid id of row 0. The ids of the other rows follow consecutively.
    observed_by : numpy.ndarray of int64
        Internal: `Bid.observed_by` for each row.
    """

    def __init__(
        self, auctions: PreparedAuctions, first_id: int, candidates: list[Candidate | None] | None = None
    ) -> None:
        self._auctions, self.first_id, self.candidates = auctions, first_id, candidates
        self.observed_by = np.zeros(len(auctions), np.int64)
        self.prices: NDArray[np.float64] = np.where(auctions.rows["price"] > 0, auctions.rows["price"], np.nan)

    def __len__(self) -> int:
        return len(self.prices)


@dataclass(frozen=True)
class Explanation:
    """The result of `Shader.explain`: the model's current predictions for one bid.

    Attributes
    ----------
    chance : float
        The probability that the bid wins and is served, or 0 for no bid.
    expected_surplus : float
        `chance` * (value - price) / 1000, in currency units.
    prices : numpy.ndarray of float64
        Ascending CPM prices from the floor to the value, including the bid's price.
    chances : numpy.ndarray of float64
        The non-decreasing win probability at each of `prices`.
    contributions : dict of str to float
        What each input adds to the log-odds of winning at the bid's price, relative to a typical auction, largest
        first. Empty for policies other than `landscape`.
    binding_limit : str or None
        As in `Bid`.
    """

    chance: float
    expected_surplus: float
    prices: NDArray[np.float64]
    chances: NDArray[np.float64]
    contributions: dict[str, float]
    binding_limit: str | None
