"""The Shader class, which adds learning, budgets and saving to the bidding methods of BaseShader."""

import math
import os
import secrets
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, Self

import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from bidshade.budgeting.budget import Budget, validate_distinct_campaigns
from bidshade.core import saved
from bidshade.core.categories import format_category
from bidshade.core.errors import InputError
from bidshade.core.prices import create_price_error, create_tick
from bidshade.core.rng import create_random_state
from bidshade.core.spec import parse_policy_name, parse_spec
from bidshade.core.timestamps import parse_timestamp
from bidshade.core.validation import to_float, validate_boolean, validate_integer, validate_number, validate_positive
from bidshade.shading import inputs
from bidshade.shading.base import BaseShader
from bidshade.shading.bids import Bid, BidContext, Bids
from bidshade.shading.limits import Limits
from bidshade.shading.migrations import migrate_state
from bidshade.shading.policies.quantiles import declare_numeric_features
from bidshade.shading.registry import POLICIES
from bidshade.shading.runtime.arrays import ModelArrays, get_record
from bidshade.shading.runtime.budget_calls import NO_BUDGET
from bidshade.shading.runtime.engine import CHARGE_ONLY, FIRST_REPORT, NOTICE_REPEATED, REVISION, UNTRACKED
from bidshade.shading.runtime.pages import get_changed_pages, join_pages, load_pages
from bidshade.shading.runtime.pending import SEQUENCE_BITS, SEQUENCE_MASK
from bidshade.shading.runtime.runner import INCOMPATIBLE_BID_MESSAGE, BatchRunner

NAN = math.nan
# Repeated reports are detected by `Bid.observed_by` and, for copies of a Bid, by the ids of this many recent bids.
# Both are stored negated after a loss.
_RECENT_ID_COUNT = 2**16
_MAX_PAID_RATIO = 1 + 1e-6  # the maximum of paid / bid; the excess over 1 allows for rounding


class Shader(BaseShader):
    """An online model that chooses bid prices for first-price auctions and learns from their results.

    Prices are CPM in one currency. Spend, surplus and budgets are in currency units, that is CPM / 1000.
    Threads may share an instance. For worker processes, copy or pickle it and call `reseed` on each copy.

    Parameters
    ----------
    policy : str, default "landscape"
        The policy's name, with optional parameters, such as "landscape:keep_wins=0.9".
    seed : int or None, default 0
        The seed for exploration, >= 0. None takes a seed from the operating system.
    tick : float, default 0.01
        The price increment in CPM, from 1e-9 to 1e9. Shaded bids are multiples of it.
    memory_mb : float, default 256
        The limit on learned state, in MiB. At the limit, the least used placements and categories are evicted.
    budgets : mapping of str to Budget, optional
        Budgets by campaign name. Campaigns without one are not limited.
    amounts : iterable of str, optional
        The features whose integer values are numeric rather than categorical. See `declare_numeric_features`.
    limits : mapping of str to Limits, optional
        Default price limits by campaign name. A campaign needs no budget to have limits.

    Attributes
    ----------
    policy : str
        The policy specification, as passed.
    name : str
        The policy's name, without parameters.
    parameters : dict of str to float
        All of the policy's parameter values, including defaults.
    definition : Policy
        The policy's kernels and state layout.
    tick, memory_mb : float
        As above.
    trained_on : list of int
        Hashes that identify the logs used in training, by which a replay detects that it is evaluating on them.

    Raises
    ------
    InputError
        If an argument is invalid, or two budget names differ only in case or spaces.

    Examples
    --------
    >>> shader = Shader(seed=0)
    >>> bid = shader.bid(2.40, placement="front-top", floor=0.30)
    >>> 0.30 <= bid.price <= 2.40
    True
    >>> shader.observe(bid, won=True)
    """

    def __init__(
        self,
        policy: str = "landscape",
        seed: int | None = 0,
        tick: float = 0.01,
        *,
        memory_mb: float = 256,
        budgets: Mapping[str, Budget] | None = None,
        amounts: Iterable[str] = (),
        limits: Mapping[str, Limits] | None = None,
    ) -> None:
        _, parameters = parse_spec(policy, POLICIES)
        self._initialize(policy, parameters, tick, memory_mb, seed)
        budgets = budgets or {}
        validate_distinct_campaigns(budgets, "budgets")
        self._campaigns.set_budgets((format_category(campaign), budget) for campaign, budget in budgets.items())
        self.declare_numeric_features(amounts)
        validate_distinct_campaigns(limits or {}, "limits")
        for campaign, campaign_limits in (limits or {}).items():
            self.set_limits(campaign, campaign_limits)

    def _initialize(
        self, policy: str, parameters: dict[str, float], tick: float, memory_mb: float, seed: int | None
    ) -> None:
        self.memory_mb = validate_positive(memory_mb, "memory_mb", 2**20)
        self.trained_on: list[int] = []
        name = parse_policy_name(policy)
        arrays = ModelArrays(POLICIES[name], parameters, create_tick(tick), self.memory_mb, create_random_state(seed))
        self._attach_model(policy, BatchRunner(name, arrays))
        self._instance_id, self._last_bid_id = secrets.randbits(61) + 1, _create_id(0)
        self._infers_losses = True
        _INSTANCES.add(self)
        self._recent_id_array = np.zeros(_RECENT_ID_COUNT, np.int64)
        self._recent_id_view = self._recent_id_array.data

    def observe(
        self,
        bid: Bid,
        won: bool,
        min_to_win: float | None = None,
        paid: float | None = None,
        weight: float = 1.0,
        submitted_price: float | None = None,
    ) -> None:
        """Learn from the result of one bid, and charge it to its budget.

        Results may be reported in any order, to this shader or to a copy. Only the first report of a bid is learned,
        but a win that follows a loss is still charged. If an exchange's losses arrive late or never, a bid that has
        no result after that exchange's measured notice delay is learned as a loss.

        Parameters
        ----------
        bid : Bid
            The result of `bid`. It is ignored if its `price` is None.
        won : bool
            Whether the ad was served and paid for. An auction win that was never served is a loss.
        min_to_win : float, optional
            The minimum bid that would have won, in CPM. It is ignored if it contradicts `won`.
        paid : float, optional
            The CPM paid for a second-price win, at most the submitted price, which is the default.
        weight : float, default 1
            The inverse of the result's sampling probability, from 1 to 10,000: 10 if 1 loss in 10 is reported. It
            applies to learning, never to a budget. The first weight other than 1 disables loss inference.
        submitted_price : float, optional
            The CPM price that was sent, if the caller changed `bid.price`. It is charged, and learned if it is from
            the floor to the value. With `won=False`, 0 means that the bid was not sent.

        Raises
        ------
        InputError
            If an argument is invalid, the policy does not support weights, or `bid` comes from a shader with an
            incompatible tick or budgets.

        Examples
        --------
        >>> shader = Shader()
        >>> shader.observe(shader.bid(2.40), won=False, min_to_win=2.50)
        >>> shader.outcome_count
        1
        """
        if type(weight) is not float or weight != 1.0:
            weight = self._runner.validate_weight(weight)
        if won is not True and won is not False:
            won = validate_boolean(won, "won")
        submitted_price = NAN if submitted_price is None else self._validate_submitted_price(bid, submitted_price, won)
        paid = NAN if paid is None else self._validate_paid(bid, paid, submitted_price)
        if min_to_win is None:
            min_to_win = NAN
        else:
            if type(min_to_win) is not float:
                min_to_win = to_float(min_to_win, "min_to_win")
            if not 0.0 <= min_to_win <= self._max_price:
                raise create_price_error("min_to_win", min_to_win, self._arrays.tick)
        if type(bid) is not Bid:
            raise InputError(f"bid must be a Bid returned by Shader.bid, got {bid!r}")
        if bid.price is None:
            return
        context, bid_id = bid.context, bid.id
        slot = bid_id & (_RECENT_ID_COUNT - 1)
        self._lock.acquire()
        try:
            recent_id, observer_id, instance_id = self._recent_id_view[slot], bid.observed_by, self._instance_id
            is_repeat = abs(recent_id) == bid_id or (observer_id != 0 and abs(observer_id) == instance_id)
            if is_repeat and not (
                won and context.account_index != NO_BUDGET and recent_id != bid_id and observer_id != instance_id
            ):
                return
            if not self._engine.observe(
                self._address, context.encoded_categories, context.feature_count, context.value, context.floor,
                context.time, context.win_rate, context.shaded, context.account_index, context.budget_time,
                context.current_bid, context.goal, context.goal_target, bid.price, submitted_price, won, min_to_win,
                paid, CHARGE_ONLY if is_repeat else FIRST_REPORT, bid_id, weight,
            ):  # fmt: skip
                raise InputError(INCOMPATIBLE_BID_MESSAGE)
            if won:
                bid.observed_by, self._recent_id_view[slot] = instance_id, bid_id
            else:
                bid.observed_by, self._recent_id_view[slot] = -instance_id, -bid_id
        finally:
            self._lock.release()

    def observe_many(
        self,
        bids: Bids,
        won: Any,
        min_to_win: Any = None,
        *,
        paid: Any = None,
        rows: Any = None,
        weight: Any = 1.0,
        submitted_price: Any = None,
    ) -> None:
        """Learn from the results of a batch, as by one call to `observe` per row.

        Parameters
        ----------
        bids : Bids
            The result of `bid_many`.
        won, min_to_win, paid, weight, submitted_price : array-like or scalar
            As in `observe`, with one entry per reported row, or one scalar for all. In `min_to_win` and `paid`,
            NaN means unknown, and in `submitted_price` unchanged.
        rows : array-like of int, optional
            The indexes in `bids` to report, in the order in which to learn them. By default, all rows.

        Raises
        ------
        InputError
            As in `observe`, or if a column has the wrong length or `rows` is out of range.
        """
        if not isinstance(bids, Bids):
            raise InputError(f"bids must be a Bids returned by Shader.bid_many, got {bids!r}")
        try:
            indexes = np.arange(len(bids))[slice(None) if rows is None else np.asarray(rows) if len(rows) else []]
        except (IndexError, TypeError) as error:
            raise InputError(f"rows must be indexes into bids: {error}") from error
        results, tick, row_count = bids._auctions[indexes], self._arrays.tick, len(indexes)
        records, ids = results.rows, bids.first_id + indexes
        records["won"] = won = inputs.parse_boolean_column(won, "won", row_count)
        records["min_to_win"] = inputs.parse_price_column(min_to_win, "min_to_win", tick, row_count, NAN)
        records["paid"] = inputs.parse_price_column(paid, "paid", tick, row_count, NAN)
        records["weight"] = self._runner.validate_weights(weight, row_count)
        sent_prices = records["price"]
        if submitted_price is not None:
            submitted = inputs.parse_price_column(submitted_price, "submitted_price", tick, row_count, NAN)
            for index in np.flatnonzero(np.where(sent_prices > 0, won & (submitted == 0), submitted > 0)):
                raise _create_submitted_price_error(sent_prices[index] or None, submitted[index])
            records["submitted_price"], sent_prices = submitted, np.where(np.isnan(submitted), sent_prices, submitted)
        for index in np.flatnonzero(won & (records["paid"] > sent_prices * _MAX_PAID_RATIO)):
            raise _create_overpayment_error(records["paid"][index], sent_prices[index])
        self._runner.validate_auctions(results)
        # A row is processed if it is the bid's first report, or a budgeted win that follows a reported loss.
        is_first, is_late_win = np.ones(row_count, bool), won & (records["account_index"] != NO_BUDGET)
        if rows is not None:
            is_first, is_late_win = (
                _mask_first_occurrences(indexes, is_first),
                _mask_first_occurrences(indexes, is_late_win),
            )
        with self._lock:
            observer_ids, recent_ids = bids.observed_by[indexes], self._recent_id_array[ids % _RECENT_ID_COUNT]
            is_first &= (np.abs(observer_ids) != self._instance_id) & (np.abs(recent_ids) != ids)
            is_late_win &= ~is_first & (observer_ids != self._instance_id) & (recent_ids != ids)
            for mask in (is_first, is_late_win):
                signs = np.where(won[mask], 1, -1)
                bids.observed_by[indexes[mask]] = signs * self._instance_id
                self._recent_id_array[ids[mask] % _RECENT_ID_COUNT] = signs * ids[mask]
        records["observed_price"] = records["price"] * (is_first | is_late_win)
        records["notice_timing"][is_late_win] = NOTICE_REPEATED
        self._runner.run_batch(results, first_bid=row_count, delay=0)

    def observe_context(
        self,
        context: BidContext,
        price: float,
        won: bool,
        min_to_win: float,
        paid: float = NAN,
        is_revision: bool = False,
    ) -> bool:
        """Observe a result without checking for repeats. Internal: the service's ledger deduplicates reports.

        Prices are CPM. A `price` of 0 means no bid, and NaN in `min_to_win` or `paid` means unknown. `is_revision`
        marks a win that corrects a learned loss. Return False, changing nothing, if `context` is out of range for
        this shader's tick or budgets.
        """
        report_kind = REVISION if is_revision else FIRST_REPORT
        with self._lock:
            return self._engine.observe(
                self._address, *astuple(context), price, NAN, won, min_to_win, paid, report_kind, UNTRACKED, 1.0
            )

    def disable_loss_inference(self) -> None:
        """Stop tracking open bids. Internal: the service keeps pending bids and applies their timeouts itself."""
        self._infers_losses = False

    @contextmanager
    def revert_bids(self) -> Iterator[None]:
        """On exit, undo all state changes of the block's `bid` calls. Internal: for the service's explanations.

        It requires that the shader has no budgets and that loss inference is disabled.
        """
        with self._lock:
            arrays = self._arrays
            views = [array.view(np.uint8) for array in (arrays.rng, arrays.policy_state, arrays.traffic_profile)]
            views.append(arrays.queue["cold_start_bid_count"])
            copies = [view.copy() for view in views]
            try:
                yield
            finally:
                for view, copy in zip(views, copies, strict=True):
                    view[:] = copy

    def get_importances(self, features: Iterable[str] = ()) -> dict[str, float]:
        """Return the effect size on the win probability of each input, and of each learned pair of inputs.

        Parameters
        ----------
        features : iterable of str, optional
            The names of the features to include. A model stores only their hashes.

        Returns
        -------
        dict of str to float
            The standard deviation of each effect on the log-odds over recent auctions, largest first. A pair is
            named "a x b". It is empty for policies other than `landscape`.
        """
        with self._lock:
            return self.definition.get_importances(get_record(self._arrays.policy_state), _format_names(features))

    def set_budget(self, campaign: Any, budget: Budget) -> None:
        """Add a budget for a campaign, or change the amount or goal of its budget. Recorded spend is kept.

        Parameters
        ----------
        campaign : str
            The campaign's name, matched without regard to case or surrounding spaces.
        budget : Budget
            The new settings.

        Raises
        ------
        InputError
            If `budget` is not a Budget, changes an existing budget's schedule, or has a goal that the policy does
            not support.
        """
        with self._lock:
            self._campaigns.set_budgets([(format_category(campaign), budget)])

    def set_limits(self, campaign: Any, limits: Limits) -> None:
        """Set a campaign's default price limits. They are saved with the model, and exported with it.

        Parameters
        ----------
        campaign : str
            The campaign's name, matched ignoring case and surrounding spaces.
        limits : Limits
            The limits, which replace all earlier ones. `Limits()` removes them.

        Raises
        ------
        InputError
            If `limits` is not a Limits.
        """
        with self._lock:
            self._campaigns.set_limits(campaign, limits)

    def declare_numeric_features(self, names: Iterable[str]) -> None:
        """Treat the integer values of these features as numbers rather than categories.

        A feature that has had a non-integer value is numeric anyway. Policies without features ignore the call.

        Parameters
        ----------
        names : iterable of str
            The feature names.
        """
        names = _format_names(names)
        if "numeric_feature_names" in (self._arrays.policy_state.dtype.names or ()):
            with self._lock:
                declare_numeric_features(self._arrays.policy_state[0], names)

    def without_budgets(self) -> Self:
        """Return a copy that has the learned state but no budgets."""
        settings, arrays = self.state()
        empty_arrays = {name: arrays[name][:0] for name in ("accounts", "controllers", "exchange_spend")}
        return self.from_state(saved.State(settings | {"budgets": {}}, {**arrays, **empty_arrays}))

    def spending(self, campaign: Any) -> dict[str, float]:
        """Return a summary of a budget's current period.

        Parameters
        ----------
        campaign : str
            The name of a budget.

        Returns
        -------
        dict of str to float
            In currency units: `limit`, the allowed spend; `spent`, the confirmed spend; and `held`, the amount
            reserved for bids whose cost is not yet reported.

        Raises
        ------
        InputError
            If the campaign has no budget.
        """
        status = self.budget_status(campaign)
        return {name: status[name] for name in ("limit", "spent", "held")}

    def budget_status(self, campaign: Any) -> dict[str, Any]:
        """Return the detailed status of a budget's current period.

        Parameters
        ----------
        campaign : str
            The name of a budget.

        Returns
        -------
        dict
            The keys of `spending`, the confirmed, estimated and presumed spend by exchange, the planned spend, and
            any alerts. Amounts are in currency units. docs/budgets.md describes them.

        Raises
        ------
        InputError
            If the campaign has no budget.
        """
        with self._lock:
            return self._campaigns.get_status(campaign)

    def reconcile_spend(self, campaign: Any, spent: float, until: Any, exchange: Any = None) -> None:
        """Replace a budget's recorded and estimated spend with a billing report. The call is idempotent.

        Parameters
        ----------
        campaign : str
            The name of a budget.
        spent : float
            The amount billed, in currency units, for the bids from the start of the period to before `until`.
        until : datetime, str or float
            A datetime, an ISO 8601 string or seconds since 1970. The end of a period covers that whole period.
            A report with an earlier `until` than the last one of its period is ignored.
        exchange : str, optional
            The bids' `exchange` feature. By default, `spent` is the total over all exchanges.

        Raises
        ------
        InputError
            If the campaign has no budget, `spent` is negative, or `until` is not in one of the last four periods.
        """
        until, exchange = parse_timestamp(until, "until"), None if exchange is None else format_category(exchange)
        with self._lock:
            self._campaigns.reconcile_spend(campaign, spent, until, exchange)

    @property
    def outcome_count(self) -> int:
        """The number of first-price results learned so far, including inferred losses."""
        return int(self._arrays.tables[0].header["clock"][0])

    def with_policy(self, policy: str) -> "Shader":
        """Return a copy that has the learned state, and different parameters of the same policy.

        Parameters
        ----------
        policy : str
            A policy specification, such as "landscape:keep_wins=0.9".

        Returns
        -------
        Shader

        Raises
        ------
        InputError
            If `policy` is invalid, names another policy, or changes a parameter that the learned state depends on.
        """
        parameters, state = self.parse_compatible_parameters(policy), self.state()
        state.settings.update(policy=policy, parameters=parameters)
        return self.from_state(state)

    def parse_compatible_parameters(self, policy: str) -> dict[str, float]:
        """Return the parameters of `policy`. Raise InputError if it cannot use this shader's learned state."""
        definition, parameters = parse_spec(policy, POLICIES)
        if definition is not self.definition or not self._is_compatible(parameters):
            raise _create_incompatibility_error(self.policy, policy)
        return parameters

    def save(self, path: str | os.PathLike[str]) -> None:
        """Atomically write the complete state, including budgets and open bids, to a file.

        Parameters
        ----------
        path : str or path-like
            The file to create or replace. It is a versioned zip archive of JSON and NumPy arrays, with no pickles.

        Raises
        ------
        InputError
            If `path` is not a regular file, or no file can be created in its directory.
        """
        saved.save_state_file(path, "shader", self.state())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Load a shader written by `save`.

        Parameters
        ----------
        path : str or path-like
            The model file. Files in an earlier format are migrated.

        Returns
        -------
        Shader
            A shader that continues with exactly the bids that the saved one would have made.

        Raises
        ------
        InputError
            If the file is corrupt, has a newer format, or does not contain a shader.
        OSError
            If the file cannot be opened.
        """
        return saved.load_state_file(path, "shader", cls.from_state)

    @property
    def settings(self) -> dict[str, Any]:
        """The JSON-compatible part of the saved state."""
        names = ("policy", "parameters", "tick", "memory_mb", "trained_on")
        return {name: getattr(self, name) for name in names} | {
            "version": saved.FORMAT_VERSION,
            "budgets": {name: asdict(campaign.budget) for name, campaign in self._campaigns.by_name.items()},
            "limits": {name: asdict(limits) for name, limits in self._campaigns.limits.items()},
            "exchange_names": [*self._campaigns.exchange_keys],
        }

    def state(self) -> saved.State:
        """Return a copy of the complete state, for `from_state`."""
        with self._lock:
            arrays = self._arrays
            copies = {name: array for table in arrays.tables for name, array in table.copy_rows().items()}
            copies |= {"rng": arrays.rng.copy(), "recent": self._recent_id_array[self._recent_id_array != 0]}
            return saved.State(self.settings, arrays.get_shared_state() | arrays.get_local_state() | copies)

    @classmethod
    def from_state(cls, state: saved.State) -> Self:
        """Create a shader from the result of `state`, in any format version. Raise ValueError if it is invalid."""
        definition, defaults = parse_spec(state.settings["policy"], POLICIES)
        settings, shader = state.settings, cls.__new__(cls)
        parameters = {name: float(settings["parameters"].get(name, default)) for name, default in defaults.items()}
        for name, number in parameters.items():
            if not definition.parameters[name].is_valid(number):
                raise ValueError(f"parameter {name!r} is {number:g}, which is out of range")
        shader._initialize(settings["policy"], parameters, settings["tick"], settings["memory_mb"], 0)
        settings, arrays = migrate_state(state, shader._arrays)
        shader.trained_on = [validate_integer(log_hash, "trained_on", 0, 2**53) for log_hash in settings["trained_on"]]
        shader._arrays.load_shared_state(arrays)
        for table in shader._arrays.tables:
            table.load_rows(0, arrays[f"{table.prefix}entries"], arrays[f"{table.prefix}rows"])
        shader._arrays.validate_state()
        shader._arrays.rng[:] = arrays["rng"]
        shader._recent_id_array[np.abs(arrays["recent"]) % _RECENT_ID_COUNT] = arrays["recent"]
        if "queue" in arrays:
            shader._arrays.load_local_state(arrays)
            shader._last_bid_id = _create_id(int(arrays["queue"]["newest_id"][0]))
        shader._campaigns.register_exchanges(settings["exchange_names"])
        for campaign, fields in settings["limits"].items():
            shader.set_limits(campaign, Limits(**fields))
        if (budget_count := len(settings["budgets"])) > len(arrays["accounts"]):
            raise ValueError(f"array 'accounts' has {len(arrays['accounts'])} records, expected {budget_count}")
        shader._campaigns.set_budgets(
            ((name, Budget(**fields)) for name, fields in settings["budgets"].items()), is_loading=True
        )
        return shader

    def get_changes(self, since: int) -> tuple[saved.State, dict[int, bytes]]:
        """Return an incremental checkpoint: the head, and the pages of rows changed after `outcome_count` was `since`.

        The head is all state except the rows and this process's open bids.
        """
        with self._lock:
            head = self._arrays.get_shared_state() | {"rng": self._arrays.rng.copy()}
            return saved.State(self.settings, head), get_changed_pages(self._arrays.tables, since)

    def apply_changes(self, head: saved.State, pages: Mapping[int, bytes]) -> None:
        """Apply the result of another shader's `get_changes`. This shader keeps its random state."""
        if (version := head.settings.get("version")) != saved.FORMAT_VERSION:
            raise InputError(
                f"the leader's checkpoint has format version {version}, expected {saved.FORMAT_VERSION}; "
                "stop all processes of the other version before starting this one"
            )
        if not self._is_compatible(head.settings["parameters"]):
            raise _create_incompatibility_error(head.settings["policy"], self.policy)
        with self._lock:
            self._arrays.load_shared_state(head.arrays)
            load_pages(self._arrays.tables, pages)

    @classmethod
    def from_changes(cls, head: saved.State, pages: Mapping[int, bytes]) -> Self:
        """Create a shader from the latest head and the latest version of every page from `get_changes`."""
        row_type = parse_spec(head.settings["policy"], POLICIES)[0].row_type
        arrays = {**head.arrays, **join_pages(head.arrays, pages, row_type), "recent": np.zeros(0, np.int64)}
        return cls.from_state(saved.State(head.settings, arrays))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_state, (self.state(),)

    def __repr__(self) -> str:
        return f"Shader({self.policy!r}, tick={self.tick})"

    def _is_compatible(self, parameters: Mapping[str, float]) -> bool:
        """Return whether a model trained with `parameters` has the same state layout and meaning as this one."""
        return all(parameters.get(name) == self.parameters[name] for name in self.definition.structural_parameters)

    def _validate_paid(self, bid: Bid, paid: float, submitted_price: float) -> float:
        paid = validate_number(paid, "paid", 0, self._max_price)
        price = getattr(bid, "price", None) if math.isnan(submitted_price) else submitted_price
        if price and paid > price * _MAX_PAID_RATIO:
            raise _create_overpayment_error(paid, price)
        return paid

    def _validate_submitted_price(self, bid: Bid, submitted_price: float, won: bool) -> float:
        submitted_price = validate_number(submitted_price, "submitted_price", 0, self._max_price)
        if isinstance(bid, Bid) and (won and not submitted_price if bid.price else submitted_price):
            raise _create_submitted_price_error(bid.price, submitted_price)
        return submitted_price


def _format_names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else [*map(format_category, names)]


def _create_incompatibility_error(source: str, target: str) -> InputError:
    return InputError(f"the state learned by policy {source!r} is incompatible with policy {target!r}")


def _create_overpayment_error(paid: float, price: float) -> InputError:
    return InputError(f"paid must be a CPM price of at most the bid {price}, got {paid}")


def _create_submitted_price_error(price: float | None, submitted_price: float) -> InputError:
    expected = "0 if the shader made no bid" if price is None else "above 0 for a win"
    return InputError(f"submitted_price must be {expected}, got {submitted_price}")


def _mask_first_occurrences(indexes: NDArray[np.int64], mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return `mask` with only its first true entry for each distinct value of `indexes`."""
    is_first = np.zeros(len(indexes), bool)
    is_first[np.flatnonzero(mask)[np.unique(indexes[mask], return_index=True)[1]]] = True
    return is_first


def _create_id(last_id: int) -> int:
    """Return a bid id with a new random prefix and the sequence number of `last_id`."""
    return (secrets.randbits(29) + 1) << SEQUENCE_BITS | last_id & SEQUENCE_MASK


def _regenerate_id_prefixes() -> None:
    """Give a forked child new id prefixes. Otherwise workers would reuse ids, which `observe` treats as repeats."""
    for shader in _INSTANCES:
        shader._last_bid_id = _create_id(shader._last_bid_id)


_INSTANCES: weakref.WeakSet[Shader] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_regenerate_id_prefixes)
