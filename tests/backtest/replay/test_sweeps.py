import pyarrow as pa
import pytest

from bidshade import InputError, Shader, read_log
from bidshade.backtest.replay.sweep_grids import PRESET_GRIDS, expand_grid, get_preset_grids
from bidshade.backtest.replay.sweeps import list_policy_specs, run_sweeps

RATIO_GRIDS = {"ratios": expand_grid("fixed-ratio", {"ratio": [0.25, 0.75]})}


def create_log(*prices):
    return read_log(pa.table({"value": [4.0] * len(prices), "market_price": prices}))


def test_selection_ignores_the_evaluation_split():
    results = run_sweeps(create_log(*[1.0] * 300, *[3.0] * 700), RATIO_GRIDS, seeds=[0, 1], split=0.3)
    (sweep,) = results.sweeps
    low, high = sweep.trials
    assert (results.selection_auction_count, results.evaluation_auction_count) == (300, 700)
    assert sweep.best_trial is low
    assert (low.selection.metrics.surplus_share, low.evaluation.metrics.wins) == (1, 0)
    assert (high.evaluation.metrics.surplus, high.evaluation.retained_win_fraction) == (pytest.approx(0.7), 1)


@pytest.mark.parametrize(("price", "min_wins_kept", "ratio"), [(3.0, 0, "0.25"), (3.0, 0.9, "0.75"), (3.5, 0.9, None)])
def test_selection_respects_min_wins_kept(price, min_wins_kept, ratio):
    (sweep,) = run_sweeps(create_log(*[1.0, price] * 200), RATIO_GRIDS, min_wins_kept=min_wins_kept).to_json()["sweeps"]
    assert sweep["chosen"] == (ratio and f"fixed-ratio:ratio={ratio}")


def test_expand_grid_returns_every_combination():
    assert expand_grid("ts", {"target": [0.5, 0.9], "step": [0.01]}) == (
        "ts:target=0.5,step=0.01",
        "ts:target=0.9,step=0.01",
    )
    assert expand_grid("ts", {}) == ("ts",)


def test_presets_are_valid_and_match_the_thesis_table_sizes():
    assert [*map(len, get_preset_grids(["thesis"]).values())] == [5, 7, 5, 6, 10, 7, 15]
    assert all(Shader(spec).policy == spec for spec in list_policy_specs(PRESET_GRIDS))


def test_invalid_tuning_input_is_rejected():
    with pytest.raises(InputError, match="two auctions"):
        run_sweeps(create_log(1.0), RATIO_GRIDS)
    with pytest.raises(InputError, match="split"):
        run_sweeps(create_log(1.0, 2.0), RATIO_GRIDS, split=1)
    with pytest.raises(InputError, match="market_price"):
        run_sweeps(read_log(pa.table({"value": [2.0, 2.0], "bid": [1.0, 1.0], "won": [1, 0]})), RATIO_GRIDS)
    with pytest.raises(InputError, match="at most"):
        expand_grid("ts", {"target": range(1000), "step": range(1000)})


def test_the_default_sweep_includes_the_default_setting():
    assert Shader().parameters in [Shader(spec).parameters for spec in PRESET_GRIDS["landscape"]]
