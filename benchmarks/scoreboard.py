"""Measure the regret of every shading policy in every simulated market, relative to the optimal bid.

Usage: python benchmarks/scoreboard.py [--policy P]... [--market M]... [--feedback KIND] [--seed N] [--seeds N]
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from statistics import fmean

from common import print_table

from bidshade.backtest.markets.bidding import FEEDBACK_MODES
from bidshade.backtest.scoreboard import (
    RECOVERY_SURPLUS_FRACTION,
    RECOVERY_WINDOW_SIZE,
    SCENARIOS,
    Score,
    score_policies,
)
from bidshade.cli import terminal
from bidshade.core.errors import InputError
from bidshade.core.spec import parse_spec
from bidshade.shading.registry import POLICIES

# Indexed by market, then by policy; the list has one score per seed.
Scoreboard = dict[str, dict[str, list[Score]]]


def compute_scoreboard(markets: list[str], policies: list[str], feedback: str | None, seeds: range) -> Scoreboard:
    scoreboard: Scoreboard = {market: defaultdict(list) for market in markets}
    with terminal.show_progress("Markets", len(markets)) as advance:
        for market in markets:
            scenario = replace(SCENARIOS[market], feedback=feedback or SCENARIOS[market].feedback)
            for seed in seeds:
                for score in score_policies(scenario, policies, seed):
                    scoreboard[market][score.policy].append(score)
            advance(1)
    return {market: dict(scores) for market, scores in scoreboard.items() if scores}


def compute_regret_percent(scores: list[Score]) -> float:
    return 100 * fmean(score.regret for score in scores)


def print_regrets(scoreboard: Scoreboard, policies: list[str]) -> None:
    rows = [
        [market, *(f"{compute_regret_percent(scores[policy]):.1f}" if policy in scores else "-" for policy in policies)]
        for market, scores in scoreboard.items()
    ]
    means = [
        f"{fmean(compute_regret_percent(scores[policy]) for scores in scoreboard.values()):.2f}"
        if scoreboard and all(policy in scores for scores in scoreboard.values())
        else "-"
        for policy in policies
    ]
    print_table("Regret, % of the best expected surplus", ["market", *policies], [*rows, ["mean", *means]])


def print_baseline_comparison(scoreboard: Scoreboard, policies: list[str]) -> None:
    baselines = [policy for policy in policies if not policy.startswith("landscape")]
    if "landscape" not in policies or not baselines:
        return
    landscape_regrets = {market: compute_regret_percent(scores["landscape"]) for market, scores in scoreboard.items()}
    baseline_regrets = {
        baseline: {
            market: compute_regret_percent(scores[baseline])
            for market, scores in scoreboard.items()
            if baseline in scores
        }
        for baseline in baselines
    }

    def format_comparison(regrets: dict[str, float]) -> list[str]:
        """Format the baseline's mean regret, that of `landscape` in the same markets, and their ratio."""
        landscape_mean, baseline_mean = fmean(landscape_regrets[market] for market in regrets), fmean(regrets.values())
        return [f"{baseline_mean:.2f}", f"{landscape_mean:.2f}", f"{landscape_mean / baseline_mean:.2f}"]

    rows, min_regrets = [], {}
    for market in scoreboard:
        if candidates := [
            (regrets[market], baseline) for baseline, regrets in baseline_regrets.items() if market in regrets
        ]:
            min_regrets[market], baseline = min(candidates)
            rows.append([market, baseline, *format_comparison({market: min_regrets[market]})])
    headers = ["baseline regret", "landscape", "ratio"]
    if min_regrets:
        rows.append(["mean", "", *format_comparison(min_regrets)])
    print_table("landscape against each market's best baseline", ["market", "baseline", *headers], rows)
    rows = [
        [baseline, str(len(regrets)), *format_comparison(regrets)]
        for baseline, regrets in baseline_regrets.items()
        if regrets
    ]
    rows.sort(key=lambda row: -float(row[-1]))
    print_table("landscape against each baseline, in the markets it supports", ["baseline", "markets", *headers], rows)


def print_recovery(market: str, scores: dict[str, list[Score]]) -> None:
    rows = [
        [
            policy,
            f"{100 * fmean(score.regret_before_shock or 0.0 for score in seed_scores):.1f}",
            " ".join(str(score.recovery or "never") for score in seed_scores),
        ]
        for policy, seed_scores in scores.items()
    ]
    title = (
        f"{market}: auctions until the latest {RECOVERY_WINDOW_SIZE} earn {RECOVERY_SURPLUS_FRACTION:.0%} of the best"
    )
    print_table(title, ["policy", "regret before, %", "auctions, by seed"], rows)


def print_surplus(scoreboard: Scoreboard, policies: list[str]) -> None:
    rows = [
        [
            market,
            *(
                f"{fmean(score.surplus for score in scores[policy]):.3f}" if policy in scores else "-"
                for policy in policies
            ),
        ]
        for market, scores in scoreboard.items()
        if SCENARIOS[market].reaction
    ]
    title = "Surplus per thousand auctions in markets whose prices react to the policy's bids"
    if rows:
        print_table(title, ["market", *policies], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--policy", action="append", help="policy with optional parameters; may be repeated")
    parser.add_argument("--market", action="append", choices=SCENARIOS, help="simulated market; may be repeated")
    parser.add_argument("--feedback", choices=FEEDBACK_MODES, help="overrides each market's feedback mode")
    parser.add_argument("--seed", type=int, default=0, help="first seed")
    parser.add_argument("--seeds", type=int, default=1, help="number of seeds to average over")
    options = parser.parse_args()
    policies = [*dict.fromkeys(options.policy or POLICIES)]
    markets = [*dict.fromkeys(options.market or SCENARIOS)]
    try:
        for policy in policies:
            parse_spec(policy, POLICIES)
        scoreboard = compute_scoreboard(
            markets, policies, options.feedback, range(options.seed, options.seed + options.seeds)
        )
    except InputError as error:
        parser.error(str(error))
    print_regrets(scoreboard, policies)
    print_baseline_comparison(scoreboard, policies)
    for market, scores in scoreboard.items():
        if SCENARIOS[market].market.shock != 1:
            print_recovery(market, scores)
    print_surplus(scoreboard, policies)


if __name__ == "__main__":
    main()
