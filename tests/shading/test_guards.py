"""Kernels do not check bounds, so inputs that could cause an out-of-bounds access must be rejected first."""

import multiprocessing
import pickle

import numpy as np
import pytest

from bidshade import Budget, InputError, Shader
from bidshade.core import saved
from bidshade.shading.runtime.runner import get_runner


@pytest.mark.parametrize(
    ("policy", "key_path", "number", "message"),
    [
        ("landscape", ("rows", (1, 3)), np.nan, "'rows' contains nan"),
        ("landscape", ("own.log_discount", 0), np.inf, r"'own\.\w+' contains inf"),
        ("landscape", ("constants", "prior_slope", 0), np.nan, r"'constants\.\w+' contains nan"),
        ("ts", ("entries", "last_update", 1), 2, r"entries\[1\].last_update is 2, expected 0 to 1"),
        ("ts", ("entries", "key", 0), 5, r"entries\[0\].key is 5"),
        ("ts", ("table", "row_count", 0), 0, r"table\[0\].row_count is 0"),
        ("ts", ("table", "eviction_cursor", 0), 2, r"table\[0\].eviction_cursor is 2, expected 0 to 1"),
        ("ts", ("pending", "feature_count", 0), 33, "feature_count is 33, expected 0 to 32"),
        ("ts", ("pending", "exchange_index", 0), 64, "exchange_index is 64, expected 0 to 63"),
        ("ts", ("pending", "low", 0), 0, "low is 0"),
        ("ts", ("pending", "price_ticks", 0), 201, "price_ticks is 201, expected 1 to 200"),
        ("ts", ("rows", (1, 3)), -7, "'rows' contains a count or index"),
        ("sw-ucb", ("rows", (1, -2)), 2_000, "'rows' contains a count or index"),
        ("edsw-ucb", ("rows", (1, -3)), -1, "'rows' contains a count or index"),
        ("edsw-ucb", ("rows", (1, 1 + 3 * 2_000)), 3 * 12_000, "'rows' contains a count or index"),
        ("particle-ts", ("parameters", "jitter"), np.nan, "parameter 'jitter' is nan"),
    ],
)
def test_out_of_range_saved_value_is_rejected_with_file_and_field_name(tmp_path, policy, key_path, number, message):
    shader = Shader(policy)
    shader.observe(shader.bid(2.0, "top"), True)
    shader.bid(2.0, "top")  # stays pending
    state = shader.state()
    container = {**state.settings, **state.arrays}
    for key in key_path[:-1]:
        container = container[key]
    container[key_path[-1]] = number
    saved.save_state_file(tmp_path / "model.bidshade", "shader", state)
    with pytest.raises(InputError, match=rf"model\.bidshade.*corrupt.*{message}"):
        Shader.load(tmp_path / "model.bidshade")


def test_bid_above_tick_range_is_rejected():
    coarse, fine = Shader(), Shader(tick=1e-9)
    with pytest.raises(InputError, match="another tick"):
        fine.observe(coarse.bid(1e9), True)
    with pytest.raises(InputError, match="another tick"):
        fine.observe_many(coarse.bid_many([1e9]), True)
    assert fine.outcome_count == 0


@pytest.mark.parametrize(
    "call",
    [
        lambda shader: get_runner(shader).run_batch(get_runner(shader).prepare_auctions([1.0]), 0, -1),
        lambda shader: get_runner(shader).predict_win_probabilities(
            get_runner(shader).prepare_auctions([1.0, 2.0]), np.ones((1, 3))
        ),
        lambda shader: shader.observe_many(shader.bid_many([1.0]), True, rows=0),
        lambda shader: shader.set_budget("spring", 500),
        lambda shader: Shader("ts:step=1e15", tick=1e-9),
    ],
)
def test_invalid_runner_or_shader_argument_is_rejected(call):
    with pytest.raises(InputError):
        call(Shader())


@pytest.mark.parametrize("time", [80_000.0, 86_400 + 80_000.0])
def test_win_of_bid_made_after_save_is_charged_without_releasing_reservation(time):
    shader = Shader("unshaded", budgets={"c": Budget(1.0)})
    shader.observe(shader.bid(1.0, campaign="c", timestamp=80_000.0), False)
    restarted = pickle.loads(pickle.dumps(shader))
    restarted.observe(shader.bid(2.0, campaign="c", timestamp=time), True)
    assert restarted.spending("c") == {"limit": 1.0, "spent": 0.002, "held": 0.0}


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_bids_of_forked_workers_are_not_treated_as_duplicates():
    shader, context = Shader(), multiprocessing.get_context("fork")
    shader.bid(2.0)  # compile once, before forking
    bids = context.Queue()
    for _ in range(2):
        worker = context.Process(target=lambda: bids.put(shader.bid(2.0)))
        worker.start()
        shader.observe(bids.get(timeout=60), True)
        worker.join()
    assert shader.outcome_count == 2
