"""Compare shading on feature-rich traffic with a flat ratio, `logistic` and LightGBM. Requires the `peers` extra.

Usage: python benchmarks/features.py [surplus] [peer] [daily] [long_run] [smooth] [tune_peer]

Each policy starts untrained, receives every feature, and observes its outcomes after each 1,000 bids. Unless a title
says otherwise, a score is the surplus of the last 3 of 6 days, in percent of the surplus of `oracle_bid`.
"""

import functools
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from common import DATA_DIRECTORY, print_table, run_benchmarks
from synthetic_markets import MARKET_GENERATORS, RESERVED_COLUMNS

from bidshade import Shader
from bidshade.shading.policy import MAX_FEATURES

# isort: split
sys.path.append(str(DATA_DIRECTORY.parent / "benchmarks"))
from feature_market import generate_market
from gbdt_peer import PeerSettings, replay_peer

ROW_COUNT, DAY_COUNT, FIRST_SCORED_DAY, BATCH_SIZE = 1_200_000, 6, 3, 1_000
LONG_ROW_COUNT, LONG_DAY_COUNT = 10_000_000, 50
SMOOTH_ROW_COUNT, SMOOTH_TICK, SMOOTH_SEED_COUNT = 80_000, 0.00001, 5
TICK = 0.01
MARKETS = (("shared", 0), ("shared", 1), ("own-a", 0), ("own-b", 0))
WIN_LOSS, MIN_TO_WIN = FEEDBACK_KINDS = ("win/loss", "minimum to win")

PEER_SETTINGS = {
    # The result of `tune_peer`.
    WIN_LOSS: PeerSettings(tree_count=60, leaf_count=127, learning_rate=0.25, grid_size=12),
    # Only `min_to_win_model` has been searched. The other settings are those of TUNING_START.
    MIN_TO_WIN: PeerSettings(tree_count=60, learning_rate=0.15, grid_size=12, min_to_win_model="log-normal"),
}

TUNING_SEED, TUNING_ROW_COUNT = 7, 400_000
TUNING_START = PeerSettings(tree_count=60, learning_rate=0.15, grid_size=12)
_BOOSTER_GRID = {
    "recency_decay": (0.4, 0.6, 0.8, 1.0),
    "leaf_count": (4, 7, 15, 31, 63, 127),
    "learning_rate": (0.04, 0.08, 0.15, 0.25),
    "tree_count": (30, 60, 120, 240),
    "grid_size": (8, 12, 20, 32),
}
# The peer does not explore when it receives the minimum to win.
TUNING_GRIDS = {
    WIN_LOSS: {"exploration_rate": (0.0, 0.02, 0.05, 0.1, 0.2), **_BOOSTER_GRID},
    MIN_TO_WIN: {"min_to_win_model": ("log-normal", "win-rate"), **_BOOSTER_GRID},
}


class BenchmarkMarket:
    """A table of auctions in time order, and the surplus of bids on it. A NaN bid is no bid."""

    def __init__(self, table, tick=TICK):
        self.table, self.tick = table, tick
        self.value, self.price, self.floor = (table[name].to_numpy() for name in ("value", "market_price", "floor"))
        self.feature_names = [name for name in table.column_names if name not in RESERVED_COLUMNS]
        self.feature_names = self.feature_names[:MAX_FEATURES]

    @functools.cached_property
    def day(self):
        dates = self.table["timestamp"].to_numpy().astype("datetime64[D]")
        return (dates - dates[0]).astype(np.int64)

    @functools.cached_property
    def scored_rows(self):
        return slice(np.searchsorted(self.day, FIRST_SCORED_DAY), None)

    def compute_wins(self, bids, rows):
        """Return whether each of `bids`, which has one element for each of `rows`, wins. A tie wins."""
        return bids >= self.price[rows] - self.tick / 1000

    def compute_surplus(self, bids, rows):
        return (self.value[rows] - bids[rows])[self.compute_wins(bids[rows], rows)].sum()

    def compute_score(self, bids, rows=None):
        """Return the surplus of `bids` in percent of the surplus of `oracle_bid`."""
        rows = rows or self.scored_rows
        oracle_bids = self.table["oracle_bid"].to_numpy()
        return 100 * self.compute_surplus(bids, rows) / self.compute_surplus(oracle_bids, rows)

    def find_best_flat_bids(self, rows):
        """Return the bids of the ratio with the highest surplus on `rows`, raised to the floor as by `fixed-ratio`."""

        def compute_bids(ratio):
            bids = np.floor(ratio * self.value / self.tick + 1e-9) * self.tick
            bids = np.maximum(bids, np.maximum(self.floor, self.tick))
            return np.where(bids <= self.value, bids, np.nan)

        candidates = map(compute_bids, np.arange(0.05, 1, 0.01))
        return max(candidates, key=lambda bids: self.compute_surplus(bids, rows))


def create_market(name, seed, row_count=None, day_count=DAY_COUNT):
    generate = generate_market if name == "shared" else MARKET_GENERATORS[name]
    return BenchmarkMarket(generate(row_count or ROW_COUNT, day_count, seed))


def replay_shader(shader, market, feedback, batch_starts=None):
    """Bid on and observe each batch, and return the prices. `batch_starts` holds each batch's first row index."""
    row_count = len(market.table)
    starts = range(0, row_count, BATCH_SIZE) if batch_starts is None else batch_starts
    prices = np.empty(row_count)
    for start, stop in zip(starts, [*starts[1:], row_count], strict=True):
        rows = slice(start, stop)
        bids = shader.bid_many(market.table[rows], features=market.feature_names)
        min_to_win = market.price[rows] if feedback == MIN_TO_WIN else None
        shader.observe_many(bids, market.compute_wins(bids.prices, rows), min_to_win)
        prices[rows] = bids.prices
    return prices


def score_policy(policy, market, feedback):
    return market.compute_score(replay_shader(Shader(policy), market, feedback))


def score_peer(settings, market, feedback):
    # The peer takes NaN for a missing number, and fails on null.
    columns = [
        column.fill_null(np.nan) if pa.types.is_floating(column.type) else column for column in market.table.columns
    ]
    table = pa.table(columns, market.table.column_names)
    has_min_to_win = np.full(len(table), feedback == MIN_TO_WIN)
    feature_names = ["placement", *market.feature_names]
    return market.compute_score(replay_peer(table, market.day, has_min_to_win, feature_names, settings))


def iterate_markets():
    for name, seed in MARKETS:
        market = create_market(name, seed)
        yield f"{name}, seed {seed}, {len(market.feature_names)} features", market


def report_surplus():
    def compute_rows():
        for title, market in iterate_markets():
            flat_score = market.compute_score(market.find_best_flat_bids(market.scored_rows))
            for feedback in FEEDBACK_KINDS:
                scores = [score_policy(policy, market, feedback) for policy in ("logistic", "landscape")]
                yield title, feedback, flat_score, *scores

    headers = ["Market", "Feedback", "Best flat ratio in hindsight", "logistic", "landscape"]
    print_table("Surplus, % of the oracle's", headers, compute_rows())


def report_peer():
    def compute_rows():
        for title, market in iterate_markets():
            for feedback in FEEDBACK_KINDS:
                peer_score = score_peer(PEER_SETTINGS[feedback], market, feedback)
                score = score_policy("landscape", market, feedback)
                yield title, feedback, peer_score, score, (100 - score) / (100 - peer_score)

    headers = ["Market", "Feedback", "LightGBM", "landscape", "Regret, landscape / LightGBM"]
    print_table("Surplus, % of the oracle's; LightGBM is retrained once a day", headers, compute_rows())


def measure_saved_megabytes(shader):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "landscape.model")
        shader.save(path)
        return path.stat().st_size / 1e6


def report_daily():
    def compute_rows():
        for title, market in iterate_markets():
            day_starts = np.searchsorted(market.day, range(DAY_COUNT))
            for feedback in FEEDBACK_KINDS:
                shader = Shader("landscape")
                score = market.compute_score(replay_shader(shader, market, feedback, day_starts))
                yield title, feedback, score, measure_saved_megabytes(shader)

    headers = ["Market", "Feedback", "Surplus, % of the oracle's", "Saved model, MB"]
    print_table("landscape, updated once a day", headers, compute_rows())


def report_long_run():
    market = create_market("shared", 0, LONG_ROW_COUNT, LONG_DAY_COUNT)
    thirds = [slice(LONG_ROW_COUNT * index // 3, LONG_ROW_COUNT * (index + 1) // 3) for index in range(3)]

    def compute_rows():
        for feedback in FEEDBACK_KINDS:
            bids = replay_shader(Shader("landscape"), market, feedback)
            yield feedback, *(market.compute_score(bids, rows) for rows in thirds)

    title = f"landscape on {LONG_ROW_COUNT:,} auctions in {LONG_DAY_COUNT} days, % of the oracle's surplus"
    print_table(title, ["Feedback", "First third", "Second third", "Last third"], compute_rows())


def create_smooth_market(competitor_count, seed):
    """Return a market without features or floors.

    Values are log-normal with a common factor, and each competitor bids a fixed ratio of its value.
    """
    rng = np.random.default_rng([seed, competitor_count])
    common_factor = rng.lognormal(np.log(0.1), 0.4, (SMOOTH_ROW_COUNT, 1))
    values = common_factor * rng.lognormal(0, 0.35, (SMOOTH_ROW_COUNT, 1 + competitor_count))
    highest_bid = (values[:, 1:] * rng.uniform(0.6, 0.95, competitor_count)).max(axis=1)
    columns = {
        "value": values[:, 0],
        "market_price": (np.ceil(highest_bid / SMOOTH_TICK) * SMOOTH_TICK).round(5),
        "floor": np.zeros(SMOOTH_ROW_COUNT),
    }
    return BenchmarkMarket(pa.table(columns), SMOOTH_TICK)


def report_smooth():
    all_rows = slice(None)

    def compute_scores(competitor_count, seed):
        market = create_smooth_market(competitor_count, seed)
        flat_bids = market.find_best_flat_bids(all_rows)
        flat_surplus = market.compute_surplus(flat_bids, all_rows)
        yield 100 * market.compute_wins(flat_bids, all_rows).mean()
        for policy in ("logistic", "landscape"):
            bids = replay_shader(Shader(policy, seed=seed, tick=SMOOTH_TICK), market, WIN_LOSS)
            yield 100 * market.compute_surplus(bids, all_rows) / flat_surplus

    def compute_rows():
        for competitor_count in (1, 3, 6):
            scores = np.array([[*compute_scores(competitor_count, seed)] for seed in range(SMOOTH_SEED_COUNT)])
            means, minimums = scores.mean(axis=0), scores.min(axis=0)
            yield competitor_count, means[0], means[1], minimums[1], means[2], minimums[2]

    title = f"No features, win/loss, {SMOOTH_SEED_COUNT} seeds: total surplus, % of the best flat ratio's"
    headers = ["Competitors", "Flat ratio's wins, %", "logistic", "Worst seed", "landscape", "Worst seed"]
    print_table(title, headers, compute_rows())


def search_peer_settings(feedback):
    """Run one pass of coordinate search, moving each setting along its grid while the score increases.

    Yield each trial's description and score. The search uses TUNING_ROW_COUNT rows, so the initial and the best
    settings are finally compared on ROW_COUNT rows.
    """
    market = create_market("shared", TUNING_SEED, TUNING_ROW_COUNT)
    best_settings, best_score = TUNING_START, score_peer(TUNING_START, market, feedback)
    yield f"Start: {best_settings}", best_score
    for name, grid in TUNING_GRIDS[feedback].items():
        index = grid.index(getattr(best_settings, name))
        for direction in (grid[:index][::-1], grid[index + 1 :]):
            for candidate in direction:
                settings = replace(best_settings, **{name: candidate})
                score = score_peer(settings, market, feedback)
                yield f"{name}={candidate}", score
                if score <= best_score:
                    break
                best_settings, best_score = settings, score
            if getattr(best_settings, name) != grid[index]:
                break
    yield f"Best: {best_settings}", best_score
    market = create_market("shared", TUNING_SEED)
    for title, settings in (("Start", TUNING_START), ("Best", best_settings)):
        yield f"{title}, on {ROW_COUNT:,} auctions", score_peer(settings, market, feedback)


def tune_peer():
    for feedback in FEEDBACK_KINDS:
        title = f"LightGBM with {feedback} feedback, on {TUNING_ROW_COUNT:,} auctions of seed {TUNING_SEED}"
        headers = ["Change from the current best", "Surplus, % of the oracle's", "Cumulative CPU seconds"]
        print_table(title, headers, ((*row, time.process_time()) for row in search_peer_settings(feedback)))


if __name__ == "__main__":
    benchmarks = {"surplus": report_surplus, "peer": report_peer, "daily": report_daily}
    benchmarks |= {"long_run": report_long_run, "smooth": report_smooth, "tune_peer": tune_peer}
    run_benchmarks(benchmarks, __doc__)
