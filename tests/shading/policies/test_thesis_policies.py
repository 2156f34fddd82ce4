"""Tests of the thesis bandits against naive implementations of their formulas."""

import math
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from bidshade import InputError, Shader

ARM_SPEC = "step=0.25,top=3"
PRICES = [0.25 * (arm + 1) for arm in range(12)]


def compute_mean(rewards):
    return sum(rewards) / len(rewards)


def compute_decayed_mean(rewards):
    average = rewards[0]
    for reward in rewards[1:]:
        average = 0.9 * average + 0.1 * reward
    return average


def get_rewards(history, price):
    return [reward for arm_price, reward in history if arm_price == price]


def compute_greedy_score(history, price):
    return compute_mean(get_rewards(history, price) or [0])


def create_ucb_scorer(compute_average, window=None):
    def compute_score(history, price):
        recent_history = history[-window:] if window else history
        rewards = get_rewards(recent_history, price)
        return (
            compute_average(rewards) + math.sqrt(0.2 * math.log(len(recent_history)) / len(rewards))
            if rewards
            else math.inf
        )

    return compute_score


@pytest.mark.parametrize("reward", ["thesis", "surplus"])
@pytest.mark.parametrize(
    ("policy", "score"),
    [
        ("epsilon-greedy:epsilon=0", compute_greedy_score),
        ("ucb:c=0.2", create_ucb_scorer(compute_mean)),
        ("sw-ucb:window=60", create_ucb_scorer(compute_mean, 60)),
        ("ed-ucb:decay=0.9", create_ucb_scorer(compute_decayed_mean)),
        ("edsw-ucb:decay=0.9,window=60", create_ucb_scorer(compute_decayed_mean, 60)),
    ],
)
def test_bid_is_eligible_arm_with_highest_score(policy, score, reward):
    shader, rng = Shader(f"{policy},{ARM_SPEC},reward={reward}"), np.random.default_rng(0)
    histories = {"top": [], "side": []}
    for _ in range(800):
        placement, value, floor = rng.choice([*histories]), rng.uniform(1, 3.5), rng.choice([0, 0.5, 0.6])
        history, bid = histories[placement], shader.bid(value, placement, floor)
        scores = {price: score(history, price) for price in PRICES if floor <= price <= value}
        assert scores[bid.price] == pytest.approx(max(scores.values()), abs=1e-8)
        won = bid.price >= rng.lognormal(0, 0.4)
        shader.observe(bid, won)
        history.append((bid.price, won * ((3 if reward == "thesis" else value) - bid.price) / 3))


def train_arm(shader, price, results):
    """Train the arm at `price` on `results`. Setting the floor to the value makes it the only eligible arm."""
    for won in results:
        shader.observe(shader.bid(price, floor=price), won)


def assert_frequencies(prices, probabilities):
    counts = Counter(prices.tolist())
    assert counts.keys() <= probabilities.keys()
    expected = [probability * len(prices) for probability in probabilities.values()]
    assert stats.chisquare([counts[price] for price in probabilities], expected).pvalue > 1e-4


def test_epsilon_greedy_explores_eligible_arms_uniformly():
    shader = Shader(f"epsilon-greedy:epsilon=0.2,{ARM_SPEC}")
    train_arm(shader, 0.75, [True])
    prices = shader.bid_many(np.full(20_000, 1.3), floor=0.5).prices
    assert_frequencies(prices, {0.5: 0.05, 0.75: 0.85, 1.0: 0.05, 1.25: 0.05})


@pytest.mark.parametrize("policy", ["epsilon-greedy", "ucb", "sw-ucb", "ed-ucb", "edsw-ucb"])
def test_ties_are_broken_at_random(policy):
    prices = Shader(f"{policy}:{ARM_SPEC}").bid_many(np.full(8_000, 1.0)).prices
    assert_frequencies(prices, dict.fromkeys(PRICES[:4], 0.25))


@pytest.mark.parametrize(("policy", "threshold"), [("ts:target=0.7", math.inf), ("d-ts:target=0.7,threshold=8", 8)])
@pytest.mark.parametrize("bid_target", [None, 0.3])
def test_thompson_sampling_plays_arm_with_draw_nearest_target(policy, threshold, bid_target):
    shader, rng, draws = Shader(f"{policy},{ARM_SPEC}"), np.random.default_rng(1), []
    results = {0.25: [1] * 6 + [0] * 9, 0.5: [0, 1] * 7, 0.75: [0] * 5 + [1] * 9, 1.0: []}
    for price, wins in results.items():
        train_arm(shader, price, wins)
        alpha = beta = 1.0
        for won in wins:
            decay = threshold / (threshold + 1) if alpha + beta >= threshold - 1e-9 else 1
            alpha, beta = (alpha + won) * decay, (beta + 1 - won) * decay
        draws.append(rng.beta(alpha, beta, 400_000))
    probabilities = np.bincount(np.abs(np.array(draws) - (bid_target or 0.7)).argmin(axis=0)) / 400_000
    prices = shader.bid_many(np.full(10_000, 1.0), win_rate=bid_target).prices
    assert_frequencies(prices, dict(zip(results, probabilities, strict=True)))


@pytest.mark.parametrize("policy", ["epsilon-greedy", "ucb", "sw-ucb", "ed-ucb", "edsw-ucb", "ts", "d-ts"])
def test_no_eligible_arm_bids_floor_and_updates_no_arm(policy):
    shader = Shader(f"{policy}:{ARM_SPEC}")
    bid = shader.bid(0.49, floor=0.27)
    shader.observe(bid, True)
    assert bid.price == 0.27
    assert not shader.state().arrays["rows"].any()


def test_default_parameters_match_thesis():
    assert Shader("edsw-ucb").parameters == {
        "window": 12_000, "decay": 0.99, "c": 0.2, "step": 0.05, "top": 100, "reward": 0,
    }  # fmt: skip
    assert Shader("d-ts").parameters == {"target": 0.9, "threshold": 5_000, "step": 0.05, "top": 100}
    assert Shader("sw-ucb").parameters["window"] == 500
    assert Shader("epsilon-greedy").parameters["epsilon"] == 0.01


def test_excessive_arm_count_is_rejected():
    with pytest.raises(InputError, match="arms"):
        Shader("ucb:step=0.01,top=1e6")
