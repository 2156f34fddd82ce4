"""Reports written by the command line, and opened in Chromium."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from command_line import run_command, run_json_command
from sample_logs import create_interaction_log, simulate_auctions

INJECTION_STRINGS = [
    "</script><script>ran=1",
    '<img src="x" onerror="ran=1">',
    '<a href="x">a</a>&amp;<b>b',
    "%{y} {{ 7*7 }} 007 öü",
]

FITS_VIEWPORT_SCRIPT = """() => [...document.querySelectorAll("td, .card, .main-svg, .legendtext, .xtick")]
    .every(node => node.getBoundingClientRect().right <= innerWidth && !(node.scrollWidth > node.offsetWidth + 1))"""


@pytest.fixture
def report_opener(browser):
    """Yield a function that opens a report, asserts the invariants common to all reports, and returns the page."""
    pages = []

    def open_report(path):
        page, errors, requests = browser.new_page(), [], []
        pages.append(page)
        page.on("console", lambda message: message.type in ("error", "warning") and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_selector("body.drawn", timeout=120_000)
        assert errors == [] and requests == [path.as_uri()]
        assert 0 < page.locator(".chart").count() == page.locator(".chart:has(.main-svg)").count()
        assert page.evaluate("window.ran") is None and page.locator("img, .chart a").count() == 0
        assert not {"nan", "nan%", "None", "inf"} & set(page.inner_text("body").split())
        assert path.stat().st_size < 10_000_000
        page.set_viewport_size({"width": 390, "height": 800})
        page.wait_for_function(FITS_VIEWPORT_SCRIPT)
        assert page.evaluate("[...document.querySelectorAll('.chart')].every(chart => !chart._fullLayout.dragmode)")
        page.set_viewport_size({"width": 1280, "height": 800})
        return page

    yield open_report
    for page in pages:
        page.close()


def replace_column(table, column, values):
    return table.set_column(table.column_names.index(column), column, pa.array(values))


def add_logged_bids(table):
    bids = (table["value"].to_numpy() * np.random.default_rng(0).uniform(0.1, 1, len(table))).round(2)
    won = bids >= np.maximum(table["market_price"], table["floor"])
    return table.append_column("bid", pa.array(bids)).append_column("won", pa.array(won))


def test_demo_report_contains_the_expected_panels(tmp_path, report_opener):
    stdout = run_command("demo", cwd=tmp_path).stdout
    page = report_opener(tmp_path / "bidshade-report.html")
    assert page.inner_text("h1").startswith("Against your current bids, shading would have saved")
    assert page.inner_text(".answer") in stdout
    assert {
        "Cost against wins kept", "Target against actual win rate", "Skipping unlikely bids", "Prices and values",
        "Cost per impression so far", "Surplus so far", "Regret so far", "Mean bid by day", "All placements",
        "Cost per impression by day", "The busiest placements", "Bidding and learning", "Where auto buys",
    } <= set(page.locator("h3").all_inner_texts())  # fmt: skip
    text = page.inner_text("body")
    assert "landscape:keep_wins=0.85" in text and "simulated" in text and "iPinYou" not in text


def test_replay_report_matches_json_and_escapes_names(tmp_path, report_opener):
    names = [*INJECTION_STRINGS, "long" * 5_000] * 800
    table = replace_column(add_logged_bids(simulate_auctions()), "placement", names).append_column(
        "campaign", pa.array(names)
    )
    pq.write_table(table, tmp_path / "log.parquet")
    budget = f"{INJECTION_STRINGS[0]}=0.2"
    body = run_json_command("replay", "log.parquet", "--budget", budget, "--report", "out.html", cwd=tmp_path)
    page = report_opener(tmp_path / "out.html")
    assert set(INJECTION_STRINGS) <= set(page.locator("td").all_inner_texts())
    header = page.inner_text("header")
    assert f"{body['logged']['wins']:,} to {body['results'][0]['wins']:,}" in header
    assert "Against your logged bids" in header and "not held to this budget" in page.inner_text(".caveat")
    pacing = page.locator("section", has=page.get_by_role("heading", name="Budget pacing"))
    assert pacing.locator("h3").inner_text() == f"Campaign {INJECTION_STRINGS[0]}"
    assert 0.15 < float(pacing.locator("td").nth(1).inner_text()) <= 0.2


def test_feature_names_are_escaped(tmp_path, report_opener):
    pq.write_table(create_interaction_log(INJECTION_STRINGS[2]), tmp_path / "log.parquet")
    options = ["--feature", INJECTION_STRINGS[2], "--feature", "country", "--feature", "browser"]
    run_command("replay", "log.parquet", *options, "--report", "out.html", cwd=tmp_path)
    section = report_opener(tmp_path / "out.html").locator("section", has_text="Features that matter")
    assert section.locator(".annotation-text").all_text_contents()[:2] == [INJECTION_STRINGS[2], "browser x country"]


def test_report_on_partially_priced_log_shows_bounds_and_marks_estimates(tmp_path, report_opener):
    table = add_logged_bids(simulate_auctions(20_000))
    partial_prices = pa.array(table["market_price"].to_numpy(), mask=np.arange(len(table)) % 4 > 0)
    pq.write_table(replace_column(table, "market_price", partial_prices), tmp_path / "log.parquet")
    run_command("replay", "log.parquet", "--report", "out.html", cwd=tmp_path)
    page = report_opener(tmp_path / "out.html")
    assert "shading would probably have saved" in page.inner_text("h1")
    assert "estimate, not a measurement" in page.inner_text("header") and "hard bounds" in page.inner_text(".cards")
    legends = page.locator(".legendtext").all_text_contents()
    assert "landscape (bounds)" in legends and "true" not in legends
    assert "Regret so far" not in page.locator("h3").all_inner_texts()


def test_report_renders_for_a_single_lost_auction(tmp_path, report_opener):
    (tmp_path / "log.csv").write_text("value,market_price\n1,5\n")
    run_command("replay", "log.csv", "--report", "out.html", cwd=tmp_path)
    page = report_opener(tmp_path / "out.html")
    assert page.inner_text("h1") == "landscape would have won 0 of 1 auctions"
    assert "Features that matter" not in page.inner_text("body")


def test_exchange_names_are_escaped_in_labels_and_hover_text(tmp_path, report_opener):
    pyarrow.csv.write_csv(
        replace_column(simulate_auctions(), "exchange", INJECTION_STRINGS * 1000), tmp_path / "log.csv"
    )
    run_command(
        "exchanges", "log.csv", "--policy", "auto", "--rounds", 2000, "--runs", 2, "--report", "out.html", cwd=tmp_path
    )
    page = report_opener(tmp_path / "out.html")
    assert set(INJECTION_STRINGS) & set(page.locator(".chart").first.locator(".legendtext").all_text_contents())
    share_chart = page.locator("figure", has_text="Where auto buys")
    assert set(INJECTION_STRINGS) == set(share_chart.locator(".legendtext").all_text_contents())
    share_chart.locator(".nsewdrag").hover(force=True)
    share_chart.locator(".hoverlayer .legend").wait_for()
    assert all(name in share_chart.locator(".hoverlayer").text_content() for name in INJECTION_STRINGS)
    text = page.inner_text("body")
    for expected_text in (
        "Figure 1: cost regret of CS-UCB",
        "Figure 4: quality regret of CC-UCB",
        "eproduced: ",
        "routing alone",
    ):
        assert expected_text in text
