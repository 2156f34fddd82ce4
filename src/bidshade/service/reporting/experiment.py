"""Results of the live experiment: the saving against the holdout, differences between arms, and exploration cost."""

from collections.abc import Container
from itertools import combinations
from operator import attrgetter
from typing import Any

from bidshade.core.statistics import divide_or_nan
from bidshade.core.timestamps import SECONDS_PER_DAY
from bidshade.experiments.arm_comparison import DEFAULT_ALPHA, ArmComparison, OutcomeSums
from bidshade.experiments.savings import compute_corrected_alpha, saving_to_json
from bidshade.service.config import HOLDOUT_ARM, RESERVED_ARMS, SHADOW_ARM, SHADOW_EXPLORED_ARM
from bidshade.service.reporting.segments import merge_daily_sums
from bidshade.service.settings import ServiceSettings
from bidshade.service.storage.identity import ARMS
from bidshade.service.storage.summary import ARM_MASK, SPLIT_SHIFT, AggregatesByKey, ServiceResults

_get_outcome_fields = attrgetter(*OutcomeSums._fields)


def compare_arms(
    arm_sums: AggregatesByKey,
    treatment_arms: Container[int],
    control_arms: Container[int],
    alpha: float = DEFAULT_ALPHA,
) -> ArmComparison:
    """Compare arms from the stored sums. A stratum is a key of `arm_sums` without its arm bits."""
    outcomes = {
        (key & ~ARM_MASK, arm): OutcomeSums(*_get_outcome_fields(sums))
        for key, sums in arm_sums.items()
        if (arm := key & ARM_MASK) in treatment_arms or arm in control_arms
    }
    return ArmComparison(outcomes, treatment_arms, control_arms, alpha)


class HoldoutExperiment:
    """Comparisons of the policy arms with the holdout and with each other, from the stored aggregates.

    `policy_arms` includes retired arms that have results. `alpha` is corrected for the number of comparisons.
    """

    def __init__(self, settings: ServiceSettings, results: ServiceResults) -> None:
        self._results, self._tick = results, settings.tick
        self._arm_numbers = settings.name_registry.ids_by_name[ARMS]
        self._arm_names = settings.name_registry.names_by_id[ARMS]
        self.holdout_arms = {self._arm_numbers[HOLDOUT_ARM]}
        self.all_time_sums = merge_daily_sums(results)
        splits = dict(enumerate((period.split for period in results.splits), start=1))
        self._caller_splits = {index for index, split in splits.items() if split.is_caller_assigned}
        self._nonrandom_splits = {index for index, split in splits.items() if not split.is_randomized}
        all_arms = {key & ARM_MASK for key in self.all_time_sums} | {self._arm_numbers[arm] for arm in settings.arms}
        self.policy_arms = all_arms - {self._arm_numbers[arm] for arm in RESERVED_ARMS}
        self.alpha = compute_corrected_alpha(len(self.policy_arms))

    def compare_with_holdout(self, sums: AggregatesByKey, arms: Container[int]) -> ArmComparison:
        return compare_arms(self._select_randomized(sums), arms, self.holdout_arms, self.alpha)

    def _select_randomized(self, sums: AggregatesByKey) -> AggregatesByKey:
        """Return `sums` without the auctions whose arms the caller assigned by a rule that may not be random."""
        excluded = self._nonrandom_splits
        return {key: row for key, row in sums.items() if key >> SPLIT_SHIFT not in excluded} if excluded else sums

    def _count_auctions(self, split_indices: Container[int]) -> int:
        return sum(row.auction_count for key, row in self.all_time_sums.items() if key >> SPLIT_SHIFT in split_indices)

    def comparison_to_json(self, comparison: ArmComparison) -> dict[str, Any] | None:
        """Return the `saving` object of the JSON API, or None for an empty comparison."""
        return saving_to_json(comparison, self._tick)

    def verdict_to_json(self, comparison: ArmComparison) -> dict[str, Any] | None:
        """Return the `saving` object with its verdict and period. `comparison` must be of `all_time_sums`."""
        if (saving := self.comparison_to_json(comparison)) is None:
            return None
        # A positive split is a 1-based index into `results.splits`. A negative one is a day: see `merge_daily_sums`.
        splits = {stratum >> SPLIT_SHIFT for stratum in comparison.strata}
        periods = [self._results.splits[split - 1] for split in splits if split > 0]
        spans = [(period.first_time, period.last_time + 1) for period in periods if period.holdout_count]
        spans += [(-day * SECONDS_PER_DAY, (1 - day) * SECONDS_PER_DAY) for day in splits if day < 0]
        current_bid_fraction = divide_or_nan(
            sum(period.current_bid_count for period in periods), sum(period.holdout_count for period in periods)
        )
        return saving | {
            "verdict": comparison.verdict,
            "seconds_to_verdict": comparison.estimate_seconds_to_verdict(sum(end - start for start, end in spans)),
            "from": min((start for start, _ in spans), default=None),
            "to": max((end for _, end in spans), default=None),
            "current_bid_share": current_bid_fraction if current_bid_fraction > 0 else 0.0,
        }

    def to_json(self) -> dict[str, Any]:
        """Return the `saving`, `arm_comparisons`, `caller_arms` and `exploring` fields of /v1/stats."""
        comparison = self.compare_with_holdout(self.all_time_sums, self.policy_arms)
        if saving := self.verdict_to_json(comparison):
            cost = comparison.estimate_control_cost().scale_by(self._tick / 1000)
            saving["holdout_cost"] = cost.mean_or_none
            saving["intervals"]["holdout_cost"] = cost.get_interval(comparison.z_score)
        sums = self._select_randomized(self.all_time_sums)
        pairs = [
            {"arm": self._arm_names[arm], "against": self._arm_names[other_arm], **verdict}
            for arm, other_arm in combinations(sorted(self.policy_arms), 2)
            if (verdict := self.verdict_to_json(compare_arms(sums, {arm}, {other_arm}, self.alpha)))
        ]
        return {
            "saving": saving,
            "arm_comparisons": pairs,
            "caller_arms": {
                "auctions": self._count_auctions(self._caller_splits),
                "not_compared": self._count_auctions(self._nonrandom_splits),
            },
            "exploring": self.comparison_to_json(self.compare_explored_bids()),
        }

    def compare_explored_bids(self) -> ArmComparison:
        """Compare the randomly perturbed bids of shadow mode with the unperturbed ones."""
        return compare_arms(
            self.all_time_sums, {self._arm_numbers[SHADOW_EXPLORED_ARM]}, {self._arm_numbers[SHADOW_ARM]}
        )
