"""Merge rows that repeat an auction, as in a log with one row for each impression and another for its click."""

from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from bidshade.core.categories import format_category_column, hash_category_column
from bidshade.logs import sql
from bidshade.logs.parsing.column_names import AUCTION_ID, OUTCOME_COLUMNS, ROW_WEIGHT, SQL_HINT
from bidshade.logs.parsing.strings import MAX_QUOTED_LENGTH

# One request may hold several impressions and bids, and one impression may arrive through several exchanges.
_KEY_COLUMNS = (AUCTION_ID, "placement", "exchange", "campaign", "value")
# Each row of an auction may hold only part of its outcome, so the rows are aggregated.
_AGGREGATES = dict.fromkeys((*OUTCOME_COLUMNS, "floor"), "max") | {"timestamp": "min", ROW_WEIGHT: "min"}
_SERVICE_LOG_COLUMNS = ("bid_id", "model_version", "win_probability", "would_bid")


def is_service_bid_log(header: Collection[str]) -> bool:
    """Return whether `header` is of the service's bid log, whose rows are distinct bids even if all keys repeat."""
    return all(name in header for name in _SERVICE_LOG_COLUMNS)


class Deduplicator:
    """Call `add` with every batch, then `find_duplicates` once, then `merge_duplicates` on any later pass."""

    def __init__(self, column_names: Collection[str]) -> None:
        self._key_columns = [name for name in _KEY_COLUMNS if name in column_names]
        self._merged_columns = [name for name in _AGGREGATES if name in column_names]
        self._id_hashes = [np.zeros(0, np.uint64)]
        self._duplicate_indexes = np.zeros(0, np.int64)
        self.notes: list[str] = []

    def add(self, batch: pa.RecordBatch) -> None:
        if AUCTION_ID in self._key_columns:
            self._id_hashes.append(_hash_ids(batch[AUCTION_ID].drop_null()))

    def find_duplicates(self, read_rows: Callable[[Collection[str]], Iterable[pa.RecordBatch]]) -> bool:
        """Return whether any row is a duplicate. `read_rows(column_names)` is called only if an id hash repeats."""
        hashes, self._id_hashes = np.concatenate(self._id_hashes), []
        hashes.sort()
        repeated_hashes = np.unique(hashes[1:][hashes[1:] == hashes[:-1]])
        if not len(repeated_hashes):
            return False
        candidates = self._select_candidates(read_rows(self._key_columns), repeated_hashes)
        keys = ", ".join(self._key_columns)
        aggregates = (f"{_AGGREGATES[name]}(nullif({name}, 'NaN')) AS {name}" for name in self._merged_columns)
        query = f"""SELECT {keys}, {", ".join(aggregates)}, min(row_index) AS first_index
            FROM log GROUP BY {keys} ORDER BY first_index"""
        # One row per auction, in which `row_index` is that of the auction's first row.
        self._auctions = pa.Table.from_batches(sql.query_batches(query, candidates.to_batches))
        duplicates = candidates.filter(~np.isin(candidates["row_index"], self._auctions["row_index"]))
        self._duplicate_indexes = duplicates["row_index"].to_numpy()
        if len(duplicates):
            self.notes.append(
                f"Dropped {len(duplicates):,} row(s) that repeat an auction, the first with auction_id "
                f"{duplicates[AUCTION_ID][0].as_py()[:MAX_QUOTED_LENGTH]!r}. Their prices and outcomes are merged "
                "into the auction's first row."
            )
        if reused_id_count := len(self._auctions) - pc.count_distinct(candidates[AUCTION_ID]).as_py():
            self.notes.append(
                f"{reused_id_count:,} row(s) have an earlier row's auction_id but a different placement, exchange, "
                f"campaign or value, and count as separate auctions. To merge them, {SQL_HINT}."
            )
        return len(duplicates) > 0

    def merge_duplicates(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Drop the duplicate rows, and give the first row of each auction the aggregates of all its rows."""
        if not len(self._duplicate_indexes):
            yield from batches
            return
        offset, first_indexes = 0, self._auctions["row_index"].to_numpy()
        for batch in batches:
            bounds = offset, offset + len(batch)
            auctions = slice(*first_indexes.searchsorted(bounds))
            for name in self._merged_columns:
                values = batch[name].to_numpy().copy()
                values[first_indexes[auctions] - offset] = self._auctions[name][auctions].to_numpy()
                batch = batch.set_column(batch.schema.get_field_index(name), name, pa.array(values))
            keep_mask = np.ones(len(batch), bool)
            keep_mask[self._duplicate_indexes[slice(*self._duplicate_indexes.searchsorted(bounds))] - offset] = False
            offset += len(batch)
            if keep_mask.any():
                yield batch.filter(keep_mask)

    def _select_candidates(self, batches: Iterable[pa.RecordBatch], repeated_hashes: NDArray[np.uint64]) -> pa.Table:
        """Return the rows whose id hash is in the sorted `repeated_hashes`, with their `row_index` in the log."""
        candidates, offset = [], 0
        for batch in batches:
            hashes = _hash_ids(batch[AUCTION_ID])
            indexes = np.flatnonzero(repeated_hashes.take(repeated_hashes.searchsorted(hashes), mode="clip") == hashes)
            rows = batch.select(self._key_columns + self._merged_columns).take(indexes)
            candidates.append(rows.append_column("row_index", pa.array(offset + indexes)))
            offset += len(batch)
        return pa.Table.from_batches(candidates)


def _hash_ids(ids: pa.Array) -> NDArray[np.uint64]:
    hashes = np.empty((len(ids), 1), np.uint64)
    hash_category_column(hashes, format_category_column(ids))
    return hashes.ravel()
