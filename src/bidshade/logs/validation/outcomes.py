"""Infer what each exchange's prices and results mean, and normalize the rows accordingly.

After normalization, `market_price` is never the buyer's own price paid, and a log with `bid` also has `won`.
"""

from collections.abc import Collection
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from bidshade.logs.batch import AuctionBatch
from bidshade.logs.parsing.column_names import ROW_WEIGHT
from bidshade.logs.parsing.strings import to_numpy_mask

OUTCOME_CATEGORY_COLUMNS = ("exchange", "auction_type")  # the text columns that OutcomeClassifier reads
# The thresholds below are round values. Coverage is the fraction of rows that have a market price.
MIN_PRICED_FRACTION = 0.9  # coverage above which prices that are missing at random can be dropped
_MAX_UNPRICED_FRACTION = 0.01  # unpriced rows up to this fraction are dropped even if not missing at random
_MIN_COVERAGE_RATIO = 0.9  # prices are unbiased if coverage of wins and of other rows is within this ratio
_MIN_WIN_AT_BID_FRACTION = 0.95  # if this many priced wins equal the bid, market_price is the price paid
_MIN_PRICED_WIN_COUNT = 5  # with fewer priced wins, equality with the bid may be a coincidence
_MAX_ZERO_LOSS_FRACTION = 0.1  # if more losses have price 0, the exchange writes 0 for an unknown price
_MAX_UNSERVED_FRACTION = 0.02  # fewer lost bids above the market price are attributed to ties and filters
_SERVE_RATE_PRIOR_COUNT = 20  # pseudo-count that shrinks an exchange's serve rate toward the overall rate
_PRICE_TOLERANCE = 1e-6  # relative difference within which a price equals the bid
# Per-exchange row counts; `OutcomeClassifier.add` defines each.
_COUNT_FIELDS = (
    "row_count", "win_count", "loss_count", "unpriced_count", "unpriced_win_count", "zero_price_loss_count",
    "zero_below_floor_count", "priced_win_count", "win_at_bid_count", "above_price_count", "served_count",
)  # fmt: skip
_MAX_LISTED_EXCHANGES = 10  # in one note


class _OutcomeColumns:
    """The outcome columns of a batch and the masks derived from them. Without a `bid` column, the value is the bid."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        def get_column(name: str, default: Any) -> Any:
            return batch.column(name).to_numpy() if name in batch.schema.names else default

        nans = np.full(len(batch), np.nan)
        self.floor, self.paid = get_column("floor", 0.0), get_column("paid", nans)
        self.bid, self.market_price = get_column("bid", get_column("value", nans)), get_column("market_price", nans)
        if {"paid", "auction_type"} <= {*batch.schema.names}:
            is_second_price = to_numpy_mask(pc.equal(batch.column("auction_type"), "second-price")) & (self.paid > 0)
            self.market_price = np.where(is_second_price & np.isnan(self.market_price), self.paid, self.market_price)
        self.is_price_at_bid = np.abs(self.market_price - self.bid) <= _PRICE_TOLERANCE * self.bid
        self.is_clearing_bid = (
            ((self.bid >= self.market_price) | self.is_price_at_bid) & (self.bid >= self.floor) & (self.bid > 0)
        )
        self.is_won = (get_column("won", self.is_clearing_bid) == 1) & (self.bid > 0)
        self.is_lost = (self.bid > 0) & ~self.is_won
        # Exports often have 0 where a lost auction's price is unknown. If the bid was below the floor, 0 may be real.
        self.is_zero_price_loss = self.is_lost & (self.market_price == 0)


class OutcomeClassifier:
    """Classifies each exchange's prices as market prices or prices paid, and as complete or partial.

    Call `add` with every batch, then `classify_exchanges` once, and then `normalize_batch` on any later pass.
    `classify_exchanges` sets these attributes:

    - `dropped_row_count`: unpriced rows that `normalize_batch` drops from otherwise fully priced exchanges.
    - `has_all_prices`: whether every remaining row has a market price.
    - `priced_fraction`: the fraction of all rows that have a market price.
    - `priced_exchanges`: the exchanges that are fully priced.
    - `price_paid_exchanges`: the exchanges whose `market_price` is the buyer's own price paid.
    - `has_only_wins`: whether the log has wins, but no losses and no market prices.
    - `serve_rate`: the fraction of bids above the market price that won, or None if nearly all did.
    """

    def __init__(self, columns: Collection[str], by_exchange: bool) -> None:
        self._input_columns, self._is_grouped_by_exchange = {*columns}, by_exchange
        self.has_bids = "bid" in columns
        self._exchange_indexes: dict[str | None, int] = {}
        self._counts = np.zeros(0, [(name, "f8") for name in _COUNT_FIELDS])

    def add(self, batch: pa.RecordBatch) -> None:
        if self.has_bids:
            outcomes = _OutcomeColumns(batch)
            is_unpriced = np.isnan(outcomes.market_price)
            is_above_price = outcomes.is_clearing_bid & ~outcomes.is_price_at_bid & (outcomes.market_price > 0)
            is_priced_win = outcomes.is_won & (outcomes.market_price > 0)
            masks = {
                "win_count": outcomes.is_won, "loss_count": outcomes.is_lost,
                "unpriced_count": is_unpriced, "unpriced_win_count": is_unpriced & outcomes.is_won,
                "zero_price_loss_count": outcomes.is_zero_price_loss & outcomes.is_clearing_bid,
                "zero_below_floor_count": outcomes.is_zero_price_loss & ~outcomes.is_clearing_bid,
                "priced_win_count": is_priced_win, "win_at_bid_count": is_priced_win & outcomes.is_price_at_bid,
                "above_price_count": is_above_price, "served_count": is_above_price & outcomes.is_won,
            }  # fmt: skip
        else:  # fast path for the common log, which has only values and market prices
            price = batch.column("market_price").to_numpy()
            value = batch.column("value").to_numpy() if "value" in self._input_columns else np.nan
            masks = {"priced_win_count": price > 0, "win_at_bid_count": (price == value) & (price > 0)}
        indexes = self._get_batch_exchange_indexes(batch)
        self._counts = np.pad(self._counts, (0, len(self._exchange_indexes) - len(self._counts)))
        for name, rows in (masks | {"row_count": slice(None)}).items():
            # The serve rate compares wins with losses, which may be sampled at different rates.
            is_weighted = name in ("above_price_count", "served_count") and ROW_WEIGHT in self._input_columns
            weights = batch.column(ROW_WEIGHT).to_numpy()[rows] if is_weighted else None
            self._counts[name] += np.bincount(indexes[rows], weights, minlength=len(self._counts))

    def classify_exchanges(self) -> None:
        counts, totals = self._counts, {name: self._counts[name].sum() for name in _COUNT_FIELDS}
        rows, wins, unpriced_wins = counts["row_count"], counts["win_count"], counts["unpriced_win_count"]
        priced_wins = counts["priced_win_count"]

        # A few ties on a small exchange count as evidence only if the log as a whole reports prices paid.
        is_log_at_bid = totals["win_at_bid_count"] >= _MIN_WIN_AT_BID_FRACTION * totals["priced_win_count"]
        min_win_count = 1 if self.has_bids and is_log_at_bid else _MIN_PRICED_WIN_COUNT
        is_paid = (counts["win_at_bid_count"] >= _MIN_WIN_AT_BID_FRACTION * priced_wins) & (
            priced_wins >= min_win_count
        )
        self._reports_price_paid = is_paid
        self._needs_normalization = self.has_bids or bool(is_paid.any())

        self._is_zero_price_unknown = counts["zero_price_loss_count"] > _MAX_ZERO_LOSS_FRACTION * counts["loss_count"]
        zero_losses = counts["zero_price_loss_count"] + counts["zero_below_floor_count"] * self._is_zero_price_unknown
        unpriced = np.where(is_paid, rows, counts["unpriced_count"] + zero_losses)
        win_coverage = 1 - unpriced_wins / np.maximum(wins, 1)
        non_win_coverage = 1 - (unpriced - unpriced_wins) / np.maximum(rows - wins, 1)
        min_coverage, max_coverage = np.sort([win_coverage, non_win_coverage], axis=0)
        is_missing_at_random = max_coverage - min_coverage < 2 * _MAX_UNPRICED_FRACTION
        self._is_fully_priced = is_priced = (
            _is_nearly_all_priced(unpriced, counts)
            | _is_nearly_all_priced(unpriced.sum(), totals)
            | ((min_coverage > MIN_PRICED_FRACTION) & is_missing_at_random & ~is_paid)
        )
        self._has_unbiased_prices = is_priced | (min_coverage > _MIN_COVERAGE_RATIO * max_coverage)

        self.dropped_row_count = int(unpriced[is_priced].sum())
        self.has_all_prices = bool(is_priced.all())
        self.priced_fraction = 1 - float(unpriced.sum() / totals["row_count"])
        self.priced_exchanges = tuple(filter(None, compress(self._exchange_indexes, is_priced)))
        self.price_paid_exchanges = tuple(compress(self._exchange_indexes, is_paid))
        has_wins = bool(totals["win_count"] or is_paid.any())
        self.has_only_wins = has_wins and not (self.priced_fraction or totals["loss_count"])

        clearing, served = (np.where(is_paid, 0, counts[name]) for name in ("above_price_count", "served_count"))
        rate = served.sum() / max(clearing.sum(), 1)
        self._exchange_serve_rates = (served + _SERVE_RATE_PRIOR_COUNT * rate) / (clearing + _SERVE_RATE_PRIOR_COUNT)
        has_unserved_wins = clearing.sum() - served.sum() > 2 + _MAX_UNSERVED_FRACTION * clearing.sum()
        self.serve_rate = float(rate) if has_unserved_wins else None

    @property
    def columns(self) -> set[str]:
        """The columns of normalized batches, excluding added ones that would be entirely empty."""
        derived = ["bid", "won"] * self._needs_normalization + ["paid"] * bool(self._reports_price_paid.any())
        derived += ["market_price"] * (self.priced_fraction > 0) + ["served_share"] * (self.serve_rate is not None)
        return {*self._input_columns, *derived}

    @property
    def notes(self) -> list[str]:
        notes = []
        if self.price_paid_exchanges:
            names = ", ".join(name or "(none)" for name in self.price_paid_exchanges[:_MAX_LISTED_EXCHANGES])
            notes.append(
                f"market_price equals {'bid' if self.has_bids else 'value'} on nearly all wins"
                + f" on {names}" * (not self._reports_price_paid.all())
                + ": these are prices paid in first-price auctions, and are not treated as competitors' bids."
            )
        if self.dropped_row_count:
            notes.append(f"Dropped {self.dropped_row_count:,} auction(s) with no market_price; most rows have one.")
        if self.serve_rate is not None:
            notes.append(
                f"Only {self.serve_rate:.0%} of the logged bids above market_price won, so `won` is read as "
                "served, and the same serve rate applies to simulated wins."
            )
        return notes

    def normalize_batch(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Move prices paid to `paid`, clear unknown market prices, add derived columns, and drop unpriced rows."""
        if not self._needs_normalization:
            return batch
        rows, indexes = _OutcomeColumns(batch), self._get_batch_exchange_indexes(batch)
        reports_paid = self._reports_price_paid[indexes]
        is_paid_price = (
            reports_paid & (rows.bid > 0) & (rows.is_won | rows.is_price_at_bid | (rows.market_price <= rows.bid))
        )
        won = (
            rows.is_won & ~(is_paid_price & (rows.market_price == 0))
            if "won" not in self._input_columns
            else rows.is_won
        )
        is_unknown = rows.is_zero_price_loss & (rows.is_clearing_bid | self._is_zero_price_unknown[indexes])
        has_bid = self.has_bids | reports_paid
        price = np.where(is_paid_price | (is_unknown & has_bid), np.nan, rows.market_price)
        columns = {
            "bid": np.where(has_bid, rows.bid, np.nan),
            "won": (won & has_bid).astype(float),
            "paid": np.where(is_paid_price & won & np.isnan(rows.paid), rows.market_price, rows.paid),
            "market_price": price,
        }
        if self.serve_rate is not None:
            serve_rates = (
                batch.column("served_share").to_numpy()
                if "served_share" in self._input_columns
                else self._exchange_serve_rates[indexes]
            )
            columns["served_share"] = np.where(rows.is_clearing_bid, won, serve_rates)
        batch = pa.record_batch(dict(zip(batch.schema.names, batch.columns, strict=True)) | columns)
        return batch.filter(~(np.isnan(price) & self._is_fully_priced[indexes])) if self.dropped_row_count else batch

    def has_unbiased_prices(self, batch: AuctionBatch) -> NDArray[np.bool_]:
        """Return, for each row, whether its exchange reports prices regardless of the logged bid's outcome."""
        return self._has_unbiased_prices[self._get_exchange_indexes(batch.features.get("exchange"), len(batch))]

    def _get_batch_exchange_indexes(self, batch: pa.RecordBatch) -> NDArray[np.int64]:
        exchanges = batch.column("exchange") if "exchange" in batch.schema.names else None
        return self._get_exchange_indexes(exchanges, len(batch))

    def _get_exchange_indexes(self, exchanges: pa.Array | None, row_count: int) -> NDArray[np.int64]:
        """Return each row's index into the per-exchange arrays, assigning the next index to a new exchange."""
        if exchanges is None or not self._is_grouped_by_exchange:
            return np.full(row_count, self._exchange_indexes.setdefault(None, 0))
        encoded, index_by_name = exchanges.dictionary_encode(null_encoding="encode"), self._exchange_indexes
        indexes = [index_by_name.setdefault(name, len(index_by_name)) for name in encoded.dictionary.to_pylist()]
        return np.array(indexes, np.int64)[encoded.indices.to_numpy()]


def _is_nearly_all_priced(unpriced_count: Any, counts: Any) -> Any:
    """Return whether both rows and wins rarely lack a price. `counts` has _COUNT_FIELDS, per exchange or in total."""
    return (unpriced_count <= _MAX_UNPRICED_FRACTION * counts["row_count"]) & (
        counts["unpriced_win_count"] <= np.maximum(_MAX_UNPRICED_FRACTION * counts["win_count"], 1)
    )
