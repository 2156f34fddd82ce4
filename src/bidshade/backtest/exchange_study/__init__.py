"""A study of exchange choice: routing regret, recommendations, and a replication of Xiang's paper."""

from collections.abc import Sequence
from dataclasses import dataclass

from bidshade.backtest.exchange_study.exchange_table import ExchangeTable
from bidshade.backtest.exchange_study.findings import Finding, check_findings
from bidshade.backtest.exchange_study.recommendation import Recommendation, recommend_exchange
from bidshade.backtest.exchange_study.regret import RoutingPolicyResult, measure_regret
from bidshade.backtest.replay.workers import MapFunction

DEFAULT_POLICIES = ("auto", "cs-ucb", "cc-ucb", "cs-ts")
DEFAULT_ALPHAS = (0.1, 0.3, 0.5)
PAPER_ROUND_COUNT, PAPER_RUN_COUNT = 10_000, 10


@dataclass(frozen=True)
class ExchangeStudy:
    """The result of `study_exchanges`.

    Attributes
    ----------
    table : ExchangeTable
        The exchanges that were studied.
    rounds, runs : int
        Impressions per simulation, and simulations per policy and alpha.
    results : tuple of RoutingPolicyResult
        One per policy and, within it, per alpha, in the order requested.
    recommendations : tuple of Recommendation
        One per alpha, in the order requested.
    paper : tuple of RoutingPolicyResult
        cs-ucb and cc-ucb at the paper's 10,000 rounds and 10 runs, which replicate its Figures 1 to 4.
    findings : tuple of Finding
        Whether the paper's two findings hold in `paper`.
    """

    table: ExchangeTable
    rounds: int
    runs: int
    results: tuple[RoutingPolicyResult, ...]
    recommendations: tuple[Recommendation, ...]
    paper: tuple[RoutingPolicyResult, ...]
    findings: tuple[Finding, ...]


def study_exchanges(
    table: ExchangeTable,
    policies: Sequence[str] = DEFAULT_POLICIES,
    alphas: Sequence[float] = DEFAULT_ALPHAS,
    rounds: int = 1_000_000,
    runs: int = 10,
    seed: int = 0,
    mapper: MapFunction = map,
) -> ExchangeStudy:
    """Simulate routing policies on a set of exchanges, and recommend an exchange for each alpha.

    Parameters
    ----------
    table : ExchangeTable
        Click-through rates and mean prices, as `load_exchanges` returns them.
    policies : sequence of str, default ("auto", "cs-ucb", "cc-ucb", "cs-ts")
        Routing policy specs.
    alphas : sequence of float, default (0.1, 0.3, 0.5)
        Fractions of the best click-through rate that may be given up for a lower price, each from 0 to 1.
    rounds : int, default 1_000_000
        Impressions per simulation, >= 1.
    runs : int, default 10
        Simulations per policy and alpha, >= 1.
    seed : int, default 0
        Random seed, >= 0.
    mapper : callable, default map
        An order-preserving `map` that runs the simulations, such as a thread pool's. Results do not depend on it.

    Returns
    -------
    ExchangeStudy

    Raises
    ------
    InputError
        If a policy is unknown, `policies` or `alphas` is empty, or a number is out of range.
    """
    simulated_table = table.impute_sparse_ctrs()
    results = measure_regret(simulated_table, policies, alphas, rounds, runs, seed, mapper)
    # The finding about the trend in alpha needs at least three alphas.
    paper_alphas = sorted({*alphas, *(DEFAULT_ALPHAS if len(set(alphas)) < 3 else ())})
    paper_results = measure_regret(
        simulated_table, ("cs-ucb", "cc-ucb"), paper_alphas, PAPER_ROUND_COUNT, PAPER_RUN_COUNT, seed, mapper
    )
    recommendations = tuple(recommend_exchange(table, alpha, seed) for alpha in alphas)
    return ExchangeStudy(table, rounds, runs, results, recommendations, paper_results, check_findings(paper_results))
