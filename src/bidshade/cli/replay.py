"""The `bidshade replay` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from bidshade.cli import options
from bidshade.cli.log_options import add_log_options
from bidshade.core.errors import InputError
from bidshade.logs.options import LogOptions

_MAX_SEGMENT_COUNT = 40


@add_log_options
def run_replay(
    log_options: LogOptions,
    logs: options.Logs = None,
    policy: Annotated[
        list[str] | None, typer.Option(help="Such as landscape:keep_wins=0.925. Repeat it to compare policies.")
    ] = None,
    feedback: Annotated[
        str | None,
        typer.Option(
            metavar="win-loss|min-to-win",
            help="What a policy observes after each bid. win-loss by default, unless only some rows have prices.",
        ),
    ] = None,
    seed: options.Seed = 0,
    seeds: Annotated[int, typer.Option(min=1, max=1000, help="Seeds to average, with intervals.")] = 1,
    delay: options.Delay = 0,
    tick: options.Tick = None,
    model: Annotated[Path | None, typer.Option(metavar="FILE", help="Start from a trained model.")] = None,
    budget: Annotated[
        list[str] | None, typer.Option(metavar="[CAMPAIGN=]AMOUNT", help="A spend limit, paced evenly.")
    ] = None,
    budget_period: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="A budget's period. The whole log by default.")
    ] = None,
    budget_timezone: Annotated[
        str | None, typer.Option(metavar="ZONE", help="The time zone of a budget's days. UTC by default.")
    ] = None,
    goal: Annotated[
        list[str] | None,
        typer.Option(metavar="[CAMPAIGN:]GOAL", help="value, surplus, roas=R, keep_value=K or keep_wins=K."),
    ] = None,
    min_bid: Annotated[float | None, typer.Option(metavar="CPM", help="The lowest price to bid.")] = None,
    max_bid: Annotated[float | None, typer.Option(metavar="CPM", help="The highest price to bid.")] = None,
    max_shade: Annotated[
        float | None, typer.Option(metavar="FRACTION", help="The most to take off current_bid, or else off the value.")
    ] = None,
    served: options.ServeRate = None,
    late_wins: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE", help="Apply --delay only to this fraction of wins, which count as losses meanwhile."
        ),
    ] = None,
    rows: Annotated[int | None, typer.Option(min=1, help="Replay only this many auctions from the start.")] = None,
    amounts: options.NumericFeatures = None,
    memory_mb: options.MemoryMb = 256,
    by: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Also report results for each value of this column.")
    ] = None,
    as_json: options.Json = False,
    report: options.Report = None,
    bids: Annotated[Path | None, typer.Option(metavar="FILE", help="Write every bid of the first seed.")] = None,
    cluster: options.Cluster = None,
) -> None:
    """Backtest policies on your logs, and see what shading would have saved."""
    from bidshade.api import replay
    from bidshade.cli import terminal
    from bidshade.report.replay_summary import format_glossary
    from bidshade.report.replay_tables import (
        create_result_table,
        create_returns_table,
        create_segment_table,
        format_control_caption,
    )

    result = replay.replay(
        logs, policy, feedback=feedback, seed=seed, seeds=seeds, delay=delay, tick=tick, model=model,
        budget=_parse_budgets(budget or []), budget_period=budget_period, memory_mb=memory_mb, by=by or (),
        budget_timezone=budget_timezone, goal=dict(argument.rpartition(":")[::2] for argument in goal or ()),
        min_bid=min_bid, max_bid=max_bid, max_shade=max_shade,
        served=served, late_wins=late_wins, rows=rows, amounts=amounts or (),
        report=report, bids=bids, cluster=cluster, progress=terminal.show_progress, **asdict(log_options),
    )  # fmt: skip
    if as_json:
        terminal.print_json(result.as_json())
    else:
        backtest = result.backtest
        terminal.print_lines(*result.answer, *backtest.caveats)
        feedback_mode = backtest.config.resolve_feedback_mode(backtest.log)
        terminal.print_lines(f"\n{backtest.log.name}: {backtest.auction_count:,} auctions, {feedback_mode} feedback")
        terminal.print_lines(f"{format_glossary(backtest)} {format_control_caption(backtest)}")
        terminal.print_table(*create_result_table(backtest))
        if (returns_table := create_returns_table(backtest))[1]:
            terminal.print_table(*returns_table)
        for segments in map(result.by, result.segment_columns):
            terminal.print_table(*create_segment_table(backtest, segments, _MAX_SEGMENT_COUNT))
            if (segment_count := len(segments) // len(backtest.results)) > _MAX_SEGMENT_COUNT:
                terminal.print_lines(f"The {_MAX_SEGMENT_COUNT} busiest of {segment_count:,}; --json has them all.")
    terminal.print_lines(*result.notes[0 if as_json else len(result.backtest.caveats) :], stderr=as_json)
    if report:
        terminal.print_lines(f"Wrote {report}", stderr=as_json)


def _parse_budgets(arguments: list[str]) -> dict[str, float]:
    """Map each campaign to its amount. A budget without a campaign has the key ""."""
    budgets = {}
    for argument in arguments:
        campaign, _, amount = argument.rpartition("=")
        if campaign in budgets:
            raise InputError(f"--budget is given twice for {campaign or 'the whole log'}")
        try:
            budgets[campaign] = float(amount)
        except ValueError:
            raise InputError(f"--budget takes AMOUNT or CAMPAIGN=AMOUNT, got {argument!r}") from None
    return budgets
