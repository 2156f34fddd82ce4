"""Write a table atomically as CSV, TSV, JSON Lines or Parquet."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from bidshade.core.errors import InputError
from bidshade.core.files import write_atomically
from bidshade.logs import sql
from bidshade.logs.formats.file_types import detect_format
from bidshade.logs.parsing.strings import escape_formulas, is_string_type, normalize_array_type


def get_output_format(path: str | os.PathLike[str]) -> tuple[str, str | None]:
    """Return the format and compression for the suffix of `path`. Raise InputError if they cannot be written."""
    file_format, compression = detect_format(Path(path))
    if file_format in (None, "workbook") or (file_format == "parquet" and compression):
        raise InputError(
            f"cannot write {path}: end the name in .parquet, or in .csv, .tsv or .jsonl with or without .gz, "
            ".bz2, .zst or .lz4"
        )
    return str(file_format), compression


def write_table(path: str | os.PathLike[str], batches: Iterable[pa.RecordBatch]) -> int:
    """Write record batches to a file, and replace any existing file only when the new one is complete.

    In CSV and TSV, text that a spreadsheet would evaluate as a formula gets a leading apostrophe, which `read_log`
    removes.

    Parameters
    ----------
    path : str or path-like
        The suffix selects the format: ``.parquet``, or ``.csv``, ``.tsv`` or ``.jsonl`` optionally followed by
        ``.gz``, ``.bz2``, ``.zst`` or ``.lz4``.
    batches : iterable of pyarrow.RecordBatch
        Batches with one schema.

    Returns
    -------
    int
        Number of rows written.

    Raises
    ------
    InputError
        If the suffix is not supported or the file cannot be written.
    """
    file_format, compression = get_output_format(path)
    row_count = 0

    def count_rows() -> Iterator[pa.RecordBatch]:
        nonlocal row_count
        for batch in batches:
            row_count += len(batch)
            yield batch

    with write_atomically(path) as temporary_path:
        counted_batches = count_rows()
        first_batch = next(counted_batches, pa.record_batch([]))
        all_batches = chain([first_batch], counted_batches)
        try:
            with pa.output_stream(pa.OSFile(str(temporary_path), "wb"), compression=compression) as file:
                if file_format == "parquet":
                    with pq.ParquetWriter(file, first_batch.schema) as writer:
                        for batch in all_batches:
                            writer.write_batch(batch)
                elif file_format == "jsonl":
                    _write_json_lines(file, all_batches)
                else:
                    _write_delimited(file, all_batches, "," if file_format == "csv" else "\t")
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror or error}") from error
    return row_count


def _write_delimited(file: pa.NativeFile, batches: Iterable[pa.RecordBatch], delimiter: str) -> None:
    for index, batch in enumerate(batches):
        columns = [escape_formulas(cells) if is_string_type(cells.type) else cells for cells in _replace_nans(batch)]
        header = escape_formulas(pa.array(batch.schema.names, pa.string())).to_pylist()
        options = csv.WriteOptions(include_header=index == 0, delimiter=delimiter, batch_size=16384)
        csv.write_csv(pa.record_batch(columns, header), file, options)


def _write_json_lines(file: pa.NativeFile, batches: Iterable[pa.RecordBatch]) -> None:
    with sql.open_cursor() as database:
        database.execute("SET TimeZone = 'UTC'")
        for batch in filter(len, batches):
            records = pa.StructArray.from_arrays(_replace_nans(batch), batch.schema.names)
            database.register("batch", pa.table({"record": records}))
            lines = database.sql("SELECT to_json(record)::VARCHAR FROM batch").to_arrow_table().column(0)
            file.write("\n".join([*lines.to_pylist(), ""]).encode())


def _replace_nans(batch: pa.RecordBatch) -> list[pa.Array]:
    """Return the columns with dictionaries decoded and NaN replaced by null: an empty cell in CSV, null in JSON."""
    columns = map(normalize_array_type, batch.columns)
    return [
        pc.if_else(pc.is_nan(cells), None, cells) if pa.types.is_floating(cells.type) else cells for cells in columns
    ]
