"""Each routing policy against a NumPy reference implementation, or against its objective.

`n` is each arm's impression count.
"""

import math

import numpy as np
import pytest
from scipy import stats

from bidshade import Choice, Router
from bidshade.backtest.exchange_study.exchange_table import ExchangeTable
from bidshade.backtest.exchange_study.regret import measure_regret
from bidshade.backtest.exchange_study.simulation import RoutingJob, simulate_routing
from bidshade.routing import arm_statistics
from bidshade.routing.policies.auto import AUTO, CONSTANTS

ROUND_COUNT = 10_000


def create_trained_router(policy, alpha, impressions, clicks, cost):
    state = Router([str(arm) for arm in range(len(cost))], alpha, 0, policy).state()
    state.arrays["arm_statistics"][:, : arm_statistics.TOTALS_OFFSET] = np.transpose(
        [impressions, impressions, clicks, impressions, np.multiply(impressions, cost)]
    )
    return Router.from_state(state)


def compute_reference_bounds(n, rate, level=math.log(ROUND_COUNT)):  # noqa: B008
    """Return the Bernstein lower and Chernoff upper bounds, as numerical roots of their quadratics."""
    scaled_level = level / n
    upper = [max(np.roots([1, -2 * (p + s), p * p]).real) for p, s in zip(rate, scaled_level, strict=True)]
    gap = [max(np.roots([1, 4 * s / 3, -2 * s * p]).real) for p, s in zip(rate, scaled_level, strict=True)]
    return np.maximum(rate - gap, 0), np.minimum(upper, 1)


def find_cheapest_arm(cost, is_feasible):
    return min(np.flatnonzero(is_feasible), key=lambda arm: cost[arm])


def choose_reference_cs_ucb(n, rate, cost, alpha):
    score = np.minimum(rate + np.sqrt(4 * math.log(ROUND_COUNT) / n), 1)
    return [find_cheapest_arm(cost, score - (1 - alpha) * score.max() >= 0)]


def choose_reference_cc_ucb(n, rate, cost, alpha):
    padding = np.sqrt(4 * math.log(ROUND_COUNT) / n)
    ratio = (rate + padding) / np.maximum(cost / 10 - padding, 1e-6)
    return [arm for arm in np.argsort(-ratio, kind="stable") if ratio[arm] >= (1 - alpha) * ratio.max()]


def choose_reference_cs_etc(n, rate, cost, alpha):
    if n.min() < (ROUND_COUNT / len(n)) ** (2 / 3):
        return [n.argmin()]
    lower, upper = compute_reference_bounds(n, rate)
    return [find_cheapest_arm(cost, upper >= (1 - alpha) * lower.max())]


def choose_reference_pe_cs(n, rate, cost, alpha):
    ratio = np.maximum(2 * ROUND_COUNT / n, math.e)
    level = np.log(ratio * np.log(ratio * np.log(ratio)))
    lower, upper = compute_reference_bounds(n, rate, level)
    radius = np.sqrt(level / (2 * n))
    lower, upper = np.maximum(lower, rate - radius), np.minimum(upper, rate + radius)
    survivors = np.flatnonzero(upper >= lower.max())
    if len(survivors) > 1:
        return [survivors[n[survivors].argmin()]]
    (reference,) = survivors
    for arm in np.argsort(cost):
        if arm == reference or lower[arm] >= (1 - alpha) * upper[reference]:
            return [arm]
        if upper[arm] >= (1 - alpha) * lower[reference]:
            return [min(arm, reference, key=lambda index: n[index])]


REFERENCE_POLICIES = {
    "cs-ucb": choose_reference_cs_ucb,
    "cc-ucb": choose_reference_cc_ucb,
    "cs-etc": choose_reference_cs_etc,
    "pe-cs": choose_reference_pe_cs,
}


@pytest.mark.parametrize("policy", REFERENCE_POLICIES)
def test_kernel_matches_reference_implementation(policy):
    generator = np.random.default_rng(0)
    for _ in range(300):
        size, alpha = generator.integers(1, 7), generator.uniform(0, 0.8)
        n = np.ceil(10 ** generator.uniform(generator.choice([0, 2.5]), 5, size))
        clicks = generator.binomial(n.astype(int), generator.uniform(0, 1, size))
        cost = generator.uniform(0, 10, size)
        router = create_trained_router(f"{policy}:horizon={ROUND_COUNT}", alpha, n, clicks, cost)
        assert list(map(int, router.choose().order)) == REFERENCE_POLICIES[policy](n, clicks / n, cost, alpha)


@pytest.mark.parametrize(("rate", "n"), [(0.001, 500), (0.001, 50_000), (0.5, 40)])
def test_confidence_bounds_have_nominal_coverage(rate, n):
    clicks = np.arange(min(n, 200) + 1)
    arms = np.zeros((len(clicks), arm_statistics.ARM_COLUMN_COUNT))
    arms[:, arm_statistics.IMPRESSION_COUNT], arms[:, arm_statistics.CLICK_COUNT] = n, clicks
    probabilities = stats.binom.pmf(clicks, n, rate)
    assert probabilities @ [arm_statistics.compute_upper_bound(arms, arm, 3.0) < rate for arm in clicks] < math.exp(-3)
    assert probabilities @ [arm_statistics.compute_lower_bound(arms, arm, 3.0) > rate for arm in clicks] < math.exp(-3)


def test_cs_ts_choice_frequency_matches_posterior():
    router = create_trained_router("cs-ts", 0.2, [2000, 3000], [3, 7], [1.0, 2.0])
    cheap_draws, expensive_draws = np.random.default_rng(0).beta([4, 8], [1998, 2994], (100_000, 2)).T
    cheap_fraction = np.mean([router.choose().exchange == "0" for _ in range(10_000)])
    assert cheap_fraction == pytest.approx(np.mean(cheap_draws >= 0.8 * expensive_draws), abs=0.02)


@pytest.mark.parametrize(("budget", "best_clicks"), [(100, 20_000), (150, 25_000), (500, 30_000)])
def test_knapsack_is_near_optimal_within_budget(budget, best_clicks):
    ctr, cpm = (0.2, 0.3, 0.1), (1.0, 2.0, 1.5)
    (counts,) = simulate_routing(RoutingJob(ctr, cpm, f"knapsack:budget={budget},horizon=100000", 0.1, (100_000,), 0))
    assert counts @ cpm / 1000 <= budget
    assert counts @ ctr > 0.96 * best_clicks


def test_knapsack_stops_when_budget_is_spent():
    router = Router(["a", "b"], policy="knapsack:budget=0.01")
    while (choice := router.choose()).exchange:
        router.observe(choice, price=3.0)
    assert choice.order == ()
    assert sum(total.spend for total in router.totals().values()) == pytest.approx(0.009)


@pytest.mark.parametrize(
    ("ctr", "cpm", "target"),
    [
        ((0.001, 0.001), (1.0, 0.3), 1),
        ((0.001, 0.0005), (1.0, 0.9), 0),
        ((0.0005, 0.001, 0.002), (3.0, 2.0, 1.0), 2),
        ((0.001, 0.001, 0.004), (1.0, 1.0, 5.0), 2),
        ((0.5, 0.48, 0.2), (1.0, 0.5, 0.1), 1),
    ],
)
def test_auto_finds_target_arm_despite_misleading_prices(ctr, cpm, target):
    runs = [simulate_routing(RoutingJob(ctr, cpm, "auto", 0.2, (300_000, 400_000), seed)) for seed in range(8)]
    assert np.mean([counts[1, target] - counts[0, target] for counts in runs]) > 75_000


def test_auto_is_invariant_to_price_scale():
    small, large = (
        simulate_routing(RoutingJob((0.01, 0.02), (unit, 2 * unit), "auto", 0.3, (20_000,), 0)) for unit in (1, 1024)
    )
    assert small.tolist() == large.tolist()


def test_auto_recovers_from_one_outlying_price():
    router = Router(["cheap", "expensive"], alpha=0.5)
    router.observe(Choice(["cheap"]), price=3.0)
    for draw in np.random.default_rng(0).random(5000):
        choice = router.choose()
        router.observe(choice, draw < 0.1, 0.8 if choice.exchange == "cheap" else 1.0)
    assert router.totals()["cheap"].impressions > 4000


def choose_reference_auto(n, clicks, cost, alpha):
    """Return the arm that `auto` chooses, for constant prices and default parameters."""
    prior_clicks, total = CONSTANTS["prior_clicks"], n.sum()
    pooled = (clicks.sum() + 0.5) / (total + 1)
    pooled_variance = pooled * (1 - pooled)
    weights = n / (n + prior_clicks / pooled_variance)
    level = (np.average(clicks / n, weights=weights) * total + 0.5) / (total + 1)
    premium = np.clip(2 * (cost - cost.mean()) / (cost + cost.mean()), -0.4, 0.4)
    shift = (premium - np.average(premium, weights=weights)) / (1 + 1 / CONSTANTS["slope_weight"])
    odds = level / (1 - level) * (2 + shift) / (2 - shift)
    prior = odds / (1 + odds)
    variance = n * prior * (1 - prior)
    residual = (clicks - n * prior) ** 2 / (variance + variance**2 / prior_clicks)
    misfit = (residual + residual.mean() / 2) / CONSTANTS["prior_tails"]
    log_volume = math.log1p((total * pooled_variance / 2000) ** 2)
    prior_count = prior_clicks / (prior * (1 - prior)) / (1 + misfit**2) / (1 + log_volume)
    rate = (clicks + prior_count * prior) / (n + prior_count)
    log_term = np.log1p(CONSTANTS["neglect_weight"] * n.mean() / n)

    def compute_bound(coefficient):
        return (np.sqrt(rate) + coefficient / 2 * np.sqrt((1 - rate) * log_term * (1 + 0.3 * log_volume) / n)) ** 2

    upper, cost = compute_bound(CONSTANTS["best_bonus"]), cost / (1 + np.sqrt(log_term) / n)
    best_arm = upper.argmax()
    feasible_upper = compute_bound(CONSTANTS["cheap_bonus"] + CONSTANTS["bargain_bonus"] * (1 - cost / cost[best_arm]))
    arm = find_cheapest_arm(cost, (feasible_upper >= (1 - alpha) * rate.max()) | (np.arange(len(n)) == best_arm))
    is_uncertain = feasible_upper[arm] < (1 - alpha) * upper[best_arm]
    return best_arm if is_uncertain and n[arm] >= CONSTANTS["retest_ratio"] * n[best_arm] else arm


def test_auto_matches_reference_implementation():
    generator = np.random.default_rng(0)
    for _ in range(500):
        size, alpha = generator.integers(1, 9), generator.uniform(0, 0.5)
        base_rate = 10 ** generator.uniform(-3.3, -0.2)
        n = np.ceil(10 ** generator.uniform(0, 3.5, size) / base_rate)
        clicks = generator.binomial(n.astype(int), base_rate * generator.uniform(0.6, 1.4, size))
        cost = generator.uniform(0.3, 2, size)
        exchange = create_trained_router("auto", alpha, n, clicks, cost).choose().exchange
        assert int(exchange) == choose_reference_auto(n, clicks, cost, alpha)


def test_auto_has_lower_regret_than_cs_ts_on_similar_high_ctrs():
    generator, regrets = np.random.default_rng(0), []
    for seed in range(60):
        ctr, cpm = generator.uniform(0.63, 0.77, 8), generator.uniform(0, 1, 8)
        table = ExchangeTable(tuple("abcdefgh"), tuple(ctr), tuple(cpm))
        results = measure_regret(table, ["auto", "cs-ts"], [0.05], 10_000, 2, seed)
        regrets.append([(result.quality_regret, result.cost_regret) for result in results])
    auto_regret, baseline_regret = np.mean(regrets, axis=0)
    assert (auto_regret < baseline_regret).all()


@pytest.mark.parametrize("best", [0.002, 0.03, 0.9])
def test_auto_finds_underpriced_arm_when_other_ctrs_follow_price(best):
    ctr, cpm = tuple(best * fraction for fraction in (0.4, 0.6, 0.8, 1, 1)), (0.8, 1.2, 1.6, 2.0, 0.4)
    rounds = (round(300 / best), round(400 / best))
    for seed in range(12):
        before, after = simulate_routing(RoutingJob(ctr, cpm, "auto", 0.3, rounds, seed))[:, -1]
        assert after - before > 0.5 * (rounds[1] - rounds[0])


def test_auto_explores_higher_mean_price_only_when_prices_vary():
    def train_and_choose(price_amplitude):
        router = Router(["known", "new"], alpha=0.5)
        for step in range(2000):
            router.observe(Choice(["known"]), step % 10 > 0, 1.0 + price_amplitude * (-1) ** step)
        for step in range(100):
            router.observe(Choice(["new"]), step % 10 > 0, 1.06)
        return router.choose().exchange

    assert (train_and_choose(0.0), train_and_choose(0.7)) == ("known", "new")


@pytest.mark.parametrize("name", AUTO.parameters)
def test_each_auto_parameter_changes_choices(name):
    def count_impressions(policy):
        return simulate_routing(RoutingJob((0.02, 0.03, 0.04), (0.5, 1, 1.2), policy, 0.3, (500, 5000), 0)).tolist()

    assert count_impressions(f"auto:{name}={3 * AUTO.parameters[name].default or 2}") != count_impressions("auto")


def test_pe_cs_elimination_threshold_matches_paper():
    """After the round for a gap g, the paper eliminates an arm whose click rate is more than g below the best."""
    gap = 1 / 16
    n = math.ceil(2 * math.log(50_000 * gap**2) / gap**2)
    for shortfall, expected in ((0.95 * gap, "0"), (1.05 * gap, "1")):
        clicks = [n * (0.75 - shortfall), (n + 1) * 0.75]
        router = create_trained_router("pe-cs:horizon=50000", 0.0, [n, n + 1], clicks, [2.0, 1.0])
        assert router.choose().exchange == expected


def test_pe_cs_eliminates_arms_among_similar_high_ctrs():
    ctr, cpm = (0.66, 0.74, 0.68, 0.65, 0.69, 0.67, 0.75, 0.7), tuple(range(1, 9))
    runs = np.array(
        [simulate_routing(RoutingJob(ctr, cpm, "pe-cs:horizon=50000", 0.05, (50_000,), seed))[0] for seed in range(5)]
    )
    assert len(np.unique(runs, axis=0)) == len(runs)
    assert (runs[:, 3] < 50_000 / len(ctr) / 2).all()
