"""Prometheus metrics. Label values are bounded: arms, configured exchanges, budgeted campaigns and fixed reasons."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.exposition import generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from bidshade.budgeting.status import SPEND_KINDS
from bidshade.feedback.delays import DELAY_CLASS_BOUNDS
from bidshade.service.failures import SHARED_STORE_COMPONENT, STORAGE_COMPONENT
from bidshade.service.reporting.problems import REMEDIES
from bidshade.service.reporting.request_metrics import LATENCY_BOUNDS_SECONDS, RequestMetrics
from bidshade.service.storage.summary import OTHER_EXCHANGES

_LATENCY_PATH_PREFIXES = ("/v1/bid", "/v1/openrtb", "/v1/feedback", "/v1/route", "/v1/notice/")
_SPEND_TOLERANCE = 1e-9  # money; a smaller remainder is rounding error


class PrometheusCollector:
    """A collector for one scrape.

    `stats` is the body of /v1/stats, `exchanges` has the names of the configured exchanges, and `health` has the name
    and health record of each exchange seen.
    """

    def __init__(
        self,
        stats: Mapping[str, Any],
        exchanges: Collection[str],
        health: Sequence[tuple[str, Any]],
        requests: RequestMetrics,
    ) -> None:
        self._stats, self._configured_exchanges, self._request_metrics = stats, exchanges, requests
        self._exchange_health = health

    def render_text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        stats, process = self._stats, self._stats["process"]
        arms, budgets = stats["arms"], stats["budgets"]
        for name in ("auctions", "bids", "wins", "spend", "value", "clicks", "conversions"):
            yield _create_counter(name, f"The {name} of all processes together.", "arm", arms, name)
        yield _create_gauge("surplus", "Value minus price paid.", "arm", arms, "surplus")
        for name, description, label in (
            ("learned", "Outcomes used for training.", "arm"),
            ("passed_through", "Bids left unshaded.", "reason"),
            ("notices_refused", "Rejected notices or notice prices.", "reason"),
            ("no_bids", "Bids withheld.", "reason"),
        ):
            yield _create_counter(name, description, label, stats[name])
        frozen_counts: Counter[str] = Counter()
        for health in stats["exchanges"]:
            frozen_counts[self._get_exchange_label(health["exchange"])] += health["frozen"]
        yield _create_gauge("feedback_frozen", "Exchanges with a feedback outage.", "exchange", frozen_counts)
        for field in ("limit", "spent", "held", "planned", "carried_over"):
            yield _create_gauge(f"budget_{field}", f"Money {field} in this period.", "campaign", budgets, field)
        description = "Whether bids without a notice are being charged as presumed wins."
        yield _create_gauge("budget_wins_unreported", description, "campaign", budgets, "wins_unreported")
        yield GaugeMetricFamily("bidshade_pending_bids", "Bids waiting for their timeout.", stats["pending"])
        yield CounterMetricFamily("bidshade_evicted_bids", "Pending bids evicted at max_pending.", stats["evicted"])
        yield CounterMetricFamily("bidshade_dropped_events", "Events that could not be stored.", stats["dropped"])
        yield GaugeMetricFamily("bidshade_is_learner", "Whether this process is the leader.", process["is_learner"])
        is_failing = bool({STORAGE_COMPONENT, SHARED_STORE_COMPONENT} & process["trouble"].keys())
        yield GaugeMetricFamily("bidshade_storage_failing", "Whether this process cannot write state.", is_failing)
        yield GaugeMetricFamily("bidshade_spooled_bytes", "Events waiting on this disk.", process["spooled_bytes"])
        requests = CounterMetricFamily("bidshade_requests", "This process's requests.", labels=["path", "status"])
        for (path, status), count in self._request_metrics.status_counts.items():
            requests.add_metric([path, str(status)], count)
        yield requests
        yield from self._collect_budget_details()
        yield from self._collect_alert_metrics()
        yield from self._collect_histograms()

    def _get_exchange_label(self, exchange: str) -> str:
        return exchange if exchange in self._configured_exchanges else OTHER_EXCHANGES

    def _collect_budget_details(self) -> Iterator[Metric]:
        spend = GaugeMetricFamily(
            "bidshade_budget_spend", "Spend in this period.", labels=["campaign", "exchange", "kind"]
        )
        description = "1 for the reason that bids are declined or lowered."
        held_back = GaugeMetricFamily("bidshade_budget_held_back", description, labels=["campaign", "reason"])
        for campaign, budget in self._stats["budgets"].items():
            for kind in SPEND_KINDS:
                amounts = {name: exchange[kind] for name, exchange in budget["exchanges"].items()}
                if (unattributed := budget[kind] - sum(amounts.values())) > _SPEND_TOLERANCE:
                    amounts[OTHER_EXCHANGES] = amounts.get(OTHER_EXCHANGES, 0.0) + unattributed
                for name, amount in amounts.items():
                    spend.add_metric([campaign, name, kind], amount)
            if budget["held_back"]:
                held_back.add_metric([campaign, budget["held_back"]], 1)
        yield from (spend, held_back)

    def _collect_alert_metrics(self) -> Iterator[Metric]:
        stats = self._stats
        problem_counts = dict.fromkeys(REMEDIES, 0) | Counter(problem.kind for problem in stats["problems"])
        yield _create_gauge("problems", "Active problems, as listed by /healthz.", "kind", problem_counts)
        for name, title in (("bids", "Bids"), ("expected_wins", "Predicted wins"), ("wins", "Actual wins")):
            yield _create_counter(f"sampled_{name}", f"{title} in a sample of bids.", "arm", stats["predictions"], name)
        pace = {
            campaign: (budget["spent"] + budget["held"]) / budget["planned"]
            for campaign, budget in stats["budgets"].items()
            if 0 < budget["planned"] < math.inf
        }
        yield _create_gauge("budget_pace", "Spent plus held money, divided by the plan.", "campaign", pace)
        if saving := stats["saving"]:
            bounds = dict(zip(("low", "high"), saving["intervals"]["total"] or (), strict=False))
            description = "The saving against the holdout, with its confidence interval."
            yield _create_gauge("saving", description, "figure", {"total": saving["total"], **bounds})

    def _collect_histograms(self) -> Iterator[Metric]:
        latency = HistogramMetricFamily("bidshade_request_seconds", "From headers to response.", labels=["path"])
        for path, histogram in self._request_metrics.latencies.items():
            if path.startswith(_LATENCY_PATH_PREFIXES):
                buckets = _accumulate_buckets(LATENCY_BOUNDS_SECONDS, histogram.bucket_counts)
                latency.add_metric([path], buckets, histogram.total_seconds)
        delay = HistogramMetricFamily("bidshade_notice_delay_seconds", "From a bid to its win.", labels=["exchange"])
        groups = defaultdict(list)
        for name, health in self._exchange_health:
            groups[self._get_exchange_label(name)].append(health)
        bounds = [round(seconds + 1) for seconds in DELAY_CLASS_BOUNDS]  # bid times have 1 s resolution
        for name, group in groups.items():
            counts = np.sum([health.delay_counts for health in group], axis=0).tolist()
            total_seconds = max(sum(health.delay_sum for health in group), 0.0)
            delay.add_metric([name], _accumulate_buckets(bounds, [*counts, 0]), total_seconds)
        yield from (latency, delay)


def _accumulate_buckets(bounds: Sequence[float], counts: Sequence[int]) -> list[tuple[str, float]]:
    """Return cumulative (upper bound, count) buckets. Of equal bounds, only the last is retained."""
    return [*dict(zip([*map(str, bounds), "+Inf"], accumulate(counts), strict=True)).items()]


def _create_family(
    family_class: Any, name: str, description: str, label: str, values: Mapping[str, Any], field: str = ""
) -> Metric:
    """Create one sample for each item of `values`. With a `field`, the sample is that entry of the item's value."""
    family = family_class(f"bidshade_{name}", description, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value[field] if field else value)
    return family


_create_counter = partial(_create_family, CounterMetricFamily)
_create_gauge = partial(_create_family, GaugeMetricFamily)
