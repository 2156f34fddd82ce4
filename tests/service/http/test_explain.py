"""POST /v1/explain: its predictions, and that it changes no state."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
from simulated_service import SimulatedService

from bidshade import InputError

CONFIG = """
holdout = 0.2
[arms.model]
policy = "landscape"
[arms.flat]
policy = "fixed-ratio:ratio=0.5"
[exchanges.default]
timeout = 1
[budgets.c]
amount = 1000
"""


def run_auctions(service, count, is_explained):
    rng, replies = random.Random(0), []
    for index in range(count):
        body = {"value": rng.uniform(2, 4), "placement": f"p{index % 3}", "features": {"size": f"s{index % 2}"}}
        body |= rng.choice([{}, {"campaign": "c"}, {"current_bid": 2.0, "pace": 0.5}, {"win_rate": 0.3}])
        if is_explained:
            service.post("/v1/explain", **body | {"floor": 9, "win_rate": 0.3, "current_bid": 0, "arm": "model"})
            explanation = service.post("/v1/explain", **body)
        replies.append(reply := service.post("/v1/bid", **body))
        if is_explained:
            assert (explanation["price"], explanation["arm"]) == (reply["price"], reply["arm"])
        if bid_id := reply.pop("id"):
            service.send_notice("win" if reply["price"] > rng.uniform(0.5, 2) else "loss", bid_id)
        service.advance_clock(0.05)
    return replies


@pytest.mark.parametrize("rollout", ["", '[rollout]\nmode = "shadow"\nexplore = 0.5'], ids=["shade", "shadow"])
def test_explanations_change_no_later_bid_and_no_statistic(tmp_path, rollout):
    results = []
    for is_explained in (False, True):
        (directory := tmp_path / str(is_explained)).mkdir()
        with SimulatedService(directory, CONFIG + rollout) as service:
            replies = run_auctions(service, 400, is_explained)
            arrays = service.nodes[0].checkpoints.state.shaders["model"].state().arrays
            results.append((replies, service.get_stats(), arrays))
    assert results[0][:2] == results[1][:2]
    np.testing.assert_equal(results[0][2], results[1][2])


def test_explanation_has_the_predictions_of_the_model(tmp_path):
    with SimulatedService(tmp_path, CONFIG) as service:
        run_auctions(service, 600, False)
        body = {"value": 3, "floor": 0.2, "placement": "p0", "features": {"size": "s0"}}
        for arm, price in (("model", 0.9), ("holdout", 0.9)):
            reply = service.post("/v1/explain", **body, arm=arm, max_bid=price)
            assert (reply["arm"], reply["price"], reply["binding_limit"]) == (arm, price, "max_bid")
            assert (reply["model_arm"], reply["model_version"]) == ("model", service.get_stats()["learned"]["model"])
            assert (reply["prices"][0], reply["prices"][-1]) == (0.2, 3) and min(np.diff(reply["chances"])) >= 0
            assert 0 < reply["chance"] == reply["chances"][reply["prices"].index(price)] < 1
            assert reply["expected_surplus"] == pytest.approx(reply["chance"] * (3 - price) / 1000)
            assert "size" in reply["contributions"]
        for overrides in ({"arm": "flat"}, {"auction": "second-price"}):
            reply = service.post("/v1/explain", **body | overrides)
            assert reply["price"] and (reply["chance"], reply["prices"], reply["contributions"]) == (None, [], {})
        for overrides in ({"floor": 5}, {"value": 0}):
            reply = service.post("/v1/explain", **body | overrides, arm="model")
            assert (reply["price"], reply["chance"], reply["prices"]) == (None, 0, [])
        with pytest.raises(InputError, match="exactly one of value and candidates"):
            service.post("/v1/explain")


def test_first_explanation_loads_no_kernel(tmp_path):
    """The result is conclusive only in a process that has not explained a bid before, so it runs in a new one."""
    script = f"""
import pathlib, sys
from numba.core import event
from simulated_service import SimulatedService
from bidshade.service.warmup import warm_up_kernels
with SimulatedService(pathlib.Path(sys.argv[1]), {CONFIG!r}) as service:
    warm_up_kernels(service.nodes[0].settings)
    with event.install_recorder("numba:compiler_lock") as recorder:
        for arm in ("model", "flat", "holdout"):
            features = {{"size": "é", "count": 3, "rate": 0.5, "missing": None}}
            service.post("/v1/explain", value=3, arm=arm, features=features, campaign="c", current_bid=2, max_bid=1)
    assert not recorder.buffer
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script, tmp_path], env=environment, check=True)
