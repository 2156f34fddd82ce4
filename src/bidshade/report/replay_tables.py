"""Tables of a replay's results, shared by the terminal output and the HTML report."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidshade.backtest.estimation.aggregates import ReplayMetrics, compute_goal_metrics, sum_aggregates
from bidshade.backtest.replay.results import (
    CURRENT_BID_CONTROL,
    LOGGED_BID_CONTROL,
    UNSHADED_CONTROL,
    Backtest,
    PolicyRuns,
)
from bidshade.core.categories import format_category
from bidshade.core.statistics import return_metrics_to_dict
from bidshade.report.tables import (
    MISSING_CELL,
    MoneyCell,
    TableRow,
    TextTable,
    create_money_cell,
    create_money_range_cell,
    create_table,
    format_percent,
    format_percent_range,
    format_reduction_as_change,
)

CONTROL_NAMES = {
    CURRENT_BID_CONTROL: "your current bids",
    LOGGED_BID_CONTROL: "your logged bids",
    UNSHADED_CONTROL: "bidding the value",
}
CHANGE_HEADERS = ("Change in CPM", "Change in wins")
_RETURN_HEADERS = {
    "value": "Value bought",
    "roas": "Value per spend",
    "expected_clicks": "Expected clicks",
    "clicks": "Clicks",
    "cost_per_click": "Cost per click",
    "conversions": "Conversions",
    "cost_per_conversion": "Cost per conversion",
}


def _format_money_headers(backtest: Backtest) -> list[str]:
    unit = f", {backtest.log.currency}" if backtest.log.currency else ""
    return [f"Spend{unit}", "CPM", f"Surplus{unit}"]


def format_control_caption(backtest: Backtest) -> str:
    return f"Changes are against {CONTROL_NAMES[backtest.control.name]}."


def create_result_table(backtest: Backtest) -> TextTable:
    """Create rows for each policy and baseline: measured metrics, or else bounds and any estimate (marked ~)."""
    control_metrics = backtest.control.metrics

    def create_row(name: str, metrics: ReplayMetrics, prefix: str = "", share_margin: str = "") -> TableRow:
        saving = None if metrics == control_metrics else backtest.compute_saving(metrics, control_metrics)
        reductions = (saving.cpm_cut, saving.wins_lost) if saving else ()
        changes = [prefix + format_reduction_as_change(reduction) for reduction in reductions] or [MISSING_CELL] * 2
        return [
            name,
            f"{prefix}{metrics.wins:,.0f}",
            prefix + format_percent(metrics.win_rate),
            *(create_money_cell(number, prefix) for number in (metrics.spend, metrics.avg_cpm, metrics.surplus)),
            format_percent(metrics.surplus_share) + share_margin,
            *changes,
        ]

    def create_rows(name: str, result: PolicyRuns) -> list[TableRow]:
        if result.measured_metrics:
            interval = result.seed_intervals.get("surplus_share")
            # Half the interval's width, in percentage points.
            margin = f" ±{(interval[1] - interval[0]) * 50:.1f}" if interval else ""
            return [create_row(name, result.measured_metrics, share_margin=margin)]
        rows = [_create_range_row(f"{name}, hard bounds", result.metric_bounds)]
        if result.estimated_metrics:
            rows += [
                create_row(f"{name}, estimate", result.estimated_metrics, "~"),
                _create_range_row("its 95% interval", result.estimate_intervals),
            ]
        return rows

    rows = [cells for result in backtest.results for cells in create_rows(result.policy, result)]
    if backtest.current_bid_result:
        rows += create_rows(CONTROL_NAMES[CURRENT_BID_CONTROL], backtest.current_bid_result)
    if backtest.logged_metrics:
        rows.append(create_row(CONTROL_NAMES[LOGGED_BID_CONTROL], backtest.logged_metrics))
    rows += create_rows(CONTROL_NAMES[UNSHADED_CONTROL], backtest.unshaded_result)
    return create_table(
        ["Policy", "Wins", "Win rate", *_format_money_headers(backtest), "Surplus share", *CHANGE_HEADERS], rows
    )


def _create_range_row(name: str, bounds: Mapping[str, Sequence[float]]) -> TableRow:
    wins, win_rate = "{:,.0f} to {:,.0f}".format(*bounds["wins"]), format_percent_range(bounds["win_rate"])
    spend, surplus = create_money_range_cell(bounds["spend"]), create_money_range_cell(bounds["surplus"])
    return [name, wins, win_rate, spend, MISSING_CELL, surplus, *[MISSING_CELL] * 3]


def create_returns_table(backtest: Backtest) -> TextTable:
    """Tabulate value, clicks and conversions with 95% intervals, for results that have no undecided bids.

    Metrics that the log cannot provide are omitted.
    """
    totals = {result.policy: result.total_aggregates for result in backtest.results}
    if backtest.current_bid_result:
        totals[CONTROL_NAMES[CURRENT_BID_CONTROL]] = backtest.current_bid_result.total_aggregates
    if (logged_aggregates := backtest.unshaded_result.runs[0].logged_slice_aggregates) is not None:
        totals[CONTROL_NAMES[LOGGED_BID_CONTROL]] = sum_aggregates(logged_aggregates)
    totals[CONTROL_NAMES[UNSHADED_CONTROL]] = backtest.unshaded_result.total_aggregates
    metrics_by_policy = {
        name: return_metrics_to_dict(compute_goal_metrics(total))
        for name, total in totals.items()
        if not total["undecided_count"]
    }

    columns = [
        name for name in _RETURN_HEADERS if any(metrics[name] is not None for metrics in metrics_by_policy.values())
    ]

    def create_cell(metrics: dict[str, Any], name: str) -> str | MoneyCell:
        numbers = [metrics[name], *(metrics["intervals"].get(name) or ())]
        template = "{} ({} to {})" if len(numbers) > 1 else "{}"
        if name in ("clicks", "conversions") and metrics[name] is not None:
            return template.format(*(f"{count:,.0f}" for count in numbers))
        return MoneyCell(numbers, template)

    rows = [[name, *(create_cell(metrics, key) for key in columns)] for name, metrics in metrics_by_policy.items()]
    return create_table(["Policy", *map(_RETURN_HEADERS.__getitem__, columns)], rows)


def create_segment_table(backtest: Backtest, segments: pa.Table, max_segment_count: int) -> TextTable:
    """Tabulate the first `max_segment_count` segments of a `build_segments_table` result, with a row per policy."""
    column = segments.column_names[1]
    policy_count = len(pc.unique(segments["policy"]))
    segment_count = len(segments) // policy_count
    # `segments` is grouped by policy; reorder it by segment.
    row_indexes = np.add.outer(
        np.arange(min(segment_count, max_segment_count)), np.arange(policy_count) * segment_count
    ).ravel()
    rows = []
    for row in segments.take(row_indexes).to_pylist():
        saving = row["saving_against_control"] or {}
        if row["wins"] is None:
            win_rate = format_percent_range(row["bounds"]["win_rate"])
            spend, surplus = (create_money_range_cell(row["bounds"][key]) for key in ("spend", "surplus"))
        else:
            win_rate = format_percent(row["win_rate"])
            spend, surplus = create_money_cell(row["spend"]), create_money_cell(row["surplus"])
        names = [format_category(row[column]) or "(none)", *[row["policy"]] * (policy_count > 1)]
        money_cells = [spend, create_money_cell(row["avg_cpm"]), surplus, create_money_cell(saving.get("surplus"))]
        changes = map(format_reduction_as_change, (saving.get("cpm_cut"), saving.get("wins_lost")))
        rows.append([*names, f"{row['auctions']:,}", win_rate, *money_cells, *changes])
    headers = ["Auctions", "Win rate", *_format_money_headers(backtest), "Surplus gained", *CHANGE_HEADERS]
    return create_table([column, *["Policy"] * (policy_count > 1), *headers], rows)
