"""The win curves that a shader predicts at the end of a replay, and the actual ones on its last auctions."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bidshade.backtest.estimation.observations import ReplayedBatch
from bidshade.shading.auctions import PreparedAuctions
from bidshade.shading.explanation import enforce_monotonicity
from bidshade.shading.inputs import compute_key_matrix
from bidshade.shading.runtime.runner import get_runner
from bidshade.shading.shader import Shader

_MAX_SAMPLE_SIZE, _PRICE_POINT_COUNT, _MAX_PLACEMENT_COUNT, _MIN_SAMPLE_SIZE = 2_000, 80, 3, 30


@dataclass(frozen=True)
class ReplayWinCurve:
    """The fraction of sampled auctions won at each price. A price above an auction's value is capped at the value."""

    placement: str | None  # None for all placements
    auction_count: int
    prices: NDArray[np.float64]
    predicted_win_rates: NDArray[np.float64]
    actual_win_rates: NDArray[np.float64] | None  # None where the log lacks prices


class RecentAuctions:
    """Keeps the last two batches of a replay, since the last one alone may be short."""

    def __init__(self) -> None:
        self._batches: deque[PreparedAuctions] = deque(maxlen=2)

    def add_batch(self, replayed: ReplayedBatch) -> None:
        self._batches.append(replayed.auctions)

    def compute_win_curves(self, shader: Shader, placements: Sequence[str], priced: bool) -> tuple[ReplayWinCurve, ...]:
        """Return the overall curve and those of the first `placements`. `priced` says that every row has a price."""
        if shader.definition.predict_win_probability is None:
            return ()
        recent = PreparedAuctions.concatenate(self._batches)
        names = list(placements[:_MAX_PLACEMENT_COUNT])
        samples: dict[str | None, PreparedAuctions] = {None: recent}
        for name, key in zip(names, compute_key_matrix(names, {}, len(names))[:, 0], strict=True):
            samples[name] = recent[recent.keys[:, 0] == key]
        return tuple(
            _compute_win_curve(shader, name, sample[-_MAX_SAMPLE_SIZE:], priced)
            for name, sample in samples.items()
            if name is None or len(sample) >= _MIN_SAMPLE_SIZE
        )


def _compute_win_curve(shader: Shader, placement: str | None, sample: PreparedAuctions, priced: bool) -> ReplayWinCurve:
    rows = sample.rows
    max_ticks = np.quantile(rows["value"], 0.9) / shader.tick
    prices = (np.unique(np.linspace(0, max_ticks, _PRICE_POINT_COUNT).round()) * shader.tick).round(12)
    predicted = get_runner(shader).predict_win_probabilities(sample, np.tile(prices, (len(rows), 1))).mean(axis=0)
    anchor_index = min(int(np.searchsorted(prices, np.median(rows["price"]))), len(prices) - 1)
    predicted = enforce_monotonicity(predicted, anchor_index)
    actual = (np.minimum(prices, rows["value"][:, None]) >= rows["price_to_beat"][:, None]).mean(axis=0)
    return ReplayWinCurve(placement, len(rows), prices, predicted, actual if priced else None)
