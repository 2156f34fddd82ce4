import bz2
import gzip
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bidshade.core.errors import InputError
from bidshade.logs import spool, sql
from bidshade.logs.reader import LogOptions, read_column_names, read_log, read_table
from bidshade.logs.sql import sort_by_timestamp

EXPECTED_COLUMNS = {"value": [2.4, 0.7], "market_price": [0.91, 0.0], "placement": ["007", None]}
CSV_CONTENT = "value,market_price,placement\n2.4,0.91,007\n0.7,0,\n"
JSONL_CONTENT = '{"value":2.4,"market_price":"0.91","placement":"007"}\n\n{"market_price":0,"value":0.7}'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("log.tsv", CSV_CONTENT.replace(",", "\t")),
        ("log.csv.gz", gzip.compress(CSV_CONTENT.encode(), mtime=0)),
        ("log.jsonl", JSONL_CONTENT),
        ("log.jsonl.bz2", bz2.compress(JSONL_CONTENT.encode())),
        ("it's [a]*?.csv", CSV_CONTENT),
    ],
)
def test_text_formats_yield_the_same_columns(read_file_columns, name, content):
    assert read_file_columns(content, name) == EXPECTED_COLUMNS


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch])
def test_data_frame_types_yield_the_same_columns(collect_columns, frame):
    assert collect_columns(read_log(frame(EXPECTED_COLUMNS))) == EXPECTED_COLUMNS


def test_pandas_named_index_and_mixed_type_column_are_read(collect_columns):
    frame = pd.DataFrame({"value": [1, 2], "market_price": 1, "campaign": [5, "x"], "junk": [object(), 1]})
    frame.index = pd.to_datetime([20, 10], unit="s").rename("timestamp")
    assert collect_columns(read_log(frame))["campaign"] == ["x", "5"]


def test_parquet_types_are_converted_and_nested_feature_is_rejected(tmp_path, collect_columns):
    table = {
        "value": pa.array([0.7, 4.01], pa.float32()),
        "market_price": pa.array([Decimal("1.11"), None]),
        "bid": [1.5, None],
        "won": [True, None],
        "floor": pa.nulls(2),
        "placement": [12345678901234567.0 // 1e6, float("nan")],
        "campaign": [7, None],
        "exchange": pa.array(["a", ""], pa.large_string()).dictionary_encode(),
        "extra": [[1], [2]],
    }
    pq.write_table(pa.table(table), tmp_path / "a[1].parquet")
    log = read_log(tmp_path / "a[1].parquet")
    assert collect_columns(log) == {
        "value": [0.7, 4.01], "market_price": [1.11, None], "bid": [1.5, None], "won": [1, 0],
        "floor": [0, 0], "placement": ["12345678901", None], "campaign": ["7", None], "exchange": ["a", None],
    }  # fmt: skip
    batch = next(log.batches())
    assert batch.features["exchange"].type == pa.string()
    assert batch.won.dtype == np.float64
    with pytest.raises(InputError, match="column extra"):
        read_log(tmp_path / "a[1].parquet", LogOptions(features=["extra"]))


def test_parquet_file_modified_after_reading_is_rejected(tmp_path):
    pq.write_table(pa.table(EXPECTED_COLUMNS), tmp_path / "a.parquet")
    log = read_log(tmp_path / "a.parquet")
    pq.write_table(pa.table(EXPECTED_COLUMNS)[:1], tmp_path / "a.parquet")
    with pytest.raises(InputError, match="changed while"):
        list(log.batches())


def test_json_numeric_ids_and_keys_first_seen_on_last_line_are_read(read_file_columns):
    lines = '{"value":1,"market_price":1,"placement":12.0}\n' * 3
    columns = read_file_columns(lines + '{"value":1,"market_price":1,"placement":"1.0","floor":0.5}', "a.jsonl")
    assert (columns["placement"], columns["floor"]) == (["12", "12", "12", "1.0"], [0, 0, 0, 0.5])


def test_timestamp_ties_keep_file_order_then_row_order(write_file, collect_columns):
    first = write_file("timestamp,value,market_price\n20,1,1\n10,2,1\n20,3,1\n", "b.csv")
    second = write_file("market_price,value,timestamp\n1,4,10\n1,5,20\n", "a.csv")
    log = read_log([first, second])
    assert collect_columns(log)["value"] == [2, 4, 1, 3, 5]
    assert (log.rows, log.span, log.name) == (5, (10, 20), "b.csv and 1 more")
    assert [len(batch) for batch in log.batches(2)] == [2, 2, 1]


@pytest.mark.parametrize("distinct_count", [2, 30, 10**6])
def test_sorting_on_disk_is_stable_and_leaves_no_file(monkeypatch, tmp_path, collect_columns, distinct_count):
    monkeypatch.setattr(sql, "CHUNK_ROWS", 300)
    monkeypatch.setattr(spool, "_IN_MEMORY_BYTES", 100)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    times = np.random.default_rng(0).integers(0, distinct_count, 2000)
    log = read_log(pa.table({"timestamp": times, "value": np.arange(2000), "market_price": np.arange(2000)}))
    with ThreadPoolExecutor(3) as executor:
        for columns in executor.map(lambda size: collect_columns(log, size), [7, 100, 5000]):
            assert columns["value"] == np.argsort(times, kind="stable").tolist()
    assert not list(tmp_path.iterdir())


def test_sorting_raises_the_original_input_error():
    def generate_batches():
        yield pa.record_batch({"timestamp": [2.0, 1.0]})
        raise InputError("a.parquet changed while it was being read")

    with pytest.raises(InputError, match=r"^a\.parquet changed while it was being read$"):
        sort_by_timestamp(generate_batches)


def test_sorting_is_stable_when_it_exceeds_the_memory_limit(monkeypatch, tmp_path):
    monkeypatch.setattr(sql, "_BASE_MEMORY_BYTES", 40_000_000)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    timestamps = np.random.default_rng(0).integers(30, size=2_000_000).astype(float)
    row_indexes = np.arange(len(timestamps))
    table = pa.table({"timestamp": timestamps, "index": row_indexes, "INDEX": row_indexes})
    sorted_table = pa.Table.from_batches(sort_by_timestamp(lambda: table.to_batches(100_000)))
    assert np.array_equal(sorted_table["INDEX"], np.argsort(timestamps, kind="stable"))
    assert not list(tmp_path.iterdir())


def test_sorting_memory_limit_grows_with_row_width(monkeypatch):
    monkeypatch.setattr(sql, "_BASE_MEMORY_BYTES", 20_000_000)
    timestamps = np.random.default_rng(0).random(400_000)
    table = pa.table({"timestamp": timestamps, "domain": pa.repeat("x" * 400, len(timestamps))})
    assert sum(map(len, sort_by_timestamp(lambda: table.to_batches(100_000)))) == len(timestamps)


@pytest.mark.parametrize("layout", ["last_batches", "every_batch"])
def test_sorting_succeeds_when_wide_rows_exceed_the_initial_memory_limit(monkeypatch, layout):
    monkeypatch.setattr(sql, "_BASE_MEMORY_BYTES", 20_000_000)
    row_indexes = np.arange(500_000)
    is_wide = row_indexes >= 400_000 if layout == "last_batches" else row_indexes % 5 == 0
    # Sorting moves all wide rows to the start.
    timestamps = np.random.default_rng(0).random(len(row_indexes)) + ~is_wide
    domains = pa.array(["x", "x" * 1000]).take(is_wide.astype(int))
    table = pa.table({"timestamp": timestamps, "index": row_indexes, "domain": domains})
    sorted_table = pa.Table.from_batches(sort_by_timestamp(lambda: table.to_batches(100_000)))
    assert np.array_equal(sorted_table["index"], np.argsort(timestamps, kind="stable"))


def test_spill_directory_is_private_and_has_bidshade_prefix(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    directories = []

    def generate_batches():
        yield pa.record_batch({"timestamp": [2.0, 1.0]})
        directories.extend((path.name[:9], stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.iterdir())

    sort_by_timestamp(generate_batches)
    assert directories == [("bidshade-", 0o700)]


def test_mapped_and_normalized_headers_match_columns_and_features(read_file_columns):
    content = 'bid,"the ""price""",Device Type,Ad Slot,other\n2,1,phone,x,y\n'
    columns = read_file_columns(content, columns={"value": "bid", "market_price": 'the "price"'}, features=["ad_slot"])
    assert columns == {"value": [2], "market_price": [1], "device_type": ["phone"], "ad_slot": ["x"]}


@pytest.mark.parametrize("feature", ["market_price", "Won", "click", "bid", "paid"])
def test_outcome_column_is_rejected_as_feature(read_file_columns, feature):
    with pytest.raises(InputError, match="outcome"):
        read_file_columns("value,paid,won\n1,1,1\n", columns={"market_price": "paid"}, features=[feature])


def test_market_price_may_be_empty_if_log_has_bid_and_won(read_file_columns):
    columns = read_file_columns("value,market_price,bid,won,floor\n2,,1,no,\n2,1,1.5,TRUE,0.1\n2,,,,\n")
    assert columns == {
        "value": [2, 2, 2], "market_price": [None, 1, None], "bid": [1, 1.5, None], "won": [0, 1, 0],
        "floor": [0, 0.1, 0],
    }  # fmt: skip


@pytest.mark.parametrize(("price", "is_price_paid"), [(1.5, True), (1.2, False)])
def test_market_price_equal_to_bid_is_classified_as_price_paid(price, is_price_paid):
    frame = {"value": [2, 2], "bid": [1.5, 1.0], "won": [1, 0], "market_price": [price, 3]}
    assert bool(read_log(pa.table(frame)).outcomes.price_paid_exchanges) is is_price_paid


def test_value_column_is_optional_when_not_required(write_file):
    path = write_file("exchange,click,market_price\nadx1,yes,0.5\n")
    log = read_log(path, require=("exchange", "click", "market_price"))
    assert log.columns == read_column_names(path) == {"exchange", "click", "market_price"}
    assert (log.features, log.span) == (("exchange",), None)


@pytest.mark.parametrize(
    "content",
    [
        "exchange,ctr,cpm\n01,0.0007,0.695\n",
        "Exchange;CTR;CPM\n01;0,07 %;0,695 €\nTotal;0,07 %;0,695 €\n",
        "exchange,CTR (%),cpm\n01,0.07,$0.695\n",
    ],
)
def test_read_table_parses_percentages_and_currency_symbols(write_file, content):
    table = read_table(write_file(content), numeric_columns=("ctr", "cpm"), text_columns=("exchange",))
    assert table.columns == {"ctr": [0.0007], "cpm": [0.695], "exchange": ["01"]}
