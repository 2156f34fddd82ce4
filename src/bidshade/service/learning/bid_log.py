"""The optional Parquet log of bids and their results, in the columns that `train` and `replay` read."""

import time
from collections.abc import Mapping
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from bidshade.core.categories import STANDARD_FEATURES
from bidshade.logs.writer import write_table
from bidshade.service.ids import IdCipher
from bidshade.service.settings import ServiceSettings
from bidshade.service.storage.identity import ARMS, CAMPAIGNS
from bidshade.service.storage.records import (
    BID_LOG_PREFIX,
    BidEvent,
    BidLogDetails,
    LoggedBid,
    decode,
    encode,
    unpack_payload,
)
from bidshade.service.storage.store import StateChanges

_MAX_FILE_BYTES, _FILE_INTERVAL_SECONDS = 16 * 2**20, 300
_CONVERSION_BATCH_SIZE = 200  # rows; small, because Arrow's conversion holds the GIL and so blocks bids
_split_rows = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode
_FLOAT_COLUMNS = ("value", "floor", "bid", "market_price", "would_bid", "current_bid", "explore_chance")
_NO_DETAILS = BidLogDetails()


class BidLog:
    """Buffers rows in the checkpoint until their file is written, so that a crash neither loses nor duplicates any."""

    def __init__(self, settings: ServiceSettings, records: Mapping[str, bytes]) -> None:
        self._settings, self._cipher = settings, IdCipher(settings.cipher_key)
        self._rows: list[LoggedBid] = []
        self._blocks = {key: records[key] for key in sorted(records) if key.startswith(BID_LOG_PREFIX)}
        self._written_keys: list[str] = []
        self._revised_payloads: dict[bytes, float] = {}  # the CPM submitted for each late win
        self._last_write_time = time.monotonic()
        self._directory = Path(settings.config.bid_log or "")
        self._directory.mkdir(parents=True, exist_ok=True)

    def add(self, bid: BidEvent, won: bool | None, min_to_win: float) -> None:
        """Buffer a row. `won` is None for an auction with no bid; `min_to_win` is CPM, or NaN if unknown."""
        if bid.context:
            fields = bid.payload, bid.context, bid.price, bid.would_bid_ticks
            self._rows.append(
                LoggedBid(*fields, won, min_to_win, bid.campaign, bid.explore_probability, bid.log_details)
            )

    def revise_to_win(self, payload: bytes, price: float) -> None:
        """Change a logged loss to a win at the CPM `price`, unless its row has already been written to a file."""
        self._revised_payloads[payload] = price

    def collect_changes(self) -> StateChanges:
        changes: StateChanges = dict.fromkeys(self._written_keys)
        self._written_keys = []
        if self._rows:
            key = f"{BID_LOG_PREFIX}{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"
            changes[key] = self._blocks[key] = encode(self._rows)
            self._rows = []
        return changes

    def get_due_blocks(self, is_closing: bool) -> dict[str, bytes]:
        """Return the encoded blocks of rows if a file is due, else {}. Call only when all changes are committed."""
        is_full = sum(map(len, self._blocks.values())) >= _MAX_FILE_BYTES
        is_due = is_closing or is_full or time.monotonic() - self._last_write_time > _FILE_INTERVAL_SECONDS
        return dict(self._blocks) if is_due else {}

    def write_file(self, blocks: Mapping[str, bytes]) -> None:
        """Write `blocks` to a file named after the first of them, so that a retry after a crash replaces the file."""
        name = f"bids-{next(iter(blocks)).removeprefix(BID_LOG_PREFIX)}.parquet"
        string_columns = ("placement", "campaign", "arm", *STANDARD_FEATURES, *self._settings.config.bid_log_features)
        schema = pa.schema(
            {"timestamp": pa.timestamp("us", "UTC"), "won": pa.bool_()}
            | dict.fromkeys(_FLOAT_COLUMNS, pa.float64())
            | dict.fromkeys(string_columns, pa.string())
            | {"auction_id": pa.string(), "bid_id": pa.string()}
            | {"model_version": pa.int64(), "win_probability": pa.float64()}
        )
        rows = (self._build_row(decode(row, type=LoggedBid)) for block in blocks.values() for row in _split_rows(block))
        batches = iter(lambda: [*islice(rows, _CONVERSION_BATCH_SIZE)], [])
        table = pa.Table.from_batches([pa.RecordBatch.from_pylist(batch, schema) for batch in batches])
        write_table(self._directory / name, table.combine_chunks().to_batches())

    def mark_written(self, blocks: Mapping[str, bytes]) -> None:
        self._written_keys += blocks
        self._blocks = {key: block for key, block in self._blocks.items() if key not in blocks}
        self._last_write_time = time.monotonic()
        self._revised_payloads.clear()

    def _has_market_price(self, bid: LoggedBid) -> bool:
        """Return whether `bid.min_to_win` is consistent with the result.

        If not, as when the bid won the exchange's auction but was not served, it is not the market price.
        """
        is_consistent = bid.min_to_win <= bid.price if bid.won else bid.min_to_win >= bid.price
        return is_consistent and bid.payload not in self._revised_payloads

    def _build_row(self, bid: LoggedBid) -> dict[str, Any]:
        context, payload, names = bid.context, unpack_payload(bid.payload), self._settings.name_registry.names_by_id
        details = bid.details or _NO_DETAILS
        return context.features | {
            "timestamp": round(context.time * 1e6),
            "placement": context.placement,
            "campaign": names[CAMPAIGNS].get(payload.campaign_id, bid.campaign or None),
            "arm": names[ARMS].get(payload.arm_id),
            "value": context.value,
            "floor": context.floor,
            "bid": self._revised_payloads.get(bid.payload, bid.price) or None,
            "would_bid": bid.would_bid_ticks * self._settings.tick or None,
            "market_price": bid.min_to_win if self._has_market_price(bid) else None,
            "won": bid.won or (bid.payload in self._revised_payloads if bid.won is not None else None),
            "current_bid": context.current_bid if context.current_bid >= 0 else None,
            "explore_chance": bid.explore_probability or None,
            "auction_id": details.auction_id,
            "bid_id": self._cipher.encrypt_id(bid.payload) if bid.price else None,  # AES-SIV is deterministic
            "model_version": details.model_version,
            "win_probability": details.win_probability,
        }
