import numpy as np
import pytest
from scipy import stats

from bidshade import InputError
from bidshade.core import rng

# The kernels run as plain Python here, where their intended 64-bit wraparound causes a warning.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")


def draw_samples(function, *parameters, count=20_000):
    state = rng.create_random_state(0)
    return np.array([function(state, *parameters) for _ in range(count)])


@pytest.mark.parametrize(
    ("function", "parameters", "distribution"),
    [
        (rng.draw_uniform, (), stats.uniform),
        (rng.draw_normal, (), stats.norm),
        *((rng.draw_gamma, (shape,), stats.gamma(shape)) for shape in (0.2, 1.0, 300.0)),
        *((rng.draw_beta, pair, stats.beta(*pair)) for pair in [(1.0, 1.0), (0.5, 3.0), (900.0, 40.0)]),
    ],
)
def test_samples_match_distribution(function, parameters, distribution):
    assert stats.kstest(draw_samples(function, *parameters, count=8_000), distribution.cdf).pvalue > 1e-3


def test_normal_tail_frequencies_match_distribution():
    edges = np.array([-np.inf, -3.45, -2.5, 0, 2.5, 3.45, np.inf])
    counts, _ = np.histogram(draw_samples(rng.draw_normal, count=100_000), edges)
    assert stats.chisquare(counts, np.diff(stats.norm.cdf(edges)) * 100_000).pvalue > 1e-3


def test_draw_index_is_uniform():
    counts = np.bincount(draw_samples(rng.draw_index, 7))
    assert len(counts) == 7 and stats.chisquare(counts).pvalue > 1e-3


def test_draw_uint64_matches_splitmix64_reference():
    assert rng.draw_uint64(np.zeros(1, np.uint64)) == 0xE220A8397B1DCDAF


def test_state_is_reproducible_only_with_seed():
    assert rng.create_random_state(3) == rng.create_random_state(3) != rng.create_random_state(4)
    assert rng.create_random_state(None) != rng.create_random_state(None)


@pytest.mark.parametrize("seed", [-1, 0.5, "1"])
def test_invalid_seed_is_rejected(seed):
    with pytest.raises(InputError, match="seed"):
        rng.create_random_state(seed)
