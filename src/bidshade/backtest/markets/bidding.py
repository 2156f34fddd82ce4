"""Run a shader in a simulated market, with the feedback that the scenario provides."""

import numpy as np

from bidshade.backtest.markets.auctions import AuctionGenerator, SimulatedAuctions
from bidshade.backtest.markets.prices import TICKS_PER_UNIT, FloatArray
from bidshade.backtest.replay.config import MIN_TO_WIN, WIN_LOSS
from bidshade.shading.auctions import PreparedAuctions
from bidshade.shading.runtime.engine import (
    NOTICE_IMMEDIATE,
    NOTICE_LATE_WIN,
    OMIT_IF_OUTBID,
    OMIT_IF_SERVED,
    OMIT_IF_UNSERVED,
)
from bidshade.shading.runtime.runner import get_runner
from bidshade.shading.shader import Shader

# The minimum to win is reported never, always, by every second exchange, after losses only, or after wins only.
SOME_EXCHANGES, LOSSES_ONLY, WINS_ONLY = "some-exchanges", "losses-only", "wins-only"
FEEDBACK_MODES = (WIN_LOSS, MIN_TO_WIN, SOME_EXCHANGES, LOSSES_ONLY, WINS_ONLY)
_WITHHELD_FLAGS_BY_MODE = {LOSSES_ONLY: OMIT_IF_SERVED | OMIT_IF_UNSERVED, WINS_ONLY: OMIT_IF_OUTBID | OMIT_IF_UNSERVED}


def get_serve_rates(chunk: SimulatedAuctions) -> FloatArray:
    """Return the probability that a win of each auction in `chunk` is served."""
    log = chunk.log
    return log["served_share"].to_numpy() if "served_share" in log.schema.names else np.ones(len(log))


def prepare_auctions(
    shader: Shader, chunk: SimulatedAuctions, generator: AuctionGenerator, feedback: str, late_wins: float = 0.0
) -> PreparedAuctions:
    """Return the auctions of `chunk` with their prices to beat and feedback. The result is valid for any policy.

    `feedback` is one of FEEDBACK_MODES, and `late_wins` is the fraction of win notices that are delayed.
    """
    auctions, log = get_runner(shader).prepare_auctions(chunk.log), chunk.log
    rows, (serve_draws, timing_draws) = auctions.rows, generator.condition_rng.random((2, len(log)))
    rows["price_to_beat"] = np.where(serve_draws < get_serve_rates(chunk), log["market_price"].to_numpy(), np.inf)
    rows["omit_minimum_flags"] = _WITHHELD_FLAGS_BY_MODE.get(feedback, 0)
    if feedback != WIN_LOSS:
        rows["min_to_win"] = log["exchange_minimum" if generator.market.exchange_price else "market_price"].to_numpy()
    if feedback == SOME_EXCHANGES:
        rows["min_to_win"][generator.inventory.exchange_indices[chunk.placement_indices] % 2 == 0] = np.nan
    if late_wins:
        rows["notice_timing"] = np.where(timing_draws < late_wins, NOTICE_LATE_WIN, NOTICE_IMMEDIATE)
    return auctions


def simulate_bids(shader: Shader, auctions: PreparedAuctions, delay: int) -> FloatArray:
    """Bid on and learn from `auctions`, with feedback `delay` auctions late. Return bids in ticks, 0 for no bid."""
    auctions = PreparedAuctions(auctions.rows.copy(), auctions.keys)
    get_runner(shader).run_batch(auctions, first_bid=0, delay=delay)
    return np.rint(auctions.rows["price"] * TICKS_PER_UNIT)
