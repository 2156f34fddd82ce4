"""Match canonical column names to the headers of a log's sources."""

from collections.abc import Collection, Iterable, Sequence

from bidshade.core.categories import STANDARD_FEATURES
from bidshade.core.errors import InputError
from bidshade.logs.formats.source import RowSource
from bidshade.logs.options import LogOptions
from bidshade.logs.parsing.column_names import CANONICAL_COLUMNS, ROW_WEIGHT, SQL_HINT, WEIGHT, normalize_name
from bidshade.logs.parsing.strings import MAX_QUOTED_LENGTH

# Canonical name -> each source that has the column -> the column's name in that source.
ColumnMap = dict[str, dict[RowSource, str]]

_MAX_LISTED_COLUMNS = 40  # in one error message


def find_columns(sources: Sequence[RowSource], names: Collection[str], options: LogOptions) -> ColumnMap:
    """Return the columns among `names` that at least one source has, in the order of `names`."""
    for name in options.columns:
        if name not in (*CANONICAL_COLUMNS, WEIGHT, *options.features, *options.passthrough_columns, *names):
            raise InputError(f"--column name must be one of {', '.join(CANONICAL_COLUMNS)}, {WEIGHT}, got {name!r}")
    mapped_names = {*map(normalize_name, options.columns.values())}
    exempt_names = (*options.columns, *STANDARD_FEATURES, *options.features, *options.passthrough_columns)
    columns = {}
    for name in names:
        if normalize_name(name) in mapped_names and name not in exempt_names:
            continue  # after --column value=bid, the file's `bid` is not the canonical `bid`
        requested_name = options.columns.get(name, name)
        if matches := {source: match for source in sources for match in _match_header(source, name, requested_name)}:
            columns[name] = matches
        elif name in options.columns:
            raise InputError(
                f"{sources[0].argument_name} has no column {requested_name!r} to read as {name}; "
                f"it has {_format_header(sources)}. For nested fields, {SQL_HINT}"
            )
    return columns


def find_weight_column(sources: Sequence[RowSource], options: LogOptions) -> ColumnMap:
    """Return the row weights, keyed by ROW_WEIGHT. The result is empty if `weight` is absent or a feature."""
    features = options.features if WEIGHT in options.columns else map(normalize_name, options.features)
    columns = {} if WEIGHT in features else find_columns(sources, [WEIGHT], options)
    return {ROW_WEIGHT: columns[WEIGHT]} if columns else {}


def get_source_column_name(columns: ColumnMap, name: str) -> str:
    """Return the spelling of column `name` in the first source that has it."""
    return next(iter(columns[name].values()))


def find_argument_without(sources: Sequence[RowSource], column_sources: Iterable[RowSource]) -> str | None:
    """Return the name of the first argument (a file, directory or data frame) with no source in `column_sources`."""
    indexes = {source.argument_index for source in column_sources}
    return next((source.argument_name for source in sources if source.argument_index not in indexes), None)


def require_columns(
    sources: Sequence[RowSource], columns: ColumnMap, names: Iterable[str], alternative: str = ""
) -> None:
    """Raise InputError unless all `names` are in `columns`. The message appends `alternative` to the name."""
    for name in names:
        if name not in columns:
            raise InputError(
                f"{sources[0].argument_name} has no column {name}{alternative}; it has {_format_header(sources)}. "
                f"Map a header to it with --column {name}=HEADER. "
                f"For nested fields, a file with no header or a join of several files, {SQL_HINT}"
            )


def require_same_columns(sources: Sequence[RowSource], columns: ColumnMap) -> None:
    """Raise InputError if one argument has a column that another lacks. Files within a directory may differ."""
    for name, source_names in sorted(columns.items()):
        if argument_name := find_argument_without(sources, source_names):
            raise InputError(
                f"{argument_name} has no column {WEIGHT if name == ROW_WEIGHT else name}, but "
                f"{next(iter(source_names)).argument_name} does; the columns must match. To join them, {SQL_HINT}"
            )


def _match_header(source: RowSource, name: str, requested_name: str) -> list[str]:
    """Return at most one column name. An exact match takes precedence over a normalized one."""
    key = normalize_name(requested_name)
    candidates = [column for column in source.column_names if normalize_name(column) == key]
    matches = [column for column in candidates if column == requested_name] or candidates
    if len(matches) > 1:
        raise InputError(f"{source.name}: more than one column matches {name}: {matches}; rename all but one")
    return matches


def _format_header(sources: Sequence[RowSource]) -> str:
    header = [*dict.fromkeys(name for source in sources for name in source.column_names)]
    names = ", ".join(repr(name[:MAX_QUOTED_LENGTH]) for name in header[:_MAX_LISTED_COLUMNS])
    return names + ", ..." * (len(header) > _MAX_LISTED_COLUMNS) or "none"
