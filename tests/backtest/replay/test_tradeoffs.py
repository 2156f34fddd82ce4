import pyarrow as pa
import pytest
from sample_logs import simulate_auctions

import bidshade
from bidshade import read_log
from bidshade.backtest.replay.comparison import run_backtest
from bidshade.backtest.replay.config import ALL_CAMPAIGNS, ReplayConfig
from bidshade.backtest.replay.tradeoffs import compute_tradeoffs


@pytest.fixture(scope="module")
def log():
    return read_log(simulate_auctions(20_000))


@pytest.fixture(scope="module")
def tradeoff_results(log):
    return compute_tradeoffs(log, ReplayConfig(budgets={ALL_CAMPAIGNS: 0.01}), seeds=[3])


def test_point_spec_reproduces_its_metrics_without_the_budget(log, tradeoff_results):
    points = [
        tradeoff_results.max_surplus_point,
        tradeoff_results.keep_wins_points[2],
        tradeoff_results.win_rate_points["ts"][1],
        tradeoff_results.min_win_probability_points[-1],
    ]
    replayed = run_backtest(log, [point.policy_spec for point in points], seeds=[3])
    assert [result.measured_metrics for result in replayed.results] == [point.metrics for point in points]


def test_keep_wins_raises_cpm_and_min_chance_reduces_the_bid_count(tradeoff_results):
    lowest, *_, highest = (point.metrics for point in tradeoff_results.keep_wins_points)
    assert lowest.wins < highest.wins <= tradeoff_results.unshaded_metrics.wins
    assert lowest.avg_cpm < highest.avg_cpm < tradeoff_results.unshaded_metrics.avg_cpm
    assert (
        tradeoff_results.min_win_probability_points[-1].bid_count
        < tradeoff_results.min_win_probability_points[0].bid_count
        <= tradeoff_results.max_surplus_point.bid_count
    )


def test_ts_arms_scale_with_the_tick():
    log = read_log(pa.table({"value": [900.0] * 3000, "market_price": [300.0] * 3000}))
    assert compute_tradeoffs(log, ReplayConfig(tick=1)).win_rate_points["ts"][-1].metrics.win_rate > 0.5


def test_log_without_prices_has_no_tradeoffs():
    assert compute_tradeoffs(read_log(pa.table({"value": [2.0], "bid": [1.0], "won": [1]})), ReplayConfig()) is None


def test_point_spec_reproduces_its_metrics_with_custom_tick_and_seeds():
    log = read_log(simulate_auctions())
    tradeoff_results = compute_tradeoffs(log, ReplayConfig(tick=0.05), seeds=[3, 4])
    for point in (tradeoff_results.keep_wins_points[2], tradeoff_results.win_rate_points["ts"][2]):
        replayed = bidshade.replay(log, point.policy_spec, tick=0.05, seed=3, seeds=2)
        assert replayed.backtest.results[0].measured_metrics == point.metrics
