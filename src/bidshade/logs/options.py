"""Options for reading a log. The CLI imports this module at startup, so it must not import NumPy, Arrow or DuckDB."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from zoneinfo import ZoneInfo

from bidshade.core.errors import InputError

PRICE_COLUMNS = ("value", "market_price", "floor", "bid", "current_bid", "exchange_minimum", "paid", "cpm")
# The value of one CPM in each unit.
PRICE_UNITS = {
    "cpm": 1.0,
    "cents": 100.0,
    "micros": 1e6,
    "nanos": 1e9,
    "per-impression": 1e-3,
    "micros-per-impression": 1e3,
    "nanos-per-impression": 1e6,
}
DATE_FORMATS = ("day-first", "month-first", "epoch", "excel")


@dataclass(frozen=True)
class LogOptions:
    """Options that tell `read_log` how to interpret a log.

    Parameters
    ----------
    columns : mapping of str to str, optional
        Maps a canonical column name to its header in the file, such as ``{"value": "max_cpm"}``.
    features : sequence of str, optional
        Columns to use as features, in addition to the standard ones.
    skip_bad_rows : bool, default False
        Drop and count invalid rows instead of raising an error.
    date_format : str, optional
        ``"day-first"``, ``"month-first"``, ``"epoch"``, ``"excel"`` or a strptime pattern. Detected by default.
    timezone : str, optional
        IANA time zone of timestamps that state none. The default is UTC.
    encoding : str, optional
        Python codec of text files. By default UTF-8, UTF-16 or UTF-32 is detected.
    decimal : {".", ","}, optional
        Decimal mark. Detected by default.
    price_units : mapping of str to str, optional
        Maps a canonical price column to a key of `PRICE_UNITS`, such as ``"micros"``. The default unit is CPM.
    currency : str, optional
        Currency shown in results; prices are not converted. By default it comes from the headers or cells.
    passthrough_columns : sequence of str, optional
        Columns that identify or group results, and that no policy receives.
    sql : str, optional
        A DuckDB query whose result is the log, or the path of a ``.sql`` file that contains one.

    Raises
    ------
    InputError
        If an option is invalid or the ``.sql`` file cannot be read.

    Examples
    --------
    >>> options = LogOptions(columns={"value": "max_cpm"}, price_units={"market_price": "micros"})
    """

    columns: Mapping[str, str] = field(default_factory=dict, hash=False)
    features: Sequence[str] = ()
    skip_bad_rows: bool = False
    date_format: str | None = None
    timezone: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    price_units: Mapping[str, str] = field(default_factory=dict, hash=False)
    currency: str | None = None
    passthrough_columns: Sequence[str] = ()
    sql: str | None = None

    def __post_init__(self) -> None:
        features = [self.features] if isinstance(self.features, str) else self.features
        object.__setattr__(self, "features", tuple(dict.fromkeys(features)))
        object.__setattr__(self, "passthrough_columns", tuple(dict.fromkeys(self.passthrough_columns)))
        if not isinstance(self.sql, str | None):
            raise InputError(f"sql must be a string, got {self.sql!r}")
        if self.sql and re.fullmatch(r"[^\n']+\.sql", self.sql, re.IGNORECASE):
            try:
                object.__setattr__(self, "sql", Path(self.sql).read_text(encoding="utf-8-sig"))
            except (OSError, UnicodeError) as error:
                raise InputError(f"cannot read {self.sql}: {error}") from error
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal must be '.' or ',', got {self.decimal!r}")
        if self.date_format not in (None, *DATE_FORMATS) and "%" not in str(self.date_format):
            raise InputError(
                f"--date-format must be {', '.join(DATE_FORMATS)} or a pattern such as '%d/%m/%Y %H:%M', "
                f"got {self.date_format!r}"
            )
        for column, unit in self.price_units.items():
            if column not in PRICE_COLUMNS:
                raise InputError(f"--price-unit column must be one of {', '.join(PRICE_COLUMNS)}, got {column!r}")
            if unit not in PRICE_UNITS:
                raise InputError(f"--price-unit must be one of {', '.join(PRICE_UNITS)}, got {unit!r}")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"--encoding must be a Python codec such as cp1252, got {self.encoding!r}") from None
        if self.timezone is not None:
            try:
                ZoneInfo(self.timezone)
            except (LookupError, ValueError, OSError):
                raise InputError(f"--timezone must be a zone such as Europe/Paris, got {self.timezone!r}") from None


def expand_price_units(units: str | Mapping[str, str]) -> Mapping[str, str]:
    """Return the unit of each price column, given either one unit for all columns or a mapping."""
    return dict.fromkeys(PRICE_COLUMNS, units) if isinstance(units, str) else units
