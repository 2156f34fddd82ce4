"""The interface of a shading policy, and the records that its kernels receive. All prices are in ticks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bidshade.core.jit import kernel
from bidshade.core.prices import Tick
from bidshade.core.rng import RandomState
from bidshade.core.spec import Parameter

MAX_FEATURES = 32
MAX_WEIGHT = 10_000.0
PASS_THROUGH = -1  # `choose` returns this to send the current bid unchanged, or the value if there is none


class Auction(NamedTuple):
    """One auction, as a policy's kernels receive it."""

    value: float
    effective_value: float  # the value to shade: `value` times the pacing multiplier, which may exceed 1
    low: int  # the minimum valid bid
    high: int  # the maximum valid bid; low <= high
    time: float  # seconds since 1970, or NaN
    win_rate: float  # the per-bid target win rate, or NaN
    placement: np.uint64  # the placement's hash key
    feature_keys: NDArray[np.uint64]  # the hash key of each feature's name and value, sorted
    packed_numbers: NDArray[np.uint64]  # parallel to `feature_keys`; see core.numeric_features
    current_bid: float  # what the buyer would bid without bidshade, or 0
    max_effective_value: float  # `effective_value` if the pacing multiplier is not 1, otherwise infinity
    shaded: bool  # True for a first-price auction
    goal: int  # `goal` and `goal_target` are the fields of a budgeting.goals.Goal
    goal_target: float


class Outcome(NamedTuple):
    """The result of one bid, as a policy's `learn` receives it."""

    price_ticks: int  # the bid, from `Auction.low` to `Auction.high`
    won: bool  # whether the impression was served
    min_to_win_ticks: int  # the minimum bid that would have won, consistent with `won`; 0 if unknown
    # The minimum that the exchange reported, or 0. Unlike `min_to_win_ticks`, it is also set for an unserved win.
    reported_min_ticks: int
    paid_ticks: float  # the price paid, if `won`
    is_revision: bool  # True for a late win of a bid that was already learned as a loss
    weight: float = 1.0  # the inverse of this result's sampling probability, from 1 to MAX_WEIGHT


class RowTable(NamedTuple):
    """A hash table of rows, accessed through shading.table. Model has the same four fields for its main table."""

    rows: NDArray[Any]
    table: Any  # a TABLE_HEADER record
    entries: NDArray[Any]  # one TABLE_ENTRY per row
    chains: NDArray[np.int32]  # the first row of each hash chain


class Model(NamedTuple):
    """A policy's complete state. Index `rows` with the results of `table.find` and `table.claim`."""

    own: Any  # the policy state: a record of the policy's parameters and `Policy.state_fields`
    rows: NDArray[Any]
    rng: RandomState
    tick: Tick
    scratch: Any  # a record of `Policy.scratch_fields`; never saved
    table: Any
    entries: NDArray[Any]
    chains: NDArray[np.int32]
    feature_keys: NDArray[np.uint64]  # the buffers behind the two Auction fields of the same names
    packed_numbers: NDArray[np.uint64]
    constants: Any  # a record of `Policy.constants`
    curves: RowTable  # a second table, for the few keys that need a row of `Policy.curve_width` values


@kernel
def ignore_outcome(model: Model, auction: Auction, outcome: Outcome) -> None:
    """Do nothing. This is the default for the `Policy` callbacks that receive an outcome."""


@kernel
def skip_prefetch(model: Model, placement: np.uint64, value: float) -> None:
    pass


@kernel
def choose_max_bid(model: Model, auction: Auction) -> int:
    return auction.high


@dataclass(frozen=True, eq=False)
class Policy:
    """A shading policy: the kernels that choose bids and learn from outcomes, and the layout of their state.

    Add it to `registry.POLICIES` to use it by name. Callbacks that take a `Model` must be decorated with `kernel`.

    Parameters
    ----------
    choose : callable
        `choose(model, auction)` returns the bid in ticks, 0 for no bid, or PASS_THROUGH. The engine clamps a bid
        to the range from `auction.low` to `auction.high`. It may modify only `model.rng` and `model.scratch`,
        because in a cluster it runs on a replica of the model.
    learn : callable, optional
        `learn(model, auction, outcome)` updates the model. Outcomes may arrive late, in any order, and for bids that
        this policy did not choose.
    parameters : mapping of str to Parameter, optional
        The parameters that a policy specification may set. Kernels read them as float fields of `model.own`.
    constants : mapping, optional
        Numbers or tuples of numbers that kernels read as float32 from `model.constants`. They are saved with a model.
    state_fields, scratch_fields : tuple, optional
        NumPy field specifications for `model.own` and `model.scratch`, such as ("count", "f8") or
        ("weights", "f4", 16). The fields start at zero. Scratch is not saved.
    row_type : type, default numpy.float64
        The element type of the rows of both tables.
    row_width : callable, optional
        `row_width(parameters, tick)` returns the number of values in a row of `model.rows`, by default 0. It may
        raise InputError to reject the parameters.
    curve_width : int, default 0
        The number of values in a row of `model.curves`.
    has_valid_rows : callable, optional
        `has_valid_rows(rows, parameters, tick)` returns whether loaded rows, known to be finite, are safe to use.
        A policy needs it if it uses row values as indexes or loop bounds.
    structural_parameters : tuple of str, optional
        The parameters that determine the meaning of the state, and so cannot change in a trained model.
    predict_win_probability : callable, optional
        `predict_win_probability(model, auction, ticks)` returns the probability that a bid of `ticks` wins.
    estimate_expected_surplus : callable, optional
        `estimate_expected_surplus(model, auction, markup)` returns an optimistic expected surplus and the expected
        value won, for choosing among paths to one impression. `markup` is the log of the ratio of this path's floor
        to the lowest nonzero floor, with the ratio clamped to [1, 2].
    prefetch_rows : callable, optional
        `prefetch_rows(model, placement, value)` is called in a batch for the auction two rows ahead.
    observe_no_bid : callable, optional
        Like `learn`, but called for a first-price auction that got no bid. `outcome.price_ticks` is 0, and
        `auction.low` may exceed `auction.high`.
    initialize_state : callable, optional
        `initialize_state(policy_state, constants)` sets the state fields that do not start at zero.
    get_contributions : callable, optional
        `get_contributions(policy_state, scratch, curve_rows, feature_names, price_ticks)` returns
        `Explanation.contributions`. It is called directly after `predict_win_probability`.
    get_importances : callable, optional
        `get_importances(policy_state, feature_names)` returns the result of `Shader.get_importances`.
    choose_unshaded, learn_unshaded : callable, optional
        Replace `choose` and `learn` in second-price and fixed-price auctions. The defaults bid `auction.high` and
        learn nothing.
    is_control : bool, default False
        Whether `choose` is called even if no tick lies between the floor and the value.
    supports_goals, supports_win_rate, supports_weights : bool, default False
        Whether the policy applies `Auction.goal_target`, `Auction.win_rate` and `Outcome.weight`, respectively.
    needs_min_to_win : bool, default False
        Whether the policy needs a reported minimum to win in order to learn.

    Examples
    --------
    >>> @kernel
    ... def choose(model, auction):
    ...     return int(auction.high * model.own.ratio)
    >>> policy = Policy(choose, parameters={"ratio": Parameter(0.8, 0, 1)})
    """

    choose: Callable[[Model, Auction], int]
    learn: Callable[[Model, Auction, Outcome], None] = ignore_outcome
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    constants: Mapping[str, Any] = field(default_factory=dict)
    state_fields: tuple[tuple[Any, ...], ...] = ()
    scratch_fields: tuple[tuple[Any, ...], ...] = ()
    row_type: type = np.float64
    row_width: Callable[[Mapping[str, float], Tick], int] = lambda parameters, tick: 0
    curve_width: int = 0
    has_valid_rows: Callable[[NDArray[Any], Mapping[str, float], Tick], bool] = lambda *_: True
    structural_parameters: tuple[str, ...] = ()
    predict_win_probability: Callable[[Model, Auction, int], float] | None = None
    estimate_expected_surplus: Callable[[Model, Auction, float], tuple[float, float]] | None = None
    prefetch_rows: Callable[[Model, np.uint64, float], None] = skip_prefetch
    observe_no_bid: Callable[[Model, Auction, Outcome], None] = ignore_outcome
    initialize_state: Callable[[Any, Any], None] = lambda *_: None
    get_contributions: Callable[[Any, Any, NDArray[Any], list[str], int], dict[str, float]] = lambda *_: {}
    get_importances: Callable[[Any, list[str]], dict[str, float]] = lambda *_: {}
    choose_unshaded: Callable[[Model, Auction], int] = choose_max_bid
    learn_unshaded: Callable[[Model, Auction, Outcome], None] = ignore_outcome
    is_control: bool = False
    supports_goals: bool = False
    supports_win_rate: bool = False
    supports_weights: bool = False
    needs_min_to_win: bool = False
