"""Data attribution, report text and atomic writing, tested without a browser."""

import shutil

import pytest
from sample_logs import simulate_auctions

from bidshade import read_log
from bidshade.backtest.replay import tradeoffs
from bidshade.backtest.replay.comparison import run_backtest
from bidshade.logs.options import LogOptions
from bidshade.report.data_attribution import get_data_attribution
from bidshade.report.page import ReportPage, write_page
from bidshade.report.replay_tradeoffs import create_tradeoffs_section


def test_ipinyou_attribution_requires_a_matching_name_or_format(shared_directory, tmp_path):
    renamed_path = shutil.copy(shared_directory / "data/ipinyou-native/train.log.txt", tmp_path / "mine.txt")
    (unrelated_path := tmp_path / "own.csv").write_text("value,market_price\n1,0.5\n")
    assert "iPinYou" in get_data_attribution([shared_directory / "data/ipinyou-week.parquet"], LogOptions())
    assert "iPinYou" in get_data_attribution([renamed_path], LogOptions())
    assert get_data_attribution([unrelated_path], LogOptions()) is None


def test_tradeoffs_section_reports_the_row_limit(monkeypatch):
    monkeypatch.setattr(tradeoffs, "MAX_TRADEOFF_ROWS", 1000)
    result = run_backtest(read_log(simulate_auctions()))
    section = create_tradeoffs_section(result, tradeoffs.compute_tradeoffs(result.log, result.config))
    assert "only the first 1,000 of the 4,000" in section.paragraphs[0]


def test_interrupted_write_preserves_the_existing_report(tmp_path, monkeypatch):
    def raise_interrupt(descriptor):
        raise KeyboardInterrupt

    (path := tmp_path / "report.html").write_text("old")
    monkeypatch.setattr("os.fsync", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_page(path, ReportPage("log", "headline", [], [], []))
    assert [*tmp_path.iterdir()] == [path] and path.read_text() == "old"
