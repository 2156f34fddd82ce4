"""The compiled entry points around a policy, which connect it to the shader's budgets and pending bids."""

import math
import struct
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np

from bidshade.core.jit import compile_cached, compile_for_types, compile_nogil, kernel
from bidshade.core.prices import (
    compute_matching_ticks,
    is_valid_price,
    price_to_ticks,
    round_down_to_ticks,
)
from bidshade.shading.bids import KernelBidContext
from bidshade.shading.limits import NO_LIMIT, NO_LIMITS, KernelLimits
from bidshade.shading.policy import MAX_FEATURES, Auction, Model, Outcome, Policy, ignore_outcome
from bidshade.shading.runtime import pending
from bidshade.shading.runtime.arrays import (
    EngineState,
    create_constants_dtype,
    create_scratch_dtype,
    create_state_dtype,
    view_engine_state,
    view_model,
)
from bidshade.shading.runtime.budget_calls import NO_BUDGET, apply_budget, record_budget_bid, record_budget_notice
from bidshade.shading.runtime.decoding import decode_auction, find_separator, keys_to_auction
from bidshade.shading.runtime.pricing import (
    Pacing,
    PricedBid,
    apply_pacing,
    create_price_kernel,
    create_probability_kernel,
)

# Values of a row's `notice_timing`. The result is reported after the delay; immediately; immediately as a loss and
# then, if won, as a win after the delay; or by the caller as a win after its own report of a loss.
NOTICE_DELAYED, NOTICE_IMMEDIATE, NOTICE_LATE_WIN, NOTICE_REPEATED = range(4)
# Values of `report_kind`: a bid's first report; a win that corrects a learned loss; such a win, only charged.
FIRST_REPORT, REVISION, CHARGE_ONLY = range(3)
UNTRACKED = 0  # passed as the bid id if the caller reports every result, so that no loss is inferred
# Bits of a row's `omit_minimum_flags`: the results for which a simulated exchange omits the minimum to win.
OMIT_IF_SERVED, OMIT_IF_OUTBID, OMIT_IF_UNSERVED = 1, 2, 4
INVALID_INPUT = -1.0  # returned by `PolicyEngine.bid` instead of a price


# One auction of a batch: the fields of KernelBidContext, the bid `price` (0 for no bid), and the result to learn.
# Prices are CPM. A row is observed only if `observed_price` is nonzero. If `price_to_beat` is nonzero, bidding derives
# `observed_price`, `won` and `paid` from it. `submitted_price` is NaN unless the caller changed the price.
AUCTION_ROW = np.dtype(
    [
        ("value", "f8"), ("floor", "f8"), ("time", "f8"), ("win_rate", "f8"), ("budget_time", "f8"),
        ("price", "f8"), ("observed_price", "f8"), ("min_to_win", "f8"), ("price_to_beat", "f8"),
        ("current_bid", "f8"), ("goal", "i8"), ("goal_target", "f8"), ("paid", "f8"), ("exchange_key", "u8"),
        *((name, "f8") for name in (*KernelLimits._fields, "submitted_price")),
        ("id", "i8"), ("weight", "f8"), ("account_index", "i4"), ("shaded", "?"), ("won", "?"),
        ("omit_minimum_flags", "u1"), ("notice_timing", "u1"),
    ],
    align=True,
)  # fmt: skip


# One of several offers of the same impression. `gross_value` is its value before fees. PATH_INPUTS packs all fields
# except the last two, which `PolicyEngine.estimate_paths` writes.
PATH_ROW = np.dtype(
    [
        *((name, "f8") for name in ("value", "floor", "time", "win_rate", "budget_time", "current_bid", "goal_target")),
        *((name, "i8") for name in ("shaded", "account_index", "goal", "feature_count", "exchange_index")),
        *((name, "f8") for name in ("gross_value", "pacing_multiplier", "max_bid")),
        ("expected_surplus", "f8"), ("expected_value", "f8"),
    ]
)  # fmt: skip
PATH_INPUTS = struct.Struct("=7d5q3d")


@kernel
def _row_to_context(row: Any) -> KernelBidContext:
    return KernelBidContext(
        row.value, row.floor, row.time, row.win_rate, bool(row.shaded), row.account_index, row.budget_time,
        row.current_bid, row.goal, row.goal_target,
    )  # fmt: skip


@kernel
def _create_outcome(
    model: Model, ticks: int, won: bool, min_to_win: float, paid: float, is_revision: bool, weight: float
) -> Outcome:
    """Build an Outcome, discarding a `min_to_win` (CPM, or NaN) that contradicts `won`."""
    reported_ticks = 0 if math.isnan(min_to_win) else compute_matching_ticks(model.tick, min_to_win)
    if won and reported_ticks > ticks:
        reported_ticks = 0  # a winning bid cannot be below the minimum
    min_ticks = reported_ticks + (reported_ticks == ticks and not won)  # a lost tie needs one more tick
    return Outcome(
        ticks, won, min_ticks if (min_ticks <= ticks) == won else 0, reported_ticks, paid, is_revision, weight
    )


@kernel
def _load_auction(model: Model, bid: Any) -> Auction:
    """Build an Auction from a PENDING_BID record."""
    for index in range(bid.feature_count):
        model.feature_keys[index], model.packed_numbers[index] = bid.feature_keys[index], bid.packed_numbers[index]
    return Auction(
        bid.value, bid.value, bid.low, bid.high, bid.time, bid.win_rate, bid.placement,
        model.feature_keys[: bid.feature_count], model.packed_numbers[: bid.feature_count], bid.current_bid, math.inf,
        bid.shaded, bid.goal, bid.goal_target,
    )  # fmt: skip


class PolicyEngine:
    """The entry points of one policy. Each is compiled on first use, and takes `ModelArrays.address` first."""

    def __init__(self, policy: Policy) -> None:
        # Kernels cannot read attributes of `policy`, so they capture its parts as closure variables.
        compute_price, predict_at_price = create_price_kernel(policy), create_probability_kernel(policy)
        learn, learn_unshaded, observe_no_bid = policy.learn, policy.learn_unshaded, policy.observe_no_bid
        estimate_surplus, prefetch_rows = policy.estimate_expected_surplus, policy.prefetch_rows
        is_learning = learn is not ignore_outcome
        state_dtype, scratch_dtype = create_state_dtype(policy), create_scratch_dtype(policy)
        constants_dtype, row_type = create_constants_dtype(policy), np.dtype(policy.row_type)

        @kernel
        def compute_bid(
            model: Model, state: EngineState, context: KernelBidContext, unpaced: Auction, exchange_key: np.uint64,
            pace: float, limits: KernelLimits, bid_id: int, weight: float,
        ) -> PricedBid:  # fmt: skip
            """Price an auction, and record the bid in the budget and the pending queue."""
            budget_multiplier, max_ticks = apply_budget(state, context, exchange_key, unpaced.value, True)
            pacing, feedback_index, is_probe = Pacing(pace, budget_multiplier, max_ticks), 0, False
            if is_learning and bid_id != UNTRACKED:
                state.queue.newest_id, feedback_index = bid_id, pending.find_exchange(state.queue, exchange_key)
                is_probe = pending.is_probing(state.queue, state.queue.exchanges[feedback_index])
            if is_learning and not (model.table.clock or unpaced.current_bid):
                is_probe |= pending.count_cold_start_bid(state.queue)
            bid = compute_price(model, context, unpaced, pacing, limits, is_probe)
            if bid.price:
                record_budget_bid(state, context, exchange_key, unpaced.value, bid.ticks)
                if is_learning and bid_id != UNTRACKED and unpaced.low <= bid.ticks <= unpaced.high:
                    pending.add_bid(state.queue, state.pending_bids, bid_id, feedback_index, unpaced, bid.ticks)
            elif context.shaded:
                observe_no_bid(model, apply_pacing(unpaced, pacing), Outcome(0, False, 0, 0, 0.0, False, weight))
            return bid

        @kernel
        def process_result(
            model: Model, state: EngineState, context: KernelBidContext, auction: Auction, exchange_key: np.uint64,
            price: float, submitted_price: float, won: bool, min_to_win: float, paid: float, report_kind: int,
            bid_id: int, weight: float,
        ) -> None:  # fmt: skip
            """Charge a result to its budget, and learn from it and from any pending bids that become due."""
            submitted_price = price if math.isnan(submitted_price) else submitted_price
            bid_ticks, ticks = round_down_to_ticks(model.tick, price), round_down_to_ticks(model.tick, submitted_price)
            cost = price_to_ticks(model.tick, paid if paid < submitted_price else submitted_price)  # `paid` may be NaN
            # The budget recorded `price`, so a changed price enters its estimate through the cost ratio.
            record_budget_notice(
                state, context, exchange_key, auction.value, bid_ticks, won, report_kind != FIRST_REPORT, cost
            )
            is_tracked = is_learning and bid_id != UNTRACKED
            if report_kind == CHARGE_ONLY or not auction.low <= ticks <= auction.high:
                if is_tracked and ticks != bid_ticks:
                    pending.discard_bid(state.pending_bids, bid_id)
                return
            outcome = _create_outcome(model, ticks, won, min_to_win, cost, report_kind == REVISION, weight)
            feedback_index = pending.find_exchange(state.queue, exchange_key) if is_tracked else 0
            is_due = not is_tracked or pending.add_result(
                state.queue, state.pending_bids, bid_id, feedback_index, outcome, model.table.clock
            )
            while True:  # learn this result, then each pending bid that is due
                if is_due and auction.shaded:
                    model.table.clock += 1
                    learn(model, auction, outcome)
                elif is_due:
                    learn_unshaded(model, auction, outcome)
                index = pending.pop_due_bid(state.queue, state.pending_bids, bid_id) if is_tracked else -1
                if index < 0:
                    return
                bid, is_due = state.pending_bids[index], True
                auction = _load_auction(model, bid)
                outcome = Outcome(
                    bid.price_ticks, bid.won, bid.min_to_win_ticks, bid.reported_min_ticks, bid.paid_ticks, False, 1.0
                )

        def bid(
            address: int, encoded: bytes, feature_count: int, value: float, floor: float, time: float,
            win_rate: float, shaded: bool, account_index: int, budget_time: float, current_bid: float,
            goal: int, goal_target: float, pace: float, min_bid: float, max_bid: float, max_shade: float, bid_id: int,
        ) -> tuple[float, int]:  # fmt: skip
            """Return the CPM price (0 for no bid, INVALID_INPUT for an invalid input) and the binding limit."""
            model = view_model(address, state_dtype, scratch_dtype, constants_dtype, row_type)
            context = KernelBidContext(
                value, floor, time, win_rate, shaded, account_index, budget_time, current_bid, goal, goal_target
            )
            if not (is_valid_price(model.tick, value) and is_valid_price(model.tick, floor)):
                return INVALID_INPUT, NO_LIMIT
            auction, exchange_key, is_valid = decode_auction(model, context, encoded, 0, len(encoded), feature_count)
            if not is_valid:
                return INVALID_INPUT, NO_LIMIT
            state, limits = view_engine_state(address), KernelLimits(min_bid, max_bid, max_shade)
            price, _, binding_limit = compute_bid(
                model, state, context, auction, exchange_key, pace, limits, bid_id, 1.0
            )
            return price, binding_limit

        def observe(
            address: int, encoded: bytes, feature_count: int, value: float, floor: float, time: float,
            win_rate: float, shaded: bool, account_index: int, budget_time: float, current_bid: float,
            goal: int, goal_target: float, price: float, submitted_price: float, won: bool, min_to_win: float,
            paid: float, report_kind: int, bid_id: int, weight: float,
        ) -> bool:  # fmt: skip
            """Observe one result. Return False, changing nothing, if an input is out of range for this model."""
            model = view_model(address, state_dtype, scratch_dtype, constants_dtype, row_type)
            state = view_engine_state(address)
            tick, account_count = model.tick, len(state.accounts) * (state.record_notice_address != 0)
            has_valid_prices = is_valid_price(tick, value) & is_valid_price(tick, floor) & is_valid_price(tick, price)
            if not (
                has_valid_prices and 0 <= feature_count <= MAX_FEATURES and NO_BUDGET <= account_index < account_count
            ):
                return False
            context = KernelBidContext(
                value, floor, time, win_rate, shaded, account_index, budget_time, current_bid, goal, goal_target
            )
            auction, exchange_key, _ = decode_auction(model, context, encoded, 0, len(encoded), feature_count)
            if price:
                process_result(
                    model, state, context, auction, exchange_key, price, submitted_price, won, min_to_win, paid,
                    report_kind, bid_id, weight,
                )  # fmt: skip
            elif shaded:
                observe_no_bid(model, auction, Outcome(0, False, 0, 0, 0.0, False, weight))
            return True

        def run_batch(address: int, rows: Any, keys: Any, first_bid: int, delay: int) -> None:
            """Bid on the rows from index `first_bid` on, and observe each row's result `delay` rows later."""
            model = view_model(address, state_dtype, scratch_dtype, constants_dtype, row_type)
            state = view_engine_state(address)
            for index in range(min(first_bid, delay), len(rows)):
                row, prefetch_index = rows[index], min(index + 2, len(rows) - 1)
                prefetch_rows(model, keys[prefetch_index, 0], price_to_ticks(model.tick, rows[prefetch_index].value))
                context = _row_to_context(row)
                auction = keys_to_auction(model, context, keys[index])
                if index >= first_bid:
                    limits = KernelLimits(row.min_bid, row.max_bid, row.max_shade)
                    row.price = compute_bid(
                        model, state, context, auction, row.exchange_key, 1.0, limits, row.id, row.weight
                    ).price
                    if row.price_to_beat:
                        row.observed_price, row.won = row.price, row.price >= row.price_to_beat
                        row.paid = math.nan if row.shaded else row.price_to_beat
                        loss_flag = OMIT_IF_OUTBID if row.price < row.min_to_win else OMIT_IF_UNSERVED
                        if row.omit_minimum_flags & (OMIT_IF_SERVED if row.won else loss_flag):
                            row.min_to_win = math.nan
                # lag 0 reports this row's immediate result; lag 1 reports the row whose delay has elapsed.
                for lag in range(int(index < first_bid or row.notice_timing == NOTICE_DELAYED), 1 + (index >= delay)):
                    row = rows[index - lag * delay]
                    is_late = row.notice_timing == NOTICE_LATE_WIN and row.won
                    if row.observed_price and (
                        not lag or row.notice_timing in (NOTICE_DELAYED, NOTICE_REPEATED) or is_late
                    ):
                        if lag and delay:
                            context = _row_to_context(row)
                            auction = keys_to_auction(model, context, keys[index - delay])
                        won, min_to_win = row.won and bool(lag or not is_late), math.nan if is_late else row.min_to_win
                        report_kind = REVISION if is_late and won else FIRST_REPORT
                        if row.notice_timing == NOTICE_REPEATED:
                            report_kind = CHARGE_ONLY
                        process_result(
                            model, state, context, auction, row.exchange_key, row.observed_price, row.submitted_price,
                            won, min_to_win, row.paid, report_kind, row.id, row.weight,
                        )  # fmt: skip

        def predict_batch(address: int, rows: Any, keys: Any, prices: Any, out: Any) -> None:
            """Write the win probability of each row at each of its `prices` to `out`."""
            model = view_model(address, state_dtype, scratch_dtype, constants_dtype, row_type)
            for index in range(len(rows)):
                auction = keys_to_auction(model, _row_to_context(rows[index]), keys[index])
                for column in range(prices.shape[1]):
                    out[index, column] = predict_at_price(model, auction, prices[index, column])

        def predict_single(
            address: int, encoded: bytes, feature_count: int, value: float, floor: float, time: float,
            win_rate: float, shaded: bool, account_index: int, budget_time: float, current_bid: float,
            goal: int, goal_target: float, price: float,
        ) -> float:  # fmt: skip
            model = view_model(address, state_dtype, scratch_dtype, constants_dtype, row_type)
            context = KernelBidContext(
                value, floor, time, win_rate, shaded, account_index, budget_time, current_bid, goal, goal_target
            )
            auction = decode_auction(model, context, encoded, 0, len(encoded), feature_count)[0]
            return predict_at_price(model, auction, price)

        def estimate_paths(address: int, encoded: bytes, paths: Any, path_count: int) -> bool:
            """Write the estimates of the first `path_count` PATH_ROW records. Return False for invalid input.

            `encoded` is the NUL-separated concatenation of the paths' encoded categories.
            """
            model, start = view_model(address, state_dtype, scratch_dtype, constants_dtype, row_type), 0
            min_floor = math.inf
            for index in range(path_count):
                min_floor = min(min_floor, paths[index].floor or math.inf)
            for index in range(path_count):
                path = paths[index]
                context, end = _row_to_context(path), start - 1
                for _ in range(1 + 2 * path.feature_count):
                    end = find_separator(encoded, end + 1, len(encoded))
                if not (is_valid_price(model.tick, context.value) and is_valid_price(model.tick, context.floor)):
                    return False
                auction, exchange_key, is_valid = decode_auction(
                    model, context, encoded, start, end, path.feature_count
                )
                path.expected_surplus, path.expected_value, start = 0.0, 0.0, end + 1
                if not is_valid:
                    return False
                budget_multiplier, max_ticks = apply_budget(
                    view_engine_state(address), context, exchange_key, auction.value, False
                )
                if path.max_bid < context.value:
                    max_ticks = min(max_ticks, round_down_to_ticks(model.tick, path.max_bid))
                auction = apply_pacing(auction, Pacing(path.pacing_multiplier, budget_multiplier, max_ticks))
                if auction.low <= auction.high:
                    markup = math.log(min(max(context.floor / min_floor, 1.0), 2.0))
                    path.expected_surplus, path.expected_value = estimate_surplus(model, auction, markup)  # type: ignore[misc]
            return start == len(encoded) + 1

        self._estimate_paths_dispatcher = compile_cached(estimate_paths)
        self.predict_win_probability: Callable[..., float] = compile_cached(predict_single)
        self._bid_dispatcher, self._observe_dispatcher = compile_cached(bid), compile_cached(observe)
        self.run_batch = compile_nogil(run_batch)
        self.predict_win_probabilities = compile_cached(predict_batch)

    @cached_property
    def bid(self) -> Callable[..., tuple[float, int]]:
        return compile_for_types(self._bid_dispatcher, *_EXAMPLE_ARGUMENTS, 1.0, *NO_LIMITS, 0)

    @cached_property
    def estimate_paths(self) -> Callable[..., bool]:
        return compile_for_types(self._estimate_paths_dispatcher, 0, b"", np.zeros(1, PATH_ROW), 0)

    @cached_property
    def observe(self) -> Callable[..., bool]:
        return compile_for_types(self._observe_dispatcher, *_EXAMPLE_ARGUMENTS, 1.0, 1.0, True, 1.0, 1.0, 0, 0, 1.0)


_EXAMPLE_ARGUMENTS = (0, b"", 0, *KernelBidContext(0.0, 0.0, 0.0, 0.0, True, 0, 0.0, 0.0, 0, 0.0))


@cache
def get_engine(policy: Policy) -> PolicyEngine:
    return PolicyEngine(policy)
