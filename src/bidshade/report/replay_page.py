"""The HTML report of a replay."""

from collections.abc import Sequence
from dataclasses import replace

from bidshade.backtest.estimation.aggregates import compute_decided_metrics, compute_metric_bounds
from bidshade.backtest.replay.result_tables import build_segments_table
from bidshade.backtest.replay.results import LOGGED_BID_CONTROL, Backtest
from bidshade.backtest.replay.tradeoffs import Tradeoffs
from bidshade.backtest.replay.win_curves import ReplayWinCurve
from bidshade.report.charts import (
    DARK_COLOR,
    PERCENT_AXIS,
    SERIES_COLORS,
    create_axis,
    create_figure,
    create_line_trace,
)
from bidshade.report.page import Panel, ReportPage, Section, create_table_panel
from bidshade.report.replay_features import create_features_section
from bidshade.report.replay_history import create_budget_section, create_history_section
from bidshade.report.replay_summary import create_cards, format_glossary, format_headline, format_summary
from bidshade.report.replay_tables import (
    CHANGE_HEADERS,
    create_result_table,
    create_returns_table,
    create_segment_table,
    format_control_caption,
)
from bidshade.report.replay_tradeoffs import create_tradeoffs_section
from bidshade.report.tables import (
    MISSING_CELL,
    TableRow,
    create_money_cell,
    create_money_range_cell,
    create_table,
    format_percent,
    format_percent_range,
    format_relative_change,
)

REPORTED_SEGMENT_COLUMNS = ("exchange", "campaign")
_MAX_SEGMENT_COUNT, _MAX_DOMAIN_COUNT = 20, 8
_MAX_DISPLAYED_CONFIDENCE = 0.99  # so that rounding never shows 100%
_LIMITATIONS = (
    "Competitors and sellers do not react in a replay. Live, they may respond to lower bids with higher "
    "floors, or send other traffic.",
    "Only logged auctions count. A log of past wins lacks the more expensive auctions, so its win rates are too high.",
    "Surplus treats your values as true. If they are too high, so is the saving.",
    "Every auction is replayed as first-price: a bid wins when it reaches the market price "
    "and the floor, and the price paid is the bid.",
    "To verify the saving, run the policy live beside a holdout that bids as you do today.",
)


def create_replay_page(
    backtest: Backtest,
    tradeoffs: Tradeoffs | None,
    attribution: str | None = None,
    extra_sections: Sequence[Section] = (),
) -> ReportPage:
    """Create the report for a `backtest` that was run with `detail=True`. Empty sections are omitted.

    `tradeoffs` is None if the log lacks prices. `attribution` describes the origin of the data, and `extra_sections`
    are inserted before the closing list of limitations.
    """
    config, notes = backtest.config, backtest.notes[len(backtest.caveats) :]
    start_note = "Policies start cold, and their cost of learning is included."
    if config.model:
        start_note = "A policy of the trained model's kind starts from that model; any other starts cold."
    sections = [
        _create_results_section(backtest),
        create_tradeoffs_section(backtest, tradeoffs),
        create_budget_section(backtest),
        create_history_section(backtest),
        _create_win_curves_section(backtest),
        create_features_section(backtest),
        _create_segments_section(backtest),
        _create_paths_section(backtest),
        _create_placements_section(backtest),
        _create_run_times_section(backtest),
        *extra_sections,
        Section("Limits of a replay", bullet_points=[*filter(None, [attribution]), *notes, start_note, *_LIMITATIONS]),
    ]
    feedback_mode = config.resolve_feedback_mode(backtest.log)
    subject = f"{backtest.log.name} · {backtest.auction_count:,} auctions · {feedback_mode} feedback"
    if config.serve_rate:
        subject += f", {format_percent(config.serve_rate)} of wins served"
    if config.late_win_fraction:
        subject += f", {format_percent(config.late_win_fraction)} of wins {config.delay_auctions:,} auctions late"
    elif config.delay_auctions:
        subject += f", {config.delay_auctions:,} auctions late"
    return ReportPage(
        subject,
        format_headline(backtest),
        format_summary(backtest),
        create_cards(backtest),
        [section for section in sections if section.paragraphs or section.panels or section.bullet_points],
        backtest.caveats,
        format_glossary(backtest),
    )


def _create_results_section(backtest: Backtest) -> Section:
    caption = (
        "CPM is the cost of 1,000 impressions. Surplus share is of the surplus that knowing every price would give. "
        + format_control_caption(backtest)
    )
    if (seed_count := len(backtest.results[0].runs)) > 1:
        caption += f" Means of {seed_count} seeds; ± is a 95% interval."
    if not backtest.log.has_all_prices:
        caption += " Hard bounds run from every undecided bid losing to every one winning. ~ marks an estimate."
    panels = [create_table_panel("Policies compared", caption, create_result_table(backtest))]
    if (returns_table := create_returns_table(backtest))[1]:
        caption = "Ranges are 95% intervals. Under one budget, the policy that buys the most value is the best."
        panels.append(create_table_panel("What the spend bought", caption, returns_table))
    return Section("Results", panels=panels)


def _create_win_curves_section(backtest: Backtest) -> Section:
    run = next((result.runs[0] for result in backtest.results if result.runs[0].win_curves), None)
    if run is None:
        return Section("Win curves")

    def create_panel(curve: ReplayWinCurve) -> Panel:
        traces = [
            create_line_trace("learned (a model's estimate)", curve.prices, curve.predicted_win_rates, SERIES_COLORS[0])
        ]
        if curve.actual_win_rates is not None:
            traces.append(create_line_trace("true", curve.prices, curve.actual_win_rates, DARK_COLOR, "dot"))
        chart = create_figure(traces, create_axis("Bid (CPM)"), create_axis("Win probability", **PERCENT_AXIS))
        title = "All placements" if curve.placement is None else f"Placement {curve.placement}"
        return Panel(title, f"The last {curve.auction_count:,} auctions.", chart, wide=len(run.win_curves) == 1)

    text = (
        f"The probability that a bid wins, as {run.policy} had learned it by the end of the log. No bid exceeds "
        "its auction's value, so the curves level off. A policy learns best near the prices that it bids."
    )
    return Section("Win curves", [text], [*map(create_panel, run.win_curves)])


def _create_segments_section(backtest: Backtest) -> Section:
    panels = []
    primary_backtest = replace(backtest, results=backtest.results[:1])
    for column in backtest.unshaded_result.runs[0].segments:
        segments = build_segments_table(primary_backtest, column, baselines=False)
        caption = f"Under {primary_backtest.results[0].policy}. {format_control_caption(backtest)}"
        if len(segments) > _MAX_SEGMENT_COUNT:
            caption += f" The {_MAX_SEGMENT_COUNT} busiest of {len(segments):,}."
        headers, rows = create_segment_table(backtest, segments, _MAX_SEGMENT_COUNT)
        panels.append(create_table_panel(f"By {column}", caption, ([column.capitalize(), *headers[1:]], rows)))
    return Section("Segments", panels=panels)


def _create_paths_section(backtest: Backtest) -> Section:
    """List the (domain, exchange) paths of each domain, starting with domains that have a path to drop."""
    paths = backtest.results[0].runs[0].ranked_paths
    if not paths:
        return Section("Paths")
    paths_to_drop = [path for path in paths if path["drop"]]
    domains = [*dict.fromkeys(path["domain"] for path in (*paths_to_drop, *paths))][:_MAX_DOMAIN_COUNT]
    rows = [
        [
            f"{path['domain']} on {path['exchange']}",
            str(path["rank"]),
            f"{path['auctions']:,}",
            *(format_percent(path[name]) for name in ("win_rate", "price_share", "kept_share")),
            f"drop, {min(path['confidence_worse'], _MAX_DISPLAYED_CONFIDENCE):.0%} sure" if path["drop"] else "keep",
        ]
        for domain in domains
        for path in paths
        if path["domain"] == domain
    ]
    headers = ["Path", "Rank", "Bids", "Win rate", "Price over value", "Value kept", "Advice"]
    text = (
        f"{len(paths_to_drop):,} of the {len(paths):,} paths of domains sold on several exchanges are worth dropping: "
        "a bid there keeps at least a tenth less of its value, as surplus, than on the domain's best path."
    )
    caption = f"Up to {_MAX_DOMAIN_COUNT} domains, those with a path to drop first."
    return Section("Paths", [text], [create_table_panel("Each domain's exchanges", caption, (headers, rows))])


def _create_placements_section(backtest: Backtest) -> Section:
    run = backtest.results[0].runs[0]
    control = (backtest.current_bid_result or backtest.unshaded_result).runs[0]
    is_logged = backtest.control.name == LOGGED_BID_CONTROL
    control_aggregates = control.logged_placement_aggregates if is_logged else control.placement_aggregates
    if run.placement_aggregates is None or control_aggregates is None:
        return Section("Top placements")
    rows: list[TableRow] = []
    for name, aggregates, control_row in zip(
        backtest.top_placements, run.placement_aggregates, control_aggregates, strict=True
    ):
        leading_cells = [name, f"{aggregates['auction_count']:,.0f}"]
        if aggregates["undecided_count"]:
            bounds = compute_metric_bounds(aggregates)
            win_rate, surplus = format_percent_range(bounds["win_rate"]), create_money_range_cell(bounds["surplus"])
            rows.append([*leading_cells, win_rate, MISSING_CELL, surplus, *[MISSING_CELL] * 3])
        elif aggregates["auction_count"]:
            metrics, baseline = compute_decided_metrics(aggregates), compute_decided_metrics(control_row)
            money_cells = map(create_money_cell, (metrics.avg_cpm, metrics.surplus, metrics.surplus - baseline.surplus))
            changes = map(format_relative_change, (metrics.avg_cpm, metrics.wins), (baseline.avg_cpm, baseline.wins))
            rows.append([*leading_cells, format_percent(metrics.win_rate), *money_cells, *changes])
    headers = ["Placement", "Auctions", "Win rate", "CPM", "Surplus", "Surplus gained", *CHANGE_HEADERS]
    caption = f"Under {run.policy}. {format_control_caption(backtest)}"
    return Section(
        "Top placements", panels=[create_table_panel("The busiest placements", caption, create_table(headers, rows))]
    )


def _create_run_times_section(backtest: Backtest) -> Section:
    runs = [result.runs[0] for result in backtest.results]
    rows = [
        [run.policy, f"{run.cpu_seconds:,.3f}", f"{run.cpu_seconds / backtest.auction_count * 1e6:,.2f}"]
        for run in runs
    ]
    table = (["Policy", "Seconds", "Microseconds per auction"], rows)
    caption = "Processor time on one core, without reading the log or compiling."
    return Section("Run times", panels=[create_table_panel("Bidding and learning", caption, table)])
