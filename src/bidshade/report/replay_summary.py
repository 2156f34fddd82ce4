"""The headline, summary and cards of a replay, which describe its first policy.

A result is stated as fact only if the log determines every outcome. Otherwise it is given as bounds or an estimate.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from bidshade.backtest.estimation.aggregates import divide_or_none
from bidshade.backtest.replay.result_tables import build_segments_table
from bidshade.backtest.replay.results import LOGGED_BID_CONTROL, UNSHADED_CONTROL, Backtest, PolicyRuns
from bidshade.core.spec import parse_policy_name
from bidshade.report.page import Card
from bidshade.report.replay_tables import CONTROL_NAMES
from bidshade.report.tables import format_money, format_percent, format_relative_change

_MAX_EXCHANGE_COUNT = 3


def format_headline(backtest: Backtest) -> str:
    """Return the report's title: the gain against the control, or against the best flat ratio if that is unshaded."""
    result, (control_name, control) = backtest.results[0], backtest.control
    metrics, control_text = result.measured_metrics, f"Against {CONTROL_NAMES[control_name]}"
    if not metrics:
        low, high = _compute_saving_range(backtest, result.estimate_intervals or result.metric_bounds)
        if low > 0 or high < 0:
            verb = f"{'probably ' * bool(result.estimated_metrics)}have {'saved' if low > 0 else 'lost'}"
            amounts = _format_money_range(sorted((abs(low), abs(high))), backtest)
            return f"{control_text}, shading would {verb} {amounts}"
        return "This log cannot tell whether shading would beat your logged bids"
    if control is None or not (metrics.wins and control.wins):
        return f"{result.policy} would have won {metrics.wins:,.0f} of {backtest.auction_count:,} auctions"
    baseline = backtest.find_equal_value_baseline(metrics, use_control=False)
    if control_name != UNSHADED_CONTROL or baseline is None:
        return f"{control_text}, shading would have {_format_gain(metrics.surplus - control.surplus, backtest)}"
    difference = _format_relative_difference(metrics.spend, baseline.spend)
    return f"Against the best flat ratio, shading would have spent {difference} for the same value"


def format_summary(backtest: Backtest) -> list[str]:
    """Return the summary's paragraphs, of which the first is self-contained. `backtest.caveats` are not included."""
    result, (control_name, control) = backtest.results[0], backtest.control
    if not result.measured_metrics or control is None:
        return [*_format_unmeasured_summary(backtest, result), *_format_priced_exchanges(backtest)]
    metrics, currency = result.measured_metrics, backtest.log.currency
    pacing_text = ", paced to the same budget" * bool(backtest.config.budgets and control_name != LOGGED_BID_CONTROL)
    lead = (
        f"Against {CONTROL_NAMES[control_name]}{pacing_text}, {result.policy} would have "
        f"{_format_gain(metrics.surplus - control.surplus, backtest)} {_format_period(backtest)}."
    )
    if baseline := backtest.find_equal_value_baseline(metrics, use_control=control_name != UNSHADED_CONTROL):
        baseline_text = (
            f"the best flat ratio that buys the same value, {baseline.multiplier:.2f} of the value"
            if control_name == UNSHADED_CONTROL
            else f"those bids times {baseline.multiplier:.2f}, which buys the same value"
        )
        lead += f" Against {baseline_text}, it spends {_format_relative_difference(metrics.spend, baseline.spend)}: "
        lead += f"{format_money(metrics.spend)} instead of {format_money(baseline.spend, currency)}."
    details = (
        f"Against {CONTROL_NAMES[control_name]}, wins go from {control.wins:,.0f} to {metrics.wins:,.0f}, "
        f"spend from {format_money(control.spend)} to {format_money(metrics.spend, currency)}, and the cost of "
        f"1,000 impressions from {format_money(control.avg_cpm)} to {format_money(metrics.avg_cpm, currency)}."
    )
    advice = " If you already shade, add your bids to the log as current_bid, for the saving against them."
    return [lead, details + advice * (control_name == UNSHADED_CONTROL)]


def format_glossary(backtest: Backtest) -> str:
    """Return definitions of the terms that the summary uses."""
    is_default = parse_policy_name(backtest.results[0].policy) == "landscape"
    return (
        "Surplus is value minus price paid, over the wins."
        + " Money is in the log's currency." * (not backtest.log.currency)
        + " landscape is bidshade's default policy, which learns the win probability of each price." * is_default
    )


def create_cards(backtest: Backtest) -> list[Card]:
    """Return the header's key metrics: measured changes if possible, otherwise an estimate and bounds."""
    result, (control_name, control) = backtest.results[0], backtest.control
    metrics, control_text = result.measured_metrics, f"against {CONTROL_NAMES[control_name]}"
    if metrics is None or control is None:
        bounds_text = _format_money_range(_compute_saving_range(backtest, result.metric_bounds), backtest)
        cards = [Card("Surplus gained, hard bounds", bounds_text, control_text)]
        if result.estimated_metrics:
            interval_text = _format_money_range(_compute_saving_range(backtest, result.estimate_intervals), backtest)
            cards.insert(0, Card("Surplus gained, estimated", interval_text, f"a 95% interval, {control_text}"))
        totals = result.total_aggregates
        undecided_percent = format_percent(divide_or_none(totals["undecided_count"], totals["bid_count"]))
        return [*cards, Card("Bids left undecided", undecided_percent, "the log does not say if they win")]
    spend_text = _format_money_range((control.spend, metrics.spend), backtest)
    cards = [
        Card("Surplus gained", format_money(metrics.surplus - control.surplus, backtest.log.currency), control_text),
        Card("Spend", format_relative_change(metrics.spend, control.spend), spend_text),
        Card("Wins", format_relative_change(metrics.wins, control.wins), f"{control.wins:,.0f} to {metrics.wins:,.0f}"),
    ]
    is_unshaded = control_name == UNSHADED_CONTROL
    if baseline := backtest.find_equal_value_baseline(metrics, use_control=not is_unshaded):
        detail = f"against {'the value' if is_unshaded else 'your bids'} times {baseline.multiplier:.2f}"
        card = Card("Spend for the same value", format_relative_change(metrics.spend, baseline.spend), detail)
        cards.insert(0 if is_unshaded else len(cards), card)
    return cards


def _format_surplus_change(gain: float, backtest: Backtest) -> str:
    return f"{'saved' if gain >= 0 else 'lost'} {format_money(abs(gain), backtest.log.currency)} in surplus"


def _format_gain(gain: float, backtest: Backtest) -> str:
    """Format `gain` as money and, unless the control bids the value, as a fraction of the control's surplus."""
    name, metrics = backtest.control
    text = _format_surplus_change(gain, backtest)
    if name != UNSHADED_CONTROL and metrics and metrics.surplus > 0:
        text += f" ({gain / metrics.surplus:+.1%})"
    return text


def _format_relative_difference(value: float, baseline: float) -> str:
    return f"{abs(value / baseline - 1):.1%} {'less' if value <= baseline else 'more'}"


def _format_money_range(bounds: Sequence[float], backtest: Backtest) -> str:
    return f"{format_money(bounds[0])} to {format_money(bounds[1], backtest.log.currency)}"


def _format_period(backtest: Backtest) -> str:
    days = dict.fromkeys(f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d}" for timestamp in backtest.time_span or ())
    return f"over {backtest.auction_count:,} auctions" + f" of {' to '.join(days)}" * bool(days)


def _compute_saving_range(backtest: Backtest, metric_bounds: Mapping[str, Sequence[float]]) -> list[float]:
    """Return the surplus bounds in `metric_bounds`, minus the control's surplus if that is known."""
    control = backtest.control.metrics
    return [bound - (control.surplus if control else 0.0) for bound in metric_bounds["surplus"]]


def _format_unmeasured_summary(backtest: Backtest, result: PolicyRuns) -> list[str]:
    """Return the summary's paragraphs for a log that leaves some bids undecided."""
    control = backtest.control.metrics
    bounds_text = (
        "If every bid that the log leaves undecided lost, or every one won, the change in surplus would be "
        f"{_format_money_range(_compute_saving_range(backtest, result.metric_bounds), backtest)}."
    )
    if not (result.estimated_metrics and control):
        reason = "holds only wins" if backtest.log.outcomes.has_only_wins else "lacks prices"
        return [
            f"Against your logged bids, the saving of {result.policy} {_format_period(backtest)} can be neither "
            f"measured nor estimated, because the log {reason}.",
            bounds_text,
        ]
    low, high = _compute_saving_range(backtest, result.estimate_intervals)
    gain_text = _format_surplus_change(result.estimated_metrics.surplus - control.surplus, backtest)
    return [
        f"Against your logged bids, {result.policy} would have {gain_text} "
        f"{_format_period(backtest)}. That is an estimate, not a measurement: the 95% interval of the change is "
        f"{_format_money_range((low, high), backtest)}{', which may be a saving or a loss' * (low <= 0 <= high)}.",
        bounds_text,
    ]


def _format_priced_exchanges(backtest: Backtest) -> Iterator[str]:
    """Yield a sentence with the exact result on each exchange for which the log has every price."""
    priced_exchanges = backtest.log.outcomes.priced_exchanges
    if priced_exchanges and "exchange" in backtest.unshaded_result.runs[0].segments:
        rows = build_segments_table(replace(backtest, results=backtest.results[:1]), "exchange", False).to_pylist()
        exact_rows = [row for row in rows if row["exchange"] in priced_exchanges and row["saving_against_control"]]
        for row in exact_rows[:_MAX_EXCHANGE_COUNT]:
            yield (
                f"On {row['exchange']}, whose {row['auctions']:,} auctions have prices, the result is exact: it would "
                f"have {_format_surplus_change(row['saving_against_control']['surplus'], backtest)}."
            )
