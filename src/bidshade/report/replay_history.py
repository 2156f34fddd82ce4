"""The replay report's time series: cumulative totals, daily metrics and budget pacing."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bidshade.backtest.replay.config import ALL_CAMPAIGNS
from bidshade.backtest.replay.jobs import compute_day_starts
from bidshade.backtest.replay.results import Backtest, PolicyRuns
from bidshade.core.statistics import divide_or_nan
from bidshade.core.timestamps import SECONDS_PER_DAY
from bidshade.report.charts import (
    DARK_COLOR,
    DATE_AXIS,
    GRAY_COLOR,
    PERCENT_AXIS,
    SERIES_COLORS,
    Trace,
    create_axis,
    create_band_trace,
    create_figure,
    create_line_trace,
    create_reference_trace,
)
from bidshade.report.page import Panel, Section
from bidshade.report.tables import TableRow, create_money_cell, create_table, format_money, format_percent

_MAX_POLICY_COUNT = len(SERIES_COLORS)
_MAX_BUDGET_COUNT = 6
_MILLISECONDS_PER_SECOND = 1000  # Plotly's date axes take Unix time in milliseconds


class _ChartSeries(NamedTuple):
    """One policy or baseline: its line style, and its aggregates for each slice of the log and for each day."""

    name: str
    color: str
    dash_style: str
    slice_sums: NDArray[Any]
    daily_sums: NDArray[Any] | None

    @property
    def is_measured(self) -> bool:
        """Whether the log determines the outcome of every bid."""
        return not self.slice_sums["undecided_count"].any()


def _create_chart_series(backtest: Backtest) -> list[_ChartSeries]:
    """Return a series for the first seed of each plotted policy, followed by one for each baseline."""

    def create_series(name: str, color: str, dash_style: str, result: PolicyRuns) -> _ChartSeries:
        run = result.runs[0]
        return _ChartSeries(name, color, dash_style, run.slice_aggregates, run.daily_aggregates)

    all_series = [
        create_series(result.policy, color, "solid", result)
        for result, color in zip(backtest.results, SERIES_COLORS, strict=False)
    ]
    all_series.append(create_series("bidding the value", GRAY_COLOR, "dash", backtest.unshaded_result))
    if backtest.current_bid_result:
        all_series.append(create_series("your current bids", DARK_COLOR, "dashdot", backtest.current_bid_result))
    if (logged_aggregates := backtest.unshaded_result.runs[0].logged_slice_aggregates) is not None:
        all_series.append(_ChartSeries("your logged bids", DARK_COLOR, "dot", logged_aggregates, None))
    return all_series


def _create_timeline(backtest: Backtest) -> tuple[NDArray[np.float64], dict[str, Any]]:
    """Return each slice's x coordinate and the x axis: time if the log spans any, otherwise the auction count."""
    run = backtest.unshaded_result.runs[0]
    if run.slice_end_times is None or run.slice_end_times[0] == run.slice_end_times[-1]:
        return run.slice_aggregates["auction_count"].cumsum(), create_axis("Auctions so far", hoverformat=",d")
    return run.slice_end_times * _MILLISECONDS_PER_SECOND, create_axis("Time (UTC)", **DATE_AXIS)


def create_history_section(backtest: Backtest) -> Section:
    all_series, (x, x_axis) = _create_chart_series(backtest), _create_timeline(backtest)

    def create_cumulative_panel(
        title: str, caption: str, y_axis: Any, field: str, undecided_field: str = "", divisor_field: str = ""
    ) -> Panel:
        """Plot the cumulative sum of `field`, divided by that of `divisor_field` or else converted from CPM to money.

        A series with undecided bids is drawn as a band of height `undecided_field`, or omitted if that is empty.
        """
        traces = []
        for series in all_series:
            aggregates = series.slice_sums
            divisor = aggregates[divisor_field].cumsum() if divisor_field else 1000
            low = divide_or_nan(aggregates[field].cumsum(), divisor)
            if series.is_measured:
                traces.append(create_line_trace(series.name, x, low, series.color, series.dash_style))
            elif undecided_field:
                high = divide_or_nan((aggregates[field] + aggregates[undecided_field]).cumsum(), divisor)
                traces.append(create_band_trace(f"{series.name} (bounds)", x, low, high, series.color))
        return Panel(title, caption, create_figure(traces, x_axis, y_axis))

    def create_mean_trace(name: str, sum_field: str, count_field: str, color: str) -> Trace:
        return create_line_trace(name, x, divide_or_nan(aggregates[sum_field], aggregates[count_field]), color)

    primary_series, has_all_prices = all_series[0], backtest.log.has_all_prices
    aggregates = primary_series.slice_sums
    mean_traces = [create_mean_trace("value", "value_sum", "auction_count", GRAY_COLOR)]
    if has_all_prices or ("market_price" in backtest.log.columns and aggregates["priced_count"].any()):
        name = "price to win" if has_all_prices else "price to win, where logged"
        mean_traces.append(create_mean_trace(name, "market_price_sum", "priced_count", DARK_COLOR))
    mean_traces.append(create_mean_trace(f"bid of {primary_series.name}", "bid_sum", "bid_count", primary_series.color))
    caption = "Means. The gap between value and price is the most that shading can save."
    panels = [
        Panel(
            "Prices and values",
            caption,
            create_figure(mean_traces, x_axis, create_axis("CPM")),
            wide=not has_all_prices,
        )
    ]
    if has_all_prices:
        caption = "It also falls when expensive impressions are lost, so read it together with the win rate."
        panels.append(
            create_cumulative_panel(
                "Cost per impression so far", caption, create_axis("CPM"), "cost_sum", divisor_field="win_count"
            )
        )
    panels += [
        create_cumulative_panel(
            "Surplus so far", "Value minus price paid, over the wins.", create_axis("Surplus"),
            "surplus_sum", "undecided_surplus_sum",
        ),
        create_cumulative_panel(
            "Win rate so far", "Wins as a share of all auctions.", create_axis("Win rate", **PERCENT_AXIS),
            "win_count", "undecided_count", "auction_count",
        ),
    ]  # fmt: skip
    if has_all_prices:
        caption = "Bid minus the lowest bid that would have won, over the wins."
        panels.append(create_cumulative_panel("Regret so far", caption, create_axis("Overpaid"), "overpayment_sum"))
    panels += _create_daily_panels(backtest, all_series)
    paragraphs = [] if has_all_prices else ["A band runs from every undecided bid losing to every one winning."]
    if len(backtest.results) > _MAX_POLICY_COUNT:
        paragraphs.append(f"The charts show the first {_MAX_POLICY_COUNT} policies.")
    if len(backtest.results[0].runs) > 1:
        paragraphs.append("The charts show the first seed.")
    return Section("Over time", paragraphs, panels)


def _create_daily_panels(backtest: Backtest, all_series: list[_ChartSeries]) -> list[Panel]:
    """Create charts by day, or by several days for a long log. Return none if there are under two periods."""
    day_starts = compute_day_starts(backtest.log)
    if len(day_starts) < 2:
        return []
    day_count = round((day_starts[1] - day_starts[0]) / SECONDS_PER_DAY)
    period = "day" if day_count == 1 else f"{day_count} days"
    x, x_axis = day_starts * _MILLISECONDS_PER_SECOND, create_axis("Day (UTC)", **DATE_AXIS)

    def create_panel(title: str, caption: str, unit: str, field: str, divisor_field: str = "") -> Panel:
        traces = []
        for series in plotted_series:
            days: Any = series.daily_sums
            values = divide_or_nan(days[field], days[divisor_field]) if divisor_field else days[field]
            traces.append(create_line_trace(series.name, x, values, series.color, series.dash_style))
        return Panel(f"{title} by {period}", caption, create_figure(traces, x_axis, create_axis(unit)))

    plotted_series = [series for series in all_series if series.daily_sums is not None]
    panels = [create_panel("Mean bid", "Won or lost.", "CPM", "bid_sum", "bid_count")]
    # The remaining charts depend on outcomes, so they omit series with undecided bids.
    if plotted_series := [series for series in plotted_series if series.is_measured]:
        panels += [
            create_panel("Cost per impression", "The mean price paid.", "CPM", "cost_sum", "win_count"),
            create_panel("Impressions", "Auctions won.", "Wins", "win_count"),
        ]
    return panels


def create_budget_section(backtest: Backtest) -> Section:
    """Plot each policy's cumulative spend against an even pace, with one panel for each budget."""
    config, (x, x_axis) = backtest.config, _create_timeline(backtest)
    end_times, period_seconds = backtest.unshaded_result.runs[0].slice_end_times, config.budget_period_seconds
    if backtest.log.span and end_times is not None and end_times[0] < end_times[-1]:
        start_time, end_time = backtest.log.span
        elapsed_periods = (end_times - start_time) / (period_seconds or end_time - start_time)
    else:
        elapsed_periods = x / x[-1]
    period = f"every {period_seconds:,.0f} seconds" if period_seconds else "over the whole log"
    runs = [result.runs[0] for result in backtest.results[:_MAX_POLICY_COUNT]]
    panels = []
    for account_index, (campaign, limit) in enumerate(list(config.budgets.items())[:_MAX_BUDGET_COUNT]):
        plan = limit * elapsed_periods
        spend_curves = [
            (run.policy, run.campaign_aggregates[account_index]["cost_sum"].cumsum() / 1000)  # CPM to money
            for run in runs
            if run.campaign_aggregates is not None
        ]
        traces = [
            create_line_trace(name, x, spend, color)
            for (name, spend), color in zip(spend_curves, SERIES_COLORS, strict=False)
        ]
        traces.append(create_reference_trace("even pace", x, plan))
        rows: list[TableRow] = [
            [name, create_money_cell(spend[-1]), format_percent(spend[-1] / plan[-1] if plan[-1] else None)]
            for name, spend in spend_curves
        ]
        title = "All spend" if campaign == ALL_CAMPAIGNS else f"Campaign {campaign}"
        caption = f"A budget of {format_money(limit, backtest.log.currency)} {period}."
        chart = create_figure(traces, x_axis, create_axis("Spent so far"))
        table = create_table(["Policy", "Spent", "Of an even pace"], rows)
        panels.append(Panel(title, caption, chart, table, wide=len(config.budgets) == 1))
    paragraphs = [f"The first {_MAX_BUDGET_COUNT} budgets."] if len(config.budgets) > _MAX_BUDGET_COUNT else []
    return Section("Budget pacing", paragraphs, panels)
