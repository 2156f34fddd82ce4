"""Parse numbers and Boolean flags in the formats that spreadsheets and locales produce."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidshade.logs.batch import FloatArray
from bidshade.logs.parsing.strings import NULL_TOKENS, contains_byte, is_string_type, to_numpy_mask

# An empty cell is parsed as NaN, and an invalid one as infinity, which no column allows.
PARSE_FAILURE = np.inf

_FLAG_BY_TOKEN = (
    dict.fromkeys(("1", "1.0", "1,0", "1.00", "1,00", "true", "t", "yes", "y", "won", "win"), 1.0)
    | dict.fromkeys(("0", "0.0", "0,0", "0.00", "0,00", "false", "f", "no", "n", "lost", "loss"), 0.0)
    | dict.fromkeys(("wahr", "ja", "vrai", "oui"), 1.0)
    | dict.fromkeys(("falsch", "nein", "faux", "non"), 0.0)
    | dict.fromkeys(NULL_TOKENS, np.nan)
)
CURRENCY_CODE_PATTERN = "USD|EUR|GBP|JPY|CNY|RMB|CHF|CAD|AUD|INR|BRL|SEK|NOK|DKK|PLN"
_CURRENCY_PATTERN = rf"(?P<currency>[A-Z]{{0,2}}\p{{Sc}}|{CURRENCY_CODE_PATTERN}|kr|zł|元)"
# The spellings of each currency that has several. A symbol such as $ belongs to more than one currency.
_CURRENCY_SPELLINGS = (
    "USD US$ $", "CAD CA$ C$ $", "AUD AU$ A$ $", "BRL R$ $", "EUR €", "GBP £", "JPY JP¥ ¥ ￥",
    "CNY RMB CN¥ ¥ ￥ 元", "INR ₹ ₨", "SEK kr", "NOK kr", "DKK kr", "PLN zł", "HK$ $", "MX$ $", "NT$ $", "NZ$ $",
    "SG$ S$ $",
)  # fmt: skip
_GROUP_SEPARATOR_PATTERNS = {".": r"[,' \x{2019}]", ",": r"[.' \x{2019}]"}
# Patterns by decimal mark. Digits are grouped in threes, or in the Indian system: 12,34,567.
_NUMBER_PATTERNS = {
    mark: rf"^[+-]?((\d+|[1-9]\d{{0,2}}({sep}\d{{3}})+|[1-9]\d?({sep}\d\d)+{sep}\d{{3}})"
    rf"(\{mark}\d*)?|\{mark}\d+)([eE][+-]?\d+)?$"
    for mark, sep in _GROUP_SEPARATOR_PATTERNS.items()
}


class AmbiguousCellError(Exception):
    """The cell at `index` of `column` makes the whole column ambiguous, so skipping its row would not help."""

    def __init__(self, column: str, index: int, reason: str) -> None:
        self.column, self.index, self.reason = column, index, reason


class NumberParser:
    """Parses the numeric columns of one file, which share a decimal mark and a currency."""

    def __init__(self, decimal_mark: str | None, is_semicolon_delimited: bool) -> None:
        self.decimal_mark, self._is_semicolon_delimited = decimal_mark, is_semicolon_delimited
        self.currency_symbols: list[str] = []  # distinct symbols and codes found in cells, in order

    def parse_columns(
        self, columns: Mapping[str, pa.Array], rate_columns: tuple[str, ...] = ()
    ) -> dict[str, FloatArray]:
        """Return each column as floats. Only those in `rate_columns` may have a percent sign."""
        texts = {name: cells for name, cells in columns.items() if is_string_type(cells.type)}
        self.decimal_mark = self.decimal_mark or self._detect_decimal_mark(texts)
        return {
            name: self._parse_column(name, cells, name in rate_columns) if name in texts else to_float_array(cells)
            for name, cells in columns.items()
        }

    def _detect_decimal_mark(self, texts: Mapping[str, pa.Array]) -> str | None:
        """Return the decimal mark that most cells require, or None if no cell determines it."""
        has_commas = any(contains_byte(text, b",") for text in texts.values())
        if not self._is_semicolon_delimited and not has_commas:
            return "." if any(contains_byte(text, b".") for text in texts.values()) else None
        votes = dict.fromkeys(_NUMBER_PATTERNS, 0)
        ambiguity_error = None
        for name, text in texts.items():
            stripped = pc.replace_substring(_strip_currency(text), "%", "")
            matches_point, matches_comma = (
                to_numpy_mask(pc.match_substring_regex(stripped, _NUMBER_PATTERNS[mark])) for mark in ".,"
            )
            votes["."] += int((matches_point & ~matches_comma).sum())
            votes[","] += int((matches_comma & ~matches_point).sum())
            separator = r"\." if self._is_semicolon_delimited else ","
            is_ambiguous = matches_point & matches_comma & to_numpy_mask(pc.match_substring_regex(stripped, separator))
            if ambiguity_error is None and is_ambiguous.any():
                reason = "could have a decimal mark or a thousands separator; set the decimal mark with --decimal"
                ambiguity_error = AmbiguousCellError(name, int(is_ambiguous.argmax()), reason)
        if any(votes.values()):
            return max(votes, key=votes.__getitem__)
        if self._is_semicolon_delimited and has_commas:
            return ","
        if ambiguity_error:
            raise ambiguity_error
        return None

    def _parse_column(self, name: str, text: pa.Array, is_rate: bool) -> FloatArray:
        mark = self.decimal_mark or "."
        with suppress(pa.ArrowInvalid):
            if mark == ".":
                return to_float_array(text.cast(pa.float64()))
            if not contains_byte(text, b"."):
                return to_float_array(pc.replace_substring(text, ",", ".").cast(pa.float64()))
        self._validate_currency(name, text)
        stripped = _strip_currency(text)
        if is_rate:  # an exponent parses 0.07% as exactly 0.0007, which division by 100 would not
            stripped = pc.replace_substring_regex(stripped, " ?%$", "e-2")
        is_valid = pc.match_substring_regex(stripped, _NUMBER_PATTERNS[mark])
        digits = pc.replace_substring(
            pc.replace_substring_regex(stripped, _GROUP_SEPARATOR_PATTERNS[mark], ""), ",", "."
        )
        return mark_parse_failures(to_float_array(pc.if_else(is_valid, digits, None).cast(pa.float64())), text)

    def _validate_currency(self, name: str, text: pa.Array) -> None:
        """Raise AmbiguousCellError unless all symbols seen so far can denote the same currency."""
        symbols = pc.struct_field(pc.extract_regex(text, _CURRENCY_PATTERN), 0)
        for symbol in symbols.drop_null().unique().to_pylist():
            distinct = {*self.currency_symbols, symbol}
            if len(distinct) > 1 and not any(distinct <= {*group.split()} for group in _CURRENCY_SPELLINGS):
                reason = f"is not in {'/'.join(self.currency_symbols)} like earlier prices; convert to one currency"
                raise AmbiguousCellError(name, pc.index(symbols, symbol).as_py(), reason)
            if symbol not in self.currency_symbols:
                self.currency_symbols.append(symbol)


def to_float_array(cells: pa.Array) -> FloatArray:
    """Convert a typed column to float64. Null is NaN, and a value of a non-numeric type is PARSE_FAILURE."""
    if pa.types.is_decimal(cells.type) or cells.type == pa.float32():
        # Convert through text, so that 0.7 stays 0.7. Prices repeat, so each distinct one is converted once.
        encoded = cells.dictionary_encode()
        cells = encoded.dictionary.cast(pa.string()).cast(pa.float64()).take(encoded.indices)
    elif not (pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)):
        return np.where(to_numpy_mask(cells.is_null()), np.nan, PARSE_FAILURE)
    return cells.to_numpy(zero_copy_only=False).astype(np.float64, copy=False)


def parse_flags(cells: pa.Array) -> FloatArray:
    """Convert Booleans and words such as yes or no to 1 or 0. An unrecognized word is PARSE_FAILURE."""
    if is_string_type(cells.type):
        encoded = cells.dictionary_encode()
        flags = [_FLAG_BY_TOKEN.get(token.strip().lower(), PARSE_FAILURE) for token in encoded.dictionary.to_pylist()]
        return to_float_array(pa.array(flags, pa.float64()).take(encoded.indices))
    return to_float_array(cells.cast(pa.uint8()) if pa.types.is_boolean(cells.type) else cells)


def mark_parse_failures(numbers: FloatArray, text: pa.Array) -> FloatArray:
    """Return `numbers`, parsed from `text`, with PARSE_FAILURE for each NaN whose cell is not a null token."""
    tokens = pc.utf8_lower(pc.utf8_trim_whitespace(text.fill_null("")))
    return np.where(np.isnan(numbers) & ~to_numpy_mask(pc.is_in(tokens, pa.array(NULL_TOKENS))), PARSE_FAILURE, numbers)


def _strip_currency(text: pa.Array) -> pa.Array:
    """Remove the currency and outer whitespace, and replace Unicode spaces and minus signs with ASCII."""
    for pattern, replacement in (
        (r"\p{Zs}", " "),
        (r"\x{2212}", "-"),
        (rf"^(-?) *{_CURRENCY_PATTERN} *", r"\1"),
        (f"{_CURRENCY_PATTERN} *$", ""),
    ):
        text = pc.replace_substring_regex(text, pattern, replacement)
    return pc.utf8_trim_whitespace(text)
