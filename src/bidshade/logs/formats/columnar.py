"""Row sources for Parquet files and data frames."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from bidshade.core.errors import InputError
from bidshade.core.files import get_file_version
from bidshade.logs.formats.source import RawChunk, RowSource, batches_to_chunks, wrap_read_errors
from bidshade.logs.parsing.strings import is_string_type
from bidshade.logs.streams import CHUNK_ROWS


class ParquetSource(RowSource):
    """A Parquet file, which is read again on each pass and must not change in between."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        with wrap_read_errors(str(path)), pa.OSFile(str(path)) as file:
            self._file_version = get_file_version(self.path)
            self._schema = pq.read_schema(file)
        super().__init__(str(path), self._schema.names)

    def is_rereadable(self, column_name: str) -> bool:
        data_type = self.get_column_type(column_name)
        data_type = data_type.value_type if pa.types.is_dictionary(data_type) else data_type
        return is_string_type(data_type) or pa.types.is_primitive(data_type) or pa.types.is_decimal(data_type)

    def read_chunks(self, columns: Mapping[str, str]) -> Iterator[RawChunk]:
        with wrap_read_errors(self.name), pa.OSFile(str(self.path)) as file:
            if get_file_version(self.path) != self._file_version:
                raise InputError(f"{self.name} changed while it was being read")
            # Without a buffer size, Arrow holds whole row groups in memory.
            parquet = pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
            yield from batches_to_chunks(parquet.iter_batches(CHUNK_ROWS, columns=[*{*columns.values()}]), columns)

    def get_column_type(self, column_name: str) -> pa.DataType:
        return self._schema.field(column_name).type


class DataFrameSource(RowSource):
    """A pandas data frame, or any object that implements the Arrow C stream interface."""

    def __init__(self, frame: Any) -> None:
        if hasattr(frame, "itertuples"):
            named_index = [name for name in frame.index.names if name is not None and name not in frame]
            self.frame = frame.reset_index(named_index) if named_index else frame
            header = [str(name) for name in self.frame.columns]
        else:
            self.frame = pa.table(frame)
            header = self.frame.column_names
        super().__init__("the data frame", header)

    def read_chunks(self, columns: Mapping[str, str]) -> Iterator[RawChunk]:
        table = pa.table({name: self._get_column(source_name) for name, source_name in columns.items()})
        return batches_to_chunks(table.to_batches(CHUNK_ROWS), {name: name for name in columns})

    def get_column_type(self, column_name: str) -> pa.DataType:
        return self._get_column(column_name).type

    def _get_column(self, column_name: str) -> pa.Array | pa.ChunkedArray:
        index = self.header.index(column_name)
        if isinstance(self.frame, pa.Table):
            return self.frame.column(index)
        series = self.frame.iloc[:, index]
        try:
            return pa.array(series)
        except (pa.ArrowException, OverflowError):  # an object column of mixed types
            return pa.array(series.astype("string"))
