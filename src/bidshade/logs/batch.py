"""A batch of consecutive auctions in columnar form."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]


@dataclass(frozen=True)
class AuctionBatch:
    """The columns of consecutive auctions, as `Log.batches` yields them.

    A column that the log lacks is None. An empty cell is NaN in a numeric column and null in a text column.
    Prices are CPM. docs/logs.md defines each column.
    """

    value: FloatArray | None = None
    market_price: FloatArray | None = None
    floor: FloatArray | None = None
    timestamp: FloatArray | None = None  # seconds since 1970, UTC
    bid: FloatArray | None = None
    paid: FloatArray | None = None  # cost of the logged bid, if it won
    explore_chance: FloatArray | None = None  # probability that the logged bid was randomized
    won: FloatArray | None = None  # 0 or 1
    click: FloatArray | None = None  # 0 or 1
    conversion: FloatArray | None = None  # 0 or 1
    ctr: FloatArray | None = None
    current_bid: FloatArray | None = None
    exchange_minimum: FloatArray | None = None  # reported minimum to win, where a second auction sets market_price
    served_share: FloatArray | None = None  # probability that a win of this auction is served
    weight: FloatArray | None = None  # the inverse of the row's sampling probability
    auction_type: pa.Array | None = None
    placement: pa.Array | None = None
    campaign: pa.Array | None = None
    features: dict[str, pa.Array] = field(default_factory=dict)
    passthrough_columns: dict[str, pa.Array] = field(default_factory=dict)  # see LogOptions.passthrough_columns

    def get_column(self, name: str) -> pa.Array:
        """Return the column with canonical name `name` as an Arrow array, with null for empty cells."""
        column = (self._get_standard_columns() | self.features | self.passthrough_columns)[name]
        if name == "timestamp":
            return pa.array((column * 1e6).round().astype(np.int64), pa.timestamp("us", "UTC"))
        return column if isinstance(column, pa.Array) else pa.array(column, from_pandas=True)

    def __len__(self) -> int:
        return next((len(column) for column in (*self._get_standard_columns().values(), *self.features.values())), 0)

    def __getitem__(self, rows: slice) -> "AuctionBatch":
        features, passthrough, standard = (
            {name: column[rows] for name, column in columns.items()}
            for columns in (self.features, self.passthrough_columns, self._get_standard_columns())
        )
        return AuctionBatch(features=features, passthrough_columns=passthrough, **standard)

    def _get_standard_columns(self) -> dict[str, FloatArray | pa.Array]:
        return {name: column for name, column in vars(self).items() if not isinstance(column, dict | None)}
