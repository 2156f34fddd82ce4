"""Row source for JSON objects: one per line, in an array, or concatenated.

Cells are returned as text, because a field's type may vary between objects.
"""

import shutil
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidshade.core.errors import InputError
from bidshade.logs import sql
from bidshade.logs.formats.file_types import open_text
from bidshade.logs.formats.source import RawChunk, RowSource, wrap_read_errors
from bidshade.logs.options import PRICE_COLUMNS
from bidshade.logs.parsing.column_names import RATE_COLUMNS, ROW_WEIGHT
from bidshade.logs.spool import create_temporary_directory
from bidshade.logs.streams import resize_batches

_BLOCK_CHARACTER_COUNT, _BLOCK_LINE_COUNT = 1 << 23, 1 << 14
_DECIMAL_COLUMNS = (*PRICE_COLUMNS, *RATE_COLUMNS, ROW_WEIGHT)
_VALID_OBJECT_SQL = "CASE WHEN starts_with(line, '{') AND json_valid(line) THEN line END"
# Formats numbers as `format_category` does: no exponent and no ".0". {0} is the cell index and {1} the decimal mark.
_CELL_TO_TEXT_SQL = r"""CASE WHEN json_type(cells[{0}]) != 'DOUBLE' THEN cells[{0}] ->> '$'
    WHEN contains(cells[{0}] ->> '$', 'e') THEN replace(format_number(cells[{0}]::DOUBLE), '.', '{1}')
    ELSE replace(regexp_replace(cells[{0}] ->> '$', '\.0$', ''), '.', '{1}') END"""


class JsonFile(NamedTuple):
    path: Path
    encoding: str
    is_line_delimited: bool


class JsonLinesSource(RowSource):
    """Several JSON files read as one source, because starting a query costs more than reading a small file."""

    def __init__(self, files: Sequence[JsonFile], decimal: str | None) -> None:
        self._decimal_mark = decimal or "."  # JSON numbers are formatted with the mark that string cells use
        self._files, self._file_row_offsets = files, [0]
        keys: set[str] = set()
        # A key may first appear on the last line.
        for table, _ in self._query_blocks(f"SELECT DISTINCT unnest(json_keys({_VALID_OBJECT_SQL})) FROM lines"):
            keys.update(table.column(0).to_pylist())
        if not keys:
            raise InputError(f"{files[0].path} is empty or not JSON: it contains no complete object")
        super().__init__(str(files[0].path), sorted(keys))

    def format_row_location(self, row: int) -> str:
        file_index = bisect_left(self._file_row_offsets, row) - 1
        return f"{self._files[file_index].path}, row {row - self._file_row_offsets[file_index]}"

    def read_chunks(self, columns: Mapping[str, str]) -> Iterator[RawChunk]:
        pointers = ["/" + key.replace("~", "~0").replace("/", "~1") for key in columns.values()]
        expressions = (
            _CELL_TO_TEXT_SQL.format(index, self._decimal_mark if name in _DECIMAL_COLUMNS else ".")
            for index, name in enumerate(columns, start=1)
        )
        query = f"""SELECT cells IS NOT NULL, {", ".join(expressions)}
            FROM (SELECT json_extract({_VALID_OBJECT_SQL}, ?) AS cells FROM lines)"""
        for table, rows in self._query_blocks(query, pointers):
            is_object, *cells = (column.combine_chunks() for column in table.columns)
            is_valid = is_object.to_numpy(zero_copy_only=False)
            malformed_rows = [(int(row), "the line is not one complete JSON object") for row in rows[~is_valid]]
            valid_cells = {name: column.filter(is_object) for name, column in zip(columns, cells, strict=True)}
            yield RawChunk(valid_cells, rows[is_valid], malformed_rows)

    def _query_blocks(self, query: str, *parameters: Any) -> Iterator[tuple[pa.Table, Any]]:
        """Yield the result of `query` on the non-blank lines of each block, and their 1-based line numbers."""
        first_row = 1
        with sql.open_cursor() as database:
            for block in resize_batches(self._read_all_lines(), _BLOCK_LINE_COUNT):
                non_blank_indexes = np.flatnonzero(pc.binary_length(block["line"]).to_numpy())
                database.register("lines", pa.table(block.take(non_blank_indexes)))
                yield database.sql(query, params=parameters).to_arrow_table(), first_row + non_blank_indexes
                first_row += len(block)

    def _read_all_lines(self) -> Iterator[pa.RecordBatch]:
        """Yield the lines of all files, and record each file's row offset for `format_row_location`."""
        line_count = 0
        for file_number, (path, encoding, is_line_delimited) in enumerate(self._files, start=1):
            with wrap_read_errors(str(path)), open_text(path, encoding) as file:
                for lines in _read_lines(file) if is_line_delimited else _read_objects(file, path):
                    line_count += len(lines)
                    yield pa.record_batch({"line": lines})
            self._file_row_offsets[file_number : file_number + 1] = [line_count]


def _read_objects(file: TextIO, source_path: Path) -> Iterator[pa.Array]:
    """Yield the objects of a JSON file that is not line-delimited, as one string each."""
    import duckdb

    with create_temporary_directory() as directory, sql.open_cursor() as database:
        with (path := Path(directory, "objects.json")).open("w", encoding="utf-8") as copy:
            shutil.copyfileobj(file, copy)  # DuckDB reads only UTF-8, and supports fewer compression formats
        query = "SELECT json::VARCHAR FROM read_json_objects(?, format = 'auto')"
        try:
            for batch in database.sql(query, params=[str(path)]).to_arrow_reader(_BLOCK_LINE_COUNT):
                yield batch.column(0)
        except (duckdb.Error, OSError) as error:
            raise InputError(str(error).replace(str(path), str(source_path))) from error


def _read_lines(file: TextIO) -> Iterator[pa.Array]:
    while text := file.read(_BLOCK_CHARACTER_COUNT) + file.readline():
        yield pc.utf8_trim_whitespace(pc.split_pattern(pa.array([text.removesuffix("\n")]), "\n").flatten())
