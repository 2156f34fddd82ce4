import bz2

import pytest

from bidshade.core.errors import InputError
from bidshade.logs.reader import read_log


def format_ipinyou_line(bid_id, time, log_type, paid):
    cells = f'{bid_id} {time} {log_type} u "agent ip 1 2 3 null url null 007 300 250 0 0 20 c 241 {paid} k 9 t'
    return cells.replace(" ", "\t") + "\n"


@pytest.fixture
def impressions(write_file):
    lines = format_ipinyou_line("a", 20200101000001500, 1, 111) + format_ipinyou_line("b", 20200101000000000, 1, 0)
    return write_file(bz2.compress(lines.encode()), "imp.20200101.txt.bz2")


def test_native_columns_are_mapped_to_canonical_names(impressions, collect_columns):
    assert collect_columns(read_log(impressions)) == {
        "timestamp": [1577836800, 1577836801.5], "value": [2.41, 2.41], "market_price": [0, 1.11],
        "floor": [0.2, 0.2], "placement": ["007", "007"], "exchange": ["adx3", "adx3"],
        "domain": [None, None], "size": ["300x250", "300x250"],
    }  # fmt: skip


@pytest.mark.parametrize("name", ["clk.20200101.txt", "explicit.txt"])
def test_duplicate_clicks_are_joined_once(impressions, write_file, collect_columns, name):
    clicks = write_file(format_ipinyou_line("a", 20200101000009000, 2, 0) * 2, name)
    log = read_log([clicks, impressions] if name == "explicit.txt" else impressions)
    assert collect_columns(log)["click"] == [0, 1]
    with pytest.raises(InputError, match="give the imp file"):
        read_log(clicks)


def test_real_files_match_independently_parsed_prices_and_clicks(shared_directory, collect_columns):
    directory = shared_directory / "data" / "ipinyou-native"
    imp, clk = (
        [row.split("\t") for row in bz2.decompress(path.read_bytes()).decode().splitlines()]
        for path in (directory / "imp.20130611.txt.bz2", directory / "clk.20130611.txt.bz2")
    )
    imp.sort(key=lambda row: row[1])
    clicked_ids = {row[0] for row in clk}
    columns = collect_columns(read_log(directory / "imp.20130611.txt.bz2"))
    assert columns["market_price"] == [int(row[20]) / 100 for row in imp]
    assert columns["click"] == [row[0] in clicked_ids for row in imp]
    train_columns = collect_columns(read_log(directory / "train.log.txt"))
    assert (len(train_columns["click"]), train_columns["value"][0], train_columns["market_price"][0]) == (99, 3, 0.51)
