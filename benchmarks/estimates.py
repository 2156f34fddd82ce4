"""Compare replay's estimates on logs without market prices against the true results of the same bids.

Usage: python benchmarks/estimates.py [real] [simulated]
"""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import LOG_NAMES, get_log_path, print_table, run_benchmarks

import bidshade
from bidshade.backtest.markets import PRESETS, simulate


def compute_past_means(groups, prices):
    """Return each row's mean of the earlier prices in its group, with `prices[0]` as one prior observation."""
    sums, counts, means = {}, {}, np.empty(len(prices))
    for row_index, (group, price) in enumerate(zip(groups, prices, strict=True)):
        means[row_index] = (sums.get(group, 0) + prices[0]) / (counts.get(group, 0) + 1)
        sums[group], counts[group] = sums.get(group, 0) + price, counts.get(group, 0) + 1
    return means


def create_censored_log(table, logging_policy, rng):
    """Return the log of a buyer that bids by `logging_policy`, and the true minimum to win of each row of `table`."""
    row_count, value = len(table), table["value"].to_numpy()
    floor = table["floor"].to_numpy() if "floor" in table.column_names else np.zeros(row_count)
    min_to_win = np.maximum(np.maximum(table["market_price"].to_numpy(), floor), 0.01)
    flat_bid, is_explored, extra_columns = 0.7 * value, rng.random(row_count) < 0.03, {}
    informed_bid = np.minimum(1.6 * min_to_win * rng.lognormal(0, 0.35, row_count), value)
    if logging_policy == "by past prices":
        groups = table["placement"].to_pylist() if "placement" in table.column_names else [0] * row_count
        bid = compute_past_means(groups, min_to_win) * rng.lognormal(0.1, 0.1, row_count)
    elif logging_policy == "informed, 3% explored":
        bid = np.where(is_explored, informed_bid * 0.2 * 8 ** rng.random(row_count), informed_bid)
        extra_columns = {
            "current_bid": round_to_ticks(informed_bid, floor, value),
            "explore_chance": np.full(row_count, 0.03),
        }
    elif logging_policy == "flat, 3% explored":
        bid = np.where(is_explored, flat_bid * 0.2 * 8 ** rng.random(row_count), flat_bid)
        extra_columns = {
            "current_bid": round_to_ticks(flat_bid, floor, value),
            "explore_chance": np.full(row_count, 0.03),
        }
    else:
        signal = np.log(min_to_win / np.maximum(value, 0.01)).clip(-4, 2)
        signal = (signal - signal.mean()) / signal.std() + 1.7 * rng.normal(size=row_count)
        bid = {
            "a model's own signal": 0.5 * value * np.exp(0.2 * signal),
            "random": value * rng.uniform(0.05, 1, row_count),
            "flat, 3% random": np.where(is_explored, value * rng.uniform(0.05, 1, row_count), flat_bid),
            "flat, jittered 30%": flat_bid * rng.uniform(0.7, 1.3, row_count),
            "informed": informed_bid,
        }.get(logging_policy, flat_bid)
    bid = round_to_ticks(bid, floor, value)
    won = bid >= min_to_win - 1e-9
    if logging_policy == "one exchange priced":
        exchange = table["exchange"].to_numpy() if "exchange" in table.column_names else rng.choice([*"abc"], row_count)
        extra_columns = {"exchange": exchange, "market_price": np.where(exchange == exchange[0], min_to_win, np.nan)}
    elif logging_policy == "a tenth priced":
        extra_columns = {"market_price": np.where(rng.random(row_count) < 0.1, min_to_win, np.nan)}
    columns = {name: table[name] for name in table.column_names if name != "market_price"}
    log = pa.table(columns | {"bid": bid, "won": won, "auction_id": np.arange(row_count)} | extra_columns)
    return log.filter(won) if logging_policy == "wins only" else log, min_to_win


def round_to_ticks(bid, floor, value):
    """Round `bid` down to a tick of 0.01 and raise it to `floor`. The result is NaN where it exceeds `value`."""
    bid = np.maximum(np.floor(np.minimum(bid, value) * 100 + 1e-9), np.maximum(np.ceil(floor * 100 - 1e-9), 1)) / 100
    return np.where(bid <= value + 1e-9, bid, np.nan)


LOGGING_POLICIES = (
    "random", "flat, 3% random", "flat, 3% explored", "informed, 3% explored", "a tenth priced",
    "flat, jittered 30%", "flat",
    "a model's own signal", "by past prices", "informed", "wins only", "one exchange priced",
)  # fmt: skip


def score_estimate(table, logging_policy, seed):
    """Replay one censored log and score its estimate. Return None if replay gives no estimate.

    The result holds the relative error of the surplus, the relative half-width of its interval, whether the intervals
    cover the true wins, spend and surplus, and whether a significant difference from the logged surplus has the wrong
    sign.
    """
    log, min_to_win = create_censored_log(table, logging_policy, np.random.default_rng(seed))
    result = bidshade.replay(log, seed=seed)
    result_json = result.as_json()
    if not (estimate := result_json["results"][0].get("estimate")):
        return None
    bids = result.bids()
    bid_prices = bids["bid"].to_numpy()
    won = bid_prices >= min_to_win[bids["auction_id"].to_numpy()] - 1e-9
    true_totals = {"wins": won.sum(), "spend": bid_prices[won].sum() / 1000}
    true_totals["surplus"] = (bids["value"].to_numpy() - bid_prices)[won].sum() / 1000
    is_covered = [
        estimate["intervals"][name][0] <= true_value <= estimate["intervals"][name][1]
        for name, true_value in true_totals.items()
    ]
    (low, high), true_value, logged_surplus = (
        estimate["intervals"]["surplus"],
        true_totals["surplus"],
        result_json["logged"]["surplus"],
    )
    has_wrong_sign = (low > logged_surplus > true_value) or (high < logged_surplus < true_value)
    return estimate["surplus"] / true_value - 1, (high - low) / 2 / true_value, *is_covered, has_wrong_sign


def print_estimate_table(title, tables, seeds):
    def compute_row(logging_policy):
        trials = [score_estimate(table, logging_policy, seed) for table in tables for seed in seeds]
        scores = np.array([score for score in trials if score], float).reshape(-1, 6)
        if not len(scores):
            return logging_policy, f"0 of {len(trials)}", *"-----"
        errors, half_widths, *coverage_columns, wrong_signs = scores.T
        coverage = " / ".join(f"{100 * column.mean():.0f}" for column in coverage_columns)
        metrics = (f"{100 * mean:.1f}" for mean in (errors.mean(), np.abs(errors).mean(), half_widths.mean()))
        return logging_policy, f"{len(scores)} of {len(trials)}", *metrics, f"{coverage}; {wrong_signs.sum():.0f} wrong"

    headers = [
        "Logging policy",
        "Estimates",
        "Mean error, %",
        "Absolute, %",
        "Interval, ±%",
        "Coverage of wins / spend / surplus, %; significant signs",
    ]
    print_table(title, headers, map(compute_row, LOGGING_POLICIES))


def report_real_logs(seeds=range(100, 105)):
    print_estimate_table("The four real logs", [pq.read_table(get_log_path(name)) for name in LOG_NAMES], seeds)


def report_simulated_markets(seeds=range(100, 103)):
    names = ("default", "drifting", "long-tail", "rarely-won", "thesis-2")
    tables = [pa.Table.from_batches(simulate(PRESETS[name], 60_000, seed=7)) for name in names]
    print_estimate_table("Five simulated markets", tables, seeds)


if __name__ == "__main__":
    run_benchmarks({"real": report_real_logs, "simulated": report_simulated_markets}, __doc__)
