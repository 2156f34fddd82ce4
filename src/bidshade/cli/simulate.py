"""The `bidshade simulate` command."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer


def _create_market_option(help_text: str) -> Any:
    return typer.Option(help=help_text, show_default=False, rich_help_panel="Changing the preset")


def run_simulate(
    context: typer.Context,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="Ends in .parquet, .csv, .tsv or .jsonl; text may add .gz.")
    ],
    preset: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="default, thesis-1, thesis-2, calm, prices-double, prices-halve, daily-cycles, drifting, "
            "long-tail, rarely-won, feature-rich, thin, thin-sellers, two-stage, informed or tight.",
        ),
    ] = "default",
    seed: Annotated[int, typer.Option(help="The same seed writes the same log.")] = 0,
    rows: Annotated[int | None, _create_market_option("Auctions to write.")] = None,
    days: Annotated[float | None, _create_market_option("Days that they span.")] = None,
    placements: Annotated[int | None, _create_market_option("Placements, with a long tail of traffic.")] = None,
    exchanges: Annotated[int | None, _create_market_option("Exchanges.")] = None,
    price: Annotated[float | None, _create_market_option("The typical competing bid, CPM.")] = None,
    value_ratio: Annotated[float | None, _create_market_option("The typical value divided by that bid.")] = None,
    floors: Annotated[float | None, _create_market_option("The fraction of placements with a floor.")] = None,
    spikes: Annotated[float | None, _create_market_option("How often competitors bid round numbers, 0 to 1.")] = None,
    cycle: Annotated[float | None, _create_market_option("The daily price amplitude; 0.1 is about 10%.")] = None,
    drift: Annotated[float | None, _create_market_option("The random price drift per day; 0.1 is about 10%.")] = None,
    jumps: Annotated[float | None, _create_market_option("Sudden price changes per placement and day.")] = None,
    shock: Annotated[float | None, _create_market_option("Multiply the busiest placement's prices by this.")] = None,
    shock_at: Annotated[float | None, _create_market_option("The fraction of rows before that shock.")] = None,
    served: Annotated[float | None, _create_market_option("The fraction of auction wins that are served.")] = None,
    ctr: Annotated[float | None, _create_market_option("The click rate at the typical value.")] = None,
) -> None:
    """Write a synthetic auction log."""
    from bidshade.backtest import markets
    from bidshade.cli import terminal
    from bidshade.logs.writer import write_table

    overrides = {
        name: value
        for name, value in context.params.items()
        if value is not None and name not in ("out", "preset", "seed")
    }
    market = replace(markets.get_preset(preset), **overrides)
    batches = markets.simulate(market, seed=seed)
    with terminal.show_progress("Simulating", market.rows) as advance:

        def iterate_with_progress() -> Iterator[Any]:
            for batch in batches:
                yield batch
                advance(len(batch))

        row_count = write_table(out, iterate_with_progress())
    terminal.print_lines(f"Wrote {row_count:,} auctions to {out}")
