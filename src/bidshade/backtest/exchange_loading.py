"""Load an ExchangeTable from a table of rates or counts, or from a log of impressions."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidshade.backtest.exchange_study.exchange_table import ExchangeTable
from bidshade.logs.batch import AuctionBatch
from bidshade.logs.log import Log
from bidshade.logs.options import LogOptions
from bidshade.logs.reader import read_column_names, read_log, read_table
from bidshade.shading.inputs import compute_shaded_mask

_DEFAULT_LOG_OPTIONS = LogOptions()
COUNT_COLUMNS = ("impressions", "clicks")


def load_exchanges(source: Any, options: LogOptions = _DEFAULT_LOG_OPTIONS) -> ExchangeTable:
    """Read each exchange's click-through rate and mean price.

    Parameters
    ----------
    source : path, list of paths, data frame or Arrow table
        Either a table with the columns `exchange`, `ctr` and `cpm`; or a table with `exchange`, `impressions`,
        `clicks` or `ctr`, and `cpm` or `spend`; or an auction log with `exchange` and `click`.
    options : LogOptions, optional
        How to read `source`: column names, price units and so on.

    Returns
    -------
    ExchangeTable
        The input of `study_exchanges`. It includes impression and click counts if `source` has them.

    Raises
    ------
    InputError
        If `source` cannot be read, lacks a required column, or has fewer than two exchanges.
    """
    columns = read_column_names(source, options, (*COUNT_COLUMNS, "spend"))
    if "impressions" in columns and {"clicks", "ctr"} & columns and "click" not in columns:
        click_column = "clicks" if "clicks" in columns else "ctr"
        cost_column = "spend" if "spend" in columns and "cpm" not in columns else "cpm"
        numeric_columns = ("impressions", click_column, cost_column)
        table = read_table(source, options, numeric_columns=numeric_columns, text_columns=("exchange",))
        aggregates: dict[str, Any] = defaultdict(float)
        for name, impressions, clicks, cost in zip(
            *map(table.columns.get, ("exchange", *numeric_columns)), strict=True
        ):
            click_count = clicks * (impressions if click_column == "ctr" else 1)
            aggregates[name] += np.array(
                [impressions, click_count, cost * (1000 if cost_column == "spend" else impressions)]
            )
        return _create_exchange_table(aggregates, table.notes)
    if "ctr" in columns and not ("click" in columns and {"market_price", "bid"} & columns):
        table = read_table(source, options, numeric_columns=("ctr", "cpm"), text_columns=("exchange",))
        names, ctr, cpm = (tuple(table.columns[name]) for name in ("exchange", "ctr", "cpm"))
        return ExchangeTable(names, ctr, cpm, notes=table.notes)
    return _aggregate_log(read_log(source, options, require=("exchange", "click")))


def _aggregate_log(log: Log) -> ExchangeTable:
    """Aggregate won auctions by exchange. Costs are market prices if every win has one, and else prices paid."""
    aggregates: dict[str, Any] = defaultdict(float)
    for batch in log.batches():
        exchanges = batch.features["exchange"].dictionary_encode()
        won = np.ones(len(batch)) if batch.won is None or not log.outcomes.has_bids else batch.won
        market_price = np.nan if batch.market_price is None else batch.market_price
        terms: Any = won, batch.click, _get_prices_paid(batch), market_price
        columns = [np.bincount(exchanges.indices.to_numpy(), np.where(won, term, 0.0)) for term in terms]
        for name, row in zip(exchanges.dictionary.to_pylist(), np.transpose(columns), strict=True):
            aggregates[name] += row
    notes, totals = log.notes, np.sum([*aggregates.values()], axis=0)
    if lost_count := log.rows - int(totals[0]):
        notes += (f"Left out {lost_count:,} auction(s) that were not won.",)
    if (uses_prices_paid := bool(np.isnan(totals[3]))) and log.outcomes.priced_fraction:
        notes += ("Only some impressions have a market price, so every exchange is compared on the prices paid.",)
    return _create_exchange_table(
        {name: row[[0, 1, 2 if uses_prices_paid else 3]] for name, row in sorted(aggregates.items())}, notes
    )


def _get_prices_paid(batch: AuctionBatch) -> NDArray[np.float64]:
    """Return each row's first available of: paid, market_price (unless first-price), bid, value."""
    paid = np.full(len(batch), np.nan)
    second_prices = None
    if batch.auction_type is not None and batch.market_price is not None:
        second_prices = np.where(compute_shaded_mask(batch.auction_type, len(batch)), np.nan, batch.market_price)
    for column in (batch.paid, second_prices, batch.bid, batch.value):
        paid = paid if column is None else np.where(np.isnan(paid), column, paid)
    return paid


def _create_exchange_table(aggregates: Mapping[str, NDArray[np.float64]], notes: tuple[str, ...]) -> ExchangeTable:
    """Create a table from each exchange's (impression count, click count, sum of CPMs). Omit those with no wins."""
    names = tuple(name for name, row in aggregates.items() if row[0])
    impressions, clicks, prices = np.reshape([aggregates[name] for name in names], (-1, 3)).T
    ctr, cpm = (tuple((totals / impressions).tolist()) for totals in (clicks, prices))
    return ExchangeTable(names, ctr, cpm, tuple(map(round, impressions)), tuple(map(round, clicks)), notes)
