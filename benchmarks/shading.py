"""Measure surplus, goal tracking and speed on the four iPinYou logs, with baselines and other libraries.

Usage: python benchmarks/shading.py [surplus] [goals] [speed] [start]
"""

import os
import tempfile
from functools import cache
from statistics import fmean

import numpy as np
import peer_libraries
import pyarrow.parquet as pq
from common import LOG_NAMES, get_log_path, measure_command_seconds, measure_min_seconds, print_table, run_benchmarks

from bidshade import Shader, read_log
from bidshade.backtest.replay.comparison import run_backtest
from bidshade.backtest.replay.config import MIN_TO_WIN, WIN_LOSS, ReplayConfig
from bidshade.backtest.replay.jobs import ReplayJob, run_job
from bidshade.backtest.replay.workers import open_worker_pool

SEEDS = range(5)
BASELINES = ("logistic", "lognormal", "particle-ts", "meow")
# Each bandit policy, and the river policy that its speed is compared with.
BANDIT_POLICIES = {"epsilon-greedy": "EpsilonGreedy"} | dict.fromkeys(("ucb", "sw-ucb", "ed-ucb", "edsw-ucb"), "UCB")
BANDIT_POLICIES |= dict.fromkeys(("ts", "d-ts"), "ThompsonSampling")


@cache
def load_log(name):
    """Load a log into memory, so that file reading is excluded from the timings, as it is for the other libraries."""
    return read_log(pq.read_table(get_log_path(name)))


def replay_log(name, policies, seeds=SEEDS, **config_options):
    with open_worker_pool() as mapper:
        return run_backtest(load_log(name), policies, ReplayConfig(**config_options), seeds, mapper=mapper)


def append_mean(values):
    return [*values, fmean(values)]


def report_surplus():
    def compute_surplus_percents(policies, seeds, feedback=WIN_LOSS):
        results_by_log = [replay_log(name, policies, seeds, feedback=feedback).results for name in LOG_NAMES]
        return np.array(
            [[100 * result.measured_metrics.surplus_share for result in results] for results in results_by_log]
        ).T

    def compute_rows():
        for feedback in (WIN_LOSS, MIN_TO_WIN):
            policies = ("landscape", *BASELINES, *(BANDIT_POLICIES if feedback == WIN_LOSS else ()))
            for policy, row in zip(policies, compute_surplus_percents(policies, SEEDS, feedback), strict=True):
                yield policy, feedback, *append_mean(row.tolist())
        ratios = [f"fixed-ratio:ratio={percent / 100}" for percent in range(20, 81)]
        yield (
            "best fixed ratio, in hindsight",
            "",
            *append_mean(compute_surplus_percents(ratios, [0]).max(axis=0).tolist()),
        )
        wabbit_percents = [
            100 * peer_libraries.measure_vowpal_wabbit(peer_libraries.log_to_auctions(load_log(name)))[1]
            for name in LOG_NAMES
        ]
        yield "Vowpal Wabbit, one seed", WIN_LOSS, *append_mean(wabbit_percents)

    print_table("Surplus share in percent, mean of 5 seeds", ("Policy", "Feedback", *LOG_NAMES, "Mean"), compute_rows())


def report_goal_tracking():
    def compute_rows():
        backtests = [replay_log(name, ["landscape:keep_wins=0.925"]) for name in LOG_NAMES]
        savings = [
            backtest.compute_saving(backtest.results[0].measured_metrics, backtest.unshaded_result.measured_metrics)
            for backtest in backtests
        ]
        yield "keep_wins=0.925: wins kept", *append_mean([100 - 100 * saving.wins_lost for saving in savings])
        yield "keep_wins=0.925: CPM cut", *append_mean([100 * saving.cpm_cut for saving in savings])
        for policy in ("landscape:win_rate", "ts:target"):
            max_errors = []
            for name, backtest in zip(LOG_NAMES, backtests, strict=True):
                targets = [
                    tenths / 10
                    for tenths in range(1, 10)
                    if tenths / 10 <= backtest.unshaded_result.measured_metrics.win_rate
                ]
                results = replay_log(name, [f"{policy}={target}" for target in targets], [0]).results
                max_errors.append(
                    max(
                        100 * abs(result.measured_metrics.win_rate - target)
                        for result, target in zip(results, targets, strict=True)
                    )
                )
            yield f"{policy}, 0.1 to 0.9 where reachable: maximum error", *append_mean(max_errors)
        spent_percents = []
        for name, backtest in zip(LOG_NAMES, backtests, strict=True):
            amount = backtest.results[0].measured_metrics.spend / 4
            (result,) = replay_log(name, ["landscape"], [0], budgets={"": amount}).results
            spent_percents.append(100 * result.measured_metrics.spend / amount)
        yield "budget of a quarter of the keep_wins spend: spent", *append_mean(spent_percents)

    print_table("Goal tracking, in percent, win-loss feedback", ("Setting", *LOG_NAMES, "Mean"), compute_rows())


def report_speed():
    def compare_with_wabbit():
        timings = []
        for name in LOG_NAMES:
            auctions = peer_libraries.log_to_auctions(load_log(name))
            peer_libraries.measure_shader_calls(Shader(), auctions[:100])
            wabbit_time = min(peer_libraries.measure_vowpal_wabbit(auctions)[0] for _ in range(2))
            call_time = min(peer_libraries.measure_shader_calls(Shader(), auctions) for _ in range(3))
            replay_time = measure_min_seconds(
                lambda name=name: run_job(ReplayJob(load_log(name), ReplayConfig(), "landscape"))
            ) / len(auctions)
            timings.append((wabbit_time * 1e6, call_time * 1e6, replay_time * 1e6))
        for name, (wabbit_time, call_time, replay_time) in zip(
            (*LOG_NAMES, "Mean"), (*timings, np.mean(timings, axis=0).tolist()), strict=True
        ):
            yield (
                name,
                wabbit_time,
                call_time,
                f"{wabbit_time / call_time:.1f}x",
                replay_time,
                f"{wabbit_time / replay_time:.1f}x",
            )

    def compare_with_river():
        market_prices = np.random.default_rng(0).lognormal(1.5, 0.6, 30_000).tolist()
        auctions = [(20.0, 0.0, "one", None, None, price) for price in market_prices]
        river_seconds = {
            name: peer_libraries.measure_river(name, market_prices[:5_000], 400)
            for name in peer_libraries.RIVER_POLICIES
        }
        for policy, name in BANDIT_POLICIES.items():
            shader_seconds = min(peer_libraries.measure_shader_calls(Shader(policy), auctions) for _ in range(4))
            yield (
                policy,
                shader_seconds * 1e6,
                name,
                river_seconds[name] * 1e6,
                f"{river_seconds[name] / shader_seconds:.1f}x",
            )

    cpu_affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cpu_affinity)})
    headers = ("Log", "Vowpal Wabbit", "bid + observe", "Speedup", "Replay, checks and scoring included", "Speedup")
    print_table("Microseconds per auction, landscape, one core", headers, compare_with_wabbit())
    headers = ("Policy", "bid + observe", "river policy", "river", "Speedup")
    print_table("Microseconds per round at 2,000 arms, 400 of them eligible", headers, compare_with_river())
    os.sched_setaffinity(0, cpu_affinity)


def report_startup_time():
    with tempfile.TemporaryDirectory() as directory:
        options = {"cwd": directory, "env": os.environ | {"NUMBA_CACHE_DIR": directory}}
        rows = [("--help", min(measure_command_seconds("--help", **options) for _ in range(3)))]
        rows += [
            (f"demo, {cache_state}", measure_command_seconds("demo", **options))
            for cache_state in ("compiling", "cached")
        ]
    print_table("Seconds to run", ("Command", "Seconds"), rows)


if __name__ == "__main__":
    run_benchmarks(
        {
            "surplus": report_surplus,
            "goals": report_goal_tracking,
            "speed": report_speed,
            "start": report_startup_time,
        },
        __doc__,
    )
