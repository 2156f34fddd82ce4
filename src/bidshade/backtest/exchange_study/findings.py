"""Check whether the two findings in section 3.4 of Xiang's paper hold on a set of exchanges."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from bidshade.backtest.exchange_study.regret import RoutingPolicyResult


@dataclass(frozen=True)
class Finding:
    """A claim of the paper, whether the simulation reproduced it, and the supporting numbers as a sentence."""

    claim: str
    reproduced: bool
    evidence: str


def check_findings(results: Sequence[RoutingPolicyResult]) -> tuple[Finding, Finding]:
    """Check both findings. `results` must hold cs-ucb and cc-ucb, each at the same ascending alphas."""
    cs_ucb, cc_ucb = ([result for result in results if result.policy == name] for name in ("cs-ucb", "cc-ucb"))
    return _check_alpha_trend(cs_ucb, cc_ucb), _check_cascade_flattening(cs_ucb, cc_ucb)


def _check_alpha_trend(*policy_results: list[RoutingPolicyResult]) -> Finding:
    is_reproduced, evidence = True, []
    for results in policy_results:
        quality, cost = [result.quality_regret for result in results], [result.cost_regret for result in results]
        is_reproduced = is_reproduced and _is_increasing(quality) and _is_increasing(cost[::-1])
        evidence.append(
            f"{results[0].policy} has quality regret {_format_numbers(quality)} and cost regret {_format_numbers(cost)}"
        )
    return Finding(
        "As alpha rises, quality regret rises and cost regret falls, for both CS-UCB and CC-UCB.",
        is_reproduced,
        f"At alpha {_format_numbers(result.alpha for result in policy_results[0])}: {'; '.join(evidence)}.",
    )


def _check_cascade_flattening(cs_ucb: list[RoutingPolicyResult], cc_ucb: list[RoutingPolicyResult]) -> Finding:
    cs_regrets, cc_regrets = (
        [_compute_second_half_regret(result) for result in results] for results in (cs_ucb, cc_ucb)
    )
    return Finding(
        "CC-UCB's quality regret flattens out more than CS-UCB's.",
        cc_regrets != cs_regrets
        and all(cc_regret <= cs_regret for cc_regret, cs_regret in zip(cc_regrets, cs_regrets, strict=True)),
        f"At alpha {_format_numbers(result.alpha for result in cc_ucb)}, the second half of the rounds adds "
        f"quality regret {_format_numbers(cc_regrets)} for cc-ucb and {_format_numbers(cs_regrets)} for cs-ucb.",
    )


def _compute_second_half_regret(result: RoutingPolicyResult) -> float:
    """Return the quality regret incurred in the second half of the rounds."""
    curve = result.quality.mean
    return curve[-1] - curve[(len(curve) - 1) // 2]


def _is_increasing(numbers: list[float]) -> bool:
    return numbers[-1] > numbers[0] and all(earlier <= later for earlier, later in pairwise(numbers))


def _format_numbers(numbers: Iterable[float]) -> str:
    return ", ".join(f"{number:.3g}" for number in numbers)
