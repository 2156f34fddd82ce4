"""Helpers shared by the benchmarks: paths of the iPinYou logs, timing, and Markdown tables."""

import subprocess
import sys
import time
from pathlib import Path

DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"
LOG_NAMES = ("1458", "2997", "2259", "week")


def get_log_path(name):
    path = DATA_DIRECTORY / f"ipinyou-{name}.parquet"
    if not path.exists():
        raise SystemExit(f"log file {path} does not exist; see docs/benchmarks.md for the source of the logs")
    return path


def measure_min_seconds(function, repeat_count=5):
    """Return the minimum duration of `repeat_count` calls of `function`, after one untimed call that compiles."""
    function()
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def measure_command_seconds(*arguments, **options):
    """Return the wall-clock duration of a `bidshade` command. `options` are passed to `subprocess.run`."""
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "bidshade", *map(str, arguments)], check=True, capture_output=True, **options)
    return time.perf_counter() - start_time


def print_table(title, headers, rows):
    """Print a Markdown table, flushing each row so that a long run shows progress."""
    print(f"\n{title}\n\n| {' | '.join(headers)} |\n|{'---|' * len(headers)}", flush=True)
    for row in rows:
        cells = (f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)


def run_benchmarks(benchmarks, description):
    """Run the entries of `benchmarks` (name to function) that the command line names, or all of them."""
    if unknown_names := set(sys.argv[1:]) - benchmarks.keys():
        raise SystemExit(f"{description}\nBenchmarks: {', '.join(benchmarks)}. Unknown: {', '.join(unknown_names)}")
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
