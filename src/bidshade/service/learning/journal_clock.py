"""Journal time: the leader's monotonic clock, which follows the bidders' uptime and so ignores wall clock steps."""

import math

from bidshade.service.clock import STEP_THRESHOLD_SECONDS
from bidshade.service.learning.events import EventTime
from bidshade.service.storage.records import EventBatch, JournalProgress
from bidshade.service.storage.summary import LearnerSummary

# After a gap in the journal, notices may still be arriving from a spool or a retry.
_GAP_SECONDS, _CATCH_UP_SECONDS = 2.0, 3.0
_STEP_RECOVERY_SECONDS = 2 * 3_600  # how long after a clock step long notice delays are discarded
_MAX_DOWNTIME_SECONDS = 120.0  # downtime is measured by wall clocks, which may be wrong, so at most this much counts
_PUBLISHED_RESOLUTION_SECONDS = 10  # so that an idle service rarely rewrites the summary


class JournalClock:
    """Advances the times in `progress`, and detects journal gaps, clock steps and clock skew."""

    def __init__(self, progress: JournalProgress, summary: LearnerSummary, notice_ttl_seconds: float) -> None:
        self._progress, self._summary = progress, summary
        self._max_downtime_seconds = min(_MAX_DOWNTIME_SECONDS, notice_ttl_seconds / 2)

    def advance_time(self, batch: EventBatch, store_time: float) -> None:
        """Advance to the time of `batch`. `store_time` is when it was appended, by the store's clock."""
        progress, wall_time = self._progress, batch.send_time
        last_time = progress.journal_time = progress.journal_time or wall_time
        if batch.process_epoch not in progress.process_start_times:
            downtime = min(min(wall_time, store_time) - (progress.wall_time or last_time), self._max_downtime_seconds)
            progress.process_start_times[batch.process_epoch] = last_time + max(downtime, 0.0) - batch.uptime_seconds
        sender_time = progress.process_start_times[batch.process_epoch] + batch.uptime_seconds
        now = progress.journal_time = max(last_time, sender_time)
        if batch.is_late or now - last_time > _GAP_SECONDS:
            progress.catch_up_end_time = now + _CATCH_UP_SECONDS
        if abs(step := wall_time - sender_time - progress.clock_offset_seconds) > STEP_THRESHOLD_SECONDS:
            progress.clock_step_seconds, progress.clock_step_time = abs(step), now
        progress.wall_time, progress.clock_offset_seconds = wall_time, wall_time - sender_time
        if not batch.is_late and abs(wall_time - store_time) > 2 * STEP_THRESHOLD_SECONDS:
            self._summary.clock_skew = (now, wall_time - store_time)
        self._summary.journal_time = now // _PUBLISHED_RESOLUTION_SECONDS * _PUBLISHED_RESOLUTION_SECONDS

    @property
    def is_catching_up(self) -> bool:
        return self._progress.journal_time < self._progress.catch_up_end_time

    @property
    def event_time(self) -> EventTime:
        progress = self._progress
        step_age = progress.journal_time - progress.clock_step_time
        is_recovering = progress.clock_step_seconds > 0 and step_age < _STEP_RECOVERY_SECONDS
        max_delay = -math.inf if self.is_catching_up else progress.clock_step_seconds / 2 if is_recovering else math.inf
        return EventTime(float(progress.journal_time), float(progress.wall_time), max_delay)
