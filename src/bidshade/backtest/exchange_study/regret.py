"""Quality and cost regret of routing policies, as section 3.2 of Xiang's paper defines them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, product

import numpy as np

from bidshade.backtest.exchange_study.exchange_table import ExchangeTable, find_target_exchange
from bidshade.backtest.exchange_study.simulation import RoutingJob, simulate_routing
from bidshade.backtest.replay.workers import MapFunction
from bidshade.core.errors import InputError
from bidshade.core.rng import create_random_state
from bidshade.core.spec import parse_spec
from bidshade.core.validation import validate_integer, validate_number
from bidshade.routing.arm_statistics import FloatArray
from bidshade.routing.policies.registry import ROUTING_POLICIES

_CHECKPOINT_COUNT = 100


@dataclass(frozen=True)
class RegretCurve:
    """Cumulative regret at each checkpoint: its mean and standard deviation over the runs."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]


@dataclass(frozen=True)
class RoutingPolicyResult:
    """One policy's results at one alpha, as means over the runs.

    Quality regret is in clicks; cost regret and spend are in currency units. `checkpoints` are round counts.
    `shares` holds each exchange's fraction of the rounds between consecutive checkpoints.
    `impressions` is less than the round count only if a budget is exhausted.
    """

    policy: str
    alpha: float
    quality_regret: float
    cost_regret: float
    impressions: float
    expected_clicks: float
    spend: float
    checkpoints: tuple[int, ...]
    quality: RegretCurve
    cost: RegretCurve
    shares: dict[str, tuple[float, ...]]


def measure_regret(
    table: ExchangeTable,
    policies: Sequence[str],
    alphas: Sequence[float],
    rounds: int,
    runs: int,
    seed: int = 0,
    mapper: MapFunction = map,
) -> tuple[RoutingPolicyResult, ...]:
    """Return one result per policy and, within it, per alpha. Run k has the same seed in all of them."""
    rounds, runs = validate_integer(rounds, "rounds", 1, 1e15), validate_integer(runs, "runs", 1, 1e15)
    if isinstance(policies, str) or not len(policies) or not len(alphas):
        raise InputError(f"expected a non-empty list of policies and of alphas, got {policies!r} and {alphas!r}")
    for alpha in alphas:
        validate_number(alpha, "alpha", 0, 1)
    specs = {policy: _fill_policy_defaults(policy, table, rounds) for policy in policies}
    seeds = np.random.SeedSequence(create_random_state(seed)).generate_state(runs, np.uint64).tolist()
    checkpoints = tuple(sorted({-(-rounds * step // _CHECKPOINT_COUNT) for step in range(1, _CHECKPOINT_COUNT + 1)}))
    cases = list(product(policies, alphas))
    jobs = [
        RoutingJob(table.ctr, table.cpm, specs[policy], alpha, checkpoints, run_seed)
        for (policy, alpha), run_seed in product(cases, seeds)
    ]
    run_counts = iter(mapper(simulate_routing, jobs))
    return tuple(
        _summarise_runs(table, policy, alpha, checkpoints, np.array(list(islice(run_counts, runs))))
        for policy, alpha in cases
    )


def _fill_policy_defaults(spec: str, table: ExchangeTable, rounds: int) -> str:
    """Return `spec` with `horizon`, `top_price` and `budget` set for this study, unless it already sets them."""
    policy, _ = parse_spec(spec, ROUTING_POLICIES)
    defaults = {
        "horizon": max(rounds, 2),
        "top_price": max(table.cpm) or 1.0,
        "budget": rounds * sum(table.cpm) / len(table.cpm) / 1000 or 1.0,
    }
    name, _, arguments = spec.lower().partition(":")
    extra_arguments = [
        f"{key}={value}" for key, value in defaults.items() if key in policy.parameters and key not in arguments
    ]
    return f"{name}:{','.join([arguments, *extra_arguments])}"


def _summarise_runs(
    table: ExchangeTable, policy: str, alpha: float, checkpoints: tuple[int, ...], counts: FloatArray
) -> RoutingPolicyResult:
    """Compute regrets from `counts`, the cumulative impressions indexed by run, checkpoint and exchange."""
    ctr, price = np.array(table.ctr), np.array(table.cpm) / 1000
    quality = _compute_regret_curve(counts @ np.maximum((1 - alpha) * ctr.max() - ctr, 0))
    cost = _compute_regret_curve(counts @ np.maximum(price - price[find_target_exchange(ctr, price, alpha)], 0))
    mean_counts = counts.mean(axis=0)
    fractions = np.diff(mean_counts, axis=0, prepend=0).T / np.diff(checkpoints, prepend=0)
    return RoutingPolicyResult(
        policy=policy,
        alpha=alpha,
        quality_regret=quality.mean[-1],
        cost_regret=cost.mean[-1],
        impressions=float(mean_counts[-1].sum()),
        expected_clicks=float(mean_counts[-1] @ ctr),
        spend=float(mean_counts[-1] @ price),
        checkpoints=checkpoints,
        quality=quality,
        cost=cost,
        shares=dict(zip(table.names, map(tuple, fractions.tolist()), strict=True)),
    )


def _compute_regret_curve(regret_by_run: FloatArray) -> RegretCurve:
    deviation = regret_by_run.std(axis=0, ddof=min(len(regret_by_run) - 1, 1))
    return RegretCurve(tuple(regret_by_run.mean(axis=0).tolist()), tuple(deviation.tolist()))
