"""One experiment, read through the API, the metrics, the dashboard and the bid log."""

import random
import resource
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from command_line import run_command, run_json_command
from fleet.fixtures import suspend_process
from prometheus_client.parser import text_string_to_metric_families
from scipy import stats as scipy_stats
from server_process import ServerProcess, wait_until

from bidshade import Shader
from bidshade.core.statistics import compute_anytime_z

CONFIG = """
holdout = 0.2
bid_log = "bids"
[arms]
learner = { policy = "landscape", weight = 3 }
fixed = { policy = "fixed-ratio:ratio=0.5" }
[exchanges.default]
timeout = 1
"""
INJECTION_STRING = "<img src=x onerror=\"document.title='taken'\">"
PLACEMENTS = ["007", "Überschrift 東京", INJECTION_STRING]


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    rng, rows = random.Random(0), []
    with ServerProcess(tmp_path_factory.mktemp("experiment"), CONFIG) as server:
        for _ in range(1_000):
            value, placement = round(rng.uniform(2, 4), 2), rng.choice(PLACEMENTS)
            market_price = round(rng.lognormvariate(0, 0.4), 2)
            bid = server.request_bid(value, placement=placement, exchange="adx", features={"user": "SECRET"})
            won = bid["price"] >= market_price
            server.post("/v1/feedback", id=bid["id"], won=won, min_to_win=market_price)
            surplus = (value - bid["price"]) * won / 1000
            rows.append(bid | {"placement": placement, "market_price": market_price, "won": won, "surplus": surplus})
        stats = wait_until(lambda: (stats := server.get_stats())["pending"] == 0 and stats)
        server.stop()  # flushes the bid log
        yield SimpleNamespace(server=server.start(), rows=pd.DataFrame(rows), stats=stats)


def compute_expected_interval(sample, z):
    return pytest.approx([sample.mean() + sign * z * sample.sem() for sign in (-1, 1)], rel=1e-3)


def test_traffic_is_split_by_weight_and_each_arm_trains_on_its_own_bids(experiment):
    counts = experiment.rows.arm.value_counts()
    assert counts.to_dict() == pytest.approx({"holdout": 200, "learner": 600, "fixed": 200}, abs=50)
    assert experiment.stats["learned"] == counts.drop("holdout").to_dict()


def test_metrics_and_intervals_match_reference_by_arm_and_placement(experiment):
    tables = [(experiment.stats["arms"], experiment.rows)]
    for entry in experiment.stats["placements"]:
        tables.append((entry["arms"], experiment.rows[experiment.rows.placement == entry["placement"]]))
    assert len(tables) == 4
    for arms, table in tables:
        for arm, rows in table.groupby("arm"):
            metrics, z = arms[arm], compute_anytime_z(len(rows))
            samples = {"avg_bid": rows.price, "avg_cpm": rows.price[rows.won], "surplus_per_auction": rows.surplus}
            for name, sample in samples.items():
                assert metrics[name] == pytest.approx(sample.mean(), rel=1e-5)
                assert metrics["intervals"][name] == (
                    compute_expected_interval(sample, z) if len(sample) >= 30 else None
                )
            wilson = scipy_stats.binomtest(rows.won.sum(), len(rows)).proportion_ci(
                1 - 2 * scipy_stats.norm.sf(z), "wilson"
            )
            assert metrics["win_rate"] == rows.won.mean()
            assert metrics["intervals"]["win_rate"] == pytest.approx(wilson, rel=1e-3)
    assert sum(arm["bids"] for day in experiment.stats["days"] for arm in day["arms"].values()) == 1_000


def test_the_saving_is_measured_against_the_holdout(experiment):
    treatment, holdout = (experiment.rows[experiment.rows.arm == arm] for arm in ("learner", "holdout"))
    saving = experiment.stats["arms"]["learner"]["saving"]
    welch = scipy_stats.ttest_ind(treatment.surplus, holdout.surplus, equal_var=False).confidence_interval()
    assert saving["surplus_per_auction"] == pytest.approx(treatment.surplus.mean() - holdout.surplus.mean())
    low, high = saving["intervals"]["surplus_per_auction"]
    assert low < welch.low < welch.high < high  # an anytime-valid interval is wider than a fixed-sample one
    assert saving["wins_lost"] == pytest.approx(1 - treatment.won.mean() / holdout.won.mean())
    assert saving["cpm_cut"] == pytest.approx(
        1 - treatment.price[treatment.won].mean() / holdout.price[holdout.won].mean()
    )


def test_bid_log_is_valid_input_for_train_and_replay(experiment):
    directory = experiment.server.directory
    files = sorted(map(str, directory.glob("bids/*.parquet")))
    log = pd.concat(map(pd.read_parquet, files))
    columns = {"bid": "price", "market_price": "market_price", "placement": "placement", "arm": "arm"}
    for log_column, expected_column in columns.items():
        assert log[log_column].tolist() == experiment.rows[expected_column].tolist()
    assert "SECRET" not in log.to_csv()
    assert run_json_command("replay", *files, "--policy", "landscape", cwd=directory)["auctions"] == 1_000
    run_command("train", *files, "--out", "trained.bidshade", cwd=directory)
    assert Shader.load(directory / "trained.bidshade").outcome_count >= 990


def test_metrics_agree_with_the_stats_and_have_bounded_labels(experiment):
    def get_samples():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return {
            (sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples
        }

    def send_requests(name):
        server.http.get(f"/{name}")
        server.request_bid(0, exchange=name, placement=name, campaign=name)

    server = experiment.server
    assert get_samples()["bidshade_wins_total", "learner"] == experiment.stats["arms"]["learner"]["wins"]
    send_requests("first")
    series = get_samples().keys()
    for index in range(20):
        send_requests(f"name{index}")
    assert get_samples().keys() == series


def test_dashboard_refreshes_and_escapes_names(experiment, browser):
    server, page, errors, urls = experiment.server, browser.new_page(), [], []
    page.on("pageerror", errors.append)
    page.on("console", errors.append)
    page.on("request", lambda request: urls.append(request.url))
    page.goto(server.url)
    page.wait_for_selector("#curves polyline")
    assert "has saved" in page.inner_text("#answer") and "against bidding the value" in page.inner_text("#answer")
    assert all(name in page.inner_text("#placements") for name in PLACEMENTS)
    assert not page.inner_text("#alerts")
    for _ in range(20):
        server.request_bid(exchange=INJECTION_STRING)
    page.wait_for_selector("#alerts p")
    assert f"{INJECTION_STRING}: no notice has been received" in page.inner_text("#alerts")
    page.fill("#search", "über")
    page.wait_for_function("() => document.querySelectorAll('#placements tbody tr').length == 1")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.click("#off")
    wait_until(lambda: server.get("/v1/rollout")["mode"] == "off")
    assert (page.title(), page.locator("img").count(), errors) == ("bidshade", 0, [])
    assert all(url.startswith(server.url) for url in urls)
    page.close()


def test_dashboard_is_marked_stale_when_the_service_hangs_or_storage_fails(tmp_path, browser):
    with ServerProcess(tmp_path) as server:
        page = browser.new_page(viewport={"width": 390, "height": 300})
        page.goto(server.url)
        page.wait_for_selector("text=No traffic yet")
        assert "serve --demo" in page.inner_text("#answer")
        page.mouse.wheel(0, 5_000)
        with suspend_process(server.process):
            page.wait_for_selector("body.stale")
            assert "does not answer" in page.inner_text("#status") and page.locator("header").bounding_box()["y"] == 0
        page.wait_for_selector("body:not(.stale)")
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
        page.wait_for_selector("body.stale")
        assert "Storage" in page.inner_text("#status") and "Free some disk space" in page.inner_text("#alerts")
        page.close()


def test_rollout_change_applies_immediately_and_persists_across_restart(tmp_path):
    with ServerProcess(
        tmp_path, 'bid_log = "bids"\n[exchanges.default]\ntimeout = 1\n[rollout]\nmode = "shadow"'
    ) as server:
        shadow_bids = []
        for _ in range(40):
            shadow_bids.append(server.request_bid(3.0))
            server.send_notice("win", shadow_bids[-1]["id"], min_to_win=0.5)
        assert all(bid["price"] == 3 > bid["would_bid"] for bid in shadow_bids)
        wait_until(lambda: server.get_stats()["learned"] == {"landscape": 40})

        server.post("/v1/rollout", mode="shade", share=0.25)
        bids = pd.DataFrame([server.request_bid(3.0) for _ in range(400)])
        assert (bids.arm != "not-rolled-out").mean() == pytest.approx(0.25, abs=0.08)
        assert ((bids.price < 3) == (bids.arm == "landscape")).all()
        assert bids.price[bids.arm == "landscape"].median() < 1

        assert server.post("/v1/rollout", mode="off") == {"mode": "off", "share": 0.25, "stored": True}
        server.stop()
        server.start()
        assert {server.request_bid(3.0)["price"] for _ in range(50)} == {3}
    log = pd.read_parquet(tmp_path / "bids")
    assert np.allclose(log.would_bid[:40], [bid["would_bid"] for bid in shadow_bids])


def test_traffic_driver_totals_match_service_metrics(half_ratio_server, get_metric_delta, tmp_path):
    options = f"--url {half_ratio_server.url} --rows 300 --rate 0 --feedback min-to-win"
    traffic = run_json_command("drive", *options.split(), cwd=tmp_path)
    assert 0 < traffic["wins"] < traffic["bids"] <= traffic["auctions"] == 300
    for name in ("auctions", "bids", "wins", "spend"):
        assert get_metric_delta(name) == pytest.approx(traffic[name])
