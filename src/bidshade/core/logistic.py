"""The logistic function used by the win probability models."""

import math

from bidshade.core.jit import kernel

_MAX_LOG_ODDS = 30.0  # keeps the result strictly between 0 and 1, and `exp` finite


@kernel
def sigmoid(log_odds: float) -> float:
    return 1.0 / (1.0 + math.exp(-min(max(log_odds, -_MAX_LOG_ODDS), _MAX_LOG_ODDS)))
