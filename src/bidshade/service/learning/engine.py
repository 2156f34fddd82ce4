"""The compiled event loop, which applies bids, notices and timeouts to the ledger and to each exchange's health."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidshade.core.jit import compile_monomorphic, kernel
from bidshade.service.config import HOLDOUT_ARM
from bidshade.service.learning.aggregation import ResultAggregator, acquire_name_update
from bidshade.service.learning.bid_columns import MIN_TO_WIN_COLUMN, BidColumns, read_cell, read_state_flags, write_cell
from bidshade.service.learning.events import (
    ADD_TO_PENDING,
    BID_PLACED,
    COUNT_TOO_LATE,
    EVENT_DTYPE,
    IGNORED,
    KEEP_FOR_LATE_WIN,
    RECORD_HOLDOUT,
    RECORD_PLACEMENT_NAME,
    RESULT_KNOWN,
    SERVED,
    TIMEOUT_ELAPSED,
    TRAIN_ON_LATE_WIN,
    TRAIN_ON_NO_BID,
    TRAIN_ON_RESULT,
    UPDATE_ROUTER,
    EventTime,
    KernelPayload,
    record_to_payload,
)
from bidshade.service.learning.exchanges import (
    MAX_UNSERVED_COUNT,
    ExchangeArrays,
    ExchangeTracker,
    is_served,
    record_exchange_bid,
    record_win_delay,
    requires_billing,
)
from bidshade.service.learning.health import (
    record_billing,
    record_exchange_notice,
    record_lateness,
    record_untrusted_price,
    update_feedback_status,
)
from bidshade.service.learning.ledger import (
    LedgerArrays,
    finalize_bid,
    get_exchange_index,
    get_reported_price_ticks,
    get_submitted_ticks,
    mark_result_unknown,
    record_action,
    record_bid,
    record_notice,
    subtract_would_bid,
)
from bidshade.service.settings import ServiceSettings
from bidshade.service.storage.identity import ARMS
from bidshade.service.storage.records import (
    AUDITED,
    BILLING_RECEIVED,
    CLICKED,
    CONVERTED,
    EXPIRED,
    FINALIZED,
    LOSS_RECEIVED,
    NOT_SENT,
    NOTICE_RECEIVED,
    PRICE_INDEPENDENT,
    PRICE_TRUSTED,
    RESULT_UNKNOWN,
    ROUTED,
    SPEND_RECORDED,
    TIMED_OUT,
    TRAINED_AS_LOSS,
    WIN_RECEIVED,
    WON,
)
from bidshade.service.storage.summary import LearnerSummary

_EVENT_BATCH_SIZE = 256  # events per kernel call, which bounds the capacity that is reserved for them
_MAX_COLUMNS_PER_EVENT = 5


class LedgerEngine:
    """Owns the ledger's arrays, and reserves their capacity before each kernel call."""

    def __init__(self, settings: ServiceSettings, summary: LearnerSummary, records: Mapping[str, bytes]) -> None:
        self.bid_columns, self.aggregator = BidColumns(records), ResultAggregator(summary.results)
        self.exchanges = ExchangeTracker(settings, summary)
        self._holdout_arm_id = settings.name_registry.ids_by_name[ARMS][HOLDOUT_ARM]

    def apply_events(self, packed_events: list[bytes], event_time: EventTime, are_timeouts: bool = False) -> bytearray:
        """Apply packed EVENT_DTYPE records in order, and return them with their output fields set.

        `are_timeouts` must be true for TIMEOUT_ELAPSED events, which can also mark earlier bids as unknown.
        """
        buffer = bytearray().join(packed_events)
        events = np.frombuffer(buffer, EVENT_DTYPE)
        for start in range(0, len(events), _EVENT_BATCH_SIZE):
            batch = events[start : start + _EVENT_BATCH_SIZE]
            count = len(batch)
            chunks = self.bid_columns.reserve_capacity(_MAX_COLUMNS_PER_EVENT * count)
            bid_count = count + self.exchanges.unserved_count if are_timeouts else count
            ledger = LedgerArrays(chunks, self.aggregator.reserve_capacity(bid_count))
            _apply_events(ledger, self.exchanges.reserve_capacity(count), batch, event_time, self._holdout_arm_id)
        self.aggregator.update_results()
        self.exchanges.update_summary()
        return buffer


@compile_monomorphic
def _apply_events(
    ledger: LedgerArrays, exchanges: ExchangeArrays, events: NDArray[Any], event_time: EventTime, holdout_id: int
) -> None:
    for index in range(len(events)):
        event = events[index]
        payload = record_to_payload(event.payload)
        event.previous_flags = event.state_flags = read_state_flags(ledger.chunks, payload.serial)
        if event.kind == BID_PLACED:
            _apply_bid(ledger, exchanges, payload, event, event_time.journal_time, holdout_id)
        elif event.kind == TIMEOUT_ELAPSED:
            _apply_timeout(ledger, exchanges, payload, event, event_time.journal_time)
        elif event.kind in (CLICKED, CONVERTED):
            record_action(ledger, payload, event.previous_flags, event.kind)
            event.action_flags = UPDATE_ROUTER if event.kind == CLICKED and event.previous_flags & ROUTED else 0
        elif event.kind != IGNORED:
            _apply_notice(ledger, exchanges, payload, event, event_time)


@kernel
def _apply_bid(
    ledger: LedgerArrays, exchanges: ExchangeArrays, payload: KernelPayload, event: Any, now: float, holdout_id: int
) -> None:
    old_flags = event.previous_flags
    if get_exchange_index(old_flags):  # a duplicate bid event
        return
    record_bid(ledger, payload, event)
    event.action_flags |= (payload.arm_id == holdout_id and event.has_context) * RECORD_HOLDOUT
    has_sample = event.has_price and event.has_context
    event.action_flags |= acquire_name_update(ledger.aggregation, payload, has_sample) * RECORD_PLACEMENT_NAME
    if not event.has_price:
        event.action_flags |= TRAIN_ON_NO_BID
        return
    event.action_flags |= ADD_TO_PENDING | event.is_routed * UPDATE_ROUTER
    record_exchange_bid(exchanges, get_exchange_index(event.state_flags), payload, now)
    if old_flags & NOTICE_RECEIVED:  # the notice arrived first, when its exchange was unknown
        was_served = is_served(exchanges, old_flags, payload, True)
        record_exchange_notice(exchanges.health[event.exchange_index], payload.timestamp, old_flags, was_served, now)


@kernel
def _apply_notice(
    ledger: LedgerArrays, exchanges: ExchangeArrays, payload: KernelPayload, event: Any, event_time: EventTime
) -> None:
    old_flags, exchange_index = event.previous_flags, get_exchange_index(event.previous_flags)
    health = exchanges.health[exchange_index]
    if event.kind == EXPIRED or (event.is_pruned and not old_flags):
        event.action_flags = COUNT_TOO_LATE
        if exchange_index and not old_flags & SPEND_RECORDED:
            record_win_delay(exchanges, exchange_index, payload, event_time)
            health.last_expired_time = event_time.journal_time
        return
    record_notice(ledger, payload, event, requires_billing(exchanges, payload))
    new_flags = event.state_flags & ~old_flags
    was_served = is_served(exchanges, old_flags, payload, True)
    is_newly_served = is_served(exchanges, event.state_flags, payload, True) and not was_served
    # The first min_to_win is retained, unless a win overrides the loss that reported it.
    is_first_report = event.min_to_win_ticks != 0 and not read_cell(ledger.chunks, MIN_TO_WIN_COLUMN, payload.serial)
    if is_first_report or (new_flags & WON and old_flags & NOTICE_RECEIVED):
        write_cell(ledger.chunks, MIN_TO_WIN_COLUMN, payload.serial, payload.timestamp, event.min_to_win_ticks)
    if exchange_index and event.kind != AUDITED:
        record_exchange_notice(health, payload.timestamp, new_flags, is_newly_served, event_time.journal_time)
        if new_flags & (WIN_RECEIVED | BILLING_RECEIVED):
            record_win_delay(exchanges, exchange_index, payload, event_time)
            if payload.campaign_id and event.paid_ticks and not event.state_flags & PRICE_TRUSTED:
                record_untrusted_price(health, get_submitted_ticks(ledger, payload), event.paid_ticks)
        if is_newly_served:
            is_late = bool(old_flags & (TIMED_OUT | TRAINED_AS_LOSS | RESULT_UNKNOWN))
            record_lateness(health, is_late)
            event.action_flags |= is_late * TRAIN_ON_LATE_WIN


@kernel
def _apply_timeout(
    ledger: LedgerArrays, exchanges: ExchangeArrays, payload: KernelPayload, event: Any, now: float
) -> None:
    """Finalize a bid whose attribution timeout has elapsed, or mark its result unknown during a feedback outage."""
    flags, exchange_index = event.previous_flags, get_exchange_index(event.previous_flags)
    if not exchange_index or flags & FINALIZED:  # the index is 0 if the bid was pruned, as after a long downtime
        return
    health, was_served = exchanges.health[exchange_index], is_served(exchanges, flags, payload, event.is_billable)
    health.unlearned_count -= bool(flags & RESULT_UNKNOWN)
    if flags & WON and not flags & RESULT_UNKNOWN:
        health.consecutive_unbilled_count = 0 if was_served else health.consecutive_unbilled_count + 1
        record_billing(health, bool(flags & BILLING_RECEIVED) or not event.is_billable)
    ring_buffer, count = exchanges.unserved_payloads[exchange_index], exchanges.unserved_counts[exchange_index]
    is_lost = bool(flags & (LOSS_RECEIVED | PRICE_INDEPENDENT))
    if not update_feedback_status(health, payload.timestamp, was_served, is_lost, event.timeout_seconds, now):
        health.unlearned_count, health.last_unknown_time = health.unlearned_count + 1, now
        count = min(count, MAX_UNSERVED_COUNT)
        for index in range(count + 1):  # outage detection lags, so include all bids since the last served one
            mark_result_unknown(ledger, record_to_payload(ring_buffer[index]) if index < count else payload)
        exchanges.unserved_counts[exchange_index], event.action_flags = 0, KEEP_FOR_LATE_WIN
        return
    ring_buffer[count % MAX_UNSERVED_COUNT] = event.payload
    exchanges.unserved_counts[exchange_index] = 0 if was_served else count + 1
    can_train = event.has_context and (bool(flags & WON) or not flags & PRICE_INDEPENDENT)
    trains_loss = can_train and not was_served
    # Detected billing decides only what the model learns. Only the `billing` setting may remove a recorded win.
    is_recorded = was_served or (bool(flags & SPEND_RECORDED) and not requires_billing(exchanges, payload))
    finalize_bid(ledger, payload, event, is_recorded, trains_loss * TRAINED_AS_LOSS)
    event.action_flags |= (
        RESULT_KNOWN | was_served * SERVED | can_train * TRAIN_ON_RESULT | trains_loss * KEEP_FOR_LATE_WIN
    )
    event.min_to_win_ticks = read_cell(ledger.chunks, MIN_TO_WIN_COLUMN, payload.serial)
    event.paid_ticks = get_reported_price_ticks(ledger, payload)
    submitted_ticks = get_submitted_ticks(ledger, payload)
    event.submitted_ticks = 0.0 if submitted_ticks == payload.price_ticks else submitted_ticks
    if submitted_ticks == NOT_SENT and event.would_bid_ticks:
        subtract_would_bid(ledger, payload, flags, event.would_bid_ticks)
