"""The `bidshade exchanges` command."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bidshade.cli import options
from bidshade.cli.log_options import add_log_options
from bidshade.core.errors import InputError
from bidshade.core.files import validate_output_paths
from bidshade.logs.options import LogOptions

if TYPE_CHECKING:
    from bidshade.backtest.exchange_study import ExchangeStudy
    from bidshade.backtest.exchange_study.strategies import StrategyComparison
    from bidshade.backtest.replay.jobs import LogFiles

_JOINT_STUDY_TITLE = "Routing and bidding together"
_MAX_JOINT_RUN_COUNT = 3
_RESULT_KEYS = ("policy", "alpha", "quality_regret", "cost_regret", "impressions", "expected_clicks", "spend")


_create_joint_study_option = partial(typer.Option, rich_help_panel=_JOINT_STUDY_TITLE)


@add_log_options
def run_exchanges(
    log_options: LogOptions,
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[FILE]...",
            help="A log with exchange, click and prices, or a table of exchange, cpm, and ctr or counts.",
        ),
    ] = None,
    policy: Annotated[
        list[str] | None, typer.Option(help="A routing policy; repeatable. auto, cs-ucb, cc-ucb and cs-ts by default.")
    ] = None,
    alpha: Annotated[
        list[float] | None,
        typer.Option(help="The tolerated fractional loss of the best click rate. 0.1, 0.3 and 0.5 by default."),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Impressions bought in a run.")] = 1_000_000,
    runs: Annotated[int, typer.Option(min=1, max=10_000, help="Runs to average.")] = 10,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    report: options.Report = None,
    cluster: options.Cluster = None,
    together: Annotated[
        bool,
        _create_joint_study_option(
            "--together", help="Also compare routing, shading, both and neither. A report always does."
        ),
    ] = False,
    auction: Annotated[
        list[str] | None,
        _create_joint_study_option(help="As in adx2=second-price. Others are first-price.", metavar="EXCHANGE=FORMAT"),
    ] = None,
    together_rounds: Annotated[
        int | None, _create_joint_study_option(help="Bids in a run: --rounds, up to 100,000, by default.", min=1)
    ] = None,
    tick: Annotated[float, _create_joint_study_option(help="The smallest price increment.")] = 0.01,
) -> None:
    """Find the exchange to buy on, and see how routing policies would learn it."""
    from bidshade.backtest.exchange_loading import load_exchanges
    from bidshade.backtest.exchange_study import DEFAULT_ALPHAS, DEFAULT_POLICIES, study_exchanges
    from bidshade.backtest.exchange_study.strategies import Marketplace, compare_strategies
    from bidshade.backtest.replay.jobs import LogFiles
    from bidshade.backtest.replay.workers import open_worker_pool
    from bidshade.cli import terminal
    from bidshade.core.prices import create_tick
    from bidshade.logs.formats.query import find_query_path_patterns
    from bidshade.report import exchange_text
    from bidshade.report.data_attribution import get_data_attribution
    from bidshade.report.exchanges_page import create_exchanges_page
    from bidshade.report.page import write_page
    from bidshade.routing.buyer import validate_auction_formats

    files = files or []
    validate_output_paths([report], [*files, *find_query_path_patterns(log_options.sql)])
    create_tick(tick)  # validates --tick before the slow steps
    with terminal.show_progress("Reading"):
        table = load_exchanges(files, log_options)
    formats = validate_auction_formats(_parse_auction_formats(auction or []), table.names)
    alphas, comparison = alpha or DEFAULT_ALPHAS, None
    with open_worker_pool(cluster) as mapper:
        with terminal.show_progress("Routing"):
            study = study_exchanges(table, policy or DEFAULT_POLICIES, alphas, rounds, runs, seed, mapper)
        if together or auction or together_rounds or report:
            with terminal.show_progress(_JOINT_STUDY_TITLE):
                log_files = LogFiles(options.resolve_worker_paths(files, cluster), log_options)
                log = log_files if table.clicks and _has_values_and_prices(log_files) else None
                bid_count = together_rounds or min(rounds, Marketplace.round_count)
                marketplace = Marketplace(table.impute_sparse_ctrs(), log, formats, alphas[0], bid_count, tick)
                comparison = compare_strategies(marketplace, min(runs, _MAX_JOINT_RUN_COUNT), seed, mapper)
    if report:
        name = ", ".join(path.name for path in files) or "the query"
        write_page(report, create_exchanges_page(name, study, comparison, get_data_attribution(files, log_options)))
    if as_json:
        terminal.print_json(_study_to_json(study, comparison))
    else:
        terminal.print_table(*exchange_text.create_exchange_table(table))
        terminal.print_lines(exchange_text.format_regret_caption(study))
        terminal.print_table(*exchange_text.create_regret_table(study))
        terminal.print_lines(*map(exchange_text.format_recommendation, study.recommendations))
        if comparison:
            terminal.print_lines(f"\n{_JOINT_STUDY_TITLE}. {exchange_text.format_strategy_assumptions(comparison)}")
            terminal.print_table(*exchange_text.create_strategy_table(comparison))
    terminal.print_lines(*table.notes, *([f"Wrote {report}"] if report else []), stderr=as_json)


def _parse_auction_formats(arguments: list[str]) -> dict[str, str]:
    for argument in arguments:
        if "=" not in argument:
            raise InputError(f"--auction takes EXCHANGE=FORMAT, as in adx2=second-price, got {argument!r}")
    return {name: auction for name, _, auction in (argument.rpartition("=") for argument in arguments)}


def _has_values_and_prices(log: "LogFiles") -> bool:
    """Return whether `log` has the values and market prices that a bidding simulation needs."""
    from bidshade.backtest.exchange_loading import COUNT_COLUMNS
    from bidshade.logs.reader import read_column_names

    return "value" in read_column_names(list(log.paths), log.options, COUNT_COLUMNS) and log.load_log().has_all_prices


def _study_to_json(study: "ExchangeStudy", comparison: "StrategyComparison | None") -> dict[str, Any]:
    body = {
        "rounds": study.rounds,
        "runs": study.runs,
        "results": [{key: getattr(result, key) for key in _RESULT_KEYS} for result in study.results],
        "recommendations": [*map(asdict, study.recommendations)],
        "findings": [*map(asdict, study.findings)],
        "notes": study.table.notes,
    }
    if comparison:
        body["together"] = {
            "prices": "logged" if comparison.marketplace.log else "simulated",
            "rounds": comparison.marketplace.round_count,
            "runs": comparison.run_count,
            "results": [*map(asdict, comparison.results)],
        }
    return body
