from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer
from typer.testing import CliRunner

from bidshade.backtest.markets import PRESETS, Market, simulate
from bidshade.cli.simulate import run_simulate as simulate_command
from bidshade.core.errors import InputError
from bidshade.logs.reader import read_log


def simulate_table(market, rows=None, seed=0):
    return pa.Table.from_batches(simulate(market, rows, seed))


def simulate_frame(market, rows=None):
    return simulate_table(market, rows).to_pandas()


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_are_logs_in_time_order(preset):
    auctions = simulate_table(PRESETS[preset], 2000)
    log = read_log(auctions)
    expected_features = {"exchange", "domain", "size"}
    if preset == "feature-rich":
        expected_features |= {"country", "device_type"}
    assert (log.rows, log.skipped, set(log.features)) == (2000, 0, expected_features)
    assert (log.span[1] - log.span[0]) / 86_400 == pytest.approx(PRESETS[preset].days, rel=0.01)
    assert auctions.to_pandas().timestamp.is_monotonic_increasing
    assert (auctions["market_price"].to_numpy() >= np.maximum(auctions["floor"].to_numpy(), 0.01)).all()


def test_log_is_determined_by_the_seed():
    assert simulate_table(Market(), 500, seed=3) == simulate_table(Market(), 500, seed=3)
    assert simulate_table(Market(), 500, seed=3) != simulate_table(Market(), 500, seed=4)


def test_large_market_is_generated_in_chunks():
    assert len(next(simulate(Market(rows=100_000_000, placements=1_000_000)))) == 65_536


def test_placement_traffic_follows_a_power_law():
    fractions = simulate_frame(Market(placements=1023), 50_000).placement.value_counts(normalize=True)
    assert fractions["slot-1"] == pytest.approx(0.1, abs=0.005)
    assert fractions[[f"slot-{rank}" for rank in range(1, 32)]].sum() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("feature", ["exchange", "domain", "size"])
def test_placements_in_one_category_have_correlated_price_levels(feature):
    auctions = simulate_frame(replace(PRESETS["calm"], placements=1000, tail=0, exchanges=10), 60_000)
    auctions["level"] = np.log(auctions.market_price)
    placements = auctions.groupby("placement").agg({"level": "median", feature: "first"})
    groups = placements.groupby(feature)["level"]
    between = groups.transform("mean").var() / (groups.ngroups - 1)
    within = (placements.level - groups.transform("mean")).var() / (len(placements) - groups.ngroups)
    assert between / within > 3  # an F statistic, which is near 1 for a feature with no effect


def test_values_correlate_with_prices_and_clicks_and_prices_cluster_on_round_numbers():
    auctions = simulate_frame(Market(ctr=0.05), 60_000)
    assert 0.4 < np.corrcoef(np.log(auctions.value), np.log(auctions.market_price))[0, 1] < 0.7
    assert auctions.click.mean() == pytest.approx(0.05 * auctions.value.mean() / 2.2, rel=0.05)
    counts = auctions.market_price.value_counts()
    assert counts[1.2] > 2 * counts[1.21]


@pytest.mark.parametrize("shock", [2, 0.5])
def test_shock_affects_only_the_highest_traffic_placement(shock):
    auctions = simulate_frame(replace(PRESETS["calm"], placements=2, floors=0, shock=shock), 60_000)
    before, after = (half.groupby("placement").market_price.median() for half in (auctions[:30_000], auctions[30_000:]))
    assert (after / before).tolist() == pytest.approx([shock, 1], rel=0.04)


def test_prices_and_traffic_have_a_daily_cycle():
    market = replace(PRESETS["daily-cycles"], placements=1, floors=0, spikes=0)
    auctions = simulate_frame(market, 100_000)
    hours = auctions.groupby(auctions.timestamp.dt.hour).market_price
    assert hours.median().max() / hours.median().min() == pytest.approx(np.exp(2 * market.cycle), rel=0.06)
    assert hours.size().max() / hours.size().min() == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize(
    ("setting", "low", "high"), [({}, 0, 0.04), ({"drift": 0.2}, 0.15, 0.5), ({"jumps": 1}, 0.2, 0.7)]
)
def test_drift_and_jumps_move_prices_between_days(setting, low, high):
    auctions = simulate_frame(replace(PRESETS["calm"], placements=10, tail=0, floors=0, spikes=0, **setting), 100_000)
    daily = np.log(auctions.groupby(["placement", auctions.timestamp.dt.day]).market_price.median())
    assert low < daily.groupby("placement").std().mean() < high


@pytest.mark.parametrize(
    ("preset", "low", "high"), [("rarely-won", 0.11, 0.135), ("thesis-1", 0.98, 1), ("thesis-2", 0.98, 1)]
)
def test_unshaded_win_rate_is_in_the_preset_range(preset, low, high):
    auctions = simulate_frame(PRESETS[preset], 50_000)
    assert low <= (auctions.value >= auctions.market_price).mean() <= high


def test_extreme_settings_still_give_a_valid_log():
    market = Market(
        rows=3000, days=3650, price=1000, value_ratio=100, level_spread=2, price_spread=2, value_spread=2,
        drift=1, jumps=100, shock=100, audience=1, interactions=1,
    )  # fmt: skip
    assert read_log(simulate_table(market)).rows == 3000


@pytest.mark.parametrize(
    "setting", [{"rows": 0}, {"placements": 2.5}, {"price": float("nan")}, {"floors": 2}, {"days": "3"}]
)
def test_invalid_setting_is_named_in_the_error(setting):
    with pytest.raises(InputError, match=f"^{next(iter(setting))} must be"):
        Market(**setting)


def run_command(*arguments):
    app = typer.Typer()
    app.command()(simulate_command)
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


def test_command_writes_the_preset_with_overrides(tmp_path):
    output_path = tmp_path / "log.parquet"
    result = run_command("--out", output_path, "--preset", "calm", "--rows", 1500, "--placements", 3, "--seed", 2)
    assert "Wrote 1,500 auctions" in result.stdout
    assert pq.read_table(output_path) == simulate_table(replace(PRESETS["calm"], placements=3), 1500, seed=2)


def test_command_help_names_every_preset():
    text = run_command("--help").stdout
    assert [name for name in PRESETS if name not in text] == []


@pytest.mark.parametrize(
    ("option", "message"), [("--preset=x", "unknown preset"), ("--rows=0", "rows"), ("--seed=-1", "seed")]
)
def test_command_rejects_invalid_option_and_writes_nothing(tmp_path, option, message):
    with pytest.raises(InputError, match=message):
        run_command("--out", tmp_path / "log.csv", option)
    assert not any(tmp_path.iterdir())
