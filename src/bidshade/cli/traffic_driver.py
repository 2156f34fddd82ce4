"""A simulated exchange that sends a log's auctions to running services, followed by win and loss notices."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from bidshade.backtest.markets import PRESETS, simulate
from bidshade.cli.client import ServiceClient
from bidshade.logs.batch import AuctionBatch
from bidshade.logs.reader import read_log

_BATCH_ROW_COUNT = 1_024
_OUTBID_LOSS_REASON = 102  # the OpenRTB loss reason code for "lost to higher bid"
_CURRENT_BID_RATIO = 0.7  # the simulated buyer's current bid, as a fraction of the value
_CAMPAIGN_ROW_INTERVAL = 5


@dataclass
class TrafficTotals:
    """The totals that the simulated exchange counted. `spend` and `surplus` are money, not CPM."""

    auctions: int = 0
    bids: int = 0
    wins: int = 0
    spend: float = 0.0
    surplus: float = 0.0


def send_traffic(
    clients: Sequence[ServiceClient],
    batches: Iterable[AuctionBatch],
    *,
    rate: float = math.inf,
    losses: bool = True,
    min_to_win: bool = False,
    on_auction: Callable[[int], object] = lambda count: None,
) -> TrafficTotals:
    """Send the auctions in `batches` at up to `rate` per second, and return the totals.

    Bids go to `clients` in rotation, and each notice goes to the client after the one that bid, as it might behind a
    load balancer. `losses` enables loss notices, and `min_to_win` adds the minimum to win to each notice.
    """
    traffic, start_time = TrafficTotals(), time.monotonic()
    for body, market_price in (auction for batch in batches for auction in iterate_bid_requests(batch)):
        if (sleep_seconds := start_time + traffic.auctions / rate - time.monotonic()) > 0:
            time.sleep(sleep_seconds)
        reply = clients[traffic.auctions % len(clients)].request_json("/v1/bid", body)
        traffic.auctions += 1
        on_auction(1)
        if (price := reply["price"]) is None:
            continue
        min_price, notice_client = max(market_price, body.get("floor") or 0), clients[traffic.auctions % len(clients)]
        query = f"id={reply['id']}" + f"&min_to_win={min_price}" * min_to_win
        traffic.bids += 1
        if price >= min_price:
            traffic.wins += 1
            traffic.spend += price / 1000
            traffic.surplus += (body["value"] - price) / 1000
            notice_client.request_json(f"/v1/notice/win?{query}&price={price}")
        elif losses:
            notice_client.request_json(f"/v1/notice/loss?{query}&loss={_OUTBID_LOSS_REASON}")
    return traffic


def iterate_bid_requests(batch: AuctionBatch) -> Iterator[tuple[dict[str, Any], float]]:
    """Yield the /v1/bid request body and the market price of each row of `batch`."""
    names = ("value", "floor", "timestamp", "placement", "campaign", "current_bid", "market_price")
    columns = {name: column.tolist() for name in names if (column := getattr(batch, name)) is not None}
    features = {name: column.tolist() for name, column in batch.features.items()}
    for row, market_price in enumerate(columns.pop("market_price")):
        body = {name: column[row] for name, column in columns.items()}
        yield body | {"features": {name: column[row] for name, column in features.items()}}, market_price


def generate_simulated_batches(row_count: int, campaign: str) -> Iterator[AuctionBatch]:
    """Yield simulated auctions with current bids. One row in `_CAMPAIGN_ROW_INTERVAL` belongs to `campaign`."""
    for records in simulate(PRESETS["default"], row_count, 0):
        for batch in read_log(pa.Table.from_batches([records])).batches(_BATCH_ROW_COUNT):
            assert batch.value is not None
            campaigns = pa.array([None if row % _CAMPAIGN_ROW_INTERVAL else campaign for row in range(len(batch))])
            yield replace(batch, current_bid=(_CURRENT_BID_RATIO * batch.value).round(2), campaign=campaigns)
