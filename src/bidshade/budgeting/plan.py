"""The traffic profile that the spend plan follows: auction counts by time of day and day of week."""

import math
from typing import Any

import numpy as np

from bidshade.core.jit import kernel, outlined_kernel

DAY_SECONDS, BINS_PER_DAY, DAYS_PER_WEEK = 86_400.0, 96, 7
_BIN_LEARNING_RATE = 0.4  # the weight of the latest day in a bin's moving average
_UNIFORM_FRACTION = 0.005  # of the plan is spread evenly, so that every bin has some planned spend
_MAX_UNCONFIRMED_STEP_SECONDS = 60.0  # a longer step of the clock needs a second auction to confirm it

TRAFFIC_PROFILE = np.dtype(
    [
        # `clock` is the current time with outliers filtered out, and `last_timestamp` the last auction's raw time.
        ("clock", "f8"), ("last_timestamp", "f8"), ("auction_count", "i8"),
        # Auctions in each quarter of an hour of the day, and their cumulative fraction.
        ("bin_counts", "f4", BINS_PER_DAY), ("bin_fractions", "f4", BINS_PER_DAY + 1),
        # The open bin, counted from 1970; its auctions so far; and the number of bins completed.
        ("current_bin", "i8"), ("current_bin_count", "f8"), ("closed_bin_count", "i8"),
        # Auctions on each day of the last two weeks, and the cumulative fraction expected over a week.
        ("day_counts", "f4", 2 * DAYS_PER_WEEK), ("day_fractions", "f4", DAYS_PER_WEEK + 1),
        ("current_day_count", "f8"), ("closed_day_count", "i8"),
    ],
    align=True,
)  # fmt: skip


@kernel
def advance_clock(profile: Any, time: float) -> None:
    """Move the clock to `time`. After a long step it is the median of three times, so one outlier cannot move it."""
    step, last_time = time - profile.clock, profile.last_timestamp
    if not profile.auction_count or 0 <= step <= _MAX_UNCONFIRMED_STEP_SECONDS:
        profile.clock = time
    elif abs(step) > _MAX_UNCONFIRMED_STEP_SECONDS:
        profile.clock = max(min(time, last_time), min(max(time, last_time), profile.clock))
    profile.last_timestamp = time


@kernel
def count_auctions(profile: Any, time: float, auction_count: int) -> None:
    """Advance the clock to `time`, and add `auction_count` auctions to the current bin and day."""
    advance_clock(profile, time)
    bin_index = math.floor(profile.clock / DAY_SECONDS * BINS_PER_DAY)
    if bin_index > profile.current_bin and profile.auction_count:
        _close_bins(profile, bin_index)
    profile.current_bin = bin_index
    profile.auction_count += auction_count
    profile.current_bin_count += auction_count
    profile.current_day_count += auction_count


@kernel
def get_cumulative_traffic(profile: Any, time: float) -> float:
    """Return the expected traffic from 1970 to `time`, in units of a mean day's traffic.

    Hours count equally until one day has been observed, and weekdays until two weeks have.
    """
    if profile.closed_bin_count < BINS_PER_DAY:
        return time / DAY_SECONDS
    day = math.floor(time / DAY_SECONDS)
    position = (time / DAY_SECONDS - day) * BINS_PER_DAY
    bin_index = min(int(position), BINS_PER_DAY - 1)
    day_fraction = _interpolate_fraction(profile.bin_fractions, bin_index, position - bin_index)
    if profile.closed_day_count < 2 * DAYS_PER_WEEK:
        return day + day_fraction
    week_fraction = _interpolate_fraction(profile.day_fractions, day % DAYS_PER_WEEK, day_fraction)
    return DAYS_PER_WEEK * (day // DAYS_PER_WEEK + week_fraction)


@outlined_kernel
def copy_daily_profile(profile: Any, source: Any, utc_offset: float) -> None:
    """Initialize an empty `profile` with the time-of-day counts of `source`, shifted from UTC by `utc_offset`."""
    if source.closed_bin_count >= BINS_PER_DAY:
        shift = round(utc_offset / DAY_SECONDS * BINS_PER_DAY)
        for index in range(BINS_PER_DAY):
            profile.bin_counts[(index + shift) % BINS_PER_DAY] = source.bin_counts[index]
        profile.closed_bin_count = BINS_PER_DAY
        _update_bin_fractions(profile)


@kernel
def _interpolate_fraction(fractions: Any, index: int, weight: float) -> float:
    return fractions[index] + (fractions[index + 1] - fractions[index]) * weight


@outlined_kernel
def _close_bins(profile: Any, bin_index: int) -> None:
    """Fold the bins from `current_bin` to before `bin_index` into the profile."""
    first, counts = profile.current_bin, profile.bin_counts
    # Whole days without traffic, such as a weekend, are skipped: they carry no information about the time of day.
    for index in range(first, first + 1 + (bin_index - first - 1) % BINS_PER_DAY):
        rate = _BIN_LEARNING_RATE if profile.closed_bin_count >= BINS_PER_DAY else 1.0
        counts[index % BINS_PER_DAY] += rate * (profile.current_bin_count - counts[index % BINS_PER_DAY])
        profile.current_bin_count = 0.0
        profile.closed_bin_count += 1
    last_day, today = first // BINS_PER_DAY, bin_index // BINS_PER_DAY
    # Only once a day: after a change in volume, the bins that were already updated would be out of proportion.
    if today > last_day or not profile.bin_fractions[BINS_PER_DAY]:
        _update_bin_fractions(profile)
    if today > last_day:
        _close_days(profile, last_day, today)


@kernel
def _update_bin_fractions(profile: Any) -> None:
    if profile.closed_bin_count >= BINS_PER_DAY:
        for index in range(BINS_PER_DAY):
            profile.bin_fractions[index + 1] = profile.bin_counts[index]
        _accumulate_fractions(profile.bin_fractions)


@kernel
def _close_days(profile: Any, last_day: int, today: int) -> None:
    """Record the days before `today`, and recompute the weekday fractions once a week.

    A weekday's count is the median of its last two counts and the mean day's, so one unusual week changes little.
    """
    counts, week_count = profile.day_counts, profile.closed_day_count // DAYS_PER_WEEK
    for day in range(last_day, last_day + 1 + (today - last_day - 1) % DAYS_PER_WEEK):
        counts[day % (2 * DAYS_PER_WEEK)] = profile.current_day_count
        profile.current_day_count = 0.0
        profile.closed_day_count += 1
    if profile.closed_day_count // DAYS_PER_WEEK > week_count:
        mean = counts.sum() / len(counts)
        for day in range(DAYS_PER_WEEK):
            first_count, second_count = counts[day], counts[day + DAYS_PER_WEEK]
            profile.day_fractions[day + 1] = min(
                max(mean, min(first_count, second_count)), max(first_count, second_count)
            )
        _accumulate_fractions(profile.day_fractions)


@kernel
def _accumulate_fractions(counts: Any) -> None:
    """Replace the counts, which follow a leading 0, by their cumulative fractions."""
    total, cumulative, bin_count = counts.sum() + 1e-9, 0.0, len(counts) - 1
    for index in range(1, bin_count + 1):
        cumulative += counts[index] / total * (1 - _UNIFORM_FRACTION) + _UNIFORM_FRACTION / bin_count
        counts[index] = cumulative
