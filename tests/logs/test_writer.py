import csv

import pyarrow as pa
import pytest

from bidshade.core.errors import InputError
from bidshade.logs.reader import read_log
from bidshade.logs.writer import write_table

PLACEMENTS = ["=1+1", "-5", "@a", "+b", "'=c", "'d", " e", "f ", "\tg", 'h,"i"\nj', "007", "广告", "NA", None]
BATCH = pa.record_batch(
    {
        "timestamp": pa.array([1_700_000_000_123] * len(PLACEMENTS), pa.timestamp("ms", "UTC")),
        "placement": pa.array(PLACEMENTS).dictionary_encode(),
        "value": [0.1 + 0.2] * len(PLACEMENTS),
        "bid": [float("nan")] * len(PLACEMENTS),
        "won": [False] * len(PLACEMENTS),
    }
)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet", "jsonl", "csv.gz", "tsv.bz2", "jsonl.zst"])
def test_written_table_round_trips(tmp_path, collect_columns, suffix):
    path = tmp_path / f"out.{suffix}"
    assert write_table(path, iter([BATCH, BATCH])) == 28
    assert collect_columns(read_log(path)) == {
        "timestamp": [1_700_000_000.123] * 28, "placement": PLACEMENTS * 2, "value": [0.1 + 0.2] * 28,
        "bid": [None] * 28, "won": [0] * 28,
    }  # fmt: skip


def test_csv_writer_escapes_spreadsheet_formulas(tmp_path):
    write_table(tmp_path / "out.csv", [BATCH])
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["placement"] for row in rows[:4]] == ["'=1+1", "'-5", "'@a", "'+b"]
    assert rows[0]["bid"] == ""


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.jsonl"])
def test_interrupted_write_preserves_existing_file(write_file, name):
    def yield_then_interrupt():
        yield BATCH
        raise KeyboardInterrupt

    path = write_file("old", name)
    with pytest.raises(KeyboardInterrupt):
        write_table(path, yield_then_interrupt())
    assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])


def test_unsupported_output_suffix_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"end the name in \.parquet"):
        write_table(tmp_path / "out.xlsx", [BATCH])
