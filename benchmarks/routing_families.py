"""Compare the regret of `auto` with that of `cs-ts` on families of random exchange tables.

Usage: python benchmarks/routing_families.py [families] [tables] [exact]

families  ratios of quality regret and cost regret in each family, with standard errors
tables    both regrets on the five real tables, with standard errors
exact     the block approximation relative to `measure_regret`, which selects an exchange in every round

Most regret comes from rare runs that converge on the wrong exchange, so a precise mean needs thousands of runs.
To make them fast, each selection is applied to a short block of impressions.
"""

from functools import cache
from itertools import product
from statistics import NormalDist
from typing import NamedTuple

import numba
import numpy as np
from common import print_table, run_benchmarks
from routing import ALPHAS, ROUND_COUNT, TABLE_DIRECTORY

from bidshade.backtest.exchange_loading import load_exchanges
from bidshade.backtest.exchange_study.exchange_table import ExchangeTable, find_target_exchange
from bidshade.backtest.exchange_study.regret import measure_regret
from bidshade.routing.arm_statistics import ALPHA, CLICK_COUNT, IMPRESSION_COUNT, PRICE_COUNT, PRICE_SUM
from bidshade.routing.engine import create_routing_model, select_exchanges

TUNING_SEED, SCORING_SEED = 1, 2
# (minimum exchange count, maximum exchange count, table count)
SIZES = ((2, 5, 3000), (6, 15, 600), (16, 50, 120))
CORRELATIONS = (0.7, 0.0, -0.7)


class CaseSet(NamedTuple):
    """Routing problems of `round_count` rounds. Each of `cases` is (CTRs, prices, alpha) and is run once."""

    cases: list
    round_count: int


def normal_to_probability(median, log_odds_std, z):
    """Map the standard normal `z` to a probability with the given `median` and standard deviation of log-odds."""
    return 1 / (1 + (1 / median - 1) * np.exp(-log_odds_std * z))


def normal_to_uniform(z):
    return np.array([NormalDist().cdf(value) for value in z])


# Each market has a function from two standard normal vectors to (CTRs, prices), its alphas, and its round count.
MARKETS = {
    "near 0.001": (lambda q, p: (0.001 * np.exp(0.4 * q), np.exp(0.3 * p)), ALPHAS, ROUND_COUNT),
    "near 0.03": (lambda q, p: (normal_to_probability(0.03, 0.7, q), np.exp(0.5 * p)), ALPHAS, 100_000),
    "near 0.7": (lambda q, p: (normal_to_probability(0.7, 0.15, q), normal_to_uniform(p)), (0.05, 0.1, 0.2), 50_000),
    "0.0005 to 0.9": (lambda q, p: (0.0005 * 1800 ** normal_to_uniform(q), np.exp(0.5 * p)), ALPHAS, 50_000),
}


def generate_family(
    market, min_exchange_count, max_exchange_count, table_count, correlation, rng, *, add_dominant=False
):
    """Return `table_count` random cases of `market`.

    `add_dominant` appends an exchange with the highest CTR at 0.6 times the lowest price.
    """
    transform, alphas, round_count = MARKETS[market]
    cases = []
    for case_index in range(table_count):
        quality_z, noise = rng.normal(size=(2, rng.integers(min_exchange_count, max_exchange_count + 1)))
        ctr, cpm = transform(quality_z, correlation * quality_z + np.sqrt(1 - correlation**2) * noise)
        if add_dominant:
            ctr, cpm = np.append(ctr, ctr.max()), np.append(cpm, 0.6 * cpm.min())
        cases.append((ctr, cpm, alphas[case_index % len(alphas)]))
    return CaseSet(cases, round_count)


def generate_families(seed, count_scale=1.0):
    """Return a CaseSet for each (market, exchange count, correlation). `count_scale` multiplies the table counts."""
    rng, case_sets = np.random.default_rng(seed), {}
    for market in MARKETS:
        sizes = (*SIZES, (8, 8, 600), (20, 20, 240)) if market == "near 0.7" else SIZES
        for (min_exchange_count, max_exchange_count, table_count), correlation in product(sizes, CORRELATIONS):
            size_name = (
                f"{min_exchange_count} to {max_exchange_count}"
                if min_exchange_count < max_exchange_count
                else str(max_exchange_count)
            )
            case_sets[market, size_name, str(correlation)] = generate_family(
                market, min_exchange_count, max_exchange_count, round(count_scale * table_count), correlation, rng
            )
        case_sets[market, "3 to 10", "dominant exchange"] = generate_family(
            market, 2, 9, round(count_scale * 1200), CORRELATIONS[0], rng, add_dominant=True
        )
    return case_sets


def load_real_tables(run_count):
    tables = {path.stem: load_exchanges(path) for path in sorted(TABLE_DIRECTORY.glob("*.csv"))}
    if not tables:
        raise SystemExit(f"no exchange tables (*.csv) in {TABLE_DIRECTORY}")
    return {
        name: CaseSet([(np.array(table.ctr), np.array(table.cpm), alpha) for alpha in ALPHAS] * run_count, ROUND_COUNT)
        for name, table in tables.items()
    }


@cache
def build_block_loop(choose_arms, is_random):
    """Return a compiled loop that applies each selection of `choose_arms` to a block of impressions."""

    @numba.njit
    def run_blocks(arms, settings, policy_state, rng, ctr, cpm, round_count, seed):
        np.random.seed(seed)
        is_available, order, impression_count = np.ones(len(ctr), np.bool_), np.zeros(len(ctr), np.int64), 0
        while impression_count < round_count:
            select_exchanges(choose_arms, arms, settings, policy_state, rng, is_available, order)
            arm_index = order[0]
            # A randomized policy keeps its selection probabilities only if the block size is the same for all arms.
            if is_random:
                extra_impressions = min(
                    impression_count / (200 + 50 * len(ctr)), 0.15 * arms[:, IMPRESSION_COUNT].min()
                )
            else:
                extra_impressions = 0.04 * arms[arm_index, IMPRESSION_COUNT]
            block_size = min(1 + int(extra_impressions), round_count - impression_count)
            arms[arm_index, CLICK_COUNT] += np.random.binomial(block_size, ctr[arm_index])
            arms[arm_index, IMPRESSION_COUNT] += block_size
            arms[arm_index, PRICE_COUNT] += block_size
            arms[arm_index, PRICE_SUM] += block_size * cpm[arm_index]
            impression_count += block_size

    return run_blocks


def compute_regrets(policy, case_set, seed):
    """Return an array with one row per case: quality regret and cost regret.

    Prices are constant, and `policy` must depend only on the arms' counts and sums.
    """
    definition, initial_arms, settings, policy_state, rng = create_routing_model(policy, 1, 0.0, seed, None)
    seeds = np.random.SeedSequence(seed).generate_state(len(case_set.cases))
    regrets = np.zeros((len(case_set.cases), 2))
    for row, (ctr, cpm, alpha), case_seed in zip(regrets, case_set.cases, seeds, strict=True):
        arms, settings[ALPHA] = np.zeros((len(ctr), initial_arms.shape[1])), alpha
        run_blocks = build_block_loop(definition.choose_arms, policy == "cs-ts")
        run_blocks(arms, settings, policy_state, rng, ctr, cpm, case_set.round_count, case_seed)
        row[0] = arms[:, IMPRESSION_COUNT] @ np.maximum((1 - alpha) * ctr.max() - ctr, 0)
        row[1] = arms[:, IMPRESSION_COUNT] @ np.maximum(cpm - cpm[find_target_exchange(ctr, cpm, alpha)], 0) / 1000
    return regrets


def format_ratio(regrets, baseline_regrets):
    """Format the ratio of the means of paired runs, with its standard error."""
    quotient = regrets.mean() / baseline_regrets.mean()
    standard_error = (regrets - quotient * baseline_regrets).std() / np.sqrt(len(regrets)) / baseline_regrets.mean()
    return f"{quotient:.2f} ± {standard_error:.2f}"


def report_families():
    def compute_rows():
        for key, case_set in generate_families(SCORING_SEED).items():
            auto_regrets, baseline_regrets = (
                compute_regrets(policy, case_set, SCORING_SEED) for policy in ("auto", "cs-ts")
            )
            yield *key, *map(format_ratio, auto_regrets.T, baseline_regrets.T), *baseline_regrets.mean(axis=0).tolist()

    headers = ("CTR", "Exchanges", "Price and CTR", "Quality", "Cost", "cs-ts: quality", "cs-ts: cost")
    print_table("Regret of auto relative to cs-ts", headers, compute_rows())


def format_mean_regrets(regrets):
    """Format both mean regrets with standard errors. `regrets` has shape (tables, runs * alphas, 2)."""
    run_means = regrets.reshape(len(regrets), -1, len(ALPHAS), 2).mean(axis=2)
    standard_errors = np.sqrt(run_means.var(axis=1).sum(axis=0) / run_means.shape[1]) / len(regrets)
    return [
        f"{mean:.2f} ± {error:.2f}" for mean, error in zip(run_means.mean(axis=(0, 1)), standard_errors, strict=True)
    ]


def compute_real_table_regrets(policy, run_count):
    case_sets = load_real_tables(run_count).values()
    return np.array(
        [compute_regrets(policy, case_set, 100 * SCORING_SEED + index) for index, case_set in enumerate(case_sets)]
    )


def report_real_tables():
    compute_rows = (
        (policy, run_count, *format_mean_regrets(compute_real_table_regrets(policy, run_count)))
        for policy, run_count in (("auto", 4000), ("cs-ts", 1000), ("cs-ucb", 100))
    )
    print_table("Regret on the five tables", ("Policy", "Runs", "Quality", "Cost"), compute_rows)


def iterate_exact_regrets(policy, case_set):
    """Yield each case's quality regret and cost regret, without the block approximation."""
    for seed, (ctr, cpm, alpha) in enumerate(case_set.cases):
        table = ExchangeTable(tuple(map(str, range(len(ctr)))), tuple(ctr), tuple(cpm))
        (result,) = measure_regret(table, [policy], [alpha], case_set.round_count, 1, seed)
        yield result.quality_regret, result.cost_regret


def report_approximation_error():
    def compute_rows():
        for market in ("near 0.7", "0.0005 to 0.9"):
            case_set = generate_family(market, 8, 8, 600, 0.0, np.random.default_rng(SCORING_SEED))
            for policy in ("auto", "cs-ts"):
                exact_regrets = np.array([*iterate_exact_regrets(policy, case_set)])
                yield (
                    market,
                    policy,
                    *map(format_ratio, compute_regrets(policy, case_set, SCORING_SEED).T, exact_regrets.T),
                )

    print_table("Regret with blocks relative to exact simulation", ("CTR", "Policy", "Quality", "Cost"), compute_rows())


if __name__ == "__main__":
    run_benchmarks(
        {"families": report_families, "tables": report_real_tables, "exact": report_approximation_error}, __doc__
    )
