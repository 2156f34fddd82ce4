"""A decaying histogram of notice delays, and the timeout derived from it."""

from typing import Any

import numpy as np

from bidshade.core.jit import kernel

# The upper bound of each delay class, from 1 to just over a day in seconds. Bid ids store a class index.
DELAY_CLASS_BOUNDS = (0.0, *(2 ** (0.55 * (index - 1)) for index in range(1, 32)))
_CLASS_COUNT = len(DELAY_CLASS_BOUNDS)
DELAY_QUANTILE = 0.98
# At MAX_SAMPLE_COUNT, counts are rescaled to sum to DECAYED_SAMPLE_COUNT, so a past backlog soon loses its weight.
MAX_SAMPLE_COUNT, DECAYED_SAMPLE_COUNT = 250.0, 50.0
# The minimum time between decays, as a fraction of the measured delay, so that no decay splits a batch of notices.
MIN_DECAY_INTERVAL = 0.125
# A delay below the quantile moves it slowly, so such samples recompute it only at this interval.
_QUANTILE_REFRESH_SAMPLES = 16
_TIMEOUT_FACTOR = 1.2  # a round safety margin on the measured delay

DELAY_HISTOGRAM = np.dtype(
    [
        ("counts", "f4", _CLASS_COUNT),
        ("max_delays", "f4", _CLASS_COUNT),  # the longest delay seen in each class
        ("sample_count", "f8"),
        ("measured_delay", "f8"),  # the longest delay in the class that holds DELAY_QUANTILE
        ("decay_time", "f8"),  # when a decay was last considered
    ]
)


@kernel
def get_delay_class(delay: float) -> int:
    """Return the index of the first class whose bound is at least `delay`, or of the last class."""
    index = 0
    while index < _CLASS_COUNT - 1 and DELAY_CLASS_BOUNDS[index] < delay:
        index += 1
    return index


@kernel
def record_delay(histogram: Any, delay: float, now: float) -> None:
    """Add one sample to a DELAY_HISTOGRAM. `delay` and `now` share a unit: seconds, or a count of bids."""
    counts, index = histogram.counts, get_delay_class(delay)
    if abs(now - histogram.decay_time) > MIN_DECAY_INTERVAL * histogram.measured_delay:
        histogram.decay_time = now
        if histogram.sample_count >= MAX_SAMPLE_COUNT:
            for class_index in range(_CLASS_COUNT):
                counts[class_index] *= DECAYED_SAMPLE_COUNT / histogram.sample_count
            histogram.sample_count = DECAYED_SAMPLE_COUNT
    counts[index] += 1
    histogram.sample_count += 1
    histogram.max_delays[index] = max(histogram.max_delays[index], delay)
    if delay > histogram.measured_delay or int(histogram.sample_count) % _QUANTILE_REFRESH_SAMPLES == 0:
        index, tail_count = _CLASS_COUNT - 1, counts[_CLASS_COUNT - 1]
        while index and tail_count <= (1 - DELAY_QUANTILE) * histogram.sample_count:
            index -= 1
            tail_count += counts[index]
        histogram.measured_delay = histogram.max_delays[index]


@kernel
def get_timeout(histogram: Any, prior_margin: float = 4.0) -> float:
    """Return the age after which a bid is no longer expected to get a notice, in the histogram's unit.

    `prior_margin`, in multiples of the measured delay, widens the timeout while there are few samples. A caller
    with its own prior passes 0.
    """
    return (_TIMEOUT_FACTOR + prior_margin / (histogram.sample_count + 1.0)) * histogram.measured_delay + 1.0


@kernel
def get_late_fraction(histogram: Any, age: float) -> float:
    """Return an upper estimate of the fraction of notices whose delay exceeds `age`."""
    late_count = 1.0
    for index in range(get_delay_class(age), _CLASS_COUNT):
        late_count += histogram.counts[index] * (histogram.max_delays[index] > age)
    return late_count / (histogram.sample_count + 1.0)
