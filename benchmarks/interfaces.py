"""Measure the time and memory of every policy and feature through the library, the command line and HTTP.

Usage: python benchmarks/interfaces.py [library] [commands] [scale] [features] [http]

Inputs are simulated with a seed that was not used for tuning. `library` and `commands` run only the default policy
on more than a million rows. EVERY_SIZE=1 runs every policy at every size, which takes about an hour. DEFAULT_ONLY=1
times only the default policy.
"""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import peer_libraries
import pyarrow as pa
import pyarrow.parquet as pq
from common import print_table, run_benchmarks

from bidshade import Budget, Shader, read_log
from bidshade.backtest.markets import PRESETS, simulate
from bidshade.logs.writer import write_table
from bidshade.shading.registry import POLICIES

SEED, DEFAULT_ONLY = 2027, os.environ.get("DEFAULT_ONLY")
# (row count, placement count)
SIZES = ((10_000, 1), (1_000_000, 1_000), (1_000_000, 1_000_000), (10_000_000, 1_000))
OBJECTIVES = ("landscape:keep_wins=0.925", "landscape:win_rate=0.5", "landscape:min_chance=0.1")
SINGLE_CALL_COUNT, BATCH_ROW_COUNT = 50_000, 10_000
MEASURE_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
MINIMAL_COLUMNS = ["value", "market_price", "placement"]
WORK_DIRECTORY = tempfile.TemporaryDirectory()


@cache
def write_simulated_log(row_count, placement_count, suffix):
    """Write a simulated log and return its path. A `suffix` that starts with "plain" keeps only MINIMAL_COLUMNS."""
    path = Path(WORK_DIRECTORY.name) / f"{row_count}-{placement_count}.{suffix}"
    # With a million placements, traffic is uniform so that most of them occur.
    market = replace(PRESETS["default"], placements=placement_count, tail=0 if placement_count >= 10**6 else 1)
    batches = simulate(market, row_count, SEED)
    write_table(path, (batch.select(MINIMAL_COLUMNS) for batch in batches) if suffix.startswith("plain") else batches)
    return path


@cache
def measure_wabbit_seconds(row_count, placement_count, suffix="parquet"):
    """Return Vowpal Wabbit's seconds per auction on the first SINGLE_CALL_COUNT rows of a simulated log."""
    return peer_libraries.measure_vowpal_wabbit(
        peer_libraries.log_to_auctions(
            read_log(write_simulated_log(row_count, placement_count, suffix)), SINGLE_CALL_COUNT
        )
    )[0]


def list_cases(policies):
    """Return the (policy, row count, placement count) combinations that the environment variables select."""
    return [
        (policy, *size)
        for size in SIZES
        for policy in policies
        if policy == "landscape" or (not DEFAULT_ONLY and (size[0] <= 10**6 or os.environ.get("EVERY_SIZE")))
    ]


def measure_seconds(function):
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_command(*arguments):
    """Return the duration in seconds and the peak memory in MB of a `bidshade` command.

    A small intermediate process starts it, because a child inherits its parent's peak resident size.
    """
    command = [sys.executable, "-c", MEASURE_SCRIPT, sys.executable, "-m", "bidshade", *map(str, arguments)]
    seconds, kilobytes = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()
    return float(seconds), int(kilobytes) // 1024


def measure_batch_seconds(shader, log, campaign):
    """Return the seconds per auction of `bid_many` plus `observe_many`."""
    total_seconds = 0.0
    for batch in log.batches(BATCH_ROW_COUNT):
        start_time = time.perf_counter()
        columns = (batch.value, batch.placement, batch.floor, batch.features)
        bids = shader.bid_many(*columns, timestamp=batch.timestamp, campaign=campaign)
        shader.observe_many(bids, bids.prices >= batch.market_price)
        total_seconds += time.perf_counter() - start_time
    return total_seconds / log.rows


def report_library():
    def compute_row(name, row_count, placement_count):
        policy, _, budget_name = name.partition(" with a ")
        log = read_log(write_simulated_log(row_count, placement_count, "parquet"))
        model_path = Path(WORK_DIRECTORY.name) / "model.bidshade"
        auctions, campaign = peer_libraries.log_to_auctions(log, SINGLE_CALL_COUNT), budget_name or None

        def create_shader():
            return Shader(policy, budgets={"budget": Budget(10.0)})

        peer_libraries.measure_shader_calls(create_shader(), auctions[:50], campaign)
        create_shader().bid_many(pa.table({"value": np.ones(1)}))
        single_seconds = peer_libraries.measure_shader_calls(create_shader(), auctions, campaign)
        shader = create_shader()
        batch_seconds = measure_batch_seconds(shader, log, campaign)
        save_seconds = measure_seconds(lambda: shader.save(model_path))
        load_seconds = measure_seconds(lambda: Shader.load(model_path))
        durations = (
            single_seconds * 1e6,
            batch_seconds * 1e6,
            measure_wabbit_seconds(row_count, placement_count) * 1e6,
            save_seconds,
            load_seconds,
        )
        return name, f"{row_count:,}", f"{placement_count:,}", *durations, model_path.stat().st_size / 2**20

    headers = (
        "Policy",
        "Rows",
        "Placements",
        "Single, µs",
        "Batch, µs",
        "Vowpal Wabbit, µs",
        "Save, s",
        "Load, s",
        "MB",
    )
    policies = (*POLICIES, *OBJECTIVES, "landscape with a budget")
    print_table(
        "Library: bid plus observe, per auction", headers, (compute_row(*case) for case in list_cases(policies))
    )


def report_commands():
    def compute_row(name, row_count, placement_count, suffix, *arguments):
        seconds, megabytes = measure_command(
            *arguments[:1], write_simulated_log(row_count, placement_count, suffix), *arguments[1:]
        )
        speedup = (
            measure_wabbit_seconds(row_count, placement_count, suffix.replace("csv", "parquet")) * row_count / seconds
        )
        return (
            name,
            f"{row_count:,}",
            f"{placement_count:,}",
            seconds,
            row_count / seconds / 1e6,
            f"{speedup:.1f}x",
            megabytes,
        )

    def compute_rows():
        report_path, model_path = (Path(WORK_DIRECTORY.name) / name for name in ("report.html", "model.bidshade"))
        for policy in ["landscape"] if DEFAULT_ONLY else POLICIES:
            compute_row("compiling", *SIZES[0], "csv", "replay", "--policy", policy, "--report", report_path)
        compute_row("compiling", *SIZES[0], "csv", "train", "--out", model_path)
        for size in SIZES:
            yield compute_row("replay, CSV", *size, "csv", "replay")
            yield compute_row("replay, Parquet", *size, "parquet", "replay")
            yield compute_row("replay --report", *size, "parquet", "replay", "--report", report_path)
            yield f"  the report is {report_path.stat().st_size / 2**20:.1f} MB", *[""] * 6
            yield compute_row("train", *size, "parquet", "train", "--out", model_path)
        for suffix in ("csv", "parquet"):
            yield compute_row(f"replay, three columns, {suffix}", *SIZES[-1], f"plain.{suffix}", "replay")
        for policy, *size in list_cases(POLICIES):
            if policy != "landscape" and (size[1] == 1_000 or os.environ.get("EVERY_SIZE")):
                yield compute_row(f"replay --policy {policy}", *size, "parquet", "replay", "--policy", policy)

    headers = ("Command", "Rows", "Placements", "Seconds", "Million rows/s", "Speedup over Vowpal Wabbit", "Peak MB")
    print_table("Command line, from start to exit", headers, compute_rows())


def report_scale():
    measure_command("replay", write_simulated_log(*SIZES[0], "parquet"))
    rows = (
        (f"{row_count:,}", *measure_command("replay", write_simulated_log(row_count, 1_000, "parquet")))
        for row_count in (10**7, 10**8)
    )
    print_table("replay from Parquet", ("Rows", "Seconds", "Peak MB"), rows)


def report_features():
    """Measure each replay feature at two input sizes, to show whether time and memory grow at most linearly."""

    def write_log(name, batches):
        write_table(path := Path(WORK_DIRECTORY.name, name), batches)
        return path

    def generate_batches(row_count, placement_count, create_columns):
        rng = np.random.default_rng(SEED)
        for batch in pq.ParquetFile(write_simulated_log(row_count, placement_count, "parquet")).iter_batches():
            columns_by_name = dict(zip(batch.schema.names, batch.columns, strict=True)) | create_columns(batch, rng)
            yield pa.record_batch({name: column for name, column in columns_by_name.items() if column is not None})

    def censor_prices(batch, rng):
        bid = np.floor(batch["value"].to_numpy() * rng.uniform(5, 100, len(batch))) / 100
        return {"bid": bid, "won": bid >= batch["market_price"].to_numpy(), "market_price": None}

    def compute_rows():
        measure_command(
            "replay", write_log("warm.parquet", generate_batches(*SIZES[0], censor_prices)), "--by", "placement"
        )
        for count, suffix in product((500, 5_000), ("csv", "parquet", "jsonl")):
            Path(WORK_DIRECTORY.name, name := f"{count}-{suffix}").mkdir()
            for index, batch in enumerate(
                pq.read_table(write_simulated_log(*SIZES[1], "parquet")).to_batches(200)[:count]
            ):
                write_log(f"{name}/part-{index}.{suffix}", [batch])
            description = f"A directory of {count:,} {suffix} files of 200 rows"
            yield description, *measure_command("replay", Path(WORK_DIRECTORY.name, name))
        for row_count in (10**5, 10**6):
            path = write_simulated_log(row_count, 10**6, "parquet")
            yield (
                f"`--by placement`, {row_count:,} rows and placements",
                *measure_command("replay", path, "--by", "placement"),
            )
        for count in (1_000, 10_000):
            batches_with_campaigns = generate_batches(
                *SIZES[1], lambda batch, rng, count=count: {"campaign": rng.integers(count, size=len(batch))}
            )
            budgets = [f"--budget={index}={300 / count}" for index in range(count)]
            yield (
                f"{count:,} budgets, 1,000,000 rows",
                *measure_command("replay", write_log("c.parquet", batches_with_campaigns), *budgets),
            )
        for row_count in (10**6, 10**7):
            yield (
                f"An estimate on {row_count:,} rows",
                *measure_command("replay", write_log("h.parquet", generate_batches(row_count, 1_000, censor_prices))),
            )
            batches_with_ids = generate_batches(
                row_count, 1_000, lambda batch, rng: {"auction_id": rng.integers(10 * 10**7, size=len(batch))}
            )
            yield (
                f"{row_count:,} rows with `auction_id`",
                *measure_command("replay", write_log("i.parquet", batches_with_ids)),
            )
            query = f"FROM '{write_simulated_log(row_count, 1_000, 'parquet')}'"
            yield f"`--sql`, {row_count:,} rows", *measure_command("replay", "--sql", query)

    print_table("`replay`, from start to exit", ("Input", "Seconds", "Peak MB"), compute_rows())


def report_http():
    subprocess.run([sys.executable, Path(__file__).with_name("service.py")], check=True)


if __name__ == "__main__":
    benchmarks = {
        "library": report_library,
        "commands": report_commands,
        "scale": report_scale,
        "features": report_features,
        "http": report_http,
    }
    run_benchmarks(benchmarks, __doc__)
