import dataclasses
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from bidshade import InputError
from bidshade.backtest.exchange_loading import load_exchanges
from bidshade.backtest.exchange_study import study_exchanges
from bidshade.backtest.exchange_study.exchange_table import ExchangeTable, find_target_exchange
from bidshade.backtest.exchange_study.findings import check_findings
from bidshade.backtest.exchange_study.recommendation import recommend_exchange
from bidshade.backtest.exchange_study.regret import RegretCurve, measure_regret
from bidshade.report.exchange_text import format_recommendation

EXCHANGE_TABLE = ExchangeTable(("best", "target", "poor"), (0.10, 0.09, 0.05), (2.0, 1.5, 1.0))


def create_count_table(impressions, clicks):
    return ExchangeTable(("expensive", "cheap"), tuple(np.divide(clicks, impressions)), (2.0, 1.0), impressions, clicks)


def test_regrets_match_the_definitions_in_the_paper():
    runs = iter([[[1, 0, 0], [1, 0, 1]], [[0, 0, 1], [0, 0, 2]]])
    (result,) = measure_regret(EXCHANGE_TABLE, ["auto"], [0.2], 2, 2, mapper=lambda _, jobs: runs)
    assert result.checkpoints == (1, 2)
    assert result.quality.mean == pytest.approx((0.015, 0.045))
    assert result.quality.deviation == pytest.approx([np.std([0, 0.03], ddof=1)] * 2)
    assert (result.quality_regret, result.cost_regret) == pytest.approx((0.045, 0.00025))
    assert (result.impressions, result.expected_clicks, result.spend) == pytest.approx((2, 0.125, 0.0025))
    assert result.shares == {"best": (0.5, 0), "target": (0, 0), "poor": (0.5, 1)}


def test_study_is_serialisable_and_identical_with_threads_and_pickled_jobs():
    def run_study(mapper):
        return study_exchanges(EXCHANGE_TABLE, ["cs-ts", "knapsack:budget=1"], [0.2], 1234, 3, mapper=mapper)

    with ThreadPoolExecutor(3) as pool:
        threaded = run_study(lambda *arguments: pool.map(*pickle.loads(pickle.dumps(arguments))))
    assert threaded == run_study(map)
    assert [result.impressions == 1234 for result in threaded.results] == [True, False]
    assert {result.checkpoints[-1] for result in threaded.paper} == {10_000}
    json.dumps(dataclasses.asdict(threaded), allow_nan=False)


def test_horizon_defaults_to_the_round_count():
    default, explicit, shorter = measure_regret(
        EXCHANGE_TABLE, ["cs-etc", "cs-etc:horizon=900", "cs-etc:horizon=9"], [0], 900, 1
    )
    assert default.shares == explicit.shares != shorter.shares


@pytest.mark.parametrize(
    ("quality", "cost", "late_regret", "expected"),
    [((1, 2), (2, 1), 0.1, [True, True]), ((2, 1), (2, 1), 0.9, [False, False]), ((1, 2), (1, 1), 0.1, [False, True])],
)
def test_findings_are_derived_from_the_regrets(quality, cost, late_regret, expected):
    results = [
        dataclasses.replace(
            result,
            quality_regret=quality[index % 2],
            cost_regret=cost[index % 2],
            quality=RegretCurve((0.0, late_regret if result.policy == "cc-ucb" else 0.5), (0.0, 0.0)),
        )
        for index, result in enumerate(measure_regret(EXCHANGE_TABLE, ["cs-ucb", "cc-ucb"], [0.1, 0.5], 2, 1))
    ]
    assert [finding.reproduced for finding in check_findings(results)] == expected


def test_recommendation_reports_the_ctr_and_cost_reductions():
    result = recommend_exchange(EXCHANGE_TABLE, 0.2)
    assert (result.exchange, result.best_ctr_exchange, result.confidence) == ("target", "best", None)
    assert (result.ctr_given_up, result.cost_saved) == pytest.approx((0.1, 0.25))


def test_recommendation_confidence_rises_with_the_click_count():
    small, medium, large = (
        recommend_exchange(create_count_table((count, count), (count // 1000, count // 1000)), 0.1)
        for count in (10_000, 200_000, 10**7)
    )
    assert [result.too_few_clicks for result in (small, medium, large)] == [True, True, False]
    assert 0.5 < small.confidence < medium.confidence < large.confidence
    assert small.more_impressions > 20_000 and large.more_impressions is None
    assert recommend_exchange(create_count_table((500, 500), (0, 0)), 0.1).too_few_clicks


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ExchangeTable(("a",), (0.1,), (1,)), "two exchanges"),
        (lambda: ExchangeTable(("a", "a"), (0.1, 0.1), (1, 1)), "twice"),
        (lambda: ExchangeTable(("a", "b"), (0.1, 1.1), (1, 1)), "ctr of exchange 'b'"),
        (lambda: ExchangeTable(("a", "b"), (0.1, 0.1), (1,)), "cpm has 1"),
        (lambda: ExchangeTable(("a", "b"), (0.1, 0.1), (1, 1), (1, 1), (2, 0)), "more clicks"),
        (lambda: study_exchanges(EXCHANGE_TABLE, rounds=0), "rounds"),
        (lambda: study_exchanges(EXCHANGE_TABLE, alphas=[2]), "alpha"),
        (lambda: study_exchanges(EXCHANGE_TABLE, policies=[]), "list of policies"),
        (lambda: study_exchanges(EXCHANGE_TABLE, policies=["best"]), "unknown policy"),
    ],
)
def test_invalid_input_is_named_in_the_error(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_load_exchanges_reads_a_rate_table_and_a_log(tmp_path):
    table, log = tmp_path / "table.csv", tmp_path / "log.csv"
    table.write_text("exchange,ctr,cpm\na,0.5,2\nb,0,1\n")
    log.write_text("exchange,click,market_price,bid,won\nb,0,1,2,1\na,1,1,2,1\na,0,,3,1\na,0,9,2,0\nc,0,,2,0\n")
    assert load_exchanges(table) == ExchangeTable(("a", "b"), (0.5, 0.0), (2.0, 1.0))
    result = load_exchanges(log)  # one win has no market price, so all costs are prices paid
    assert (result.names, result.ctr, result.cpm, result.impressions) == (("a", "b"), (0.5, 0.0), (2.5, 2.0), (2, 1))
    assert "Left out 2 auction(s) that were not won." in result.notes


def test_ipinyou_log_has_too_few_clicks_for_a_recommendation(shared_directory):
    table = load_exchanges(shared_directory / "data" / "ipinyou-1458.parquet")
    result = recommend_exchange(table, 0.1)
    assert sum(table.impressions) == 200_000
    assert result.too_few_clicks and result.more_impressions > 0


@pytest.mark.parametrize("column", ["bid", "value"])
def test_minimums_to_win_are_not_compared_with_prices_paid(column):
    exchange, clicks = ["minimums", "paid"] * 2_000, ([1, 1] + [0] * 18) * 200
    log = {"exchange": exchange, "click": clicks, column: [2.0, 1.8] * 2_000, "market_price": [1.0, 1.8] * 2_000}
    table = load_exchanges(log)
    assert table.cpm == pytest.approx((2.0, 1.8)) and recommend_exchange(table, 0.3).exchange == "paid"


def test_exchange_with_too_little_data_is_excluded_from_the_recommendation():
    impressions, clicks = (10**6, 10**6, 20), (1_000, 980, 1)
    table = ExchangeTable(("expensive", "cheap", "thin"), (0.001, 0.00098, 0.05), (2, 1, 0.5), impressions, clicks)
    result = recommend_exchange(table, 0.2)
    assert (result.exchange, result.too_little_data, result.too_few_clicks) == ("cheap", ("thin",), False)
    assert "thin, for lack of data" in format_recommendation(result)
    assert result.confidence_among_all < result.confidence


@pytest.mark.parametrize("header", ["exchange,impressions,clicks,cpm,ctr", "Exchange,Impressions,Clicks,Spend,other"])
def test_table_with_counts_gives_a_confidence(tmp_path, header):
    (tmp_path / "table.csv").write_text(f"{header}\na,1000,100,2,0.1\nb,1000,20,1,0.02\n")
    table = load_exchanges(tmp_path / "table.csv")
    assert table == ExchangeTable(("a", "b"), (0.1, 0.02), (2.0, 1.0), (1000, 1000), (100, 20))
    assert recommend_exchange(table, 0.1).confidence > 0.99


def test_recommendation_text_reports_zero_clicks():
    result = recommend_exchange(create_count_table((500, 500), (0, 0)), 0.1)
    assert format_recommendation(result).startswith("There are no clicks")


@pytest.mark.parametrize("spread", [0.2, 0.8])
def test_recommendation_with_90_percent_confidence_is_calibrated(spread):
    rng, is_correct = np.random.default_rng(0), []
    for _ in range(250):
        size = rng.integers(3, 8)
        ctr, cpm = 0.002 * rng.lognormal(0, spread, size), rng.lognormal(0, 0.3, size)
        impressions = (10 ** rng.uniform(1.3, 6, size)).astype(int)
        clicks = rng.binomial(impressions, ctr)
        names = tuple(map(str, range(size)))
        table = ExchangeTable(names, tuple(clicks / impressions), tuple(cpm), tuple(impressions), tuple(clicks))
        with mock.patch("bidshade.backtest.exchange_study.recommendation._SAMPLE_SIZE_FACTORS", ()):
            result = recommend_exchange(table, 0.2)
        eligible = [index for index in range(size) if names[index] not in result.too_little_data]
        if (result.confidence or 0) >= 0.9:
            is_correct.append(int(result.exchange) == eligible[find_target_exchange(ctr[eligible], cpm[eligible], 0.2)])
        if (result.confidence_among_all or 0) >= 0.9:
            is_correct.append(int(result.exchange) == find_target_exchange(ctr, cpm, 0.2))
    assert len(is_correct) > 80 and np.mean(is_correct) >= 0.9
