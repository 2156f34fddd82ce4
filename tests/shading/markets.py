"""Small seeded markets, and helpers that run a shader on them."""

import numpy as np

from bidshade.shading.runtime.runner import get_runner

FEATURES = ("exchange",)


def generate_auctions(size, seed=0, level=0.8, spread=0.4, scale=1.0):
    """Return columns of auctions on four placements, with competing prices log-normal around `level` CPM."""
    rng = np.random.default_rng(seed)
    placement_index = rng.integers(4, size=size)
    floor = rng.choice([0.0, 0.0, 0.3], size)
    price = level * np.array([0.7, 0.9, 1.1, 1.4])[placement_index] * rng.lognormal(0, spread, size)
    cents = {
        "value": np.round(rng.uniform(150, 350, size)),
        "floor": floor * 100,
        "price_to_beat": np.ceil(np.maximum(price, floor) * 100),
    }
    return {name: np.round(column * scale / 100, 8) for name, column in cents.items()} | {
        "placement": np.array(["top", "side", "föot", "video"])[placement_index],
        "exchange": rng.choice(["adx1", "adx2", ""], size),
        "timestamp": 1.7e9 + 60.0 * np.arange(size),
    }


def slice_auctions(auctions, start, end=None):
    return {name: column[start:end] for name, column in auctions.items()}


def to_bid_arguments(auctions):
    """Return `auctions` as keyword arguments for `bid_many` and `prepare_auctions`."""
    columns = {name: auctions[name] for name in ("placement", "floor", "timestamp", "campaign", "win_rate")
             if name in auctions}  # fmt: skip
    return {"values": auctions["value"], "features": {name: auctions[name] for name in FEATURES}, **columns}


def bid_on_row(shader, auctions, index, **arguments):
    row = {name: column[index].item() for name, column in auctions.items()}
    features = {name: row[name] for name in FEATURES}
    return shader.bid(row["value"], row["placement"], row["floor"], features, timestamp=row["timestamp"], **arguments)


def run_single_calls(shader, auctions, delay=0, report_min_to_win=True):
    """Call `bid` per row, and `observe` `delay` bids later. Return the prices, with 0 for no bid.

    With `report_min_to_win`, each result includes the minimum to win.
    """
    bids = []
    for index in range(len(auctions["value"])):
        bids.append(bid_on_row(shader, auctions, index))
        if index >= delay:
            bid, price_to_beat = bids[index - delay], auctions["price_to_beat"][index - delay]
            shader.observe(bid, (bid.price or 0) >= price_to_beat, price_to_beat if report_min_to_win else None)
    return [bid.price or 0.0 for bid in bids]


def replay_auctions(shader, auctions, delay=0, report_min_to_win=True):
    """Run the events of `run_single_calls` in one compiled loop. Return the AUCTION_ROW records."""
    prepared = get_runner(shader).prepare_auctions(**to_bid_arguments(auctions))
    prepared.rows["price_to_beat"] = auctions["price_to_beat"]
    if report_min_to_win:
        prepared.rows["min_to_win"] = auctions["price_to_beat"]
    get_runner(shader).run_batch(prepared, 0, delay)
    return prepared.rows


def compute_surplus_fraction(rows):
    surplus = (rows["value"] - rows["price"])[rows["won"]].sum()
    return surplus / np.maximum(rows["value"] - rows["price_to_beat"], 0).sum()


def get_model_state(shader):
    """Return the arrays that determine a shader's bids, as bytes that compare with ==."""
    local_names = ("recent", "queue", "pending")
    return {name: array.tobytes() for name, array in shader.state().arrays.items() if name not in local_names}
