import numpy as np
import pytest

from bidshade.feedback.delays import DELAY_HISTOGRAM, get_delay_class, get_timeout, record_delay


def create_histogram(delays=(), times=None):
    histogram = np.zeros(1, DELAY_HISTOGRAM).view(np.recarray)[0]
    record_delays(histogram, delays, np.zeros(len(delays)) if times is None else times)
    return histogram


def record_delays(histogram, delays, times):
    for delay, time in zip(delays, times, strict=True):
        record_delay(histogram, delay, time)


@pytest.mark.parametrize("seed", range(5))
def test_measured_delay_is_maximum_of_quantile_class(seed):
    delays = np.random.default_rng(seed).lognormal(3, 1, 1_024).astype(np.float32)
    quantile_class = get_delay_class(np.sort(delays)[-21])  # the 98th percentile: 20 of 1,024 samples exceed it
    expected = max(delay for delay in delays if get_delay_class(delay) == quantile_class)
    assert create_histogram(delays).measured_delay == expected


def test_constant_delay_is_exact_and_small_sample_widens_timeout():
    small_sample, large_sample = create_histogram([600.0] * 3), create_histogram([600.0] * 200)
    assert small_sample.measured_delay == large_sample.measured_delay == 600
    assert 720 < get_timeout(large_sample) < 740 and get_timeout(small_sample) > 1_300


def test_single_outlier_does_not_change_measured_delay():
    assert create_histogram([2.0] * 100 + [86_400.0]).measured_delay == 2


def test_batched_notices_are_measured_by_longest_delays():
    delays = np.linspace(3_600, 0, 5_000)
    histogram = create_histogram(np.tile(delays, 2), np.repeat([3_600, 7_200], 5_000) + np.tile(delays[::-1] / 1e3, 2))
    assert histogram.measured_delay > 3_400


def test_backlog_delays_decay():
    histogram = create_histogram(np.linspace(3_600, 1, 2_000))
    record_delays(histogram, np.ones(1_500), np.arange(1_500))
    assert histogram.measured_delay == 1
