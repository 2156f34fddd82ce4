"""Training of the policies: once for each bid, in bid order, on whether the impression was served."""

import math
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain

from bidshade.core.errors import InputError
from bidshade.core.prices import ticks_to_price
from bidshade.routing.choice import Choice
from bidshade.routing.path_sums import format_stratum_key, record_path_bid
from bidshade.routing.paths import train_on_unshaded_path
from bidshade.service.learning.bid_log import BidLog
from bidshade.service.learning.engine import LedgerEngine
from bidshade.service.learning.events import (
    KEEP_FOR_LATE_WIN,
    RESULT_KNOWN,
    SERVED,
    SETTLE_BUDGET,
    TIMEOUT_ELAPSED,
    TRAIN_ON_RESULT,
    EventTime,
    create_event_struct,
    get_delay_seconds,
)
from bidshade.service.learning.pending_bids import PendingBidQueues, PendingQueueKey, decode_bids, get_queue_key
from bidshade.service.learning.state import SharedState
from bidshade.service.learning.submitted_prices import SubmittedPriceEstimator
from bidshade.service.learning.timed_out_bids import TimedOutBids
from bidshade.service.storage.identity import ARMS
from bidshade.service.storage.records import (
    FINALIZED,
    NOT_SENT,
    NOTICE_RECEIVED,
    PRICE_TRUSTED,
    RESULT_UNKNOWN,
    SERIAL_MASK,
    TRAINED_AS_LOSS,
    BidEvent,
    BidTokenPayload,
    NoticeEvent,
    PendingBatch,
    unpack_payload,
    unpack_serial_and_timestamp,
)
from bidshade.shading.shader import Shader

# The size of a token bucket: revising a loss to a win costs one token, and each trained loss adds half of one.
# While a longer timeout delays the losses, unlimited late wins would drive the win probability to 1.
_MAX_CONSECUTIVE_REVISIONS = 5.0
_PREDICTION_SAMPLE_INTERVAL = 8  # one bid in this many is sampled for the calibration statistics
_pack_timeout = create_event_struct(
    "payload", "kind", "has_context", "is_billable", "would_bid_ticks", "timeout_seconds"
).pack
_unpack_timeout_results = create_event_struct(
    "serial_and_currency", "arm_id", "paid_ticks", "min_to_win_ticks", "submitted_ticks", "action_flags",
    "previous_flags", "state_flags", "cost_change_ticks",
).iter_unpack  # fmt: skip


class PolicyTrainer:
    """Trains on each bid when its attribution timeout elapses.

    Wins wait as long as inferred losses do, because training on them earlier would bias the model.
    """

    def __init__(self, state: SharedState, engine: LedgerEngine, records: Mapping[str, bytes]) -> None:
        settings = self._settings = state.settings
        self._state, self._engine, self._exchanges = state, engine, engine.exchanges
        self.pending = PendingBidQueues(settings.config.max_pending, records)
        self.timed_out = TimedOutBids(settings.config.max_pending)
        self._revision_tokens = _MAX_CONSECUTIVE_REVISIONS
        self.bid_log = BidLog(settings, records) if settings.config.bid_log else None
        self._arm_names = {settings.name_registry.ids_by_name[ARMS][arm]: arm for arm in state.shaders}

    def train_on_no_bid(self, bid: BidEvent, is_local: bool) -> None:
        """Record an auction with no bid. If `is_local`, this process's shader has already seen it."""
        if bid.context and not is_local and (shader := self._get_training_shader(bid)):
            shader.observe_context(bid.context, 0.0, False, math.nan)
        if self.bid_log:
            self.bid_log.add(bid, None, math.nan)

    def train_on_due_bids(self, event_time: EventTime) -> None:
        """Finalize the requeued and pending bids whose timeout has elapsed, and train on them."""
        timeouts: dict[PendingQueueKey, float] = {}
        now = event_time.journal_time

        def get_timeout(key: PendingQueueKey) -> float:
            return timeouts.get(key) or timeouts.setdefault(key, self._exchanges.get_timeout_seconds(key, now))

        if groups := [[batch] for batch in self.timed_out.pop_due_batches(now, get_timeout)]:
            self._finalize_batches(groups, timeouts, event_time, retain=False)
        if groups := self.pending.pop_due_batches(now, get_timeout):
            self._finalize_batches(groups, timeouts, event_time, retain=True)

    def train_on_late_win(self, notice: NoticeEvent, payload: BidTokenPayload, flags: int) -> None:
        """Handle a win after the timeout: requeue a skipped bid, or revise a trained loss. `flags` precede the win."""
        if not (match := self.timed_out.find_bid(notice.payload, payload.serial)):
            return
        batch, bid = match
        if flags & (RESULT_UNKNOWN | FINALIZED) == RESULT_UNKNOWN:
            self.timed_out.requeue_skipped_batches(batch)
        elif flags & TRAINED_AS_LOSS and bid.context and (shader := self._get_training_shader(bid)):
            ticks = notice.submitted_ticks
            price = ticks_to_price(self._settings.exact_tick, ticks) if ticks else bid.price
            if self._revision_tokens >= 1:
                self._revision_tokens -= 1
                shader.observe_context(bid.context, price, True, math.nan, is_revision=True)
            if self.bid_log:
                self.bid_log.revise_to_win(notice.payload, price)

    def _finalize_batches(
        self,
        groups: list[list[PendingBatch]],
        timeouts: Mapping[PendingQueueKey, float],
        event_time: EventTime,
        retain: bool,
    ) -> None:
        """Apply the timeout to each bid, and train on its result.

        Each of `groups` holds batches with one `due_time`. With `retain`, bids that a late win could change are added
        to `timed_out`.
        """
        bids: list[BidEvent] = []
        bid_batches: list[PendingBatch] = []
        events: list[bytes] = []
        for batches in groups:
            group_bids, group_batches = _decode_in_bid_order(batches)
            bids += group_bids
            bid_batches += group_batches
            timeout = timeouts[get_queue_key(batches[0])]
            events += [
                _pack_timeout(
                    bid.payload, TIMEOUT_ELAPSED, bid.context is not None, bid.is_billable, bid.would_bid_ticks, timeout
                )
                for bid in group_bids
            ]
        results = _unpack_timeout_results(self._engine.apply_events(events, event_time, are_timeouts=True))
        retained_serials: dict[int, list[int]] = {batch.sequence: [] for batches in groups for batch in batches}
        skipped_sequences, loss_count = set[int](), 0
        shaders = {serial_bits: self._state.shaders[arm] for serial_bits, arm in self._arm_names.items()}
        summary, get_exchange, tick = self._state.summary, self._exchanges.get_exchange_name, self._settings.exact_tick
        price_estimator = SubmittedPriceEstimator(tick, price_ratios := summary.submitted_price_ratios)
        for bid, batch, result in zip(bids, bid_batches, results, strict=True):
            serial_bits, arm, paid_ticks, min_to_win_ticks, sent_ticks, actions, old_flags, flags, cost_change = result
            if actions & KEEP_FOR_LATE_WIN:
                retained_serials[batch.sequence].append(serial_bits & SERIAL_MASK)
                loss_count += actions & RESULT_KNOWN != 0
            if not actions & RESULT_KNOWN:
                skipped_sequences.update([batch.sequence] if actions else ())
                continue
            context, is_served = bid.context, actions & SERVED != 0
            if actions & SETTLE_BUDGET:
                payload = unpack_payload(bid.payload)
                delay = get_delay_seconds(payload, event_time)
                self._state.accounts.record_notice(payload, get_exchange(flags), old_flags, flags, cost_change, delay)
            if sent_ticks == NOT_SENT:
                continue
            if sent_ticks or price_ratios:  # from here on, `bid.price` is the submitted price
                if flags & NOTICE_RECEIVED:
                    bid.price = price_estimator.record_result(get_exchange(flags), bid, sent_ticks)
                else:
                    bid.price = price_estimator.estimate_price(get_exchange(flags), bid)
            if bid.routed_value:
                self._train_router(bid, is_served, paid_ticks * self._settings.tick)
            if not (context and actions & TRAIN_ON_RESULT):
                continue
            min_to_win = ticks_to_price(tick, min_to_win_ticks) if min_to_win_ticks else math.nan
            shader = shaders.get(bid.training_arm_id)
            if not context.shaded:
                if shader:
                    price = ticks_to_price(tick, paid_ticks) if paid_ticks and flags & PRICE_TRUSTED else bid.price
                    shader.observe_context(context, bid.price, is_served, min_to_win, price)
                continue
            if bid.exchange and not bid.routed_value:
                domain, stratum = bid.domain or bid.placement, format_stratum_key(bid.placement, arm in shaders)
                record_path_bid(
                    summary.results.paths, domain, get_exchange(flags), stratum, bid.price, context.value, is_served
                )
            if shader:
                if not serial_bits % _PREDICTION_SAMPLE_INTERVAL and shader.definition.predict_win_probability:
                    count, expected_wins, win_count = summary.predictions.get(bid.training_arm_id, (0, 0.0, 0))
                    expected_wins += shader.predict_win_probability(context, bid.price)
                    summary.predictions[bid.training_arm_id] = count + 1, expected_wins, win_count + is_served
                shader.observe_context(context, bid.price, is_served, min_to_win)
            if self.bid_log:
                self.bid_log.add(bid, is_served, min_to_win)
        self._revision_tokens = min(self._revision_tokens + loss_count / 2, _MAX_CONSECUTIVE_REVISIONS)
        for batch in chain(*groups) if retain else ():
            if serials := retained_serials[batch.sequence]:
                self.timed_out.add(batch, serials, batch.sequence in skipped_sequences)

    def _get_training_shader(self, bid: BidEvent) -> Shader | None:
        return self._state.shaders.get(self._arm_names.get(bid.training_arm_id, ""))

    def _train_router(self, bid: BidEvent, is_served: bool, reported_price: float) -> None:
        """Train on a routed bid. `reported_price` is the CPM paid, or 0 if none was reported or it equals the bid."""
        paid_price = (reported_price or bid.price) if is_served else None
        with suppress(InputError):  # the processes together have seen more exchanges than the router's limit
            router = self._state.get_or_create_router((bid.exchange,))
            router.observe(Choice([bid.exchange]), price=paid_price, won=is_served, value=bid.routed_value)
        if bid.context and not bid.context.shaded and (shader := self._get_training_shader(bid)):
            price = reported_price or (math.nan if is_served else 0.0)
            train_on_unshaded_path(shader, bid.context, bid.price, is_served, price, unpack_payload(bid.payload).serial)


def _decode_in_bid_order(batches: list[PendingBatch]) -> tuple[list[BidEvent], list[PendingBatch]]:
    """Return the bids of `batches` in serial order, and a parallel list of the batch that holds each."""
    if len(batches) == 1:
        return decode_bids(batches[0].encoded_bids), batches * batches[0].bid_count
    pairs = [(bid, batch) for batch in batches for bid in decode_bids(batch.encoded_bids)]
    pairs.sort(key=lambda pair: unpack_serial_and_timestamp(pair[0].payload))
    return [bid for bid, _ in pairs], [batch for _, batch in pairs]
