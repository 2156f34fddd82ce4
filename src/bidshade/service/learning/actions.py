"""Deduplication of clicks and conversions, which can arrive long after the ledger has pruned their bid."""

from collections.abc import Mapping

from bidshade.service.storage.records import ACTIONS_PREFIX, CONVERTED, BidTokenPayload, decode, encode
from bidshade.service.storage.store import StateChanges, select_by_prefix

ACTION_TTL_SECONDS = 30 * 86_400
_SECONDS_PER_HOUR = 3_600
_RETENTION_MARGIN_HOURS = 24  # a round safety margin beyond ACTION_TTL_SECONDS


class ActionDeduplicator:
    """The set of clicks and conversions received, partitioned by the hour of their bid."""

    def __init__(self, records: Mapping[str, bytes]) -> None:
        self._actions_by_hour = {
            int(hour): decode(data, type=set[int]) for hour, data in select_by_prefix(records, ACTIONS_PREFIX).items()
        }
        self._dirty_hours: set[int] = set()

    def add_if_new(self, payload: BidTokenPayload, kind: int) -> bool:
        """Record a CLICKED or CONVERTED notice. Return False if it is a duplicate."""
        hour, action = payload.timestamp // _SECONDS_PER_HOUR, 2 * payload.serial + (kind == CONVERTED)
        actions = self._actions_by_hour.setdefault(hour, set())
        if action in actions:
            return False
        actions.add(action)
        self._dirty_hours.add(hour)
        return True

    def prune_expired(self, now: float) -> None:
        for hour in [*self._actions_by_hour]:
            if (hour + _RETENTION_MARGIN_HOURS) * _SECONDS_PER_HOUR < now - ACTION_TTL_SECONDS:
                del self._actions_by_hour[hour]
                self._dirty_hours.add(hour)

    def collect_changes(self) -> StateChanges:
        dirty_hours, self._dirty_hours = self._dirty_hours, set()
        return {
            f"{ACTIONS_PREFIX}{hour}": encode(self._actions_by_hour[hour]) if hour in self._actions_by_hour else None
            for hour in dirty_hours
        }
