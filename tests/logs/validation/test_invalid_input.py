import gzip
import re

import pytest

from bidshade.core.errors import InputError
from bidshade.logs.formats import delimited
from bidshade.logs.reader import LogOptions, read_log

VALID_CSV_PREFIX = "value,market_price,placement\n1,1,a\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VALID_CSV_PREFIX + "2,-1,a\n", "log.csv, row 2 (line 3), column market_price: '-1' is negative"),
        (VALID_CSV_PREFIX + "\n2,,a\n", "row 3 (line 4), column market_price: the cell is empty"),
        (VALID_CSV_PREFIX + "n/a,1,a\n", "column value: 'n/a' counts as empty"),
        (VALID_CSV_PREFIX + "inf,1,a\n", "column value: 'inf' is not a number"),
        (VALID_CSV_PREFIX + "5%,1,a\n", "column value: '5%' is not a number"),
        (VALID_CSV_PREFIX + '1.5,1.5,a\n"1,5",1,a\n', "column value: '1,5' is not a number"),
        (VALID_CSV_PREFIX + "1,1\n", "row 2 (line 3): expected 3 cells as in the header, got 2"),
        (VALID_CSV_PREFIX + '1,1,"a\n2,2,b\n', "row 2 (line 3): a quote is not closed"),
        (VALID_CSV_PREFIX + "$1,€1,a\n", "one currency"),
        (
            VALID_CSV_PREFIX.encode() + b"1,1,caf\xe9\n",
            "1,1,caf\\xe9'. For a CSV, TSV or JSON Lines file, set --encoding",
        ),
        ("value,market_price,id\n1,1,a\n,,b\n", "row 2 (line 3), column value: the cell is empty"),
        ("value,bid,won\n1,1,maybe\n", "column won: 'maybe' is not 1 or 0"),
        ("value,bid,won\n1,,1\n", "column bid: the cell is empty, though the auction was won"),
        ("timestamp,value,market_price\n2024-02-30,1,1\n", "'2024-02-30' is not a valid timestamp"),
        ("timestamp,value,market_price\n9999-12-31,1,1\n", "'9999-12-31' is not a valid timestamp"),
        ("price,market_price\n1,1\n", "has no column value; it has 'price', 'market_price'"),
        ("value,bid\n1,1\n", "no column market_price, nor both bid and won"),
        ("value,value,market_price\n1,2,1\n", "more than one column matches value"),
        ("value,market_price\n", "has no rows"),
        ("", "is empty"),
    ],
)
def test_invalid_csv_error_names_location_and_cause(read_file_columns, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_file_columns(content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.parquet", "PAR1 cut short"),
        ("a.csv.gz", gzip.compress((VALID_CSV_PREFIX + "1,1,a\n" * 100_000).encode(), mtime=0)[:-20]),
        ("a.jsonl", '{"value":1,"market_price":1}\n{"value":1,'),
        ("a.xlsx", b"PK\3\4\0\0"),
    ],
    ids=lambda argument: argument if isinstance(argument, str) else "",
)
def test_corrupt_file_error_names_the_file(read_file_columns, name, content):
    with pytest.raises(InputError, match=name):
        read_file_columns(content, name)


def test_listed_files_with_different_columns_are_rejected(write_file):
    with pytest.raises(InputError, match=r"b\.csv has no column placement, but .*a\.csv does"):
        read_log([write_file(VALID_CSV_PREFIX, "a.csv"), write_file("value,market_price\n1,1\n", "b.csv")])


def test_skipped_rows_are_counted(write_file, collect_columns):
    log = read_log(write_file(VALID_CSV_PREFIX + "x,-1,b\n3,1\n4,1,c\n5,1,d,e\n"), LogOptions(skip_bad_rows=True))
    assert (log.rows, log.skipped, collect_columns(log)["value"]) == (2, 3, [1, 4])
    assert "3 bad row(s), the first at" in log.notes[0]


def test_rows_are_numbered_across_blocks(monkeypatch, write_file, read_file_columns):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 128)
    content = "Report\n\n" + VALID_CSV_PREFIX + "1,1,a\n \n\n" * 200 + " \n" * 200
    with pytest.raises(InputError, match=re.escape("row 802 (line 805), column value")):
        read_file_columns(content + "x,1,a\n" + "1,1,a\n" * 100)
    with pytest.raises(InputError, match=re.escape("row 802 (line 805): a quote is not closed")):
        read_file_columns(content + '1,1,"a\n' + "1,1,a\n" * 100)
    log = read_log(write_file(content + "1\n" * 200), LogOptions(skip_bad_rows=True))
    assert (log.rows, log.skipped) == (201, 200)
