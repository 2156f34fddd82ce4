"""The HTML report of an exchange study."""

from collections.abc import Sequence

import numpy as np

from bidshade.backtest.exchange_study import PAPER_ROUND_COUNT, PAPER_RUN_COUNT, ExchangeStudy
from bidshade.backtest.exchange_study.regret import RoutingPolicyResult
from bidshade.backtest.exchange_study.strategies import StrategyComparison
from bidshade.core.statistics import Z_95
from bidshade.report import exchange_text
from bidshade.report.charts import (
    CATEGORY_AXIS,
    GRAY_COLOR,
    PERCENT_AXIS,
    SERIES_COLORS,
    Trace,
    create_axis,
    create_band_trace,
    create_bar_trace,
    create_figure,
    create_line_trace,
    create_reference_trace,
    format_label,
)
from bidshade.report.page import Card, Panel, ReportPage, Section, create_table_panel
from bidshade.report.tables import format_percent

_MAX_ROW_COUNT, _MAX_SHARE_CHART_COUNT = 100, 8
_BAND_DEVIATION_COUNT = 3  # half-width of a regret band, in standard deviations
_IMPRESSIONS_AXIS = create_axis("Impressions", hoverformat=",d")
_REGRET_AXIS_TITLES = {"cost": "Cost regret (money)", "quality": "Quality regret (clicks)"}
_LIMITATIONS = (
    "The simulations treat each exchange's click rate and prices as true and fixed, and its supply as unlimited.",
    "A log's rates reflect what was bought there. Other targeting or other bids may have different click rates.",
    "The confidence covers sampling error in the clicks, and treats the mean prices as known.",
)


def create_exchanges_page(
    name: str, study: ExchangeStudy, comparison: StrategyComparison | None, attribution: str | None = None
) -> ReportPage:
    """Create the report on the input called `name`. Its header shows the recommendation for the first alpha."""
    primary = study.recommendations[0]
    headline = f"Buy on {primary.exchange}"
    if primary.too_few_clicks:
        headline = f"Too few clicks to be sure: {primary.exchange} is the best guess"
    if primary.best_ctr_exchange is None:
        headline = "There are no clicks to compare"
    baseline_text = f"against {primary.best_ctr_exchange}, the best click rate"
    cards = [
        Card("Exchange", primary.exchange, f"at alpha {primary.alpha:g}"),
        Card("Click rate given up", format_percent(primary.ctr_given_up), baseline_text),
        Card("Cost saved", format_percent(primary.cost_saved), baseline_text),
        Card("Confidence", exchange_text.format_confidence(primary), "that it is the right choice"),
    ]
    paragraphs = [*map(exchange_text.format_recommendation, study.recommendations)]
    routing_panels = [_create_regret_table_panel(study), *_create_regret_chart_panels(study)]
    sections = [
        Section("Exchanges", paragraphs[1:], _create_exchange_panels(study)),
        Section("Routing policies", panels=routing_panels + _create_traffic_share_panels(study)),
        *([_create_strategy_section(comparison)] if comparison else []),
        _create_paper_section(study),
        Section("Limits", bullet_points=[*filter(None, [attribution]), *study.table.notes, *_LIMITATIONS]),
    ]
    subject = f"{name} · {len(study.table.names):,} exchanges"
    return ReportPage(subject, headline, paragraphs[:1], cards if primary.best_ctr_exchange else [], sections)


def create_exchange_choice_section(study: ExchangeStudy) -> Section:
    """Summarize `study` in one section, for inclusion in another report."""
    panels = [*_create_exchange_panels(study), _create_regret_table_panel(study)]
    panels += _create_traffic_share_panels(study)[:2]
    return Section("Choosing an exchange", [*map(exchange_text.format_recommendation, study.recommendations)], panels)


def _create_exchange_panels(study: ExchangeStudy) -> list[Panel]:
    table, primary = study.table, study.recommendations[0]
    cpm = table.cpm[:_MAX_ROW_COUNT]
    caption = "The recommended exchange is the cheapest of those that are confidently on or above the line."
    ctr_margins = np.zeros(len(table.names))
    if table.impressions:
        ctr_margins = Z_95 * np.sqrt(np.multiply(table.ctr, np.subtract(1, table.ctr)) / table.impressions)
        caption += " Bars are approximate 95% intervals. Exchanges with too little data are omitted."

    def create_marker_trace(name: str, indexes: list[int], color: str) -> Trace:
        return create_line_trace(
            name,
            [table.cpm[index] for index in indexes],
            [table.ctr[index] for index in indexes],
            color,
            mode="markers",
        ) | {
            # Names are hover text, because labels beside the points would overlap.
            "text": [format_label(table.names[index]) for index in indexes],
            "marker": {"size": 11, "color": color},
            "error_y": {"array": ctr_margins[indexes].tolist(), "thickness": 1, "color": color},
        }

    other_indexes = [
        index for index in range(len(cpm)) if table.names[index] not in (primary.exchange, *primary.too_little_data)
    ]
    min_ctr = (1 - primary.alpha) * table.ctr[table.names.index(primary.best_ctr_exchange or primary.exchange)]
    x_range = [min(cpm) * 0.85, max(cpm) * 1.15]  # extends 15% past the outermost points
    traces = [
        create_marker_trace(primary.exchange, [table.names.index(primary.exchange)], SERIES_COLORS[0]),
        create_marker_trace("the others", other_indexes, GRAY_COLOR),
        create_reference_trace(f"{primary.alpha * 100:g}% below the best", x_range, [min_ctr, min_ctr]),
    ]
    y_axis = create_axis("Click rate", tickformat=".3~%", hoverformat=".3%")
    chart = create_figure(traces, create_axis("CPM"), y_axis, hovermode="closest")
    headers, rows = exchange_text.create_exchange_table(table)
    table_caption = f"The first {_MAX_ROW_COUNT}." if len(rows) > _MAX_ROW_COUNT else ""
    return [
        Panel("Click rate against price", caption, chart),
        Panel("Each exchange", table_caption, table=(headers, rows[:_MAX_ROW_COUNT])),
    ]


def _create_regret_table_panel(study: ExchangeStudy) -> Panel:
    return create_table_panel(
        "Cost of learning", exchange_text.format_regret_caption(study), exchange_text.create_regret_table(study)
    )


def _get_first_alpha_results(study: ExchangeStudy) -> list[RoutingPolicyResult]:
    return [result for result in study.results if result.alpha == study.results[0].alpha]


def _create_regret_chart(
    results: Sequence[RoutingPolicyResult], names: Sequence[str], regret_kind: str
) -> dict[str, object]:
    """Plot each result's mean regret with a band. `regret_kind` is "cost" or "quality"."""
    traces = []
    for result, name, color in zip(results, names, SERIES_COLORS, strict=False):
        curve = getattr(result, regret_kind)
        x = result.checkpoints
        mean, margin = np.array(curve.mean), _BAND_DEVIATION_COUNT * np.array(curve.deviation)
        low, high = np.maximum(mean - margin, 0), mean + margin
        traces += [
            create_band_trace(name, x, low, high, color, showlegend=False, legendgroup=color),
            create_line_trace(name, x, mean, color, legendgroup=color),
        ]
    return create_figure(traces, _IMPRESSIONS_AXIS, create_axis(_REGRET_AXIS_TITLES[regret_kind]))


def _create_regret_chart_panels(study: ExchangeStudy) -> list[Panel]:
    results = _get_first_alpha_results(study)
    return [
        Panel(
            f"{regret_kind.capitalize()} regret at alpha {results[0].alpha:g}",
            f"Lower is better, and 0 is perfect. Bands are {_BAND_DEVIATION_COUNT} standard deviations.",
            _create_regret_chart(results, [result.policy for result in results], regret_kind),
        )
        for regret_kind in _REGRET_AXIS_TITLES
    ]


def _create_traffic_share_panels(study: ExchangeStudy) -> list[Panel]:
    """Create one stacked chart of traffic by exchange for each routing policy, at the first alpha."""
    panels = []
    for result in _get_first_alpha_results(study)[:_MAX_SHARE_CHART_COUNT]:
        top_names = sorted(result.shares, key=lambda name: -sum(result.shares[name]))[: len(SERIES_COLORS)]
        plotted_names = [name for name in result.shares if name in top_names]
        layers = [(name, result.shares[name], color) for name, color in zip(plotted_names, SERIES_COLORS, strict=False)]
        if other_fractions := [fractions for name, fractions in result.shares.items() if name not in top_names]:
            layers.append(("all others", np.sum(other_fractions, axis=0), GRAY_COLOR))
        traces = [
            create_line_trace(name, result.checkpoints, fractions, color, mode="lines", stackgroup="all")
            for name, fractions, color in layers
        ]
        chart = create_figure(traces, _IMPRESSIONS_AXIS, create_axis("Share of traffic", range=[0, 1], **PERCENT_AXIS))
        panels.append(Panel(f"Where {result.policy} buys", f"At alpha {result.alpha:g}.", chart))
    return panels


def _create_strategy_section(comparison: StrategyComparison) -> Section:
    names, colors = [result.strategy for result in comparison.results], [*SERIES_COLORS[:3], GRAY_COLOR]

    def create_bar_panel(title: str, caption: str, heights: Sequence[float | None]) -> Panel:
        bars = create_bar_trace(
            title, names, heights, colors, texttemplate="%{y:,.3~r}", textposition="outside", cliponaxis=False
        )
        chart = create_figure([bars], create_axis("", **CATEGORY_AXIS), create_axis(title), showlegend=False)
        return Panel(title, caption, chart)

    table_caption = (
        "The router keeps the click rate within alpha of the best before it considers cost. "
        "It needs hundreds of clicks to distinguish similar rates."
    )
    panels = [
        create_bar_panel(
            "Cost per click", "Lower is better.", [result.cost_per_click for result in comparison.results]
        ),
        create_bar_panel(
            "Clicks", "From the same auctions and the same budget.", [result.clicks for result in comparison.results]
        ),
        create_table_panel("Strategies compared", table_caption, exchange_text.create_strategy_table(comparison)),
    ]
    return Section("Routing and bidding together", [exchange_text.format_strategy_assumptions(comparison)], panels)


def _create_paper_section(study: ExchangeStudy) -> Section:
    panels: list[Panel] = []
    for policy in ("cs-ucb", "cc-ucb"):
        results = [result for result in study.paper if result.policy == policy]
        names = [f"alpha {result.alpha:g}" for result in results]
        for regret_kind in _REGRET_AXIS_TITLES:
            title = f"Figure {len(panels) + 1}: {regret_kind} regret of {policy.upper()}"
            panels.append(Panel(title, chart=_create_regret_chart(results, names, regret_kind)))
    text = (
        "The experiment of Biao Xiang's Optimizing Advertising Efficacy: Implementing "
        f"Cost-Effective Multi-Armed Bandit Algorithms, on these exchanges: {PAPER_RUN_COUNT} runs of "
        f"{PAPER_ROUND_COUNT:,} rounds, with bands of {_BAND_DEVIATION_COUNT} standard deviations."
    )
    findings = [
        f"{'Reproduced' if finding.reproduced else 'Not reproduced'}: {finding.claim} {finding.evidence}"
        for finding in study.findings
    ]
    return Section("The published experiment", [text], panels, findings)
