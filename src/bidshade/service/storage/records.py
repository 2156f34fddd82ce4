"""The records that the service stores, and the keys that they are stored under.

This module defines the stored format. An `array_like` record may only gain fields at its end, with defaults.
Fields named `*_ticks` are in ticks; other prices are CPM. Times are in seconds since the Unix epoch.
"""

import math
import struct
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from bidshade.budgeting.account import ACCOUNT
from bidshade.budgeting.buckets import EXCHANGE_SPEND
from bidshade.budgeting.budget import Budget
from bidshade.budgeting.controller import CONTROLLER
from bidshade.core.errors import InputError
from bidshade.core.jit import kernel
from bidshade.service.config import BudgetConfig, RolloutConfig
from bidshade.shading.bids import BidContext

# Only the leader needs the state under this prefix, so replicas do not fetch it.
LEADER_ONLY_PREFIX = "private/"
SUMMARY_KEY, ROUTER_KEY = "summary", "router"
BUDGET_PREFIX = "budget/"  # followed by a campaign id in the state, or by a campaign name in the settings
BACKUP_TIME_SETTING = "backup-time"  # present in a backup until a process has started from it
MODEL_DIGESTS_SETTING = "models"  # the digests of the files that have been passed to `--model`
MODEL_PREFIX = "model/"  # followed by the arm name, then "/head" or "/" and the index of a page's first row
TRAFFIC_PROFILE_KEY = f"{LEADER_ONLY_PREFIX}traffic"  # a TRAFFIC_PROFILE of all auctions
PROGRESS_KEY = f"{LEADER_ONLY_PREFIX}progress"
# One prefix per bid column; the values are SerialChunk records. "facts" holds the state flags.
BID_COLUMN_PREFIXES = [
    f"{LEADER_ONLY_PREFIX}{name}/"
    for name in ("facts", "minimums", "paid", "quantity", "ctr", "campaigns", "submitted")
]
PENDING_PREFIX, PENDING_CURSORS_KEY = f"{LEADER_ONLY_PREFIX}pending/", f"{LEADER_ONLY_PREFIX}pending-taken"
ACTIONS_PREFIX = f"{LEADER_ONLY_PREFIX}actions/"  # followed by an hour: the clicks and conversions of its bids
PREVIOUS_MODEL_PREFIX = f"{LEADER_ONLY_PREFIX}previous/"  # followed by an arm: its model before the last deployment
BID_LOG_PREFIX = f"{LEADER_ONLY_PREFIX}log/"  # the values are lists of LoggedBid

# Notice kinds.
#   FILTERED           a loss for a reason other than price
#   INCONCLUSIVE       a notice that shows neither a win nor a loss on price
#   LOST_IN_MEDIATION  the bid won the exchange's auction, but was below a price sampled from the publisher's waterfall
#   AUDITED            a notice from a creative audit, with no impression
#   EXPIRED            a win that arrived after the notice TTL
WIN, BILLED, OUTBID, FILTERED, INCONCLUSIVE, LOST_IN_MEDIATION, AUDITED, EXPIRED, CLICKED, CONVERTED = range(10)
NOT_SENT = -1.0  # the `submitted_ticks` of a bid that the caller did not send

# The ledger's 32-bit state flags for a bid.
#   COUNTED               the auction is included in the aggregates
#   WON, LOST             the current result, which a later notice can change
#   SPEND_RECORDED        the cost is included in the aggregates and charged to the budget
#   RESERVATION_RELEASED  the budget no longer counts the bid as unresolved
#   PRICE_INDEPENDENT     the result did not depend on the price, so it is no training example
#   TIMED_OUT             LOST was inferred at the attribution timeout
#   PRICE_TRUSTED         the price paid came from an authenticated notice
#   FINALIZED             the result was accepted at the attribution timeout
#   RESULT_UNKNOWN        the timeout elapsed during a feedback outage
#   IS_OUTLIER            the auction's value puts it in the outlier stratum
#   ROUTED                the exchange was chosen among several
COUNTED, WON, SPEND_RECORDED, LOST, RESERVATION_RELEASED, NOTICE_RECEIVED, PRICE_INDEPENDENT, TIMED_OUT = (
    1 << bit for bit in range(8)
)
EXCHANGE_SHIFT = 8  # bits 8 to 15 hold the exchange's 1-based index in LearnerSummary.exchanges
(
    WIN_RECEIVED,
    BILLING_RECEIVED,
    LOSS_RECEIVED,
    PRICE_TRUSTED,
    FINALIZED,
    TRAINED_AS_LOSS,
    RESULT_UNKNOWN,
    IS_OUTLIER,
    ROUTED,
) = (1 << bit for bit in range(16, 25))
ADMISSION_SHIFT = 25  # the top 7 bits hold the placement's `admission_number` when the bid was counted

CURRENCY_SHIFT = 56
SERIAL_MASK = (1 << CURRENCY_SHIFT) - 1
_PAYLOAD_STRUCT = struct.Struct("<QIfffIHBB")
_PAYLOAD_HEAD_STRUCT, pack_payload = struct.Struct("<QI"), _PAYLOAD_STRUCT.pack


class BidTokenPayload(Struct, gc=False):
    """The fields that the ledger needs to record a win. A bid id is this record, packed in 32 bytes and encrypted."""

    serial_and_currency: int  # the currency id in the top byte, and the bid's serial below it
    timestamp: int  # the time of the bid, rounded down to a second
    price_ticks: float
    value_ticks: float
    quantity: float  # the number of impressions that a win buys
    placement_crc: int  # the CRC-32 of the placement name
    campaign_id: int  # this id and the next two are from NameRegistry
    arm_id: int
    exchange_id: int

    @property
    def serial(self) -> int:
        return self.serial_and_currency & SERIAL_MASK

    @property
    def currency_id(self) -> int:
        return self.serial_and_currency >> CURRENCY_SHIFT


# The packed BidTokenPayload as a NumPy record, for kernels.
PAYLOAD_DTYPE = np.dtype(
    [
        ("serial_and_currency", "i8"), ("timestamp", "u4"), ("price_ticks", "f4"), ("value_ticks", "f4"),
        ("quantity", "f4"), ("placement_crc", "u4"), ("campaign_id", "u2"), ("arm_id", "u1"), ("exchange_id", "u1"),
    ],
    align=True,
)  # fmt: skip


def unpack_payload(payload: bytes) -> BidTokenPayload:
    return BidTokenPayload(*_PAYLOAD_STRUCT.unpack(payload))


@kernel
def compute_cost_ticks(price: float, quantity: float) -> int:
    """Return `price * quantity` rounded up to a whole tick. `price` is in ticks."""
    return math.ceil(price * quantity - 1e-3)  # the margin absorbs the payload's float32 rounding error


def unpack_serial_and_timestamp(payload: bytes) -> tuple[int, int]:
    serial_and_currency, timestamp = _PAYLOAD_HEAD_STRUCT.unpack_from(payload)
    return serial_and_currency & SERIAL_MASK, timestamp


class RouteTokenPayload(Struct, array_like=True):
    """The content of a route id. The exchanges in `order` have consecutive serials that start at `serial`."""

    serial: int
    timestamp: int
    order: tuple[str, ...]


# Journal records, which bidders write and the leader reads.


class JournalEvent(Struct, array_like=True, gc=False):
    """Base class of journal events. The tag is stored as the first array element."""


class BidLogDetails(Struct, array_like=True, gc=False):
    """The fields of a bid that only the bid log needs. The last two are as of the time of the bid."""

    auction_id: str | None = None
    model_version: int | None = None  # the `outcome_count` of the model that priced the auction
    win_probability: float | None = None  # that model's prediction at the bid's price


class BidEvent(JournalEvent, tag=0, gc=False):
    """A priced auction. A `price` of 0 means no bid."""

    payload: bytes  # a packed BidTokenPayload
    exchange: str
    placement: str
    context: BidContext | None  # None if the policy has nothing to learn from the auction
    price: float
    training_arm_id: int  # the arm whose model trains on the result, or 0 for none
    would_bid_ticks: float  # the policy's bid in shadow mode
    is_billable: bool = True  # False if no billing notice can reach the service
    reserved_ticks: int = 0  # the amount taken from a lease
    ctr: float = 0.0
    campaign: str = ""  # the name of a campaign that has no budget, and so no `campaign_id`
    explore_probability: float = 0.0
    routed_value: float = 0.0  # the offered value if the exchange was chosen among several, else 0
    domain: str = ""
    log_details: BidLogDetails | None = None  # None if the process has no bid log


class NoticeEvent(JournalEvent, tag=1, gc=False):
    """A notice about a bid. `kind` is a notice kind, and a numeric field is 0 if it is unknown."""

    payload: bytes  # a packed BidTokenPayload
    kind: int
    price_ticks: float = 0.0
    is_authenticated: bool = False
    min_to_win_ticks: float = 0.0
    quantity: float = 0.0
    submitted_ticks: float = 0.0  # the price that the caller sent, or NOT_SENT
    is_submitted_authenticated: bool = False


class RouteFeedbackEvent(JournalEvent, tag=2, gc=False):
    """The result of trying one exchange of a route."""

    serial: int
    timestamp: int
    exchange: str
    won: bool
    clicked: bool
    price: float | None


class LeaseReturnEvent(JournalEvent, tag=3, gc=False):
    """The unspent part of a lease, which a bidder returns."""

    campaign_id: int
    period_index: int
    unspent_ticks: int


class DeploymentEvent(JournalEvent, tag=4, gc=False):
    """A model file to deploy to `arm`. If `model` is None, the arm rolls back to its previous model."""

    arm: str
    model: bytes | None
    id: str


class BudgetEvent(JournalEvent, tag=5, gc=False):
    """A budget that a process bids under, which may not be in the leader's settings yet."""

    campaign_id: int
    budget: Budget


class ReconciliationEvent(JournalEvent, tag=6, gc=False):
    """A billing report of the spend before `until`. If `exchange` is None, it covers all exchanges."""

    campaign_id: int
    exchange: str | None
    spent_ticks: int
    until: float
    id: str


class BackupRestoreEvent(JournalEvent, tag=7, gc=False):
    """A process has started from a backup, so the spend from `backup_time` to `start_time` is unknown."""

    backup_time: float
    start_time: float


class TrafficSplit(Struct, array_like=True, frozen=True):
    """The random assignment of auctions in a process. Arms are compared only on auctions of the same split."""

    arm_fractions: tuple[tuple[int, float], ...]  # (arm id, fraction of rolled-out auctions), including the holdout
    explore_fraction: float = 0.0  # the fraction of shadow-mode bids that are randomized
    explore_cost: float = 0.0  # the maximum relative increase in spend from exploration
    is_guard_enabled: bool = False
    trial: int = 0
    is_caller_assigned: bool = False  # the caller chose the arms, so `arm_fractions` do not apply
    is_randomized: bool = True  # if False, the arms of these auctions are not compared


class EventBatch(Struct, array_like=True):
    """One journal entry: the events of one process since its previous batch."""

    process_epoch: int  # identifies one start of one process
    sequence: int  # increases within `process_epoch`, so that a duplicate batch is applied once
    events: list[
        BidEvent
        | NoticeEvent
        | RouteFeedbackEvent
        | LeaseReturnEvent
        | DeploymentEvent
        | BudgetEvent
        | ReconciliationEvent
        | BackupRestoreEvent
    ]
    counts: dict[str, int]  # increments for LearnerSummary.event_counts
    is_late: bool = False  # delayed by a store outage, so other batches may still be delayed
    splits: dict[int, TrafficSplit] = {}  # keyed by the EPOCH_PHASE_MASK bits of a serial
    send_time: float = 0.0  # by the sender's wall clock
    uptime_seconds: float = 0.0  # of the sender


# Checkpoint records, which the leader writes. LearnerSummary is in summary.py.


class CampaignState(Struct):
    """A campaign's budget account and lease totals. `encode_campaign` stores the arrays as bytes."""

    schedule: tuple[int, int, Any]  # period, start and time zone
    account: Any  # an array of one budgeting ACCOUNT
    exchanges: Any  # an array of EXCHANGE_SPEND
    exchange_indices: dict[str, int] = {}  # name to index in `exchanges`, in index order
    controllers: dict[int, Any] = {}  # by arm id, an array of one CONTROLLER
    period_index: int = 0
    used_ticks: int = 0  # leased ticks that bidders have reserved for bids or returned
    refunded_ticks: int = 0  # the part of `used_ticks` that was not committed at the last `advance_accounts`
    auction_counts: dict[int, int] = {}  # by arm id
    arm_costs: dict[int, int] = {}  # by arm id, the ticks confirmed in this period
    spend_scales: dict[int, float] = {}  # each arm's fraction of the spend over its fraction of the traffic
    # (`used_ticks`, `refunded_ticks`) by period index, in case a clock steps back to another period.
    other_periods: dict[int, tuple[int, int]] = {}
    # (ticks committed under the previous schedule, end time of that period). Charged to this schedule's first period.
    carry_over: tuple[int, float] = (0, 0.0)
    budget: Budget | None = None  # the most recently applied
    report_ids: list[str] = []  # the ids of the most recent ReconciliationEvents


def encode_campaign(state: CampaignState) -> bytes:
    """Serialize `state`, omitting each exchange record's trailing zeros, which are its unused buckets."""
    exchanges = [state.exchanges[index : index + 1].tobytes().rstrip(b"\0") for index in range(len(state.exchanges))]
    return msgspec.msgpack.encode(replace(state, exchanges=exchanges), enc_hook=np.ndarray.tobytes)


def decode_campaign(data: bytes) -> CampaignState:
    state = decode(data, type=CampaignState)
    state.account = np.frombuffer(state.account, ACCOUNT).copy()
    records = bytearray().join(record.ljust(EXCHANGE_SPEND.itemsize, b"\0") for record in state.exchanges)
    state.exchanges = np.frombuffer(records, EXCHANGE_SPEND)
    state.controllers = {arm: np.frombuffer(data, CONTROLLER).copy() for arm, data in state.controllers.items()}
    return state


class JournalProgress(Struct):
    """The leader's clock and schedule (see JournalClock), derived only from entries so that a replay reproduces it."""

    journal_time: float = 0.0
    catch_up_end_time: float = 0.0
    next_training_time: float = 0.0
    next_maintenance_time: float = 0.0
    next_expiry_time: float = 0.0
    process_start_times: dict[int, float] = {}  # in journal time, by process epoch
    wall_time: float = 0.0  # the latest batch's `send_time`
    clock_offset_seconds: float = 0.0  # `wall_time` minus its sender's journal time
    clock_step_seconds: float = 0.0  # the size of the last step in `clock_offset_seconds`
    clock_step_time: float = 0.0  # the journal time of that step
    last_batches: dict[int, tuple[int, float]] = {}  # (sequence, journal time) by process epoch
    restored_backup_time: float = 0.0  # of the last BackupRestoreEvent, which several processes may send


class PendingBatch(Struct, array_like=True, gc=False):
    """Bids from one journal entry that share an attribution timeout."""

    sequence: int
    timeout_seconds: float  # the configured timeout; the measured delay can extend it
    due_time: float  # the journal time of arrival plus `timeout_seconds`
    bid_count: int
    encoded_bids: bytes  # a list of BidEvent, which takes a quarter of the memory when encoded
    exchange_index: int = 0  # the 1-based index in LearnerSummary.exchanges
    delay_class: int = 0
    unsampled_count: int = 0  # bids dropped by sampling, from this batch or directly after it


class PendingQueueCursor(Struct, array_like=True):
    """The sequence number of the last batch that was removed from one queue of pending bids."""

    timeout_seconds: float
    sequence: int
    exchange_index: int = 0
    delay_class: int = 0


class SerialChunk(Struct, array_like=True):
    """One column's values for a block of consecutive serials."""

    max_bid_time: int  # the timestamp of the block's latest bid
    cell_bytes: bytes
    update_time: float = 0.0  # the journal time of the last change


class LoggedBid(Struct, array_like=True, gc=False):
    """A bid log row that has not been written to a file yet. `price` and `min_to_win` are CPM."""

    payload: bytes
    context: BidContext
    price: float
    would_bid_ticks: float
    won: bool | None
    min_to_win: float
    campaign: str = ""
    explore_probability: float = 0.0
    details: BidLogDetails | None = None


class PackedArray(Struct, array_like=True):
    """A serialized NumPy array."""

    dtype_descriptor: Any  # from np.lib.format.dtype_to_descr
    shape: tuple[int, ...]
    content: bytes


class ModelHead(Struct, array_like=True):
    """A shader's state without its table rows, which are stored in pages."""

    settings: dict[str, Any]
    arrays: dict[str, PackedArray]


class RolloutChange(Struct, array_like=True):
    """A rollout set through the API, stored in the setting "rollout"."""

    configured: RolloutConfig  # the configuration file's value in the process that made the change
    rollout: RolloutConfig
    time: float


class BudgetChange(Struct, array_like=True):
    """A budget set through the API. None means no budget."""

    configured: BudgetConfig | None  # the configuration file's value in the process that made the change
    budget: BudgetConfig | None


encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.decode
_decode_batch = msgspec.msgpack.Decoder(EventBatch).decode


def decode_batch(data: bytes) -> EventBatch:
    try:
        return _decode_batch(data)
    except msgspec.DecodeError as error:
        raise InputError(f"the stored journal is corrupt: {error}") from error
