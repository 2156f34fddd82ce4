"""Per-exchange state on the leader: billing settings, feedback health and notice delays."""

from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bidshade.core.jit import compile_monomorphic, kernel
from bidshade.feedback.delays import DELAY_CLASS_BOUNDS, get_delay_class
from bidshade.feedback.outage import needs_probes
from bidshade.service.ids import extract_delay_class
from bidshade.service.learning.events import EventTime, KernelPayload
from bidshade.service.learning.hash_table import (
    MISSING_ROW,
    HashTableArrays,
    RecordHashTable,
    find_row,
    get_or_create_row,
)
from bidshade.service.learning.health import get_attribution_timeout, has_billing_notices, record_notice_delay
from bidshade.service.learning.ledger import get_exchange_index
from bidshade.service.learning.name_index import NameIndex
from bidshade.service.learning.pending_bids import PendingQueueKey
from bidshade.service.settings import ServiceSettings
from bidshade.service.storage.records import BILLING_RECEIVED, PAYLOAD_DTYPE, SPEND_RECORDED, WON
from bidshade.service.storage.summary import (
    EXCHANGE_HEALTH_DTYPE,
    FEEDBACK_NEVER_RECEIVED,
    FEEDBACK_STOPPED,
    OTHER_EXCHANGES,
    LearnerSummary,
)

MAX_EXCHANGE_COUNT, MAX_UNSERVED_COUNT = 250, 5_000
_EXCHANGE_SLOT_COUNT = 256  # an exchange index and an exchange id are each one byte
_BILLING_UNSET = -1
_TTL_MARGIN_FACTOR = 1.5  # a round safety margin between the measured delay and the notice TTL


class ExchangeArrays(NamedTuple):
    """The state of an ExchangeTracker, as kernels take it."""

    health: NDArray[Any]  # by exchange index; record 0 is never written
    delays: HashTableArrays
    billing_settings: NDArray[np.int8]  # 0, 1 or _BILLING_UNSET, by the bid token's `exchange_id`
    unserved_payloads: NDArray[Any]  # by exchange index, a ring buffer of the bids since the last served one
    unserved_counts: NDArray[np.int64]  # the number of such bids, which may exceed MAX_UNSERVED_COUNT


class ExchangeTracker:
    """Maintains each exchange's health and delays in `summary`, by its 1-based index in `summary.exchanges`."""

    def __init__(self, settings: ServiceSettings, summary: LearnerSummary) -> None:
        self._summary = summary
        self._notice_ttl_seconds, self._class_ttl_seconds = settings.config.horizon, settings.notice_ttl_seconds
        self.exchange_indices = NameIndex(summary.exchanges, MAX_EXCHANGE_COUNT)
        self._delays = RecordHashTable(summary.delays)
        self._health = np.zeros(_EXCHANGE_SLOT_COUNT, EXCHANGE_HEALTH_DTYPE)
        self._health[1 : len(summary.exchanges) + 1] = summary.health
        billing = (settings.get_exchange_config(index).billing for index in range(_EXCHANGE_SLOT_COUNT))
        self._billing_settings = np.array([_BILLING_UNSET if flag is None else flag for flag in billing], np.int8)
        self._unserved_buffers = (
            np.zeros((_EXCHANGE_SLOT_COUNT, MAX_UNSERVED_COUNT), PAYLOAD_DTYPE),
            np.zeros(_EXCHANGE_SLOT_COUNT, np.int64),
        )

    def reserve_capacity(self, bid_count: int) -> ExchangeArrays:
        """Return arrays with capacity for `bid_count` more bids. Call `update_summary` after the kernel has run."""
        self._delays.reserve_capacity(bid_count)
        return ExchangeArrays(self._health, self._delays.arrays, self._billing_settings, *self._unserved_buffers)

    def update_summary(self) -> None:
        self._summary.health = self._health[1 : len(self._summary.exchanges) + 1]
        self._summary.delays = self._delays.rows

    @property
    def unserved_count(self) -> int:
        """The number of bids that a newly detected outage could mark as unknown."""
        return int(np.minimum(self._unserved_buffers[1], MAX_UNSERVED_COUNT).sum())

    def get_exchange_name(self, flags: int) -> str:
        index = get_exchange_index(flags)
        return self._summary.exchanges[index - 1] if index else OTHER_EXCHANGES

    def get_timeout_seconds(self, queue: PendingQueueKey, now: float) -> float:
        """Return the queue's attribution timeout: the measured one capped at the notice TTL, or more if configured."""
        timeout, index, delay_class = queue
        measured = _get_exchange_timeout(self._health, self._delays.arrays, index, delay_class, now) if index else 0.0
        return max(timeout, min(measured, self._class_ttl_seconds[delay_class]))

    def update_bidder_hints(self) -> None:
        """Publish which exchanges need probe bids, and which need a longer notice TTL."""
        summary = self._summary
        health = summary.health.view(np.recarray)
        has_outage = (health.status == FEEDBACK_NEVER_RECEIVED) | (health.status == FEEDBACK_STOPPED)
        summary.probed_exchanges = {*compress(summary.exchanges, needs_probes(health, has_outage))}
        summary.delay_classes = {
            name: get_delay_class(delay)
            for name, delay in zip(summary.exchanges, summary.get_max_delays(), strict=True)
            if _TTL_MARGIN_FACTOR * delay > self._notice_ttl_seconds
        }


@kernel
def _compute_delays_key(index: int, delay_class: int) -> int:
    return index * len(DELAY_CLASS_BOUNDS) + delay_class


@compile_monomorphic
def _get_exchange_timeout(
    health: NDArray[Any], delays: HashTableArrays, index: int, delay_class: int, now: float
) -> float:
    row, prior = find_row(delays, _compute_delays_key(index, delay_class)), DELAY_CLASS_BOUNDS[delay_class]
    return prior if row == MISSING_ROW else get_attribution_timeout(health[index], delays.rows[row], prior, now)


@kernel
def record_exchange_bid(exchanges: ExchangeArrays, index: int, payload: KernelPayload, now: float) -> None:
    exchanges.health[index].bid_count += 1
    exchanges.health[index].unresolved_count += 1
    key = _compute_delays_key(index, extract_delay_class(payload.serial))
    delays = exchanges.delays.rows[get_or_create_row(exchanges.delays, key)]
    if not delays.exchange_index:
        delays.exchange_index, delays.first_bid_time = index, now


@kernel
def record_win_delay(exchanges: ExchangeArrays, index: int, payload: KernelPayload, event_time: EventTime) -> None:
    row = find_row(exchanges.delays, _compute_delays_key(index, extract_delay_class(payload.serial)))
    delay = event_time.wall_time - payload.timestamp - 1  # the timestamp is rounded down to a second
    if row != MISSING_ROW and delay <= event_time.max_delay_seconds:
        record_notice_delay(exchanges.health[index], exchanges.delays.rows[row], delay, event_time.journal_time)


@kernel
def requires_billing(exchanges: ExchangeArrays, payload: KernelPayload) -> bool:
    """Return whether the exchange has `billing = true`, so that spend is recorded only with a billing notice."""
    return exchanges.billing_settings[payload.exchange_id] == 1


@kernel
def is_served(exchanges: ExchangeArrays, flags: int, payload: KernelPayload, is_billable: bool) -> bool:
    """Return whether the bid is an impression: billed, or won where no billing notice is expected."""
    if not flags & WON or flags & BILLING_RECEIVED:
        return bool(flags & WON)
    return not _expects_billing(exchanges, flags, payload) if is_billable else bool(flags & SPEND_RECORDED)


@kernel
def _expects_billing(exchanges: ExchangeArrays, flags: int, payload: KernelPayload) -> bool:
    """Return the exchange's `billing` setting or, if that is unset, whether it has been sending billing notices."""
    setting, health = exchanges.billing_settings[payload.exchange_id], exchanges.health[get_exchange_index(flags)]
    return has_billing_notices(health) if setting == _BILLING_UNSET else bool(setting)
