"""The `bidshade tune` command."""

from dataclasses import asdict
from typing import Annotated

import typer

from bidshade.cli import options
from bidshade.cli.log_options import add_log_options
from bidshade.core.errors import InputError
from bidshade.logs.options import LogOptions


@add_log_options
def run_tune(
    log_options: LogOptions,
    logs: options.Logs = None,
    preset: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="landscape and fixed-ratio (the default), table-1 to table-6 of Tilli's thesis, "
            "arm-step, or thesis for those seven.",
        ),
    ] = None,
    policy: Annotated[
        list[str] | None, typer.Option(help="A policy to try, at every point of --grid. Repeat it for more.")
    ] = None,
    grid: Annotated[
        list[str] | None,
        typer.Option(metavar="PARAMETER=A,B,...", help="Values to try. Repeat it for every combination."),
    ] = None,
    split: Annotated[float, typer.Option(help="The fraction of the log used to choose. The rest scores.")] = 0.5,
    min_wins_kept: Annotated[
        float, typer.Option(help="Choose only among settings that keep this fraction of the unshaded wins.")
    ] = 0.0,
    feedback: options.Feedback = "win-loss",
    seed: options.Seed = 0,
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="Seeds to average.")] = 1,
    delay: options.Delay = 0,
    tick: options.Tick = None,
    memory_mb: options.MemoryMb = 256,
    served: options.ServeRate = None,
    amounts: options.NumericFeatures = None,
    as_json: options.Json = False,
    cluster: options.Cluster = None,
) -> None:
    """Sweep parameters: choose on the start of your log, and score on the rest."""
    from bidshade.api import tune
    from bidshade.cli import terminal
    from bidshade.report.tune_tables import create_sweep_table, format_sweep_choice

    result = tune.tune(
        logs, policy, grid=_parse_grid(grid or []), presets=preset, split=split, min_wins_kept=min_wins_kept,
        feedback=feedback, seed=seed, seeds=seeds, delay=delay, tick=tick, memory_mb=memory_mb,
        served=served, amounts=amounts or (), cluster=cluster, progress=terminal.show_progress, **asdict(log_options),
    )  # fmt: skip
    if as_json:
        terminal.print_json(result.as_json())
    else:
        terminal.print_lines(result.subject)
        for sweep in result.tuning.sweeps:
            terminal.print_table(*create_sweep_table(sweep))
            terminal.print_lines(format_sweep_choice(sweep))
    terminal.print_lines(*result.notes, stderr=as_json)


def _parse_grid(arguments: list[str]) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for argument in arguments:
        name, _, values_text = argument.partition("=")
        values = [value.strip() for value in values_text.split(",")]
        if not name.strip() or not all(values):
            raise InputError(f"--grid takes PARAMETER=A,B,... as in keep_wins=0.8,0.9, got {argument!r}")
        grid.setdefault(name.strip(), []).extend(values)
    return grid
