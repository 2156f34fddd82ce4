"""Small simulated logs that several test modules share."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from bidshade.backtest.markets import PRESETS, simulate

EXCHANGE_RATES_CSV = "exchange,ctr,cpm\nexpensive,0.050,2.0\ncheap,0.049,1.0\npoor,0.005,0.9\n"


def simulate_auctions(row_count=4000):
    return pa.Table.from_batches(simulate(replace(PRESETS["default"], placements=12, ctr=0.03), row_count))


def create_interaction_log(main_feature, row_count=30_000):
    """Return a log whose prices depend on `main_feature`, less on country x browser, and not on `noise`."""
    rng = np.random.default_rng(0)
    main, country, browser, noise = rng.integers(4, size=(4, row_count))
    log_prices = 0.35 * (main - 1.5) + 0.25 * (-1) ** (country + browser) + rng.normal(0, 0.3, row_count)
    categories = {main_feature: main, "country": country, "browser": browser, "noise": noise}
    return pa.table(
        {"value": rng.uniform(1.5, 3, row_count).round(2), "market_price": (0.7 * np.exp(log_prices)).round(2)}
        | {name: column.astype(str) for name, column in categories.items()}
    )
