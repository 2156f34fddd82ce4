"""A validated auction log that can be iterated repeatedly."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from bidshade.core.errors import InputError
from bidshade.logs.batch import AuctionBatch
from bidshade.logs.parsing.column_names import CATEGORY_COLUMNS, NUMERIC_COLUMNS, ROW_WEIGHT
from bidshade.logs.parsing.strings import to_strings
from bidshade.logs.streams import CHUNK_ROWS, resize_batches
from bidshade.logs.validation.outcomes import OutcomeClassifier
from bidshade.logs.validation.statistics import CurrentBidCounts


@dataclass(frozen=True, eq=False)
class Log:
    """A validated auction log, as `read_log` returns it. `batches` streams its rows.

    Attributes
    ----------
    name : str
        Display name, such as ``"a.csv and 2 more"``.
    rows : int
        Number of auctions, excluding invalid, duplicate and dropped rows.
    skipped : int
        Number of invalid rows dropped because of `LogOptions.skip_bad_rows`.
    notes : tuple of str
        Messages for the user that say what was dropped or assumed.
    columns : frozenset of str
        Canonical names of the available columns, including features.
    features : tuple of str
        Names of the feature columns.
    span : tuple of float or None
        Earliest and latest timestamp in seconds since 1970 UTC, or None if the log has no timestamps.
    outcomes : OutcomeClassifier
        How each exchange's prices and results are interpreted.
    current_bid_counts : CurrentBidCounts
        Row counts that describe the `current_bid` column.
    currency : str or None
        Currency code or symbol, from `LogOptions.currency` or else from the headers or cells.
    passthrough_types : mapping of str to pyarrow.DataType
        Output type of each passthrough column. Integer columns keep their type, so that results join on them.
    has_auction_ids : bool
        Whether the log has `auction_id`, even if it is not a passthrough column.
    weight_column : str or None
        Header of the weight column, even if the weights were not read.
    """

    name: str
    rows: int
    skipped: int
    notes: tuple[str, ...]
    columns: frozenset[str]
    features: tuple[str, ...]
    span: tuple[float, float] | None
    outcomes: OutcomeClassifier
    current_bid_counts: CurrentBidCounts
    currency: str | None
    passthrough_types: Mapping[str, pa.DataType]
    has_auction_ids: bool
    weight_column: str | None
    _read_records: Callable[[frozenset[str]], Iterator[pa.RecordBatch]] = field(repr=False)
    _reload_log: Callable[[Sequence[str], bool], "Log"] = field(repr=False)

    @property
    def has_all_prices(self) -> bool:
        """Whether every auction has a market price."""
        return self.outcomes.has_all_prices

    def include_columns(self, names: Sequence[str], use_weights: bool = False) -> "Log":
        """Return a log that also has the given columns, reading the sources again if any is missing.

        Parameters
        ----------
        names : sequence of str
            Columns to add as passthrough columns.
        use_weights : bool, default False
            Also read the `weight` column, if the log has one.

        Returns
        -------
        Log
            This log if it has all the columns, and otherwise a new one.

        Raises
        ------
        InputError
            If the sources lack a column, or a file has changed since it was read.
        """
        is_complete = self.columns.issuperset([*names, *[ROW_WEIGHT] * bool(use_weights and self.weight_column)])
        return self if is_complete else replace(self._reload_log(names, use_weights), name=self.name)

    def drop_category_columns(self) -> "Log":
        """Return a view without the placement and categorical features, which dominate the read time.

        Returns
        -------
        Log
            The same rows. A log with `bid` keeps `exchange`, because its outcomes are interpreted per exchange.
        """
        required = (*NUMERIC_COLUMNS, "exchange") if "bid" in self.columns else NUMERIC_COLUMNS
        features = tuple(name for name in self.features if name in required)
        return replace(self, columns=self.columns - ({"placement", *self.features} - {*features}), features=features)

    def batches(self, size: int = CHUNK_ROWS) -> Iterator[AuctionBatch]:
        """Iterate over the auctions in timestamp order. Each call starts at the first row.

        Parameters
        ----------
        size : int, default 131072
            Rows per batch, at least 1. The last batch may be smaller.

        Returns
        -------
        iterator of AuctionBatch
            Batches of read-only arrays. Ties, and logs without timestamps, keep file order and then row order.

        Raises
        ------
        InputError
            If `size` is less than 1 or, during iteration, if a Parquet file has changed since it was read.
        """
        if size < 1:
            raise InputError(f"size must be at least 1 row, got {size}")
        records = map(self.outcomes.normalize_batch, self._read_records(self.columns))
        return map(self._create_batch, resize_batches(records, size))

    def _create_batch(self, records: pa.RecordBatch) -> AuctionBatch:
        numbers = {name: records.column(name).to_numpy() for name in NUMERIC_COLUMNS if name in self.columns}
        categories = {name: records.column(name) for name in CATEGORY_COLUMNS if name in self.columns}
        features = {name: records.column(name) for name in self.features}
        features |= {name: to_strings(column) for name, column in features.items() if name in numbers}
        passthrough = {name: records.column(name).cast(data_type) for name, data_type in self.passthrough_types.items()}
        if ROW_WEIGHT in self.columns:
            numbers["weight"] = records.column(ROW_WEIGHT).to_numpy()
        return AuctionBatch(**numbers, **categories, features=features, passthrough_columns=passthrough)
