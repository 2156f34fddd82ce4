"""Deployment, backup and configuration reloads on a running service, and the example clients."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
from command_line import run_command
from fleet.fixtures import REDIS_SERVER_PATH, Fleet, suspend_process
from server_process import STARTUP_TIMEOUT_SECONDS, ServerProcess, wait_until

import bidshade
from bidshade import Shader

EXAMPLES = Path(__file__).parents[2] / "examples"
CONFIG = "holdout = 0\n[exchanges.default]\ntimeout = 600\n[budgets.c]\namount = 100"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Return two model files, which bid about 0.30 and about 2.00 for a value of 3."""
    directory = tmp_path_factory.mktemp("models")
    for name, price, count in (("cheap", 0.3, 2_000), ("expensive", 2.0, 3_000)):
        bidshade.train({"value": [3.0] * count, "market_price": [price] * count}, out=directory / f"{name}.bidshade")
    return directory / "cheap.bidshade", directory / "expensive.bidshade"


@pytest.fixture(params=["sqlite", "fleet"])
def servers(request, tmp_path):
    if request.param == "sqlite":
        with ServerProcess(tmp_path, CONFIG) as server:
            yield [server]
    elif REDIS_SERVER_PATH is None:
        pytest.skip("redis-server, or the program that REDIS_SERVER names, is not on PATH")
    else:
        with Fleet(tmp_path, CONFIG) as fleet:
            fleet.start_servers(2)
            yield [fleet.get_follower(), fleet.wait_for_leader()]


def get_median_price(server):
    return sorted(server.request_bid(3.0)["price"] for _ in range(5))[2]


def test_deploy_rollback_and_backup_keep_budgets_results_and_ids(servers, models, tmp_path):
    first, (cheap, expensive) = servers[0], models
    assert "no earlier model" in run_command("deploy", "--rollback", "--url", first.url, status=1).stderr
    first_bid = first.request_bid(3.0, campaign="c")
    run_command("deploy", cheap, "--url", first.url)
    assert get_median_price(first) < 0.5
    run_command("deploy", expensive, "--url", first.url)
    wait_until(lambda: all(get_median_price(server) > 1.9 for server in servers))
    assert servers[-1].send_notice("win", first_bid["id"]) == 200
    assert "2,000 results" in run_command("deploy", "--rollback", "--url", first.url).stdout
    wait_until(lambda: all(get_median_price(server) < 0.5 for server in servers))
    assert "no earlier model" in run_command("deploy", "--rollback", "--url", first.url, status=1).stderr
    Shader("ts").save(tmp_path / "other.bidshade")
    assert (
        "is incompatible with policy"
        in run_command("deploy", tmp_path / "other.bidshade", "--url", first.url, status=1).stderr
    )
    run_command("backup", tmp_path / "exported.bidshade", "--url", first.url)
    assert Shader.load(tmp_path / "exported.bidshade").outcome_count == 2_000
    second_bid = first.request_bid(3.0, campaign="c")
    run_command("backup", tmp_path / "copy.sqlite", "--url", first.url)
    with ServerProcess(tmp_path / "restored", CONFIG, "--state", tmp_path / "copy.sqlite") as restored:
        assert restored.send_notice("win", second_bid["id"]) == restored.send_notice("win", first_bid["id"]) == 200
        stats = restored.get_stats()
        assert (stats["wins"], get_median_price(restored) < 0.5) == (2, True)
        assert stats["budgets"]["c"]["spent"] == pytest.approx(
            (first_bid["price"] + second_bid["price"]) / 1000, abs=1e-5
        )


def test_sighup_applies_a_valid_config_and_rejects_an_invalid_one(servers):
    def assert_reload(config, expected):
        for server in servers:
            assert server.reload_config(server.config.replace(CONFIG, config)) == expected

    first = servers[0]
    first_bid = first.request_bid(3.0, campaign="c")
    new_config = 'arms = { half = { policy = "fixed-ratio:ratio=0.5" } }\n' + CONFIG.replace("100", "50")
    assert_reload(new_config, "reread")
    for invalid_config in ("holdout = 2", "tick = 0.5", 'arms = { half = { policy = "ts" } }'):
        assert_reload(invalid_config, "rejected")
        assert [problem["kind"] for problem in first.get("/healthz")["problems"]] == ["the settings"]
        assert (first.request_bid(3.0)["price"], first.send_notice("win", first_bid["id"])) == (1.5, 200)
    assert_reload(new_config, "reread")
    wait_until(lambda: first.get_stats()["wins"] == 1 and first.get("/healthz")["status"] == "ok")
    assert first.get_stats()["budgets"]["c"]["limit"] == 50


def test_reload_applies_only_valid_edited_settings(tmp_path):
    def assert_reload(config, expected="reread"):
        assert server.reload_config(config) == expected

    with ServerProcess(tmp_path, CONFIG) as server:
        server.send_notice("win", server.request_bid(3.0, campaign="c")["id"])
        assert_reload(CONFIG + '\ntimezone = "Europe/London"', "rejected")
        assert_reload('policy = "landscape:keep_wins=0.5"\nbid_log = "config.toml/bids"\n' + CONFIG, "rejected")
        server.post("/v1/budgets", campaign="c", amount=5_000)
        assert_reload(CONFIG.replace("100", "200"))
        assert_reload(CONFIG)
        budget = server.get_stats()["budgets"]["c"]
        assert (budget["limit"], budget["spent"] > 0, server.request_bid()["policy"]) == (100, True, "landscape")
        server.post("/v1/rollout", mode="off")
        assert_reload(CONFIG + '\n[rollout.campaigns.q]\nmode = "off"')
        assert server.get("/v1/rollout") == {"mode": "off", "share": 1, "campaigns": {"q": {"mode": "off"}}}


def test_lone_surrogate_fails_only_its_batch_item(half_ratio_server):
    first, second = half_ratio_server.http.post(
        "/v1/bids", content=rb'[{"value":2},{"value":2,"placement":"\ud83d"}]'
    ).json()
    assert (first["price"], second["status"]) == (1, 400)


def test_model_option_deploys_each_file_once(tmp_path, models):
    cheap, expensive = models
    with ServerProcess(tmp_path, CONFIG, "--model", cheap) as server:
        server.stop()
        server.options = ("--model", expensive)
        assert get_median_price(server.start()) > 1.9
        run_command("deploy", "--rollback", "--url", server.url)
        server.stop()
        assert get_median_price(server.start()) < 0.5


def test_check_option_validates_the_config_and_creates_no_files(tmp_path):
    (tmp_path / "config.toml").write_text(CONFIG)
    assert "good" in run_command("serve", "--check", "--config", "config.toml", cwd=tmp_path).stdout
    for invalid_config, message in (
        ('policy = "best"', "unknown policy"),
        ('bid_log = "config.toml/bids"', "cannot be written"),
        ('[routing]\npolicy = "best"', "unknown policy"),
    ):
        (tmp_path / "config.toml").write_text(invalid_config)
        assert message in run_command("serve", "--check", "--config", "config.toml", cwd=tmp_path, status=1).stderr
    assert os.listdir(tmp_path) == ["config.toml"]  # noqa: PTH208


def test_stale_unix_socket_is_replaced_after_a_kill(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the path of a Unix socket has a short length limit
    with ServerProcess(tmp_path, CONFIG, "--socket", "api.sock") as server:
        server.kill()
        server.start()
        with httpx.Client(transport=httpx.HTTPTransport(uds="api.sock")) as client:
            assert client.post("http://localhost/v1/bid", json={"value": 2}).json()["price"]
        server.stop()
    assert not (tmp_path / "api.sock").exists()


def test_demo_bids_on_simulated_traffic_and_leaves_no_files(tmp_path):
    with ServerProcess(tmp_path, "", "--demo") as server:
        assert "compiling" in server.log_text
        wait_until(lambda: (server.get_stats()["saving"] or {}).get("current_bid_share") == 1, STARTUP_TIMEOUT_SECONDS)
        server.stop()
    assert {path.name for path in tmp_path.iterdir()} == {"config.toml", "server.log"}


@pytest.mark.parametrize(
    ("executable", "command"), [("node", ["node", "bidder.mjs"]), ("javac", ["java", "Bidder.java"])]
)
def test_example_bidder_shades_and_falls_back_on_timeout(half_ratio_server, get_metric_delta, executable, command):
    if not shutil.which(executable):
        pytest.skip(f"{executable} is not on PATH")

    def run_bidder(timeout_ms):
        arguments = [*command, half_ratio_server.url, "2.40", "1.68", str(timeout_ms)]
        return float(subprocess.run(arguments, cwd=EXAMPLES, capture_output=True, check=True, timeout=120).stdout)

    assert (run_bidder(60_000), get_metric_delta("wins")) == (1.2, 1)
    with suspend_process(half_ratio_server.process):
        assert run_bidder(200) == 1.68


def test_alert_rules_pass_promtool_and_use_existing_metrics(half_ratio_server):
    if not shutil.which("promtool"):
        pytest.skip("promtool is not on PATH")
    subprocess.run(["promtool", "test", "rules", Path(__file__).with_name("alerts_test.yml")], check=True)
    names = set(re.findall(r"bidshade_\w+", (EXAMPLES / "alerts.yml").read_text())) - {"bidshade_saving"}
    metrics = half_ratio_server.http.get("/metrics").text
    assert [name for name in names if name not in metrics] == []


def test_follower_rejects_a_policy_change_for_an_unstored_arm(tmp_path):
    if REDIS_SERVER_PATH is None:
        pytest.skip("redis-server, or the program that REDIS_SERVER names, is not on PATH")
    with Fleet(tmp_path, CONFIG) as fleet:
        fleet.start_servers(2)
        follower = fleet.get_follower()
        for policy, expected in (("fixed-ratio:ratio=0.5", "reread"), ("ts", "rejected")):
            arms = f'arms = {{ half = {{ policy = "{policy}" }} }}\n'
            assert follower.reload_config(arms + follower.config) == expected
        assert follower.request_bid(3.0)["price"] == 1.5
