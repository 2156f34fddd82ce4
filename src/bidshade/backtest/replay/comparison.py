"""Run a backtest: several policies and seeds over one log, together with the baselines."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import pyarrow.compute as pc

from bidshade.backtest.estimation.randomization import detect_randomization
from bidshade.backtest.replay.config import CONTROL_POLICY, UNSHADED_POLICY, ReplayConfig
from bidshade.backtest.replay.diagnostics import generate_caveats, generate_notes
from bidshade.backtest.replay.jobs import LogFiles, ReplayJob, resolve_log, run_job
from bidshade.backtest.replay.results import Backtest, PolicyRuns
from bidshade.backtest.replay.workers import MapFunction
from bidshade.core.errors import InputError
from bidshade.core.spec import parse_spec
from bidshade.logs.log import Log
from bidshade.shading.registry import POLICIES

_TOP_PLACEMENT_COUNT, _CANDIDATE_PLACEMENT_COUNT = 20, 2_000


def run_backtest(
    log: Log | LogFiles,
    policies: Sequence[str] = ("landscape",),
    config: ReplayConfig | None = None,
    seeds: Sequence[int] = (0,),
    *,
    detail: bool = False,
    by: Sequence[str] = (),
    mapper: MapFunction = map,
    on_rows: Callable[[int], object] | None = None,
) -> Backtest:
    """Replay each policy with each seed, and the baselines once.

    `detail` collects report data for each policy's first seed. `by` names the columns to segment by. `on_rows` is
    called with the row count of each finished batch, and works only with a local `mapper`.
    """
    config = config or ReplayConfig()
    for policy in policies:
        parse_spec(policy, POLICIES)
    if not seeds:
        raise InputError("seeds must contain at least one seed, got none")
    loaded_log, tick = resolve_log(log), config.resolve_tick()
    randomization = None if loaded_log.has_all_prices else detect_randomization(loaded_log, tick)
    if loaded_log.outcomes.priced_exchanges and randomization:
        by = list(dict.fromkeys(["exchange", *by]))
    placements = _find_top_placements(loaded_log) if detail else None
    jobs = [
        ReplayJob(
            log, config, policy, seed, None if index else placements, segment_columns=by, randomization=randomization
        )
        for policy in policies
        for index, seed in enumerate(seeds)
    ]
    jobs[0] = replace(jobs[0], ranks_paths=detail)
    jobs.append(ReplayJob(log, config, UNSHADED_POLICY, 0, placements, scores_logged_bids=True, segment_columns=by))
    if has_current_bids := loaded_log.current_bid_counts.present_count > 0 and loaded_log.has_all_prices:
        jobs.append(ReplayJob(log, config, CONTROL_POLICY, seeds[0], placements, segment_columns=by))
    runs = [*mapper(partial(run_job, on_rows=on_rows), jobs)]
    current = PolicyRuns(CONTROL_POLICY, (runs.pop(),)) if has_current_bids else None
    unshaded, policy_runs = PolicyRuns(UNSHADED_POLICY, (runs.pop(),)), iter(runs)
    results = tuple(PolicyRuns(policy, tuple(islice(policy_runs, len(seeds)))) for policy in policies)
    backtest = Backtest(loaded_log, config, results, unshaded, current, placements or ())
    total = unshaded.total_aggregates
    if not total["bid_count"] and not config.budgets and 0 < total["value_sum"] < tick * total["auction_count"]:
        raise InputError(
            f"{loaded_log.name}: even bidding the value wins nothing, since values are under the tick of {tick:g}. "
            "Give --price-unit if the prices are not CPM, or else a smaller --tick"
        )
    caveats = tuple(generate_caveats(backtest, randomization))
    return replace(backtest, caveats=caveats, notes=tuple(dict.fromkeys((*caveats, *generate_notes(backtest)))))


def _find_top_placements(log: Log) -> tuple[str, ...]:
    """Return the placements with most traffic. Counts are exact unless a placement drops out of the candidates."""
    counts: dict[str, int] = {}
    for batch in log.batches() if "placement" in log.columns else ():
        batch_counts = pc.value_counts(pc.drop_null(batch.placement))
        if len(batch_counts):
            batch_counts = batch_counts.take(
                pc.top_k_unstable(batch_counts.field("counts"), _CANDIDATE_PLACEMENT_COUNT)
            )
        for name, count in zip(*(column.to_pylist() for column in batch_counts.flatten()), strict=True):
            counts[name] = counts.get(name, 0) + count
        counts = dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:_CANDIDATE_PLACEMENT_COUNT])
    return tuple(counts)[:_TOP_PLACEMENT_COUNT]
