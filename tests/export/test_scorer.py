"""Scorer and `bidshade export`."""

import json
import os
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from export.models import to_bid_arguments, train_shader

from bidshade import Budget, InputError, Scorer, Shader, export_model, train
from bidshade.export.vectors import generate_requests, score_request


@pytest.fixture(scope="module")
def shader():
    return train_shader(memory_mb=1)  # full, so that rows have been evicted and reused


def test_scorer_continues_with_the_shaders_bids(shader, tmp_path):
    scorer, original = Scorer(export_model(shader, tmp_path, snapshot_only=True)), shader.with_policy(shader.policy)
    for request in generate_requests(scorer, 5_000):
        arguments = to_bid_arguments(request)
        arguments.pop("win_rate", None)  # the shader learns from a skipped win-rate bid
        if arguments.get("campaign") in ("ÉTÉ", "été"):  # the same goal, without the shader's budget
            expected = original.without_budgets() if original.settings["budgets"] else original
            original, shader_arguments = expected, {"goal": "roas=1.5"} | arguments
        else:
            shader_arguments = arguments
        bid, expected = scorer.bid(**arguments), original.bid(**shader_arguments)
        assert (bid.price, bid.binding_limit) == (expected.price, expected.binding_limit)
    assert scorer.model_version == shader.outcome_count
    bid = scorer.bid(2.4, "top", features={"size": "7"})
    assert scorer.get_win_probability(bid, bid.price) == original.explain(bid).chance
    assert scorer.explain(bid).contributions == original.explain(bid).contributions != {}


def test_scorer_state_is_unchanged_by_bidding(shader, tmp_path):
    export_model(shader, tmp_path, snapshot_only=True)
    scorer, values = Scorer(tmp_path, seed=1), np.linspace(0.5, 5, 3_000)
    prices = scorer.bid_many(values, win_rate=0.5, floor=1.0).prices
    scorer.reseed(1)
    np.testing.assert_array_equal(
        np.array([scorer.bid(value, None, 1.0, win_rate=0.5).price for value in values], float), prices
    )
    assert not hasattr(scorer, "observe")


def test_exported_vectors_are_reproducible_and_cover_every_limit(shader, tmp_path):
    export_model(shader, tmp_path, snapshot_only=True)
    vectors = [*map(json.loads, (tmp_path / "test-vectors.jsonl").read_text("utf-8").splitlines())]
    scorer = pickle.loads(pickle.dumps(Scorer(tmp_path)))
    for vector in reversed(vectors):
        request = {name: vector[name] for name in vector.keys() - {"price", "binding_limit", "win_probability"}}
        assert score_request(scorer, request) == vector
    limits = {vector["binding_limit"] for vector in vectors}
    assert limits == {None, "floor", "value", "min_bid", "max_bid", "max_shade", "pace"}


def test_reload_switches_between_whole_models_and_keeps_last_valid_one(tmp_path):
    shaders = [Shader("fixed-ratio:ratio=0.25"), Shader("fixed-ratio:ratio=0.5", tick=0.3)]
    path = export_model(shaders[0], tmp_path, snapshot_only=True)
    scorer, prices, is_done = Scorer(tmp_path), set(), threading.Event()

    def bid_until_done():
        while not is_done.is_set():
            prices.add(scorer.bid(2.4).price)

    thread = threading.Thread(target=bid_until_done)
    thread.start()
    try:
        for version in range(1, 6):
            export_model(shaders[version % 2], tmp_path, snapshot_only=True, model_version=version)
            assert scorer.reload() and not scorer.reload()
            assert (scorer.model_version, scorer.bid(2.4).price) == (version, (0.6, 1.2)[version % 2])
        path.write_bytes(path.read_bytes()[:-1])
        with pytest.raises(InputError, match=r"model\.snapshot: the snapshot is truncated"):
            scorer.reload()
    finally:
        is_done.set()
        thread.join()
    assert prices <= {0.6, 1.2} and scorer.bid(2.4).price == 1.2


def test_export_without_linker_names_remedy_and_writes_nothing(tmp_path):
    Shader("unshaded").save(tmp_path / "model.bidshade")

    def run_export(*options):
        command = [sys.executable, "-m", "bidshade", "export", "model.bidshade", "--out", "out", *options]
        environment = os.environ | {"PATH": "", "LD": ""}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    for options, message in (((), "there is no linker"), (("--target", "sparc"), "target must be one of")):
        process = run_export(*options)
        assert process.returncode and message in process.stderr and not (tmp_path / "out").exists()
    assert run_export("--snapshot-only", "--model-version", "7").returncode == 0
    scorer = Scorer(tmp_path / "out")
    assert (scorer.model_version, scorer.bid(2.409).price) == (7, 2.4)
    with pytest.raises(InputError, match="not a snapshot"):
        Scorer(tmp_path / "model.bidshade")


def test_exported_goals_are_met_after_training_and_retraining(tmp_path):
    def generate_log(price_level, seed):
        rng = np.random.default_rng(seed)
        return {
            "value": rng.lognormal(1, 0.3, 30_000).round(2),
            "market_price": (price_level * rng.lognormal(0, 0.4, 30_000)).round(2),
            "campaign": rng.choice(["return", "volume"], 30_000),
        }

    model = Shader(budgets={"volume": Budget(1.0, goal="keep_wins=0.6")})
    for price_level, goals in ((1.0, {"Return": "roas=2.5"}), (1.5, None)):
        model = train(generate_log(price_level, 0), model=model, goal=goals)
        assert model.spending("volume")["spent"] == 0
        log, scorer = generate_log(price_level, 1), Scorer(export_model(model, tmp_path, snapshot_only=True))
        prices = scorer.bid_many(log["value"], campaign=log["campaign"]).prices
        won, is_volume = prices >= log["market_price"], log["campaign"] == "volume"
        assert log["value"][won & ~is_volume].sum() / prices[won & ~is_volume].sum() == pytest.approx(2.5, rel=0.05)
        winnable_count = (log["value"] >= log["market_price"])[is_volume].sum()
        assert won[is_volume].sum() / winnable_count == pytest.approx(0.6, abs=0.06)
    with pytest.warns(UserWarning, match="no rows of campaign 'absent'"):
        train(generate_log(1.0, 0), goal={"absent": "roas=2"})
    with pytest.raises(InputError, match="goal must name a campaign"):
        train(generate_log(1.0, 0), goal="roas=2")
