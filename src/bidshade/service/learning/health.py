"""Kernels that track an exchange's feedback: notice delays, billing notices, and outages.

`health` is an EXCHANGE_HEALTH_DTYPE record, `delays` an EXCHANGE_DELAYS_DTYPE record, and `now` the journal time.
"""

from typing import Any

from bidshade.core.jit import kernel
from bidshade.feedback.delays import DELAY_CLASS_BOUNDS, get_delay_class, get_timeout, record_delay
from bidshade.feedback.outage import is_outage, record_result
from bidshade.service.storage.records import BILLING_RECEIVED, LOSS_RECEIVED, WIN_RECEIVED
from bidshade.service.storage.summary import FEEDBACK_NEVER_RECEIVED, FEEDBACK_OK, FEEDBACK_STOPPED

_DECAY_FACTOR, _SMOOTHING_FACTOR = 0.999, 0.02  # per win: moving averages over about 1,000 and 50 wins
_MIN_DELAY_SAMPLE_COUNT, _MIN_BILLED_COUNT = 30, 20


@kernel
def record_exchange_notice(health: Any, timestamp: int, new_flags: int, is_served: bool, now: float) -> None:
    """Count a notice that set `new_flags` on the bid made at `timestamp`.

    `is_served` is whether this notice was the first to show an impression.
    """
    health.notice_count, health.last_notice_time = health.notice_count + 1, now
    health.first_notified_bid_time = min(health.first_notified_bid_time or timestamp, timestamp)
    health.unresolved_count -= bool(new_flags & LOSS_RECEIVED)
    if new_flags & WIN_RECEIVED:
        health.recent_win_count = health.recent_win_count * _DECAY_FACTOR + 1
        health.recent_billed_count *= _DECAY_FACTOR
    billed_count = health.recent_billed_count + bool(new_flags & BILLING_RECEIVED)
    health.recent_billed_count = min(billed_count, 1 / (1 - _DECAY_FACTOR))
    if is_served:
        health.last_served_time, health.unresolved_count = now, 0


@kernel
def record_lateness(health: Any, is_late: bool) -> None:
    """Count an impression. `is_late` is whether its notice arrived after the attribution timeout."""
    health.late_win_fraction += (is_late - health.late_win_fraction) * _SMOOTHING_FACTOR
    health.late_win_count += is_late


@kernel
def record_notice_delay(health: Any, delays: Any, delay: float, now: float) -> None:
    """Record a notice `delay` in seconds, which is a lower bound that is up to 1 s too short."""
    health.delay_counts[get_delay_class(delay)] += 1
    health.delay_sum += delay + 0.5
    measured_delay, timeout = delays.histogram.measured_delay, _get_observed_timeout(health, delays, now)
    # A bid's time has a resolution of 1 s, so record the upper bound of the delay class.
    record_delay(delays.histogram, DELAY_CLASS_BOUNDS[get_delay_class(delay)], now)
    if delays.histogram.measured_delay > measured_delay and health.recent_served_count >= _MIN_DELAY_SAMPLE_COUNT:
        delays.timeout_increase_time, delays.previous_timeout_seconds = now, timeout


@kernel
def record_billing(health: Any, is_billed: bool) -> None:
    """Update `unbilled_fraction` for a win whose attribution timeout has elapsed."""
    is_unbilled = has_billing_notices(health) and not is_billed
    health.unbilled_fraction += (is_unbilled - health.unbilled_fraction) * _SMOOTHING_FACTOR


@kernel
def record_untrusted_price(health: Any, bid: float, price: float) -> None:
    """Record a win that is charged at `bid` because its reported `price` is unauthenticated. Both are in ticks."""
    health.untrusted_count = health.untrusted_count * _DECAY_FACTOR + 1
    health.untrusted_bid_sum = health.untrusted_bid_sum * _DECAY_FACTOR + bid
    health.untrusted_price_sum = health.untrusted_price_sum * _DECAY_FACTOR + price


@kernel
def _get_observed_timeout(health: Any, delays: Any, now: float) -> float:
    """Return the timeout in seconds that the measured delay implies, or 0 if there is no measurement.

    While the status is FEEDBACK_OK it rises by at most 0.5 s per second, because a step increase would pause training
    for the size of the step.
    """
    timeout = get_timeout(delays.histogram, 0.0) if delays.histogram.measured_delay else 0.0
    if health.status != FEEDBACK_OK:
        return timeout
    return min(timeout, delays.previous_timeout_seconds + (now - delays.timeout_increase_time) / 2)


@kernel
def get_attribution_timeout(health: Any, delays: Any, prior: float, now: float) -> float:
    """Return the seconds after which a bid with no notice counts as lost.

    The result is at least `prior`, the delay class's bound, until the first bid is that old and there are
    _MIN_DELAY_SAMPLE_COUNT samples.
    """
    timeout = _get_observed_timeout(health, delays, now)
    is_measured = not prior or (
        now - delays.first_bid_time > prior and delays.histogram.sample_count >= _MIN_DELAY_SAMPLE_COUNT
    )
    return timeout if is_measured else max(timeout, prior)


@kernel
def has_billing_notices(health: Any) -> bool:
    return health.recent_billed_count >= _MIN_BILLED_COUNT


@kernel
def update_feedback_status(
    health: Any, timestamp: int, is_served: bool, is_lost: bool, timeout: float, now: float
) -> bool:
    """Update `health.status` for a bid whose `timeout` has elapsed, and return whether its result is reliable.

    Bids must be passed in order. `timestamp` is the bid's, and `is_lost` is whether a notice reported the loss.
    """
    record_result(health, is_served, is_lost)
    if is_served:
        health.status = FEEDBACK_OK
    elif not health.notice_count or (not is_lost and timestamp + 1 + timeout < health.first_notified_bid_time):
        health.status, health.consecutive_timeouts = FEEDBACK_NEVER_RECEIVED, 0
    else:  # during an outage, training on losses alone would drive the win probability to 0
        is_overdue = health.last_served_time > 0 and now - health.last_served_time >= timeout
        health.status = FEEDBACK_STOPPED if is_outage(health, is_overdue) else FEEDBACK_OK
    return health.status == FEEDBACK_OK
