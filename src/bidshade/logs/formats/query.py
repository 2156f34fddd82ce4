"""Row source for the result of a DuckDB query."""

import glob
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from bidshade.core.categories import STANDARD_FEATURES
from bidshade.core.errors import InputError
from bidshade.logs import sql
from bidshade.logs.formats.columnar import DataFrameSource, ParquetSource
from bidshade.logs.formats.delimited import DelimitedSource
from bidshade.logs.formats.file_types import detect_format
from bidshade.logs.formats.json_lines import JsonFile
from bidshade.logs.formats.source import RawChunk, RowSource, batches_to_chunks
from bidshade.logs.parsing.column_names import AUCTION_ID, CATEGORY_COLUMNS, NUMERIC_COLUMNS, normalize_name
from bidshade.logs.spool import create_temporary_directory
from bidshade.logs.streams import CHUNK_ROWS

# By default DuckDB infers types from a file's first rows, rounds later fractions to those types, and guesses date
# formats. These options make it sample every row and leave dates as text.
_READ_CSV_OPTIONS = (
    "sample_size = -1, files_to_sniff = -1, auto_type_candidates = ['BIGINT', 'HUGEINT', 'DOUBLE', 'VARCHAR']"
)
_READ_JSON_OPTIONS = "sample_size = -1, maximum_sample_files = -1, dateformat = 'iso', timestampformat = 'iso'"
_IDENTIFIER_COLUMNS = {*CATEGORY_COLUMNS, *STANDARD_FEATURES, AUCTION_ID}
_FILE_REFERENCE_PATTERN = re.compile(r"(?:\bFROM|\bJOIN|,)\s*'([^'\n]+)'", re.IGNORECASE)


class QuerySource(RowSource):
    """The result of `query`. `inputs` are opened files or one data frame, which it reads as the table `log`."""

    def __init__(self, query: str, inputs: Sequence[Any], passthrough_columns: Sequence[str] = ()) -> None:
        self._passthrough_names = {*map(normalize_name, passthrough_columns)} - {*map(normalize_name, NUMERIC_COLUMNS)}
        if inputs and not re.search(r"\blog\b(?!\.(csv|tsv|json|parquet))", query, re.IGNORECASE):
            raise InputError("--sql: a log was given, but the query does not read it; select from the table `log`")
        self._inputs = inputs  # keeps each workbook's temporary CSV file alive
        self._spill_directory = create_temporary_directory()
        with _wrap_query_errors():
            # With several threads, the row order of a join, and therefore the results, would vary between runs.
            self._database = sql.create_database(
                threads=1, temp_directory=self._spill_directory.name, python_enable_replacements=False
            )
            self._database.execute("SET TimeZone = 'UTC'")
            if inputs:
                self._create_log_view(inputs)
            for pattern in {*_FILE_REFERENCE_PATTERN.findall(query)}:
                self._create_file_view(pattern)
            self._relation = self._database.sql(query)
        if self._relation is None:
            raise InputError("--sql must end in a query, such as SELECT")
        super().__init__("the query", self._relation.columns)

    def read_chunks(self, columns: Mapping[str, str]) -> Iterator[RawChunk]:
        with _wrap_query_errors():
            projection = self._relation.project(
                ", ".join(f"#{self.header.index(name) + 1}" for name in columns.values())
            )
            indexes = {name: index for index, name in enumerate(columns)}
            for chunk in batches_to_chunks(projection.to_arrow_reader(CHUNK_ROWS), indexes):
                for name in _IDENTIFIER_COLUMNS & columns.keys():
                    _validate_identifiers(chunk.cells[name], columns[name])
                yield chunk

    def get_column_type(self, column_name: str) -> pa.DataType:
        sql_type = self._relation.types[self.header.index(column_name)]
        return pa.int64() if str(sql_type) in ("BIGINT", "INTEGER") else pa.string()

    def _create_log_view(self, inputs: Sequence[Any]) -> None:
        first_input = inputs[0]
        if len({*map(type, inputs)}) > 1 or (isinstance(first_input, DataFrameSource) and len(inputs) > 1):
            raise InputError("--sql requires files of one format, or one data frame")
        if isinstance(first_input, DataFrameSource):
            return self._database.register("log", first_input.frame)
        if isinstance(first_input, DelimitedSource):
            dialect = first_input.dialect
            options = f"header = true, delim = '{dialect.delimiter}', skip = {dialect.header_line_count - 1}"
            reader = "read_csv", f"{_READ_CSV_OPTIONS}, {options}" + ", escape = '\\'" * dialect.has_backslash_escapes
        elif isinstance(first_input, JsonFile):
            reader = "read_json", _READ_JSON_OPTIONS
        elif isinstance(first_input, ParquetSource):
            reader = "read_parquet", "filename = false"
        else:
            raise InputError(f"--sql cannot read {first_input.name} as the table `log`; name the file in the query")
        self._create_view("log", [glob.escape(str(source.path.absolute())) for source in inputs], *reader)

    def _create_file_view(self, pattern: str) -> None:
        """Create a view that shadows the file `pattern`, so that `FROM 'log.csv'` uses this module's read options."""
        if (file_format := detect_format(Path(pattern))[0]) in ("csv", "tsv", "jsonl") and find_query_files(
            f"'{pattern}'"
        ):
            reader = ("read_json", _READ_JSON_OPTIONS) if file_format == "jsonl" else ("read_csv", _READ_CSV_OPTIONS)
            with suppress(InputError), _wrap_query_errors():  # the query reports the error if it reads the file
                self._create_view(pattern, [pattern], *reader)

    def _create_view(self, name: str, patterns: Sequence[str], reader: str, options: str) -> None:
        """Create a view of the files. A column stays text if conversion to DOUBLE would lose digits."""
        prefix = f"FROM {reader}([{', '.join(map(_quote_literal, patterns))}], union_by_name = true, {options}"
        relation = self._database.sql(f"{prefix})")
        types = dict(zip(relation.columns, map(str, relation.types), strict=True))

        def build_from_clause(columns: Iterable[str]) -> str:
            text_types = dict.fromkeys(columns, "VARCHAR")
            option, column_types = ("types", text_types) if reader == "read_csv" else ("columns", types | text_types)
            pairs = ", ".join(
                f"{_quote_literal(column)}: {_quote_literal(sql_type)}" for column, sql_type in column_types.items()
            )
            return f"{prefix}, {option} = {{{pairs}}})" if text_types else f"{prefix})"

        float_columns = [
            column for column, sql_type in types.items() if sql_type == "DOUBLE" and reader != "read_parquet"
        ]
        checks = ", ".join(map(self._build_precision_loss_sql, float_columns))
        loses_digits = (
            self._database.sql(f"SELECT {checks} {build_from_clause(float_columns)}").fetchall()[0]
            if float_columns
            else ()
        )
        self._database.execute(
            f"CREATE VIEW {_quote_identifier(name)} AS {build_from_clause(compress(float_columns, loses_digits))}"
        )

    def _build_precision_loss_sql(self, column: str) -> str:
        """Return an SQL aggregate that is true if the text column `column` must not be converted to DOUBLE."""
        cell = _quote_identifier(column)
        if normalize_name(column) in map(normalize_name, _IDENTIFIER_COLUMNS):
            return rf"bool_or(NOT regexp_full_match({cell}, '-?\d{{1,15}}(\.0)?|(?i:nan)'))"
        is_long = rf"bool_or(regexp_full_match({cell}, '-?\d{{16,}}'))"
        has_collisions = f"count(DISTINCT {cell}) > count(DISTINCT TRY_CAST({cell} AS DOUBLE))"
        return f"{is_long} OR {has_collisions}" if normalize_name(column) in self._passthrough_names else is_long


def _quote_literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _validate_identifiers(cells: pa.Array, column_name: str) -> None:
    """Reject float identifiers that may have lost digits: 1.10 equals 1.1, and ids from 2**53 are rounded."""
    if pa.types.is_floating(cells.type):
        numbers = cells.to_numpy(zero_copy_only=False)
        for number in numbers[(np.modf(numbers)[0] > 0) | (np.abs(numbers) >= 2**53)][:1]:
            raise InputError(
                f"--sql: {column_name} is an identifier column, but has the float value {number}, which may have lost "
                "digits. Read it with read_csv(FILE, types = {'COLUMN': 'VARCHAR'}), or cast it to VARCHAR if correct"
            )


def find_query_path_patterns(query: str | None) -> list[Path]:
    """Return every token of `query` that may be a local path or glob, so that no output overwrites or matches it."""
    quoted_tokens, unquoted_tokens = re.split("['\"]", query or "")[1:-1], re.findall(r"\w+(?:\.\w+)+", query or "")
    return [
        Path(text) for text in (*quoted_tokens, *unquoted_tokens) if re.fullmatch(r"\S[^\n\0]{0,250}(\.\w+|/\*+)", text)
    ]


def find_query_files(query: str | None) -> list[Path]:
    matches = (glob.glob(str(pattern), recursive=True) for pattern in find_query_path_patterns(query))  # noqa: PTH207
    return [Path(name) for names in matches for name in names if Path(name).is_file()]


@contextmanager
def _wrap_query_errors() -> Iterator[None]:
    import duckdb

    try:
        with sql.unwrap_keyboard_interrupt():
            yield
    except (duckdb.Error, OSError, pa.ArrowException) as error:
        raise InputError(f"--sql: {error}") from error
