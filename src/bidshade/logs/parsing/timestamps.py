"""Parse timestamps in any supported format to seconds since 1970 UTC."""

import re
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidshade.core.errors import InputError
from bidshade.logs import sql
from bidshade.logs.batch import FloatArray
from bidshade.logs.options import LogOptions
from bidshade.logs.parsing.numbers import PARSE_FAILURE, AmbiguousCellError, mark_parse_failures, to_float_array
from bidshade.logs.parsing.strings import is_string_type, to_numpy_mask, to_strings

_DAY_SECONDS = 86400
_MAX_TIMESTAMP_SECONDS = 7_258_118_400  # 2200-01-01
_EXCEL_UNIX_EPOCH_DAYS = 25569  # the Excel serial number of 1970-01-01
_MIN_EXCEL_DAYS, _MAX_EXCEL_DAYS = 36526, 55000  # serial numbers of the years 2000 to 2050
_MAX_EPOCH_SECONDS = 1e11  # a larger number is in milliseconds, microseconds or nanoseconds
_FORMAT_SAMPLE_COUNT = 64  # cells sampled to detect the compact format; a round value
_MIN_DATE_LENGTH = 6  # characters; strptime would accept shorter digit strings as %Y%m%d
_UNITS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_DATETIME_PATTERN = (
    r"(?i)^\s*(?P<date>.+?)(?:(?:T|,?\s+(?:at )?|_)(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?[\s\p{Zs}]*(?P<half>[AP]M\b)?\s*(?P<zone>[A-Z+-]\S*)?)?\s*$"
)
_COMPACT_DATETIME_PATTERN = (
    r"^((?:199|20\d)\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])T?([01]\d|2[0-3])([0-5]\d)([0-5]\d)(\d{3})?(Z?)$"
)
_COMPACT_DATE_PATTERN = r"^(199|20\d)\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])([0-5]\d)?)?$"
_UNAMBIGUOUS_DATE_FORMATS = (
    "%Y %m %d", "%Y%m%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%Y %b %d",
)  # fmt: skip
_DATE_FORMATS_BY_ORDER = {"day-first": ("%d %m %Y", "%d %m %y"), "month-first": ("%m %d %Y", "%m %d %y")}
_UTC_OFFSET_HOURS = {
    "Z": 0, "UTC": 0, "GMT": 0, "CET": 1, "CEST": 2, "JST": 9,
    "EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7,
}  # fmt: skip


class TimestampParser:
    """Parses the timestamps of one file. Once detected, `date_format` applies to all later chunks."""

    def __init__(self, options: LogOptions) -> None:
        self.date_format, self._timezone = options.date_format, options.timezone
        self.dst_transition_row_count = 0  # rows in an hour that a daylight saving transition repeats or skips

    def parse_column(self, cells: pa.Array) -> FloatArray:
        """Return seconds since 1970 UTC, with NaN for an empty cell and PARSE_FAILURE for an invalid one."""
        times = self._to_seconds(cells)
        # Databases use years such as 0001 and 9999 as sentinels for an unknown time.
        is_out_of_range = (times < -_DAY_SECONDS) | (times > _MAX_TIMESTAMP_SECONDS)
        return np.where(is_out_of_range, PARSE_FAILURE, times) if is_out_of_range.any() else times

    def _to_seconds(self, cells: pa.Array) -> FloatArray:
        if pa.types.is_date(cells.type):
            cells = cells.cast(pa.timestamp("ms"))
        if pa.types.is_timestamp(cells.type):
            return self._convert_timestamps(cells)
        if self.date_format and "%" in self.date_format:
            return self._parse_with_pattern(to_strings(cells))
        if self.date_format != "epoch" and _is_compact_datetime(cells):
            return self._parse_datetimes(_expand_compact_datetimes(to_strings(cells)))
        if not is_string_type(cells.type):
            return self._convert_numbers(to_float_array(cells))
        # A failing cast is slow, so try it on the first cell before the whole column.
        for data_type in (pa.float64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
            with suppress(pa.ArrowInvalid):
                cells[:1].cast(data_type)
                return self._to_seconds(cells.cast(data_type))
        return self._parse_datetimes(cells)

    def _convert_timestamps(self, times: pa.Array) -> FloatArray:
        ticks, per_second = times.view(pa.int64()), _UNITS_PER_SECOND[times.type.unit]
        if times.type.unit == "ns":  # float64 would round nanoseconds, and the result must not depend on the unit
            ticks, per_second = pc.divide(ticks, 1000), 1e6
        seconds = to_float_array(ticks) / per_second
        return seconds if times.type.tz else self._to_utc(seconds, self._timezone)

    def _convert_numbers(self, numbers: FloatArray) -> FloatArray:
        """Convert Excel serial numbers, or epoch times whose unit is inferred from each magnitude, to seconds."""
        if self.date_format == "excel":
            return self._to_utc(np.round((numbers - _EXCEL_UNIX_EPOCH_DAYS) * _DAY_SECONDS, 3), self._timezone)
        low, high = np.fmin.reduce(numbers, initial=np.inf), np.fmax.reduce(numbers, initial=-np.inf)
        if self.date_format is None and low <= high:
            if low > _MIN_EXCEL_DAYS and high < _MAX_EXCEL_DAYS:
                reason = "could be a spreadsheet day number or epoch seconds; set --date-format excel or epoch"
                raise AmbiguousCellError("timestamp", int(np.nanargmin(numbers)), reason)
            self.date_format = "epoch"
        if high >= _MAX_EPOCH_SECONDS:
            scales = [1, 1e3, 1e6]
            numbers = numbers / np.select([numbers < _MAX_EPOCH_SECONDS * scale for scale in scales], scales, 1e9)
        return numbers

    def _parse_with_pattern(self, text: pa.Array) -> FloatArray:
        with sql.open_cursor() as database:
            import duckdb

            database.register("times", pa.table({"text": text}))
            try:
                query = "SELECT try_strptime(text, ?) FROM times"
                table = database.sql(query, params=[self.date_format]).to_arrow_table()
            except duckdb.Error as error:
                raise InputError(f"--date-format {self.date_format!r} is not a valid pattern: {error}") from error
            seconds = self._convert_timestamps(table.column(0).combine_chunks())
        return mark_parse_failures(seconds, text)

    def _parse_datetimes(self, text: pa.Array) -> FloatArray:
        """Parse free-form text. Python parses each distinct date and zone once, and Arrow the time of day."""
        date, hour, minute, second, meridiem, zone = pc.extract_regex(text, _DATETIME_PATTERN).flatten()
        hours, minutes, seconds = (_parse_digits(digits) for digits in (hour, minute, second))
        meridiem = pc.utf8_upper(meridiem)
        is_pm = to_numpy_mask(pc.equal(meridiem, "PM"))
        hours = np.where(to_numpy_mask(pc.not_equal(meridiem, "")), hours % 12 + 12 * is_pm, hours)
        # Sum in microseconds, so that the result is rounded exactly as in a timestamp column.
        times = ((self._parse_dates(date) + hours * 3600 + minutes * 60) * 1e6 + np.round(seconds * 1e6)) / 1e6
        for name in zone.drop_null().unique().to_pylist():
            rows = to_numpy_mask(pc.equal(zone, name))
            times[rows] = self._apply_timezone(times[rows], name)
        is_numeric = np.isnan(times) & to_numpy_mask(pc.match_substring_regex(text, r"^\d{9,}([.,]\d+)?$"))
        if is_numeric.any():
            times[is_numeric] = self._convert_numbers(_parse_digits(text.filter(is_numeric)))
        return mark_parse_failures(times, text)

    def _parse_dates(self, dates: pa.Array) -> FloatArray:
        """Return each date's midnight in seconds, detecting the order of day and month if it is not yet set."""
        encoded = dates.dictionary_encode()
        texts = encoded.dictionary.to_pylist()
        parsed = {order: np.array([_parse_date(text, order) for text in texts]) for order in _DATE_FORMATS_BY_ORDER}
        day_first, month_first = parsed.values()
        is_different = ~np.isclose(day_first, month_first, rtol=0, equal_nan=True)
        if self.date_format not in _DATE_FORMATS_BY_ORDER and is_different.any():
            failure_counts = {order: np.isnan(days).sum() for order, days in parsed.items()}
            index = int(is_different.argmax())
            may_start_with_year = re.fullmatch(r"\d\d-\d\d-\d\d", texts[index])
            if len(set(failure_counts.values())) > 1 and not may_start_with_year:
                self.date_format = min(failure_counts, key=failure_counts.__getitem__)
            elif "." in texts[index]:  # dotted dates are day-first by convention
                self.date_format = "day-first"
            else:
                reason = "has an ambiguous field order; set --date-format to day-first, month-first or a pattern"
                raise AmbiguousCellError("timestamp", pc.index(encoded.indices, index).as_py(), reason)
        days = parsed.get(self.date_format or "", day_first)
        return to_float_array(pa.array(days, pa.float64()).take(encoded.indices))

    def _apply_timezone(self, times: FloatArray, zone: str) -> FloatArray:
        """Convert local `times` in `zone` to UTC. An unrecognized abbreviation uses --timezone, or else gives NaN."""
        if zone.upper() in _UTC_OFFSET_HOURS:
            return times - 3600 * _UTC_OFFSET_HOURS[zone.upper()]
        if offset := re.fullmatch(r"(?:UTC|GMT)?([+-])([01]?\d):?([0-5]\d)?", zone):
            return times - int(f"{offset[1]}1") * (3600 * int(offset[2]) + 60 * int(offset[3] or 0))
        if "/" in zone:
            with suppress(pa.ArrowInvalid):
                return self._to_utc(times, zone)
        elif not zone or self._timezone:
            return self._to_utc(times, self._timezone)
        return np.full_like(times, np.nan)

    def _to_utc(self, local_seconds: FloatArray, zone: str | None) -> FloatArray:
        """Convert local seconds in the IANA `zone` to UTC, using the earlier time at a daylight saving transition."""
        if zone is None:
            return local_seconds
        whole_seconds = np.floor(np.where(np.abs(local_seconds) < _MAX_TIMESTAMP_SECONDS, local_seconds, 0)).astype(
            np.int64
        )
        local_times = pa.array(whole_seconds, pa.timestamp("s"))
        earliest, latest = (
            to_float_array(pc.assume_timezone(local_times, zone, ambiguous=policy, nonexistent=policy).view(pa.int64()))
            for policy in ("earliest", "latest")
        )
        self.dst_transition_row_count += int((earliest != latest).sum())
        return local_seconds + (earliest - whole_seconds)


def _is_compact_datetime(cells: pa.Array) -> bool:
    """Return whether most sampled cells are compact dates such as 20240131235959, rather than epoch times."""
    if not (is_string_type(cells.type) or pa.types.is_integer(cells.type)):
        return False
    sample = to_strings(cells.take(np.arange(0, len(cells), len(cells) // _FORMAT_SAMPLE_COUNT + 1))).drop_null()
    # Python caches the compiled pattern. Arrow would compile it again for each file.
    pattern = re.compile(f"{_COMPACT_DATETIME_PATTERN}|{_COMPACT_DATE_PATTERN}")
    return 2 * sum(bool(pattern.match(cell)) for cell in sample.to_pylist()) > len(sample)


def _expand_compact_datetimes(compact: pa.Array) -> pa.Array:
    """Rewrite 20240131235959 as 2024-01-31 23:59:59.0, and any other text as "?", which fails to parse."""
    padded = pc.utf8_rpad(compact, 14, "0")
    expanded = pc.replace_substring_regex(padded, _COMPACT_DATETIME_PATTERN, r"\1-\2-\3 \4:\5:\6.\70\8")
    return pc.if_else(pc.equal(expanded, padded), "?", expanded)


def _parse_digits(digits: pa.Array) -> FloatArray:
    return to_float_array(pc.utf8_lpad(pc.replace_substring(digits, ",", "."), 1, "0").cast(pa.float64()))


def _parse_date(date: str, order: str) -> float:
    """Return the UTC midnight of `date` in seconds, or NaN. `order` is "day-first" or "month-first"."""
    date = re.sub(r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b", "", date)
    normalized = " ".join(re.findall(r"[0-9]+|[A-Za-z]+", date))
    if len(normalized) < _MIN_DATE_LENGTH or ":" in date:
        return np.nan
    for pattern in (*_UNAMBIGUOUS_DATE_FORMATS, *_DATE_FORMATS_BY_ORDER[order]):
        with suppress(ValueError):
            return datetime.strptime(normalized, pattern).replace(tzinfo=UTC).timestamp()
    return np.nan
