"""Shader behaviour that does not depend on the policy."""

import math
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from shading.markets import (
    bid_on_row,
    generate_auctions,
    get_model_state,
    replay_auctions,
    run_single_calls,
    to_bid_arguments,
)

from bidshade import Candidate, InputError, Shader
from bidshade.shading import shader as shader_module
from bidshade.shading.runtime.runner import get_runner


@pytest.fixture
def shader():
    trained = Shader()
    replay_auctions(trained, generate_auctions(3_000))
    return trained


def copy_shader(shader):
    return Shader.from_state(shader.state())


def test_zero_value_gives_no_bid(shader):
    bid, before = shader.bid(0), get_model_state(shader)
    shader.observe(bid, False)
    assert bid.price is None and get_model_state(shader) == before
    assert np.isnan(shader.bid_many([0, 2.0]).prices).tolist() == [True, False]


def test_concurrent_updates_are_counted_exactly_once():
    shader = Shader("ts:step=1,top=3")
    shared_bids = [shader.bid(2.0, "shared") for _ in range(500)]

    def run_worker(_):
        thread_bids = [shader.bid(2.0, f"p{index % 7}") for index in range(500)]
        batch = shader.bid_many(np.full(500, 2.0), "batch")
        shader.observe_many(batch, True)
        for bid in thread_bids + shared_bids:
            shader.observe(bid, True)
        return [bid.id for bid in thread_bids] + list(range(batch.first_id, batch.first_id + 500))

    with ThreadPoolExecutor(4) as pool:
        ids = [id for ids in pool.map(run_worker, range(4)) for id in ids]
    assert len(set(ids)) == 4_000
    assert shader.state().arrays["rows"][:, 0].sum() == 4_500


def test_highest_ecpm_wins_internal_auction():
    ads = [Candidate("brand", cpm=2.0), {"id": "clicks", "cpc": 0.7, "ctr": 0.003}, Candidate("tie", cpm=2.1)]
    bid = Shader("unshaded").bid(candidates=ads)
    assert (bid.candidate.id, bid.value, bid.price) == ("clicks", 2.1, 2.1)
    assert Shader("unshaded").bid(candidates=[]).price is None


@pytest.mark.parametrize("auction", ["second-price", "fixed-price"])
def test_second_price_and_fixed_price_bids_are_not_shaded(shader, auction):
    before, bid = get_model_state(shader), shader.bid(2.409, "top", 0.3, auction=auction)
    shader.observe(bid, True, 0.5)
    assert bid.price == 2.40 and get_model_state(shader) == before
    assert shader.bid(2.4, floor=2.5, auction=auction).price is None
    unshaded, shaded = shader.bid_many([2.4, 2.4], "top", auction=[auction, "first-price"]).prices
    assert unshaded == 2.4 > shaded


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frame_input_matches_column_input(shader, create_frame):
    auctions = generate_auctions(200, seed=1)
    expected = copy_shader(shader).bid_many(**to_bid_arguments(auctions)).prices
    frame = create_frame(auctions | {"timestamp": auctions["timestamp"].astype("M8[s]").astype("M8[us]")})
    assert shader.bid_many(frame).prices.tolist() == expected.tolist()


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frame_nulls_are_missing_categories_and_floors(create_frame):
    frame = create_frame({"value": [2.0, 2.0], "floor": [None, 0.3], "placement": [7, None], "os": ["ios", None]})
    single, batched = Shader(), Shader()
    for bid in [single.bid(2.0, 7, None, {"os": "ios"}), single.bid(2.0, None, 0.3)]:
        single.observe(bid, True)
    batched.observe_many(batched.bid_many(frame, features=["os"]), True)
    assert get_model_state(single) == get_model_state(batched)


def test_float32_prices_match_between_single_and_batch_calls():
    value, floor, minimum = np.float32([[1.3], [1.11], [1.11]])
    single, batched = Shader(), Shader()
    bid = single.bid(value[0], floor=floor[0])
    single.observe(bid, True, minimum[0])
    batched.observe_many(batched.bid_many(value, floor=floor), True, minimum)
    assert (bid.value, bid.floor) == (1.3, 1.11)
    assert get_model_state(single) == get_model_state(batched)


def test_nonstandard_column_is_feature_only_when_requested(shader):
    frame = pd.DataFrame({"value": [2.0], "click": [1]})
    assert get_runner(shader).prepare_auctions(frame).keys.shape == (1, 1)
    assert get_runner(shader).prepare_auctions(frame, features=["click"]).keys.shape == (1, 3)


def test_equivalent_input_types_give_identical_state():
    time = datetime(2024, 5, 6, 7, tzinfo=UTC)
    variants = [
        (2.5, "7", {"a": "x", "b": "1"}, time.timestamp()),
        (Decimal("2.5"), 7, {"b": 1, "a": "x"}, time),
        (np.float32(2.5), 7.0, {"a": "x", "c": None, "b": 1.0}, "2024-05-06T09:00:00+02:00"),
        (2.5, np.int64(7), {"a": "x", "b": "1", "c": ""}, np.datetime64("2024-05-06T07:00")),
    ]
    states = []
    for value, placement, features, timestamp in variants:
        shader = Shader()
        shader.observe(shader.bid(value, placement, features=features, timestamp=timestamp), True)
        states.append(get_model_state(shader))
    assert all(state == states[0] for state in states)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda shader: shader.bid(), "value"),
        (lambda shader: shader.bid("2.4"), "value"),
        (lambda shader: shader.bid(True), "value"),
        (lambda shader: shader.bid(1e300), "value"),
        (lambda shader: shader.bid(10**400), "value"),
        (lambda shader: shader.bid(2.0, floor="1"), "floor"),
        (lambda shader: shader.bid(2.0, "a\0b"), "NUL"),
        (lambda shader: shader.bid(2.0, "\ud800"), "Unicode"),
        (lambda shader: shader.bid(2.0, features=["a"]), "features"),
        (lambda shader: shader.bid(2.0, features={str(n): "x" for n in range(33)}), "at most 32"),
        (lambda shader: shader.bid(2.0, timestamp="yesterday"), "timestamp"),
        (lambda shader: shader.bid(2.0, timestamp=1.7e12), "timestamp"),
        (lambda shader: shader.bid(2.0, timestamp=pd.NaT), "timestamp"),
        (lambda shader: shader.bid(2.0, auction="dutch"), "auction"),
        (lambda shader: shader.bid(2.0, win_rate=1.5), "win_rate"),
        (lambda shader: shader.bid(2.0, pace=math.nan), "pace"),
        (lambda shader: shader.bid(2.0, candidates=[]), "not both"),
        (lambda shader: shader.bid(candidates=[{"cpc": 1}]), "both cpc and ctr"),
        (lambda shader: shader.bid(candidates=[{"cpc": 1, "ctr": 2}]), "ctr"),
        (lambda shader: shader.bid(candidates=[{"price": 1}]), "candidates take"),
        (lambda shader: shader.bid_many([2.0, -1.0]), "index 1"),
        (lambda shader: shader.bid_many(["2"]), "numbers"),
        (lambda shader: shader.bid_many([[2.0]]), "column"),
        (lambda shader: shader.bid_many([2.0], ["a", "b"]), "placement has 2 rows"),
        (lambda shader: shader.bid_many(pd.DataFrame({"cpm": [2.0]})), "no column 'value'"),
        (lambda shader: shader.observe(copy_shader(shader).bid(2.0), "yes"), "won"),
        (lambda shader: shader.observe(copy_shader(shader).bid(2.0), 2), "won"),
        (lambda shader: shader.observe_many(copy_shader(shader).bid_many([2.0]), [True, False]), "won"),
        (lambda shader: shader.observe_many(copy_shader(shader).bid_many([2.0]), True, rows=[1]), "rows"),
        (lambda shader: shader.with_policy("ucb"), "incompatible"),
        (lambda shader: Shader("ucb").bid(2.0, win_rate=0.5), "takes no win_rate"),
        (lambda shader: Shader("landscape:keep_wins=0.9,win_rate=0.5"), "not both"),
        (lambda shader: Shader("landscape:high_value=3"), "together"),
        (lambda shader: Shader(tick=0), "tick"),
        (lambda shader: Shader(seed=-1), "seed"),
        (lambda shader: Shader(memory_mb=0.01), "memory_mb must be at least"),
    ],
)
def test_invalid_input_is_rejected_without_state_change(shader, call, message):
    before = get_model_state(shader)
    with pytest.raises(InputError, match=message):
        call(shader)
    assert get_model_state(shader) == before


def test_contradictory_min_to_win_is_ignored(shader):
    reference = copy_shader(shader)
    shader.observe(shader.bid(2.0), True, 5.0)
    reference.observe(reference.bid(2.0), True)
    assert get_model_state(shader) == get_model_state(reference)


def test_explain_returns_win_probability_surplus_and_monotonic_curve(shader):
    bid = shader.bid(2.4, "top", 0.3)
    before, explanation = get_model_state(shader), shader.explain(bid)
    history = generate_auctions(20_000)
    true_win_rate = (history["price_to_beat"][history["placement"] == "top"] <= bid.price).mean()
    assert explanation.chance == pytest.approx(true_win_rate, abs=0.1)
    assert explanation.expected_surplus == pytest.approx(explanation.chance * (2.4 - bid.price) / 1000)
    assert (explanation.prices[0], explanation.prices[-1]) == (0.3, 2.4)
    assert (np.diff(explanation.chances) >= 0).all()
    assert get_model_state(shader) == before


def test_explain_of_no_bid_has_zero_probability(shader):
    explanation = shader.explain(shader.bid(1.0, floor=2.0))
    assert (explanation.chance, explanation.expected_surplus, len(explanation.prices)) == (0, 0, 0)


def test_explain_rejects_policy_without_win_model():
    shader = Shader("ucb")
    with pytest.raises(InputError, match="does not model"):
        shader.explain(shader.bid(2.0))


def test_with_policy_keeps_learned_state(shader):
    retargeted = shader.with_policy("landscape:win_rate=0.9")
    assert get_model_state(retargeted) == get_model_state(shader)
    assert bid_on_row(retargeted, generate_auctions(1), 0).price > bid_on_row(shader, generate_auctions(1), 0).price


def test_reseeded_copies_explore_differently(shader):
    copies = [copy_shader(shader) for _ in range(3)]
    for copied, seed in zip(copies, (1, 1, 2), strict=True):
        copied.reseed(seed)
    first, same_seed, other_seed = (
        run_single_calls(copied, generate_auctions(2_000), report_min_to_win=False) for copied in copies
    )
    assert first == same_seed != other_seed


def test_arrays_inconsistent_with_settings_are_rejected(shader, tmp_path):
    state = shader.state()
    state.settings.update(policy="logistic", parameters={})
    shader_module.saved.save_state_file(tmp_path / "mixed", "shader", state)
    with pytest.raises(InputError, match=r"mixed.*corrupt"):
        Shader.load(tmp_path / "mixed")


def test_control_and_pass_through_send_current_bid_unchanged():
    current = [1.6789, 2.9, 0.0, np.nan]
    for policy, auction in (("control", "first-price"), ("landscape:roas=2", "second-price")):
        prices = Shader(policy).bid_many([2.4] * 4, floor=2.0, current_bid=current, auction=auction).prices
        np.testing.assert_array_equal(prices, [1.6789, 2.9, np.nan, 2.4 if policy == "control" else np.nan])
        assert Shader(policy).bid(2.4, floor=3.0, current_bid=3.005, auction=auction).price == 3.005
