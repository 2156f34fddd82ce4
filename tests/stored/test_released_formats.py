"""Test that the models and stores of every released format load without loss.

write_release.py wrote version-1.zip with the code of commit 7e71674, and version-2.zip with that of c0b9bb5. The
archives must never be regenerated.
"""

import copy
import json
import subprocess
import sys
import zipfile
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow.parquet as pq
import pytest
from fleet.fixtures import REDIS_SERVER_PATH, RedisProcess
from server_process import STARTUP_TIMEOUT_SECONDS, ServerProcess, wait_until

from bidshade import Budget, Router, Shader
from bidshade.core.saved import State
from bidshade.routing.choice import Choice
from bidshade.shading.runtime.runner import get_runner

ARCHIVES = {version: Path(__file__).with_name(f"version-{version}.zip") for version in (1, 2)}
EXPECTED = {version: json.loads(zipfile.Path(path, "expected.json").read_bytes()) for version, path in ARCHIVES.items()}
# A model is named by its format version and its file's stem, as in "2/landscape".
MODELS = {f"{version}/{stem}": model for version in ARCHIVES for stem, model in EXPECTED[version]["models"].items()}
# These policies may change if they keep their trained state. All others must reproduce the recorded bids exactly.
CHANGEABLE_POLICIES = ("landscape", "logistic", "lognormal", "particle-ts")
APPROXIMATE_MODELS = [name for name in MODELS if name.partition("/")[2].startswith(CHANGEABLE_POLICIES)]
EXACT_MODELS = [name for name in MODELS if name not in APPROXIMATE_MODELS]
BID_TOLERANCE, PROBABILITY_TOLERANCE = 0.1, 0.1


@pytest.fixture
def archive_directory(tmp_path):
    for version, path in ARCHIVES.items():
        with zipfile.ZipFile(path) as archive:
            archive.extractall(tmp_path / str(version))
    return tmp_path


def load_model(archive_directory, name):
    version, stem = name.split("/")
    return Shader.load(archive_directory / version / "models" / f"{stem}.bidshade")


def run_auction(shader, name, auction, min_to_win):
    bid = shader.bid(**auction, campaign="spring")
    won = bid.price is not None and bid.price >= min_to_win
    shader.observe(bid, won, min_to_win if MODELS[name]["tells_minimum"] else None)
    return bid.price


def run_recorded_auctions(shader, name):
    return [run_auction(shader, name, step["auction"], step["least"]) for step in MODELS[name]["sequel"]]


def compute_bid_ratios(shader, name):
    """Return each probe's bid divided by its recorded bid. The median of 51 bids excludes exploration."""
    return np.array(
        [
            np.median([shader.bid(**probe["auction"]).price or 0 for _ in range(51)]) / probe["bid"]
            for probe in MODELS[name]["probes"]
        ]
    )


def compute_mean_bid_error(shader, name):
    """Return the mean relative error of the probes' bids; after training, one probe may exceed the tolerance."""
    return np.mean(abs(compute_bid_ratios(shader, name) - 1))


def assert_metrics(actual, expected):
    """Assert that each entry of `actual` has the metrics in `expected`. Additional metrics are ignored."""
    for key, metrics in expected.items():
        assert {name: actual[key][name] for name in metrics} == pytest.approx(metrics), key


@pytest.mark.parametrize("name", MODELS)
def test_loaded_model_preserves_policy_and_budget(archive_directory, name):
    shader, expected = load_model(archive_directory, name), MODELS[name]
    assert (shader.policy, shader.outcome_count) == (expected["policy"], expected["outcomes"])
    spending = shader.spending("spring")
    if name.startswith("2/"):  # format 2 reserved the pending bid's expected cost, not its full price
        with zipfile.ZipFile(archive_directory / "2" / "models" / f"{name[2:]}.bidshade") as archive:
            (account,) = np.load(archive.open("accounts.npy"))
        reserved = min(account["held"][account["current"]], account["open"][account["current"]]) / 100_000
        expected = expected | {"spending": expected["spending"] | {"held": reserved}}
    assert spending == pytest.approx(expected["spending"])
    shader.set_budget("spring", Budget(**EXPECTED[1]["budget"]))  # raises if the schedule differs

    expiry_timestamp = expected["saved_at"] + 2 * EXPECTED[1]["budget"]["horizon"]
    bid = shader.bid(3.0, "top", floor=0.5, timestamp=expiry_timestamp, campaign="spring")
    shader.observe(bid, won=True)
    shader.save(archive_directory / "again.bidshade")
    reloaded = Shader.load(archive_directory / "again.bidshade")
    spent = expected["spending"]["spent"] + bid.price / 1000
    assert reloaded.spending("spring")["spent"] == pytest.approx(spent)
    assert reloaded.spending("spring")["held"] <= expected["spending"]["held"]
    assert reloaded.outcome_count == expected["outcomes"] + 1


@pytest.mark.parametrize("name", EXACT_MODELS)
def test_loaded_model_reproduces_recorded_bids(archive_directory, name):
    assert run_recorded_auctions(load_model(archive_directory, name), name) == [
        step["bid"] for step in MODELS[name]["sequel"]
    ]


@pytest.mark.parametrize("name", APPROXIMATE_MODELS)
def test_loaded_model_bids_are_within_tolerance(archive_directory, name):
    shader = load_model(archive_directory, name)
    if shader.name == "landscape":  # the released versions did not add exploration noise to every bid
        get_runner(shader).arrays.constants["effective_value_noise"] = 0
    # A single bid may differ more where surplus is flat.
    assert compute_mean_bid_error(shader, name) < BID_TOLERANCE / 3
    # A migration bug may appear only after further training or another save.
    run_recorded_auctions(shader, name)
    shader.save(archive_directory / "again.bidshade")
    assert compute_mean_bid_error(Shader.load(archive_directory / "again.bidshade"), name) < BID_TOLERANCE


@pytest.mark.parametrize("name", APPROXIMATE_MODELS)
def test_untrained_model_bids_exceed_tolerance(name):
    assert compute_mean_bid_error(Shader(MODELS[name]["policy"]), name) > BID_TOLERANCE


@pytest.mark.parametrize("name", APPROXIMATE_MODELS)
def test_loaded_model_preserves_win_probabilities(archive_directory, name):
    shader = load_model(archive_directory, name)
    for probe in MODELS[name]["probes"]:
        # Use the median bid, because `explain` samples prices around its bid, and one bid may explore at the value.
        bids = sorted((shader.bid(**probe["auction"]) for _ in range(5)), key=lambda bid: bid.price or 0)
        explanation = shader.explain(bids[2])
        win_probability = np.interp(probe["bid"], explanation.prices, explanation.chances)
        assert win_probability == pytest.approx(probe["chance"], abs=PROBABILITY_TOLERANCE), probe


@pytest.mark.parametrize("name", APPROXIMATE_MODELS)
def test_loaded_model_adapts_to_lower_prices(archive_directory, name):
    shader, steps = load_model(archive_directory, name), MODELS[name]["sequel"]
    timestamp_override = {"timestamp": steps[-1]["auction"]["timestamp"]}
    for step in steps * 100:
        run_auction(
            shader, name, step["auction"] | timestamp_override, max(step["least"] / 2, step["auction"]["floor"])
        )
    assert np.mean(compute_bid_ratios(shader, name)) < 0.85


@pytest.mark.parametrize("version", ARCHIVES)
def test_loaded_router_preserves_totals_and_accepts_outcomes(archive_directory, version):
    router, expected = Router.load(archive_directory / str(version) / "router.bidshade"), EXPECTED[version]["router"]
    assert_metrics({name: vars(totals) for name, totals in router.totals().items()}, expected["totals"])
    for step in expected["sequel"]:
        assert router.choose().exchange in router.exchanges  # the current policy may differ from the recorded choice
        assert router.observe(Choice([step["exchange"]]), **step["report"])
    router.save(archive_directory / "again.bidshade")
    assert Router.load(archive_directory / "again.bidshade").totals() == router.totals()


@pytest.fixture(params=[f"{version}/{name}" for version in ARCHIVES for name in ("stopped", "killed", "fleet")])
def store(request, archive_directory):
    """Yield a released store's directory and its address for `--state`."""
    directory = archive_directory / request.param
    if directory.name != "fleet":
        yield directory, str(directory / "bidshade.sqlite")
        return
    if REDIS_SERVER_PATH is None:
        pytest.skip("redis-server, or the executable set in REDIS_SERVER, is not on PATH")
    with RedisProcess(archive_directory / "redis") as redis:
        for dump in (directory / "redis").iterdir():
            redis.client.restore(unquote(dump.name), 0, dump.read_bytes())
        yield directory, redis.url


def create_server(directory, address):
    spool_config = 'spool = "spool.sqlite"' if directory.name == "fleet" else ""
    return ServerProcess(directory, spool_config + EXPECTED[int(directory.parent.name)]["config"], "--state", address)


def assert_service_totals(server, expected):
    def get_settled_stats():
        stats = server.get_stats()
        is_idle = not stats["pending"] and not stats["process"]["spooled_bytes"]
        return is_idle and stats["bids"] >= expected["totals"]["bids"] and stats

    stats = wait_until(get_settled_stats, STARTUP_TIMEOUT_SECONDS)
    assert_metrics({"totals": stats}, {"totals": expected["totals"]})
    assert stats["losses"] == stats["bids"] - stats["wins"]
    assert_metrics(stats["arms"], expected["arms"])
    assert_metrics(stats["routing"], expected["routing"])
    assert stats["budgets"]["spring"]["spent"] == pytest.approx(expected["budget_spent"])
    assert stats["learned"] == expected["learned"]
    assert server.get("/v1/rollout") == expected["rollout"]


def record_additional_win(server, expected):
    """Bid, send a win notice, and add the win to `expected`."""
    bid = server.request_bid(3.0, placement="new", floor=0.5, campaign="spring")
    assert server.send_notice("win", bid["id"]) == 200
    for metrics in (expected["totals"], expected["arms"][bid["arm"]]):
        metrics["bids"] += 1
        metrics["wins"] += 1
        metrics["spend"] += bid["price"] / 1000
    expected["budget_spent"] += bid["price"] / 1000
    if bid["arm"] in expected["learned"]:
        expected["learned"][bid["arm"]] += 1


def test_opened_store_preserves_totals_and_records_new_wins(store):
    directory, address = store
    expected = copy.deepcopy(EXPECTED[int(directory.parent.name)]["stores"][directory.name])
    with create_server(directory, address) as server:
        assert_service_totals(server, expected)
        # 200 is a duplicate and 410 is expired. If the id key had changed, the status would be 404.
        assert server.send_notice("win", expected["a_won_id"]) in (200, 410)
        record_additional_win(server, expected)
        assert_service_totals(server, expected)
        server.stop()
        assert_service_totals(server.start(), expected)
        server.stop()

    # The archived state includes every bid log row, because the release had written none to disk.
    won = pq.read_table(directory / "bids")["won"].to_pylist()
    assert (len(won), sum(won)) == (expected["totals"]["bids"], expected["totals"]["wins"])


def test_model_exported_from_store_bids_within_tolerance(store):
    directory, address = store
    with create_server(directory, address) as server:
        assert_service_totals(server, EXPECTED[int(directory.parent.name)]["stores"][directory.name])
        server.stop()
    command = [sys.executable, "-m", "bidshade", "copy-state", address, "arm.bidshade", "--arm", "surplus"]
    subprocess.run(command, cwd=directory, check=True)
    assert (
        compute_mean_bid_error(
            Shader.load(directory / "arm.bidshade"), f"{directory.parent.name}/{EXPECTED[1]['warm_start']}"
        )
        < BID_TOLERANCE
    )


def test_model_with_budget_arrays_but_no_campaign_names_loads(archive_directory):
    """`copy-state` wrote such files for an arm that began from a model with a budget."""
    settings, arrays = load_model(archive_directory, "1/ts").state()
    assert Shader.from_state(State(settings | {"budgets": {}}, arrays)).outcome_count == MODELS["1/ts"]["outcomes"]


def test_reconciliation_replaces_spend_migrated_from_format_2(archive_directory):
    shader, saved_at = load_model(archive_directory, "2/ts"), MODELS["2/ts"]["saved_at"]
    shader.reconcile_spend("spring", 12.5, saved_at + 60)
    assert shader.spending("spring") == {"limit": 5_000, "spent": 12.5, "held": 0}
