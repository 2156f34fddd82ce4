"""Time Vowpal Wabbit, river and `Shader` in equivalent Python loops. Requires the `peers` extra."""

import math
import time

import numpy as np
import vowpalwabbit
from river import bandit

VOWPAL_WABBIT_OPTIONS = (
    "--cats 32 --bandwidth 0.05 --min_value 0 --max_value 1 --epsilon 0.1 --coin --chain_hash --quiet"
)
RIVER_POLICIES = {
    "EpsilonGreedy": lambda: bandit.EpsilonGreedy(epsilon=0.01, seed=0),
    "UCB": lambda: bandit.UCB(delta=1, seed=0),
    "ThompsonSampling": lambda: bandit.ThompsonSampling(seed=0),
}


def log_to_auctions(log, max_row_count=None):
    """Return up to `max_row_count` tuples of (value, floor, placement, features, timestamp, minimum to win)."""
    rows = []
    for batch in log.batches():
        missing_column = [None] * len(batch)
        floors = np.zeros(len(batch)) if batch.floor is None else batch.floor
        categories = {name: column.to_pylist() for name, column in batch.features.items()}
        features = [
            {name: categories[name][row_index] or "" for name in categories} or None for row_index in range(len(batch))
        ]
        placements, timestamps = (
            missing_column if column is None else column.tolist() for column in (batch.placement, batch.timestamp)
        )
        min_to_win = np.maximum(np.maximum(batch.market_price, floors), 0.01).tolist()
        rows += zip(batch.value.tolist(), floors.tolist(), placements, features, timestamps, min_to_win, strict=True)
        if max_row_count and len(rows) >= max_row_count:
            break
    return rows[:max_row_count]


def measure_vowpal_wabbit(auctions):
    """Return the seconds per auction and the surplus as a fraction of the maximum.

    The action is the ratio of bid to value. Formatting the features is not timed.
    """
    contexts = []
    for value, _, placement, features, _, _ in auctions:
        categories = {"v": int(2 * math.log2(value + 1e-3)), "placement": placement, **(features or {})}
        contexts.append(
            "| " + " ".join(f"{name}={category}" for name, category in categories.items() if category is not None)
        )
    workspace, surplus = vowpalwabbit.Workspace(VOWPAL_WABBIT_OPTIONS), 0.0
    start_time = time.perf_counter()
    for context, (value, floor, _, _, _, min_to_win) in zip(contexts, auctions, strict=True):
        ratio, density = workspace.predict(f"ca {context}")
        price = max(int(ratio * value * 100) / 100, floor)
        auction_surplus = value - price if min_to_win <= price <= value else 0.0
        workspace.learn(f"ca {ratio}:{-auction_surplus / (value or 1)}:{density} {context}")
        surplus += auction_surplus
    elapsed_seconds = time.perf_counter() - start_time
    workspace.finish()
    return elapsed_seconds / len(auctions), surplus / sum(max(row[0] - row[-1], 0) for row in auctions)


def measure_river(name, market_prices, arm_count):
    """Return the seconds per round of a river policy that selects among `arm_count` prices, 0.05 apart."""
    policy, arms = RIVER_POLICIES[name](), list(range(1, arm_count + 1))
    start_time = time.perf_counter()
    for min_to_win in market_prices:
        arm = policy.pull(arms)
        won = arm * 0.05 >= min_to_win
        policy.update(arm, won if name == "ThompsonSampling" else won * (100 - arm * 0.05) / 100)
    return (time.perf_counter() - start_time) / len(market_prices)


def measure_shader_calls(shader, auctions, campaign=None):
    """Return the seconds per auction of `Shader.bid` plus `Shader.observe`."""
    start_time = time.perf_counter()
    for value, floor, placement, features, timestamp, min_to_win in auctions:
        bid = shader.bid(
            value, placement=placement, floor=floor, features=features, timestamp=timestamp, campaign=campaign
        )
        if bid.price is not None:
            shader.observe(bid, won=bid.price >= min_to_win)
    return (time.perf_counter() - start_time) / len(auctions)
