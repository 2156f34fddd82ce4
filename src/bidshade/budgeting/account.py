"""A campaign's account: it records bids and notices, and keeps each period's spend estimate up to date.

Each bid and notice adjusts the estimate approximately. `refresh_estimate` periodically recomputes it from the buckets.
`account` is an ACCOUNT record, and `exchanges` its EXCHANGE_SPEND records. Times are in the budget's local time.
"""

import math
from typing import Any

import numpy as np

from bidshade.budgeting.buckets import PERIOD_SLOT_COUNT, find_bucket, get_open_count, insert_bucket
from bidshade.budgeting.estimator import (
    estimate_spend,
    get_cost_ratio,
    get_measured_delay,
    update_cost_ratio,
    update_timeout,
)
from bidshade.budgeting.missing_notices import check_notices
from bidshade.budgeting.periods import (
    PERIOD,
    get_carry_over,
    get_or_create_slot,
    get_period_index,
    get_reconciled_until,
)
from bidshade.budgeting.plan import TRAFFIC_PROFILE
from bidshade.budgeting.step_detection import find_common_step
from bidshade.core.jit import kernel, outlined_kernel
from bidshade.feedback.delays import record_delay

# The estimate is recomputed, and a bucket closed, after this fraction of the period or of the limit.
_REFRESH_FRACTION = 1 / 512
_MAX_REFRESH_SECONDS, _BLOCKED_REFRESH_SECONDS = 180.0, 0.25
# Exchanges with fewer mature wins are unmeasured. They share this fraction of the limit while another is measured.
MIN_MEASURED_WIN_COUNT, UNMEASURED_ALLOWANCE = 3, 0.02
_MIN_TRIAL_BID_COUNT = 150  # however small its allowance, an exchange gets this many bids to report a first win
_ACTIVE_PERIOD_FRACTION = 1 / 8  # an exchange is active for this fraction of a period after its last bid; a round value
_MEAN_COST_WIN_COUNT = 100.0  # `mean_cost` averages about this many recent wins; a round value

ACCOUNT = np.dtype(
    [
        # The budget's settings. `limit` is its amount in ticks.
        ("limit", "i8"),
        *((name, "f8") for name in ("period", "start", "end", "max_notice_delay_seconds", "max_overspend")),
        ("utc_offset", "f8"),  # in seconds; aligns the shader's UTC traffic profile with local time
        ("periods", PERIOD, PERIOD_SLOT_COUNT), ("current_slot", "i8"),
        # The last period that was evicted from `periods`, and the overspend that it carried over.
        ("closed_index", "i8"), ("closed_overspend", "f8"),
        # The interval that has no buckets (`charge_gap`), and the last bid time of a cost without an exchange.
        ("gap_start", "f8"), ("gap_end", "f8"), ("unattributed_time", "f8"),
        # All wins so far, the mean cost of a recent win, and when the hard limit last declined a bid.
        ("win_count", "f8"), ("mean_cost", "f8"), ("hard_limit_time", "f8"),
        # The time of the last `refresh_estimate`, and the estimated cost of the bids since then.
        ("refresh_time", "f8"), ("unrefreshed_cost", "f8"),
        # The shortest timeout of an active, measured exchange (else infinity), and the controller's feedback delay.
        ("min_timeout_seconds", "f8"), ("feedback_delay_seconds", "f8"),
        # `unmeasured_count`: unmeasured exchanges with unconfirmed spend. `is_blocked`: the last bid was declined
        # while bids were open, so refreshes are more frequent. `is_catching_up`: notices may be queued, so overdue
        # ones are not evidence of a fault.
        ("unmeasured_count", "i8"), ("exchange_count", "i8"), ("is_blocked", "?"), ("is_catching_up", "?"),
        ("profile", TRAFFIC_PROFILE),
    ],
    align=True,
)  # fmt: skip


@kernel
def add_exchange(account: Any, exchange: Any) -> None:
    """Initialize `exchange`, the zeroed record at index `account.exchange_count`."""
    account.exchange_count += 1
    account.refresh_time = -math.inf
    exchange.timeout_seconds = account.max_notice_delay_seconds
    exchange.cost_ratio = exchange.paid_ratio = 1.0
    exchange.step_start = math.inf
    exchange.complete_end = exchange.baseline_start = -math.inf
    for slot in range(PERIOD_SLOT_COUNT):
        exchange.report_time[slot] = exchange.reconciled_until[slot] = -math.inf


@outlined_kernel
def refresh_estimate(account: Any, exchanges: Any, now: float) -> None:
    """Recompute each period's estimated spend, assumed spend, exposure and carry-over from the buckets."""
    account.refresh_time, account.unrefreshed_cost = now, 0.0
    allowance = get_unmeasured_allowance(account)
    account.min_timeout_seconds, account.feedback_delay_seconds, account.unmeasured_count = math.inf, 0.0, 0
    for slot in range(PERIOD_SLOT_COUNT):
        period = account.periods[slot]
        period.estimated = period.assumed = period.exposure = 0.0
    total_weight, common_step = 0.0, (math.nan, 0.0)
    for index in range(account.exchange_count):
        exchange = exchanges[index]
        update_timeout(exchange, account.max_notice_delay_seconds)
        # The check for missing notices runs at half the refresh rate.
        is_check_due = abs(now - exchange.check_time) >= 2 * _get_refresh_interval(account)
        is_check_due |= exchange.unchecked_bid_sum * exchange.cost_ratio >= 2 * _REFRESH_FRACTION * account.limit
        if is_check_due and not account.is_catching_up:
            exchange.check_time, exchange.unchecked_bid_sum = now, 0.0
            if math.isnan(common_step[0]):
                common_step = find_common_step(exchanges, account.exchange_count, now)
            check_notices(exchange, now, allowance, _MIN_TRIAL_BID_COUNT * min(account.max_overspend, 1.0), common_step)
        update_cost_ratio(exchange, now)
        exchange.unconfirmed = 0.0
        for slot in range(PERIOD_SLOT_COUNT):
            period = account.periods[slot]
            if period.open_sum:
                estimate = estimate_spend(exchange, period.index, exchange.reconciled_until[slot], math.inf, now)
                period.estimated += estimate.estimated
                period.assumed += estimate.assumed
                period.exposure += estimate.exposure
                if slot == account.current_slot:
                    exchange.unconfirmed = estimate.estimated + estimate.assumed
        # An exchange that gets no bids cannot take over the spend of the others.
        last_bid_time = exchange.buckets[exchange.bucket_count - 1].end if exchange.bucket_count else -math.inf
        is_active = now - last_bid_time < account.period * _ACTIVE_PERIOD_FRACTION
        if exchange.mature_win_count < MIN_MEASURED_WIN_COUNT:
            account.unmeasured_count += exchange.unconfirmed > 0
        elif is_active:
            account.min_timeout_seconds = min(account.min_timeout_seconds, exchange.timeout_seconds)
        if is_active and exchange.win_delays.sample_count:
            delays = exchange.loss_delays if exchange.are_losses_complete else exchange.win_delays
            confirmed = exchange.confirmed[account.current_slot]
            # A typical delay is taken as half the 98th percentile. Exchanges are weighted by confirmed spend.
            account.feedback_delay_seconds += delays.measured_delay / 2 * confirmed
            total_weight += confirmed
    account.feedback_delay_seconds /= max(total_weight, 1.0)
    for slot in range(PERIOD_SLOT_COUNT):
        period = account.periods[slot]
        if period.last_use:
            period.carried_over = get_carry_over(account, period.index)


@kernel
def get_unmeasured_allowance(account: Any) -> float:
    """Return the unconfirmed spend allowed to each unmeasured exchange: the whole limit if none is measured."""
    has_measured_exchange = account.min_timeout_seconds < math.inf
    return account.limit * (UNMEASURED_ALLOWANCE / max(account.unmeasured_count, 1) if has_measured_exchange else 1.0)


@kernel
def _get_refresh_interval(account: Any) -> float:
    return min(_REFRESH_FRACTION * account.period, _MAX_REFRESH_SECONDS)


@kernel
def advance_account(account: Any, exchanges: Any) -> None:
    """Make the period that contains the account's clock current, and refresh the estimate if it is stale."""
    now, interval = account.profile.clock, _get_refresh_interval(account)
    max_age = min(interval, _BLOCKED_REFRESH_SECONDS) if account.is_blocked else interval
    is_stale = abs(now - account.refresh_time) >= max_age
    if account.start <= now < account.end:
        slot = get_or_create_slot(account, exchanges, get_period_index(account, now))
        if slot >= 0:
            is_stale |= slot != account.current_slot
            # A period keeps its highest limit, so that lowering the amount does not turn past spend into overspend.
            account.current_slot, account.periods[slot].limit = slot, max(account.periods[slot].limit, account.limit)
    if is_stale or account.unrefreshed_cost >= _REFRESH_FRACTION * account.limit:
        refresh_estimate(account, exchanges, now)


@outlined_kernel
def record_bid(account: Any, exchanges: Any, index: int, time: float, price: int, value: float) -> int:
    """Record an open bid on `exchanges[index]`, add its expected cost to the estimate, and return its bucket index."""
    exchange, period_index = exchanges[index], get_period_index(account, time)
    slot, bucket_index = get_or_create_slot(account, exchanges, period_index), find_bucket(exchange, time)
    bucket = exchange.buckets[max(bucket_index, 0)]
    interval, max_cost = _get_refresh_interval(account), _REFRESH_FRACTION * account.limit
    is_full = time - bucket.start > interval or bucket.bid_sum * exchange.cost_ratio > max_cost
    if bucket_index < 0 or (time > bucket.end and (is_full or bucket.period_index != period_index)):
        min_age = max(min(exchange.timeout_seconds, account.period) / 2, 2 * interval)
        bucket_index = insert_bucket(exchange, time, period_index, min_age)
        bucket = exchange.buckets[bucket_index]
    bucket.end = max(bucket.end, time)
    bucket.bid_count += 1
    bucket.bid_sum += price
    bucket.squared_bid_sum += float(price) ** 2
    bucket.value_sum += max(value, price)
    exchange.unchecked_bid_sum += price
    if slot >= 0 and time >= exchange.reconciled_until[slot]:
        period = account.periods[slot]
        period.open_sum += price
        period.exposure += price
        cost = price * max(exchange.cost_ratio, get_cost_ratio(exchange, price / max(value, price)))
        period.estimated += cost
        exchange.unconfirmed += cost
        account.unrefreshed_cost += cost
    return bucket_index


@outlined_kernel
def record_notice(
    account: Any, exchanges: Any, index: int, time: float, price: int, value: float,
    win_change: int, loss_change: int, cost_change: int, delay: float,
) -> None:  # fmt: skip
    """Apply a notice for the bid made at `time` on `exchanges[index]`. `delay` is in seconds, or NaN if unknown.

    A bid's first notice has `win_change` or `loss_change` 1. A later one may move the bid between wins and losses
    (+1 and -1), or only correct its cost by `cost_change`.
    """
    exchange, is_first = exchanges[index], win_change + loss_change > 0
    slot = get_or_create_slot(account, exchanges, get_period_index(account, time))
    bucket_index = find_bucket(exchange, time)
    bucket = exchange.buckets[max(bucket_index, 0)]
    if account.gap_start <= time < account.gap_end:  # the bid has no bucket; its cost was part of `gap_cost`
        if slot >= 0:
            period = account.periods[slot]
            period.gap_cost = max(period.gap_cost - max(cost_change, 0), 0.0)
    else:
        has_bucket = bucket_index >= 0 and time <= bucket.end and (get_open_count(bucket) > 0 or not is_first)
        if not has_bucket and is_first:  # the bid was made by another copy, or after the last save
            account.profile.last_timestamp = max(account.profile.last_timestamp, time)
            bucket, has_bucket = exchange.buckets[record_bid(account, exchanges, index, time, price, value)], True
        if has_bucket:
            bucket.win_count += win_change
            bucket.loss_count += loss_change
            bucket.won_sum += win_change * price
            bucket.lost_sum += loss_change * price
            bucket.cost += cost_change
        if is_first and slot >= 0 and time >= exchange.reconciled_until[slot]:
            # Remove the bid from the totals of the last refresh, so that it is not counted twice until the next.
            period = account.periods[slot]
            period.open_sum = max(period.open_sum - price, 0)
            if bucket.end >= account.refresh_time - get_measured_delay(exchange):
                period.exposure = max(period.exposure - price, 0.0)
            if bucket.assumed_cost:
                period.assumed = max(period.assumed - cost_change, 0.0)
            elif bucket.end >= account.refresh_time - exchange.timeout_seconds:
                period.estimated = max(min(period.estimated - cost_change, period.open_sum), 0.0)
                exchange.unconfirmed = min(exchange.unconfirmed, period.open_sum)
    if slot < 0:  # the period has been evicted
        account.closed_overspend += max(cost_change, 0)
    elif time >= exchange.reconciled_until[slot]:
        account.periods[slot].confirmed += cost_change
        exchange.confirmed[slot] += cost_change
    if win_change > 0:
        account.win_count += 1
        account.mean_cost += (cost_change - account.mean_cost) / min(account.win_count, _MEAN_COST_WIN_COUNT)
    if not math.isnan(delay) and (win_change > 0 or is_first):
        record_delay(exchange.win_delays if win_change > 0 else exchange.loss_delays, max(delay, 0.0), time + delay)


@kernel
def charge_unattributed_cost(account: Any, exchanges: Any, time: float, cost: int) -> None:
    """Add a confirmed `cost` whose exchange is unknown, unless every exchange is reconciled beyond `time`."""
    slot = get_or_create_slot(account, exchanges, get_period_index(account, time))
    if slot < 0:
        account.closed_overspend = max(account.closed_overspend + cost, 0.0)
    elif time >= get_reconciled_until(account, exchanges, slot):
        account.periods[slot].confirmed += cost
        account.unattributed_time = max(account.unattributed_time, time) if cost > 0 else account.unattributed_time
