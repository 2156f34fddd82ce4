"""Search for better values of a policy's constants.

Usage: python benchmarks/tune_constants.py [landscape] [minimums] [rivals] [router]

landscape  tunes `landscape` from its current constants, on the four logs and a feature-rich simulated market
minimums   tunes its constants for minimum-to-win feedback, on the logs
rivals     tunes each published baseline policy on the logs, with the same search
router     tunes `auto`, with leave-one-out cross-validation over the exchange tables
"""

from functools import cache, partial

import numpy as np
from common import LOG_NAMES, print_table, run_benchmarks
from log_conditions import BY_SELLER, CONDITIONS, MIN_TO_WIN, compute_regret, compute_surplus_fractions
from routing_families import (
    MARKETS,
    TUNING_SEED,
    compute_regrets,
    format_mean_regrets,
    generate_families,
    load_real_tables,
)

from bidshade import Shader
from bidshade.routing.policies.auto import CONSTANTS as AUTO_CONSTANTS
from bidshade.shading.policies.landscape.constants import CONSTANTS

TUNING_SEEDS, SCORING_SEEDS = range(10, 14), range(5)
CONDITION_WEIGHTS = {"all served": 3.0, "7 in 10": 1.0, "1 in 10": 3.0, BY_SELLER: 1.0}
# A unit step multiplies a constant by exp(step size). Fractions and the prior's shape need smaller steps.
STEP_SIZES = {
    "prior_slope": 0.1,
    "prior_level": 0.2,
    "top_win_probability": 0.08,
    "neighbour_weight": 0.04,
    "optimism": 0.25,
}
STEP_SIZES |= {
    "sharpness": 0.35,
    "result_information": 0.35,
    "change_threshold": 0.25,
    "best_bonus": 0.08,
    "cheap_bonus": 0.08,
}
STEP_SIZES |= dict.fromkeys(("prior_clicks", "prior_tails", "neglect_weight", "bargain_bonus"), 0.25)
DEFAULT_STEP_SIZE = 0.55
MAX_VALUES = {"neighbour_weight": 0.99, "top_win_probability": 0.95}
MIN_TO_WIN_CONSTANTS = (
    "min_to_win_curve_variance",
    "min_to_win_information",
    "lower_censoring_ratio",
    "upper_censoring_ratio",
)
# Structural constants, and those for goals, paths, current bids and markets that the search does not cover.
EXCLUDED_CONSTANTS = (
    "kernel_blocks", "error_decay", "decay_after_change", "max_missing_wins", "revision_sensitivity",
    "max_win_probability", "step_steepness", "initial_log_range", "log_range_per_win", "log_range_per_loss",
    "low_probability_probe_fraction", "value_probe_fraction", "max_value_probe_fraction",
    "initial_wins_log_multiplier", "initial_value_multiplier", "initial_roas_multiplier", "path_ucb_coefficient",
    "markup_half_count", "particles", "bins",
)  # fmt: skip


def list_search_keys(constants):
    """Return the (name, index) of each positive, searchable value. The index is None unless the constant is a tuple."""
    return [
        (name, index)
        for name, entry in constants.items()
        for index, value in (enumerate(entry) if isinstance(entry, tuple) else [(None, entry)])
        if value > 0 and name not in EXCLUDED_CONSTANTS
    ]


def apply_steps(initial, keys, steps):
    """Return a copy of `initial` in which the value of each of `keys` is multiplied by exp(step size * step)."""
    constants = dict(initial)
    for (name, index), step in zip(keys, steps, strict=True):
        factor = float(np.exp(STEP_SIZES.get(name, DEFAULT_STEP_SIZE) * step))
        if index is None:
            constants[name] = min(initial[name] * factor, MAX_VALUES.get(name, np.inf))
        else:
            constants[name] = tuple(
                value * (factor if element_index == index else 1) for element_index, value in enumerate(constants[name])
            )
    return constants


def search_constants(compute_score, initial, keys, round_count=4, pair_count=40):
    """Return the constants found by a response-surface search from `initial` over `keys`.

    Each round scores `pair_count` antithetic pairs of random steps, fits a quadratic in each key by ridge regression,
    and moves toward its maximum. `compute_score(constants, seed)` returns the score to maximize. All keys are fitted
    from the same runs, so a few noisy runs suffice.
    """
    rng, centre, trial_points, scores, seed_indexes = np.random.default_rng(0), np.zeros(len(keys)), [], [], []
    for _ in range(round_count):
        for pair_index in range(pair_count):
            step, seed_index = rng.choice([-0.9, 0, 0.9], len(keys)), pair_index % len(TUNING_SEEDS)
            for point in (centre + step, centre - step):
                trial_points.append(point)
                seed_indexes.append(seed_index)
                scores.append(compute_score(apply_steps(initial, keys, point), TUNING_SEEDS[seed_index]))
        points, seed_indicators = np.array(trial_points), np.eye(len(TUNING_SEEDS))[seed_indexes]
        design = np.hstack([seed_indicators, points, points**2])
        block_sizes = [len(TUNING_SEEDS), len(keys), len(keys)]
        ridge, prior = np.repeat([1e-9, 2.0, 30.0], block_sizes), np.repeat([0, 0, -0.008], block_sizes)
        # Clip the scores, so that one diverged run does not dominate the fit.
        clipped_scores = np.maximum(scores, np.median(scores) - 1.5)
        coefficients = prior + np.linalg.solve(
            design.T @ design + np.diag(ridge), design.T @ (clipped_scores - design @ prior)
        )
        slope, curvature = np.split(coefficients[len(TUNING_SEEDS) :], 2)
        centre += np.clip((slope + 2 * curvature * centre) / (2 * np.maximum(-curvature, 0.012)), -0.9, 0.9)
    return apply_steps(initial, keys, centre)


def tune_policy(policy, initial, log_names, weights=CONDITION_WEIGHTS, selected_names=None, **search_options):
    """Return tuned constants. `weights` maps conditions to weights; `selected_names` restricts the search."""

    def compute_score(constants, seed):
        percentages = compute_surplus_fractions(policy, constants, log_names, weights, [seed])
        log_score = np.average(percentages.mean(axis=1), weights=[*weights.values()])
        if policy != "landscape" or selected_names:
            return log_score
        return log_score - compute_regret(constants, "feature-rich", seed) / 3

    keys = [
        key
        for key in list_search_keys(initial)
        if (key[0] in selected_names if selected_names else key[0] not in MIN_TO_WIN_CONSTANTS)
    ]
    return search_constants(compute_score, initial, keys, **search_options)


def get_current_constants():
    return CONSTANTS | {"optimism": Shader().parameters["optimism"]}


def print_tuning_result(policy, initial, constants):
    initial_scores, tuned_scores = (
        compute_surplus_fractions(policy, overrides, LOG_NAMES, CONDITIONS, SCORING_SEEDS).mean(axis=1)
        for overrides in (initial, constants)
    )
    rows = zip(CONDITIONS, initial_scores.tolist(), tuned_scores.tolist(), strict=True)
    print_table(policy, ("Condition", "Current", "Tuned"), rows)
    for name, entry in constants.items():
        if entry != initial[name]:
            print(f"{name}: {', '.join(f'{value:.3g}' for value in np.atleast_1d(entry))}")


def tune_landscape():
    print_tuning_result(
        "landscape", get_current_constants(), tune_policy("landscape", get_current_constants(), LOG_NAMES)
    )


def tune_min_to_win():
    constants = tune_policy(
        "landscape", get_current_constants(), LOG_NAMES, {MIN_TO_WIN: 1.0}, MIN_TO_WIN_CONSTANTS, pair_count=24
    )
    print_tuning_result("landscape", get_current_constants(), constants)


def tune_baselines():
    for policy in ("logistic", "lognormal", "particle-ts"):
        shader = Shader(policy)
        initial = {name: value for name, value in shader.parameters.items() if name not in EXCLUDED_CONSTANTS}
        initial |= {name: shader.definition.constants[name] for name in ("top_bid_fraction", "top_win_probability")}
        print_tuning_result(policy, initial, tune_policy(policy, initial, LOG_NAMES, round_count=2, pair_count=12))


def tune_router():
    """Tune on the random families and four real tables, then score the fifth table with different seeds."""
    tables, families = load_real_tables(300), generate_families(TUNING_SEED, count_scale=0.05)
    initial = {name: float(f"{value:.1g}") for name, value in AUTO_CONSTANTS.items()}
    # Normalizes the regrets on the real tables: 0.1 of the quality regret and 0.2 of the cost regret of cs-ucb.
    normalizers = {
        name: compute_regrets("cs-ucb", case_set, TUNING_SEED).mean(axis=0) * (0.1, 0.2)
        for name, case_set in load_real_tables(10).items()
    }
    baseline_regrets = {
        name: compute_regrets("cs-ts", case_set, TUNING_SEED).mean(axis=0) for name, case_set in families.items()
    }

    def format_spec(constants):
        return "auto:" + ",".join(f"{name}={value}" for name, value in constants.items())

    @cache  # the searches use the same seed, and so evaluate the same steps
    def compute_mean_regrets(policy, seed):
        return {
            name: compute_regrets(policy, case_set, seed).mean(axis=0) for name, case_set in (tables | families).items()
        }

    def compute_score(constants, seed, training_names):
        """Return a score that decreases with a smooth maximum of the normalized regrets."""
        regrets = compute_mean_regrets(format_spec(constants), seed)
        ratios = [sum(regrets[name] for name in training_names) / sum(normalizers[name] for name in training_names)]
        for market in MARKETS:
            names = [name for name in families if name[0] == market]
            ratios.append(sum(regrets[name] for name in names) / sum(baseline_regrets[name] for name in names))
        return -np.log(np.sum(np.power(ratios, 8)))

    def compute_rows():
        held_out_regrets = []
        for table_index, (name, case_set) in enumerate(load_real_tables(2000).items()):
            training_names = [table_name for table_name in tables if table_name != name]
            constants = search_constants(
                partial(compute_score, training_names=training_names),
                initial,
                list_search_keys(initial),
                round_count=1,
                pair_count=24,
            )
            held_out_regrets.append(compute_regrets(format_spec(constants), case_set, 1000 + table_index))
            yield (
                name,
                *held_out_regrets[-1].mean(axis=0).tolist(),
                ", ".join(f"{value:.2g}" for value in constants.values()),
            )
        yield "Mean", *format_mean_regrets(np.array(held_out_regrets)), ""
        yield "Normalizer", *np.mean([*normalizers.values()], axis=0).tolist(), ""

    print_table("Regret of auto", ("Held-out table", "Quality", "Cost", ", ".join(initial)), compute_rows())


if __name__ == "__main__":
    run_benchmarks(
        {"landscape": tune_landscape, "minimums": tune_min_to_win, "rivals": tune_baselines, "router": tune_router},
        __doc__,
    )
