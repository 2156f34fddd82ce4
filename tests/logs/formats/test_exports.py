"""Tests of the files, directories and queries that data warehouses and ad platforms export."""

import gzip
import json
import re
from datetime import datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from command_line import run_command, run_json_command
from doc_examples import REPOSITORY_ROOT

import bidshade
from bidshade import InputError
from bidshade.logs.formats import columnar
from bidshade.logs.reader import LogOptions, read_log
from bidshade.logs.writer import write_table

HEADER = "value,market_price\n"


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_files(**files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())


def get_column_values(log, name):
    return [cell for batch in log.batches() for cell in batch.get_column(name).to_pylist()]


def read_log_from_text(text, name="log.csv", **options):
    write_files(**{name: text})
    return read_log(name, LogOptions(**options))


def test_directory_with_markers_and_mixed_schemas_is_read_as_one_log():
    write_files(**{
        "out/_SUCCESS": "", "out/.part-1.crc": "x", "out/_temporary/0/part-9.csv": HEADER + "9,1\n",
        "out/query.csv.metadata": "\0\1", "out/query-manifest.csv": "s3://a\n", "out/dt_$folder$": "",
        "out/exchange=a%20b/part-10.csv": HEADER + "3,1\n", "out/exchange=a%20b/part-3.csv": HEADER,
        "out/exchange=a%20b/part-2.csv": "Market Price;floor;Value\n1;0.5;2\n", "out/exchange=a%20b/part-4.csv.gz": "",
        "out/exchange=c/part-0.json": '{"value": 4, "market_price": 1}\n',
        "out/exchange=__HIVE_DEFAULT_PARTITION__/000000_0": HEADER + "1,1\n",
    })  # fmt: skip
    log = read_log("out")
    assert get_column_values(log, "value") == [1, 2, 3, 4] and get_column_values(log, "floor") == [0, 0.5, 0, 0]
    assert get_column_values(log, "exchange") == [None, "a b", "a b", "c"]
    write_files(**{"out/exchange=c/part-1.csv": HEADER + "1,1\n-1,1\n"})
    with pytest.raises(InputError, match=r"part-1.csv, row 2 .*negative"):
        read_log("out")
    with pytest.raises(InputError, match="has changed"):
        log.include_columns(["other"])
    with pytest.raises(InputError, match="part of the log"):
        bidshade.replay("out", bids="out/bids.csv")
    write_files(**{"out/_delta_log/0.json": "{}"})
    with pytest.raises(InputError, match="deleted rows"):
        read_log("out")


def test_partitioned_files_replay_like_the_original_table():
    rng = np.random.default_rng(0)
    prices = {"value": rng.uniform(1, 3, 900), "market_price": rng.uniform(0, 2, 900)}
    table = pa.table(prices | {"timestamp": 1.7e9 + np.arange(900), "exchange": rng.choice([*"abc"], 900)})
    pq.write_to_dataset(table, "out", ["exchange"], max_rows_per_file=50, row_group_size=50)
    expected = bidshade.replay(table).by("exchange").sort_by("exchange")
    for source in ("out", sorted(Path("out").rglob("*.parquet"))):
        assert bidshade.replay(source).by("exchange").sort_by("exchange")["surplus"] == expected["surplus"]


def test_null_tokens_in_category_columns_are_read_as_null():
    log = read_log_from_text(
        "value,market_price,placement,country\n"
        + "".join(f"2,1,{name},{name}\n" for name in ("NULL", r"\N", "NA", "nul"))
    )
    assert get_column_values(log, "placement") == [None, None, "NA", "nul"]
    assert get_column_values(log, "country") == [None, None, "NA", "nul"]


def test_suggested_price_units_yield_correct_cpm():
    text = HEADER + "2480000000,1430000\n2740000000,1530000\n"
    for units in ({}, {"value": "micros"}):
        with pytest.raises(InputError, match="Try") as error:
            read_log_from_text(text, price_units=units)
    with pytest.raises(InputError) as error:
        read_log_from_text(text)
    suggested_units = dict(re.findall(r"--price-unit (\w+)=([\w-]+)", str(error.value)))
    for units in (suggested_units, {"value": "nanos", "market_price": "nanos-per-impression"}):
        log = read_log_from_text(text, price_units=units)
        assert (get_column_values(log, "value"), get_column_values(log, "market_price")) == ([2.48, 2.74], [1.43, 1.53])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "value,market_price,floor,bid_floor_currency\n2,1,45,JPY\n2,1,.3,USD\n",
            "column bid_floor_currency.*USD.*JPY",
        ),
        ("Value (EUR),market_price,Floor (USD)\n2,1,.3\n", r"Floor \(USD\).*Value \(EUR\)"),
        ("Value (EUR),market_price,floor,bidfloorcur\n2,1,.3,usd\n", "column bidfloorcur"),
        ("value,market_price,currency\n2,1,EUR\n2,1,GBP\n", "column currency"),
        ("Value (€),Market price ($)\n2,1\n", "but .* has EUR"),
        (HEADER + "1,0\n" + "1,30\n" * 200, "always above"),
        (HEADER + "1,30\n" * 20, "market_price is always above the value"),
        ("value,market_price,floor\n" + "2,1,45\n" * 20, "floor is always above"),
        (HEADER + "0,1\n" * 20, "every value is 0"),
        (HEADER + "2480000,1430000\n", "too high for a CPM. Try --price-unit micros"),
        ("2024-03-05,top,2.48,1.43\n2024-03-05,top,2.48,1.43\n", "no header.*--sql"),
        ("value,bid,won\n2,1,Outbid\n", "--sql"),
    ],
)
def test_implausible_log_error_names_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        read_log_from_text(text)


def test_currency_code_unrelated_to_a_positive_price_is_ignored():
    text = "Value (USD),market_price,floor,bidfloorcur,advertiser_currency\n2,1,0,JPY,EUR\n2,1,.3,USD,GBP\n"
    assert read_log_from_text(text).currency == "USD"


@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
def test_duplicate_rows_are_merged_and_keep_their_clicks(name, monkeypatch):
    monkeypatch.setattr(columnar, "CHUNK_ROWS", 2)
    rows = [(1, "a", 0), (2, "a", 0), (1, "b", 0), (None, "a", 0), (None, "a", 0), (2, "a", 1), (1, "a", 0)]
    ids, placements, clicks = zip(*rows, strict=True)
    table = pa.table({"id": ids, "placement": placements, "click": clicks, "value": [2] * 7, "market_price": [1] * 7})
    write_table(name, table.to_batches())
    log = read_log(name, LogOptions(columns={"auction_id": "id"}))
    assert (log.rows, get_column_values(log, "click")) == (5, [0, 1, 0, 0, 0])
    assert (
        "2 row(s) that repeat an auction, the first with auction_id '2'" in log.notes[0]
        and "1 row(s) have" in log.notes[1]
    )
    assert bidshade.replay(name, columns={"auction_id": "id"}).bids().num_rows == 5


JSON_ROWS = [{"placement": 'Quiz "Live", free', "value": 2.5, "market_price": 1}, {"value": 3, "market_price": 2}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'placement,value,market_price\n"Quiz \\"Live\\", free",2.5,1\n\\N,3,2\n'),
        ("a.json", "".join(map(json.dumps, JSON_ROWS))),
        ("a.json.gz", "\ufeff" + json.dumps(JSON_ROWS, indent=2)),
        ("a.txt", json.dumps(JSON_ROWS)),
        ("a.json", "\n".join(json.dumps(row, indent=2) for row in JSON_ROWS)),
    ],
)
def test_backslash_escaped_csv_and_json_layouts_are_read(name, text):
    log = read_log_from_text(text, name)
    assert (get_column_values(log, "placement"), get_column_values(log, "value")) == (
        [JSON_ROWS[0]["placement"], None],
        [2.5, 3],
    )


def test_workbook_sheet_with_log_columns_is_read():
    with xlsxwriter.Workbook("a.xlsx") as workbook:
        workbook.add_worksheet("About").write(0, 0, "An export")
        sheet, time = workbook.add_worksheet("Data"), workbook.add_format({"num_format": "dd/mm/yy hh:mm"})
        sheet.write(0, 0, "March")
        sheet.write_row(2, 0, ["Timestamp", "Placement", "Value", "Market price"])
        sheet.write_datetime(3, 0, datetime(2024, 3, 5, 10), time)
        sheet.write_row(3, 1, [7, 2.48, 1.43])
        sheet.write_row(4, 0, ["Total", "", 2.48, 1.43])
    log = read_log("a.xlsx")
    assert (get_column_values(log, "placement"), get_column_values(log, "value"), log.span[0]) == (
        ["7"],
        [2.48],
        1_709_632_800,
    )
    with pytest.raises(InputError, match=r"cannot read b\.xlsx"):
        read_log_from_text("no workbook", "b.xlsx")


def test_documented_sql_recipes_return_expected_columns():
    event = {"ts_usecs": "1709632800000000", "max_micros": "2500", "paid": {"micros": "1000"}}
    write_files(**{
        "bids.csv": "auction_id,value,bid\n1,2.5,2\n2,3,1\n", "wins.csv": "auction_id,price\n1,2\n1,2\n",
        "clicks.csv": "auction_id\n1\n1\n", "nested.jsonl": json.dumps({"event": event}),
        "no-header.tsv": "2024-03-05 10:00:00\ttop\t2.5\t1\n",
        "results.csv": "max_cpm,bid,reason\n2.5,1,Winner\n3,1,Outbid\n3,1,Blocked\n",
        "floors.csv": "value,market_price,floor,floor_currency\n2.5,1,45,JPY\n",
        "apps.csv": 'placement,value,market_price\n"a \\"b\\", c",2.5,1\n',
    })  # fmt: skip
    *recipes, remote = re.findall(r"```sql\n(.*?)```", (REPOSITORY_ROOT / "docs/logs.md").read_text(), re.DOTALL)
    expected = [("click", [1, 0]), ("market_price", [1]), ("placement", ["top"]), ("won", [1, 0]), ("floor", [0.3])]
    for recipe, (name, cells) in zip(recipes, [*expected, ("placement", ['a "b", c'])], strict=True):
        log = read_log(None, LogOptions(sql=recipe))
        assert (get_column_values(log, name), get_column_values(log, "value")[0]) == (cells, 2.5)
    # Run the final statement of the S3 recipe on a local directory instead of the bucket.
    pq.write_to_dataset(pa.table({"value": [2], "market_price": [1], "exchange": ["a"]}), "auctions", ["exchange"])
    assert read_log(None, LogOptions(sql=remote.split(";")[-1].replace("s3://BUCKET/", ""))).rows == 1


def test_query_disables_extension_autoinstall():
    setting = "current_setting('autoinstall_known_extensions')::INT"
    assert get_column_values(
        read_log(None, LogOptions(sql=f"SELECT {setting} AS value, 1 AS market_price")), "value"
    ) == [0]


def test_every_command_accepts_sql_and_settings_file():
    rows = "".join(f"2500000,1,{row % 2},{row % 3 == 0:d}\n" for row in range(60))
    write_files(**{"log.csv": "max,price,exchange,click\n" + rows, "q.sql": "FROM 'log.csv' LIMIT 40"})
    write_files(
        **{
            "bidshade.toml": "holdout = 0.2\n[log]"
            '\ncolumns = {value = "max", market_price = "price"}\nPrice-Unit = {value = "Micros"}'
        }
    )
    assert run_json_command("replay", "--sql", "q.sql")["auctions"] == 40
    assert run_json_command("replay", "log.csv", "--sql", "FROM log LIMIT 30")["auctions"] == 30
    for command in (["tune"], ["train", "--out", "m.bidshade"], ["exchanges", "--rounds", "100", "--runs", "1"]):
        assert run_command(*command, "--sql", "q.sql").returncode == 0
    assert run_command("serve", "--check", "--config", "bidshade.toml").returncode == 0
    assert bidshade.replay("log.csv", settings="bidshade.toml").backtest.auction_count == 60
    with pytest.raises(InputError, match="also reads"):
        bidshade.replay(sql="FROM '*.csv'", bids="log.csv")
    with pytest.raises(InputError, match=r"--sql: .*nope"):
        bidshade.replay(sql="SELECT nope FROM 'log.csv'")
    write_files(**{"bidshade.toml": "[log]\ncolums = 1"})
    with pytest.raises(InputError, match=r"bidshade\.toml.*colums"):
        bidshade.replay("log.csv", settings="bidshade.toml")


def test_skewed_valid_prices_pass_unit_validation():
    assert (
        read_log_from_text(
            "Value (EUR),Market price (AVG),floor\n" + "6,0.01,0\n" * 120 + "6,2,0\n" * 80 + "6,2,9999\n"
        ).rows
        == 201
    )


def test_duplicate_rows_aggregate_all_outcome_columns():
    text = "auction_id,timestamp,value,bid,won,paid,market_price,click\n1,9,3,2,0,,0,1\n2,2,3,2,0,,,0\n"
    log = read_log_from_text(text + "1,1,3,2,1,1.5,1.4,0\n")
    assert [get_column_values(log, name) for name in ("won", "paid", "market_price", "click")] == [
        [1, 0],
        [1.5, None],
        [1.4, None],
        [1, 0],
    ]


@pytest.mark.parametrize(("source", "query"), [("log.csv", "FROM log"), (None, "FROM 'log.csv'")])
def test_identity_query_preserves_cell_values(source, query):
    rows = "03/05/2024,NO,2,1,0\n" * 25_000 + "03/06/2024,yes,2.5,1,0.45\n"
    direct = read_log_from_text("timestamp,placement,value,market_price,floor\n" + rows, date_format="month-first")
    queried = read_log(source, LogOptions(sql=query, date_format="month-first"))
    for name in ("timestamp", "placement", "value", "floor"):
        assert get_column_values(queried, name)[-2:] == get_column_values(direct, name)[-2:]


@pytest.mark.parametrize(
    "query", ["FROM log.csv", "/* today's */ FROM 'log.csv'", "SELECT *, '' AS a FROM 'log.csv'", "FROM 'l*.csv'"]
)
def test_output_path_read_by_query_is_rejected(query):
    write_files(**{"log.csv": HEADER + "2,1\n"})
    with pytest.raises(InputError, match="also reads"):
        bidshade.replay(sql=query, bids="log.csv")
    with pytest.raises(InputError, match="does not read it"):
        read_log("log.csv", LogOptions(sql="SELECT 2 AS value, 1 AS market_price"))


def test_directory_reports_missing_columns_and_unit_mismatch_per_file():
    write_files(
        **{"click=1/out/a.csv": "value,market_price,floor\n" + "2,1,0\n" * 99, "click=1/out/b.csv": HEADER + "2,1\n"}
    )
    log = read_log("click=1/out")
    assert "click" not in log.columns and "floor is empty in 1 file(s)" in log.notes[0]
    write_files(**{"click=1/out/c.csv": HEADER + "2,1000000\n" * 20})
    with pytest.raises(InputError, match=r"c\.csv.*units seem to differ"):
        read_log("click=1/out")


def test_decimal_option_applies_only_to_text_cells():
    with xlsxwriter.Workbook("a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["value", "market_price"])
        sheet.write_row(1, 0, [2.125, "1,5"])
    write_files(**{"a.json": '{"value": 2.125, "market_price": "1,5"}'})
    for name in ("a.xlsx", "a.json"):
        log = read_log(name, LogOptions(decimal=","))
        assert (get_column_values(log, "value"), get_column_values(log, "market_price")) == ([2.125], [1.5])


def test_query_preserves_long_ids_and_rejects_float_identifiers():
    ids = [str(12_345_678_901_234_567_890 + number) for number in range(2)]
    Path("bids.csv").write_text(f"id,tag,value\n{ids[0]},1.10,2\n{ids[1]},1.1,3\n")
    Path("prices.csv").write_text(f"id,market_price\n{ids[0]},0.5\n{ids[1]},0.7\n")
    query_tail = "value, market_price FROM 'bids.csv' JOIN 'prices.csv' USING (id) ORDER BY value"
    (batch,) = read_log(None, LogOptions(sql=f"SELECT id AS placement, {query_tail}")).batches()
    assert (batch.placement.to_pylist(), batch.market_price.tolist()) == (ids, [0.5, 0.7])
    with pytest.raises(InputError, match=r"placement is an identifier column, but has the float value 1\.1"):
        read_log(None, LogOptions(sql=f"SELECT tag AS placement, {query_tail}"))


@pytest.mark.parametrize(("suffix", "first_id"), [("jsonl", 5 * 10**19), ("csv", 10**40)])
def test_query_joins_on_ids_wider_than_64_bits(suffix, first_id):
    def format_rows(rows):
        if suffix == "jsonl":
            return "\n".join(map(json.dumps, rows))
        return "\n".join([",".join(rows[0]), *(",".join(map(str, row.values())) for row in rows)])

    bids = [{"id": first_id + number, "value": 2.5, "bid": 1.5} for number in range(8)]
    write_files(**{f"day=1/bids.{suffix}": format_rows(bids), f"wins.{suffix}": format_rows([{"id": first_id + 3}])})
    query = f"SELECT day AS campaign, value * 1 AS value, bid, id IN (SELECT id FROM 'wins.{suffix}') AS won FROM log"
    assert get_column_values(read_log("day=1", LogOptions(sql=query)), "won") == [0, 0, 0, 1, 0, 0, 0, 0]


def test_identity_query_preserves_numeric_looking_categories():
    rows = f"{10**18 + 1},17.1,2,1\n{10**18 + 2},17.10,2,1\nNaN,17.2,2,1\n"
    text = f"placement,os,value,market_price\n{rows}"
    direct, queried = (read_log_from_text(text, passthrough_columns=["os"], sql=query) for query in (None, "FROM log"))
    assert [get_column_values(queried, name) for name in ("placement", "os")] == [
        get_column_values(direct, name) for name in ("placement", "os")
    ]
