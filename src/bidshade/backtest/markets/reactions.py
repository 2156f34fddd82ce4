"""Competitors and sellers that react to the buyer's bids.

A reaction is called with a chunk of auctions and the buyer's bids on it, in ticks, with 0 for no bid.
"""

from collections.abc import Callable

import numpy as np

from bidshade.backtest.markets.auctions import AuctionGenerator, SimulatedAuctions
from bidshade.backtest.markets.prices import FloatArray

Reaction = Callable[[SimulatedAuctions, FloatArray], None]

_DECAY_AUCTION_COUNT = 1000  # time constant of a reaction, in auctions of one placement
_CANDIDATE_BID_RATIOS = np.linspace(0.3, 1.0, 15)
_FLOOR_TO_MEAN_BID_RATIO = 0.9


def _compute_update_weight(auction_counts: FloatArray) -> FloatArray:
    return -np.expm1(-auction_counts / _DECAY_AUCTION_COUNT)


class ShadingCompetitors:
    """Open-market competitors that start by bidding their values, then move to the ratio with most recent surplus."""

    def __init__(self, generator: AuctionGenerator) -> None:
        self._bid_ratios = generator.open_market_ratio
        self._surplus_by_ratio = np.zeros((len(self._bid_ratios), len(_CANDIDATE_BID_RATIOS)))

    def __call__(self, chunk: SimulatedAuctions, bids: FloatArray) -> None:
        indices, competitor_bids = chunk.placement_indices, chunk.competitor_bids
        weights = _compute_update_weight(np.bincount(indices, minlength=len(self._bid_ratios)).astype(float))
        values = (competitor_bids.open_market_ticks / self._bid_ratios[indices])[:, None]
        would_win = values * _CANDIDATE_BID_RATIOS > np.maximum(bids, competitor_bids.other_max_ticks)[:, None]
        surplus = self._surplus_by_ratio
        surplus *= 1 - weights[:, None]
        np.add.at(surplus, indices, would_win * values * (1 - _CANDIDATE_BID_RATIOS))
        best_ratios = np.where(surplus.any(axis=1), _CANDIDATE_BID_RATIOS[surplus.argmax(axis=1)], self._bid_ratios)
        self._bid_ratios += weights * (best_ratios - self._bid_ratios)


class AdaptiveFloor:
    """A seller that moves each floor toward 90% of the buyer's mean bid. A skipped auction counts as a bid of 0."""

    def __init__(self, generator: AuctionGenerator) -> None:
        self._floor_ticks = generator.inventory.floor_ticks

    def __call__(self, chunk: SimulatedAuctions, bids: FloatArray) -> None:
        counts = np.bincount(chunk.placement_indices, minlength=len(self._floor_ticks)).astype(float)
        mean_bid = np.bincount(chunk.placement_indices, bids, len(self._floor_ticks)) / np.maximum(counts, 1)
        self._floor_ticks += _compute_update_weight(counts) * (_FLOOR_TO_MEAN_BID_RATIO * mean_bid - self._floor_ticks)
