"""Request counts and latencies of this process."""

from bisect import bisect_left
from collections import Counter, defaultdict

LATENCY_BOUNDS_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5)


class LatencyHistogram:
    """A lock-free histogram. That of prometheus_client takes a lock and about 1 µs for each observation."""

    def __init__(self) -> None:
        self.bucket_counts, self.total_seconds = [0] * (len(LATENCY_BOUNDS_SECONDS) + 1), 0.0

    def add(self, seconds: float) -> None:
        self.bucket_counts[bisect_left(LATENCY_BOUNDS_SECONDS, seconds)] += 1
        self.total_seconds += seconds


class RequestMetrics:
    """Request counts by (path, status), and latency histograms by path."""

    def __init__(self) -> None:
        self.status_counts: Counter[tuple[str, int]] = Counter()
        self.latencies: defaultdict[str, LatencyHistogram] = defaultdict(LatencyHistogram)
