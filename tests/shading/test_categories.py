"""Categories are normalized identically in logs and live calls, and arguments of the wrong type are rejected."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from bidshade import Budget, InputError, Shader, read_log
from bidshade.logs.options import LogOptions
from bidshade.logs.writer import write_table
from bidshade.shading.runtime.runner import get_runner

CATEGORY_FORMATS = [
    (0.00001, "0.00001"), (1e-7, "0.0000001"), (np.float32(0.1), "0.1"), (7.0, "7"), (1e22, "1" + "0" * 22),
    (Decimal("7.0"), "7"), (Decimal("7.50"), "7.5"), (Decimal("700"), "700"), (True, "true"), (-3, "-3"),
]  # fmt: skip


@pytest.mark.parametrize(("category", "text"), CATEGORY_FORMATS)
def test_category_is_normalized_equally_in_logs_batches_and_single_calls(category, text, tmp_path):
    table = pa.table({"value": [2.0], "market_price": [1.0], "placement": [category]})
    sources = [table, tmp_path / "log.parquet", tmp_path / "log.jsonl"]
    for path in sources[1:]:
        write_table(path, table.to_batches())
    for source in sources[:2] if isinstance(category, np.float32) else sources:
        assert next(read_log(source).batches()).placement.to_pylist() == [text]
    assert Shader().bid(2.0, category).placement == text
    prepare = get_runner(Shader()).prepare_auctions
    assert prepare(table).keys == prepare([2.0], [category]).keys == prepare([2.0], text).keys


@pytest.mark.parametrize(
    "call",
    [
        lambda shader: shader.observe(None, True),
        lambda shader: shader.observe({"price": 1.0}, True),
        lambda shader: shader.observe_many(None, [True]),
        lambda shader: shader.explain(None),
        lambda shader: shader.bid(2.0, placement={"id": 7}),
        lambda shader: shader.bid(2.0, features={"size": [300, 250]}),
        lambda shader: shader.bid(2.0, campaign=["spring"]),
        lambda shader: shader.bid_many([2.0], placement={"id": 7}),
        lambda shader: shader.bid_many([2.0, 2.0], features={"size": ["a", [300, 250]]}),
    ],
)
def test_non_bid_or_non_scalar_category_is_rejected(call):
    with pytest.raises(InputError):
        call(Shader())


def test_budgeted_auctions_are_rejected_by_shader_without_budgets():
    budgeted, plain = Shader(budgets={"spring": Budget(1.0)}), Shader()
    assert not {"run", "prepare", "learn", "chances", "arrays"} & {*dir(plain)}
    with pytest.raises(InputError, match="other budgets"):
        get_runner(plain).run_batch(get_runner(budgeted).prepare_auctions([2.0], campaign="spring"), 0, 0)
    assert not plain.observe_context(budgeted.bid(2.0, campaign="spring").context, 1.0, True, 0.5)


@pytest.mark.parametrize("column", [[1], ["first-price"]])
def test_auction_argument_overrides_frame_column(column):
    frame = pa.table({"value": [2.0], "auction": column})
    assert Shader().bid_many(frame, auction="second-price").prices == [2.0]


@pytest.mark.parametrize("category", [0.00001, 1.25e-7, 7.0, -12.0, Decimal("7.0"), True, False])
def test_category_from_pandas_csv_hashes_like_live_value(category, tmp_path):
    pd.DataFrame({"value": 2.0, "market_price": 1.0, "placement": [category], "os": [category]}).to_csv(
        tmp_path / "a.csv"
    )
    batch = next(read_log(tmp_path / "a.csv", LogOptions(features=["os"])).batches())
    prepare = get_runner(Shader()).prepare_auctions
    logged, live = (
        prepare([2.0], batch.placement, features=batch.features),
        prepare([2.0], category, features={"os": category}),
    )
    assert logged.keys.tolist() == live.keys.tolist()


def test_distinct_strings_have_distinct_keys():
    categories = ["7", "007", "7.00", "1.7.0", "1.7", "1.10", "1.1", "TRUE", "true", "a.0", "a", "12e-05", "0.00012"]
    assert len(set(get_runner(Shader()).prepare_auctions([2.0] * len(categories), categories).keys[:, 0])) == len(
        categories
    )
