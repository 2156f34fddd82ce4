"""The `saving` object of the JSON API, with its confidence intervals."""

from collections.abc import Mapping
from typing import Any

from bidshade.core.statistics import Estimate
from bidshade.experiments.arm_comparison import DEFAULT_ALPHA, ArmComparison

# Groups whose spend per auction differs by less than this fraction are compared on the value that they bought.
_SAME_SPEND_TOLERANCE = 0.1


def compute_corrected_alpha(arm_count: int) -> float:
    """Bonferroni-correct the alpha for all verdicts: each arm's, each pair's, and that of all arms together."""
    return DEFAULT_ALPHA / (arm_count * (arm_count + 1) / 2 + (arm_count > 1))


def saving_to_json(comparison: ArmComparison, tick: float) -> dict[str, Any] | None:
    """Return None for an empty comparison. `tick` is the CPM of one price unit in the comparison's sums."""
    if not comparison:
        return None
    total, changes = comparison.saving.scale_by(tick / 1000), comparison.estimate_changes()
    estimates = {
        "total": total,
        "surplus_per_auction": total.scale_by(1 / comparison.treatment.known_count),
        "cpm_cut": Estimate(-changes["cpm"].mean, changes["cpm"].standard_error),
        "wins_lost": Estimate(-changes["wins"].mean, changes["wins"].standard_error),
        "spend_change": changes["spend"],
        "value_for_spend_change": changes["value_for_spend"],
    }
    return estimates_to_json(estimates, comparison.z_score) | {
        "auctions": comparison.treatment.known_count,
        "left_out": comparison.excluded_count,
        "same_spend": abs(changes["spend"].mean) < _SAME_SPEND_TOLERANCE,
    }


def estimates_to_json(estimates: Mapping[str, Estimate], z_score: float) -> dict[str, Any]:
    """Return each estimate's mean by name, and under "intervals" its mean plus or minus `z_score` standard errors."""
    intervals = {name: estimate.get_interval(z_score) for name, estimate in estimates.items()}
    return {**{name: estimate.mean_or_none for name, estimate in estimates.items()}, "intervals": intervals}
