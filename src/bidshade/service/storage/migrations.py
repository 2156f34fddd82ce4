"""Conversion of checkpoints and journal batches from store formats 1 and 2 to the current format.

Each record is recognised by its own shape: a store in format 2 can still hold records of format 1, and a spool can
deliver old batches at any time.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from msgspec import Raw, Struct
from msgspec.structs import astuple, replace

from bidshade.budgeting.account import ACCOUNT
from bidshade.budgeting.buckets import EXCHANGE_SPEND
from bidshade.budgeting.budget import Budget, reset_account
from bidshade.budgeting.controller import CONTROLLER
from bidshade.budgeting.migrations import (
    ACCOUNT_1,
    ACCOUNT_2,
    migrate_account_1,
    migrate_accounts_2,
    migrate_controller_2,
)
from bidshade.feedback.delays import DELAY_CLASS_BOUNDS
from bidshade.service.ids import EPOCH_COUNT, EPOCH_SHIFT, SERIES_SHIFT
from bidshade.service.storage.records import (
    BID_COLUMN_PREFIXES,
    BUDGET_PREFIX,
    PENDING_PREFIX,
    PROGRESS_KEY,
    SUMMARY_KEY,
    BidEvent,
    CampaignState,
    EventBatch,
    PendingBatch,
    SerialChunk,
    compute_cost_ticks,
    decode,
    encode,
    encode_campaign,
    unpack_payload,
)
from bidshade.service.storage.store import StateChanges
from bidshade.service.storage.summary import (
    AGGREGATES_DTYPE,
    DAY_SEGMENT,
    EXCHANGE_DELAYS_DTYPE,
    EXCHANGE_HEALTH_DTYPE,
    FEEDBACK_STATUSES,
    OTHER_PLACEMENTS,
    PLACEMENT_SEGMENT,
    TRACKED_PLACEMENT_DTYPE,
    AggregatesByKey,
    LearnerSummary,
    PlacementSample,
    ServiceResults,
    compute_segment_key,
    decode_summary,
    encode_summary,
)
from bidshade.shading.bids import BidContext

_BUDGETS_KEY_1 = "purse"  # all campaigns together
_NARROW_CHUNK_BYTES_1 = 8_192  # format 1 has 16 state flags for each bid, not 32
# The encoding of (is_billable=True, reserved=None), which format 2 gave to a pending bid from a batch of format 1.
_NULL_RESERVATION_2 = b"\xc3\xc0\xcb"

# Mappings from the field names of formats 1 and 2 to the current names.
_PROGRESS_NAMES = {
    "now": "journal_time", "waiting_until": "catch_up_end_time", "next_teaching": "next_training_time",
    "next_maintenance": "next_maintenance_time", "next_expiry": "next_expiry_time", "starts": "process_start_times",
    "wall": "wall_time", "offset": "clock_offset_seconds", "step": "clock_step_seconds",
    "stepped_at": "clock_step_time", "runs": "last_batches",
}  # fmt: skip
_SUMMARY_NAMES = {
    "counts": "event_counts", "pending": "pending_count", "probed": "probed_exchanges", "guarded": "guarded_arms",
    "most_explored": "max_explore_fraction", "now": "journal_time", "recent": "recent_counts",
    "clock_gap": "clock_skew", "forgotten": "pruning_watermarks",
}  # fmt: skip
_RESULTS_NAMES = {
    "sums": "aggregates", "admitted": "tracked_placements", "merges": "merge_count",
    "unbudgeted": "unbudgeted_campaigns", "phases": "split_indices",
}  # fmt: skip
_HEALTH_NAMES_1 = {
    "bids": "bid_count", "notices": "notice_count", "late_wins": "late_win_count", "unlearned": "unlearned_count",
    "silent_run": "consecutive_timeouts",
}  # fmt: skip

# The record layouts of format 2, under the current field names. A leading underscore marks a field that
# EXCHANGE_HEALTH_DTYPE or EXCHANGE_DELAYS_DTYPE does not have.
_HEALTH_2 = np.dtype(
    [
        *((name, "i8") for name in ("status", "bid_count", "notice_count", "late_win_count", "unlearned_count")),
        ("first_notified_bid_time", "i8"), ("_billing", "i8", 2), ("last_served_time", "f8"),
        ("unresolved_count", "i8"), ("consecutive_timeouts", "i8"),
        ("recent_timeout_count", "f8"), ("recent_served_count", "f8"),
        *((name, "f8") for name in ("recent_win_count", "recent_billed_count")),
        *((name, "f8") for name in ("last_expired_time", "last_notice_time", "last_unknown_time")),
        ("consecutive_unbilled_count", "i8"), ("late_win_fraction", "f8"), ("delay_counts", "i8", 32),
        ("delay_sum", "f8"),
    ]
)  # fmt: skip
_DELAYS_2 = np.dtype(
    [
        ("key", "i8"), ("exchange_index", "i8"), ("first_bid_time", "f8"), ("_counts", "f8", 32),
        ("_measured_delay", "f8"), ("timeout_increase_time", "f8"), ("previous_timeout_seconds", "f8"),
    ]
)  # fmt: skip


def migrate_batch(batch: EventBatch, store_time: float) -> EventBatch:
    """Fill in the fields that a batch of format 1 lacks. Later formats need no change."""
    if not batch.send_time:
        # Only differences in uptime matter, so the store's clock can replace both of the sender's clocks.
        batch.send_time = batch.uptime_seconds = store_time
        for event in batch.events:
            if type(event) is BidEvent:  # in format 1, every bid reserved its full cost from the lease
                payload = unpack_payload(event.payload)
                event.reserved_ticks = compute_cost_ticks(payload.price_ticks, payload.quantity)
    return batch


def migrate_checkpoint(state: dict[str, bytes]) -> StateChanges:
    """Convert the old records of `state` in place, and return the changes for the leader to commit."""
    changes = dict(_migrate_campaigns(state))
    progress = decode(state[PROGRESS_KEY], type=dict[str, Any]) if PROGRESS_KEY in state else {}
    prune_time = progress.pop("forgotten_before", None)
    if prune_time is not None:
        changes.update(_migrate_bids(state))
        changes[PROGRESS_KEY] = encode(_rename_keys(progress, _PROGRESS_NAMES))
    if SUMMARY_KEY in state and "version" not in (fields := decode(state[SUMMARY_KEY], type=dict[str, Raw])):
        summary = _migrate_summary_2(fields) if "exchanges" in fields else _migrate_summary_1(state[SUMMARY_KEY])
        if prune_time:
            _add_pruning_watermarks(summary, progress["runs"], math.ceil(prune_time) - 1)
        changes[SUMMARY_KEY] = encode_summary(summary)
    state |= changes
    return changes | dict.fromkeys(state.keys() & {_BUDGETS_KEY_1})


def _rename_keys(fields: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {names.get(name, name): value for name, value in fields.items()}


def _add_pruning_watermarks(summary: LearnerSummary, process_epochs: Iterable[int], max_pruned_time: int) -> None:
    """Convert format 1's pruning time to watermarks. Each of its processes used only the first series of serials."""
    for process_epoch in process_epochs:
        last_serial = (process_epoch % EPOCH_COUNT << EPOCH_SHIFT) + (1 << SERIES_SHIFT) - 1
        # A watermark that format 2 added is later, and so covers the same bids.
        summary.pruning_watermarks.setdefault(last_serial >> SERIES_SHIFT, (last_serial, max_pruned_time))


class _BidEvent2(BidEvent, tag=0):
    """A BidEvent whose `reserved_ticks` may be None."""

    reserved_ticks: Any = 0


def _migrate_bids(state: dict[str, bytes]) -> Iterator[tuple[str, bytes]]:
    """Yield the ledger chunks and the pending bids that date from format 1."""
    for key, data in state.items():
        if key.startswith(tuple(BID_COLUMN_PREFIXES)) and not (chunk := decode(data, type=SerialChunk)).update_time:
            if len(chunk.cell_bytes) == _NARROW_CHUNK_BYTES_1:
                chunk.cell_bytes = np.frombuffer(chunk.cell_bytes, np.uint16).astype(np.uint32).tobytes()
            chunk.update_time = chunk.max_bid_time
            yield key, encode(chunk)
        elif key.startswith(PENDING_PREFIX) and _NULL_RESERVATION_2 in data:
            batches = decode(data, type=list[PendingBatch])
            for batch in batches:
                bids = decode(batch.encoded_bids, type=list[_BidEvent2])
                batch.encoded_bids = encode([replace(bid, reserved_ticks=bid.reserved_ticks or 0) for bid in bids])
            yield key, encode(batches)


def _migrate_summary_2(fields: dict[str, Any]) -> LearnerSummary:
    old_health = np.frombuffer(decode(fields["health"]), _HEALTH_2)
    old_delays = np.frombuffer(decode(fields["delays"]), _DELAYS_2)
    health, delays = _copy_fields(old_health, EXCHANGE_HEALTH_DTYPE), _copy_fields(old_delays, EXCHANGE_DELAYS_DTYPE)
    histogram = delays["histogram"]
    histogram["counts"], histogram["sample_count"] = old_delays["_counts"], old_delays["_counts"].sum(axis=1)
    histogram["max_delays"] = (old_delays["_counts"] > 0) * DELAY_CLASS_BOUNDS
    histogram["measured_delay"] = old_delays["_measured_delay"]
    results = _rename_keys(decode(fields["results"], type=dict[str, Raw]), _RESULTS_NAMES)
    fields |= {"results": results, "health": health.tobytes(), "delays": delays.tobytes()}
    return decode_summary(encode(_rename_keys(fields, _SUMMARY_NAMES)))


def _migrate_campaigns(state: dict[str, bytes]) -> Iterator[tuple[str, bytes]]:
    """Yield the key and the current encoding of each campaign that is stored in format 1 or 2."""
    if _BUDGETS_KEY_1 in state:
        for campaign_id, campaign in decode(state[_BUDGETS_KEY_1], type=dict[int, _CampaignState2]).items():
            if (key := f"{BUDGET_PREFIX}{campaign_id}") not in state:  # otherwise format 2 has superseded it
                campaign.schedule = (*campaign.schedule[:2], None)  # the third element was the horizon, not a time zone
                accounts = {
                    arm: migrate_account_1(np.frombuffer(data, ACCOUNT_1)[0]) for arm, data in campaign.accounts.items()
                }
                yield key, _migrate_campaign_2(campaign, accounts)
    for key, data in state.items():
        if key.startswith(BUDGET_PREFIX) and isinstance(decode(data, type=dict[str, Raw] | list[Raw]), list):
            campaign = decode(data, type=_CampaignState2)
            accounts = {arm: np.frombuffer(record, ACCOUNT_2)[0] for arm, record in campaign.accounts.items()}
            yield key, _migrate_campaign_2(campaign, accounts)


class _CampaignState2(Struct, array_like=True):
    """A campaign in formats 1 and 2, with one account for each arm. See CampaignState for the other fields."""

    schedule: tuple[int, int, Any]
    period: int = 0
    used: int = 0
    refunded: int = 0
    traffic: dict[int, int] = {}
    accounts: dict[int, bytes] = {}
    channels: Any = None
    others: dict[int, tuple[int, int]] = {}
    carried: tuple[int, float] = (0, 0.0)
    budget: Budget | None = None


def _migrate_campaign_2(campaign: _CampaignState2, old_accounts: dict[int, Any]) -> bytes:
    state = CampaignState(
        campaign.schedule, np.zeros(1, ACCOUNT), np.zeros(0, EXCHANGE_SPEND), period_index=campaign.period,
        used_ticks=campaign.used, refunded_ticks=campaign.refunded, auction_counts=campaign.traffic,
        other_periods=campaign.others, carry_over=campaign.carried, budget=campaign.budget,
    )  # fmt: skip
    reset_account(state.account[0])
    if old_accounts:
        migrate_accounts_2([*old_accounts.values()], state.account[0])
    for arm, account in old_accounts.items():
        state.controllers[arm] = np.zeros(1, CONTROLLER)
        migrate_controller_2(account, state.controllers[arm][0])
        state.arm_costs[arm] = int(account["spent"][account["number"] == campaign.period + 1].sum())
    return encode_campaign(state)


def _copy_fields(old_records: Any, dtype: np.dtype[Any]) -> Any:
    """Return zeroed records of `dtype`, with the fields of `old_records` that have no leading underscore copied in."""
    records = np.zeros(len(old_records), dtype)
    for name in old_records.dtype.names:
        if not name.startswith("_"):
            records[name] = old_records[name]
    return records


class _Placement1(Struct, array_like=True):
    name: str | None = None
    arms: AggregatesByKey = {}
    example: BidContext | None = None


class _Results1(Struct):
    days: dict[int, AggregatesByKey]
    placements: dict[int, _Placement1]


class _Summary1(Struct):
    results: _Results1
    health: list[dict[str, Any]]
    counts: dict[str, int]
    pending: int


def _migrate_summary_1(data: bytes) -> LearnerSummary:
    """Convert a format 1 summary. It has no splits or admission numbers, so both are 0 in keys and state flags."""
    summary = decode(data, type=_Summary1)
    placements = {OTHER_PLACEMENTS if crc < 0 else crc: entry for crc, entry in summary.results.placements.items()}
    segments = {compute_segment_key(DAY_SEGMENT, day): arms for day, arms in summary.results.days.items()}
    segments |= {compute_segment_key(PLACEMENT_SEGMENT, crc): entry.arms for crc, entry in placements.items()}
    rows = [(key | arm, *astuple(aggregates)) for key, arms in segments.items() for arm, aggregates in arms.items()]
    samples = {crc: PlacementSample(row.name, row.example) for crc, row in placements.items() if row.name is not None}
    health = np.zeros(len(summary.health), EXCHANGE_HEALTH_DTYPE)
    for old_name, name in _HEALTH_NAMES_1.items():
        health[name] = [record[old_name] for record in summary.health]
    health["status"] = [FEEDBACK_STATUSES.index(record["status"]) for record in summary.health]
    tracked_rows = np.array([(crc, 0, 0) for crc in placements.keys() - {OTHER_PLACEMENTS}], TRACKED_PLACEMENT_DTYPE)
    return LearnerSummary(
        results=ServiceResults(np.array(rows, AGGREGATES_DTYPE), samples, tracked_rows),
        exchanges=[record["exchange"] for record in summary.health],
        health=health,
        event_counts=summary.counts,
        pending_count=summary.pending,
    )
