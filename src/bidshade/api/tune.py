"""`bidshade.tune`, and its result."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from bidshade.api.arguments import (
    LogSource,
    ProgressBarFactory,
    create_seed_range,
    ignore_progress,
    parse_names,
    validate_policies,
)
from bidshade.backtest.replay.config import WIN_LOSS, ReplayConfig
from bidshade.backtest.replay.sweep_grids import expand_grid, get_preset_grids
from bidshade.backtest.replay.sweeps import SweepResults, list_policy_specs, run_sweeps
from bidshade.backtest.replay.workers import open_worker_pool
from bidshade.core.errors import InputError
from bidshade.report.page import render_summary_html
from bidshade.report.tables import table_to_text
from bidshade.report.tune_tables import create_sweep_table, format_sweep_choice

_DEFAULT_PRESETS = ("landscape", "fixed-ratio")


def tune(
    logs: Any = None,
    policies: str | Sequence[str] | None = None,
    *,
    grid: Mapping[str, Sequence[object]] | None = None,
    presets: str | Sequence[str] | None = None,
    split: float = 0.5,
    min_wins_kept: float = 0.0,
    feedback: str = WIN_LOSS,
    seed: int = 0,
    seeds: int = 1,
    delay: int = 0,
    tick: float | None = None,
    memory_mb: float = 256,
    served: float | None = None,
    amounts: str | Sequence[str] = (),
    cluster: str | None = None,
    progress: ProgressBarFactory = ignore_progress,
    **reading: Any,
) -> "TuneResult":
    """Select the policy setting with most surplus on the start of a log, and evaluate it on the rest.

    Parameters
    ----------
    logs : path, list of paths, data frame, Arrow table or Log
        The auction log. Every auction must have a market price.
    policies : str or sequence of str, optional
        Policy specs to compare, each combined with every point of `grid`. With only `grid`, "landscape" is used.
    grid : mapping of str to sequence, optional
        The values to try for each policy parameter, with at most 10,000 combinations.
    presets : str or sequence of str, optional
        Names of predefined grids. If `policies` and `grid` are also omitted, "landscape" and "fixed-ratio" are used.
    split : float, default 0.5
        Fraction of the log used for selection, in (0, 0.995].
    min_wins_kept : float, default 0
        A setting is eligible only if it keeps this fraction of the wins of bidding the value, on the selection split.
    feedback : {"win-loss", "min-to-win"}, default "win-loss"
        What a policy observes of each auction.
    seed, seeds, delay, tick, memory_mb, served, amounts, cluster, progress, **reading
        As for `replay`.

    Returns
    -------
    TuneResult

    Raises
    ------
    InputError
        If an argument is invalid, or the log cannot be read, lacks market prices or has fewer than two auctions.

    Examples
    --------

    >>> import pyarrow as pa
    >>> log = pa.table({"value": [2.0] * 4, "market_price": [0.9] * 4})
    >>> tune(log, "fixed-ratio", grid={"ratio": [0.4, 0.5, 0.6]}).best
    'fixed-ratio:ratio=0.5'
    """
    source, names = LogSource(logs, reading, cluster, amounts), parse_names(policies)
    grids = get_preset_grids(parse_names(presets) or ([] if names or grid else _DEFAULT_PRESETS))
    if names or grid:
        axes = _parse_grid_axes(grid or {})
        grids["grid"] = list_policy_specs({name: expand_grid(name, axes) for name in names or ["landscape"]})
    specs = list_policy_specs(grids)
    config = ReplayConfig(feedback, delay, tick, memory_mb, serve_rate=served, numeric_features=source.numeric_features)
    seed_range = create_seed_range(seed, seeds)
    validate_policies(specs, tick, memory_mb)
    with progress("Reading", None):
        log = source.load_log()
    row_count = None if cluster else log.rows * (len(specs) * len(seed_range) + 1)
    with open_worker_pool(cluster) as mapper, progress("Tuning", row_count) as advance:
        results = run_sweeps(
            source.get_job_log(), grids, config, seed_range,
            split=split, min_wins_kept=min_wins_kept, mapper=mapper, on_rows=None if cluster else advance,
        )  # fmt: skip
    return TuneResult(log.name, results)


def _parse_grid_axes(grid: Mapping[str, Any]) -> dict[str, list[Any]]:
    if not isinstance(grid, Mapping):
        raise InputError(f'grid must be a mapping such as {{"keep_wins": [0.8, 0.9]}}, got {grid!r}')
    axes = {}
    for name, values in grid.items():
        axes[name] = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
        if not axes[name]:
            raise InputError(f"grid has no values for {name}, expected at least one")
    return axes


class TuneResult:
    """The result of `bidshade.tune`.

    Attributes
    ----------
    tuning : SweepResults
        The trials of each grid.
    notes : list of str
        Caveats and remarks on the log and the settings.
    subject : str
        A heading with the log's name and the sizes of the two splits.
    """

    def __init__(self, log_name: str, tuning: SweepResults) -> None:
        self.tuning, self.notes = tuning, list(tuning.notes)
        self.subject = (
            f"{log_name}: chosen on the first {tuning.selection_auction_count:,} auctions, "
            f"scored on the last {tuning.evaluation_auction_count:,}"
        )

    @property
    def best(self) -> str | None:
        """The spec with most surplus on the selection split, or None if no setting meets `min_wins_kept`."""
        best_trials = [sweep.best_trial for sweep in self.tuning.sweeps if sweep.best_trial]
        return max(best_trials, key=lambda trial: trial.selection.metrics.surplus).policy if best_trials else None

    def table(self) -> pa.Table:
        """Return the metrics of every setting.

        Returns
        -------
        pyarrow.Table
            One row per grid and setting. `choice` holds its metrics on the selection split, `score` those on the
            evaluation split, and `chosen` whether it is the best of its grid.
        """
        return pa.Table.from_pylist(
            [
                {"sweep": sweep["name"], "chosen": trial["policy"] == sweep["chosen"], **trial}
                for sweep in self.as_json()["sweeps"]
                for trial in sweep["results"]
            ]
        )

    def as_json(self) -> dict[str, Any]:
        """Return the result as a JSON-serialisable dict, as `bidshade tune --json` prints it."""
        return self.tuning.to_json()

    def __repr__(self) -> str:
        sections = (
            f"{table_to_text(create_sweep_table(sweep))}\n{format_sweep_choice(sweep)}" for sweep in self.tuning.sweeps
        )
        return "\n".join([self.subject, *sections, *self.notes])

    def _repr_html_(self) -> str:
        sweeps = self.tuning.sweeps
        return render_summary_html(
            [self.subject, *map(format_sweep_choice, sweeps)], [*map(create_sweep_table, sweeps)], self.notes
        )
