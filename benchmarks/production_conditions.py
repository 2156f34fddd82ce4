"""Measure surplus at low serve rates, the contribution of each component of `landscape`, and value under a budget.

Usage: python benchmarks/production_conditions.py [surplus] [ablation] [drift] [same_spend] [clicks]
"""

from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
from common import DATA_DIRECTORY, LOG_NAMES, print_table, run_benchmarks
from log_conditions import (
    CONDITIONS,
    MIN_TO_WIN,
    compute_regret,
    compute_surplus_fractions,
    get_floors_and_min_to_win,
    load_log_table,
)

from bidshade import Budget, Shader
from bidshade.backtest.markets import PRESETS
from bidshade.backtest.markets.auctions import AuctionGenerator
from bidshade.backtest.markets.bidding import prepare_auctions, simulate_bids
from bidshade.backtest.markets.prices import compute_expected_surplus, compute_optimal_bids
from bidshade.shading.policies.landscape.constants import CONSTANTS
from bidshade.shading.runtime.runner import get_runner

SEEDS, DAY_SECONDS = range(5), 86_400
UNREACHABLE = 1e9  # as a threshold or a prior count, it disables a component
WEIGHT_VARIANCES = CONSTANTS["weight_variance"]
# The removed component, and the overrides that disable it.
ABLATIONS = {
    "nothing": {},
    "the serve rate": {"market_prior_wins": UNREACHABLE},
    "bounds on the serve rate": {"bound_win_rates": (-1.0, 0.0)},
    "curves": {"min_curve_information": UNREACHABLE},
    "learned trust in curves": {"trust_prior_information": UNREACHABLE},
    "learned variances": {"variance_prior_information": UNREACHABLE},
    "learned drift rates": {"drift_prior_information": UNREACHABLE},
    "pairs": {"min_pair_information": UNREACHABLE},
    "the floor's odds": {"prior_floor_log_odds": -UNREACHABLE},
    "terms' slopes and value weights": {"slope_variance": 0.0, "value_weight_variance": 0.0},
    "numeric feature weights": {"weight_variance": (*WEIGHT_VARIANCES[:-1], 0.0)},
    "slope attenuation": {"attenuation_coefficient": 0.0},
    "optimism": {"optimism": 0.0},
    "effective value noise": {"effective_value_noise": 0.0},
    "upward probes": {"probe_fraction": 0.0},
    "change detection": {"change_threshold": UNREACHABLE},
}


def report_surplus():
    def compute_rows():
        for policy in ("landscape", "logistic", "lognormal", "particle-ts"):
            percentages = compute_surplus_fractions(
                policy, {}, LOG_NAMES, CONDITIONS, range(2) if policy == "particle-ts" else SEEDS
            )
            for condition, row in zip(CONDITIONS, percentages, strict=True):
                yield policy, condition, *row.tolist(), row.mean()

    print_table("Surplus share in percent", ("Policy", "Condition", *LOG_NAMES, "Mean"), compute_rows())


def report_ablation():
    conditions, markets = ("all served", "1 in 10", MIN_TO_WIN), ("feature-rich", "drifting", "tight")
    rows = (
        (
            name,
            *compute_surplus_fractions("landscape", overrides, LOG_NAMES, conditions, range(2)).mean(axis=1).tolist(),
            *(np.mean([compute_regret(overrides, market, seed) for seed in range(2)]) for market in markets),
        )
        for name, overrides in ABLATIONS.items()
    )
    print_table("Surplus share, then regret in simulated markets", ("Without", *conditions, *markets), rows)


def report_drift():
    def compute_regrets(feedback):
        shader, generator = (Shader(), AuctionGenerator(replace(PRESETS["calm"], rows=10_000_000, days=350), 0))
        for chunk_index, chunk in enumerate(generator.generate_chunks(1_000_000)):
            bids = simulate_bids(shader, prepare_auctions(shader, chunk, generator, feedback), 0)[::50]
            if chunk_index in (0, 1, 4, 9):
                ground_truth = chunk.ground_truth[::50]
                optimal_surplus = compute_expected_surplus(ground_truth, compute_optimal_bids(ground_truth)).sum()
                yield 100 - 100 * compute_expected_surplus(ground_truth, bids).sum() / optimal_surplus

    rows = ((feedback, *compute_regrets(feedback)) for feedback in ("win-loss", "min-to-win"))
    print_table("Regret in a calm market, by million rows", ("Feedback", "1st", "2nd", "5th", "10th"), rows)


def spend_budget(amount, seed, table, min_to_win, period_count=1, **bid_options):
    """Spend `amount` over one day with the goal "value", and return the auction records with their outcomes."""
    budget, row_count = Budget(amount / period_count, DAY_SECONDS / period_count, goal="value"), len(min_to_win)
    runner = get_runner(Shader(seed=seed, budgets={"c": budget}))
    auctions = runner.prepare_auctions(
        table, campaign="c", timestamp=np.arange(row_count) * DAY_SECONDS / row_count, **bid_options
    )
    auctions.rows["price_to_beat"] = min_to_win
    runner.run_batch(auctions, 0, 0)
    return auctions.rows


def report_value_at_equal_spend():
    def compute_value_ratio(log_name, budget_fraction):
        table = load_log_table(log_name)
        values, (_, min_to_win) = table["value"].to_numpy(), get_floors_and_min_to_win(table)

        def simulate_flat_multiplier(multiplier):
            """Return the spend and the value bought by bidding `multiplier` times the value."""
            bids = np.floor(values * multiplier * 100 + 1e-9) / 100
            return bids[bids >= min_to_win].sum() / 1000, values[bids >= min_to_win].sum()

        amount, low, high = simulate_flat_multiplier(1.0)[0] * budget_fraction, 0.0, 1.0
        for _ in range(25):
            middle = (low + high) / 2
            low, high = (middle, high) if simulate_flat_multiplier(middle)[0] <= amount else (low, middle)
        return (
            np.mean([values[spend_budget(amount, seed, table, min_to_win)["won"]].sum() for seed in SEEDS])
            / simulate_flat_multiplier(low)[1]
        )

    ratios = {divisor: [compute_value_ratio(log_name, 1 / divisor) for log_name in LOG_NAMES] for divisor in (32, 8, 2)}
    rows = [(f"1/{divisor}", *(f"{ratio:.3f}" for ratio in (*row, np.mean(row)))) for divisor, row in ratios.items()]
    rows.append(("Mean", *[""] * len(LOG_NAMES), f"{np.mean([*ratios.values()]):.4f}"))
    print_table("Value bought, relative to the best flat multiplier", ("Budget", *LOG_NAMES, "Mean"), rows)


def report_clicks():
    table, amounts = (pq.read_table(DATA_DIRECTORY / "clicks-2997.parquet"), (3.073, 6.146, 12.293, 24.586, 49.172))
    ctr, (_, min_to_win) = table["ctr"].to_numpy(), get_floors_and_min_to_win(table)
    values = ctr * 5_000  # far above the market prices, so that only the budget limits the bids

    def compute_rows():
        for name, period_count in (("One period", 1), ("Periods of 1,000 auctions", len(ctr) / 1_000)):
            wins = [
                spend_budget(amount, 0, values, min_to_win, period_count, auction="second-price")["won"]
                for amount in amounts
            ]
            yield name, *(f"{ctr[won].sum():.1f} ({table['click'].to_numpy()[won].sum()})" for won in wins)

    print_table("Expected clicks (logged clicks)", ("Budget", *map(str, amounts)), compute_rows())


if __name__ == "__main__":
    benchmarks = {
        "surplus": report_surplus,
        "ablation": report_ablation,
        "drift": report_drift,
        "same_spend": report_value_at_equal_spend,
        "clicks": report_clicks,
    }
    run_benchmarks(benchmarks, __doc__)
