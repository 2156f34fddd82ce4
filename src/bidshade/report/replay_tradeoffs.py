"""The replay report's section on policy settings that trade surplus for more wins or fewer bids."""

from bidshade.backtest.estimation.aggregates import divide_or_none
from bidshade.backtest.replay.results import Backtest
from bidshade.backtest.replay.tradeoffs import Tradeoffs
from bidshade.report.charts import (
    DARK_COLOR,
    GRAY_COLOR,
    PERCENT_AXIS,
    SERIES_COLORS,
    create_axis,
    create_figure,
    create_line_trace,
    create_reference_trace,
)
from bidshade.report.page import Panel, Section
from bidshade.report.replay_tables import CONTROL_NAMES
from bidshade.report.tables import (
    MISSING_CELL,
    TableRow,
    create_money_cell,
    create_table,
    format_percent,
    format_relative_change,
)

_TITLE = "Choose your trade-off"


def create_tradeoffs_section(backtest: Backtest, tradeoffs: Tradeoffs | None) -> Section:
    if tradeoffs is None:
        return Section(_TITLE, ["Comparing settings needs every auction's price, which this log lacks."])
    text = (
        "The default maximizes surplus, and gives up wins for it. To choose otherwise, pass "
        "a setting below to --policy, or to Shader."
    )
    if tradeoffs.auction_count < backtest.auction_count:
        text += (
            f" These replays cover only the first {tradeoffs.auction_count:,} of the {backtest.auction_count:,} "
            f"auctions: add --rows {tradeoffs.auction_count} to reproduce one."
        )
    if backtest.config.campaigns:
        text += " They ignore budgets and goals."
    return Section(
        _TITLE,
        [text],
        [
            *_create_keep_wins_panels(tradeoffs),
            _create_win_rate_panel(tradeoffs),
            _create_skipped_bids_panel(tradeoffs),
        ],
    )


def _create_keep_wins_panels(tradeoffs: Tradeoffs) -> list[Panel]:
    unshaded, points = tradeoffs.unshaded_metrics, (tradeoffs.max_surplus_point, *tradeoffs.keep_wins_points)
    control, name = tradeoffs.control.metrics or unshaded, CONTROL_NAMES[tradeoffs.control.name]
    win_ratios = [divide_or_none(point.metrics.wins, unshaded.wins) for point in points]
    cpms = [point.metrics.avg_cpm for point in points]
    marker_style = {"mode": "markers", "marker": {"size": 12, "symbol": "diamond"}}
    targets = [str(point.target) for point in tradeoffs.keep_wins_points]
    traces = [
        create_line_trace("landscape:keep_wins=…", win_ratios[1:], cpms[1:], SERIES_COLORS[0], text=targets),
        create_line_trace("landscape (most surplus)", win_ratios[:1], cpms[:1], SERIES_COLORS[1]) | marker_style,
        create_line_trace("bidding the value", [1], [unshaded.avg_cpm], GRAY_COLOR) | marker_style,
    ]
    control_win_ratio = divide_or_none(control.wins, unshaded.wins)
    if control != unshaded:
        traces.append(create_line_trace(name, [control_win_ratio], [control.avg_cpm], DARK_COLOR) | marker_style)
    rows: list[TableRow] = [
        [
            point.policy_spec,
            format_percent(win_ratio),
            create_money_cell(cpm),
            format_relative_change(cpm, control.avg_cpm),
            create_money_cell(point.metrics.surplus),
        ]
        for point, win_ratio, cpm in zip(points, win_ratios, cpms, strict=True)
    ]
    rows.append(
        [
            name,
            format_percent(control_win_ratio),
            create_money_cell(control.avg_cpm),
            MISSING_CELL,
            create_money_cell(control.surplus),
        ]
    )
    chart = create_figure(traces, create_axis("Wins kept", **PERCENT_AXIS), create_axis("CPM"), hovermode="closest")
    return [
        Panel("Cost against wins kept", "Lower is cheaper; further right keeps more wins.", chart),
        Panel(
            "The setting for each point",
            f"Wins kept are relative to bidding the value. The change in CPM is against {name}.",
            table=create_table(["Setting", "Wins kept", "CPM", "Change in CPM", "Surplus"], rows),
        ),
    ]


def _create_win_rate_panel(tradeoffs: Tradeoffs) -> Panel:
    targets = [point.target for point in tradeoffs.win_rate_points["landscape"]]
    max_rate = tradeoffs.unshaded_metrics.win_rate
    traces = [
        create_line_trace(name, targets, [point.metrics.win_rate for point in points], SERIES_COLORS[index])
        for index, (name, points) in enumerate(tradeoffs.win_rate_points.items())
    ]
    traces += [
        create_reference_trace("on target", [0, 1], [0, 1]),
        create_line_trace("bidding the value", [0, 1], [max_rate, max_rate], DARK_COLOR, "dot", mode="lines"),
    ]
    rows: list[TableRow] = [
        [point.policy_spec, format_percent(point.metrics.win_rate), create_money_cell(point.metrics.avg_cpm)]
        for points in tradeoffs.win_rate_points.values()
        for point in points
    ]
    return Panel(
        "Target against actual win rate",
        "No policy wins more than bidding the value does.",
        create_figure(traces, create_axis("Target", **PERCENT_AXIS), create_axis("Actual", **PERCENT_AXIS)),
        create_table(["Setting", "Win rate", "CPM"], rows),
    )


def _create_skipped_bids_panel(tradeoffs: Tradeoffs) -> Panel:
    default, points = tradeoffs.max_surplus_point, tradeoffs.min_win_probability_points
    thresholds = [point.target for point in points]
    bid_reductions = [divide_or_none(default.bid_count - point.bid_count, default.bid_count) for point in points]
    surplus_losses = [
        divide_or_none(default.metrics.surplus - point.metrics.surplus, default.metrics.surplus) for point in points
    ]
    traces = [
        create_line_trace("bids avoided", thresholds, bid_reductions, SERIES_COLORS[0]),
        create_line_trace("surplus lost", thresholds, surplus_losses, SERIES_COLORS[1]),
    ]
    rows = [
        [point.policy_spec, *map(format_percent, fractions)]
        for point, *fractions in zip(points, bid_reductions, surplus_losses, strict=True)
    ]
    return Panel(
        "Skipping unlikely bids",
        "Bids less likely to win than min_chance are not sent. That saves traffic, and may cost surplus.",
        create_figure(
            traces,
            create_axis("Minimum win probability", **PERCENT_AXIS),
            create_axis("Share of the default's", **PERCENT_AXIS),
        ),
        (["Setting", "Bids avoided", "Surplus lost"], rows),
    )
