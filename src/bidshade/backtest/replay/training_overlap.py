"""Detect whether a model was trained on part of a log, with a bottom-k sketch of hashes of consecutive rows."""

import numpy as np
from numpy.typing import NDArray

from bidshade.logs.batch import AuctionBatch
from bidshade.logs.log import Log
from bidshade.shading.shader import Shader

_SHINGLE_ROW_COUNT, _SKETCH_SIZE = 8, 256
MAX_MODEL_HASH_COUNT = 4 * _SKETCH_SIZE  # a model keeps the sketches of its last four logs


def _hash_shingles(batch: AuctionBatch) -> NDArray[np.uint64]:
    """Hash each run of _SHINGLE_ROW_COUNT rows. A hash does not depend on the file format or the run's position."""
    row_hashes = np.zeros(len(batch), np.uint64)
    for column in (batch.value, batch.market_price, batch.bid):
        if column is not None:
            row_hashes = row_hashes * np.uint64(1_000_003) + np.nan_to_num(column * 1e6).round().astype(np.uint64)
    hashes = np.zeros(max(len(batch) - _SHINGLE_ROW_COUNT + 1, 0), np.uint64)
    for offset in range(_SHINGLE_ROW_COUNT):
        hashes = (hashes ^ hashes >> np.uint64(29) ^ row_hashes[offset : offset + len(hashes)]) * np.uint64(
            0x9E3779B97F4A7C15
        )
    return hashes >> np.uint64(11)  # 53 bits, which a JSON number represents exactly


def update_sketch(sketch: list[int], batch: AuctionBatch) -> list[int]:
    """Return the _SKETCH_SIZE smallest hashes of `sketch` and `batch`, which are a uniform sample."""
    hashes = _hash_shingles(batch)
    hashes = hashes[hashes < sketch[-1]] if len(sketch) == _SKETCH_SIZE else hashes
    return sorted({*sketch, *np.unique(hashes)[:_SKETCH_SIZE].tolist()})[:_SKETCH_SIZE]


def has_training_overlap(model: Shader, log: Log) -> bool:
    """Return whether any hash in `model.trained_on` occurs in `log`."""
    model_hashes = np.array(model.trained_on, np.uint64)
    return bool(len(model_hashes)) and any(
        np.isin(hashes[hashes <= model_hashes.max()], model_hashes).any()
        for hashes in map(_hash_shingles, log.batches())
    )
