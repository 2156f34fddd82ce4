"""Win curves for the dashboard."""

from collections.abc import Mapping
from typing import Any

from bidshade.service.reporting.segments import list_busiest_placements
from bidshade.service.storage.summary import ServiceResults
from bidshade.shading.bids import Bid
from bidshade.shading.shader import Shader

_PLACEMENT_COUNT = 3


def compute_win_curves(results: ServiceResults, shaders: Mapping[str, Shader]) -> list[dict[str, Any]]:
    """Return each arm's predicted win curve for a recent auction on each of the busiest placements."""
    examples = [
        (sample.name, sample.recent_context) for _, sample in list_busiest_placements(results) if sample.recent_context
    ]
    curves = []
    for name, context in examples[:_PLACEMENT_COUNT]:
        bid = Bid(None, context)
        for arm, shader in shaders.items():
            if shader.definition.predict_win_probability:
                curve = shader.explain(bid)
                points = {"prices": curve.prices.tolist(), "chances": curve.chances.round(4).tolist()}
                curves.append({"placement": name, "arm": arm, "value": bid.value, **points})
    return curves
