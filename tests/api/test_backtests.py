"""`bidshade.replay`, `tune` and `train`, checked against sums over their own bids."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from command_line import run_json_command

import bidshade
from bidshade import InputError, Shader

POLICIES = ["landscape", "fixed-ratio:ratio=0.5"]


@pytest.fixture
def frame():
    rng, size = np.random.default_rng(0), 3_000
    return pd.DataFrame(
        {
            "auction_id": rng.permutation(size) + 10**15,
            "timestamp": 1.7e9 + rng.permutation(size),
            "exchange": rng.choice(["adx1", "adx2", None], size),
            "campaign": rng.choice(["spring", "<b>sale</b>"], size),
            "Creative ID": rng.integers(5, size=size),
            "value": rng.uniform(1.5, 3, size).round(2),
            "market_price": rng.lognormal(0, 0.4, size).round(2),
            "bid": 1.21,
        }
    )


def test_result_tables_match_the_cli_json(frame, tmp_path):
    frame.to_csv(tmp_path / "log.csv", index=False)
    policy_options = (argument for policy in POLICIES for argument in ("--policy", policy))
    cli_result = run_json_command("replay", tmp_path / "log.csv", "--seeds", 2, "--by", "exchange", *policy_options)
    for log in (frame, pl.from_pandas(frame), pa.table(frame).to_reader(), [tmp_path / "log.csv"]):
        result = bidshade.replay(log, POLICIES, seeds=2)
        for row, expected in zip(result.table().to_pylist(), cli_result["results"], strict=True):
            assert {name: row[name] for name in expected if name != "seeds"} | {"seeds": [0, 1]} == expected
        assert result.by("exchange").to_pylist() == cli_result["by"]["exchange"]


@pytest.mark.parametrize("column", ["exchange", "campaign", "Creative ID"])
def test_segment_metrics_match_the_bids_joined_on_auction_id(frame, column):
    result = bidshade.replay(frame, POLICIES)
    bids = result.bids().to_pandas().drop(columns=column, errors="ignore").merge(frame[["auction_id", column]])
    assert len(bids) == 2 * len(frame)
    bids[column] = bids[column].fillna("none")
    for row in result.by(column).to_pylist():
        category = "none" if row[column] is None else row[column]
        segment = bids[(bids.policy == row["policy"]) & (bids[column] == category)]
        surplus = {
            prefix: ((segment.value - segment[f"{prefix}bid"]) * segment[f"{prefix}won"]).sum() / 1000
            for prefix in ("", "unshaded_", "logged_")
        }
        assert (row["auctions"], row["wins"]) == (len(segment), (segment.bid >= segment.market_price).sum())
        assert row["surplus"] == pytest.approx(surplus[""])
        assert row["saving"]["surplus"] == pytest.approx(surplus[""] - surplus["unshaded_"])
        assert row["saving_against_logged"]["surplus"] == pytest.approx(surplus[""] - surplus["logged_"])
    assert result.table(baselines=True)["policy"].to_pylist() == [*POLICIES, "unshaded", "logged"]


def test_result_is_isolated_from_later_changes_to_its_inputs(frame, tmp_path):
    model = bidshade.train(frame)
    frame.to_csv(tmp_path / "log.csv")
    from_frame, from_file = (bidshade.replay(log, model=model) for log in (frame, tmp_path / "log.csv"))
    frame.loc[:, "value"] = 9.0
    frame.to_csv(tmp_path / "log.csv")
    for _ in range(500):
        model.observe(model.bid(2.0), False)
    assert sum(from_frame.by("Creative ID")["wins"].to_pylist()) == from_frame.table()["wins"][0].as_py()
    with pytest.raises(InputError, match="has changed"):
        from_file.by("Creative ID")


def test_log_without_prices_gives_bounds_by_segment(frame):
    unpriced = frame.assign(won=frame.bid >= frame.market_price).drop(columns="market_price")
    result = bidshade.replay(unpriced, "fixed-ratio:ratio=0.5")
    true_wins = bidshade.replay(frame, "fixed-ratio:ratio=0.5").by("campaign")["wins"].to_pylist()
    for row, wins in zip(result.by("campaign").to_pylist(), true_wins, strict=True):
        assert row["wins"] is None and row["bounds"]["wins"][0] < wins < row["bounds"]["wins"][1]


def test_repr_and_report_escape_html_and_include_segments(frame, tmp_path):
    result = bidshade.replay(frame, budget={"<b>sale</b>": 0.5, "<i>gone": 1})
    assert "bidding the value" in repr(result)
    assert "<table>" in result._repr_html_() and "<i>" not in result._repr_html_()
    result.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "By exchange" in page and "By campaign" in page and ">&lt;b&gt;sale" in page


def test_written_bids_are_a_valid_log(frame, tmp_path):
    result = bidshade.replay(frame, bids=tmp_path / "bids.parquet")
    written = pd.read_parquet(tmp_path / "bids.parquet")
    assert len(Shader().bid_many(written)) == len(frame)
    assert bidshade.replay(written).table()["surplus"] == result.table()["surplus"]


def test_tune_and_train_accept_the_cli_options(frame, tmp_path):
    renamed = frame.rename(columns={"value": "max_cpm"}).assign(max_cpm=frame.value * 100)
    read_options = {"columns": {"value": "max_cpm"}, "price_unit": {"value": "cents"}}
    tuned = bidshade.tune(renamed, "fixed-ratio", grid={"ratio": [0.1, 0.55, 0.99]}, **read_options)
    assert tuned.best == "fixed-ratio:ratio=0.55" and tuned.best in tuned._repr_html_()
    assert tuned.table()["chosen"].to_pylist() == [False, True, False]
    shader = bidshade.train(renamed, out=tmp_path / "model.bidshade", **read_options)
    assert shader.outcome_count == Shader.load(tmp_path / "model.bidshade").outcome_count > 2_000
    with pytest.warns(UserWarning, match="Every bid in the log won"):
        bidshade.train(frame.drop(columns="market_price").assign(won=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"polices": ["ts"]}, "no option 'polices'"), ({"seeds": 0}, "seeds"), ({"by": "os"}, "no column os"),
        ({"cluster": "tcp://127.0.0.1:1"}, "paths"), ({"policies": [3]}, "list of names"), ({"budget": -1}, "amount"),
    ],
)  # fmt: skip
def test_invalid_option_is_named_in_the_error(frame, options, message):
    with pytest.raises(InputError, match=message):
        bidshade.replay(frame, **options)


def test_report_cannot_overwrite_the_model_and_unusual_columns_are_preserved(frame, tmp_path):
    bidshade.train(frame, out=tmp_path / "model.bidshade")
    log = frame.assign(auction_id=[bytes([255, index % 256]) for index in range(len(frame))], policy="custom")
    result = bidshade.replay(log, model=tmp_path / "model.bidshade", features="policy")
    with pytest.raises(InputError, match="also reads"):
        result.report(tmp_path / "model.bidshade")
    bids = result.bids()
    assert (bids["policy"][0].as_py(), bids["policy_label"][0].as_py()) == ("landscape", "custom")
    assert len(bids["auction_id"].unique()) == 256
