"""Builders for Plotly figures as JSON-serializable dicts with a common style.

Trace names and string data points are escaped by `format_label`. Each builder's `overrides` are Plotly attributes
that are merged into its result.
"""

import html
import math
from collections.abc import Iterable, Sequence
from typing import Any

from bidshade.report.page import truncate_middle

Trace = dict[str, Any]
SERIES_COLORS = ("#1665c1", "#e07b10", "#14967c", "#b8489a", "#7059c9", "#c8402f", "#3aa6d9", "#8a7a1e")
GRAY_COLOR, DARK_COLOR = "#8b95a1", "#1b2430"
PERCENT_AXIS = {"tickformat": ".0%", "hoverformat": ".1%"}
DATE_AXIS = {"type": "date", "hoverformat": "%Y-%m-%d %H:%M"}
CATEGORY_AXIS = {"type": "category", "showgrid": False}
_MAX_LABEL_LENGTH = 30  # characters that fit on a phone screen
_MAX_MARKER_COUNT = 12  # a line with more points has no markers
_BAND_ALPHA_HEX = "30"  # 19% opacity
# A figure's base height fits a legend of _BASE_LEGEND_LINE_COUNT entries; each further entry adds a line.
_BASE_HEIGHT_PIXELS, _LEGEND_LINE_PIXELS, _BASE_LEGEND_LINE_COUNT = 330, 19, 3


def format_label(name: str) -> str:
    """Truncate and escape `name`, because Plotly interprets a subset of HTML, including links, in labels."""
    return html.escape(truncate_middle(name, _MAX_LABEL_LENGTH), quote=False)


def _to_json_value(value: Any) -> Any:
    """Escape a string, round a number to 13 significant digits, or replace NaN and infinity with None."""
    if isinstance(value, str):
        return format_label(value)
    return float(f"{value:.13g}") if value is not None and math.isfinite(value) else None


def _create_trace(trace_type: str, name: str, x: Iterable[Any], y: Iterable[Any]) -> Trace:
    return {
        "type": trace_type,
        "name": format_label(name),
        "x": [*map(_to_json_value, x)],
        "y": [*map(_to_json_value, y)],
    }


def create_line_trace(
    name: str, x: Iterable[Any], y: Iterable[Any], color: str, dash: str = "solid", **overrides: Any
) -> Trace:
    trace = _create_trace("scatter", name, x, y)
    mode = "lines" if len(trace["x"]) > _MAX_MARKER_COUNT else "lines+markers"
    return trace | {"mode": mode, "line": {"color": color, "dash": dash, "width": 2}} | overrides


def create_reference_trace(name: str, x: Iterable[Any], y: Iterable[Any]) -> Trace:
    """Create a dashed gray line for a target or threshold."""
    return create_line_trace(name, x, y, GRAY_COLOR, "dash", mode="lines")


def create_band_trace(name: str, x: Any, low: Any, high: Any, color: str, **overrides: Any) -> Trace:
    """Create a translucent area between the sequences `low` and `high`. `color` must have the form #rrggbb."""
    outline = create_line_trace(name, [*x, *x[::-1]], [*high, *low[::-1]], color, mode="none")
    return outline | {"fill": "toself", "fillcolor": color + _BAND_ALPHA_HEX, "hoverinfo": "skip"} | overrides


def create_bar_trace(name: str, x: Iterable[Any], y: Iterable[Any], color: str | list[str], **overrides: Any) -> Trace:
    return _create_trace("bar", name, x, y) | {"marker": {"color": color}} | overrides


def create_axis(title: str, **overrides: Any) -> dict[str, Any]:
    return {
        "title": {"text": title, "standoff": 8},
        "gridcolor": "#edf0f3",
        "zerolinecolor": "#cfd5dc",
        "automargin": True,
        "fixedrange": True,
        "hoverformat": ",.4~r",
    } | overrides


def create_figure(
    traces: Sequence[Trace], x_axis: dict[str, Any], y_axis: dict[str, Any], **overrides: Any
) -> dict[str, Any]:
    """Create a figure from `traces` and two results of `create_axis`. `overrides` apply to the layout."""
    legend_line_count = sum(trace.get("showlegend", True) for trace in traces)
    layout = {
        "xaxis": x_axis,
        "yaxis": {"rangemode": "tozero"} | y_axis,
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#4a5665"},
        "margin": {"l": 50, "r": 14, "t": 10, "b": 40},
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "traceorder": "normal"},
        "showlegend": True,
        "height": _BASE_HEIGHT_PIXELS + _LEGEND_LINE_PIXELS * max(legend_line_count - _BASE_LEGEND_LINE_COUNT, 0),
        "dragmode": False,  # otherwise a chart captures touch gestures and blocks page scrolling
        "hovermode": "x unified",
        "hoverlabel": {"namelength": -1},
    }
    return {"data": list(traces), "layout": layout | overrides}
