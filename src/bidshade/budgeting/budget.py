"""The Budget class: a campaign's spend limit, schedule and goal."""

import math
import time as wall_clock
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

from bidshade.budgeting.controller import MAX_PACING_MULTIPLIER
from bidshade.budgeting.goals import KEEP_VALUE, ROAS, VALUE, get_goal_kind, parse_goal
from bidshade.core.categories import format_category
from bidshade.core.errors import InputError
from bidshade.core.prices import Tick, price_to_ticks
from bidshade.core.timestamps import parse_timestamp
from bidshade.core.validation import validate_number

_MAX_AMOUNT, MAX_OVERSPEND = 1e12, 1e6  # round upper bounds for validation
MAX_SUM_TICKS = 2**52  # sums up to this size are exact in float64
_OFFSET_INTERVAL_SECONDS = 900  # UTC offsets change only on the quarter hour

FIXED_SCHEDULE_MESSAGE = (
    "only a budget's amount, goal, end and max_overspend can change; "
    "use a new campaign name for a different period, start or timezone"
)


@dataclass(frozen=True)
class Budget:
    """A limit on what a campaign may spend in each period, paced over the period.

    Parameters
    ----------
    amount : float, default unlimited
        Money per period (not a CPM), from 0 to 1e12. Overspend is deducted from the following periods.
    period : float, default 86400
        Length of a period in seconds, at least 0.001. Periods are counted from `start`.
    start : float, str or datetime, default 0
        Start of the flight, before which nothing is bid: seconds since 1970, ISO 8601 text or a datetime.
        A time without a zone is in `timezone`. The attribute holds seconds since 1970.
    horizon : float, default 1800
        Notice timeout in seconds, at least 0.001, until an exchange reports its first win. After that win, the
        timeout follows the measured delay.
    goal : str, optional
        "value", "surplus", "roas=R", "keep_value=K" or "keep_wins=K". The default is the policy's objective.
    timezone : str, optional
        IANA name of the zone whose local time the periods follow, such as "Europe/Paris". The default is UTC.
    end : float, str or datetime, optional
        End of the flight, from which nothing is bid, in the same forms as `start`.
    max_overspend : float, default 1.0
        Sets the hard limit, from 0 to 1e6: confirmed spend plus the full price of the bids in flight never exceeds
        `amount * (1 + max_overspend)`.

    Raises
    ------
    InputError
        If a parameter is invalid, `end` is not after `start`, or `goal` is "value" without a finite `amount`.

    Examples
    --------
    >>> budget = Budget(9_000.0, period=7 * 86_400, start="2026-03-02", end="2026-03-09")
    >>> budget.end - budget.start
    604800.0
    """

    amount: float = math.inf
    period: float = 86_400.0
    start: float = 0.0
    horizon: float = 1_800.0
    goal: str | None = None
    timezone: str | None = None
    end: float | None = None
    max_overspend: float = 1.0

    def __post_init__(self) -> None:
        _load_zone(self.timezone)
        if isinstance(self.start, str | datetime | np.datetime64):
            object.__setattr__(self, "start", parse_flight_time(self.start, "start", self.timezone))
        limits = {"period": (1e-3, 1e15), "start": (-1e12, 1e12), "horizon": (1e-3, math.inf)}
        limits["max_overspend"] = (0, MAX_OVERSPEND)
        limits["amount"] = (0, math.inf if self.amount == math.inf else _MAX_AMOUNT)
        for name, (low, high) in limits.items():
            object.__setattr__(self, name, validate_number(getattr(self, name), f"a budget's {name}", low, high))
        if self.end is not None:
            object.__setattr__(self, "end", parse_flight_time(self.end, "end", self.timezone))
            if self.end <= self.start:
                raise InputError(f"a budget's end must be after its start, {self.start:.0f}, got {self.end:.0f}")
        if self.goal_kind == VALUE and self.amount == math.inf:
            raise InputError(f"a budget with goal={self.goal!r} needs a finite amount, got {self.amount}")

    @property
    def goal_kind(self) -> int | None:
        """The goal's constant in goals.py, or None for the policy's objective."""
        return None if self.goal is None else get_goal_kind(parse_goal(self.goal).code)

    @property
    def schedule(self) -> tuple[float, float, str | None]:
        """The settings that cannot change once a campaign has a budget."""
        return self.period, self.start, self.timezone

    @property
    def local_start(self) -> float:
        """`start` in local time. The default, 0, stays 0, so that daily periods begin at local midnight."""
        return self.start and self.to_local_time(self.start)

    def get_limit_ticks(self, tick: Tick) -> int:
        """Return `amount` as a sum of CPM prices in ticks, rounded down with a tolerance for rounding error."""
        return int(min(price_to_ticks(tick, self.amount * 1000) * (1 + 1e-14), MAX_SUM_TICKS))

    def to_local_time(self, time: float) -> float:
        """Return `time`, in seconds since 1970, plus the UTC offset of `timezone`. Periods use this local time."""
        if self.timezone is None:
            return time
        return time + _get_utc_offset(self.timezone, int(time // _OFFSET_INTERVAL_SECONDS))

    def to_local_times(self, times: NDArray[np.float64]) -> NDArray[np.float64]:
        """Apply `to_local_time` to an array."""
        if self.timezone is None:
            return times
        intervals, inverse = np.unique(times // _OFFSET_INTERVAL_SECONDS, return_inverse=True)
        return times + np.array([_get_utc_offset(self.timezone, int(index)) for index in intervals])[inverse]

    def to_utc_time(self, local_time: float) -> float:
        """Invert `to_local_time`. A second lookup corrects the offset near a daylight-saving change."""
        estimate = 2 * local_time - self.to_local_time(local_time)
        return local_time - (self.to_local_time(estimate) - estimate)

    def get_max_multiplier(self, has_spending_objective: bool) -> float:
        """Return the pacing multiplier's upper bound, which is above 1 if the goal may outbid maximum surplus.

        `has_spending_objective` says whether the policy's objective may, and applies if `goal` is None.
        """
        may_outbid = has_spending_objective if self.goal is None else self.goal_kind in (VALUE, ROAS, KEEP_VALUE)
        return MAX_PACING_MULTIPLIER if may_outbid else 1.0

    def configure_account(self, account: Any, tick: Tick) -> None:
        """Copy the settings into an ACCOUNT record, leaving its recorded spend unchanged."""
        account["limit"], account["max_overspend"] = self.get_limit_ticks(tick), self.max_overspend
        account["period"], account["max_notice_delay_seconds"] = self.period, self.horizon
        account["start"] = self.local_start
        account["end"] = math.inf if self.end is None else self.to_local_time(self.end)
        if not account["profile"]["auction_count"]:
            account["utc_offset"] = _get_utc_offset(self.timezone, int(wall_clock.time() // _OFFSET_INTERVAL_SECONDS))


def parse_flight_time(time: Any, name: str, timezone: Any) -> float:
    """Return a budget's `start` or `end` in seconds since 1970. A time without a zone is in `timezone`."""
    return parse_timestamp(time, f"a budget's {name}", _load_zone(timezone))


def _load_zone(timezone: Any) -> tzinfo:
    try:
        return UTC if timezone is None else ZoneInfo(timezone)
    except (LookupError, ValueError, OSError, TypeError):
        raise InputError(f"a budget's timezone must be a name such as Europe/Paris, got {timezone!r}") from None


def reset_account(account: Any) -> None:
    """Set the fields of a zeroed ACCOUNT that do not start at zero."""
    account["closed_index"], account["min_timeout_seconds"] = -1, math.inf
    for name in ("gap_start", "gap_end", "unattributed_time", "hard_limit_time", "refresh_time"):
        account[name] = -math.inf


@lru_cache(maxsize=4_096)
def _get_utc_offset(zone: str | None, interval_index: int) -> float:
    """Return the offset in seconds during the given quarter hour, counted from 1970."""
    if zone is None:
        return 0.0
    offset = datetime.fromtimestamp(max(interval_index, 0) * _OFFSET_INTERVAL_SECONDS, ZoneInfo(zone)).utcoffset()
    return offset.total_seconds() if offset else 0.0


def validate_distinct_campaigns(names: Iterable[Any], parameter: str) -> None:
    """Raise InputError if two of the campaign names in `parameter` have the same canonical name."""
    first_names: dict[str, Any] = {}
    for name in names:
        if (first_name := first_names.setdefault(normalize_campaign_name(name), name)) is not name:
            raise InputError(f"{parameter} has {first_name!r} and {name!r}, which differ only in case or spaces")


def normalize_campaign_name(name: Any) -> str:
    """Return the campaign's canonical name, which ignores case and surrounding whitespace."""
    return format_category(name).strip().casefold()
