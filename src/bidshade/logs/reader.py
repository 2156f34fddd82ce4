"""Read logs and small tables from files and data frames."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from bidshade.core.categories import STANDARD_FEATURES
from bidshade.core.errors import InputError
from bidshade.logs.formats.factory import open_sources, snapshot_sources, to_source_list
from bidshade.logs.formats.source import RowSource
from bidshade.logs.log import Log
from bidshade.logs.options import LogOptions
from bidshade.logs.parsing.column_names import (
    AUCTION_ID,
    CANONICAL_COLUMNS,
    CATEGORY_COLUMNS,
    NUMERIC_COLUMNS,
    OUTCOME_COLUMNS,
    RATE_COLUMNS,
    ROW_WEIGHT,
    normalize_name,
    to_canonical_name,
)
from bidshade.logs.spool import Spool
from bidshade.logs.sql import sort_by_timestamp
from bidshade.logs.streams import prefetch_items
from bidshade.logs.validation.columns import (
    ColumnMap,
    find_argument_without,
    find_columns,
    find_weight_column,
    get_source_column_name,
    require_columns,
    require_same_columns,
)
from bidshade.logs.validation.duplicates import Deduplicator, is_service_bid_log
from bidshade.logs.validation.log_validator import LogValidator
from bidshade.logs.validation.outcomes import OUTCOME_CATEGORY_COLUMNS, OutcomeClassifier
from bidshade.logs.validation.prices import WinnabilityValidator
from bidshade.logs.validation.source_validator import ColumnSelection
from bidshade.logs.validation.statistics import LogStatistics

__all__ = ["ColumnTable", "Log", "LogOptions", "read_column_names", "read_log", "read_table"]

_DEFAULT_OPTIONS = LogOptions()


class ColumnTable(NamedTuple):
    """The result of `read_table`: cells by column name, the number of invalid rows dropped, and notes for the user."""

    columns: dict[str, list[Any]]
    skipped_count: int
    notes: tuple[str, ...]


def read_log(
    sources: Any,
    options: LogOptions = _DEFAULT_OPTIONS,
    *,
    require: Sequence[str] = ("value",),
    use_weights: bool = False,
) -> Log:
    """Read an auction log and validate every row.

    Parameters
    ----------
    sources : path, data frame, mapping of columns, iterable of paths or data frames, or None
        A path names a file or a directory. Data frames may be pandas, Polars or Arrow. None requires `options.sql`.
    options : LogOptions, optional
        Column names, units and formats.
    require : sequence of str, default ("value",)
        Canonical columns that must be present. `market_price`, or both `bid` and `won`, are always required.
    use_weights : bool, default False
        Read the `weight` column. Otherwise, if there is one, a note says that it is not applied.

    Returns
    -------
    Log
        The auctions in timestamp order, with duplicate rows merged.

    Raises
    ------
    InputError
        If a source cannot be read, a required column is missing, a format or unit is ambiguous, or a row is invalid
        and `options.skip_bad_rows` is false. For an invalid cell, the message names the file, row, column and value.

    Examples
    --------
    >>> log = read_log({"max_cpm": [2.4, 1.5], "market_price": [0.9, 1.1]}, LogOptions(columns={"value": "max_cpm"}))
    >>> next(log.batches()).value.tolist()
    [2.4, 1.5]
    """
    options = replace(
        options,
        features=[*map(to_canonical_name, options.features)],
        passthrough_columns=[*map(to_canonical_name, options.passthrough_columns)],
    )
    sources = to_source_list(sources)
    snapshots, get_snapshots = snapshot_sources(sources, options.sql)
    # Taking a snapshot consumes an Arrow stream. Paths stay as the caller spelled them, for messages.
    inputs = [copy if isinstance(copy, pa.Table) else source for source, copy in zip(sources, snapshots, strict=True)]
    row_sources = open_sources(inputs, options)
    first_name, argument_count = row_sources[0].argument_name, len({source.argument_index for source in row_sources})
    name = (Path(first_name).name or first_name) + f" and {argument_count - 1} more" * (argument_count > 1)
    columns = _find_log_columns(row_sources, options, require)
    weights = find_weight_column(row_sources, options)
    weight_column = get_source_column_name(weights, ROW_WEIGHT) if weights else None
    if use_weights:
        columns |= weights
    require_same_columns(row_sources, columns)
    selection = _select_columns(columns.keys(), require)
    id_columns = find_columns(row_sources, [AUCTION_ID], options)
    argument_without_ids = find_argument_without(row_sources, id_columns.get(AUCTION_ID, ()))
    all_columns = columns if argument_without_ids else columns | id_columns
    # Parquet is validated without most of its text columns and read again later; text is parsed once and spooled.
    is_rereadable = all(
        source.is_rereadable(source_name)
        for source_names in all_columns.values()
        for source, source_name in source_names.items()
        if source_name in source.header
    )
    first_pass_columns = {
        AUCTION_ID,
        *selection.non_null_columns,
        *(OUTCOME_CATEGORY_COLUMNS if "bid" in columns else ()),
    }

    def create_validator(text_columns: Collection[str]) -> LogValidator:
        texts = tuple(name for name in all_columns if name in text_columns and name not in selection.numeric_columns)
        return LogValidator(row_sources, all_columns, replace(selection, text_columns=texts), options)

    def read_valid_rows(text_columns: Collection[str]) -> Iterator[pa.RecordBatch]:
        return iter(create_validator(text_columns) if is_rereadable else spool)

    def read_distinct_rows(text_columns: Collection[str] = selection.text_columns) -> Iterator[pa.RecordBatch]:
        return deduplicator.merge_duplicates(read_valid_rows(text_columns))

    def summarize_batches(
        batches: Iterable[pa.RecordBatch], *consumers: Callable[[Any], object]
    ) -> tuple[LogStatistics, OutcomeClassifier]:
        statistics = LogStatistics()
        outcomes = OutcomeClassifier(columns, by_exchange="bid" in columns or "exchange" in require)
        with closing(prefetch_items(iter(batches))) as prefetched_batches:
            for batch in prefetched_batches:
                for consume in (statistics.add, outcomes.add, *consumers):
                    consume(batch)
        return statistics, outcomes

    validator = create_validator(first_pass_columns if is_rereadable else all_columns)
    may_repeat_rows = not all(is_service_bid_log(source.header) for source in id_columns.get(AUCTION_ID, ()))
    deduplicator = Deduplicator(all_columns if may_repeat_rows else ())
    spool, winnability = Spool(), WinnabilityValidator()
    statistics, outcomes = summarize_batches(
        validator, deduplicator.add, winnability.add, *[spool.add] * (not is_rereadable)
    )
    notes = validator.collect_notes(statistics.row_count)
    if weight_column and not use_weights:
        notes = (
            f"The column {weight_column!r} is not applied: each row counts once. If the rows are a sample, "
            "these totals, rates and savings are not those of the whole traffic. Only train applies weights.",
            *notes,
        )
    if "value" in require:
        winnability.require_winnable_auction(name)
    if deduplicator.find_duplicates(read_valid_rows):
        statistics, outcomes = summarize_batches(read_distinct_rows())
    outcomes.classify_exchanges()
    notes += (*deduplicator.notes, *outcomes.notes)
    sorted_rows = None if statistics.is_sorted else sort_by_timestamp(read_distinct_rows)
    if id_columns and argument_without_ids:
        notes += (f"{argument_without_ids} has no auction_id column, so auction_id is ignored in all files.",)
    features = tuple(name for name in columns if name in (*STANDARD_FEATURES, *options.features))
    passthrough = [name for name in selection.text_columns if name not in (*CATEGORY_COLUMNS, *features)]
    return Log(
        name=name,
        rows=statistics.row_count - outcomes.dropped_row_count,
        skipped=validator.skipped_count,
        notes=notes,
        columns=frozenset(outcomes.columns),
        features=features,
        span=statistics.time_range,
        outcomes=outcomes,
        current_bid_counts=statistics.current_bid_counts,
        currency=options.currency or validator.currency_validator.currency,
        passthrough_types={name: _get_passthrough_type(row_sources, columns[name]) for name in passthrough},
        has_auction_ids=not argument_without_ids,
        weight_column=weight_column,
        _read_records=(lambda _: iter(sorted_rows)) if sorted_rows else read_distinct_rows,
        _reload_log=lambda extra_columns, use_weights: read_log(
            get_snapshots(),
            replace(options, passthrough_columns=(*options.passthrough_columns, *extra_columns)),
            require=require,
            use_weights=use_weights,
        ),
    )


def read_table(
    source: Any,
    options: LogOptions = _DEFAULT_OPTIONS,
    *,
    numeric_columns: Sequence[str] = (),
    text_columns: Sequence[str] = (),
) -> ColumnTable:
    """Read a small table into memory, in file order. The named columns must exist and have no empty cells."""
    names = (*numeric_columns, *text_columns)
    sources = open_sources(source, options, names)
    columns = find_columns(sources, names, options)
    require_columns(sources, columns, names)
    require_same_columns(sources, columns)
    validator = LogValidator(
        sources, columns, ColumnSelection(tuple(numeric_columns), tuple(text_columns), names), options
    )
    batches = list(validator)
    notes = validator.collect_notes(sum(map(len, batches)))
    return ColumnTable(pa.Table.from_batches(batches).to_pydict(), validator.skipped_count, notes)


def read_column_names(
    source: Any, options: LogOptions = _DEFAULT_OPTIONS, extra_columns: Sequence[str] = ()
) -> frozenset[str]:
    """Return the canonical columns, features and `extra_columns` that `source` has, without validating rows."""
    sources = open_sources(source, options, extra_columns)
    return frozenset(find_columns(sources, (*CANONICAL_COLUMNS, *options.features, *extra_columns), options))


def _find_log_columns(sources: Sequence[RowSource], options: LogOptions, require: Sequence[str]) -> ColumnMap:
    """Match the log's columns to the headers, and reject features that are unavailable or redundant at bid time."""
    names = (*NUMERIC_COLUMNS, *CATEGORY_COLUMNS, *STANDARD_FEATURES, *options.features, *options.passthrough_columns)
    columns = find_columns(sources, names, options)
    require_columns(sources, columns, (*require, *options.passthrough_columns))
    if not {"bid", "won"} <= columns.keys():
        require_columns(sources, columns, ["market_price"], ", nor both bid and won")
    outcomes = [columns[name] for name in OUTCOME_COLUMNS if name in columns]
    for name in options.features:
        if columns.get(name) in outcomes or name in OUTCOME_COLUMNS or normalize_name(name) == "mintowin":
            raise InputError(f"--feature {name}: this column is an auction outcome, which is unknown at bid time")
        if name in NUMERIC_COLUMNS and name not in (*RATE_COLUMNS, "current_bid"):
            raise InputError(f"--feature {name}: policies already receive this column as an input")
        require_columns(sources, columns, [name])
    return columns


def _get_passthrough_type(sources: Sequence[RowSource], source_names: Mapping[RowSource, str]) -> pa.DataType:
    """Return the column's integer type if every source stores it with that type, and otherwise string."""
    first_type, *other_types = {
        source.get_column_type(source_names[source]) if source_names.get(source) in source.header else pa.string()
        for source in sources
    }
    return first_type if pa.types.is_integer(first_type) and not other_types else pa.string()


def _select_columns(names: Set[str], require: Sequence[str]) -> ColumnSelection:
    """Split `names` into numeric and text columns, and determine which must have no empty cells."""
    non_null_columns = {"value", "timestamp", *require} - {"floor", "click", "conversion", "bid", "won"}
    if not {"bid", "won"} <= names:
        non_null_columns.add("market_price")
    numeric_columns = tuple(name for name in names if name in (*NUMERIC_COLUMNS, ROW_WEIGHT))
    return ColumnSelection(
        numeric_columns, tuple(name for name in names if name not in numeric_columns), non_null_columns
    )
