"""Replay a log through a shader, one batch at a time."""

import math
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidshade.backtest.estimation.observations import ReplayedBatch, create_observations
from bidshade.backtest.replay.config import (
    ALL_CAMPAIGNS,
    CONTROL_POLICY,
    MIN_TO_WIN,
    UNSHADED_POLICY,
    UNTIMED_LOG_SPAN_SECONDS,
    ReplayConfig,
)
from bidshade.core.errors import InputError
from bidshade.core.prices import create_tick
from bidshade.logs.batch import AuctionBatch
from bidshade.logs.log import Log
from bidshade.logs.streams import prefetch_items
from bidshade.shading.auctions import PreparedAuctions
from bidshade.shading.limits import NO_LIMITS, Limits
from bidshade.shading.runtime.budget_calls import NO_BUDGET
from bidshade.shading.runtime.engine import NOTICE_IMMEDIATE, NOTICE_LATE_WIN
from bidshade.shading.runtime.runner import get_runner
from bidshade.shading.shader import Shader


def get_control_bids(batch: AuctionBatch) -> NDArray[np.float64] | None:
    """Return each row's current bid, or else its logged bid. 0 means no bid, and NaN means bid the value."""
    if batch.bid is None:
        return batch.current_bid
    logged_bids = np.nan_to_num(batch.bid)
    return (
        logged_bids
        if batch.current_bid is None
        else np.where(np.isnan(batch.current_bid), logged_bids, batch.current_bid)
    )


def replay_log(log: Log, shader: Shader, config: ReplayConfig, seed: int = 0) -> Iterator[ReplayedBatch]:
    """Yield each batch of `log` after `shader` has bid on it.

    On a row without a market price, the shader learns from the logged bid and its result, as in shadow mode.
    """
    # The last `delay_auctions` rows, whose feedback is delivered during the next batch.
    pending: PreparedAuctions | None = None
    with closing(prefetch_items(_iterate_prepared_batches(log, shader, config, seed))) as batches:
        for replayed in batches:
            auctions = replayed.auctions
            if pending is not None:
                auctions = PreparedAuctions.concatenate((pending, auctions))
            first_index = len(auctions) - len(replayed.auctions)
            get_runner(shader).run_batch(auctions, first_index, config.delay_auctions)
            pending = auctions[-config.delay_auctions :] if config.delay_auctions else None
            yield replayed._replace(auctions=auctions[first_index:])


def _iterate_prepared_batches(log: Log, shader: Shader, config: ReplayConfig, seed: int) -> Iterator[ReplayedBatch]:
    start = 0
    for batch in config.iterate_batches(log):
        try:
            yield _prepare_batch(log, shader, config, batch, start, seed)
        except InputError as error:
            raise InputError(f"{log.name}, counting from auction {start + 1:,}: {error}") from error
        start += len(batch)


def _prepare_batch(
    log: Log, shader: Shader, config: ReplayConfig, batch: AuctionBatch, start: int, seed: int
) -> ReplayedBatch:
    """Convert `batch`, whose first row is row `start` of the log, to auctions with the feedback that it supports."""
    campaigns = config.campaigns
    campaign = None if not campaigns else ALL_CAMPAIGNS if ALL_CAMPAIGNS in campaigns else batch.campaign
    auctions = get_runner(shader).prepare_auctions(
        batch.value,
        batch.placement,
        batch.floor,
        batch.features,
        timestamp=batch.timestamp,
        campaign=campaign,
        auction=batch.auction_type,
        current_bid=get_control_bids(batch) if shader.definition.is_control else batch.current_bid,
    )
    rows = auctions.rows
    # Limits follow each row's own campaign, even under a budget for the whole log. The baselines have none, since
    # they stand for the buyer's present bids.
    is_baseline, registry = shader.name in (UNSHADED_POLICY, CONTROL_POLICY), get_runner(shader).campaigns
    if registry.limits or config.limits != Limits():
        limits = NO_LIMITS if is_baseline else config.limits.to_kernel_limits()
        rows["min_bid"], rows["max_bid"], rows["max_shade"] = limits
        if batch.campaign is not None and not is_baseline:
            registry.fill_limit_fields(rows, batch.campaign.fill_null(""))
    if config.uses_model_goals and batch.campaign is not None and registry.by_name:
        registry.fill_budget_fields(rows, batch.campaign.fill_null(""))
        rows["account_index"] = NO_BUDGET
    if batch.weight is not None:
        rows["weight"] = get_runner(shader).validate_weights(batch.weight, len(batch))
    if campaigns and batch.timestamp is None:
        rows["budget_time"] = np.arange(start, start + len(batch)) * (UNTIMED_LOG_SPAN_SECONDS / log.rows)
    observations = create_observations(batch, rows["floor"], create_tick(shader.tick))
    price, observations["pays_bid"], observations["serve_rate"] = observations["min_to_win_high"], rows["shaded"], 1.0
    if log.has_all_prices:
        rows["price_to_beat"] = price
    else:
        is_priced = observations["min_to_win_low"] == price
        # Training on a log with only wins would imply that every price wins.
        rows["observed_price"] = observations["logged_bid"] * (not log.outcomes.has_only_wins)
        rows["won"] = observations["logged_won"]
        # If a price's presence depends on the logged result, deciding the policy's bids by it biases the feedback.
        is_usable = is_priced & ((observations["logged_bid"] == 0) | log.outcomes.has_unbiased_prices(batch))
        rows["price_to_beat"] = np.where(is_usable, price, 0)
        price = np.where(is_priced, price, math.nan)
    if config.resolve_feedback_mode(log) == MIN_TO_WIN:
        rows["min_to_win"] = price
        if (minimum := batch.exchange_minimum) is not None:
            rows["min_to_win"] = np.where(np.isnan(minimum), price, np.minimum(minimum, price))
    _simulate_win_delivery(log, config, batch, rows, observations, np.random.default_rng([seed, start]))
    return ReplayedBatch(start, batch, auctions, observations)


def _simulate_win_delivery(
    log: Log,
    config: ReplayConfig,
    batch: AuctionBatch,
    rows: NDArray[Any],
    observations: NDArray[Any],
    rng: np.random.Generator,
) -> None:
    """Mark wins as unserved or late, in place. All policies with the same seed get the same random draws."""
    serve_rate = batch.served_share if config.serve_rate is None else config.serve_rate
    if (config.serve_rate or config.late_win_fraction) and not log.has_all_prices:
        raise InputError(f"served and late_wins need every auction's market_price, which {log.name} lacks")
    if serve_rate is not None:
        # On a row without a price, the logged result already reflects whether the win was served.
        is_priced = observations["min_to_win_low"] == observations["min_to_win_high"]
        serve_rate = np.where(is_priced, np.nan_to_num(serve_rate, nan=1.0), 1.0)
        is_served = rng.random(len(rows)) < serve_rate
        rows["price_to_beat"][~is_served & (rows["price_to_beat"] > 0)] = math.inf
        # Scoring by the probability removes sampling noise. A budget is charged by the draw, so then score the draw.
        observations["serve_rate"] = is_served if config.budgets else serve_rate
    if config.late_win_fraction:
        is_late = rng.random(len(rows)) < config.late_win_fraction
        rows["notice_timing"] = np.where(is_late, NOTICE_LATE_WIN, NOTICE_IMMEDIATE)
