"""Create DuckDB connections, and run queries over batches in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import pyarrow as pa

from bidshade.core.categories import format_category
from bidshade.logs.spool import Spool, create_storage_error, create_temporary_directory
from bidshade.logs.streams import CHUNK_ROWS

# Above its memory limit DuckDB spills to a temporary directory. Its merge sort needs up to two chunks of rows in
# memory, so the initial limit is a base plus a multiple of the chunk size, estimated from the first batch.
_BASE_MEMORY_BYTES = 1 << 28
_MEMORY_ROW_COUNT = 3 * CHUNK_ROWS
_MAX_QUERY_ATTEMPTS = 10  # each doubles the memory limit, so the last has at least 128 GiB


def create_database(**settings: Any) -> Any:
    """Open an in-memory database that installs no extensions and, by default, does not spill to disk."""
    import duckdb  # deferred, because a sorted Parquet log does not need it

    settings = {"autoinstall_known_extensions": False, "temp_directory": "", **settings}
    database = duckdb.connect(config=settings)
    database.execute("SET enable_progress_bar = false")
    return database


@cache
def _get_shared_database() -> Any:
    """Return the process-wide database. Opening one takes longer than reading a small file."""
    database = create_database()
    database.create_function("format_number", lambda number: format_category(number), ["DOUBLE"], "VARCHAR")
    return database


@contextmanager
def unwrap_keyboard_interrupt() -> Iterator[None]:
    """Re-raise the KeyboardInterrupt that DuckDB wraps in a RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error.__cause__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise


@contextmanager
def open_cursor() -> Iterator[Any]:
    with _get_shared_database().cursor() as database, unwrap_keyboard_interrupt():
        database.execute("SET enable_progress_bar = false")
        yield database


def query_batches(query: str, read_batches: Callable[[], Iterable[pa.RecordBatch]]) -> Spool:
    """Run `query` in bounded memory on the table `log`, which holds the rows of `read_batches()`.

    The input must not be empty, and `query` must return the input's columns in the same order. If later rows are too
    wide for the memory limit, the query restarts with twice the limit. No per-batch estimate could replace this,
    because sorting can move the widest rows of many batches into one chunk.
    """
    import duckdb

    input_errors: list[BaseException] = []

    def read_input() -> Iterator[pa.RecordBatch]:
        yield first_batch
        try:
            yield from batches
        except (Exception, KeyboardInterrupt) as error:  # DuckDB would keep only its text
            input_errors.append(error)
            raise

    for attempt in range(_MAX_QUERY_ATTEMPTS):
        spool, batches = Spool(), iter(read_batches())
        first_batch = next(batches)
        memory_bytes = _BASE_MEMORY_BYTES + _MEMORY_ROW_COUNT * first_batch.nbytes // max(len(first_batch), 1)
        try:
            with (
                create_temporary_directory() as directory,
                create_database(
                    threads=1, memory_limit=f"{memory_bytes << attempt}B", temp_directory=directory
                ) as database,
                unwrap_keyboard_interrupt(),
            ):
                reader = pa.RecordBatchReader.from_batches(first_batch.schema, read_input())
                database.register("log", reader.__arrow_c_stream__())
                for batch in database.sql(query).to_arrow_reader(CHUNK_ROWS):
                    # DuckDB renames columns whose names differ only in case.
                    spool.add(batch.rename_columns(first_batch.schema.names))
            return spool
        except (duckdb.Error, OSError) as error:
            message = str(error)  # Arrow's reader converts DuckDB's exceptions to OSError
            if input_errors or "Out of Memory" not in message:
                break
    raise input_errors[0] if input_errors else create_storage_error(message)


def sort_by_timestamp(read_batches: Callable[[], Iterable[pa.RecordBatch]]) -> Spool:
    """Return a stably sorted copy of the rows of `read_batches()`, which must not be empty."""
    return query_batches("FROM log ORDER BY timestamp, row_number() OVER ()", read_batches)
