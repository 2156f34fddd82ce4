"""Batches of auctions in the form that the engine takes."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class PreparedAuctions:
    """Validated auctions: `rows` of `engine.AUCTION_ROW`, and `keys` from `inputs.compute_key_matrix`."""

    rows: NDArray[Any]
    keys: NDArray[np.uint64]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> "PreparedAuctions":
        return PreparedAuctions(self.rows[index], self.keys[index])

    @classmethod
    def concatenate(cls, batches: Collection["PreparedAuctions"]) -> "PreparedAuctions":
        rows = np.concatenate([batch.rows for batch in batches], dtype=next(iter(batches)).rows.dtype)
        return cls(rows, np.concatenate([batch.keys for batch in batches]))
