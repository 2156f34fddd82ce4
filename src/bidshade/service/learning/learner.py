"""The leader's event loop, which applies each journal batch to the ledger, the budgets and the trainer."""

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from operator import countOf
from typing import Any

from bidshade.core.errors import InputError
from bidshade.core.statistics import MIN_SAMPLE_SIZE
from bidshade.routing.choice import Choice
from bidshade.service.ids import EPOCH_COUNT, EPOCH_SHIFT, SERIES_SHIFT, extract_delay_class
from bidshade.service.learning.actions import ActionDeduplicator
from bidshade.service.learning.arm_guard import ArmGuard
from bidshade.service.learning.deployments import ModelDeployer
from bidshade.service.learning.engine import LedgerEngine
from bidshade.service.learning.events import (
    ADD_TO_PENDING,
    BID_PLACED,
    COUNT_TOO_LATE,
    IGNORED,
    RECORD_HOLDOUT,
    RECORD_PLACEMENT_NAME,
    RESERVE_BUDGET,
    SETTLE_BUDGET,
    TRAIN_ON_LATE_WIN,
    TRAIN_ON_NO_BID,
    UPDATE_ROUTER,
    EventTime,
    create_event_struct,
    get_delay_seconds,
)
from bidshade.service.learning.journal_clock import JournalClock
from bidshade.service.learning.ledger import get_exchange_index
from bidshade.service.learning.pending_bids import PendingQueueKey
from bidshade.service.learning.state import SharedState
from bidshade.service.learning.trainer import PolicyTrainer
from bidshade.service.reporting.experiment import HoldoutExperiment
from bidshade.service.reporting.history import record_history_point
from bidshade.service.reporting.problems import RECENT_WINDOW_SECONDS
from bidshade.service.storage.records import (
    BILLED,
    CLICKED,
    PROGRESS_KEY,
    BackupRestoreEvent,
    BidEvent,
    BidTokenPayload,
    BudgetEvent,
    EventBatch,
    JournalProgress,
    LeaseReturnEvent,
    NoticeEvent,
    ReconciliationEvent,
    RouteFeedbackEvent,
    TrafficSplit,
    decode,
    encode,
    unpack_payload,
    unpack_serial_and_timestamp,
)
from bidshade.service.storage.store import StateChanges

_TRAINING_INTERVAL_SECONDS, _MAINTENANCE_INTERVAL_SECONDS = 0.008, 0.1
_REVIEW_INTERVAL_SECONDS, _EXPIRY_INTERVAL_SECONDS = 1.0, 10.0
_MAX_SPOOL_GRACE_SECONDS, _MIN_TO_WIN_TTL_SECONDS = 1_800, 300
_EPOCH_RETENTION_SECONDS = 30 * 86_400
_pack_bid = create_event_struct(
    "payload", "kind", "exchange_index", "has_price", "has_context", "is_routed", "unbudgeted_index",
    "would_bid_ticks", "ctr",
).pack  # fmt: skip
_pack_notice = create_event_struct(
    "payload", "kind", "is_authenticated", "is_pruned", "is_submitted_authenticated", "paid_ticks",
    "min_to_win_ticks", "quantity_multiplier", "submitted_ticks",
).pack  # fmt: skip
_IGNORED_EVENT = create_event_struct("kind").pack(IGNORED)
_unpack_results = create_event_struct(
    "serial_and_currency", "action_flags", "previous_flags", "state_flags", "cost_change_ticks"
).iter_unpack


class Learner:
    """Updates `state` from the journal. `records` is the checkpoint to resume from. Only the leader has one."""

    def __init__(self, state: SharedState, records: Mapping[str, bytes]) -> None:
        self.state, self._settings = state, state.settings
        settings, summary = state.settings, state.summary
        progress = records.get(PROGRESS_KEY)
        self._progress = decode(progress, type=JournalProgress) if progress else JournalProgress()
        state.accounts.enter_leader_mode()
        self._engine = LedgerEngine(settings, summary, records)
        self._clock = JournalClock(self._progress, summary, settings.config.horizon)
        self._actions, self.deployer = ActionDeduplicator(records), ModelDeployer(state, records)
        self._trainer = PolicyTrainer(state, self._engine, records)
        self.bid_log = self._trainer.bid_log
        self._split, self._next_review_time, self._guard = TrafficSplit(()), 0.0, ArmGuard()

    def is_new_batch(self, batch: EventBatch) -> bool:
        return batch.sequence > self._progress.last_batches.get(batch.process_epoch, (0, 0))[0]

    def apply_batch(self, batch: EventBatch, store_time: float) -> None:
        """Apply `batch` unless it is a duplicate, then run the training and maintenance that are due."""
        progress = self._progress
        self._clock.advance_time(batch, store_time)
        event_time, is_catching_up = self._clock.event_time, self._clock.is_catching_up
        now = event_time.journal_time
        if self.is_new_batch(batch):
            progress.last_batches[batch.process_epoch] = (batch.sequence, now)
            self._engine.aggregator.record_splits(batch.splits)
            self._split = next(reversed(batch.splits.values()), self._split)
            auction_count = countOf(map(type, batch.events), BidEvent)
            self.state.accounts.record_batch(auction_count, now, event_time.wall_time, is_catching_up)
            if batch.events:
                self._apply_events(batch, event_time)
            for name, count in batch.counts.items():
                self._increment_count(name, count)
        if not is_catching_up:
            if now >= progress.next_training_time:
                progress.next_training_time = now + _TRAINING_INTERVAL_SECONDS
                self._trainer.train_on_due_bids(event_time)
            if now >= progress.next_maintenance_time:
                self._run_maintenance(now)
        self.state.summary.pending_count = self._trainer.pending.bid_count

    def collect_changes(self) -> StateChanges:
        """Return the records that have changed since the last call."""
        changes = self.state.collect_changes() | {PROGRESS_KEY: encode(self._progress)}
        changes |= self._engine.bid_columns.collect_changes(self._progress.journal_time)
        for component in (self._trainer.pending, self._actions, self.bid_log, self.deployer):
            changes |= component.collect_changes() if component else {}
        return changes

    def _apply_events(self, batch: EventBatch, event_time: EventTime) -> None:
        events: list[Any] = batch.events
        accounts = self.state.accounts
        pending_bids: defaultdict[tuple[str, int], list[BidEvent]] = defaultdict(list)
        results = _unpack_results(self._engine.apply_events(self._pack_events(events), event_time))
        for event, (serial_bits, actions, old_flags, flags, cost_change) in zip(events, results, strict=True):
            if actions & ADD_TO_PENDING:
                pending_bids[event.exchange, extract_delay_class(serial_bits)].append(event)
            if actions & ~ADD_TO_PENDING:
                exchange, payload = self._engine.exchanges.get_exchange_name(flags), unpack_payload(event.payload)
                if type(event) is BidEvent:
                    self._run_bid_actions(event, payload, exchange, actions, batch.process_epoch)
                else:
                    self._run_notice_actions(event, payload, exchange, actions, old_flags)
                if actions & SETTLE_BUDGET:
                    if type(event) is BidEvent:  # its notice came first: move that charge to the exchange
                        accounts.record_notice(payload, None, flags, 0, -cost_change, math.nan)
                        old_flags = 0
                    name = exchange if get_exchange_index(flags) else None
                    delay = get_delay_seconds(payload, event_time)
                    accounts.record_notice(payload, name, old_flags, flags, cost_change, delay)
            elif not serial_bits:  # an IGNORED event, which has no payload
                if type(event) is RouteFeedbackEvent:
                    self._apply_route_feedback(event)
                elif type(event) is LeaseReturnEvent:
                    accounts.record_lease_return(event.campaign_id, event.period_index, event.unspent_ticks)
                elif type(event) is BudgetEvent:
                    accounts.register_budget(event.campaign_id, event.budget)
                elif type(event) is ReconciliationEvent:
                    accounts.reconcile_spend(event, event_time.wall_time)
                elif type(event) is BackupRestoreEvent and event.backup_time != self._progress.restored_backup_time:
                    self._progress.restored_backup_time = event.backup_time
                    accounts.charge_gap(event.backup_time, event.start_time)
        for (exchange, delay_class), bids in pending_bids.items():
            timeout = self._settings.config.get_exchange_config(exchange).timeout
            queue = PendingQueueKey(timeout, self._engine.exchanges.exchange_indices[exchange], delay_class)
            self._increment_count("evicted", self._trainer.pending.add(bids, queue, event_time.journal_time))

    def _pack_events(self, events: list[Any]) -> list[bytes]:
        """Return one packed EVENT_DTYPE record for each journal event."""
        exchanges, aggregator, summary = self._engine.exchanges, self._engine.aggregator, self.state.summary
        rows = []
        for event in events:
            if type(event) is BidEvent:
                exchange_index = exchanges.exchange_indices[event.exchange]
                unbudgeted_index = aggregator.campaign_indices[event.campaign] if event.campaign else 0
                row = _pack_bid(
                    event.payload, BID_PLACED, exchange_index, event.price, event.context is not None,
                    event.routed_value, unbudgeted_index, event.would_bid_ticks, event.ctr,
                )  # fmt: skip
            elif type(event) is NoticeEvent and (
                event.kind < CLICKED or self._actions.add_if_new(unpack_payload(event.payload), event.kind)
            ):
                is_pruned = summary.is_pruned(*unpack_serial_and_timestamp(event.payload))
                row = _pack_notice(
                    event.payload, event.kind, event.is_authenticated, is_pruned, event.is_submitted_authenticated,
                    event.price_ticks, event.min_to_win_ticks, event.quantity, event.submitted_ticks,
                )  # fmt: skip
            else:
                row = _IGNORED_EVENT
            rows.append(row)
        return rows

    def _run_bid_actions(
        self, bid: BidEvent, payload: BidTokenPayload, exchange: str, actions: int, epoch: int
    ) -> None:
        if actions & RESERVE_BUDGET:
            self.state.accounts.record_auction(payload, exchange, bid.reserved_ticks)
        if actions & RECORD_PLACEMENT_NAME:
            self._engine.aggregator.record_placement_name(payload, bid)
        if actions & RECORD_HOLDOUT and bid.context:
            self._engine.aggregator.record_holdout(payload, bid.context.current_bid >= 0)
        if actions & TRAIN_ON_NO_BID:
            self._trainer.train_on_no_bid(bid, is_local=epoch == self._settings.process_epoch)
        if actions & UPDATE_ROUTER:
            with suppress(InputError):
                self.state.get_or_create_router((bid.exchange,)).record_path_bid(bid.exchange)

    def _run_notice_actions(
        self, notice: NoticeEvent, payload: BidTokenPayload, exchange: str, actions: int, old_flags: int
    ) -> None:
        if actions & COUNT_TOO_LATE:
            self._increment_count("unbooked", notice.kind <= BILLED)
            self._increment_count("notice:too_late", 1)
        if actions & TRAIN_ON_LATE_WIN:
            self._trainer.train_on_late_win(notice, payload, old_flags)
        if actions & UPDATE_ROUTER:
            with suppress(InputError):
                self.state.get_or_create_router((exchange,)).observe(Choice.bought(exchange), clicked=True)

    def _apply_route_feedback(self, event: RouteFeedbackEvent) -> None:
        if not self.state.summary.is_pruned(event.serial, event.timestamp):
            choice = Choice([event.exchange], self._engine.bid_columns.get_state_flags(event.serial))
            with suppress(InputError):  # the processes together have seen more exchanges than the router's limit
                self.state.get_or_create_router(choice.order).observe(choice, event.clicked, event.price, won=event.won)
            self._engine.bid_columns.set_state_flags(event.serial, event.timestamp, choice.reported)

    def _run_maintenance(self, now: float) -> None:
        progress = self._progress
        progress.next_maintenance_time = now + _MAINTENANCE_INTERVAL_SECONDS
        self.state.accounts.advance_accounts(progress.wall_time)
        self._engine.exchanges.update_bidder_hints()
        if (self._split.is_guard_enabled or self._split.explore_fraction) and now >= self._next_review_time:
            self._next_review_time = now + _REVIEW_INTERVAL_SECONDS
            self._review_experiment(now)
        if now >= progress.next_expiry_time:
            progress.next_expiry_time = now + _EXPIRY_INTERVAL_SECONDS
            self._prune_expired(now)
            experiment = HoldoutExperiment(self._settings, self.state.summary.results)
            record_history_point(self.state.summary, experiment, progress.wall_time)

    def _prune_expired(self, now: float) -> None:
        """Prune expired state. A bid expires only when it is old in both wall time and journal time."""
        progress, summary, ttls = self._progress, self.state.summary, self._settings.notice_ttl_seconds
        update_cutoffs = [now - ttl - _EXPIRY_INTERVAL_SECONDS for ttl in ttls]
        # A notice that was accepted within the TTL may then have waited in a stopped process's spool.
        grace = min(ttls[0], _MAX_SPOOL_GRACE_SECONDS) + _EXPIRY_INTERVAL_SECONDS
        bid_cutoffs = [progress.wall_time - ttl - grace for ttl in ttls]
        expired_chunks = self._engine.bid_columns.find_expired_chunks(update_cutoffs, bid_cutoffs)
        for serial, timestamp in expired_chunks.items():
            series = serial >> SERIES_SHIFT
            last_serial, last_timestamp = summary.pruning_watermarks.get(series, (0, 0))
            summary.pruning_watermarks[series] = max(serial, last_serial), max(timestamp, last_timestamp)
        # Only bids that are pending, or that may be requeued, need their min_to_win.
        min_to_win_cutoff = self._trainer.pending.get_oldest_time(now) - _MIN_TO_WIN_TTL_SECONDS
        self._engine.bid_columns.drop_chunks([*expired_chunks], min_to_win_cutoff)
        self._trainer.timed_out.prune_expired(update_cutoffs)
        self._actions.prune_expired(min(now, progress.wall_time))
        self._engine.aggregator.merge_low_traffic_placements()
        last_batches = progress.last_batches
        if stale_epochs := [
            epoch for epoch, (_, time) in last_batches.items() if now - time > _EPOCH_RETENTION_SECONDS
        ]:
            for epoch in stale_epochs:
                del last_batches[epoch]
                progress.process_start_times.pop(epoch, None)
            self._engine.aggregator.retain_epochs(last_batches)
            epochs = {epoch % EPOCH_COUNT for epoch in last_batches}
            summary.pruning_watermarks = {
                series: watermark
                for series, watermark in summary.pruning_watermarks.items()
                if watermark[0] >> EPOCH_SHIFT in epochs
            }

    def _review_experiment(self, now: float) -> None:
        """Publish the arms that the guard stops, and the fraction of bids that may explore within `explore_cost`."""
        summary, split = self.state.summary, self._split
        experiment = HoldoutExperiment(self._settings, summary.results)
        if split.is_guard_enabled:
            for arm in self._guard.find_worse_arms(experiment, summary.results, split.trial):
                if summary.guarded_arms.get(arm, (None,))[0] != split.trial:
                    summary.guarded_arms[arm] = (split.trial, now)
        if split.explore_fraction:
            comparison = experiment.compare_explored_bids()
            if comparison.treatment.recorded_win_count >= MIN_SAMPLE_SIZE:
                extra_spend = comparison.estimate_changes()["spend"].mean
                summary.max_explore_fraction = min(split.explore_cost / extra_spend, 1.0) if extra_spend > 0 else 1.0

    def _increment_count(self, name: str, count: int) -> None:
        if count:
            summary, now = self.state.summary, self._progress.journal_time
            summary.event_counts[name] = summary.event_counts.get(name, 0) + count
            last_time, recent_count = summary.recent_counts.get(name, (0.0, 0.0))
            summary.recent_counts[name] = now, count + recent_count * (now - last_time < RECENT_WINDOW_SECONDS)
