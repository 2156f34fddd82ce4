"""Canonical column names, and the normalization that matches a file's headers to them."""

import re
import unicodedata
from functools import lru_cache

from bidshade.core.categories import STANDARD_FEATURES
from bidshade.logs.options import PRICE_COLUMNS

FLAG_COLUMNS = ("won", "click", "conversion")
RATE_COLUMNS = ("ctr", "served_share", "explore_chance")
NUMERIC_COLUMNS = (
    "value",
    "market_price",
    "floor",
    "timestamp",
    "bid",
    "current_bid",
    "exchange_minimum",
    "paid",
    *RATE_COLUMNS,
    *FLAG_COLUMNS,
)
CATEGORY_COLUMNS = ("placement", "campaign", "auction_type")
AUCTION_ID = "auction_id"
# Row weights are read under another name, because a feature or passthrough column may also be named `weight`.
WEIGHT, ROW_WEIGHT = "weight", "__row_weight"
OUTCOME_COLUMNS = ("market_price", "exchange_minimum", "bid", "paid", *FLAG_COLUMNS)
CANONICAL_COLUMNS = tuple(
    dict.fromkeys((*NUMERIC_COLUMNS, *CATEGORY_COLUMNS, *STANDARD_FEATURES, *PRICE_COLUMNS, AUCTION_ID))
)


SQL_HINT = "use --sql; docs/logs.md has recipes"


@lru_cache(maxsize=4_096)
def normalize_name(name: str) -> str:
    """Return `name` without case, spaces, punctuation or a currency code: `Market Price (USD)` is `marketprice`."""
    return re.sub(r"\([A-Z]{3}\)|[\W_]", "", unicodedata.normalize("NFKC", name)).casefold()


def to_canonical_name(name: str) -> str:
    """Return the canonical column that `name` matches after normalization, or else `name`."""
    return next((column for column in CANONICAL_COLUMNS if normalize_name(column) == normalize_name(name)), name)
