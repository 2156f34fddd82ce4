"""Row counts and the time range of a log, accumulated in one pass."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

_BID_TOLERANCE_CPM = 1e-6  # a smaller difference between bids is floating-point error


@dataclass
class CurrentBidCounts:
    """Counts of rows in which `current_bid` is present, is empty, or differs from `bid`."""

    present_count: int = 0
    missing_count: int = 0
    mismatch_count: int = 0


class LogStatistics:
    """Accumulates statistics of the non-empty batches passed to `add`. `time_range` is in seconds since 1970."""

    def __init__(self) -> None:
        self.row_count = 0
        self.is_sorted = True
        self.current_bid_counts = CurrentBidCounts()
        self.time_range: tuple[float, float] | None = None

    def add(self, batch: pa.RecordBatch) -> None:
        self.row_count += len(batch)
        if "current_bid" in batch.schema.names:
            current_bids, counts = batch.column("current_bid").to_numpy(), self.current_bid_counts
            counts.present_count += int(np.count_nonzero(current_bids >= 0))
            counts.missing_count = self.row_count - counts.present_count
            if "bid" in batch.schema.names:
                differences = abs(batch.column("bid").to_numpy() - current_bids)
                counts.mismatch_count += int(np.count_nonzero(differences > _BID_TOLERANCE_CPM))
        if "timestamp" in batch.schema.names:
            times = batch.column("timestamp").to_numpy()
            earliest, latest = self.time_range or (np.inf, -np.inf)
            self.is_sorted = self.is_sorted and bool(times[0] >= latest and (times[1:] >= times[:-1]).all())
            self.time_range = float(min(earliest, times.min())), float(max(latest, times.max()))
