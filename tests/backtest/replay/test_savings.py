"""A backtest measures savings against the buyer's existing bids."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from command_line import run_command

import bidshade
from bidshade.backtest.markets import PRESETS, simulate

AUCTION_TABLE = pa.Table.from_batches(simulate(PRESETS["default"], rows=20_000, seed=3))
VALUES, FLOORS = AUCTION_TABLE["value"].to_numpy(), AUCTION_TABLE["floor"].to_numpy()
MIN_TO_WIN_PRICES = np.maximum(AUCTION_TABLE["market_price"].to_numpy(), FLOORS)
CURRENT_BIDS = np.floor(VALUES * 70) / 100
CURRENT_BID_WINS = CURRENT_BIDS >= MIN_TO_WIN_PRICES


def create_log(**columns):
    return pa.table({name: AUCTION_TABLE[name] for name in AUCTION_TABLE.column_names} | columns)


def get_first_result(result):
    return result.as_json()["results"][0]


@pytest.mark.parametrize(
    "columns",
    [{"current_bid": CURRENT_BIDS}, {"bid": CURRENT_BIDS, "won": CURRENT_BID_WINS}],
    ids=["current", "logged"],
)
def test_headline_saving_is_against_the_control_bids(columns, tmp_path):
    result = bidshade.replay(create_log(**columns))
    gain = get_first_result(result)["surplus"] - ((VALUES - CURRENT_BIDS) * CURRENT_BID_WINS).sum() / 1000
    assert get_first_result(result)["saving_against_control"]["surplus"] == pytest.approx(gain)
    assert result.table()["saving_against_control"][0]["surplus"].as_py() == pytest.approx(gain)
    pq.write_table(create_log(**columns), tmp_path / "log.parquet")
    line = run_command("replay", "log.parquet", cwd=tmp_path).stdout.splitlines()[0]
    assert line.startswith("Against your") and f"saved {gain:.2f}" in line and "20,000 auctions of 20" in line


def test_flat_ratio_baseline_buys_equal_value_without_control_bids():
    result = bidshade.replay(AUCTION_TABLE)
    metrics, baseline = get_first_result(result), get_first_result(result)["same_value_flat_ratio"]
    replayed = get_first_result(bidshade.replay(AUCTION_TABLE, f"fixed-ratio:ratio={baseline['multiplier']}"))
    assert replayed["value"] == pytest.approx(metrics["value"], rel=2e-3)
    assert replayed["spend"] == pytest.approx(baseline["spend"], rel=3e-3)
    assert "bidding the value" in result.answer[0] and "best flat ratio" in result.answer[0]


def test_control_has_zero_saving_against_itself():
    metrics = get_first_result(
        bidshade.replay(create_log(current_bid=np.where(CURRENT_BIDS < FLOORS, 0, CURRENT_BIDS)), "control")
    )
    assert metrics["saving_against_control"]["surplus"] == 0
    assert metrics["same_value_own_bids_scaled"]["spend"] == pytest.approx(metrics["spend"], rel=0.01)


def test_missing_price_and_zero_price_below_the_floor_barely_change_the_result():
    prices = AUCTION_TABLE["market_price"].to_numpy().copy()
    prices[np.flatnonzero((CURRENT_BIDS < FLOORS) & (prices < FLOORS))[:50]] = 0
    complete = get_first_result(
        bidshade.replay(create_log(bid=CURRENT_BIDS, won=CURRENT_BID_WINS, market_price=prices.copy()))
    )
    assert complete == get_first_result(bidshade.replay(create_log(bid=CURRENT_BIDS, won=CURRENT_BID_WINS)))
    prices[-100] = np.nan
    result = bidshade.replay(create_log(bid=CURRENT_BIDS, won=CURRENT_BID_WINS, market_price=prices), budget=1_000)
    assert "Dropped 1 auction" in " ".join(result.notes) and result.as_json()["auctions"] == 19_999
    incomplete = get_first_result(
        bidshade.replay(create_log(bid=CURRENT_BIDS, won=CURRENT_BID_WINS, market_price=prices))
    )
    assert incomplete["saving_against_logged"]["surplus"] == pytest.approx(
        complete["saving_against_logged"]["surplus"], rel=0.01
    )


def test_prices_on_one_exchange_give_its_exact_result_and_improve_the_bids():
    priced = AUCTION_TABLE["exchange"].to_numpy() == "adx1"
    result = bidshade.replay(
        create_log(bid=CURRENT_BIDS, won=CURRENT_BID_WINS, market_price=np.where(priced, MIN_TO_WIN_PRICES, np.nan))
    )
    bids = result.bids()["bid"].to_numpy()
    expected = (VALUES - bids)[priced & (bids >= MIN_TO_WIN_PRICES)].sum() / 1000
    by_exchange = {row["exchange"]: row["surplus"] for row in result.as_json()["by"]["exchange"]}
    assert by_exchange.pop("adx1") == pytest.approx(expected) and {*by_exchange.values()} == {None}
    assert any("On adx1" in line and "exact" in line for line in result.answer)
    unpriced_bids = (
        bidshade.replay(create_log(bid=CURRENT_BIDS, won=CURRENT_BID_WINS).drop_columns("market_price"))
        .bids()["bid"]
        .to_numpy()
    )
    assert expected > 1.02 * (VALUES - unpriced_bids)[priced & (unpriced_bids >= MIN_TO_WIN_PRICES)].sum() / 1000


def test_serve_rate_is_applied_to_the_policy_when_won_means_served():
    served = CURRENT_BID_WINS & (np.random.default_rng(0).random(len(CURRENT_BID_WINS)) < 0.3)
    result = bidshade.replay(create_log(bid=CURRENT_BIDS, won=served), "fixed-ratio:ratio=0.7")
    assert result.as_json()["logged"]["wins"] == served.sum()
    assert get_first_result(result)["surplus"] == pytest.approx(result.as_json()["logged"]["surplus"], rel=0.03)


def test_logged_spend_uses_the_paid_column():
    log = pa.table({"value": [2.0, 2.0], "bid": [1.5, 1.5], "won": [1, 0], "paid": [0.9, None]})
    assert bidshade.replay(log).as_json()["logged"]["spend"] == pytest.approx(0.0009)


def test_market_prices_equal_to_the_value_are_treated_as_prices_paid():
    log = pa.table({"value": VALUES[:50], "market_price": VALUES[:50]})
    result = bidshade.replay(log)
    assert "only wins" in result.answer[0] and "prices paid" in result.as_json()["caveats"][0]
    with pytest.warns(UserWarning, match="prices paid|lost bids"):
        assert bidshade.train(log).outcome_count == 0


def test_overlap_with_the_training_log_produces_a_caveat(tmp_path):
    bidshade.train(AUCTION_TABLE[:10_000], out=tmp_path / "model.bidshade")

    def has_caveat(log):
        return "trained on auctions of this log" in str(
            bidshade.replay(log, model=tmp_path / "model.bidshade").as_json()["caveats"]
        )

    assert (
        has_caveat(AUCTION_TABLE[:10_000])
        and has_caveat(AUCTION_TABLE[9_000:])
        and not has_caveat(AUCTION_TABLE[10_000:])
    )


@pytest.mark.parametrize("missing_fraction", [0.3, 1])
def test_missing_current_bid_falls_back_to_the_logged_bid(missing_fraction):
    current = np.where(np.random.default_rng(0).random(len(CURRENT_BIDS)) < missing_fraction, np.nan, CURRENT_BIDS)
    metrics = get_first_result(bidshade.replay(create_log(bid=CURRENT_BIDS, won=CURRENT_BID_WINS, current_bid=current)))
    assert metrics["saving_against_control"] == pytest.approx(metrics["saving_against_logged"])


@pytest.mark.parametrize("bias", ["unlogged signal", "near misses"])
def test_confounded_log_gets_no_estimate(bias):
    rng = np.random.default_rng(0)
    value, signal = rng.lognormal(1, 0.3, 30_000), rng.normal(size=30_000)
    price = 0.5 * value * np.exp(0.3 * signal + 0.3 * rng.normal(size=30_000))
    bid = (value * (0.5 if bias == "near misses" else np.minimum(0.5 * np.exp(0.4 * signal), 1))).round(2)
    reported = np.where((abs(np.log(bid / price)) < 0.3) & (rng.random(30_000) < 0.05), price, np.nan)
    log = {"value": value, "bid": bid, "won": bid >= price} | (
        {"market_price": reported} if bias == "near misses" else {}
    )
    assert get_first_result(bidshade.replay(log))["estimate"] is None
