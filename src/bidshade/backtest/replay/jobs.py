"""Replay of one policy and seed over one log: the unit of work for a thread pool or a cluster."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from bidshade.backtest.estimation.aggregates import REPLAY_AGGREGATES, accumulate_auctions, sum_aggregates
from bidshade.backtest.estimation.counterfactual import CounterfactualEstimator
from bidshade.backtest.estimation.equal_value import MultiplierCurve
from bidshade.backtest.estimation.observations import ReplayedBatch
from bidshade.backtest.estimation.randomization import LogRandomization
from bidshade.backtest.replay.config import CONTROL_POLICY, UNSHADED_POLICY, ReplayConfig
from bidshade.backtest.replay.path_aggregation import PathAggregator, has_path_columns
from bidshade.backtest.replay.playback import get_control_bids, replay_log
from bidshade.backtest.replay.segments import SegmentAggregator
from bidshade.backtest.replay.win_curves import RecentAuctions, ReplayWinCurve
from bidshade.core.timestamps import SECONDS_PER_DAY
from bidshade.logs.formats.factory import get_file_versions
from bidshade.logs.log import Log
from bidshade.logs.options import LogOptions
from bidshade.logs.reader import read_log
from bidshade.logs.streams import prefetch_items
from bidshade.routing.path_ranking import rank_domain_paths
from bidshade.shading.runtime.runner import get_runner

SLICE_COUNT = 200  # the resolution of charts over time, and of the split in `tune`
_MAX_DAY_COUNT = 400  # bounds the size of daily charts
_read_lock = threading.Lock()


@dataclass(frozen=True)
class LogFiles:
    """A reference to a log's files, so that each cluster worker reads the log itself, once."""

    paths: tuple[str, ...]
    options: LogOptions = field(default_factory=LogOptions)

    def load_log(self) -> Log:
        with _read_lock:
            return _read_cached_log(self, get_file_versions([*map(Path, self.paths)], self.options.sql))


@lru_cache(maxsize=1)
def _read_cached_log(files: LogFiles, versions: object) -> Log:
    """Read the log. `versions` is only part of the cache key, so that a modified file is read again."""
    return read_log(list(files.paths), files.options)


def resolve_log(log: Log | LogFiles) -> Log:
    return log.load_log() if isinstance(log, LogFiles) else log


@dataclass(frozen=True)
class ReplayJob:
    """The inputs of `run_job`."""

    log: Log | LogFiles
    config: ReplayConfig
    policy: str
    seed: int = 0
    # If not None (it may be empty), collect the aggregates for a report, including those of these placements.
    detail_placements: Sequence[str] | None = None
    # Also score the logged bids, and constant multiples of the value and of the control bids.
    scores_logged_bids: bool = False
    segment_columns: Sequence[str] = ()  # columns to group aggregates by
    ranks_paths: bool = False
    randomization: LogRandomization | None = None  # enables the counterfactual estimate for a log that lacks prices


@dataclass(frozen=True)
class ReplayRun:
    """The outputs of `run_job`.

    `*_aggregates` are arrays of REPLAY_AGGREGATES. A slice is one of SLICE_COUNT equal ranges of rows, or a single row
    in a shorter log. `logged_*` fields score the logged bids. Fields that the job did not request are None or empty.
    """

    policy: str
    seed: int
    cpu_seconds: float  # CPU time of the bidding thread, excluding compilation and reading
    slice_aggregates: NDArray[Any]
    estimate: NDArray[np.float64] | None  # from `CounterfactualEstimator.compute_estimate`
    logged_slice_aggregates: NDArray[Any] | None
    daily_aggregates: NDArray[Any] | None  # one per entry of `compute_day_starts`
    placement_aggregates: NDArray[Any] | None  # one per entry of `ReplayJob.detail_placements`
    logged_placement_aggregates: NDArray[Any] | None
    win_curves: tuple[ReplayWinCurve, ...]
    slice_end_times: NDArray[np.float64] | None  # epoch seconds
    campaign_aggregates: NDArray[Any] | None  # one row of slices per entry of `ReplayConfig.budgets`
    segments: dict[str, SegmentAggregator]  # one per entry of `ReplayJob.segment_columns`
    ranked_paths: list[dict[str, Any]]  # from `rank_domain_paths`
    multiplier_curves: tuple[MultiplierCurve, ...]  # of the value, then of the control bids if the log has them
    importances: dict[str, float]  # from `Shader.get_importances`

    @property
    def total_aggregates(self) -> Any:
        return sum_aggregates(self.slice_aggregates)


def compute_day_starts(log: Log) -> NDArray[np.float64]:
    """Return the start of each UTC day of `log` in epoch seconds, with a stride if there are over _MAX_DAY_COUNT."""
    if log.span is None:
        return np.zeros(0)
    first_day, last_day = (int(timestamp // SECONDS_PER_DAY) for timestamp in log.span)
    stride = (last_day - first_day) // _MAX_DAY_COUNT + 1
    return np.arange(first_day, last_day + 1, stride, dtype=np.float64) * SECONDS_PER_DAY


def run_job(job: ReplayJob, on_rows: Callable[[int], object] | None = None) -> ReplayRun:
    """Replay `job` and aggregate its results. `on_rows` is called with the row count of each finished batch."""
    log, config, has_detail = resolve_log(job.log), job.config, job.detail_placements is not None
    shader, row_count = config.create_shader(log, job.policy, job.seed), config.count_auctions(log)
    needs_categories = job.segment_columns or job.randomization or config.campaigns or has_detail
    if job.policy in (UNSHADED_POLICY, CONTROL_POLICY) and not needs_categories:
        log = log.drop_category_columns()

    slices = np.zeros(min(SLICE_COUNT, row_count), REPLAY_AGGREGATES)
    logged_slices = slices.copy() if job.scores_logged_bids and "bid" in log.columns else None
    day_starts = compute_day_starts(log)
    days = np.zeros(len(day_starts), REPLAY_AGGREGATES) if has_detail and log.span else None
    placements = np.zeros(len(job.detail_placements), REPLAY_AGGREGATES) if job.detail_placements else None
    logged_placements = None if placements is None or logged_slices is None else placements.copy()
    end_times = None if days is None else np.zeros(len(slices))
    has_budgets = has_detail and config.budgets
    campaigns = np.zeros((len(config.budgets), len(slices)), REPLAY_AGGREGATES) if has_budgets else None
    estimator = job.randomization and CounterfactualEstimator(job.randomization, shader.tick)
    recent_auctions = RecentAuctions()
    has_control_bids = "bid" in log.columns or log.current_bid_counts.present_count > 0
    curve_count = (1 + has_control_bids) * (job.scores_logged_bids and log.has_all_prices)
    multiplier_curves = tuple(MultiplierCurve(shader.tick) for _ in range(curve_count))
    paths = PathAggregator(log) if job.ranks_paths and has_path_columns(log) else None
    segments = {column: SegmentAggregator(column) for column in job.segment_columns}

    def aggregate_batch(replayed: ReplayedBatch) -> None:
        batch, rows, scoring_inputs = replayed.batch, replayed.auctions.rows, replayed.policy_scoring_inputs
        slice_indices = (replayed.start_index + np.arange(len(batch))) * len(slices) // row_count
        accumulate_auctions(slices, slice_indices, *scoring_inputs)
        if logged_slices is not None:
            accumulate_auctions(logged_slices, slice_indices, *replayed.logged_scoring_inputs)
        if days is not None:
            accumulate_auctions(days, np.searchsorted(day_starts, rows["time"], side="right") - 1, *scoring_inputs)
        if placements is not None:
            indices = pc.index_in(batch.placement, pa.array(job.detail_placements, pa.string())).fill_null(-1)
            groups = indices.to_numpy().astype(np.int64)
            accumulate_auctions(placements, groups, *scoring_inputs)
            if logged_placements is not None:
                accumulate_auctions(logged_placements, groups, *replayed.logged_scoring_inputs)
        if end_times is not None:
            np.maximum.at(end_times, slice_indices, rows["time"])
        if campaigns is not None:
            accounts = rows["account_index"].astype(np.int64)  # negative where no budget applies
            accounts[accounts >= len(campaigns)] = -1  # campaigns with a goal but no budget amount
            accumulate_auctions(campaigns.reshape(-1), accounts * len(slices) + slice_indices, *scoring_inputs)
        for aggregator in segments.values():
            aggregator.add_batch(replayed, logged_slices is not None)
        if paths:
            paths.add_batch(replayed)
        if estimator:
            estimator.add_batch(replayed)
        for curve, base_bids in zip(multiplier_curves, _iterate_base_bids(replayed), strict=False):
            curve.add_batch(replayed, base_bids)
        if has_detail:
            recent_auctions.add_batch(replayed)

    # An empty batch compiles the kernels before timing starts.
    get_runner(shader).run_batch(get_runner(shader).prepare_auctions([]), 0, 0)
    cpu_seconds = 0.0
    # Reading, bidding and scoring run in separate threads, so the bidding thread's CPU time measures only bidding.
    with closing(prefetch_items(_iterate_with_cpu_time(replay_log(log, shader, config, job.seed)))) as timed_batches:
        for replayed, batch_seconds in timed_batches:
            cpu_seconds += batch_seconds
            aggregate_batch(replayed)
            if on_rows:
                on_rows(len(replayed.batch))
    estimate = estimator.compute_estimate() if estimator else None
    win_curves: tuple[ReplayWinCurve, ...] = ()
    if job.detail_placements is not None:
        win_curves = recent_auctions.compute_win_curves(shader, job.detail_placements, log.has_all_prices)
    ranked_paths = rank_domain_paths(paths.get_domain_paths()) if paths else []
    importances = shader.get_importances(log.features) if has_detail else {}
    return ReplayRun(
        job.policy, job.seed, cpu_seconds, slices, estimate, logged_slices, days, placements, logged_placements,
        win_curves, end_times, campaigns, segments, ranked_paths, multiplier_curves, importances,
    )  # fmt: skip


def _iterate_with_cpu_time(batches: Iterator[ReplayedBatch]) -> Iterator[tuple[ReplayedBatch, float]]:
    """Yield each batch with the CPU seconds that this thread spent producing it."""
    start_seconds = time.thread_time()
    for replayed in batches:
        yield replayed, time.thread_time() - start_seconds
        start_seconds = time.thread_time()


def _iterate_base_bids(replayed: ReplayedBatch) -> Iterator[NDArray[np.float64]]:
    """Yield the base bids of each multiplier curve: the values, then the control bids."""
    value = replayed.auctions.rows["value"]
    yield value
    control_bids = get_control_bids(replayed.batch)
    yield value if control_bids is None else np.where(np.isnan(control_bids), value, control_bids)
