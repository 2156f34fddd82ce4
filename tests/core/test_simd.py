import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from bidshade.core.simd import (
    LANE_COUNT,
    absolute,
    broadcast,
    load_vector,
    maximum,
    minimum,
    reduce_max,
    sqrt,
    store_vector,
    where,
)

VECTORS = arrays(np.float32, LANE_COUNT, elements=st.floats(-1e6, 1e6, width=32))


@numba.njit
def apply_operations(first, second, out):
    a, b = load_vector(first, 0), load_vector(second, 0)
    results = (
        a + b, a - b, a * b, a / b, a < b, 2 - a, a * 0.5, 0.5 * a < b, maximum(a, b), minimum(a, 3),
        sqrt(absolute(a)), where(a, b, 7.0), broadcast(reduce_max(a)),
    )  # fmt: skip
    for index in range(len(results)):
        store_vector(out, index * LANE_COUNT, results[index])


@numba.njit
def copy_vector(array, source, target):
    store_vector(array, target, load_vector(array, source))


@given(VECTORS, VECTORS)
def test_vector_operations_match_numpy(a, b):
    with np.errstate(all="ignore"):
        expected = [
            a + b, a - b, a * b, a / b, a < b, 2 - a, a * 0.5, 0.5 * a < b, np.maximum(a, b),
            np.minimum(a, 3), np.sqrt(np.abs(a)), np.where(a, b, 7), np.full(LANE_COUNT, a.max()),
        ]  # fmt: skip
    out = np.empty((len(expected), LANE_COUNT), np.float32)
    apply_operations(a, b, out)
    np.testing.assert_array_equal(out, expected)


def test_unaligned_copy_writes_only_target_elements():
    array = np.arange(40, dtype=np.float32)
    copy_vector(array, 1, 19)
    assert array.tolist() == [*range(19), *range(1, 17), *range(35, 40)]


@pytest.mark.parametrize("array", [np.zeros(32), np.zeros(64, np.float32)[::2]])
def test_non_contiguous_or_non_float32_array_is_rejected(array):
    with pytest.raises(TypeError, match="contiguous float32"):
        copy_vector(array, 0, 0)
