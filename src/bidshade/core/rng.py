"""A SplitMix64 generator and distributions for kernels. The state is one uint64 in an array, saved with the model."""

import math

import numpy as np
from numpy.typing import NDArray

from bidshade.core.jit import kernel
from bidshade.core.validation import validate_integer

RandomState = NDArray[np.uint64]

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's increment: 2**64 divided by the golden ratio

# Marsaglia and Tsang's ziggurat constants for 128 layers.
_ZIGGURAT_LAYER_COUNT = 128
_TAIL_START = 3.442619855899
_LAYER_AREA = 9.91256303526217e-3


def _compute_layer_edges() -> NDArray[np.float64]:
    edges = [_LAYER_AREA / math.exp(-0.5 * _TAIL_START**2), _TAIL_START]
    while len(edges) < _ZIGGURAT_LAYER_COUNT:
        edges.append(math.sqrt(-2 * math.log(_LAYER_AREA / edges[-1] + math.exp(-0.5 * edges[-1] ** 2))))
    return np.array([*edges, 0.0])


_LAYER_EDGES = _compute_layer_edges()
_LAYER_HEIGHTS = np.exp(-0.5 * _LAYER_EDGES**2)


def create_random_state(seed: int | None) -> RandomState:
    """Return a new generator state. With `seed=None`, the seed comes from the operating system."""
    seed = None if seed is None else validate_integer(seed, "seed", 0)
    return np.random.SeedSequence(seed).generate_state(1, np.uint64)  # type: ignore[return-value]


@kernel
def splitmix64_mix(word: np.uint64) -> np.uint64:
    """Apply SplitMix64's finalizer, in which every input bit affects every output bit."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@kernel
def draw_uint64(state: RandomState) -> np.uint64:
    state[0] += GOLDEN_GAMMA
    return splitmix64_mix(state[0])


@kernel
def draw_uniform(state: RandomState) -> float:
    """Draw uniformly from the open interval (0, 1), with 52 random bits."""
    return (np.int64(draw_uint64(state) >> np.uint64(12)) + 0.5) * 2.0**-52


@kernel
def draw_index(state: RandomState, count: int) -> int:
    """Draw an integer uniformly from 0 to `count` - 1."""
    return int(draw_uniform(state) * count)


@kernel
def draw_normal(state: RandomState) -> float:
    """Draw from the standard normal distribution, by Marsaglia and Tsang's ziggurat method."""
    while True:
        bits = np.int64(draw_uint64(state))
        layer = bits & (_ZIGGURAT_LAYER_COUNT - 1)
        x = (bits >> 11) * 2.0**-52 * _LAYER_EDGES[layer]
        if abs(x) < _LAYER_EDGES[layer + 1]:
            return x
        if layer == 0:
            while True:
                tail_offset = -math.log(draw_uniform(state)) / _TAIL_START
                if -2 * math.log(draw_uniform(state)) > tail_offset * tail_offset:
                    return math.copysign(_TAIL_START + tail_offset, x)
        height = _LAYER_HEIGHTS[layer]
        if height + draw_uniform(state) * (_LAYER_HEIGHTS[layer + 1] - height) < math.exp(-0.5 * x * x):
            return x


@kernel
def draw_gamma(state: RandomState, shape: float) -> float:
    """Draw from Gamma(`shape`, 1), by Marsaglia and Tsang's squeeze method. d, c, x, u and 0.0331 are the paper's."""
    boost = 1.0
    if shape < 1.0:
        boost = draw_uniform(state) ** (1.0 / shape)
        shape += 1.0
    d = shape - 1.0 / 3.0
    c = 1.0 / math.sqrt(9.0 * d)
    while True:
        x = draw_normal(state)
        root = 1.0 + c * x
        if root > 0.0:
            cube, u = root * root * root, draw_uniform(state)
            if u < 1.0 - 0.0331 * (x * x) * (x * x) or math.log(u) < 0.5 * x * x + d * (1.0 - cube + math.log(cube)):
                return d * cube * boost


@kernel
def draw_beta(state: RandomState, a: float, b: float) -> float:
    """Draw from Beta(`a`, `b`), as a ratio of gamma draws."""
    if a == 1.0 and b == 1.0:
        return draw_uniform(state)
    x = draw_gamma(state, a)
    return x / (x + draw_gamma(state, b))
