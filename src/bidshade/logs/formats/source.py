"""The interface of every input format: a header, and chunks of unvalidated cells."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from bidshade.core.errors import InputError

_DECODE_CONTEXT_BYTES = 40  # quoted before an undecodable byte, so that the user can find it


class RawChunk(NamedTuple):
    """Consecutive rows of a source, before parsing."""

    cells: dict[str, pa.Array]  # keyed by canonical name
    row_numbers: NDArray[np.int64]  # 1-based row numbers in the source
    malformed_rows: Sequence[tuple[int, str]] = ()  # (row number, reason) for rows that could not be split into cells


class RowSource(ABC):
    """One file, data frame or query result. `name` identifies it in messages."""

    # Semicolon-delimited files come from locales in which 1.234 may mean 1234.
    is_semicolon_delimited = False
    price_unit = "cpm"

    def __init__(self, name: str, header: Sequence[str]) -> None:
        self.name = name
        self.header = list(header)
        self.notes: list[str] = []
        # Constant columns from the names of Hive partition directories. None of them is in `header`.
        self.partitions: dict[str, str | None] = {}
        # The file, directory or data frame that the caller named, and its index among the arguments.
        self.argument_name, self.argument_index = name, 0

    @property
    def column_names(self) -> list[str]:
        return [*self.header, *self.partitions]

    @abstractmethod
    def read_chunks(self, columns: Mapping[str, str]) -> Iterator[RawChunk]:
        """Yield the cells of `columns`, which maps canonical names to names in `header`."""

    def is_rereadable(self, column_name: str) -> bool:
        """Return whether reading the column again is cheaper than spooling it, and its text cannot be invalid."""
        return False

    def get_column_type(self, column_name: str) -> pa.DataType:
        return pa.string()

    def format_row_location(self, row: int) -> str:
        return f"{self.name}, row {row}"


def batches_to_chunks(batches: Iterable[pa.RecordBatch], column_keys: Mapping[str, str | int]) -> Iterator[RawChunk]:
    """Number the rows of `batches`. `column_keys` maps canonical names to column names or indexes in a batch."""
    first_row = 1
    for batch in batches:
        cells = {name: batch.column(key) for name, key in column_keys.items()}
        yield RawChunk(cells, np.arange(first_row, first_row + len(batch)))
        first_row += len(batch)


@contextmanager
def wrap_read_errors(name: str) -> Iterator[None]:
    """Convert decoding, I/O and Arrow errors to an InputError that names the source."""
    try:
        yield
    except UnicodeError as error:
        context = ""
        if isinstance(error, UnicodeDecodeError):
            excerpt = error.object[max(error.start - _DECODE_CONTEXT_BYTES, 0) : error.end]
            context = f", at the end of {excerpt!r}".replace(" b'", " '", 1)
        raise InputError(
            f"{name}: the text is not in the expected encoding{context}. "
            "For a CSV, TSV or JSON Lines file, set --encoding, such as cp1252 or gbk"
        ) from error
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error
