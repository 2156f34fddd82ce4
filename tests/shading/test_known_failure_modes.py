"""Regression tests for faults that have been reported in other bidders."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
from shading.markets import (
    compute_surplus_fraction,
    generate_auctions,
    replay_auctions,
    run_single_calls,
    slice_auctions,
)

from bidshade import InputError, Shader
from bidshade.shading.registry import POLICIES

RESUME_SCRIPT = """
import json, sys
from shading.markets import generate_auctions, slice_auctions, run_single_calls
from bidshade import Shader
auctions = slice_auctions(generate_auctions(2_000), 1_000)
print(json.dumps(run_single_calls(Shader.load(sys.argv[1]), auctions)))
"""
COUNT_COMPILATIONS_SCRIPT = """
from numba.core import event
with event.install_recorder("numba:run_pass") as passes:
    from shading.markets import generate_auctions, run_single_calls, replay_auctions
    from bidshade import Shader
    shader, auctions = Shader("fixed-ratio"), generate_auctions(5)
    run_single_calls(shader, auctions), replay_auctions(shader, auctions), Shader.from_state(shader.state())
    shader = Shader("landscape")
    run_single_calls(shader, auctions), replay_auctions(shader, auctions), shader.explain(shader.bid(2.0))
print(len(passes.buffer))
"""


def run_in_subprocess(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


@pytest.mark.parametrize("policy", POLICIES)
def test_rounded_bid_is_never_below_floor(policy):
    shader = Shader(policy)
    assert {shader.bid(4.46, floor=4.444444444444445).price for _ in range(30)} <= {4.45, 4.46}
    assert shader.bid(4.446, floor=4.444444444444445).price is None


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("price", [4.01, 1.11])
def test_float_error_does_not_lose_tick(policy, price):
    assert Shader(policy).bid(price, floor=price).price == price


@pytest.mark.parametrize("invalid_price", [math.nan, math.inf, -math.inf, -1])
def test_invalid_price_leaves_model_unchanged(invalid_price):
    shader, reference = Shader(), Shader()
    bid, batch = shader.bid(2.0), shader.bid_many([2.0, 2.0])
    invalid_calls = [
        lambda: shader.bid(invalid_price),
        lambda: shader.bid(2.0, floor=invalid_price),
        lambda: shader.bid_many([2.0, invalid_price]),
        lambda: shader.observe(bid, True, invalid_price),
    ]
    if not math.isnan(invalid_price):  # in a column, NaN means that no minimum was reported
        invalid_calls.append(lambda: shader.observe_many(batch, True, [0.5, invalid_price]))
    for call in invalid_calls:
        with pytest.raises(InputError, match="must be a price"):
            call()
    shader.observe(bid, True)
    first, _ = reference.bid(2.0), reference.bid_many([2.0, 2.0])
    reference.observe(first, True)
    assert run_single_calls(shader, generate_auctions(1_000)) == run_single_calls(reference, generate_auctions(1_000))


def test_default_policy_is_scale_invariant():
    surplus_fractions = [
        compute_surplus_fraction(
            replay_auctions(Shader(tick=0.01 * scale), generate_auctions(10_000, scale=scale), report_min_to_win=False)
        )
        for scale in (0.01, 1, 150)
    ]
    assert max(surplus_fractions) - min(surplus_fractions) <= 0.01


def test_new_process_resumes_with_identical_bids(tmp_path):
    shader = Shader()
    first = run_single_calls(shader, slice_auctions(generate_auctions(2_000), 0, 1_000))
    shader.save(tmp_path / "model")
    assert first + run_in_subprocess(RESUME_SCRIPT, tmp_path / "model") == run_single_calls(
        Shader(), generate_auctions(2_000)
    )


def test_second_process_uses_compilation_cache():
    run_in_subprocess(COUNT_COMPILATIONS_SCRIPT)
    assert run_in_subprocess(COUNT_COMPILATIONS_SCRIPT) == 0
