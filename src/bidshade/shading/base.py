"""The bidding methods that Shader and the read-only Scorer share."""

import math
import time as wall_clock
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from msgspec.structs import astuple

from bidshade.budgeting.budget import normalize_campaign_name
from bidshade.budgeting.controller import MAX_PACING_MULTIPLIER
from bidshade.budgeting.goals import parse_goal
from bidshade.core.categories import format_category
from bidshade.core.errors import InputError
from bidshade.core.prices import create_price_error, is_valid_price, ticks_to_price
from bidshade.core.rng import create_random_state
from bidshade.core.timestamps import MAX_TIMESTAMP_SECONDS, parse_timestamp
from bidshade.core.validation import to_float, validate_number
from bidshade.shading import inputs
from bidshade.shading.bids import Bid, BidContext, Bids, Explanation
from bidshade.shading.candidates import Candidate, select_candidate, select_candidates
from bidshade.shading.explanation import explain_bid
from bidshade.shading.inputs import FIRST_PRICE
from bidshade.shading.limits import BINDING_LIMITS, NO_LIMITS, override_limits
from bidshade.shading.policy import MAX_FEATURES
from bidshade.shading.registry import POLICIES
from bidshade.shading.runtime.budget_calls import NO_BUDGET
from bidshade.shading.runtime.campaigns import validate_goal
from bidshade.shading.runtime.engine import UNTRACKED
from bidshade.shading.runtime.runner import BatchRunner

NAN = math.nan


class BaseShader:
    """A model that prices auctions. A subclass calls `_attach_model` before any other method."""

    _last_bid_id, _infers_losses = 0, False

    def _attach_model(self, policy: str, runner: BatchRunner) -> None:
        self._runner, self._arrays = runner, runner.arrays
        self.policy, self.name, self.parameters = policy, runner.name, dict(runner.arrays.parameters)
        self.definition, self.tick = POLICIES[self.name], ticks_to_price(self._arrays.tick, 1)
        # Cached to save attribute lookups in `bid` and `observe`.
        self._address, self._engine, self._lock = self._arrays.address, runner.engine, runner.lock
        self._campaigns, self._max_price = runner.campaigns, runner.max_price

    def bid(
        self,
        value: float | None = None,
        placement: Any = None,
        floor: float | None = 0.0,
        features: Mapping[str, Any] | None = None,
        timestamp: Any = None,
        campaign: Any = None,
        win_rate: float | None = None,
        auction: str = FIRST_PRICE,
        candidates: Iterable[Candidate | Mapping[str, Any]] | None = None,
        pace: float = 1.0,
        current_bid: float | None = None,
        goal: str | None = None,
        min_bid: float | None = None,
        max_bid: float | None = None,
        max_shade: float | None = None,
    ) -> Bid:
        """Choose the price for one auction.

        Request only bids that you will send: a bid that never gets a result may be learned as a loss.

        Parameters
        ----------
        value : float
            The most that the impression is worth to the buyer, in CPM, from 0 to 10**12 ticks. It is required
            unless `candidates` is passed.
        placement : str or number, optional
            The placement's identifier. 7, 7.0 and "7" are the same placement.
        floor : float or None, default 0
            The seller's minimum price, in CPM.
        features : mapping of str to str or number, optional
            Up to 32 features, in any order. None and "" mean missing. The feature "exchange" identifies the
            exchange for budgets and loss inference.
        timestamp : datetime, str or float, optional
            A datetime (UTC if naive), an ISO 8601 string or seconds since 1970. It supplies the hour and weekday.
            Without it, budgets use the wall clock.
        campaign : str, optional
            The campaign whose budget, goal and limits apply.
        win_rate : float, optional
            A target win probability for this bid, above 0 and at most 1. For `landscape`, `ts` and `d-ts`.
        auction : {"first-price", "second-price", "fixed-price"}, default "first-price"
            Only first-price bids are shaded. The other types get `current_bid` unchanged or, without it, the value,
            which a budget or goal may lower.
        candidates : iterable of Candidate or of mappings, optional
            The buyer's ads, instead of `value`. The highest eCPM becomes the value.
        pace : float, default 1
            A multiplier on the value, from 0 to 64, for callers with their own pacer.
        current_bid : float, optional
            The CPM that the buyer would bid without bidshade; 0 means no bid. `landscape` starts from it, and
            `control` sends it unchanged.
        goal : str, optional
            An objective for this bid, such as "roas=2", which overrides the campaign's.
        min_bid, max_bid : float, optional
            The lowest and the highest CPM price to bid. See `Limits`, which sets a campaign's defaults.
        max_shade : float, optional
            The largest fraction, from 0 to 1, to take off `current_bid`, or off the value without one.

        Returns
        -------
        Bid
            Its `price` is a multiple of `tick` from `floor` to `value`, an unchanged `current_bid`, or None for
            no bid.

        Raises
        ------
        InputError
            If an argument is invalid, or the policy does not support `win_rate` or `goal`.

        Examples
        --------
        >>> from bidshade import Shader
        >>> Shader("unshaded").bid(2.409, floor=0.30, features={"exchange": "adx1"}).price
        2.4
        >>> Shader("unshaded").bid(0.25, floor=0.30).price is None
        True
        """
        # Interpreter overhead dominates the cost of a bid. So floats and strings skip conversion, and this method and
        # `observe` call acquire and release directly and pass the kernel's arguments one by one.
        candidate = None
        if candidates is not None:
            if value is not None:
                raise InputError("pass either value or candidates, not both")
            candidate = select_candidate(candidates)
            value, campaign = (candidate.ecpm, candidate.campaign or campaign) if candidate else (0.0, None)
        if type(value) is not float:
            value = to_float(value, "value")
        if type(floor) is not float:
            floor = 0.0 if floor is None else to_float(floor, "floor")
        if current_bid is None:
            current_bid = NAN
        else:
            if type(current_bid) is not float:
                current_bid = to_float(current_bid, "current_bid")
            if not 0.0 <= current_bid <= self._max_price:
                raise create_price_error("current_bid", current_bid, self._arrays.tick)
        if placement is None:
            placement = ""
        if features is not None and (type(features) is not dict or len(features) > MAX_FEATURES):
            features = inputs.validate_features(features)
        try:
            if features:
                feature_count, encoded = len(features), "\0".join([placement, *features, *features.values()]).encode()
            else:
                feature_count, encoded = 0, str.encode(placement)
        except (TypeError, UnicodeEncodeError):
            feature_count, encoded = len(features or ()), inputs.encode_categories(placement, features or {})
        if timestamp is None:
            timestamp = NAN
        elif type(timestamp) is not float or not 0.0 <= timestamp <= MAX_TIMESTAMP_SECONDS:
            timestamp = parse_timestamp(timestamp)
        account_index, budget_time, goal_code, goal_target = NO_BUDGET, timestamp, 0, 0.0
        if campaign is not None and (budgeted_campaign := self._campaigns.find_campaign(campaign)):
            account_index, budget, (goal_code, goal_target) = budgeted_campaign
            budget_time = budget.to_local_time(wall_clock.time() if math.isnan(timestamp) else timestamp)
            if features:
                exchange = format_category(features.get("exchange"))
                if exchange not in self._campaigns.exchange_keys:
                    self._campaigns.register_exchanges([exchange])
        if goal is not None:
            validate_goal(self.definition, goal)
            goal_code, goal_target = parse_goal(goal, normalize_campaign_name(campaign))
        if pace != 1.0:
            pace = validate_number(pace, "pace", 0, MAX_PACING_MULTIPLIER)
        limits = NO_LIMITS if campaign is None or not self._campaigns.limits else self._campaigns.get_limits(campaign)
        if min_bid is not None or max_bid is not None or max_shade is not None:
            limits = override_limits(limits, min_bid, max_bid, max_shade)
        min_bid, max_bid, max_shade = limits
        target_win_rate = NAN if win_rate is None else self._runner.validate_win_rate(win_rate)
        shaded = auction is FIRST_PRICE or inputs.is_shaded(auction)
        self._lock.acquire()
        try:
            bid_id = self._last_bid_id + 1
            price, limit_code = self._engine.bid(
                self._address, encoded, feature_count, value, floor, timestamp, target_win_rate, shaded, account_index,
                budget_time, current_bid, goal_code, goal_target, pace, min_bid, max_bid, max_shade,
                bid_id if self._infers_losses else UNTRACKED,
            )  # fmt: skip
            if price < 0.0:
                raise self._create_bid_error(value, floor)
            self._last_bid_id = bid_id
        finally:
            self._lock.release()
        context = BidContext(
            encoded, feature_count, value, floor, timestamp, target_win_rate, shaded, account_index, budget_time,
            current_bid, goal_code, goal_target,
        )  # fmt: skip
        return Bid(price or None, context, bid_id, candidate, BINDING_LIMITS[limit_code])

    def bid_many(self, values: Any = None, *columns: Any, candidates: Any = None, **named_columns: Any) -> Bids:
        """Choose the prices for a batch of auctions. The results equal those of one call to `bid` per row.

        Parameters
        ----------
        values : array-like or data frame
            The CPM value of each auction. A pandas, Polars or Arrow frame supplies `value` and every other column
            that has the name of an argument or of a standard feature. An explicit argument overrides its column.
        *columns
            `placement`, `floor` and `features`, positionally.
        candidates : sequence of lists of Candidate, optional
            The ads of each auction, instead of `values`.
        **named_columns
            Any of `placement`, `floor`, `features`, `timestamp`, `campaign`, `win_rate`, `auction`, `current_bid`,
            `min_bid`, `max_bid` and `max_shade`, as in `bid`. Each is a column or one scalar for all rows, and NaN
            means missing.
            `features` maps names to columns or, with a frame, may list further column names.

        Returns
        -------
        Bids
            Its `prices` has NaN for no bid.

        Raises
        ------
        InputError
            If a column has the wrong length or an invalid entry.

        Examples
        --------
        >>> from bidshade import Shader
        >>> Shader("unshaded").bid_many([2.4, 0.1], placement=["top", "side"], floor=0.30).prices.tolist()
        [2.4, nan]
        """
        if (values is None) == (candidates is None):
            raise InputError("pass exactly one of values and candidates")
        winners = None
        if candidates is not None:
            winners = select_candidates(candidates)
            values = [ad.ecpm if ad else 0.0 for ad in winners]
            campaigns = inputs.parse_category_column(
                named_columns.get("campaign"), "campaign", len(winners)
            ).to_pylist()
            named_columns["campaign"] = [
                ad and (ad.campaign or campaign) for ad, campaign in zip(winners, campaigns, strict=True)
            ]
        auctions = self._runner.prepare_auctions(values, *columns, **named_columns)
        with self._lock:
            first_id, self._last_bid_id = self._last_bid_id + 1, self._last_bid_id + len(auctions)
            auctions.rows["id"] = np.arange(first_id, self._last_bid_id + 1)
            self._engine.run_batch(self._address, auctions.rows, auctions.keys, 0, len(auctions))
        return Bids(auctions, first_id, winners)

    def get_win_probability(self, bid: Bid, price: float) -> float:
        """Return the probability that `price` would win the auction of `bid` and be served.

        Parameters
        ----------
        bid : Bid
            The result of `bid`, which may be a no-bid.
        price : float
            A CPM price. The probability is 0 below the floor, and constant above the value.

        Returns
        -------
        float

        Raises
        ------
        InputError
            If an argument is invalid, or the policy does not model the win probability.
        """
        if type(bid) is not Bid or not max(bid.value, bid.floor) <= self._max_price:
            raise InputError(f"bid must be a Bid returned by this model's `bid`, got {bid!r}")
        self._runner.require_win_curve()
        return self.predict_win_probability(bid.context, validate_number(price, "price", 0, self._max_price))

    def predict_win_probability(self, context: BidContext, price: float) -> float:
        """Return the win probability at a CPM `price`. Internal: `context` must be valid for this shader."""
        with self._lock:
            return self._engine.predict_win_probability(self._address, *astuple(context), price)

    def explain(self, bid: Bid) -> Explanation:
        """Return the model's current predictions for a bid. The model is not changed.

        The curve is reliable near the prices that were bid, and an extrapolation far from them.

        Parameters
        ----------
        bid : Bid
            The result of `bid`.

        Returns
        -------
        Explanation
            The win probability, the expected surplus, the win curve and each input's contribution.

        Raises
        ------
        InputError
            If `bid` is not a Bid, or the policy does not model the win probability. `landscape`, `logistic`,
            `lognormal` and `particle-ts` do.
        """
        if type(bid) is not Bid:
            raise InputError(f"bid must be a Bid returned by Shader.bid, got {bid!r}")
        return explain_bid(self._runner, bid)

    def reseed(self, seed: int | None) -> None:
        """Reset the random state. Copies of one model explore identically unless each is reseeded.

        Parameters
        ----------
        seed : int or None
            The seed, >= 0. None takes a seed from the operating system.
        """
        with self._lock:
            self._arrays.rng[:] = create_random_state(seed)

    def _create_bid_error(self, value: float, floor: float) -> InputError:
        """Return the error that explains an INVALID_INPUT result from the engine."""
        for name, price in (("value", value), ("floor", floor)):
            if not is_valid_price(self._arrays.tick, price):
                return create_price_error(name, price, self._arrays.tick)
        return InputError("placement and features must not contain a NUL character")
