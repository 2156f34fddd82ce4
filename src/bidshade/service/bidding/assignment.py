"""Random assignment of auctions to experiment arms."""

from bisect import bisect
from collections.abc import Callable
from itertools import accumulate

from msgspec.structs import replace

from bidshade.budgeting.budget import normalize_campaign_name
from bidshade.core.errors import InputError
from bidshade.service.bidding.outbox import Outbox
from bidshade.service.bidding.rollout import RolloutSwitch
from bidshade.service.config import HOLDOUT_ARM, NOT_ROLLED_OUT_ARM, SHADOW_ARM, SHADOW_EXPLORED_ARM
from bidshade.service.ids import SerialAllocator
from bidshade.service.settings import ServiceSettings
from bidshade.service.storage.identity import ARMS
from bidshade.service.storage.records import TrafficSplit
from bidshade.service.storage.summary import LearnerSummary

_MAX_HALVING_COUNT = 10  # of the exploration fraction


class ArmAssigner:
    """Draws each auction's arm. `guarded_arms` has an entry for each arm that the guard has stopped.

    The holdout is drawn within the rolled-out traffic, so that changing the rollout's `share` biases no comparison.
    """

    def __init__(
        self, switch: RolloutSwitch, serials: SerialAllocator, outbox: Outbox, draw_uniform: Callable[[], float]
    ) -> None:
        self._rollout_switch, self._serials, self._outbox, self._draw_uniform = switch, serials, outbox, draw_uniform
        self._split = TrafficSplit(())
        self._caller_phase: int | None = None  # allocated on first use, because a process has only PHASE_COUNT phases
        self._are_caller_arms_random = False

    def update_split(self, settings: ServiceSettings, summary: LearnerSummary) -> None:
        """Recompute the traffic split from the arms, the rollout and `summary`. A changed split starts a new phase."""
        rollout = self._rollout = self._rollout_switch.current
        self._campaign_rules = {normalize_campaign_name(name): rule for name, rule in rollout.campaigns.items()}
        self._arm_names, self._holdout_fraction = [*settings.arms], settings.config.holdout
        self._cumulative_weights = [*accumulate(arm.weight for arm in settings.arms.values())]
        arm_ids = settings.name_registry.ids_by_name[ARMS]
        self.guarded_arms = {
            arm: entry[1]
            for arm in self._arm_names
            if rollout.guard and (entry := summary.guarded_arms.get(arm_ids[arm])) and entry[0] == rollout.trial
        }
        fractions = {HOLDOUT_ARM: self._holdout_fraction} | {
            name: (1 - self._holdout_fraction) * arm.weight / self._cumulative_weights[-1]
            for name, arm in settings.arms.items()
            if name not in self.guarded_arms
        }
        explore_fraction = rollout.explore
        for _ in range(_MAX_HALVING_COUNT):  # halving, unlike clamping, produces few distinct splits
            explore_fraction /= 1 + (explore_fraction > summary.max_explore_fraction)
        arm_fractions = tuple(sorted((arm_ids[arm], fraction) for arm, fraction in fractions.items()))
        split = TrafficSplit(arm_fractions, explore_fraction, rollout.explore_cost, rollout.guard, rollout.trial)
        if split != self._split or settings.config.caller_arms_are_random != self._are_caller_arms_random:
            self._split, self._caller_phase = split, None
            self._are_caller_arms_random = settings.config.caller_arms_are_random
            self._publish_split(self._serials.advance_phase(), split)

    def get_or_create_caller_phase(self) -> int:
        """Return the phase of the auctions whose arm the caller assigned.

        They form a separate stratum. The caller's fractions and traffic differ from those of the service's own
        assignment, so pooling the two would bias the comparison.
        """
        if self._caller_phase is None:
            self._caller_phase = self._serials.allocate_phase()
            split = replace(self._split, is_caller_assigned=True, is_randomized=self._are_caller_arms_random)
            self._publish_split(self._caller_phase, split)
        return self._caller_phase

    def _publish_split(self, phase: int, split: TrafficSplit) -> None:
        splits = {key: value for key, value in self._outbox.splits.items() if key != phase}
        self._outbox.splits = splits | {phase: split}  # the latest split must be the last entry

    def validate_requested_arm(self, arm: str | None) -> None:
        """Raise InputError unless `arm` is None, the holdout or a configured arm."""
        if arm is not None and arm != HOLDOUT_ARM and arm not in self._arm_names:
            raise InputError(f"arm must be one of {', '.join([*self._arm_names, HOLDOUT_ARM])}, got {arm!r:.100}")

    def get_rollout_rule(self, exchange: str, campaign: str | None) -> tuple[str, float]:
        """Return the rollout mode and fraction. A campaign's rule overrides its exchange's, but `off` overrides all."""
        rollout = self._rollout
        mode, fraction = rollout.mode, rollout.share
        if rollout.exchanges or self._campaign_rules:
            for rule in rollout.exchanges.get(exchange), self._campaign_rules.get(normalize_campaign_name(campaign)):
                if rule:
                    mode = mode if mode == "off" else rule.mode or mode
                    fraction = fraction if rule.share is None else rule.share
        return mode, fraction

    def draw_arm(self, mode: str, fraction: float, requested_arm: str | None = None) -> str:
        """Draw a policy arm or a reserved arm for an auction with this rollout mode and fraction.

        `requested_arm` replaces only the draw among the arms and the holdout. The rollout and the guard still apply.
        """
        if mode == "off" or (fraction < 1 and self._draw_uniform() >= fraction):
            return NOT_ROLLED_OUT_ARM
        if mode == "shadow":
            if requested_arm == HOLDOUT_ARM:  # no arm is shading, so there is nothing to compare a holdout with
                return NOT_ROLLED_OUT_ARM
            probability = self._split.explore_fraction
            return SHADOW_EXPLORED_ARM if probability and self._draw_uniform() < probability else SHADOW_ARM
        if requested_arm:
            return NOT_ROLLED_OUT_ARM if requested_arm in self.guarded_arms else requested_arm
        if self._draw_uniform() < self._holdout_fraction:
            return HOLDOUT_ARM
        return NOT_ROLLED_OUT_ARM if (arm := self.draw_policy_arm()) in self.guarded_arms else arm

    def draw_policy_arm(self) -> str:
        """Draw one of the configured arms, in proportion to its weight."""
        return self._arm_names[bisect(self._cumulative_weights, self._draw_uniform() * self._cumulative_weights[-1])]

    def get_exploration_probability(self, mode: str, fraction: float) -> float:
        return self._split.explore_fraction * fraction if mode == "shadow" else 0.0


def get_strictness_key(rule: tuple[str, float]) -> tuple[int, float]:
    """Return a sort key for a (mode, fraction) rule. The strictest rule has the lowest key."""
    return ("off", "shadow", "shade").index(rule[0]), rule[1]
