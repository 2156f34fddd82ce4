"""Parse and validate the cells of one source. An invalid row raises an error, or is dropped and counted."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from bidshade.core.errors import InputError
from bidshade.logs.batch import FloatArray
from bidshade.logs.formats.source import RawChunk, RowSource
from bidshade.logs.options import PRICE_COLUMNS, PRICE_UNITS, LogOptions
from bidshade.logs.parsing.column_names import FLAG_COLUMNS, RATE_COLUMNS, ROW_WEIGHT, SQL_HINT, normalize_name
from bidshade.logs.parsing.numbers import NumberParser, parse_flags
from bidshade.logs.parsing.strings import (
    MAX_QUOTED_LENGTH,
    contains_byte,
    normalize_array_type,
    to_categories,
    to_numpy_mask,
)
from bidshade.logs.parsing.timestamps import TimestampParser
from bidshade.logs.validation.columns import ColumnMap
from bidshade.logs.validation.currencies import CurrencyValidator
from bidshade.logs.validation.prices import MIN_SAMPLE_ROW_COUNT, validate_price_units
from bidshade.shading.inputs import AUCTION_TYPES
from bidshade.shading.policy import MAX_WEIGHT

_NULL_DEFAULTS = {"floor": 0.0, "click": 0.0, "conversion": 0.0, "won": 0.0, ROW_WEIGHT: 1.0}
_CURRENCY_COLUMN_PREFIX = "\0"  # prefix + price name keys that price's currency column, and cannot match a real name
_PRICE_DECIMALS = 9  # rounding after a unit conversion removes floating-point error, which could cost a tick
_AUCTION_TYPE_TOKENS = (("1", "first", "1st", "fp"), ("2", "second", "2nd", "sp"), ("3", "fixed"))
_AUCTION_TYPE_BY_TOKEN = {
    token: name for name, tokens in zip(AUCTION_TYPES, _AUCTION_TYPE_TOKENS, strict=True) for token in tokens
}


@dataclass(frozen=True)
class ColumnSelection:
    """The canonical names of the columns to read, and of those whose cells must not be empty."""

    numeric_columns: tuple[str, ...]
    text_columns: tuple[str, ...]
    non_null_columns: Collection[str]


# (canonical column name, mask of the invalid rows, reason). In a message, the reason follows the cell's value.
_Violation = tuple[str, NDArray[np.bool_], str]


class SourceValidator:
    """One validation pass over one source."""

    def __init__(
        self,
        source: RowSource,
        columns: ColumnMap,
        selection: ColumnSelection,
        options: LogOptions,
        currency_validator: CurrencyValidator,
    ) -> None:
        self.source, self._selection, self._options, self._currency_validator = (
            source,
            selection,
            options,
            currency_validator,
        )
        self.column_names = (*selection.numeric_columns, *selection.text_columns)
        # Canonical name -> name in the source. Columns that the source lacks are absent, and read as nulls.
        self.columns = {name: columns[name][source] for name in self.column_names if source in columns[name]}
        self._currency_columns = currency_validator.find_currency_columns(source, self.columns)
        self.columns |= {_CURRENCY_COLUMN_PREFIX + name: header for name, header in self._currency_columns.items()}
        self.number_parser = NumberParser(options.decimal, source.is_semicolon_delimited)
        self.timestamp_parser = TimestampParser(options)
        self._are_units_validated = False
        self.skipped_count = 0
        self.first_error_message: str | None = None

    def read_chunks(self) -> Iterator[RawChunk]:
        """Yield the source's chunks, with a constant column for each partition and each missing column."""
        source = self.source
        stored_columns = {name: header for name, header in self.columns.items() if header in source.header}
        if not stored_columns and source.header:
            raise InputError(f"{source.name} has none of the columns of the other files in {source.argument_name}")
        for chunk in source.read_chunks(stored_columns) if stored_columns else ():
            for name in {*self.column_names, *self.columns} - stored_columns.keys():
                constant = source.partitions.get(self.columns.get(name, ""))
                chunk.cells[name] = pa.repeat(pa.scalar(constant, pa.string()), len(chunk.row_numbers))
            yield chunk

    def parse_chunk(self, chunk: RawChunk) -> tuple[dict[str, FloatArray], dict[str, pa.Array]]:
        """Return the numeric and the text columns. Raise AmbiguousCellError if a format cannot be detected."""
        cells = {name: self._convert_column(name, chunk.cells[name]) for name in self.column_names}
        return self._parse_numeric_columns(cells), {name: cells[name] for name in self._selection.text_columns}

    def validate_chunk(self, chunk: RawChunk) -> pa.RecordBatch:
        """Return the valid rows of `chunk`."""
        self.number_parser.currency_symbols = self._currency_validator.symbols
        numbers, texts = self.parse_chunk(chunk)
        for name, header in self._currency_columns.items():
            codes = chunk.cells[_CURRENCY_COLUMN_PREFIX + name]
            self._currency_validator.validate_codes(codes, numbers[name], f"{self.source.name}, column {header}")
        if self.number_parser.decimal_mark == ",":
            for name in texts.keys() & self._options.features:
                texts[name] = pc.replace_substring_regex(texts[name], r"^(-?\d+),(\d+)$", r"\1.\2")
        if "auction_type" in texts:
            texts["auction_type"] = _parse_auction_types(texts["auction_type"])
        violations = [
            (name, mask, reason) for name, mask, reason in self._find_violations(numbers, texts) if mask.any()
        ]
        for name, default in _NULL_DEFAULTS.items():
            if name in numbers and (is_empty := np.isnan(numbers[name])).any():
                numbers[name] = np.where(is_empty, default, numbers[name])
        batch = pa.record_batch(numbers | texts)
        if violations or chunk.malformed_rows:
            batch = batch.filter(~self._reject_rows(chunk, violations))
        # A small file in a directory is too small a sample to validate units on.
        min_row_count = 1 if self.source.name == self.source.argument_name else MIN_SAMPLE_ROW_COUNT
        if len(chunk.row_numbers) >= min_row_count and not self._are_units_validated:
            self._are_units_validated = True
            validate_price_units(numbers, self.source.name, self.columns, self._options.price_units)
        return batch

    def _convert_column(self, name: str, cells: pa.Array) -> pa.Array:
        try:
            return to_categories(cells) if name in self._selection.text_columns else normalize_array_type(cells)
        except (pa.ArrowException, InputError) as error:
            raise InputError(
                f"{self.source.name}, column {self.columns.get(name, name)}: {error}"
                + f"; for nested fields, {SQL_HINT}" * pa.types.is_nested(cells.type)
            ) from error

    def _parse_numeric_columns(self, cells: Mapping[str, pa.Array]) -> dict[str, FloatArray]:
        names = self._selection.numeric_columns
        decimals = {name: cells[name] for name in names if name not in (*FLAG_COLUMNS, "timestamp")}
        numbers = self.number_parser.parse_columns(decimals, tuple(decimals.keys() - PRICE_COLUMNS))
        for name in names:
            if name in FLAG_COLUMNS:
                numbers[name] = parse_flags(cells[name])
            elif name == "timestamp":
                numbers[name] = self.timestamp_parser.parse_column(cells[name])
            elif (divisor := self._get_unit_divisor(name, cells[name])) != 1:
                numbers[name] = np.round(numbers[name] / divisor, _PRICE_DECIMALS)
        return {name: numbers[name] for name in names}

    def _get_unit_divisor(self, name: str, cells: pa.Array) -> float:
        """Return the divisor that converts a price to CPM, or a column with % only in its header to a fraction."""
        if name in PRICE_COLUMNS:
            return PRICE_UNITS[self._options.price_units.get(name, self.source.price_unit)]
        has_percent_sign = cells.type == pa.string() and contains_byte(cells, b"%")
        return 100 if "%" in self.columns.get(name, "") and not has_percent_sign else 1

    def _find_violations(
        self, numbers: Mapping[str, FloatArray], texts: Mapping[str, pa.Array]
    ) -> Iterator[_Violation]:
        for name, column in numbers.items():
            if name in FLAG_COLUMNS:
                is_invalid = (column != 0) & (column != 1) & ~np.isnan(column)
                yield name, is_invalid, f"is not 1 or 0, true or false, yes or no (for other words, {SQL_HINT})"
                continue
            if name == ROW_WEIGHT:
                reason = (
                    f"is not a weight from 1 to {MAX_WEIGHT:,.0f}, the inverse of the row's sampling probability "
                    "(for a column with another meaning, see Weights in docs/logs.md)"
                )
                yield name, (column < 1) | (column > MAX_WEIGHT), reason
                continue
            if name in RATE_COLUMNS:
                yield name, np.isfinite(column) & (column > 1), "is greater than 1; write a percentage as 1.5%"
            # Fast path for a valid column. Any NaN makes both comparisons false.
            if column.min(initial=0) >= 0 and column.max(initial=0) < np.inf:
                continue
            if name in self._selection.non_null_columns:
                yield name, np.isnan(column), "is empty"
            if name == "timestamp":
                yield name, np.isinf(column), "is not a valid timestamp (see --date-format and --timezone)"
            else:
                yield name, np.isinf(column), "is not a number"
                yield name, column < 0, "is negative"
        if "bid" in numbers and "won" in numbers:
            is_bid_empty = np.isnan(numbers["bid"])
            yield "won", ~is_bid_empty & np.isnan(numbers["won"]), "is empty, though a bid was placed"
            yield "bid", is_bid_empty & (numbers["won"] == 1), "is empty, though the auction was won"
        if "auction_type" in texts:
            is_invalid = to_numpy_mask(texts["auction_type"].is_null())
            yield "auction_type", is_invalid, "is not first-price, second-price or fixed-price, or 1, 2 or 3"
        for name, text in texts.items():
            if name in self._selection.non_null_columns and text.null_count:
                yield name, to_numpy_mask(text.is_null()), "is empty"

    def _reject_rows(self, chunk: RawChunk, violations: list[_Violation]) -> NDArray[np.bool_]:
        """Raise InputError for the earliest invalid row or, with `skip_bad_rows`, count them and return their mask."""
        errors = [(row, f"{self.source.format_row_location(row)}: {text}") for row, text in chunk.malformed_rows[:1]]
        is_invalid = np.zeros(len(chunk.row_numbers), np.bool_)
        for column, mask, reason in violations:
            index = int(mask.argmax())
            errors.append((int(chunk.row_numbers[index]), self.format_cell_error(chunk, column, index, reason)))
            is_invalid |= mask
        _, message = min(errors, key=lambda error: error[0])
        if not self._options.skip_bad_rows:
            raise InputError(f"{message}. Correct it, or drop such rows with --skip-bad-rows")
        self.skipped_count += int(is_invalid.sum()) + len(chunk.malformed_rows)
        self.first_error_message = self.first_error_message or message
        return is_invalid

    def format_cell_error(self, chunk: RawChunk, column: str, index: int, reason: str) -> str:
        """Return a message with the cell's file, row, column and value, followed by `reason`."""
        cell = chunk.cells[column][index].as_py()
        subject = "the cell" if cell is None else repr(str(cell)[:MAX_QUOTED_LENGTH])
        if isinstance(cell, dict | list) or str(cell).startswith("{"):
            reason += f" (for nested fields, {SQL_HINT})"
        if cell is not None:
            reason = reason.replace("is empty", "counts as empty")
        location = self.source.format_row_location(chunk.row_numbers[index])
        return f"{location}, column {self.columns.get(column, column)}: {subject} {reason}"


def _parse_auction_types(cells: pa.Array) -> pa.Array:
    """Parse OpenRTB auction type codes, or names in any case. An empty cell is first-price; an invalid one is null."""
    encoded = cells.fill_null("1").dictionary_encode()
    tokens = (
        normalize_name(cell.removesuffix(".0")).removesuffix("auction").removesuffix("plus").removesuffix("price")
        for cell in encoded.dictionary.to_pylist()
    )
    return pa.array([_AUCTION_TYPE_BY_TOKEN.get(token) for token in tokens], pa.string()).take(encoded.indices)
