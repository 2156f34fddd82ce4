"""Detection of an outage in an exchange's win notices, and of when to probe with a higher bid.

A bid times out if it gets neither a win nor a loss notice in time. `state` is any record with OUTAGE_FIELDS.
"""

from typing import Any

from bidshade.core.jit import kernel

# Consecutive timeouts are an outage once they exceed this count, and this many wins were expected among them.
MIN_CONSECUTIVE_TIMEOUTS, MIN_MISSING_WINS = 50, 12
_PRIOR_WIN_RATE = 0.05
_DECAY_FACTOR = 0.999  # applied to the recent counts at each win
# During an outage this fraction of bids is unshaded, because bids that are too low also get no wins.
PROBE_FRACTION = 0.02
_MIN_UNRESOLVED_TO_PROBE = 200

OUTAGE_FIELDS = (
    ("unresolved_count", "i8"),  # bids since the last win arrived, excluding those reported lost
    ("consecutive_timeouts", "i8"),  # timeouts since the last served bid, in bid order
    ("recent_timeout_count", "f8"),  # decayed count of timeouts before the last served bid
    ("recent_served_count", "f8"),  # decayed count of served bids
)


@kernel
def compute_outage_threshold(win_count: float, timeout_count: float) -> float:
    """Return the maximum number of consecutive timeouts that is plausible at the observed win rate."""
    win_rate = (win_count + _PRIOR_WIN_RATE) / (win_count + timeout_count + 1)
    margin = 1 + 4 / win_count if win_count >= 1 else 1.0  # a rate estimated from few wins may be far too high
    return max(MIN_CONSECUTIVE_TIMEOUTS, MIN_MISSING_WINS / win_rate * margin)


@kernel
def record_result(state: Any, is_served: bool, is_lost: bool) -> None:
    """Record the result of a bid whose timeout has passed. Calls must be in bid order."""
    if is_served:
        # The cap keeps a past outage from lowering the estimated win rate.
        threshold = compute_outage_threshold(state.recent_served_count, state.recent_timeout_count)
        timeout_count = min(state.consecutive_timeouts, threshold)
        state.recent_timeout_count = state.recent_timeout_count * _DECAY_FACTOR + timeout_count
        state.recent_served_count = state.recent_served_count * _DECAY_FACTOR + 1
        state.consecutive_timeouts = 0
    elif not is_lost:
        state.consecutive_timeouts += 1


@kernel
def is_outage(state: Any, is_last_win_overdue: bool) -> bool:
    """Return whether the number of bids without a result exceeds the outage threshold.

    `is_last_win_overdue` means that no win has arrived for a full timeout. Bids younger than the timeout then count.
    """
    timeout_count = max(state.consecutive_timeouts, state.unresolved_count if is_last_win_overdue else 0)
    return timeout_count > compute_outage_threshold(state.recent_served_count, state.recent_timeout_count)


@kernel
def needs_probes(state: Any, has_outage: Any) -> Any:
    """Return whether to send probe bids, elementwise for a record array."""
    return has_outage & (state.unresolved_count > _MIN_UNRESOLVED_TO_PROBE)
