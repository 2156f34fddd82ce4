"""Synthetic auction logs."""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa

from bidshade.backtest.markets.auctions import AuctionGenerator
from bidshade.backtest.markets.audience import AUDIENCE_FEATURES
from bidshade.backtest.markets.presets import PRESETS, get_preset
from bidshade.backtest.markets.settings import Market

__all__ = ["AUDIENCE_FEATURES", "PRESETS", "Market", "get_preset", "simulate"]


def simulate(market: Market, rows: int | None = None, seed: int = 0) -> Iterator[pa.RecordBatch]:
    """Generate the auction log of a simulated market, in time order.

    Parameters
    ----------
    market : Market
        The market's settings, such as an entry of `PRESETS`.
    rows : int, optional
        Number of auctions, >= 1. It replaces `market.rows`; the log still spans `market.days`.
    seed : int, default 0
        Random seed, >= 0. The same arguments give the same log.

    Returns
    -------
    Iterator of pyarrow.RecordBatch
        Batches of up to 65,536 auctions, generated lazily. Prices are CPM.

    Raises
    ------
    InputError
        If `rows` or `seed` is out of range.

    Examples
    --------
    >>> sum(len(batch) for batch in simulate(PRESETS["default"], rows=1000))
    1000
    """
    generator = AuctionGenerator(market if rows is None else replace(market, rows=rows), seed)
    return (chunk.log for chunk in generator.generate_chunks())
