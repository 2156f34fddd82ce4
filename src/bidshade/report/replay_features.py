"""The replay report's section on feature importance: how features and feature pairs change the odds of winning."""

import math

from bidshade.backtest.replay.results import Backtest
from bidshade.report import charts
from bidshade.report.page import Panel, Section, truncate_middle

_TITLE, _PAIR_SEPARATOR = "Features that matter", " x "
_MAX_ROW_COUNT = 12
_MIN_ODDS_FACTOR = 1.01  # smaller effects are omitted as negligible
_ROW_PIXELS, _AXIS_PIXELS = 44, 66
_MAX_PAIR_NAME_LENGTH = 21  # characters, for each of the two names


def create_features_section(backtest: Backtest) -> Section:
    """Create the section for the first policy with a non-negligible importance, or an empty one if there is none."""
    for result in backtest.results:
        factors = {
            name: math.exp(deviation)
            for name, deviation in result.runs[0].importances.items()
            if deviation >= math.log(_MIN_ODDS_FACTOR)
        }
        if factors:
            text = (
                f"How much each input changes the odds that the same bid wins, as {result.policy} had learned "
                "it. At 1.50, an auction's odds are typically 1.5 times higher or lower than average because of "
                'that input; 1.00 is no effect. A pair, "a x b", is what two inputs do together beyond their '
                "separate effects."
            )
            return Section(_TITLE, [text], [_create_panel(factors)])
    return Section(_TITLE)


def _create_panel(factors: dict[str, float]) -> Panel:
    """Plot `factors`, which maps names to odds factors in descending order, as horizontal bars that start at 1."""
    names, values = [*factors][:_MAX_ROW_COUNT], [*factors.values()][:_MAX_ROW_COUNT]
    rows = range(len(names))
    bars = charts.create_bar_trace(
        "factor", [value - 1 for value in values], rows, charts.SERIES_COLORS[0], orientation="h", base=1,
        width=0.42, text=[f"{value:.2f}" for value in values], textposition="auto", constraintext="none",
        hoverinfo="skip",
    )  # fmt: skip
    # Names are above their bars, because a long name beside a bar would fill the width of a phone screen.
    position = {"x": 1, "xanchor": "left", "yanchor": "bottom", "yshift": 9, "showarrow": False}
    chart = charts.create_figure(
        [bars],
        charts.create_axis("Factor on the odds", range=[1, 1 + 1.03 * (values[0] - 1)]),
        charts.create_axis("", range=[len(rows) - 0.6, -0.7], visible=False),
        annotations=[position | {"y": row, "text": _format_label(names[row])} for row in rows],
        margin={"l": 8, "r": 14, "t": 4, "b": 40},
        showlegend=False,
        height=_AXIS_PIXELS + _ROW_PIXELS * len(rows),
    )
    caption = "Inputs that carry the same information share their effect."
    if len(factors) > _MAX_ROW_COUNT:
        caption += f" The {_MAX_ROW_COUNT} largest of {len(factors)}."
    return Panel("Typical effect on the odds of winning", caption, chart, wide=True)


def _format_label(name: str) -> str:
    """Format a feature name. The two names of a pair are truncated separately, so that both remain visible."""
    if _PAIR_SEPARATOR not in name:
        return charts.format_label(name)
    names = (truncate_middle(feature, _MAX_PAIR_NAME_LENGTH) for feature in name.split(_PAIR_SEPARATOR, 1))
    return _PAIR_SEPARATOR.join(map(charts.format_label, names))
