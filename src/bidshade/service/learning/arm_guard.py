"""Detection of arms that perform significantly worse than the holdout."""

import math
from collections.abc import Iterator
from operator import sub

from msgspec.structs import astuple

from bidshade.experiments.arm_comparison import WORSE
from bidshade.service.reporting.experiment import HoldoutExperiment, compare_arms
from bidshade.service.storage.summary import SPLIT_SHIFT, AggregatesByKey, AuctionAggregates, ServiceResults

_MIN_HOLDOUT_WIN_COUNT = 100  # a warm-up period for a new model, measured in the holdout's wins
_PEAK_ALPHA_DIVISOR = 100  # a window that starts at the peak is biased against the arm, so its test is stricter


class ArmGuard:
    """Tests each arm over its whole trial, and since its saving peaked, so that past gains cannot hide a regression."""

    def __init__(self) -> None:
        # (peak saving, aggregates at the peak) by (trial, arm id). Not checkpointed.
        self._saving_peaks: dict[tuple[int, int], tuple[float, AggregatesByKey]] = {}

    def find_worse_arms(self, experiment: HoldoutExperiment, results: ServiceResults, trial: int) -> Iterator[int]:
        """Yield the id of each arm that is worse than the holdout in either test."""
        split_indices = {
            index
            for index, period in enumerate(results.splits, start=1)
            if period.split.trial == trial and period.split.is_randomized
        }
        aggregates = {key: row for key, row in experiment.all_time_sums.items() if key >> SPLIT_SHIFT in split_indices}
        for arm in experiment.policy_arms:
            overall = experiment.compare_with_holdout(aggregates, {arm})
            peak_saving, peak_aggregates = self._saving_peaks.get((trial, arm), (-math.inf, aggregates))
            if overall.saving.mean > peak_saving:
                self._saving_peaks[trial, arm] = overall.saving.mean, aggregates
            deltas = {
                key: AuctionAggregates(*map(sub, astuple(row), astuple(peak_aggregates.get(key, AuctionAggregates()))))
                for key, row in aggregates.items()
            }
            recent = compare_arms(deltas, {arm}, experiment.holdout_arms, experiment.alpha / _PEAK_ALPHA_DIVISOR)
            if any(
                comparison.verdict == WORSE and comparison.control.recorded_win_count >= _MIN_HOLDOUT_WIN_COUNT
                for comparison in (overall, recent)
            ):
                yield arm
