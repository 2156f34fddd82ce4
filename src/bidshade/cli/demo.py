"""The `bidshade demo` command."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from bidshade.cli import options
from bidshade.core.files import validate_output_paths

_AUCTION_COUNT, _ROUTING_ROUND_COUNT, _ROUTING_RUN_COUNT = 200_000, 200_000, 4
_CURRENT_BID_RATIO = 0.7  # the simulated buyer's current bid, as a fraction of the value
_ROUTING_POLICIES, _ROUTING_ALPHAS = ("auto", "cs-ucb", "cc-ucb"), (0.1,)
_POLICIES = ("landscape", "landscape:keep_wins=0.925", "ts:target=0.9")
# Exchange names, click rates and CPMs.
_EXCHANGE_TABLE_COLUMNS = (("adx1", "adx2", "adx3", "adx4"), (0.0042, 0.0040, 0.0032, 0.0015), (1.45, 1.05, 0.80, 0.55))
_DEFAULT_REPORT_PATH = Path("bidshade-report.html")


def run_demo(
    report: Annotated[Path, typer.Option(metavar="FILE", help="Where to write the report.")] = _DEFAULT_REPORT_PATH,
    seed: options.Seed = 0,
) -> None:
    """Simulate a market, compare policies and exchanges, and write a report."""
    import numpy as np
    import pyarrow as pa

    from bidshade.backtest.exchange_study import study_exchanges
    from bidshade.backtest.exchange_study.exchange_table import ExchangeTable
    from bidshade.backtest.markets import AUDIENCE_FEATURES, PRESETS, simulate
    from bidshade.backtest.replay.comparison import run_backtest
    from bidshade.backtest.replay.tradeoffs import compute_tradeoffs
    from bidshade.backtest.replay.workers import open_worker_pool
    from bidshade.cli import terminal
    from bidshade.logs.options import LogOptions
    from bidshade.logs.reader import read_log
    from bidshade.report.exchange_text import format_recommendation
    from bidshade.report.exchanges_page import create_exchange_choice_section
    from bidshade.report.page import write_page
    from bidshade.report.replay_page import create_replay_page
    from bidshade.report.replay_summary import format_summary
    from bidshade.report.replay_tables import create_result_table
    from bidshade.shading.shader import Shader

    validate_output_paths([report])
    terminal.print_lines("Simulating a week of auctions. The first run also compiles the policies.", stderr=True)
    auctions = pa.Table.from_batches(simulate(PRESETS["feature-rich"], _AUCTION_COUNT, seed))
    current_bids = Shader(f"fixed-ratio:ratio={_CURRENT_BID_RATIO}").bid_many(auctions).prices
    auctions = auctions.append_column("current_bid", [np.nan_to_num(current_bids)])
    log = read_log(auctions, LogOptions(features=AUDIENCE_FEATURES))
    log = replace(log, name=f"A simulated buyer that bids {_CURRENT_BID_RATIO} of the value today", currency="USD")
    with open_worker_pool() as mapper:
        # Two baselines are replayed besides the policies: the current bids and unshaded bids.
        with terminal.show_progress("Replaying", log.rows * (len(_POLICIES) + 2)) as advance:
            result = run_backtest(
                log, _POLICIES, seeds=[seed], detail=True, by=["exchange"], mapper=mapper, on_rows=advance
            )
        with terminal.show_progress("Trying other settings"):
            tradeoffs = compute_tradeoffs(log, result.config, [seed], mapper)
        with terminal.show_progress("Choosing an exchange"):
            table = ExchangeTable(*_EXCHANGE_TABLE_COLUMNS)
            study = study_exchanges(
                table, _ROUTING_POLICIES, _ROUTING_ALPHAS, _ROUTING_ROUND_COUNT, _ROUTING_RUN_COUNT, seed, mapper
            )
    attribution = "This market is simulated. For your own saving, run bidshade replay on your own log."
    write_page(report, create_replay_page(result, tradeoffs, attribution, [create_exchange_choice_section(study)]))
    terminal.print_lines(*format_summary(result))
    terminal.print_table(*create_result_table(result))
    terminal.print_lines(format_recommendation(study.recommendations[0]), f"Wrote {report}")
