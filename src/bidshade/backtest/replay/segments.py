"""Replay aggregates grouped by one column of a log."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from bidshade.backtest.estimation.aggregates import REPLAY_AGGREGATES, accumulate_auctions
from bidshade.backtest.estimation.observations import ReplayedBatch


class SegmentAggregator:
    """Aggregates per category. Categories are indexed by first appearance, so all runs over a log agree."""

    def __init__(self, column: str) -> None:
        self.column = column
        self._category_indices: dict[Any, int] = {}
        self._category_type = pa.string()
        self._aggregates = np.zeros((2, 0), REPLAY_AGGREGATES)

    @property
    def categories(self) -> pa.Array:
        return pa.array(list(self._category_indices), self._category_type)

    @property
    def policy_aggregates(self) -> NDArray[Any]:
        return self._aggregates[0, : len(self._category_indices)]

    @property
    def logged_aggregates(self) -> NDArray[Any]:
        """The aggregates of the logged bids. They are zero unless `add_batch` was called with `score_logged`."""
        return self._aggregates[1, : len(self._category_indices)]

    def add_batch(self, replayed: ReplayedBatch, score_logged: bool) -> None:
        encoded = replayed.batch.get_column(self.column).dictionary_encode(null_encoding="encode")
        indices, self._category_type = self._category_indices, encoded.dictionary.type
        codes = np.array([indices.setdefault(category, len(indices)) for category in encoded.dictionary.to_pylist()])
        if len(indices) > self._aggregates.shape[1]:
            resized = np.zeros((2, 2 * len(indices)), REPLAY_AGGREGATES)
            # Without `score_logged`, the second row's pages are never written, so they use no memory.
            resized[: 1 + score_logged, : self._aggregates.shape[1]] = self._aggregates[: 1 + score_logged]
            self._aggregates = resized
        groups = codes[encoded.indices.to_numpy()]
        accumulate_auctions(self._aggregates[0], groups, *replayed.policy_scoring_inputs)
        if score_logged:
            accumulate_auctions(self._aggregates[1], groups, *replayed.logged_scoring_inputs)
