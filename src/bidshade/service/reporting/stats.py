"""The body of /v1/stats: overall results, and results by day, exchange, campaign and placement."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

from bidshade.budgeting.budget import normalize_campaign_name
from bidshade.core.timestamps import SECONDS_PER_DAY
from bidshade.experiments.arm_comparison import ArmComparison
from bidshade.service.config import HOLDOUT_ARM
from bidshade.service.reporting.arm_metrics import compute_arm_metrics, compute_totals
from bidshade.service.reporting.experiment import HoldoutExperiment
from bidshade.service.reporting.problems import OUTAGE_STATUSES, has_feedback_outage, is_recent
from bidshade.service.reporting.segments import (
    count_auctions_by_segment,
    get_segment_sums,
    group_sums_by_segment,
    list_busiest_placements,
    merge_arm_sums,
)
from bidshade.service.settings import ServiceSettings
from bidshade.service.storage.identity import ARMS, CAMPAIGNS
from bidshade.service.storage.summary import (
    ARM_MASK,
    CAMPAIGN_SEGMENT,
    DAY_SEGMENT,
    EXCHANGE_SEGMENT,
    FEEDBACK_OK,
    FEEDBACK_STATUSES,
    PLACEMENT_SEGMENT,
    UNBUDGETED_SEGMENT,
    AggregatesByKey,
    AuctionAggregates,
    LearnerSummary,
    sum_aggregates,
)

_MAX_DAY_COUNT = 60


class SegmentQuery(NamedTuple):
    """How many of the busiest placements and campaigns to report, and a substring that their names must contain."""

    placement_count: int
    campaign_count: int
    search_text: str


class StatsBuilder:
    """Builds the fields of /v1/stats that come from a `LearnerSummary`."""

    def __init__(self, settings: ServiceSettings, summary: LearnerSummary) -> None:
        self._settings, self._summary = settings, summary
        self._experiment = HoldoutExperiment(settings, summary.results)

    def compute_overall_stats(self) -> dict[str, Any]:
        """Return the totals, the experiment's results, and each exchange's feedback health."""
        settings, summary, experiment = self._settings, self._summary, self._experiment
        counts: defaultdict[str, dict[str, int]] = defaultdict(dict)
        for name, count in summary.event_counts.items():
            group, _, reason = name.partition(":")
            if reason:
                counts[group][reason] = count
        registry = settings.name_registry
        empty_sums = {registry.ids_by_name[ARMS][arm]: AuctionAggregates() for arm in (*settings.arms, HOLDOUT_ARM)}
        return {
            **compute_totals(sum_aggregates(experiment.all_time_sums.values()), settings.tick),
            **experiment.to_json(),
            "pending": summary.pending_count,
            "predictions": {
                registry.names_by_id[ARMS][arm]: {"bids": count, "expected_wins": expected, "wins": wins}
                for arm, (count, expected, wins) in summary.predictions.items()
            },
            "evicted": summary.event_counts.get("evicted", 0),
            "dropped": summary.event_counts.get("dropped", 0),
            "currency": settings.config.currency,
            "arms": self._arms_to_json(empty_sums | experiment.all_time_sums, experiment.verdict_to_json),
            "exchanges": [
                _exchange_health_to_json(name, health, delay, summary)
                for (name, health), delay in zip(summary.get_exchange_health(), summary.get_max_delays(), strict=True)
                if health.bid_count
            ],
            "passed_through": counts["passed"],
            "notices_refused": counts["notice"],
            "no_bids": counts["no_bid"],
        }

    async def add_segments(self, stats: dict[str, Any], query: SegmentQuery) -> None:
        """Add results by day, campaign, placement and exchange to `stats`, a result of `compute_overall_stats`."""

        async def build_entry(sums: AggregatesByKey) -> dict[str, Any]:
            await asyncio.sleep(0)  # lets the event loop serve bids between segments
            saving = experiment.comparison_to_json(experiment.compare_with_holdout(sums, experiment.policy_arms))
            return {"arms": self._arms_to_json(sums, experiment.comparison_to_json), "saving": saving}

        results, experiment = self._summary.results, self._experiment
        stats["days"] = [
            {"day": f"{datetime.fromtimestamp(day * SECONDS_PER_DAY, UTC):%Y-%m-%d}", **await build_entry(sums)}
            for day, sums in sorted(group_sums_by_segment(results, DAY_SEGMENT).items())[-_MAX_DAY_COUNT:]
        ]
        stats["campaigns"] = {
            name: await build_entry(merge_arm_sums(get_segment_sums(results, *segment) for segment in segments))
            for name, segments in self._list_campaign_segments(query.search_text)[: query.campaign_count]
        }
        stats["placements"] = [
            {"placement": sample.name, **await build_entry(get_segment_sums(results, PLACEMENT_SEGMENT, crc))}
            for crc, sample in list_busiest_placements(results, query.search_text)[: query.placement_count]
        ]
        for exchange in stats["exchanges"]:
            exchange_index = self._summary.exchanges.index(exchange["exchange"]) + 1
            exchange |= await build_entry(get_segment_sums(results, EXCHANGE_SEGMENT, exchange_index))

    def _list_campaign_segments(self, search: str) -> list[tuple[str, list[tuple[int, int]]]]:
        """Return each matching campaign's name and (kind, number) segments, by descending auction count.

        A campaign that was given a budget after it started has one segment from before and one from after.
        """
        results, names = self._summary.results, self._settings.name_registry.names_by_id[CAMPAIGNS]
        campaigns: dict[str, tuple[str, list[tuple[int, int]]]] = {}
        totals: Counter[str] = Counter()
        for kind in (CAMPAIGN_SEGMENT, UNBUDGETED_SEGMENT):
            for number, auction_count in count_auctions_by_segment(results, kind).items():
                if kind == CAMPAIGN_SEGMENT:
                    name = names.get(number, f"campaign {number}")
                else:
                    name = results.unbudgeted_campaigns[number - 1]
                campaigns.setdefault(key := normalize_campaign_name(name), (name, []))[1].append((kind, number))
                totals[key] += auction_count
        substring = normalize_campaign_name(search)
        return [campaigns[key] for key, _ in totals.most_common() if substring in key]

    def _arms_to_json(self, sums: AggregatesByKey, serialize: Callable[[ArmComparison], Any]) -> dict[str, Any]:
        experiment, names = self._experiment, self._settings.name_registry.names_by_id[ARMS]
        arms = {}
        for arm, total in sorted(merge_arm_sums([sums], ARM_MASK).items(), reverse=True):
            saving = serialize(experiment.compare_with_holdout(sums, {arm})) if arm in experiment.policy_arms else None
            arms[names.get(arm, f"arm {arm}")] = compute_arm_metrics(total, self._settings.tick) | {"saving": saving}
        return arms


def _exchange_health_to_json(exchange: str, health: Any, max_delay: float, summary: LearnerSummary) -> dict[str, Any]:
    frozen = has_feedback_outage(health)
    return {
        "exchange": exchange,
        "bids": int(health.bid_count),
        "notices": int(health.notice_count),
        "late_wins": int(health.late_win_count),
        "unlearned": int(health.unlearned_count),
        "status": FEEDBACK_STATUSES[FEEDBACK_OK if health.status in OUTAGE_STATUSES and not frozen else health.status],
        "frozen": frozen,
        "wins_expiring": is_recent(health.last_expired_time, summary),
        "longest_delay": max_delay,
    }
