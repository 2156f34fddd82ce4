"""Batch aggregation of a replay's bids into the `PathSums` of `routing.path_sums`."""

import numpy as np
import pyarrow as pa

from bidshade.backtest.estimation.observations import ReplayedBatch
from bidshade.logs.log import Log
from bidshade.routing.path_sums import (
    MAX_PRICE_TO_VALUE_RATIO,
    DomainPaths,
    PathSums,
    compute_surplus_terms,
    format_stratum_key,
)

_MAX_CHUNK_COUNT = 16
_KEY_COLUMNS = ["domain", "exchange", "placement"]
_SUM_COLUMNS = PathSums.__struct_fields__


class PathAggregator:
    """Aggregates shaded auctions by domain, exchange and placement.

    If the log has every price, it scores a bid equal to that price, so the result does not depend on the policy.
    Otherwise it scores the logged bids.
    """

    def __init__(self, log: Log) -> None:
        self._has_all_prices, self._chunks = log.has_all_prices, list[pa.Table]()

    def add_batch(self, replayed: ReplayedBatch) -> None:
        if self._has_all_prices:
            values, observations = replayed.auctions.rows["value"], replayed.observations
            prices = observations["min_to_win_high"]
            wins = prices <= values
        else:
            values, prices, wins, observations = replayed.logged_scoring_inputs
        features, placement = replayed.batch.features, replayed.batch.placement
        won = wins * observations["serve_rate"]
        capped_prices = np.minimum(prices, MAX_PRICE_TO_VALUE_RATIO * values)
        fraction, fraction_squared = compute_surplus_terms(capped_prices, np.maximum(values, 1e-12))
        keys = [
            features.get("domain", placement),
            features["exchange"],
            pa.repeat("", len(won)) if placement is None else placement.fill_null(""),
        ]
        columns = [*keys, np.ones(len(won)), won, won * fraction, won * fraction_squared]
        table = pa.table(columns, names=[*_KEY_COLUMNS, *_SUM_COLUMNS])
        self._chunks.append(table.filter((prices > 0) & (values > 0) & observations["pays_bid"]).drop_null())
        # Merge only when the new chunks outgrow the merged one, which keeps the total work linear.
        if len(self._chunks) > _MAX_CHUNK_COUNT and sum(map(len, self._chunks[1:])) > len(self._chunks[0]):
            self._chunks = [self._aggregate_chunks()]

    def get_domain_paths(self) -> DomainPaths:
        domain_paths: DomainPaths = {}
        for domain, exchange, placement, *totals in zip(*self._aggregate_chunks().to_pydict().values(), strict=True):
            stratum = format_stratum_key(placement, is_shaded=True)
            domain_paths.setdefault(domain, {}).setdefault(exchange, {})[stratum] = PathSums(*totals)
        return domain_paths

    def _aggregate_chunks(self) -> pa.Table:
        table = pa.concat_tables(self._chunks)
        totals = table.group_by(_KEY_COLUMNS, use_threads=False).aggregate([(name, "sum") for name in _SUM_COLUMNS])
        return totals.rename_columns(table.column_names)


def has_path_columns(log: Log) -> bool:
    return "exchange" in log.columns and bool({"domain", "placement"} & log.columns)
