"""The event record that the ledger's kernels take, and the action flags that they return to Python."""

import math
import struct
from collections import ChainMap
from typing import Any, NamedTuple

import numpy as np

from bidshade.core.jit import kernel
from bidshade.service.storage.records import CONVERTED, PAYLOAD_DTYPE, SERIAL_MASK, BidTokenPayload

# Event kinds, in addition to the notice kinds. IGNORED stands for a journal event that the kernels do not handle.
BID_PLACED, TIMEOUT_ELAPSED, IGNORED = range(CONVERTED + 1, CONVERTED + 4)

# Bits of `action_flags`: the work that needs names, a budget or a model, which Python does after the kernel.
(
    ADD_TO_PENDING, TRAIN_ON_NO_BID, RECORD_HOLDOUT, RECORD_PLACEMENT_NAME, RESERVE_BUDGET, SETTLE_BUDGET,
    UPDATE_ROUTER, COUNT_TOO_LATE, TRAIN_ON_LATE_WIN, RESULT_KNOWN, SERVED, TRAIN_ON_RESULT, KEEP_FOR_LATE_WIN,
) = (1 << bit for bit in range(13))  # fmt: skip

# The input fields come from a BidEvent or a NoticeEvent. For TIMEOUT_ELAPSED, the kernel sets `paid_ticks`,
# `min_to_win_ticks` and `submitted_ticks`.
EVENT_DTYPE = np.dtype(
    [
        ("payload", PAYLOAD_DTYPE),
        *((name, "u1") for name in ("kind", "exchange_index")),
        *((name, "?") for name in ("has_price", "has_context", "is_routed", "is_billable")),
        *((name, "?") for name in ("is_authenticated", "is_pruned", "is_submitted_authenticated")),
        *((name, "f8") for name in ("unbudgeted_index", "would_bid_ticks", "ctr", "paid_ticks", "min_to_win_ticks")),
        *((name, "f8") for name in ("quantity_multiplier", "timeout_seconds", "submitted_ticks")),
        # The outputs of the kernels. The last is the change in the cost to charge to the bid's budget.
        *((name, "i8") for name in ("action_flags", "previous_flags", "state_flags", "cost_change_ticks")),
    ],
    align=True,
)  # fmt: skip


def create_event_struct(*names: str) -> struct.Struct:
    """Return a Struct for a whole EVENT_DTYPE record that exposes only the fields `names` and packs the rest as 0.

    `names` must be in offset order, and may include fields of the payload.
    """
    fields: Any = ChainMap(EVENT_DTYPE.fields, PAYLOAD_DTYPE.fields)  # type: ignore[arg-type]
    layout, end = "=", 0
    for dtype, offset in map(fields.get, names):
        code = f"{dtype.itemsize}s" if dtype.names else "q" if dtype == np.int64 else dtype.char
        layout, end = f"{layout}{offset - end}x{code}", offset + dtype.itemsize
    return struct.Struct(f"{layout}{EVENT_DTYPE.itemsize - end}x")


class KernelPayload(NamedTuple):
    """A BidTokenPayload widened to 64 bits, so that kernels do no float32 arithmetic."""

    serial: int
    timestamp: int
    price_ticks: float
    value_ticks: float
    quantity: float
    placement_crc: int
    campaign_id: int
    arm_id: int
    exchange_id: int


@kernel
def record_to_payload(record: Any) -> KernelPayload:
    return KernelPayload(
        record.serial_and_currency & SERIAL_MASK, int(record.timestamp), np.float64(record.price_ticks),
        np.float64(record.value_ticks), np.float64(record.quantity), int(record.placement_crc),
        int(record.campaign_id), int(record.arm_id), int(record.exchange_id),
    )  # fmt: skip


class EventTime(NamedTuple):
    """The clocks when an event is applied, in seconds."""

    journal_time: float  # see JournalClock
    wall_time: float  # the sender's Unix time
    max_delay_seconds: float  # a longer notice delay may be caused by a clock step or a restart


def get_delay_seconds(payload: BidTokenPayload, event_time: EventTime) -> float:
    """Return the whole seconds from the bid to `event_time`, or NaN if a clock step or restart may explain them."""
    delay = float(int(event_time.wall_time) - payload.timestamp)
    return delay if delay <= max(event_time.max_delay_seconds, 1.0) else math.nan
