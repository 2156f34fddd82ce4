"""Naming and expiry of the store counters that sum the leases granted in each budget period."""

import re
from collections.abc import Iterable

_COUNTER_NAME_PATTERN = re.compile(r"lease/(\d+)/(\d+)/(\d+)(/.+)?")
_RETENTION_SECONDS, _RETAINED_PERIOD_COUNT = 86_400, 3


def format_lease_counter_name(campaign_id: int, period: float, start: float, timezone: str | None) -> str:
    """Return the counter name for the period of `period` seconds that begins at `start`."""
    return f"lease/{campaign_id}/{period:.0f}/{start:.0f}" + f"/{timezone}" * bool(timezone)


def find_expired_counters(counters: Iterable[str], now: float) -> list[str]:
    """Return the lease counters whose period ended more than _RETENTION_SECONDS before `now`.

    The latest _RETAINED_PERIOD_COUNT periods of each schedule never expire, because `now` may be wrong.
    """
    schedules: dict[tuple[str, str, str], list[tuple[int, str]]] = {}
    for match in filter(None, map(_COUNTER_NAME_PATTERN.fullmatch, counters)):
        campaign_id, period, start, timezone = match.groups()
        schedules.setdefault((campaign_id, period, timezone), []).append((int(start) + int(period), match[0]))
    candidates = (entry for periods in schedules.values() for entry in sorted(periods)[:-_RETAINED_PERIOD_COUNT])
    return [name for end_time, name in candidates if end_time < now - _RETENTION_SECONDS]
