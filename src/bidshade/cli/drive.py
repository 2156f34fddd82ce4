"""The `bidshade drive` command."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from bidshade.cli import options
from bidshade.cli.log_options import add_log_options
from bidshade.core.errors import InputError
from bidshade.logs.options import LogOptions

_DEFAULT_AUCTION_COUNT = 100_000


@add_log_options
def run_drive(
    log_options: LogOptions,
    logs: Annotated[
        list[Path] | None, typer.Argument(metavar="[LOG]...", help="A simulated market by default.")
    ] = None,
    url: Annotated[
        list[str] | None, typer.Option(help="A service URL; http://127.0.0.1:8000 by default. Repeat it for a cluster.")
    ] = None,
    rows: Annotated[
        int | None, typer.Option(min=1, help="Auctions to send: the whole log, or 100,000 simulated.")
    ] = None,
    rate: Annotated[float, typer.Option(min=0, help="Auctions per second; 0 for no limit.")] = 1_000,
    feedback: options.Feedback = "win-loss",
    losses: Annotated[bool, typer.Option(help="Send loss notices. Many exchanges do not.")] = True,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Simulate an exchange against a running service. Its bids are recorded as real, so use a separate state."""
    import pyarrow as pa

    from bidshade.backtest.markets import PRESETS, simulate
    from bidshade.backtest.replay.config import MIN_TO_WIN, ReplayConfig
    from bidshade.cli import terminal
    from bidshade.cli.client import create_operator_client
    from bidshade.cli.traffic_driver import send_traffic
    from bidshade.logs.reader import read_log

    config, urls = ReplayConfig(feedback, max_row_count=rows), url or [options.DEFAULT_URL]
    clients = [create_operator_client(address, timeout_seconds=10) for address in urls]
    for client in clients:
        client.request_json("/v1/rollout")  # fails early if the service is unreachable
    if logs or log_options.sql:
        log = read_log(logs, log_options)
    else:
        log = read_log(pa.Table.from_batches(simulate(PRESETS["default"], rows or _DEFAULT_AUCTION_COUNT, seed)))
    if not log.has_all_prices:
        raise InputError(f"simulating an exchange needs every auction's market_price, which {log.name} lacks")
    auction_count = config.count_auctions(log)
    terminal.print_lines(f"Sending {auction_count:,} auctions. Watch {urls[0]}", stderr=True)
    with terminal.show_progress("Bidding", auction_count) as advance:
        batches, min_to_win = config.iterate_batches(log), feedback == MIN_TO_WIN
        traffic = send_traffic(
            clients, batches, rate=rate or math.inf, losses=losses, min_to_win=min_to_win, on_auction=advance
        )
    if as_json:
        terminal.print_json(asdict(traffic))
    else:
        terminal.print_lines(
            f"{traffic.auctions:,} auctions, {traffic.bids:,} bids, {traffic.wins:,} wins, {traffic.spend:,.2f} spent."
        )
