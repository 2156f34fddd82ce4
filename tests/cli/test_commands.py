"""The commands' output, error messages and signal handling, tested in subprocesses."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from command_line import BIDSHADE_COMMAND, run_command, run_json_command
from sample_logs import EXCHANGE_RATES_CSV, simulate_auctions

SHORT_RUN_OPTIONS = ("--rounds", 3000, "--runs", 2)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("logs")
    pq.write_table(simulate_auctions(), data_directory / "log.parquet")
    (data_directory / "rates.csv").write_text(EXCHANGE_RATES_CSV)
    (data_directory / "bad.csv").write_text("value,market_price\n1,0.5\n2,oops\n")
    return data_directory


def test_replay_stdout_contains_only_json_when_writing_other_outputs(data_directory, tmp_path):
    report, bids = tmp_path / "report.html", tmp_path / "bids.parquet"
    policies = ("--policy", "unshaded", "--policy", "landscape")
    body = run_json_command("replay", "log.parquet", *policies, "--report", report, "--bids", bids, cwd=data_directory)
    unshaded, landscape = body["results"]
    assert (body["auctions"], unshaded["policy"], landscape["policy"]) == (4000, "unshaded", "landscape")
    assert {"wins", "win_rate", "spend", "avg_cpm", "surplus", "surplus_share"} <= landscape.keys()
    assert landscape["surplus"] > unshaded["surplus"]
    assert sorted(tmp_path.iterdir()) == [bids, report]


def test_tune_prints_the_same_choice_as_a_table_and_as_json(data_directory):
    arguments = ("tune", "log.parquet", "--policy", "fixed-ratio", "--grid", "ratio=0.05,0.6,1", "--preset", "table-5")
    preset_sweep, grid_sweep = run_json_command(*arguments, cwd=data_directory)["sweeps"]
    assert (preset_sweep["name"], len(preset_sweep["results"])) == ("table-5", 10)
    assert grid_sweep["chosen"] == "fixed-ratio:ratio=0.6"
    assert "Chosen: --policy fixed-ratio:ratio=0.6" in run_command(*arguments, cwd=data_directory).stdout


def test_exchanges_reports_each_policy_and_alpha_in_order(data_directory):
    arguments = ("--policy", "cs-ucb", "--policy", "auto", "--alpha", 0.3, "--alpha", 0.1)
    body = run_json_command("exchanges", "rates.csv", *arguments, *SHORT_RUN_OPTIONS, cwd=data_directory)
    cases = [(result["policy"], result["alpha"]) for result in body["results"]]
    assert cases == [("cs-ucb", 0.3), ("cs-ucb", 0.1), ("auto", 0.3), ("auto", 0.1)]
    assert all(result["quality_regret"] >= 0 <= result["cost_regret"] for result in body["results"])
    assert body["recommendations"][0]["exchange"] == "cheap"
    assert "together" not in body


def test_exchanges_reports_insufficient_clicks_on_a_real_log(shared_directory):
    log = shared_directory / "data/ipinyou-1458.parquet"
    stdout = run_command(
        "exchanges", log, "--policy", "auto", *SHORT_RUN_OPTIONS, "--auction", "adx2=second-price"
    ).stdout
    for expected_text in (
        "clicks are too few",
        "more impressions",
        "rows of the log",
        "adx2 is second-price",
        "shading alone",
    ):
        assert expected_text in stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("replay missing.csv", "missing.csv"),
        ("replay bad.csv --report out.html", "market_price"),
        ("replay log.parquet --policy best", "unknown policy"),
        ("replay log.parquet --report log.parquet", "also reads"),
        ("replay log.parquet --report out.html --bids bids.xyz", "end the name in"),
        ("replay log.parquet --report out.html --bids .", "a directory"),
        ("replay log.parquet --budget 1 --budget 2", "twice"),
        ("replay log.parquet --budget-period 60", "needs a budget"),
        ("tune log.parquet --preset table-9", "unknown preset"),
        ("tune log.parquet --grid optimism", "--grid takes"),
        ("tune log.parquet --grid speed=1,2", "no parameter"),
        ("exchanges rates.csv --alpha 2", "alpha must be"),
        ("exchanges rates.csv --auction other=second-price", "expected one of"),
        ("exchanges rates.csv --auction expensive=dutch", "auction must be"),
        ("demo --report nowhere/out.html", "no directory"),
    ],
)
def test_invalid_input_prints_one_error_and_writes_no_output(data_directory, arguments, message):
    process = run_command(*arguments.split(), cwd=data_directory, status=1)
    assert process.stderr.startswith("Error: ") and message in process.stderr
    assert not process.stdout and not (data_directory / "out.html").exists()


@pytest.mark.parametrize("won", [0, 1])
def test_train_warns_of_a_log_without_losses(tmp_path, won):
    (tmp_path / "log.csv").write_text(f"value,bid,won\n2,1,1\n2,0.5,{won}\n")
    stdout = run_command("train", "log.csv", "--out", "model", cwd=tmp_path).stdout
    assert ("Every bid in the log won" in stdout) == bool(won)


def test_unencodable_name_is_escaped_on_stdout(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    (tmp_path / "rates.csv").write_text("exchange,ctr,cpm\nCafé,0.002,1\nb,0.001,2\n", encoding="utf-8")
    assert (
        "Caf\\xe9"
        in run_command("exchanges", "rates.csv", "--policy", "cs-ts", *SHORT_RUN_OPTIONS, cwd=tmp_path).stdout
    )


def test_help_imports_no_heavy_dependency():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", *BIDSHADE_COMMAND[1:], "--help"], capture_output=True, text=True
    )
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported_modules and not imported_modules & {"numba", "numpy", "pyarrow", "duckdb", "plotly"}
    assert all(command in process.stdout for command in ("demo", "replay", "tune", "exchanges"))


def test_version_matches_the_latest_changelog_entry():
    process = subprocess.run([*BIDSHADE_COMMAND, "--version"], capture_output=True, text=True, check=True)
    latest_version = (Path(__file__).parents[2] / "CHANGELOG.md").read_text().split("\n## ")[1].split()[0]
    assert process.stdout.split() == ["bidshade", latest_version]


def start_interruptible_process(*command, **options):
    """Start a process with the default SIGINT handler, since a background test run inherits an ignored SIGINT."""
    return subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    )


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_during_write_preserves_the_existing_file(tmp_path, signal_number):
    log, bids = tmp_path / "log.parquet", tmp_path / "bids.csv.gz"
    pq.write_table(simulate_auctions(600_000), log)
    bids.write_text("old")
    with start_interruptible_process(
        *BIDSHADE_COMMAND, "replay", log, "--policy", "fixed-ratio", "--bids", bids
    ) as process:
        while process.poll() is None and not any(path.stat().st_size for path in tmp_path.glob(".*")):
            time.sleep(0.005)
        process.send_signal(signal_number)
        _, stderr = process.communicate(timeout=60)
    assert process.returncode == 128 + signal_number and "Traceback" not in stderr
    assert sorted(tmp_path.iterdir()) == [bids, log] and bids.read_text() == "old"


@pytest.mark.parametrize("package", ["typer", "numba"])
def test_sigint_during_import_exits_without_traceback(tmp_path, package):
    with start_interruptible_process(
        sys.executable, "-X", "importtime", *BIDSHADE_COMMAND[1:], "demo", cwd=tmp_path
    ) as process:
        next(line for line in process.stderr if f" {package}." in line)
        process.send_signal(signal.SIGINT)
        stderr = process.stderr.read()
    assert process.returncode == 130 and "Traceback" not in stderr
