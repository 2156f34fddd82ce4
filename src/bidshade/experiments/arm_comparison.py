"""Stratified comparison of treatment arms with control arms, on randomly assigned auctions.

Within a stratum, the control's mean estimates what the treatment's auctions would have earned under the control.
Summing over strata keeps differences between them (arms, weights, market prices) from being counted as an effect.
"""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from bidshade.core.statistics import MIN_SAMPLE_SIZE, Estimate, compute_anytime_z, divide_or_nan

BETTER, WORSE = "better", "worse"
DEFAULT_ALPHA = 0.05
_MIN_STRATUM_AUCTION_COUNT = 10  # for the treatment and for the control
# With fewer wins a group's sample variance may be far too low, so the pooled variance is its lower bound.
_STABLE_VARIANCE_WIN_COUNT = 300
_MAX_FORECAST_SECONDS = 365 * 86_400
_FORECAST_ITERATION_COUNT = 4  # the z-score grows logarithmically, so the fixed point converges quickly


class OutcomeSums(NamedTuple):
    """Sums over one arm's auctions in one stratum. All prices share one unit; `*_squared` is a sum of squares."""

    auction_count: int = 0
    known_count: int = 0  # auctions whose result is known
    win_count: int = 0
    recorded_win_count: int = 0  # wins whose spend is recorded; the remaining fields sum over these
    price: float = 0.0
    price_squared: float = 0.0
    spend: float = 0.0  # the price paid times the quantity of impressions
    spend_squared: float = 0.0
    surplus: float = 0.0
    surplus_squared: float = 0.0
    value_squared: float = 0.0


# For a ratio y / x, returns the sums of y, x, y * y, y * x and x * x.
_MomentGetter = Callable[[OutcomeSums], tuple[float, ...]]
_RATIO_MOMENTS: dict[str, _MomentGetter] = {
    "wins": lambda sums: (sums.win_count, sums.known_count, sums.win_count, sums.win_count, sums.known_count),
    "cpm": lambda sums: (sums.price, sums.recorded_win_count, sums.price_squared, sums.price, sums.recorded_win_count),
    "spend": lambda sums: (sums.spend, sums.known_count, sums.spend_squared, sums.spend, sums.known_count),
    "value_for_spend": lambda sums: (
        sums.spend + sums.surplus, sums.spend, sums.value_squared,
        (sums.value_squared + sums.spend_squared - sums.surplus_squared) / 2, sums.spend_squared,
    ),
}  # fmt: skip


class ArmComparison:
    """The effect of the treatment arms relative to the control arms. It is false if no stratum is large enough.

    Parameters
    ----------
    sums
        The sums of each (stratum, arm).
    treatment_arms, control_arms
        Disjoint sets of arms. Other arms are ignored.
    alpha
        The probability that the saving's confidence interval ever excludes the true saving, however often it is read.
    """

    def __init__(
        self,
        sums: Mapping[tuple[int, int], OutcomeSums],
        treatment_arms: Container[int],
        control_arms: Container[int],
        alpha: float = DEFAULT_ALPHA,
    ) -> None:
        groups: dict[int, tuple[list[OutcomeSums], list[OutcomeSums]]] = {}
        for (stratum, arm), arm_sums in sums.items():
            if arm in treatment_arms or arm in control_arms:
                groups.setdefault(stratum, ([], []))[arm in control_arms].append(arm_sums)
        pairs = {stratum: [*map(_add_sums, group)] for stratum, group in groups.items()}
        self.strata = [
            stratum
            for stratum, pair in pairs.items()
            if min(group.known_count for group in pair) >= _MIN_STRATUM_AUCTION_COUNT
        ]
        self._pairs, self._alpha = [pairs[stratum] for stratum in self.strata], alpha
        self.treatment, self.control = (_add_sums(pair[index] for pair in self._pairs) for index in (0, 1))
        self.excluded_count = sum(pair[0].auction_count for pair in pairs.values()) - self.treatment.known_count
        self._sample_size = min(self.treatment.known_count, self.control.known_count)
        self.z_score = compute_anytime_z(self._sample_size, alpha)
        self.saving = self._estimate_surplus_gain(self._pairs)

    def __bool__(self) -> bool:
        return bool(self._pairs)

    @property
    def verdict(self) -> str | None:
        """BETTER or WORSE if the saving's confidence interval excludes 0, otherwise None."""
        low, high = self.saving.get_interval(self.z_score) or (0, 0)
        return BETTER if low > 0 else WORSE if high < 0 else None

    def estimate_seconds_to_verdict(self, elapsed_seconds: float) -> float | None:
        """Estimate the further seconds until a verdict, or None if that is over a year.

        This assumes that the measured saving is the true one, and that traffic stays as it was in `elapsed_seconds`.
        """
        if self.verdict:
            return 0.0
        relative_error, growth = divide_or_nan(self.saving.standard_error, self.saving.mean), 1.0
        for _ in range(_FORECAST_ITERATION_COUNT):
            growth = (compute_anytime_z(self._sample_size * growth, self._alpha) * relative_error) ** 2
        seconds = max(growth - 1, 0) * elapsed_seconds
        return seconds if seconds < _MAX_FORECAST_SECONDS else None

    def estimate_control_cost(self) -> Estimate:
        """Return the surplus that the control's auctions would have gained under the treatment."""
        gain = self._estimate_surplus_gain(pair[::-1] for pair in self._pairs)
        return Estimate(-gain.mean, gain.standard_error)

    def estimate_changes(self) -> dict[str, Estimate]:
        """Return treatment / control - 1 for win rate, mean price, spend per auction, and value per unit of spend."""
        return {name: self._estimate_change(get_moments) for name, get_moments in _RATIO_MOMENTS.items()}

    def _estimate_surplus_gain(self, pairs: Iterable[Sequence[OutcomeSums]]) -> Estimate:
        """Estimate the surplus of each `target` group, minus what its auctions would have earned in `reference`."""
        total = variance = 0.0
        for target, reference in pairs:
            total += target.surplus - reference.surplus * target.known_count / reference.known_count
            pooled_variance = _compute_surplus_variance(_add_sums((target, reference)))
            for group in (target, reference):
                win_count = max(group.recorded_win_count, _STABLE_VARIANCE_WIN_COUNT)
                min_variance = pooled_variance * _STABLE_VARIANCE_WIN_COUNT / win_count
                group_variance = max(_compute_surplus_variance(group), min_variance)
                variance += group_variance * target.known_count**2 / group.known_count
        sample_size = min(self._sample_size, self.treatment.recorded_win_count + self.control.recorded_win_count)
        return Estimate(total, math.sqrt(variance) if sample_size >= MIN_SAMPLE_SIZE else math.nan)

    def _estimate_change(self, get_moments: _MomentGetter) -> Estimate:
        """Estimate a ratio's relative change, with each control stratum reweighted to the treatment's auction count."""
        treatment = _estimate_ratio([(1.0, get_moments(first)) for first, _ in self._pairs])
        control = _estimate_ratio(
            [(first.known_count / second.known_count, get_moments(second)) for first, second in self._pairs]
        )
        ratio = divide_or_nan(treatment.mean, control.mean)
        standard_error = divide_or_nan(
            math.hypot(treatment.standard_error, ratio * control.standard_error), control.mean
        )
        win_count = min(self.treatment.recorded_win_count, self.control.recorded_win_count)
        return Estimate(ratio - 1, standard_error if win_count >= MIN_SAMPLE_SIZE else math.nan)


def _add_sums(addends: Iterable[OutcomeSums]) -> OutcomeSums:
    return OutcomeSums(*map(sum, zip(*addends, strict=True)))


def _compute_surplus_variance(sums: OutcomeSums) -> float:
    count = sums.known_count
    return max(sums.surplus_squared - sums.surplus * sums.surplus / count, 0.0) / (count - 1)


def _estimate_ratio(strata: Sequence[tuple[float, tuple[float, ...]]]) -> Estimate:
    """Estimate y / x by the delta method. Each stratum is a weight and the result of a `_MomentGetter`."""
    numerator, denominator = (sum(weight * sums[index] for weight, sums in strata) for index in (0, 1))
    ratio = divide_or_nan(numerator, denominator)
    squares = sum(weight**2 * (yy - 2 * ratio * yx + ratio**2 * xx) for weight, (_, _, yy, yx, xx) in strata)
    return Estimate(ratio, divide_or_nan(math.sqrt(max(squares, 0.0)), denominator))
