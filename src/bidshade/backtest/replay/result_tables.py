"""A backtest's metrics as Arrow tables, in total or by the categories of a column."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from bidshade.backtest.estimation.aggregates import (
    REPLAY_AGGREGATES,
    average_aggregates,
    compute_goal_metrics,
    compute_metric_bounds,
    compute_metric_columns,
    compute_savings,
    sum_aggregates,
)
from bidshade.backtest.replay.config import UNSHADED_POLICY
from bidshade.backtest.replay.jobs import ReplayRun
from bidshade.backtest.replay.results import CURRENT_BID_CONTROL, LOGGED_BID_CONTROL, Backtest


def build_totals_table(backtest: Backtest, baselines: bool) -> pa.Table:
    """Return one row per policy, followed by one per baseline if `baselines` is set."""

    def select_aggregates(run: ReplayRun, is_logged: bool) -> NDArray[Any]:
        slices = run.logged_slice_aggregates if is_logged else run.slice_aggregates
        return np.array([sum_aggregates(slices)], REPLAY_AGGREGATES)  # type: ignore[arg-type]

    table, body = _build_metrics_table(backtest, select_aggregates, baselines), backtest.to_json()
    rows: list[dict[str, Any]] = [*body["results"], body["baseline"], {}, {}][: len(table)]
    for name in ("intervals", "estimate", "same_value_flat_ratio", "same_value_own_bids_scaled"):
        if any(row.get(name) for row in rows):
            table = table.append_column(name, pa.array([row.get(name) for row in rows]))
    return table


def build_segments_table(backtest: Backtest, column: str, baselines: bool) -> pa.Table:
    """Return one row per policy and category, highest traffic first. `backtest` must be segmented by `column`."""
    unshaded = backtest.unshaded_result.runs[0].segments[column]
    order = np.argsort(-unshaded.policy_aggregates["auction_count"], kind="stable")

    def select_aggregates(run: ReplayRun, is_logged: bool) -> NDArray[Any]:
        segments = run.segments[column]
        return (segments.logged_aggregates if is_logged else segments.policy_aggregates)[order]

    table = _build_metrics_table(backtest, select_aggregates, baselines)
    categories = unshaded.categories.take(np.tile(order, len(table) // len(order)))
    return table.add_column(1, f"{column}_label" if column in table.column_names else column, categories)


def _build_metrics_table(
    backtest: Backtest, select: Callable[[ReplayRun, bool], NDArray[Any]], baselines: bool
) -> pa.Table:
    """Build a table from `select(run, is_logged)`, the aggregates of a run's policy bids or of the logged bids."""
    rows = [
        (result.policy, average_aggregates([select(run, False) for run in result.runs])) for result in backtest.results
    ]
    unshaded = backtest.unshaded_result.runs[0]
    baseline_totals = {UNSHADED_POLICY: select(unshaded, False)}
    if backtest.logged_metrics:
        baseline_totals[LOGGED_BID_CONTROL] = select(unshaded, True)
    if backtest.current_bid_result:
        baseline_totals[CURRENT_BID_CONTROL] = select(backtest.current_bid_result.runs[0], False)
    metrics = {name: _compute_measured_columns(totals) for name, totals in baseline_totals.items()}
    references = {
        "saving": metrics[UNSHADED_POLICY],
        "saving_against_logged": metrics.get(LOGGED_BID_CONTROL, dict.fromkeys(metrics[UNSHADED_POLICY], math.nan)),
        "saving_against_control": metrics.get(backtest.control.name, metrics[UNSHADED_POLICY]),
    }
    rows += baseline_totals.items() if baselines else ()
    has_bounds = any(totals["undecided_count"].any() for _, totals in rows)
    return pa.concat_tables(_build_policy_table(policy, totals, references, has_bounds) for policy, totals in rows)


def _compute_measured_columns(aggregates: NDArray[Any]) -> dict[str, Any]:
    """Return the metrics of each record of `aggregates`, with NaN where it has undecided bids."""
    columns = compute_metric_columns(aggregates) | {
        name: metric for name, (metric, *_) in compute_goal_metrics(aggregates).items()
    }
    return {name: np.where(aggregates["undecided_count"] > 0, math.nan, column) for name, column in columns.items()}


def _build_policy_table(policy: str, totals: NDArray[Any], baselines: Mapping[str, Any], has_bounds: bool) -> pa.Table:
    metrics = _compute_measured_columns(totals)
    columns = {"policy": pa.repeat(policy, len(totals)), "auctions": totals["auction_count"].round().astype(np.int64)}
    columns |= {name: _to_nullable_array(column) for name, column in ({"bids": totals["bid_count"]} | metrics).items()}
    for name, baseline in baselines.items():
        savings = compute_savings(totals["auction_count"], metrics, baseline)
        mask = pa.array(np.isnan(savings["surplus"]))
        columns[name] = pa.StructArray.from_arrays([*map(_to_nullable_array, savings.values())], [*savings], mask=mask)
    if has_bounds:
        bounds = {
            name: pa.FixedSizeListArray.from_arrays(np.ravel(pair, "F"), 2)
            for name, pair in compute_metric_bounds(totals).items()
        }
        columns["bounds"] = pa.StructArray.from_arrays([*bounds.values()], [*bounds])
        columns["undecided"] = _to_nullable_array(totals["undecided_count"])
    return pa.table(columns)


def _to_nullable_array(column: Any) -> pa.Array:
    return pa.array(np.ascontiguousarray(column), from_pandas=True)  # NaN becomes null
