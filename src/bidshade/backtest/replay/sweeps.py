"""Select each grid's best setting on the start of a log, and evaluate it on the rest."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from bidshade.backtest.estimation.aggregates import ReplayMetrics, compute_decided_metrics, divide_or_none
from bidshade.backtest.replay.comparison import run_backtest
from bidshade.backtest.replay.config import ReplayConfig
from bidshade.backtest.replay.jobs import SLICE_COUNT, LogFiles, resolve_log
from bidshade.backtest.replay.results import PolicyRuns
from bidshade.backtest.replay.workers import MapFunction
from bidshade.core.errors import InputError
from bidshade.core.validation import validate_number, validate_positive
from bidshade.logs.log import Log


@dataclass(frozen=True)
class SplitMetrics:
    """One setting's metrics on one split. `retained_win_fraction` is relative to the wins of bidding the value."""

    metrics: ReplayMetrics
    retained_win_fraction: float | None


@dataclass(frozen=True)
class SweepTrial:
    """One setting's metrics on the selection split and on the evaluation split."""

    policy: str
    selection: SplitMetrics
    evaluation: SplitMetrics


@dataclass(frozen=True)
class Sweep:
    """The trials of one grid."""

    name: str
    trials: tuple[SweepTrial, ...]
    best_trial: SweepTrial | None  # None if no setting meets `min_wins_kept`


@dataclass(frozen=True)
class SweepResults:
    """The result of `run_sweeps`."""

    selection_auction_count: int
    evaluation_auction_count: int
    sweeps: tuple[Sweep, ...]
    notes: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        def trial_to_json(trial: SweepTrial) -> dict[str, Any]:
            choice, score = (
                asdict(split.metrics) | {"wins_kept": split.retained_win_fraction}
                for split in (trial.selection, trial.evaluation)
            )
            return {"policy": trial.policy, "choice": choice, "score": score}

        return {
            "auctions": self.selection_auction_count + self.evaluation_auction_count,
            "choice_auctions": self.selection_auction_count,
            "score_auctions": self.evaluation_auction_count,
            "sweeps": [
                {
                    "name": sweep.name,
                    "chosen": sweep.best_trial and sweep.best_trial.policy,
                    "results": [*map(trial_to_json, sweep.trials)],
                }
                for sweep in self.sweeps
            ],
            "notes": list(self.notes),
        }


def list_policy_specs(grids: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    """Return the distinct specs in `grids`, in order."""
    return tuple(dict.fromkeys(spec for specs in grids.values() for spec in specs))


def run_sweeps(
    log: Log | LogFiles,
    grids: Mapping[str, Sequence[str]],
    config: ReplayConfig | None = None,
    seeds: Sequence[int] = (0,),
    *,
    split: float = 0.5,
    min_wins_kept: float = 0.0,
    mapper: MapFunction = map,
    on_rows: Callable[[int], object] | None = None,
) -> SweepResults:
    """Select each grid's spec with most surplus on the first `split` of the log. Learning continues on the rest."""
    loaded_log, config = resolve_log(log), config or ReplayConfig()
    if not loaded_log.has_all_prices:
        raise InputError(f"tuning needs every auction's market_price, which {loaded_log.name} lacks")
    validate_positive(split, "split", 1 - 1 / SLICE_COUNT)
    validate_number(min_wins_kept, "min_wins_kept", 0, 1)
    slice_count = min(SLICE_COUNT, config.count_auctions(loaded_log))
    if slice_count < 2:
        raise InputError(
            f"tuning needs at least two auctions, one to select on and one to evaluate on, got {slice_count}"
        )
    split_index = min(max(round(split * slice_count), 1), slice_count - 1)
    head, tail = slice(split_index), slice(split_index, None)
    backtest = run_backtest(log, list_policy_specs(grids), config, seeds, mapper=mapper, on_rows=on_rows)

    def score_split(result: PolicyRuns, slices: slice) -> SplitMetrics:
        metrics = compute_decided_metrics(result.aggregate_slices(slices))
        unshaded_win_count = backtest.unshaded_result.aggregate_slices(slices)["win_count"]
        return SplitMetrics(metrics, divide_or_none(metrics.wins, unshaded_win_count))

    trials = {
        runs.policy: SweepTrial(runs.policy, score_split(runs, head), score_split(runs, tail))
        for runs in backtest.results
    }
    sweeps = []
    for name, specs in grids.items():
        grid_trials = tuple(trials[spec] for spec in specs)
        eligible = [trial for trial in grid_trials if (trial.selection.retained_win_fraction or 0) >= min_wins_kept]
        sweeps.append(
            Sweep(name, grid_trials, max(eligible, key=lambda trial: trial.selection.metrics.surplus, default=None))
        )
    selection_count = int(backtest.unshaded_result.aggregate_slices(head)["auction_count"])
    return SweepResults(selection_count, backtest.auction_count - selection_count, tuple(sweeps), backtest.notes)
