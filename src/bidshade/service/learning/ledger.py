"""Ledger kernels, which record each bid, win and cost exactly once, even if notices are duplicated or reordered.

storage/records.py defines the state flags and the notice kinds. A bid's `unbudgeted_index` identifies its campaign if
that campaign has no `campaign_id`: it is a 1-based index in ServiceResults.unbudgeted_campaigns, or 0 for none.
"""

from typing import Any, NamedTuple

from bidshade.core.jit import kernel
from bidshade.service.learning.aggregation import (
    AggregationArrays,
    admit_placement,
    classify_value_outlier,
    get_segment_rows,
)
from bidshade.service.learning.bid_columns import (
    CTR_COLUMN,
    FLAGS_COLUMN,
    PAID_COLUMN,
    QUANTITY_COLUMN,
    SUBMITTED_COLUMN,
    UNBUDGETED_INDEX_COLUMN,
    ChunkArrays,
    read_cell,
    read_state_flags,
    write_cell,
)
from bidshade.service.learning.events import RESERVE_BUDGET, SETTLE_BUDGET, KernelPayload
from bidshade.service.learning.hash_table import MISSING_ROW
from bidshade.service.storage.records import (
    ADMISSION_SHIFT,
    AUDITED,
    BILLED,
    BILLING_RECEIVED,
    CLICKED,
    CONVERTED,
    COUNTED,
    EXCHANGE_SHIFT,
    FILTERED,
    FINALIZED,
    INCONCLUSIVE,
    IS_OUTLIER,
    LOSS_RECEIVED,
    LOST,
    NOT_SENT,
    NOTICE_RECEIVED,
    OUTBID,
    PRICE_INDEPENDENT,
    PRICE_TRUSTED,
    RESERVATION_RELEASED,
    RESULT_UNKNOWN,
    ROUTED,
    SPEND_RECORDED,
    TIMED_OUT,
    WIN,
    WIN_RECEIVED,
    WON,
    compute_cost_ticks,
)


class LedgerArrays(NamedTuple):
    """Each bid's columns, and the aggregates.

    The aggregates are the sum of the contributions that each bid's state flags imply. To update a bid, a kernel
    subtracts its old contribution and adds the new one.
    """

    chunks: ChunkArrays
    aggregation: AggregationArrays


@kernel
def get_exchange_index(flags: int) -> int:
    """Return the bid's 1-based index in LearnerSummary.exchanges, or 0 if its bid event has not been applied."""
    return flags >> EXCHANGE_SHIFT & 0xFF


@kernel
def record_bid(ledger: LedgerArrays, payload: KernelPayload, event: Any) -> None:
    """Record a new bid. In a fleet, another process may have written its notice to the journal first."""
    chunks, old_flags = ledger.chunks, event.previous_flags
    if old_flags & COUNTED:  # a notice counted it without its exchange, campaign and CTR, so subtract that first
        _add_auction(ledger, payload, old_flags, -1, 0.0)
    else:
        old_flags |= _compute_initial_flags(ledger, payload)
    flags = event.state_flags = old_flags | event.exchange_index << EXCHANGE_SHIFT | event.is_routed * ROUTED
    write_cell(chunks, FLAGS_COLUMN, payload.serial, payload.timestamp, float(flags))
    write_cell(chunks, CTR_COLUMN, payload.serial, payload.timestamp, event.ctr)
    write_cell(chunks, UNBUDGETED_INDEX_COLUMN, payload.serial, payload.timestamp, event.unbudgeted_index)
    _add_auction(ledger, payload, flags, 1, event.would_bid_ticks)
    if payload.campaign_id:
        event.action_flags |= RESERVE_BUDGET | bool(flags & RESERVATION_RELEASED) * SETTLE_BUDGET
        event.cost_change_ticks = _add_spend(ledger, _get_bid_rows(ledger, payload, flags), payload, flags, 0)


@kernel
def record_notice(ledger: LedgerArrays, payload: KernelPayload, event: Any, requires_billing: bool) -> None:
    """Apply a notice. If `requires_billing` is true, a win records no spend until its billing notice arrives."""
    old_flags = event.previous_flags
    if not old_flags & COUNTED:
        old_flags |= _compute_initial_flags(ledger, payload)
        _add_auction(ledger, payload, old_flags, 1, 0.0)
    flags = _apply_notice_flags(old_flags, event.kind) | NOTICE_RECEIVED
    has_spend = flags & WON and (flags & (BILLING_RECEIVED | SPEND_RECORDED) or not requires_billing)
    flags = flags | SPEND_RECORDED if has_spend else flags & ~SPEND_RECORDED
    has_prices = bool((flags ^ old_flags) & (WIN_RECEIVED | BILLING_RECEIVED)) and not old_flags & BILLING_RECEIVED
    _apply_flag_change(ledger, payload, event, old_flags, flags, has_prices)


@kernel
def finalize_bid(ledger: LedgerArrays, payload: KernelPayload, event: Any, keeps_win: bool, extra_flags: int) -> None:
    """Finalize a bid at its timeout, adding `extra_flags`.

    Unless `keeps_win` is true, a bid that is won or has no result becomes LOST, which a later notice can reverse.
    A PRICE_INDEPENDENT bid without a win keeps its result.
    """
    old_flags = event.previous_flags
    flags = old_flags & ~RESULT_UNKNOWN | FINALIZED | extra_flags
    if not keeps_win and (old_flags & WON or not old_flags & (LOST | PRICE_INDEPENDENT)):
        flags = flags & ~(WON | SPEND_RECORDED) | LOST | TIMED_OUT | bool(old_flags & WON) * RESERVATION_RELEASED
    _apply_flag_change(ledger, payload, event, old_flags, flags, False)


@kernel
def mark_result_unknown(ledger: LedgerArrays, payload: KernelPayload) -> None:
    """Exclude a bid from win and loss rates, reverting any loss that was inferred from its timeout."""
    old_flags = read_state_flags(ledger.chunks, payload.serial)
    if old_flags:
        flags = old_flags & ~(LOST if old_flags & TIMED_OUT else 0) | RESULT_UNKNOWN
        write_cell(ledger.chunks, FLAGS_COLUMN, payload.serial, payload.timestamp, float(flags))
        rows = _get_bid_rows(ledger, payload, flags)
        _add_result_counts(ledger, rows, old_flags, -1)
        _add_result_counts(ledger, rows, flags, 1)


@kernel
def record_action(ledger: LedgerArrays, payload: KernelPayload, flags: int, kind: int) -> None:
    """Count a CLICKED or CONVERTED notice."""
    for row in _get_bid_rows(ledger, payload, flags):
        if row != MISSING_ROW:
            aggregates = ledger.aggregation.aggregates.rows[row]
            aggregates.click_count += kind == CLICKED
            aggregates.conversion_count += kind == CONVERTED


@kernel
def get_reported_price_ticks(ledger: LedgerArrays, payload: KernelPayload) -> float:
    """Return the reported price paid, authenticated or not, or 0 if none was reported or it is as submitted."""
    return round(read_cell(ledger.chunks, PAID_COLUMN, payload.serial), 3)  # removes the float32 rounding error


@kernel
def get_submitted_ticks(ledger: LedgerArrays, payload: KernelPayload) -> float:
    """Return the price that the caller sent, which is the bid unless it reported another, or else NOT_SENT."""
    return round(read_cell(ledger.chunks, SUBMITTED_COLUMN, payload.serial), 3) or payload.price_ticks


@kernel
def subtract_would_bid(ledger: LedgerArrays, payload: KernelPayload, flags: int, would_bid: float) -> None:
    """Remove the shadow price of a bid that was not sent, because its average is over the bids sent."""
    for row in _get_bid_rows(ledger, payload, flags):
        if row != MISSING_ROW:
            ledger.aggregation.aggregates.rows[row].would_bid -= would_bid


@kernel
def _resolve_submitted_ticks(payload: KernelPayload, event: Any, flags: int, old_ticks: float) -> float:
    """Return the submitted price after `event`. A win disproves NOT_SENT, and an unauthenticated price only raises."""
    ticks, reported_ticks = old_ticks, event.submitted_ticks
    if flags & (WIN_RECEIVED | BILLING_RECEIVED):
        ticks = payload.price_ticks if ticks == NOT_SENT else ticks
        reported_ticks = max(reported_ticks, 0.0)
    is_accepted = reported_ticks != 0 and (event.is_submitted_authenticated or reported_ticks > ticks)
    return reported_ticks if is_accepted else ticks


@kernel
def _compute_initial_flags(ledger: LedgerArrays, payload: KernelPayload) -> int:
    """Return the state flags that select a new bid's aggregate rows.

    This also updates the mean auction value that defines outliers, and the table of tracked placements.
    """
    is_outlier = classify_value_outlier(ledger.aggregation, payload)
    return COUNTED | is_outlier * IS_OUTLIER | admit_placement(ledger.aggregation, payload) << ADMISSION_SHIFT


@kernel
def _apply_notice_flags(flags: int, kind: int) -> int:
    """Return `flags` after a notice of `kind`.

    Only the first notice of each kind counts. A win overrides a loss, and a loss overrides an unbilled win.
    """
    if kind == BILLED or (kind == WIN and not flags & WIN_RECEIVED):
        return (flags | WON | (BILLING_RECEIVED if kind == BILLED else WIN_RECEIVED)) & ~LOST
    if kind in (OUTBID, FILTERED) and not flags & LOSS_RECEIVED:
        if flags & BILLING_RECEIVED:
            return flags | LOSS_RECEIVED
        return (flags | LOSS_RECEIVED | LOST | (kind == FILTERED and not flags & WON) * PRICE_INDEPENDENT) & ~WON
    return flags | (kind in (INCONCLUSIVE, AUDITED) and not flags & (WON | LOSS_RECEIVED)) * PRICE_INDEPENDENT


@kernel
def _apply_flag_change(
    ledger: LedgerArrays, payload: KernelPayload, event: Any, old_flags: int, flags: int, has_prices: bool
) -> None:
    """Change a bid's flags from `old_flags` to `flags`, update the aggregates, and set the event's budget outputs.

    The event's submitted price is stored, and so are its price paid and quantity if `has_prices` is true.
    """
    chunks, rows = ledger.chunks, _get_bid_rows(ledger, payload, flags)
    old_submitted = get_submitted_ticks(ledger, payload)
    submitted = _resolve_submitted_ticks(payload, event, flags, old_submitted)
    updates_spend = has_prices or submitted != old_submitted or bool((flags ^ old_flags) & SPEND_RECORDED)
    cost_change = -_add_spend(ledger, rows, payload, old_flags, -1) if updates_spend else 0
    if submitted != old_submitted:
        if old_flags & PRICE_TRUSTED and not get_reported_price_ticks(ledger, payload):
            write_cell(chunks, PAID_COLUMN, payload.serial, payload.timestamp, old_submitted)  # it was implicit
        cell = 0.0 if submitted == payload.price_ticks else submitted
        write_cell(chunks, SUBMITTED_COLUMN, payload.serial, payload.timestamp, cell)
        _add_bid(ledger, rows, old_submitted, -1, 0.0)
        _add_bid(ledger, rows, get_submitted_ticks(ledger, payload), 1, 0.0)
    if submitted == NOT_SENT:
        flags = flags & ~LOST | PRICE_INDEPENDENT
    if has_prices and event.paid_ticks and (event.is_authenticated or not old_flags & PRICE_TRUSTED):
        paid_ticks = 0.0 if event.paid_ticks == submitted else event.paid_ticks
        write_cell(chunks, PAID_COLUMN, payload.serial, payload.timestamp, paid_ticks)
        flags |= event.is_authenticated * PRICE_TRUSTED
    if has_prices and event.quantity_multiplier:
        write_cell(chunks, QUANTITY_COLUMN, payload.serial, payload.timestamp, event.quantity_multiplier)
    cost_change += _add_spend(ledger, rows, payload, flags, 1) if updates_spend else 0
    flags = event.state_flags = flags | bool(flags & (SPEND_RECORDED | LOSS_RECEIVED)) * RESERVATION_RELEASED
    write_cell(chunks, FLAGS_COLUMN, payload.serial, payload.timestamp, float(flags))
    _add_result_counts(ledger, rows, old_flags, -1)
    _add_result_counts(ledger, rows, flags, 1)
    if payload.campaign_id and (cost_change or (flags ^ old_flags) & (RESERVATION_RELEASED | SPEND_RECORDED)):
        event.action_flags, event.cost_change_ticks = event.action_flags | SETTLE_BUDGET, cost_change


@kernel
def _get_bid_rows(ledger: LedgerArrays, payload: KernelPayload, flags: int) -> tuple[int, ...]:
    """Return the indexes of the bid's rows in the aggregates: day, placement, exchange and campaign."""
    # Omit a routed auction from its exchange's row: the arm chose the exchange, which would bias comparisons of arms.
    exchange_index = 0 if flags & ROUTED else get_exchange_index(flags)
    unbudgeted_index = int(read_cell(ledger.chunks, UNBUDGETED_INDEX_COLUMN, payload.serial))
    return get_segment_rows(ledger.aggregation, payload, flags, exchange_index, unbudgeted_index)


@kernel
def _add_auction(ledger: LedgerArrays, payload: KernelPayload, flags: int, sign: int, would_bid: float) -> None:
    """Add (`sign` = 1) or subtract (`sign` = -1) an auction's whole contribution to the aggregates.

    `would_bid` is the policy's price in ticks in shadow mode, or 0. It is added regardless of `sign`.
    """
    rows = _get_bid_rows(ledger, payload, flags)
    for row in rows:
        if row != MISSING_ROW:
            ledger.aggregation.aggregates.rows[row].auction_count += sign
    _add_bid(ledger, rows, get_submitted_ticks(ledger, payload), sign, would_bid if payload.price_ticks else 0.0)
    _add_result_counts(ledger, rows, flags, sign)
    _add_spend(ledger, rows, payload, flags, sign)


@kernel
def _add_bid(ledger: LedgerArrays, rows: tuple[int, ...], ticks: float, sign: int, would_bid: float) -> None:
    """Add `would_bid`, and `sign` times a bid of `ticks`, to `rows`. A `ticks` of 0 or NOT_SENT is no bid."""
    for row in rows:
        if row != MISSING_ROW:
            aggregates = ledger.aggregation.aggregates.rows[row]
            aggregates.would_bid += would_bid
            if ticks > 0:
                aggregates.bid_count += sign
                aggregates.bid += sign * ticks
                aggregates.bid_squared += sign * ticks * ticks


@kernel
def _add_result_counts(ledger: LedgerArrays, rows: tuple[int, ...], flags: int, sign: int) -> None:
    for row in rows:
        if row != MISSING_ROW:
            aggregates = ledger.aggregation.aggregates.rows[row]
            aggregates.win_count += sign * bool(flags & WON)
            aggregates.loss_count += sign * (flags & (RESULT_UNKNOWN | LOST) == LOST)
            aggregates.unknown_count += sign * (flags & (RESULT_UNKNOWN | WON) == RESULT_UNKNOWN)


@kernel
def _add_spend(ledger: LedgerArrays, rows: tuple[int, ...], payload: KernelPayload, flags: int, sign: int) -> int:
    """Add `sign` times a recorded win's amounts to `rows`, and return the ticks to charge to its budget.

    The charge is at the submitted price unless the price paid is authenticated.
    """
    if not flags & SPEND_RECORDED:
        return 0
    submitted = get_submitted_ticks(ledger, payload)
    price = get_reported_price_ticks(ledger, payload) or submitted
    price = price if flags & PRICE_TRUSTED else min(price, submitted)
    quantity = read_cell(ledger.chunks, QUANTITY_COLUMN, payload.serial) or payload.quantity
    surplus, ctr = (payload.value_ticks - price) * quantity, read_cell(ledger.chunks, CTR_COLUMN, payload.serial)
    for row in rows:
        if row != MISSING_ROW:
            aggregates = ledger.aggregation.aggregates.rows[row]
            aggregates.recorded_win_count += sign
            aggregates.price += sign * price
            aggregates.price_squared += sign * price * price
            aggregates.spend += sign * price * quantity
            aggregates.spend_squared += sign * (price * quantity) ** 2
            aggregates.surplus += sign * surplus
            aggregates.surplus_squared += sign * surplus * surplus
            aggregates.value_squared += sign * (payload.value_ticks * quantity) ** 2
            aggregates.expected_clicks += sign * quantity * ctr
    if flags & PRICE_TRUSTED:
        return compute_cost_ticks(price, quantity)
    return compute_cost_ticks(submitted, payload.quantity)
