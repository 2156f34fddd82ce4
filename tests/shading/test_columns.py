"""Batch calls accept the column types of data frames, and parse them as single calls do."""

from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pytest
from shading.markets import get_model_state

from bidshade import InputError, Shader
from bidshade.shading.runtime.runner import get_runner


@pytest.mark.parametrize(
    "categories",
    [
        [None, None],
        pl.Series([None, None]),
        ["a", pd.NA],
        pd.array([7, None], "Int64"),
        np.array([0.1, np.nan], np.float32),
        [b"a", "a"],
    ],
)
def test_batch_categories_match_single_calls(categories):
    single, batch = Shader(), Shader()
    for bid in [single.bid(2.0, category, features={"domain": category}) for category in categories]:
        single.observe(bid, True)
    batch.observe_many(batch.bid_many([2.0, 2.0], categories, features={"domain": categories}), True)
    assert get_model_state(batch) == get_model_state(single)


def test_frame_accepts_missing_timestamps_and_single_feature_name():
    frame = pd.DataFrame({"value": [1.0, 2.0], "timestamp": ["1970-01-02", None], "team": ["a", "b"]})
    auctions = get_runner(Shader()).prepare_auctions(frame.convert_dtypes(), features="team")
    np.testing.assert_array_equal(auctions.rows["time"], [86_400, np.nan])
    assert auctions.keys.shape == (2, 3)


def test_scalar_category_is_broadcast():
    from_scalar, from_column = (
        get_runner(Shader()).prepare_auctions([1.0, 2.0], day) for day in (date(2024, 5, 1), ["2024-05-01"] * 2)
    )
    assert (from_scalar.keys == from_column.keys).all()


@pytest.mark.parametrize("categories", [[[1], [2]], ["\ud800", "a"], iter("ab")])
def test_invalid_category_column_is_rejected(categories):
    with pytest.raises(InputError):
        Shader().bid_many([1.0, 2.0], categories)


def test_missing_won_value_is_rejected():
    shader = Shader()
    with pytest.raises(InputError, match="index 1: won"):
        shader.observe_many(shader.bid_many([1.0, 2.0]), pd.array([True, None]))
