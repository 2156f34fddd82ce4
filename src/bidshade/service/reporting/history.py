"""Time series of cumulative totals for the dashboard, at three resolutions."""

from itertools import pairwise, starmap
from typing import Any

from bidshade.core.statistics import Estimate
from bidshade.service.reporting.arm_metrics import ticks_to_money
from bidshade.service.reporting.experiment import HoldoutExperiment
from bidshade.service.storage.summary import HistoryPoint, LearnerSummary, sum_aggregates

_RESOLUTIONS_SECONDS = (10, 600, 14_400)
_MAX_POINT_COUNT = 187  # per resolution: about 31 minutes, 31 hours and 31 days


def record_history_point(summary: LearnerSummary, experiment: HoldoutExperiment, now: float) -> None:
    """Append the current totals to each series in `summary.history` that has no point in the interval of `now`."""
    total = sum_aggregates(experiment.all_time_sums.values())
    if not total.auction_count:
        return
    comparison = experiment.compare_with_holdout(experiment.all_time_sums, experiment.policy_arms)
    margin = Estimate(comparison.z_score * comparison.saving.standard_error).mean_or_none
    point = HistoryPoint(
        now,
        total.known_count,
        total.win_count,
        total.spend,
        comparison.saving.mean_or_none if comparison else None,
        margin,
    )
    for step in _RESOLUTIONS_SECONDS:
        # The clock may have stepped backward.
        points = [entry for entry in summary.history.get(step, ()) if entry.time < now]
        if not points or now // step > points[-1].time // step:
            points.append(point)
        summary.history[step] = points[-_MAX_POINT_COUNT:]


def history_to_json(summary: LearnerSummary, tick: float) -> dict[str, Any]:
    """Return each resolution's points. Spend per hour and win rate cover one interval; the saving is cumulative."""

    def point_to_json(previous: HistoryPoint, point: HistoryPoint) -> dict[str, Any]:
        auction_count = point.auction_count - previous.auction_count
        return {
            "time": point.time,
            "spend_per_hour": ticks_to_money(point.spend - previous.spend, tick) * 3_600 / (point.time - previous.time),
            "win_rate": min(max((point.win_count - previous.win_count) / auction_count, 0.0), 1.0)
            if auction_count > 0
            else None,
            "saving": point.saving and ticks_to_money(point.saving, tick),
            "margin": point.margin and ticks_to_money(point.margin, tick),
        }

    return {
        str(step): [*starmap(point_to_json, pairwise(summary.history.get(step, ())))] for step in _RESOLUTIONS_SECONDS
    }
