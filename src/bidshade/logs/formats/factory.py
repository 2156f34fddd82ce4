"""Open paths and data frames as row sources."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import pyarrow as pa

from bidshade.core.errors import InputError
from bidshade.core.files import get_file_version
from bidshade.logs.formats.columnar import DataFrameSource, ParquetSource
from bidshade.logs.formats.delimited import DelimitedSource
from bidshade.logs.formats.dialect import detect_dialect, read_file_head
from bidshade.logs.formats.directories import expand_directories, parse_partitions
from bidshade.logs.formats.file_types import detect_encoding, detect_format, open_bytes
from bidshade.logs.formats.ipinyou import IpinyouSource, detect_ipinyou_dialect, join_click_logs
from bidshade.logs.formats.json_lines import JsonFile, JsonLinesSource
from bidshade.logs.formats.query import QuerySource, find_query_files
from bidshade.logs.formats.source import RowSource, wrap_read_errors
from bidshade.logs.formats.workbook import WorkbookSource
from bidshade.logs.options import LogOptions
from bidshade.logs.parsing.column_names import CANONICAL_COLUMNS, normalize_name

_PARQUET_MAGIC, _XLS_MAGIC, _GZIP_MAGIC = b"PAR1", b"\xd0\xcf\x11\xe0", b"\x1f\x8b"
# Matches the start of a JSON file that does not have one object per line.
_NON_JSON_LINES_PATTERN = re.compile(r"\s*(\[|\{\s*\n|.*\}[ \t]*\{\s*\")")


def to_source_list(sources: Any) -> list[Any]:
    """Normalize the `sources` argument of `read_log` to a list of paths and data frames."""
    if sources is None:
        return []
    if isinstance(sources, Mapping):
        with wrap_read_errors("the columns"):
            return [pa.table(sources)]
    is_single = _is_path(sources) or _is_frame(sources) or not isinstance(sources, Iterable)
    return [sources] if is_single else list(sources)


def get_file_versions(paths: Sequence[Path], query: str | None) -> frozenset[tuple[Path, object]]:
    """Return (path, version) for each data file under `paths` and each file that `query` names."""
    return frozenset((file, get_file_version(file)) for file in expand_directories([*paths, *find_query_files(query)]))


def snapshot_sources(sources: Sequence[Any], query: str | None) -> tuple[list[Any], Callable[[], list[Any]]]:
    """Return absolute paths and copied frames, and a getter for them that raises InputError if a file has changed."""
    snapshots = [Path(source).absolute() if _is_path(source) else _copy_frame(source) for source in sources]
    paths = [path for path in snapshots if isinstance(path, Path)]
    versions = get_file_versions(paths, query)

    def get_snapshots() -> list[Any]:
        for path, _ in sorted(versions ^ get_file_versions(paths, query), key=str)[:1]:
            raise InputError(f"{path} has changed since it was read; run the replay again")
        return snapshots

    return snapshots, get_snapshots


def _copy_frame(frame: Any) -> Any:
    """Copy `frame`, because a pandas frame may be modified in place and an Arrow stream can be read only once."""
    if hasattr(frame, "itertuples"):
        return frame.copy()
    with wrap_read_errors("the data frame"):
        return pa.table(frame) if _is_frame(frame) else frame


def open_sources(sources: Any, options: LogOptions, extra_columns: Iterable[str] = ()) -> list[RowSource]:
    """Open `sources`, in order. `extra_columns` help to find a header, in addition to the columns in `options`."""
    sources = to_source_list(sources)
    extra_columns = (
        *CANONICAL_COLUMNS,
        *options.columns.values(),
        *options.features,
        *options.passthrough_columns,
        *extra_columns,
    )
    expected_names = {*map(normalize_name, extra_columns)}
    files = [expand_directories([Path(source)]) if _is_path(source) else [source] for source in sources]
    if not options.sql:
        for path, count in Counter(map(os.path.realpath, filter(_is_path, chain(*files)))).items():
            if count > 1:
                raise InputError(f"{path} is named more than once, which would duplicate its rows")
    groups = [[*filter(None, (_open_source(file, options, expected_names) for file in group))] for group in files]
    if options.sql:
        return [QuerySource(options.sql, [*chain(*groups)], options.passthrough_columns)]
    if not sources:
        raise InputError("no log was given; pass files, a directory or --sql")
    row_sources = []
    for index, (argument, group) in enumerate(zip(sources, groups, strict=True)):
        if not group and (len(sources) == 1 or not parse_partitions(Path(argument), Path(argument))):
            raise InputError(f"{argument} is empty")
        for source in _merge_json_files(group, options.decimal):
            source.argument_index = index
            if _is_path(argument):
                _set_partitions(source, argument)
            row_sources.append(source)
    if not row_sources:
        raise InputError(f"{sources[0]} and the other files are empty")
    return join_click_logs(row_sources)


def _set_partitions(source: RowSource, argument: str | os.PathLike[str]) -> None:
    """Add the partition columns that `source` does not store, and name the directory that it was found in."""
    if Path(argument).is_dir():
        source.argument_name = str(argument)
    for name, value in parse_partitions(Path(source.name), Path(argument)).items():
        if normalize_name(name) not in map(normalize_name, source.column_names):
            source.partitions[name] = value


def _merge_json_files(files: Iterable[Any], decimal: str | None) -> list[RowSource]:
    """Merge consecutive JSON files of one directory, which have the same partitions, into one source."""
    groups = groupby(files, lambda file: isinstance(file, JsonFile) and file.path.parent)
    return [file for is_json, group in groups for file in ([JsonLinesSource([*group], decimal)] if is_json else group)]


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _is_frame(source: Any) -> bool:
    return hasattr(source, "__arrow_c_stream__") or hasattr(source, "itertuples")


def _open_source(source: Any, options: LogOptions, expected_names: Set[str]) -> RowSource | JsonFile | None:
    """Detect the format of one file or data frame and open it. Return None for an empty text file."""
    if _is_frame(source):
        with wrap_read_errors("the data frame"):
            return DataFrameSource(source)
    if not _is_path(source):
        hint = "; call collect() first" * hasattr(source, "collect")
        raise InputError(f"a log must be a path or a data frame, got {type(source).__name__}{hint}")
    path = Path(source)
    with wrap_read_errors(str(path)):
        if not path.is_file():
            raise InputError(f"cannot read {path}: {'it is not a regular file' if path.exists() else 'no such file'}")
        with open_bytes(path) as file:
            magic = file.read(4)
    file_format, compression = detect_format(path)
    if file_format == "parquet" or magic == _PARQUET_MAGIC:
        if compression:
            raise InputError(f"{path}: a Parquet file with outer {compression} compression must be decompressed first")
        return ParquetSource(path)
    if file_format == "workbook" or magic == _XLS_MAGIC:  # the suffix .xls is often used for text files
        return WorkbookSource(path, expected_names, options)
    encoding = detect_encoding(magic, options.encoding)
    if magic.startswith(_GZIP_MAGIC):
        raise InputError(f"{path} is gzip-compressed; add .gz to its name")
    if (head := read_file_head(path, encoding)).strip() in ("", "[]"):
        return None
    if file_format == "jsonl" or re.match(r'\s*(\[\s*)?\{\s*"', head):
        return JsonFile(path, encoding, not _NON_JSON_LINES_PATTERN.match(head))
    if dialect := detect_ipinyou_dialect(first_line := head.partition("\n")[0]):
        return IpinyouSource(path, dialect, first_line)
    return DelimitedSource(path, encoding, detect_dialect(head, expected_names))
