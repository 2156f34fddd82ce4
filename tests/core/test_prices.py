import math
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bidshade import InputError
from bidshade.core.prices import (
    compute_matching_ticks,
    create_tick,
    is_valid_price,
    round_down_to_ticks,
    round_up_to_ticks,
    ticks_to_price,
)

TICKS = st.sampled_from(["0.01", "0.03", "0.0001", "0.000007", "0.125", "1", "1.5", "250"])


@given(TICKS, st.integers(1, 10**9))
def test_tick_multiple_equals_decimal_literal(tick_size, ticks):
    tick, price = create_tick(float(tick_size)), float(Decimal(tick_size) * ticks)
    assert ticks_to_price(tick, ticks) == price
    assert round_down_to_ticks(tick, price) == round_up_to_ticks(tick, price) == ticks
    assert compute_matching_ticks(tick, price) == ticks
    assert round_down_to_ticks(tick, math.nextafter(price, 0)) == ticks - 1
    assert round_up_to_ticks(tick, math.nextafter(price, math.inf)) == ticks + 1


@given(TICKS, st.floats(0, 1e6))
def test_rounding_brackets_price_between_adjacent_ticks(tick_size, price):
    tick = create_tick(float(tick_size))
    lower_ticks, upper_ticks = round_down_to_ticks(tick, price), round_up_to_ticks(tick, price)
    assert ticks_to_price(tick, lower_ticks) <= price < ticks_to_price(tick, lower_ticks + 1)
    assert ticks_to_price(tick, upper_ticks - 1) < price <= ticks_to_price(tick, upper_ticks)


def test_matching_ticks_tolerates_float_error_and_is_at_least_one():
    assert [compute_matching_ticks(create_tick(0.01), price) for price in (0.1 + 0.2, 0.301, 0)] == [30, 31, 1]


def test_create_tick_removes_float_error():
    assert create_tick(0.01 * 0.01) == create_tick(0.0001)
    assert create_tick(np.float32(0.01)) == create_tick(0.01)


def test_is_valid_price_rejects_negative_non_finite_and_oversized_prices():
    prices = np.array([0, 2.4, -0.01, math.nan, math.inf, 1e11])
    assert is_valid_price(create_tick(0.01), prices).tolist() == [True, True, False, False, False, False]


@pytest.mark.parametrize("tick", [0, -1, math.nan, math.inf, "0.01", True, None])
def test_invalid_tick_is_rejected(tick):
    with pytest.raises(InputError, match="tick"):
        create_tick(tick)
