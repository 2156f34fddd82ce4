"""The price grid of the win curves: every tick below 100, then about 100 prices per decade.

Competitors' bids cluster at and just above round numbers, so the grid includes those prices.
Cell i has the price GRID_TICKS[i].
"""

import numpy as np

from bidshade.core.jit import kernel

_EVEN_STEP_TICKS = np.r_[100:200:2, 200:400:10, 400:600:20, 600:1000:50]
_DECADE_TICKS = np.union1d(
    _EVEN_STEP_TICKS, [101, 125, 151, 175, 201, 205, 215, 225, 301, 450, 501, 620, 680, 720, 780]
)
_DECADE_INDEXES = np.searchsorted(_DECADE_TICKS, np.arange(1000), side="right") - 1

GRID_TICKS = np.concatenate([np.arange(100), *(_DECADE_TICKS * 10**power for power in range(12))])
GRID_PRICES = GRID_TICKS.astype(np.float32)
LOG_PRICES = np.log(np.maximum(GRID_TICKS, 1)).astype(np.float32)
LOG_CELL_WIDTHS = np.diff(LOG_PRICES, append=LOG_PRICES[-1])


@kernel
def ticks_to_cell(ticks: int) -> int:
    """Return the index of the highest grid price that is <= `ticks`."""
    if ticks < 100:
        return ticks
    decade_start_cell = 100
    while ticks >= 1000:
        ticks //= 10
        decade_start_cell += len(_DECADE_TICKS)
    return decade_start_cell + _DECADE_INDEXES[ticks]
