"""Measure the embedded scorer from Go, Java and Python, and LightGBM's C API from Go.

Usage: python benchmarks/embedded.py

Requires the `peers` extra, go, gcc, javac and JNA. Models learn from the first 2 days of the shared feature market
(seed 0), and then score the next 20,000 auctions repeatedly. LightGBM has the win/loss model and price grid of
features.py. Its input rows are computed in advance, whereas each bidshade bid starts from strings and numbers.
"""

import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import features
import lightgbm
import numpy as np
import pyarrow as pa
from common import print_table

from bidshade import Scorer, Shader, export_model

# isort: split
import gbdt_peer  # features.py adds its directory to sys.path

SOURCE_DIRECTORY = Path(__file__).with_suffix("")
JNA_PATH = "/usr/share/java/jna.jar"
TRAINING_DAY_COUNT, REQUEST_COUNT = 2, 20_000
FEATURE_COUNTS = (10, 0, 3, 32)
PEER_SETTINGS = features.PEER_SETTINGS[features.WIN_LOSS]


def select_features(market, feature_count):
    """Return the market with `feature_count` features. Those beyond its own are renamed copies."""
    table = market.table.select(features.RESERVED_COLUMNS)
    for index in range(feature_count):
        copy_index, name_index = divmod(index, len(market.feature_names))
        name = market.feature_names[name_index]
        table = table.append_column(f"{name}_{copy_index}" if copy_index else name, market.table[name])
    return features.BenchmarkMarket(table)


def export_scorer(market, feature_count, directory):
    """Train and export a model, and write its requests as TSV. A numeric feature's heading starts with "#"."""
    market = select_features(market, feature_count)
    shader = Shader()
    features.replay_shader(shader, features.BenchmarkMarket(market.table[:-REQUEST_COUNT]), features.WIN_LOSS)
    export_model(shader, directory / str(feature_count), snapshot_only=feature_count != FEATURE_COUNTS[0])
    table = market.table[-REQUEST_COUNT:]
    seconds = pa.array(table["timestamp"].to_numpy().astype("datetime64[s]").astype(np.int64))
    table = table.select(["value", "floor", "placement", *market.feature_names]).add_column(2, "timestamp", seconds)
    headings = ["#" * pa.types.is_floating(field.type) + field.name for field in table.schema]
    rows = table.to_pylist()
    lines = ("\t".join(map(str, cells)) + "\n" for cells in (headings, *map(dict.values, rows)))
    (directory / str(feature_count) / "requests.tsv").write_text("".join(lines))
    return rows


def export_peer(market, directory):
    """Write the peer's last booster, the rows that it scores for each request's price grid, and their scores."""
    with mock.patch.object(gbdt_peer, "choose_bids", wraps=gbdt_peer.choose_bids) as choose_bids:
        has_min_to_win = np.zeros(len(market.table), bool)
        feature_names = ["placement", *market.feature_names]
        gbdt_peer.replay_peer(market.table, market.day, has_min_to_win, feature_names, PEER_SETTINGS)
    model, auctions, grid_size = choose_bids.call_args.args
    booster, inputs, scores = model.booster, [], []

    def record_prediction(rows, **options):
        inputs.append(rows.copy())
        scores.append(booster.predict(rows, **options))
        return scores[-1]

    model.booster = SimpleNamespace(predict=record_prediction)
    gbdt_peer.choose_bids(model, auctions, grid_size)
    booster.save_model(directory / "lightgbm.txt")
    np.stack(inputs, axis=1).tofile(directory / "grid.float32")
    np.stack(scores, axis=1).tofile(directory / "scores.float64")


def run_command(*command, **options):
    return subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def measure_go(directory):
    module, library_directory = directory / "benchmark", Path(lightgbm.__file__).parent / "lib"
    module.mkdir()
    shutil.copy(SOURCE_DIRECTORY / "main.go", module)
    (module / "go.mod").write_text("module benchmark\ngo 1.19\nrequire bidshade v0.0.0\nreplace bidshade => ../10/go\n")
    (module / "lib_lightgbm.so").symlink_to(library_directory / "lib_lightgbm.so")
    environment = os.environ | {"LD_LIBRARY_PATH": str(library_directory), "OMP_NUM_THREADS": "1"}
    return json.loads(run_command("go", "run", ".", directory, PEER_SETTINGS.grid_size, cwd=module, env=environment))


def measure_java(directory):
    sources = [*(directory / "java" / "src").rglob("*.java"), SOURCE_DIRECTORY / "Benchmark.java"]
    run_command("javac", "-cp", JNA_PATH, "-d", directory / "classes", *sources)
    options = ("-cp", f"{JNA_PATH}:{directory / 'classes'}", f"-Djna.library.path={directory}")
    return json.loads(run_command("java", *options, "Benchmark", directory))


def measure_python(directory, rows):
    scorer, durations = Scorer(directory), []
    requests = [(row.pop("value"), row.pop("placement"), row.pop("floor"), row, row.pop("timestamp")) for row in rows]
    for request in requests * 4:
        start_time = time.perf_counter_ns()
        scorer.bid(*request)
        durations.append(time.perf_counter_ns() - start_time)
    durations = durations[len(requests) :]
    return {"Mean": np.mean(durations), "Percentiles": np.percentile(durations, [50, 99, 99.9]).tolist()}


def print_report(results):
    def format_row(name, result):
        percentiles = [duration / 1000 for duration in result.get("Percentiles") or ()] or [""] * 3
        allocations = f"{result['Allocations']:.3f}" if "Allocations" in result else ""
        return name, result["Mean"] / 1000, *percentiles, allocations

    def get_mean(name):
        return results[name]["Mean"] / 1000

    names = [name for name in results if not name.startswith(("Part", "Threads"))]
    headers = ["Caller", "Mean", "p50", "p99", "p99.9", "Go allocations"]
    title = "Microseconds for one bid. Percentiles include one clock reading"
    print_table(title, headers, (format_row(name, results[name]) for name in names))
    peer_name = min((name for name in results if name.startswith("LightGBM")), key=get_mean)
    peer, scorer = results[peer_name], results["Go, 10 features"]
    mean_ratio, median_ratio = peer["Mean"] / scorer["Mean"], peer["Percentiles"][0] / scorer["Percentiles"][0]
    print(f"\n{peer_name} / Go, 10 features: {mean_ratio:.1f} by the mean, {median_ratio:.1f} by p50")

    rows = [(language, *(1 / get_mean(f"Threads, {language}, {n}") for n in (1, 2))) for language in ("Go", "Java")]
    print_table("Million bids a second, 10 features", ["Caller", "1 thread", "2 threads"], rows)

    parts = {name: get_mean(f"Part, {name}") for name in ("library", "cgo call")}
    parts["formatting numbers"] = get_mean("Go, 10 features") - get_mean("Part, text features")
    parts["copying the request, claiming a workspace"] = get_mean("Go, 10 features") - sum(parts.values())
    rows = ((name, round(1000 * duration)) for name, duration in parts.items())
    print_table("Parts of a Go bid with 10 features; the last two are differences", ["Part", "Nanoseconds"], rows)


def main():
    market = features.create_market("shared", 0)
    row_count = np.searchsorted(market.day, TRAINING_DAY_COUNT) + REQUEST_COUNT
    market = features.BenchmarkMarket(market.table[:row_count])
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        requests = {count: export_scorer(market, count, directory) for count in FEATURE_COUNTS}
        export_peer(market, directory)
        results = measure_go(directory) | measure_java(directory / "10")
        results["Python, 10 features"] = measure_python(directory / "10", requests[10])
    print_report(results)


if __name__ == "__main__":
    main()
