"""Check that the price headers and currency columns of a log all state the same currency."""

import re
from collections.abc import Mapping

import pyarrow as pa

from bidshade.core.errors import InputError
from bidshade.logs.batch import FloatArray
from bidshade.logs.formats.source import RowSource
from bidshade.logs.options import PRICE_COLUMNS
from bidshade.logs.parsing.column_names import SQL_HINT, normalize_name
from bidshade.logs.parsing.numbers import CURRENCY_CODE_PATTERN
from bidshade.logs.parsing.strings import to_categories

_HEADER_ONLY_CODE_PATTERN = (
    "AED|ARS|CLP|COP|CZK|EGP|HKD|HUF|IDR|ILS|KRW|MXN|MYR|NGN|NZD|PHP|RON|RUB|SAR|SGD|THB|TRY|TWD|UAH|VND|ZAR"
)
_CODE_BY_SYMBOL = {"€": "EUR", "£": "GBP"}
_HEADER_CURRENCY_PATTERN = re.compile(
    rf"(?<![A-Za-z])(?:{CURRENCY_CODE_PATTERN}|{_HEADER_ONLY_CODE_PATTERN})(?![A-Za-z])|[€£$]", re.IGNORECASE
)
_CURRENCY_COLUMN_PATTERN = re.compile(r"(.*?)(?:currency|cur|ccy)(?:code)?")


class CurrencyValidator:
    """Records the first currency that any source states, and rejects a different one."""

    def __init__(self, configured_currency: str | None) -> None:
        self._configured_currency = configured_currency  # overrides headers, but must match a column of codes
        self._first_occurrence: tuple[str, str] | None = None  # (code, location)
        self.symbols: list[str] = []  # NumberParser.currency_symbols, shared by all sources

    @property
    def currency(self) -> str | None:
        """The first currency stated in a header or currency column, or else in a price cell."""
        return next(iter(self._first_occurrence or self.symbols), None)

    def find_currency_columns(self, source: RowSource, columns: Mapping[str, str]) -> dict[str, str]:
        """Validate the currency in each price header. Map each price without one to its currency column, if any."""
        currency_columns = {}
        prefixes = {
            header: match[1]
            for header in source.column_names
            if (match := _CURRENCY_COLUMN_PATTERN.fullmatch(normalize_name(header)))
        }
        for name in (name for name in columns if name in PRICE_COLUMNS):
            if match := _HEADER_CURRENCY_PATTERN.search(columns[name]):
                code = _CODE_BY_SYMBOL.get(match[0], match[0].upper())
                self._record_code(code, f"{source.name}, column {columns[name]}")
                continue
            aliases = (normalize_name(columns[name]), normalize_name(name))
            for header, prefix in sorted(prefixes.items(), key=lambda item: len(item[1])):
                # The longest matching prefix is used. bidfloorcur applies only to floor, although it contains `bid`.
                is_related = any(prefix in alias or prefix.endswith(alias) for alias in aliases)
                if not prefix or (is_related and ("floor" in prefix) == (name == "floor")):
                    currency_columns[name] = header
        return currency_columns

    def validate_codes(self, codes: pa.Array, prices: FloatArray, location: str) -> None:
        """Validate the currency codes of the rows that have a positive price."""
        for code in to_categories(codes).filter(prices > 0).unique().drop_null().to_pylist():
            if self._configured_currency and re.fullmatch("[A-Z]{3}", self._configured_currency):
                self._first_occurrence = self._first_occurrence or (self._configured_currency, "--currency")
            self._record_code(code.strip().upper(), location)

    def _record_code(self, code: str, location: str) -> None:
        first_code, first_location = self._first_occurrence = self._first_occurrence or (code, location)
        are_dollars = "$" in (code, first_code) and all(symbol.endswith(("$", "D")) for symbol in (code, first_code))
        if code != first_code and not are_dollars:
            origin = "an earlier row" if location == first_location else first_location
            raise InputError(
                f"{location}: prices are in {code}, but {origin} has {first_code}. To convert them, {SQL_HINT}"
            )
        if first_code == "$":  # later codes must match the specific dollar, not just the symbol
            self._first_occurrence = (code, location)
