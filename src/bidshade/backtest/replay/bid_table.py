"""The table of every bid in a replay, with the baselines' bids on the same auctions."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from bidshade.backtest.estimation.observations import ReplayedBatch
from bidshade.backtest.replay.config import UNSHADED_POLICY, ReplayConfig
from bidshade.backtest.replay.playback import replay_log
from bidshade.logs.log import Log
from bidshade.logs.parsing.column_names import AUCTION_ID

_RESERVED_COLUMNS = ("policy", "row", "unshaded_bid", "unshaded_won", "logged_bid", "logged_won", "current_bid")


def generate_bid_batches(
    log: Log, policies: Sequence[str], config: ReplayConfig, seed: int
) -> Iterator[pa.RecordBatch]:
    """Yield each policy's bids in turn. `bid` is null for no bid, and `won` where the log does not determine it."""
    log = log.include_columns([AUCTION_ID]) if log.has_auction_ids else log
    for policy in policies:
        runs = (
            replay_log(log, config.create_shader(log, spec, seed), config, seed) for spec in (policy, UNSHADED_POLICY)
        )
        for replayed, unshaded in zip(*runs, strict=True):
            yield _build_bid_batch(policy, replayed, unshaded, config.serve_rate is not None)


def _build_bid_batch(
    policy: str, replayed: ReplayedBatch, unshaded: ReplayedBatch, has_serve_rate: bool
) -> pa.RecordBatch:
    batch, observations = replayed.batch, replayed.observations
    columns = {
        "policy": pa.repeat(policy, len(batch)),
        "row": np.arange(replayed.start_index, replayed.start_index + len(batch)) + 1,
        AUCTION_ID: batch.passthrough_columns.get(AUCTION_ID),
        "timestamp": None if batch.timestamp is None else batch.get_column("timestamp"),
        "placement": batch.placement,
        "campaign": batch.campaign,
        **{f"{name}_label" if name in _RESERVED_COLUMNS else name: values for name, values in batch.features.items()},
        "value": batch.value,
        "floor": batch.floor,
        "current_bid": batch.current_bid,
        "auction_type": batch.auction_type,
    }
    if batch.market_price is not None:
        is_unpriced = observations["min_to_win_low"] != observations["min_to_win_high"]
        columns["market_price"] = pa.array(batch.market_price, mask=is_unpriced)
    columns["bid"], columns["won"] = _build_bid_and_won_columns(replayed)
    columns["unshaded_bid"], columns["unshaded_won"] = _build_bid_and_won_columns(unshaded)
    if batch.bid is not None:
        columns["logged_bid"] = pa.array(batch.bid, mask=~(batch.bid > 0))
        columns["logged_won"] = pa.array(observations["logged_won"])
    if has_serve_rate or batch.served_share is not None:
        columns["served_share"] = observations["serve_rate"].copy()
    return pa.record_batch({name: column for name, column in columns.items() if column is not None})


def _build_bid_and_won_columns(replayed: ReplayedBatch) -> tuple[pa.Array, pa.Array]:
    prices, wins = replayed.prices, replayed.win_mask
    undecided = ~wins & (prices >= replayed.observations["min_to_win_low"])
    return pa.array(prices, mask=prices == 0), pa.array(wins, mask=undecided)
