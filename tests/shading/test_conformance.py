"""The conformance suite that every registered shading policy must pass."""

import copy
import pickle
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from shading.markets import (
    bid_on_row,
    generate_auctions,
    get_model_state,
    replay_auctions,
    run_single_calls,
    slice_auctions,
    to_bid_arguments,
)

from bidshade import Shader
from bidshade.shading.registry import POLICIES
from bidshade.shading.runtime.runner import get_runner

pytestmark = pytest.mark.parametrize("policy", POLICIES)

AUCTIONS = generate_auctions(400)
DETERMINISTIC = ("control", "unshaded", "fixed-ratio")
TICKS = ("0.01", "0.03", "0.001", "0.25", "1", "7", "0.000007")


def create_trained_shader(policy, seed=0):
    shader = Shader(policy, seed)
    replay_auctions(shader, generate_auctions(300, seed=9))
    return shader


@given(
    tick=st.sampled_from(TICKS),
    rounds=st.lists(
        st.tuples(
            st.floats(0, 5_000) | st.integers(0, 40) | st.floats(0, 1e11),
            st.floats(0, 1.1) | st.sampled_from([0, 1]),
            st.booleans(),
            st.none() | st.floats(0, 2),
        ),
        min_size=1,
        max_size=25,
    ),
)
def test_bid_is_tick_multiple_between_floor_and_value(policy, tick, rounds):
    step = Decimal(tick)
    arms = f":step={step * 5},top={step * 500}" if "step" in POLICIES[policy].parameters else ""
    shader = Shader(policy + arms, tick=float(tick), memory_mb=32)
    for ticks, floor_ratio, won, min_to_win_ratio in rounds:
        value = float(step * Decimal(ticks))
        floor = value * floor_ratio
        bid = shader.bid(value, "top", floor)
        nearest = int(Decimal(value) / step)
        valid_ticks = [n for n in (nearest - 1, nearest, nearest + 1) if n > 0 and floor <= float(n * step) <= value]
        assert (bid.price is not None) == bool(valid_ticks)
        if valid_ticks:
            assert floor <= bid.price <= value
            assert bid.price == float(round(Decimal(bid.price) / step) * step) > 0
        shader.observe(bid, won, None if min_to_win_ratio is None else value * min_to_win_ratio)


def test_seed_determines_bids(policy):
    first, same_seed, other_seed = (
        replay_auctions(Shader(policy, seed), AUCTIONS, report_min_to_win=False)["price"].tolist() for seed in (1, 1, 2)
    )
    assert first == same_seed
    assert (first == other_seed) == (policy in DETERMINISTIC)


def test_loaded_shader_makes_identical_bids(policy, tmp_path):
    shader = create_trained_shader(policy)
    shader.save(tmp_path / "model")
    assert run_single_calls(Shader.load(tmp_path / "model"), AUCTIONS) == run_single_calls(shader, AUCTIONS)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda shader: pickle.loads(pickle.dumps(shader))])
def test_copy_makes_identical_bids_and_shares_no_state(policy, clone):
    shader = create_trained_shader(policy)
    copied, before = clone(shader), get_model_state(shader)
    prices = run_single_calls(copied, AUCTIONS)
    assert get_model_state(shader) == before
    assert run_single_calls(shader, AUCTIONS) == prices


@pytest.mark.parametrize("report_min_to_win", [False, True])
@pytest.mark.parametrize("delay", [0, 1, 37])
def test_single_calls_match_replay(policy, delay, report_min_to_win):
    single, replayed = Shader(policy), Shader(policy)
    assert (
        run_single_calls(single, AUCTIONS, delay, report_min_to_win)
        == replay_auctions(replayed, AUCTIONS, delay, report_min_to_win)["price"].tolist()
    )
    assert get_model_state(single) == get_model_state(replayed)


def test_single_calls_match_batches_observed_out_of_order(policy):
    single, batched = Shader(policy), Shader(policy)
    order = np.random.default_rng(0).permutation(50)[:45]
    for start in range(0, 400, 50):
        auctions = slice_auctions(AUCTIONS, start, start + 50)
        bids = [bid_on_row(single, auctions, index) for index in range(50)]
        batch = batched.bid_many(**to_bid_arguments(auctions))
        assert batch.prices.tolist() == [bid.price for bid in bids]
        won = batch.prices >= auctions["price_to_beat"]
        for index in order:
            single.observe(bids[index], won[index], auctions["price_to_beat"][index])
        batched.observe_many(batch, won[order], auctions["price_to_beat"][order], rows=order)
    assert get_model_state(single) == get_model_state(batched)


def test_bid_can_be_observed_after_reload(policy, tmp_path):
    shader = create_trained_shader(policy)
    bid = bid_on_row(shader, AUCTIONS, 0)
    shader.save(tmp_path / "model")
    restarted = Shader.load(tmp_path / "model")
    restarted.observe(pickle.loads(pickle.dumps(bid)), True)
    shader.observe(bid, True)
    assert get_model_state(restarted) == get_model_state(shader)


def test_duplicate_reports_are_ignored(policy):
    shader = create_trained_shader(policy)
    bid, batch = (bid_on_row(shader, AUCTIONS, 0), shader.bid_many(**to_bid_arguments(slice_auctions(AUCTIONS, 0, 3))))
    duplicate, initial_state = copy.copy(bid), get_model_state(shader)
    shader.observe(bid, True)
    shader.observe_many(batch, True)
    observed_state = get_model_state(shader)
    shader.observe(bid, False)
    shader.observe(duplicate, True)
    shader.observe_many(batch, False, rows=[2, 0, 0])
    assert initial_state != observed_state == get_model_state(shader)


def test_bidding_changes_only_random_state_and_traffic_profile(policy):
    shader = create_trained_shader(policy)
    before = get_model_state(shader)
    shader.bid_many(**to_bid_arguments(AUCTIONS))
    ignored = {"rng": None, "profile": None}  # `profile` counts auctions by time of day, for new budgets
    assert get_model_state(shader) | ignored == before | ignored


def test_memory_is_bounded_and_frequent_placement_is_retained(policy):
    size, parameters = 30_000, POLICIES[policy].parameters
    overrides = [text for name, text in (("top", "top=4"), ("window", "window=200")) if name in parameters]
    small_shader, large_shader = (Shader(f"{policy}:{','.join(overrides)}", memory_mb=mb) for mb in (0.5, 512))
    is_frequent = np.arange(size) % 3 == 0
    auctions = generate_auctions(size) | {
        "placement": np.where(is_frequent, "busy", np.arange(size).astype(str)),
        "value": np.full(size, 3.0),
        "floor": np.zeros(size),
        "price_to_beat": np.where(is_frequent, 0.5, 1.9),
    }
    limited_prices, unlimited_prices = (
        replay_auctions(shader, auctions)["price"][is_frequent][-2_000:] for shader in (small_shader, large_shader)
    )
    tables = get_runner(small_shader).arrays.tables
    assert sum(table.rows.nbytes + table.entries.nbytes + table.chains.nbytes for table in tables) <= 0.5 * 2**20
    assert tables[0].row_count == len(tables[0].entries)
    assert np.median(limited_prices) == pytest.approx(np.median(unlimited_prices), abs=0.2)
    if policy not in DETERMINISTIC:
        assert tables[0].entries["use_count"].max() >= is_frequent.sum()


def test_values_of_all_magnitudes_are_learned(policy):
    values = np.geomspace(0.01, 1e10, 3_000)
    shader = Shader(policy, memory_mb=32)
    for report_min_to_win in (False, True):
        bids = shader.bid_many(values)
        assert (bids.prices <= values).all()
        shader.observe_many(bids, bids.prices >= values / 2, values / 2 if report_min_to_win else None)
    assert shader.outcome_count == 2 * len(values)


def test_learning_never_writes_null_row(policy):
    shader = Shader(policy)
    for min_to_win in (None, 0.05):
        bids = shader.bid_many(np.full(50, 2.0), placement=[f"{min_to_win}-{number}" for number in range(50)])
        shader.observe_many(bids, bids.prices >= 0.05, min_to_win)
    assert not any(table.rows[0].any() for table in get_runner(shader).arrays.tables)
