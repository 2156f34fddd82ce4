"""Row source for CSV and TSV files, which drops the blank rows and total rows that spreadsheets add."""

import re
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from bidshade.core.errors import InputError
from bidshade.logs.formats.dialect import CsvDialect
from bidshade.logs.formats.file_types import open_bytes
from bidshade.logs.formats.source import RawChunk, RowSource, wrap_read_errors
from bidshade.logs.parsing.column_names import NUMERIC_COLUMNS, SQL_HINT
from bidshade.logs.parsing.strings import contains_byte, to_numpy_mask, trim_and_unescape

_BLOCK_BYTES = 1 << 21  # also the maximum length of a row
_TOTAL_WORD_PATTERN = r"(grand |sub-?)?totals?|sum|summe|gesamt|totale|totaal|合计|总计|合計"
_TOTAL_CELL_PATTERN = re.compile(rf"\s*({_TOTAL_WORD_PATTERN})\s*(:.*|\(.*)?", re.IGNORECASE)
_TOTAL_LINE_PATTERN = re.compile(rf"\W*({_TOTAL_WORD_PATTERN})\b", re.IGNORECASE)
_TOTAL_LABELS = ["Total", "TOTAL", "Totals", "Total:", "Subtotal", "Grand Total", "Grand total"]


class _CsvBlock(NamedTuple):
    cells: pa.RecordBatch  # every column, as text
    row_numbers: NDArray[np.int64]  # 1-based, counted from the row after the header
    malformed_rows: list[tuple[int, str]]  # (row number, reason)

    def drop_rows(self, mask: NDArray[np.bool_]) -> "_CsvBlock":
        if not mask.any():
            return self
        return _CsvBlock(self.cells.filter(~mask), self.row_numbers[~mask], self.malformed_rows)


class DelimitedSource(RowSource):
    """A delimited text file, parsed in blocks by Arrow."""

    def __init__(self, path: Path, encoding: str, dialect: CsvDialect) -> None:
        super().__init__(str(path), dialect.header)
        self.path, self._encoding, self.dialect = path, encoding, dialect
        self.is_semicolon_delimited = dialect.delimiter == ";"
        # Sets of row numbers, so that reading a chunk twice does not count its rows twice.
        self._dropped_total_rows: set[int] = set()
        self._ambiguous_total_rows: set[int] = set()

    def format_row_location(self, row: int) -> str:
        return f"{super().format_row_location(row)} (line {row + self.dialect.header_line_count})"

    def read_chunks(self, columns: Mapping[str, str]) -> Iterator[RawChunk]:
        starts_with_number = any(columns.get(name) == self.header[0] for name in NUMERIC_COLUMNS)
        pending_block = None  # the latest non-empty block, buffered because its last row may be the file's total row
        for block in self._read_blocks():
            block = self._drop_subtotal_rows(self._drop_blank_rows(block), starts_with_number)
            if pending_block is None:
                pending_block = block
            elif len(block.row_numbers):
                yield self._block_to_chunk(pending_block, columns)
                pending_block = block
            else:
                pending_block.malformed_rows.extend(block.malformed_rows)
        if pending_block is not None:
            yield self._block_to_chunk(self._drop_final_total_row(pending_block), columns)
        if rows := self._dropped_total_rows:
            self.notes.append(f"Dropped {len(rows)} total row(s), the first at {self.format_row_location(min(rows))}.")
        if rows := self._ambiguous_total_rows - self._dropped_total_rows:
            location = self.format_row_location(min(rows))
            self.notes.append(f"Read {len(rows)} row(s) named Total as data, the first at {location}.")

    def _read_blocks(self) -> Iterator[_CsvBlock]:
        """Yield blocks of well-formed rows. The last is empty, and holds any trailing malformed rows."""
        invalid_rows: deque[Any] = deque()  # rows whose cell count differs from the header's

        def skip_invalid_row(row: Any) -> str:
            invalid_rows.append(row)
            return "skip"

        names = [str(index) for index in range(len(self.header))]
        header_lines, has_quoting = self.dialect.header_line_count, self.dialect.has_quoting
        # Arrow reports the row numbers of invalid rows only when it is single-threaded.
        read_options = csv.ReadOptions(
            use_threads=False, block_size=_BLOCK_BYTES, skip_rows=header_lines, column_names=names
        )
        parse_options = csv.ParseOptions(
            delimiter=self.dialect.delimiter,
            quote_char='"' if has_quoting else False,
            escape_char=self.dialect.has_backslash_escapes and "\\",
            newlines_in_values=has_quoting,
            ignore_empty_lines=False,
            invalid_row_handler=skip_invalid_row,
        )
        convert_options = csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=["", *"N" * self.dialect.has_backslash_escapes],  # \N is unescaped to N
            strings_can_be_null=True,
            check_utf8=False,
        )
        first_row = 1
        with wrap_read_errors(self.name):
            stream = pa.transcoding_input_stream(open_bytes(self.path), self._encoding, "utf-8")
            try:
                for cells in csv.open_csv(stream, read_options, parse_options, convert_options):
                    skipped_rows: list[Any] = []
                    while invalid_rows and invalid_rows[0].number - header_lines <= first_row + len(cells) + len(
                        skipped_rows
                    ):
                        skipped_rows.append(invalid_rows.popleft())
                    rows = np.arange(first_row, first_row + len(cells) + len(skipped_rows))
                    valid_rows = np.delete(rows, [row.number - header_lines - first_row for row in skipped_rows])
                    block = _CsvBlock(cells, valid_rows, [*self._describe_malformed_rows(skipped_rows)])
                    self._validate_quotes(block)
                    yield block
                    first_row += len(rows)
            except pa.ArrowInvalid as error:
                if "straddl" not in str(error):  # Arrow's term for a row longer than a block
                    raise
                location = self.format_row_location(first_row)
                raise InputError(f"{location}: a quote is not closed, or the row exceeds 2 MB") from None
        empty_batch = pa.record_batch([pa.array([], pa.string())] * len(names), names)
        yield _CsvBlock(empty_batch, np.arange(0), [*self._describe_malformed_rows([*invalid_rows])])

    def _describe_malformed_rows(self, invalid_rows: list[Any]) -> Iterator[tuple[int, str]]:
        """Yield (row number, reason) for each of `invalid_rows` that is neither blank nor a total row."""
        for line in invalid_rows:
            row = line.number - self.dialect.header_line_count
            if _TOTAL_LINE_PATTERN.match(line.text):
                self._dropped_total_rows.add(row)
            elif line.text.strip(f" \t{self.dialect.delimiter}"):
                hint = f"; for quotes after backslashes, {SQL_HINT}" * ('\\"' in line.text)
                yield row, f"expected {line.expected_columns} cells as in the header, got {line.actual_columns}{hint}"

    def _validate_quotes(self, block: _CsvBlock) -> None:
        """Reject a cell that contains a whole row: after an unclosed quote, Arrow silently merges rows into a cell."""
        row_pattern = rf"[\r\n]([^\r\n]*{re.escape(self.dialect.delimiter)}){{{len(self.header) - 1}}}"
        for column in block.cells.columns:
            if contains_byte(column, b"\n"):
                for row in block.row_numbers[to_numpy_mask(pc.match_substring_regex(column, row_pattern))][:1]:
                    raise InputError(f"{self.format_row_location(row)}: a quote is not closed before the next row")

    def _drop_blank_rows(self, block: _CsvBlock) -> _CsvBlock:
        if not all(column.null_count for column in block.cells.columns):
            return block
        return block.drop_rows(np.all([to_numpy_mask(column.is_null()) for column in block.cells.columns], axis=0))

    def _drop_subtotal_rows(self, block: _CsvBlock, starts_with_number: bool) -> _CsvBlock:
        is_total = to_numpy_mask(pc.is_in(block.cells.column(0), pa.array(_TOTAL_LABELS)))
        # If the first column is text, Total may be an ordinary category, so the row is kept.
        total_rows = self._dropped_total_rows if starts_with_number else self._ambiguous_total_rows
        total_rows.update(block.row_numbers[is_total].tolist())
        return block.drop_rows(is_total) if starts_with_number else block

    def _drop_final_total_row(self, block: _CsvBlock) -> _CsvBlock:
        """Drop the last row if it is a total row, unless earlier rows use Total as a category."""
        if not len(block.row_numbers) or self._ambiguous_total_rows - {block.row_numbers[-1]}:
            return block
        first_cell = next(column[-1].as_py() for column in block.cells.columns if column[-1].is_valid)
        if not _TOTAL_CELL_PATTERN.fullmatch(first_cell):
            return block
        self._dropped_total_rows.add(int(block.row_numbers[-1]))
        return block.drop_rows(block.row_numbers == block.row_numbers[-1])

    def _block_to_chunk(self, block: _CsvBlock, columns: Mapping[str, str]) -> RawChunk:
        cells = {
            name: trim_and_unescape(block.cells.column(self.header.index(source_name)))
            for name, source_name in columns.items()
        }
        return RawChunk(cells, block.row_numbers, block.malformed_rows)
