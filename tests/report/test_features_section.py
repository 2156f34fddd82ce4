"""The replay report's section on feature importance."""

import math
from dataclasses import replace

import pytest
from sample_logs import create_interaction_log

from bidshade import read_log
from bidshade.backtest.replay.comparison import run_backtest
from bidshade.logs.options import LogOptions
from bidshade.report.replay_features import create_features_section

FEATURES = ("device", "country", "browser", "noise")


@pytest.fixture(scope="module")
def log():
    return read_log(create_interaction_log("device"), LogOptions(features=FEATURES))


def get_factors(section):
    """Return the odds factor at the end of each bar, keyed by the bar's label."""
    chart = section.panels[0].chart
    (bars,) = chart["data"]
    factors = [bars["base"] + length for length in bars["x"]]
    labels = [annotation["text"] for annotation in chart["layout"]["annotations"]]
    return dict(zip(labels, factors, strict=True))


def create_section_with(log, importances):
    backtest = run_backtest(log, ["unshaded"], detail=True)
    (result,) = backtest.results
    runs = (replace(result.runs[0], importances=importances),)
    return create_features_section(replace(backtest, results=(replace(result, runs=runs),)))


def test_price_determining_feature_and_pair_rank_first(log):
    section = create_features_section(run_backtest(log, ["unshaded", "landscape"], detail=True))
    factors = get_factors(section)
    assert [*factors][:2] == ["device", "browser x country"]
    assert factors["device"] > factors["browser x country"] > 2 and factors.get("noise", 1) < 1.2
    assert "as landscape had learned" in section.paragraphs[0]


@pytest.mark.parametrize(("policy", "detail"), [("unshaded", True), ("landscape", False)])
def test_section_is_empty_without_importances(log, policy, detail):
    section = create_features_section(run_backtest(log, [policy], detail=detail))
    assert not section.paragraphs and not section.panels


def test_negligible_effects_are_omitted(log):
    section = create_section_with(log, {"device": math.log(1.5), "noise": 0.001})
    assert get_factors(section) == pytest.approx({"device": 1.5})
    assert not create_section_with(log, {"noise": 0.001}).panels


def test_chart_is_limited_to_the_twelve_largest_effects(log):
    section = create_section_with(log, {f"f{index}": 1 / index for index in range(1, 41)})
    assert [*get_factors(section)] == [f"f{index}" for index in range(1, 13)]
    assert "The 12 largest of 40." in section.panels[0].caption


def test_both_long_names_of_a_pair_are_truncated(log):
    (label,) = get_factors(create_section_with(log, {f"{'a' * 500} x {'b' * 500}": 1.0}))
    assert "a x b" in label and len(label) < 50
