"""A directory and a list of its files are read in the same way."""

import pytest

from bidshade.core.errors import InputError
from bidshade.logs.reader import LogOptions, read_log

HEADER = "timestamp,value,market_price\n"
MARCH_4, MARCH_13 = 1_709_510_400, 1_710_288_000


@pytest.fixture(params=["directory", "list"])
def read_files(request, tmp_path):
    def read_files(*contents, **options):
        paths = [tmp_path / f"part-{index}.csv" for index in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_text(content, encoding="utf-8")
        return read_log(tmp_path if request.param == "directory" else paths, LogOptions(**options))

    return read_files


@pytest.mark.parametrize("step", [1, -1])
def test_ambiguous_file_uses_formats_of_other_files(read_files, step):
    rows = ['04/03/2024,"2,125",1\n', "13/03/2024,3,1\n", '2024-03-13,"2,5",1\n'][::step]
    (batch,) = read_files(*(HEADER + row for row in rows)).batches()
    assert batch.timestamp.tolist() == [MARCH_4, MARCH_13, MARCH_13]
    assert batch.value.tolist() == [2.125, *[3, 2.5][::step]]


def test_unambiguous_files_keep_their_own_formats(read_files):
    log = read_files(HEADER + "03/13/2024,2.5,1\n", HEADER.replace(",", ";") + "13/03/2024;1,5;1\n")
    (batch,) = log.batches()
    assert (batch.timestamp.tolist(), batch.value.tolist()) == ([MARCH_13] * 2, [2.5, 1.5])


def test_feature_uses_decimal_mark_of_other_files(read_files):
    header = "value;market_price;score\n"
    (batch,) = read_files(header + "2;1;1,5\n", header + "2,5;1;1,5\n", features=["score"]).batches()
    assert batch.features["score"].to_pylist() == ["1.5", "1.5"]


@pytest.mark.parametrize(
    "symbols", [("$", "USD"), ("USD", "$", "US$"), ("€", "EUR"), ("GBP", "£"), ("¥", "RMB", "元"), ("kr", "SEK")]
)
def test_compatible_spellings_of_one_currency_are_accepted(read_files, symbols):
    log = read_files(*(f"{HEADER}1,{symbol}2.5,1 {symbol}\n" for symbol in symbols))
    (batch,) = log.batches()
    assert (batch.value.tolist(), log.currency) == ([2.5] * len(symbols), symbols[0])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["04/03/2024,2,1", "05/03/2024,2,1"], r"part-0\.csv, row 1 .*--date-format"),
        (["13/03/2024,2,1", "03/13/2024,2,1", "04/03/2024,2,1"], r"part-2\.csv, row 1 .*--date-format"),
        (["1,2,1", "2,2,1\n3,-2,1"], r"part-1\.csv, row 2 .*negative"),
        (["1,$2,$1", "2,€2,€1"], r"part-1\.csv, row 1 .*one currency"),
        (["1,$2,$1", "2,2 USD,1 USD", "3,2 CAD,1 CAD"], r"part-2\.csv, row 1 .*'2 CAD' is not in \$/USD"),
        (["1,R$2,R$1", "2,2 USD,1 USD"], r"part-1\.csv, row 1 .*one currency"),
        (["1,2,1000000", "2,2,1000000"], "units seem to differ"),
    ],
)
def test_invalid_files_are_rejected(read_files, rows, message):
    with pytest.raises(InputError, match=message):
        read_files(*(f"{HEADER}{row}\n" for row in rows))


def test_dollar_sign_in_first_header_does_not_hide_different_dollars(tmp_path):
    (tmp_path / "log.csv").write_text("value ($),market_price (USD),floor (CAD)\n2,1,0.5\n")
    with pytest.raises(InputError, match=r"prices are in .*, but .* has (USD|CAD)"):
        read_log(tmp_path / "log.csv")
