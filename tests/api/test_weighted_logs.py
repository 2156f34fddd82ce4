"""The log column `weight`."""

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv

import bidshade
from bidshade import InputError
from bidshade.logs.reader import read_log


def create_log(**columns):
    return pa.table({"value": [2.0] * 3, "market_price": [0.5, 0.7, 0.9], **columns})


def train_and_get_rows(log, **options):
    return bidshade.train(log, "logistic", **options).state().arrays["rows"]


@pytest.mark.parametrize("has_prices", [False, True])
def test_training_on_sampled_losses_matches_the_full_log(has_prices, tmp_path):
    rng = np.random.default_rng(0)
    bid, prices = rng.uniform(0.6, 2.0, 60_000).round(2), rng.lognormal(0.7, 0.4, 60_000).round(2)
    won = bid >= prices
    columns = {"value": np.full(60_000, 2.4), "bid": bid, "won": won} | ({"market_price": prices} if has_prices else {})
    sample = pa.table(columns | {"factor": pa.array(np.full(60_000, 10), mask=won)})
    csv.write_csv(sample.filter(won | (rng.random(60_000) < 0.1)), tmp_path / "sample.csv")
    full = bidshade.train(pa.table(columns), "logistic")
    weighted = bidshade.train(tmp_path / "sample.csv", "logistic", columns={"weight": "factor"})
    probe = full.bid(2.4)
    assert weighted.explain(probe).chance == pytest.approx(full.explain(probe).chance, abs=0.03)


@pytest.mark.parametrize("cell", ["0.1", "-2", "20000", "heavy"])
def test_invalid_weight_is_reported_with_its_row(cell):
    with pytest.raises(InputError, match=f"row 2, column Weight: '{cell}' is not a weight from 1 to 10,000"):
        train_and_get_rows(create_log(Weight=["1", cell, "1"]))


def test_policy_without_weight_support_rejects_a_weighted_log():
    with pytest.raises(InputError, match="ucb takes no weight other than 1"):
        bidshade.train(create_log(weight=[1, 10, 1]), "ucb")


def test_loaded_log_retains_its_weights():
    log = create_log(weight=[1, 10, 1])
    assert np.array_equal(train_and_get_rows(read_log(log)), train_and_get_rows(log))
    assert not np.array_equal(train_and_get_rows(log), train_and_get_rows(create_log()))


def test_non_numeric_weight_column_can_be_a_feature_or_excluded():
    log = create_log(weight=["light", "heavy", "light"])
    assert len(train_and_get_rows(log, features=["weight"])) == len(train_and_get_rows(create_log())) + 2
    assert np.array_equal(
        train_and_get_rows(log, sql="SELECT * EXCLUDE (weight) FROM log"), train_and_get_rows(create_log())
    )


def test_replay_and_tune_report_that_weights_are_not_applied():
    log = create_log(weight=["light", "heavy", "light"])
    result = bidshade.replay(log, "fixed-ratio")
    assert sorted(result.by("weight")["weight"].to_pylist()) == ["heavy", "light"]
    for text in map(repr, (result, bidshade.tune(log, "fixed-ratio", grid={"ratio": [0.4, 0.5]}))):
        assert "The column 'weight' is not applied" in text


def test_duplicate_auction_gets_its_lowest_weight():
    log = read_log(create_log(auction_id=["a", "a", "b"], weight=[10, 1, 5]), use_weights=True)
    assert next(log.batches()).weight.tolist() == [1, 5]


def test_served_share_is_weighted():
    log = pa.table(
        {
            "value": [2.0] * 100,
            "bid": [1.0] * 100,
            "market_price": [0.5] * 100,
            "won": [1, 0] * 50,
            "weight": [1, 9] * 50,
        }
    )
    assert read_log(log, use_weights=True).outcomes.serve_rate == pytest.approx(0.1)
