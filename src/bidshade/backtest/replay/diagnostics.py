"""Caveats and notes for a backtest. A caveat may invalidate the saving, so it is shown next to it."""

from collections.abc import Iterator

import pyarrow.compute as pc

from bidshade.backtest.estimation.randomization import LogRandomization
from bidshade.backtest.replay.config import ALL_CAMPAIGNS, WIN_LOSS, ReplayConfig
from bidshade.backtest.replay.results import LOGGED_BID_CONTROL, Backtest
from bidshade.backtest.replay.training_overlap import has_training_overlap
from bidshade.budgeting.budget import normalize_campaign_name
from bidshade.budgeting.goals import parse_goal
from bidshade.core.spec import parse_spec
from bidshade.logs.log import Log
from bidshade.shading.registry import POLICIES

# Thresholds for caveats. They are round values, not derived ones.
_MIN_MEAN_VALUE_TICKS, _MIN_WIN_COUNT, _MAX_BID_MISMATCH_FRACTION = 10, 100, 0.05

ONLY_WINS_WARNING = (
    "Every bid in the log won, and it has no market prices. It cannot show whether a lower bid would lose, so nothing "
    "is learned or estimated from it. Log the lost bids too."
)
_DATA_COLLECTION_ADVICE = (
    "Collect the minimum bid to win on both wins and losses, or randomise 3% of bids, as the service's "
    "`explore` setting does, and log their explore_chance."
)


def generate_caveats(backtest: Backtest, randomization: LogRandomization | None) -> Iterator[str]:
    """Yield the warnings that may invalidate the saving. `randomization` is None for a fully priced log."""
    log, config, first_result = backtest.log, backtest.config, backtest.results[0]
    if log.outcomes.has_only_wins:
        yield from log.outcomes.notes
        yield ONLY_WINS_WARNING
    elif randomization and not all(result.measured_metrics for result in backtest.results):
        if not all(result.measured_metrics or result.estimated_metrics for result in backtest.results):
            cause = randomization.rejection_reason or "too few of its random bids are near the policy's bids"
            advice = "Collect more of them." if randomization.has_propensities else _DATA_COLLECTION_ADVICE
            yield f"The log cannot support an estimate: {cause}. {advice}"
        elif randomization.has_random_price_sample:
            yield (
                "The estimate assumes that the rows with a price are a random sample, since no logged column predicts "
                "them. It is biased if prices are reported selectively. Collect them on every row of one exchange."
            )
        elif not randomization.has_propensities:
            yield (
                "The estimate assumes that the logged bids vary at random, since no logged column predicts them. "
                "It is biased if they do not. Mark random bids with an explore_chance column to confirm this."
            )
        yield (
            "Bounds and estimates cover the policy's bids in this replay, where it learned mostly from logged bids. "
            "In production it learns from its own results and bids differently, so only a holdout can prove its saving."
        )
    counts = log.current_bid_counts
    if counts.missing_count and backtest.current_bid_result:
        fallback = (
            "the logged bid" if "bid" in log.columns else "the value, which overstates the saving if you bid less"
        )
        yield f"current_bid is empty on {counts.missing_count:,} row(s). On those rows the control is {fallback}."
    if counts.mismatch_count > _MAX_BID_MISMATCH_FRACTION * log.rows and not backtest.current_bid_result:
        yield (
            f"The logged bid differs from current_bid on {counts.mismatch_count:,} rows. Without market "
            "prices the current bids cannot be scored, so the saving is against the logged bids. "
            "Replay a log from before the rollout."
        )
    if (model := config.load_initial_model()) and has_training_overlap(model, log):
        yield (
            "The model was trained on auctions of this log, so it has seen their results and the saving is "
            "overstated. Replay a later log."
        )
    total, tick = backtest.unshaded_result.total_aggregates, config.resolve_tick()
    if 0 < (mean_value := total["value_sum"] / total["auction_count"]) < _MIN_MEAN_VALUE_TICKS * tick:
        yield (
            f"The mean value is {mean_value:.3g} and the tick is {tick:g}, which leaves few or no prices to bid. "
            "Give --price-unit if the log's prices are not CPM, or else a smaller --tick."
        )
    if first_result.measured_metrics and first_result.measured_metrics.wins < _MIN_WIN_COUNT:
        yield f"The result is based on only {first_result.measured_metrics.wins:,.0f} wins. Replay a longer log."
    if config.budgets and backtest.control.name == LOGGED_BID_CONTROL:
        yield "The logged bids were not held to this budget. Compare the spend for the same value, not the surplus."


def generate_notes(backtest: Backtest) -> Iterator[str]:
    """Yield remarks on the log and the configuration that do not invalidate the saving."""
    log, config = backtest.log, backtest.config
    yield from log.notes
    model_policy = model.definition if (model := config.load_initial_model()) else None
    for policy in (result.policy for result in backtest.results):
        definition, _ = parse_spec(policy, POLICIES)
        if definition.needs_min_to_win and config.resolve_feedback_mode(log) == WIN_LOSS:
            yield f"{policy} is designed for --feedback min-to-win, and performs worse without it."
        if model_policy not in (None, definition) and definition.structural_parameters + definition.state_fields:
            yield f"{policy} starts cold: the model was trained with a different policy."
        if not definition.supports_goals and any(parse_goal(goal).target for goal in config.goals.values()):
            yield f"{policy} does not support goals such as roas, and ignores them."
    if "auction_type" in log.columns:
        yield "Second-price and fixed-price auctions are not shaded, and pay the market's price."
    for campaign in _find_missing_campaigns(log, config):
        yield f"The budget for {campaign!r} has no effect: the log has no such campaign."
    logged_metrics = backtest.logged_metrics
    if logged_metrics and {"click", "conversion"} & log.columns and logged_metrics.wins < backtest.auction_count:
        yield "Only logged wins can have clicks or conversions, so the counts for other bids are too low."


def _find_missing_campaigns(log: Log, config: ReplayConfig) -> list[str]:
    missing_names = {*config.campaigns} - {ALL_CAMPAIGNS}
    for batch in log.batches() if missing_names and "campaign" in log.columns else ():
        batch_names = set(map(normalize_campaign_name, pc.unique(batch.campaign).to_pylist()))
        missing_names = {name for name in missing_names if normalize_campaign_name(name) not in batch_names}
        if not missing_names:
            break
    return sorted(missing_names)
