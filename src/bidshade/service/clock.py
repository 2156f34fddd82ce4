"""A wall clock that ignores brief steps of the system clock."""

import math
import time
from time import monotonic

STEP_THRESHOLD_SECONDS = 30.0  # a smaller change of the system clock is applied immediately
_STEP_CONFIRMATION_SECONDS = 60.0  # a larger one is applied once it has lasted this long
_OFFSET_RETENTION_SECONDS = 3 * 86_400  # longer than the notice TTL of the highest delay class


class Clock:
    """Unix time, computed as the monotonic clock plus an offset that tracks the system clock."""

    def __init__(self) -> None:
        self._start_time = monotonic()
        self._offset_seconds = time.time() - self._start_time
        self._step_start_time: float | None = None
        self._previous_offsets: list[tuple[float, float]] = []  # (monotonic time when replaced, offset)
        self.last_step = (-math.inf, 0.0)  # (uptime when last observed, size), in seconds

    def get_uptime_seconds(self) -> float:
        return monotonic() - self._start_time

    def get_time(self) -> float:
        """Return the Unix time in seconds, excluding any step that is not yet confirmed."""
        wall_time, now = time.time(), monotonic()
        step = wall_time - now - self._offset_seconds
        if -STEP_THRESHOLD_SECONDS < step < STEP_THRESHOLD_SECONDS:
            self._offset_seconds, self._step_start_time = wall_time - now, None
            return wall_time
        self._step_start_time = self._step_start_time or now
        self.last_step = now - self._start_time, step
        if now - self._step_start_time >= _STEP_CONFIRMATION_SECONDS:
            recent = [entry for entry in self._previous_offsets if now - entry[0] < _OFFSET_RETENTION_SECONDS]
            self._previous_offsets, self._step_start_time = [*recent, (now, self._offset_seconds)], None
            self._offset_seconds += step
        return now + self._offset_seconds

    def is_older_than(self, timestamp: int, ttl_seconds: float) -> bool:
        """Return whether `timestamp` is over `ttl_seconds` old under every offset used in the last `ttl_seconds`."""
        expiry_time = timestamp + 1 + ttl_seconds  # `timestamp` was rounded down to a second
        if self.get_time() <= expiry_time:
            return False
        now = monotonic()
        return all(now + offset > expiry_time for end, offset in self._previous_offsets if now - end <= ttl_seconds)
