"""The `bidshade train` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from bidshade.cli import options
from bidshade.cli.log_options import add_log_options
from bidshade.logs.options import LogOptions


@add_log_options
def run_train(
    log_options: LogOptions,
    logs: options.Logs = None,
    *,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to save the model.")],
    policy: Annotated[str | None, typer.Option(help="The policy to train. landscape by default.")] = None,
    model: Annotated[Path | None, typer.Option(metavar="FILE", help="Continue training this model.")] = None,
    goal: Annotated[
        list[str] | None, typer.Option(metavar="CAMPAIGN:GOAL", help="Learn a campaign's goal, such as spring:roas=2.")
    ] = None,
    seed: options.Seed = 0,
    tick: options.Tick = None,
    memory_mb: options.MemoryMb = 256,
    amounts: options.NumericFeatures = None,
) -> None:
    """Train a model on your logs, with or without market prices, to warm-start a bidder."""
    from bidshade.api import train
    from bidshade.cli import terminal

    train.train(
        logs, policy, out=out, model=model, seed=seed, tick=tick, memory_mb=memory_mb,
        goal=dict(argument.rpartition(":")[::2] for argument in goal or ()),
        amounts=amounts or (), progress=terminal.show_progress, on_message=terminal.print_lines, **asdict(log_options),
    )  # fmt: skip
