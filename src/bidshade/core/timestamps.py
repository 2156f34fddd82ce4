"""Parsing of caller-supplied timestamps."""

from datetime import UTC, datetime, tzinfo
from typing import Any

import numpy as np

from bidshade.core.errors import InputError
from bidshade.core.validation import to_float

SECONDS_PER_DAY = 86_400
# Later than the year 5000, so a larger number is most likely in milliseconds.
MAX_TIMESTAMP_SECONDS = 1e11


def parse_timestamp(timestamp: Any, name: str = "timestamp", zone: tzinfo = UTC) -> float:
    """Return `timestamp` in seconds since 1970. A naive date or time is in `zone`. `name` is used in errors."""
    time = timestamp
    if isinstance(time, np.datetime64):
        time = (time - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    elif isinstance(time, str):
        try:
            time = datetime.fromisoformat(time)
        except ValueError:
            raise create_timestamp_error(timestamp, name) from None
    if isinstance(time, datetime) and time == time:  # pandas' NaT is a datetime unequal to itself
        time = (time if time.tzinfo else time.replace(tzinfo=zone)).timestamp()
    seconds = to_float(time, name)
    if not 0 <= seconds <= MAX_TIMESTAMP_SECONDS:
        raise create_timestamp_error(timestamp, name)
    return seconds


def create_timestamp_error(timestamp: Any, name: str = "timestamp") -> InputError:
    return InputError(f"{name} must be a datetime, ISO 8601 text or seconds since 1970, got {timestamp!r}")
