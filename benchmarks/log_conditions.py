"""Score a policy on the iPinYou logs under simulated serve rates and feedback, and on simulated markets."""

import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow.parquet as pq
from common import get_log_path
from synthetic_markets import RESERVED_COLUMNS

from bidshade import Shader
from bidshade.backtest.markets import PRESETS
from bidshade.backtest.markets.auctions import AuctionGenerator
from bidshade.backtest.markets.bidding import simulate_bids
from bidshade.backtest.markets.prices import compute_expected_surplus, compute_optimal_bids
from bidshade.shading.auctions import PreparedAuctions
from bidshade.shading.runtime.runner import get_runner

SERVE_RATES = {"all served": 1.0, "7 in 10": 0.7, "1 in 10": 0.1}
BY_SELLER, CURRENT_BID, MIN_TO_WIN = "by seller", "current bid", "min-to-win"
CONDITIONS = (*SERVE_RATES, BY_SELLER, CURRENT_BID, MIN_TO_WIN)
_SELLER_SERVE_RATES = np.array([0.05, 0.3, 0.9])
_THREAD_POOL = ThreadPoolExecutor(2)


@cache
def load_log_table(log_name):
    table = pq.read_table(get_log_path(log_name))
    return table.sort_by("timestamp") if "timestamp" in table.column_names else table


def get_floors_and_min_to_win(table):
    """Return each row's floor and minimum to win."""
    floors = table["floor"].to_numpy() if "floor" in table.column_names else np.zeros(len(table))
    return floors, np.maximum(np.maximum(table["market_price"].to_numpy(), floors), 0.01)


@cache
def prepare_auctions(log_name, condition, seed):
    """Return the prepared auctions, and each one's minimum to win and serve rate under `condition`."""
    table, rng = load_log_table(log_name), np.random.default_rng([seed, zlib.crc32(log_name.encode())])
    (floors, min_to_win), row_count, extra_columns = get_floors_and_min_to_win(table), len(table), {}
    serve_rates = np.full(row_count, SERVE_RATES.get(condition, 1.0))
    if condition == BY_SELLER and "domain" in table.column_names:
        seller_indexes = table["domain"].combine_chunks().fill_null("").dictionary_encode().indices.to_numpy()
        serve_rates = rng.choice(_SELLER_SERVE_RATES, seller_indexes.max() + 1)[seller_indexes]
    elif condition == BY_SELLER:
        seller_indexes = rng.integers(3, size=row_count)
        serve_rates, extra_columns["features"] = (
            _SELLER_SERVE_RATES[seller_indexes],
            {"seller": np.array(["a", "b", "c"])[seller_indexes]},
        )
    elif condition == CURRENT_BID:
        informed_bids = np.round(1.6 * min_to_win * rng.lognormal(0, 0.35, row_count), 2)
        extra_columns["current_bid"] = np.minimum(np.maximum(informed_bids, floors), table["value"].to_numpy())
    auctions = get_runner(Shader("unshaded")).prepare_auctions(table, **extra_columns)
    auctions.rows["price_to_beat"] = np.where(rng.random(row_count) < serve_rates, min_to_win, np.inf)
    if condition == MIN_TO_WIN:
        auctions.rows["min_to_win"] = min_to_win
    return auctions, min_to_win, serve_rates


def create_shader(policy, overrides, seed):
    """Return a `Shader` for `policy`. `overrides` maps names of its parameters and constants to values."""
    parameters = {name: value for name, value in overrides.items() if name in Shader(policy).parameters}
    parameter_text = ",".join(f"{name}={value}" for name, value in parameters.items())
    shader = Shader(f"{policy}:{parameter_text}" if parameter_text else policy, seed)
    constants = {name: value for name, value in overrides.items() if name not in parameters}
    if constants:
        get_runner(shader).arrays.set_constants(constants)
    return shader


def compute_surplus_fraction(policy, overrides, log_name, condition, seed):
    """Return the surplus in percent of the maximum, with each auction weighted by its serve rate."""
    cached_auctions, min_to_win, serve_rates = prepare_auctions(log_name, condition, seed)
    auctions = PreparedAuctions(cached_auctions.rows.copy(), cached_auctions.keys)
    get_runner(create_shader(policy, overrides, seed)).run_batch(auctions, 0, 0)
    values, prices = auctions.rows["value"], auctions.rows["price"]
    surplus = (serve_rates * (values - prices) * (prices >= min_to_win)).sum()
    return 100 * surplus / (serve_rates * np.maximum(values - min_to_win, 0)).sum()


def compute_surplus_fractions(policy, overrides, log_names, conditions, seeds):
    """Return the surplus percentages, averaged over `seeds`, with shape (condition count, log count)."""
    cases = [(log_name, condition, seed) for condition in conditions for log_name in log_names for seed in seeds]
    for case in cases:
        prepare_auctions(*case)
    percentages = [*_THREAD_POOL.map(lambda case: compute_surplus_fraction(policy, overrides, *case), cases)]
    return np.reshape(percentages, (len(conditions), len(log_names), len(seeds))).mean(axis=2)


@cache
def create_market(preset, seed, row_count=300_000):
    """Return the prepared auctions, the ground truth of every tenth, and the optimal expected surplus of those."""
    (chunk,) = AuctionGenerator(replace(PRESETS[preset], rows=row_count), seed).generate_chunks(row_count)
    features = [name for name in chunk.log.schema.names if name not in (*RESERVED_COLUMNS, "click")]
    auctions = get_runner(Shader()).prepare_auctions(chunk.log, features=features)
    ground_truth = chunk.ground_truth[::10]
    auctions.rows["price_to_beat"] = chunk.log["market_price"]
    return auctions, ground_truth, compute_expected_surplus(ground_truth, compute_optimal_bids(ground_truth)).sum()


def compute_regret(overrides, preset, seed):
    """Return the regret of `landscape` with win/loss feedback, in percent of the optimal expected surplus."""
    auctions, ground_truth, optimal_surplus = create_market(preset, seed)
    bids = simulate_bids(create_shader("landscape", overrides, seed), auctions, 0)
    return 100 - 100 * compute_expected_surplus(ground_truth, bids[::10]).sum() / optimal_surplus
