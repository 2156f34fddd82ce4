import numpy as np
import pyarrow as pa
import pytest

from bidshade import Budget, InputError, Shader, read_log
from bidshade.backtest.markets import PRESETS, simulate
from bidshade.backtest.replay.bid_table import generate_bid_batches
from bidshade.backtest.replay.comparison import run_backtest
from bidshade.backtest.replay.config import ReplayConfig


@pytest.fixture(scope="module")
def table():
    return pa.Table.from_batches(simulate(PRESETS["default"], rows=40_000, seed=3))


def replay_with_single_calls(table, policy, feedback, delay):
    shader, history, prices = Shader(policy, seed=0), [], []
    for row in table.to_pylist():
        features = {name: row[name] for name in ("exchange", "domain", "size", "country", "device_type") if name in row}
        bid = shader.bid(row["value"], row["placement"], row["floor"], features, timestamp=row["timestamp"])
        prices.append(bid.price)
        history.append((bid, max(row["market_price"], row["floor"], 0.01)))
        if len(history) > delay:
            bid, min_to_win = history[-1 - delay]
            shader.observe(bid, (bid.price or 0) >= min_to_win, min_to_win if feedback == "min-to-win" else None)
    return prices, [min_to_win for _, min_to_win in history]


@pytest.mark.parametrize(("feedback", "delay"), [("win-loss", 0), ("min-to-win", 7), ("win-loss", 35_000)])
def test_replay_matches_single_calls(table, feedback, delay):
    log, config = read_log(table), ReplayConfig(feedback, delay)
    prices, min_to_win = replay_with_single_calls(table, "landscape", feedback, delay)
    assert pa.Table.from_batches(generate_bid_batches(log, ["landscape"], config, 0))["bid"].to_pylist() == prices

    rows = list(zip(table["value"].to_pylist(), prices, min_to_win, strict=True))
    won = [(value, price, minimum) for value, price, minimum in rows if price and price >= minimum]
    metrics = run_backtest(log, ["landscape"], config).results[0].measured_metrics
    assert metrics.wins == len(won)
    assert metrics.spend == pytest.approx(sum(price for _, price, _ in won) / 1000)
    assert metrics.regret == pytest.approx(sum(price - minimum for _, price, minimum in won) / 1000)
    max_surplus = sum(max(value - minimum, 0) for value, _, minimum in rows)
    assert metrics.surplus_share == pytest.approx(sum(value - price for value, price, _ in won) / max_surplus)


@pytest.mark.parametrize(
    ("name", "wins", "max_surplus"),
    [("1458", 68_279, 32.5740), ("2997", 134_459, 98.6654), ("2259", 60_552, 83.4028), ("week", 41_378, 79.8898)],
)
def test_ipinyou_logs_give_the_reference_totals(shared_directory, name, wins, max_surplus):
    result = run_backtest(
        read_log(shared_directory / "data" / f"ipinyou-{name}.parquet"), ["landscape", "fixed-ratio:ratio=0.45"]
    )
    assert result.unshaded_result.measured_metrics.wins == wins
    assert result.unshaded_result.total_aggregates["max_surplus_sum"] / 1000 == pytest.approx(max_surplus, abs=1e-4)
    assert result.results[0].measured_metrics.surplus > 1.05 * result.results[1].measured_metrics.surplus


def test_seed_interval_is_a_t_interval_around_the_mean(table):
    result = run_backtest(read_log(table), ["landscape"], ReplayConfig(max_row_count=5_000), seeds=range(4)).results[0]
    surpluses = [run.total_aggregates["surplus_sum"] / 1000 for run in result.runs]
    margin = 3.182 * np.std(surpluses, ddof=1) / 2
    assert margin > 0
    assert result.seed_intervals["surplus"] == pytest.approx((np.mean(surpluses) - margin, np.mean(surpluses) + margin))


@pytest.mark.parametrize("has_timestamps", [True, False])
def test_budget_is_spent_evenly_and_not_exceeded(table, has_timestamps):
    log = read_log(table if has_timestamps else table.drop_columns("timestamp"))
    result = run_backtest(log, ["landscape"], ReplayConfig(delay_auctions=20, budgets={"": 4.0})).results[0]
    assert 0.98 * 4 <= result.measured_metrics.spend <= 4
    assert result.runs[0].slice_aggregates["cost_sum"][:100].sum() / 1000 == pytest.approx(2, abs=0.2)


def test_trained_model_gives_a_warm_start_under_any_objective(table, tmp_path):
    trained = Shader()
    bids = trained.bid_many(table[:30_000])
    min_to_win = np.maximum(table["market_price"].to_numpy(), table["floor"].to_numpy())[:30_000]
    trained.observe_many(bids, bids.prices >= min_to_win, min_to_win)
    trained.save(tmp_path / "model.bidshade")
    log, warm_config = read_log(table[30_000:32_000]), ReplayConfig(model=str(tmp_path / "model.bidshade"))
    result = run_backtest(log, ["landscape", "landscape:win_rate=0.5", "ts"], warm_config)
    assert result.results[0].measured_metrics.surplus > 1.03 * run_backtest(log).results[0].measured_metrics.surplus
    assert result.results[1].measured_metrics.win_rate == pytest.approx(0.5, abs=0.02)
    assert next(note for note in result.notes if "starts cold" in note).startswith("ts ")
    with pytest.raises(InputError, match="tick"):
        run_backtest(log, config=ReplayConfig(model=warm_config.model, tick=0.05))


def test_budgets_stored_in_the_model_are_ignored(table, tmp_path):
    log, runs = read_log(table.slice(0, 2_000)), []
    for budgets in ({}, {f"c{number}": Budget(1) for number in range(50)}):
        Shader(budgets=budgets).save(tmp_path / "model")
        config = ReplayConfig(model=str(tmp_path / "model"), budgets={"": 0.5})
        runs += run_backtest(log, config=config, detail=True).results[0].runs
    assert runs[0].campaign_aggregates.tobytes() == runs[1].campaign_aggregates.tobytes()


@pytest.mark.parametrize(
    ("columns", "budgets", "expected_note"),
    [
        ({"value": [2.0], "market_price": [1.0], "campaign": ["spring"]}, {"sprung": 1}, "no such campaign"),
        ({"value": [0.02], "market_price": [0.01]}, {}, "smaller --tick"),
        ({"value": [2.0], "bid": [1.0], "won": [True]}, {}, "Every bid in the log won"),
    ],
)
def test_misleading_replay_produces_a_note(columns, budgets, expected_note):
    notes = run_backtest(read_log(pa.table(columns)), config=ReplayConfig(budgets=budgets)).notes
    assert expected_note in " ".join(notes)


def test_values_below_the_tick_are_rejected():
    with pytest.raises(InputError, match=r"wins nothing.*--price-unit"):
        run_backtest(read_log(pa.table({"value": [0.002], "market_price": [0.001]})))


def test_valid_log_produces_no_notes(table):
    assert run_backtest(read_log(table.slice(0, 500))).notes == ()


def test_duplicate_log_path_is_rejected(tmp_path):
    (tmp_path / "log.csv").write_text("value,market_price\n2,1\n")
    with pytest.raises(InputError, match=r"log\.csv is named more than once"):
        read_log([tmp_path / "log.csv", tmp_path / "." / "log.csv"])
