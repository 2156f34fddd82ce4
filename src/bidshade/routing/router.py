"""The Router class, which chooses the exchange on which to buy the next impression."""

import os
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidshade.core import saved
from bidshade.core.errors import InputError
from bidshade.core.jit import compile_for_types
from bidshade.core.rng import create_random_state
from bidshade.core.validation import validate_boolean, validate_number
from bidshade.routing.arm_statistics import (
    BID_FLAG,
    CLICK_FLAG,
    FLAG_COUNT,
    IMPRESSION_FLAG,
    PRICE_FLAG,
    PRICE_SUM,
    SAVED_COLUMN_COUNT,
    TOTALS_OFFSET,
    FloatArray,
)
from bidshade.routing.choice import Choice, validate_exchange_names
from bidshade.routing.click_quality import (
    ARM_CODE_FACTOR,
    QUALITY_COLUMN_COUNT,
    QUALITY_STEP_COUNT,
    RECENT_RESULT_COUNT,
    WIN_COUNT,
    WON_VALUE_SUM,
    find_best_path,
    record_path_bid,
)
from bidshade.routing.engine import AvailabilityMask, build_record_function, build_select_function, create_routing_model
from bidshade.routing.migrations import migrate_router_state

__all__ = ["Choice", "ExchangeTotals", "Router"]

_STATE_KIND = "router"
# Above any real CPM in any currency, and low enough that no sum overflows.
_MAX_PRICE = 1e15
_WIN_FLAGS = BID_FLAG | IMPRESSION_FLAG


@dataclass(frozen=True)
class ExchangeTotals:
    """Everything reported for one exchange, without decay.

    Attributes
    ----------
    bids, impressions, clicks : int
        Counts. `bids` includes lost bids.
    spend : float
        Money spent: the sum of the CPMs paid, divided by 1000.
    ctr : float or None
        Clicks per impression. None without impressions.
    cpm : float or None
        The mean CPM paid. None without reported prices.
    """

    bids: int
    impressions: int
    clicks: int
    spend: float
    ctr: float | None
    cpm: float | None


class Router:
    """Learns the cheapest exchange whose click rate (CTR) is at least (1 - alpha) times the best.

    A router is thread-safe, and can be copied and pickled.

    Parameters
    ----------
    exchanges : iterable of str
        One or more distinct, non-empty names.
    alpha : float, default 0.1
        The fraction of the best CTR that may be given up for a lower price, from 0 to 1.
    seed : int or None, default 0
        The random seed. None takes one from the operating system.
    policy : str, default "auto"
        "auto", "cs-ucb", "cc-ucb", "cs-ts", "cs-etc", "pe-cs" or "knapsack". Parameters may follow the name, as in
        "cs-ucb:horizon=10000,padding=2".
    half_life : float, optional
        The number of impressions, at least 1, over which past observations lose half their weight. Use it for markets
        that drift, and make it long enough to span hundreds of clicks. By default nothing decays.

    Attributes
    ----------
    exchanges : tuple of str
        The current exchanges. Like `alpha`, `policy` and `half_life`, it is read-only.

    Raises
    ------
    InputError
        If a parameter is invalid.

    Examples
    --------
    >>> router = Router(["adx1", "adx2"], alpha=0.1, seed=0)
    >>> choice = router.choose(available=["adx2"])
    >>> router.observe(choice, price=0.72), router.observe(choice, clicked=True)
    (True, True)
    >>> router.totals()["adx2"].ctr
    1.0
    """

    def __init__(
        self,
        exchanges: Iterable[str],
        alpha: float = 0.1,
        seed: int | None = 0,
        policy: str = "auto",
        *,
        half_life: float | None = None,
    ) -> None:
        names = validate_exchange_names(exchanges)
        if not names:
            raise InputError("exchanges must name at least one exchange, got none")
        definition, arms, self._settings, self._policy_state, self._rng = create_routing_model(
            policy, len(names), alpha, seed, half_life
        )
        self._policy = policy
        self._alpha = float(alpha)
        self._half_life = None if half_life is None else float(half_life)
        self._lock = threading.Lock()
        self._set_exchanges(names, arms, np.zeros((len(names), QUALITY_COLUMN_COUNT)))
        arrays = (arms, self._settings, self._policy_state)
        self._select_exchanges = compile_for_types(
            build_select_function(definition.choose_arms),
            *arrays,
            self._rng,
            self._all_available_mask,
            self._order_buffer,
        )
        self._record_outcome = compile_for_types(build_record_function(definition.update_policy), *arrays, 0, 0, 0.0)

    @property
    def exchanges(self) -> tuple[str, ...]:
        """The names of the current exchanges."""
        return self._exchange_names

    @property
    def alpha(self) -> float:
        """The tolerated shortfall in click rate, as a fraction of the best click rate."""
        return self._alpha

    @property
    def policy(self) -> str:
        """The `policy` passed to the constructor."""
        return self._policy

    @property
    def half_life(self) -> float | None:
        """The `half_life` passed to the constructor."""
        return self._half_life

    def choose(self, available: Iterable[str] | None = None) -> Choice:
        """Choose the exchange for one request.

        Parameters
        ----------
        available : iterable of str, optional
            The exchanges allowed for this request; by default all. The best CTR is then the best among these.

        Returns
        -------
        Choice
            Buy on its `exchange`, and pass it to `observe`.

        Raises
        ------
        InputError
            If `available` is empty, or has an unknown or repeated name.
        """
        names = None if available is None else validate_exchange_names(available)
        with self._lock:
            mask = self._all_available_mask if names is None else self._build_availability_mask(names)
            code = self._select_exchanges(
                self._arm_statistics, self._settings, self._policy_state, self._rng, mask, self._order_buffer
            )
            if code >= 0:  # see `build_select_function`
                order = self._single_exchange_orders[code]
            else:
                order = tuple(map(self._exchange_names.__getitem__, self._order_buffer[: -1 - code].tolist()))
        return Choice.create_unchecked(order)

    def observe(
        self,
        choice: Choice,
        clicked: bool = False,
        price: float | None = None,
        *,
        won: bool = True,
        exchange: str | None = None,
        value: float | None = None,
    ) -> bool:
        """Report an impression and its price, a click, or a lost bid.

        A choice's bid, impression, price and click are each counted once, in whichever order they are reported.

        Parameters
        ----------
        choice : Choice
            The result of `choose`. Its `reported` attribute is updated.
        clicked : bool, default False
            Whether the impression was clicked.
        price : float, optional
            The CPM paid, at least 0. A new impression needs it, unless `clicked` is true.
        won : bool, default True
            False reports a lost bid, which has no price and no click.
        exchange : str, optional
            The step of the cascade `choice.order` that the report is for; by default the first.
        value : float, optional
            The impression's value as a CPM. A `Buyer` passes it, to measure clicks per unit of value.

        Returns
        -------
        bool
            Whether any part of the report had not been counted before.

        Raises
        ------
        InputError
            If an argument is invalid, or the exchange is unknown or not in `choice`. The router is then unchanged.
        """
        if not isinstance(choice, Choice):
            raise InputError(f"choice must be a Choice, got {choice!r}")
        flags = _WIN_FLAGS if won is True or validate_boolean(won, "won") else BID_FLAG
        if clicked is not False and validate_boolean(clicked, "clicked"):
            flags |= CLICK_FLAG
        if price is not None:
            if type(price) is not float or not 0.0 <= price <= _MAX_PRICE:
                price = validate_reported_price(price)
            flags |= PRICE_FLAG
        value = value and validate_reported_price(value, "value")
        if not won and flags != BID_FLAG:
            raise InputError(f"a lost bid (won=False) has no click or price, got clicked={clicked!r}, price={price!r}")
        if exchange is None:
            exchange, shift = choice.exchange, 0
        elif exchange in choice.order:
            shift = FLAG_COUNT * choice.order.index(exchange)
        else:
            raise InputError(f"exchange {exchange!r} is not in this choice; expected one of {choice.order}")
        if exchange is None:
            raise InputError("choice.exchange is None, so there is no bid to report")
        with self._lock:
            arm = self.get_exchange_index(exchange)
            new_flags = flags & ~(choice.reported >> shift)
            if not new_flags:
                return False
            if flags == _WIN_FLAGS:
                raise InputError("price is required for an impression, got None; report a lost bid with won=False")
            self._record_outcome(self._arm_statistics, self._settings, self._policy_state, arm, new_flags, price or 0.0)
            choice.reported |= new_flags << shift
            if value is not None and new_flags & BID_FLAG:
                self._quality_statistics[arm, RECENT_RESULT_COUNT] += 1
            if value and new_flags & PRICE_FLAG:
                self._quality_statistics[arm, WON_VALUE_SUM] += value
                self._quality_statistics[arm, WIN_COUNT] += 1
        return True

    def find_best_path(self, paths: NDArray[Any], count: int, records_bid: bool) -> tuple[str, float]:
        """Return the best path's exchange, and the fraction of its value to bid for. Used by `choose_path`."""
        with self._lock:
            code = find_best_path(
                self._arm_statistics, self._quality_statistics, paths, count, self._alpha, records_bid
            )
            return self._exchange_names[code // ARM_CODE_FACTOR], code % ARM_CODE_FACTOR / QUALITY_STEP_COUNT

    def record_path_bid(self, exchange: str) -> None:
        """Count a bid that `find_best_path` did not record. Used by the service."""
        with self._lock:
            record_path_bid(self._quality_statistics, self.get_exchange_index(exchange))

    def add_exchange(self, name: str) -> None:
        """Add an exchange with no observations.

        Parameters
        ----------
        name : str
            The exchange's name.

        Raises
        ------
        InputError
            If `name` is empty or already in use.
        """
        with self._lock:
            names = validate_exchange_names([*self._exchange_names, name])
            arrays = (np.pad(array, ((0, 1), (0, 0))) for array in (self._arm_statistics, self._quality_statistics))
            self._set_exchanges(names, *arrays)

    def remove_exchange(self, name: str) -> None:
        """Remove an exchange with its observations and totals. Later reports for it are rejected.

        Parameters
        ----------
        name : str
            The exchange's name.

        Raises
        ------
        InputError
            If `name` is unknown, or is the only exchange.
        """
        with self._lock:
            arm = self.get_exchange_index(name)
            if len(self._exchange_names) == 1:
                raise InputError(f"cannot remove {name!r}: a router needs at least one exchange")
            arrays = (np.delete(array, arm, axis=0) for array in (self._arm_statistics, self._quality_statistics))
            self._set_exchanges(self._exchange_names[:arm] + self._exchange_names[arm + 1 :], *arrays)

    def totals(self) -> dict[str, ExchangeTotals]:
        """Return each exchange's counts, spend and rates. They do not decay with `half_life`.

        Returns
        -------
        dict of str to ExchangeTotals
            By exchange name.
        """
        with self._lock:
            totals = self._arm_statistics[:, TOTALS_OFFSET : TOTALS_OFFSET + PRICE_SUM + 1].tolist()
            rows = zip(self._exchange_names, totals, strict=True)
        return {
            name: ExchangeTotals(
                int(bids),
                int(impressions),
                int(clicks),
                spend=price_sum / 1000,
                ctr=clicks / impressions if impressions else None,
                cpm=price_sum / prices if prices else None,
            )
            for name, (bids, impressions, clicks, prices, price_sum) in rows
        }

    def reseed(self, seed: int | None) -> None:
        """Reset the random generator, for example so that copies of a router make independent choices.

        Parameters
        ----------
        seed : int or None
            The new seed. None takes one from the operating system.

        Raises
        ------
        InputError
            If `seed` is invalid.
        """
        with self._lock:
            self._rng = create_random_state(seed)

    def state(self) -> saved.State:
        """Return a snapshot for `from_state`.

        Returns
        -------
        State
            Copies of the settings and of all arrays, including the random generator's.
        """
        with self._lock:
            settings = {
                "exchanges": list(self._exchange_names),
                "alpha": self._alpha,
                "policy": self._policy,
                "half_life": self._half_life,
            }
            return saved.State(settings, {name: array.copy() for name, array in self._get_saved_arrays().items()})

    @classmethod
    def from_state(cls, state: saved.State) -> "Router":
        """Create a router from a snapshot.

        Parameters
        ----------
        state : State
            The result of `state`, in the current format or an earlier one.

        Returns
        -------
        Router
            A router that makes the same choices as the original would.

        Raises
        ------
        InputError
            If an array is missing, has the wrong shape or type, or has a negative or non-finite element.
        """
        router = cls(**state.settings)
        arrays = migrate_router_state(state).arrays
        for name, array in router._get_saved_arrays().items():
            saved_array = arrays.get(name)
            if saved_array is None or saved_array.shape != array.shape or saved_array.dtype != array.dtype:
                raise InputError(f"the router's {name} array must be {array.dtype} with shape {array.shape}")
            if not (np.isfinite(saved_array) & (saved_array >= 0)).all():
                raise InputError(f"the router's {name} array contains a negative number, NaN or infinity")
            array[...] = saved_array
        return router

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the router's state to a file.

        Parameters
        ----------
        path : str or path-like
            The file to create or replace.
        """
        saved.save_state_file(path, _STATE_KIND, self.state())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Router":
        """Read a router from a file.

        Parameters
        ----------
        path : str or path-like
            A file written by `save`.

        Returns
        -------
        Router
            The saved router, including the state of its random generator.

        Raises
        ------
        InputError
            If the file is corrupt, is not a saved router, or has a newer format.
        """
        return saved.load_state_file(path, _STATE_KIND, cls.from_state)

    def __reduce__(self) -> tuple[Any, tuple[saved.State]]:
        return type(self).from_state, (self.state(),)

    def __repr__(self) -> str:
        return f"Router({list(self._exchange_names)}, alpha={self._alpha}, policy={self._policy!r})"

    def _get_saved_arrays(self) -> dict[str, np.ndarray]:
        return {
            "arm_statistics": self._arm_statistics[:, :SAVED_COLUMN_COUNT],
            "quality_statistics": self._quality_statistics,
            "policy_state": self._policy_state,
            "rng": self._rng,
        }

    def _set_exchanges(self, names: tuple[str, ...], arms: FloatArray, quality_statistics: FloatArray) -> None:
        self._exchange_names = names
        self._arm_statistics, self._quality_statistics = arms, quality_statistics
        self.exchange_indexes = {name: arm for arm, name in enumerate(names)}
        self._single_exchange_orders: list[tuple[str, ...]] = [(name,) for name in names]
        self._all_available_mask = np.ones(len(names), np.bool_)
        self._order_buffer = np.zeros(len(names), np.int64)

    def get_exchange_index(self, name: str) -> int:
        """Return the exchange's arm index. Raise InputError if `name` is unknown."""
        try:
            return self.exchange_indexes[name]
        except (KeyError, TypeError):
            raise InputError(f"unknown exchange {name!r}; the router has {', '.join(self._exchange_names)}") from None

    def _build_availability_mask(self, available: tuple[str, ...]) -> AvailabilityMask:
        if not available:
            raise InputError("available must name at least one exchange, got none")
        mask = np.zeros(len(self._exchange_names), np.bool_)
        for name in available:
            mask[self.get_exchange_index(name)] = True
        return mask


def validate_reported_price(price: Any, name: str = "price") -> float:
    return validate_number(price, name, 0, _MAX_PRICE)
