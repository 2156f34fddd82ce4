"""Text and tables of an exchange study, shared by the terminal output and the HTML report."""

from bidshade.backtest.exchange_study import ExchangeStudy
from bidshade.backtest.exchange_study.exchange_table import ExchangeTable
from bidshade.backtest.exchange_study.recommendation import CONFIDENCE_THRESHOLD, Recommendation
from bidshade.backtest.exchange_study.strategies import StrategyComparison
from bidshade.report.tables import (
    MISSING_CELL,
    TableRow,
    TextTable,
    create_money_cell,
    create_table,
    format_relative_change,
)

_MAX_LISTED_COUNT = 5  # names of excluded exchanges


def format_recommendation(recommendation: Recommendation) -> str:
    """Return a paragraph with the recommended exchange, its confidence, and the exchanges that were excluded."""
    if recommendation.best_ctr_exchange is None:
        return f"There are no clicks, so click rates cannot be compared. {recommendation.exchange} is the cheapest."
    text = _format_exchange_choice(recommendation)
    if excluded := recommendation.too_little_data:
        names = ", ".join(excluded[:_MAX_LISTED_COUNT]) + " and others" * (len(excluded) > _MAX_LISTED_COUNT)
        text += (
            f" That excludes {names}, for lack of data. "
            f"With every exchange included, the probability is {recommendation.confidence_among_all or 0:.0%}."
        )
    return text


def _format_exchange_choice(recommendation: Recommendation) -> str:
    verb = "the best guess is" if recommendation.too_few_clicks else "buy on"
    text = (
        f"To give up at most {recommendation.alpha * 100:g}% of the best click rate, {verb} {recommendation.exchange}. "
    )
    if recommendation.exchange == recommendation.best_ctr_exchange:
        text += "It most likely has the best click rate, and no cheaper exchange comes close enough. "
    else:
        text += (
            f"Against {recommendation.best_ctr_exchange}, which most likely has the best, it gives up "
            f"{recommendation.ctr_given_up:.1%} of the click rate and costs {recommendation.cost_saved:.1%} less. "
        )
    if recommendation.confidence is None:
        return text + "This treats the rates as exact: the table has no counts from which to estimate their error."
    text += f"The probability that it is the right choice is {format_confidence(recommendation)}."
    if recommendation.too_few_clicks:
        text += " The clicks are too few to tell the exchanges apart; "
        if recommendation.more_impressions is None:
            return text + "no practical number of impressions would."
        text += (
            f"about {recommendation.more_impressions:,} more impressions would, "
            f"with {CONFIDENCE_THRESHOLD:.0%} confidence."
        )
    return text


def format_confidence(recommendation: Recommendation) -> str:
    if recommendation.confidence is None:
        return "unknown"
    return "over 99%" if recommendation.confidence > 0.99 else f"{recommendation.confidence:.0%}"


def create_exchange_table(table: ExchangeTable) -> TextTable:
    headers = ["Exchange", "Click rate", "CPM", "Cost per click"]
    rows: list[TableRow] = [
        [name, f"{ctr:.3%}", create_money_cell(cpm), create_money_cell(cpm / 1000 / ctr if ctr else None)]
        for name, ctr, cpm in zip(table.names, table.ctr, table.cpm, strict=True)
    ]
    if table.impressions and table.clicks:
        headers += ["Impressions", "Clicks"]
        for row, *counts in zip(rows, table.impressions, table.clicks, strict=True):
            row += [f"{count:,}" for count in counts]
    return create_table(headers, rows)


def format_regret_caption(study: ExchangeStudy) -> str:
    return (
        f"Means of {study.runs:,} simulated runs of {study.rounds:,} impressions. Quality regret is clicks short of "
        "1 - alpha times the best rate; cost regret is money paid above the right exchange's price."
    )


def create_regret_table(study: ExchangeStudy) -> TextTable:
    return create_table(
        ["Policy", "Alpha", "Quality regret", "Cost regret", "Clicks", "Spend"],
        [
            [
                result.policy,
                f"{result.alpha:g}",
                f"{result.quality_regret:,.2f}",
                f"{result.cost_regret:,.2f}",
                f"{result.expected_clicks:,.0f}",
                create_money_cell(result.spend),
            ]
            for result in study.results
        ],
    )


def format_strategy_assumptions(comparison: StrategyComparison) -> str:
    market = comparison.marketplace
    prices = "drawn from each exchange's rows of the log" if market.log else "simulated around each exchange's mean"
    formats = "".join(f"{name} is {auction}; " for name, auction in market.auction_formats.items())
    return (
        f"Means of {comparison.run_count} runs of {market.round_count:,} auctions at alpha {market.alpha:g}, "
        f"with values and prices {prices}. {formats}{'the others are' if formats else 'Every exchange is'} "
        "first-price. All strategies pace the same budget. Without routing the exchanges are used in rotation; "
        "without shading the bid is a fixed fraction of the value. "
        "Clicks are those expected at each exchange's rate, in proportion to value."
    )


def create_strategy_table(comparison: StrategyComparison) -> TextTable:
    baseline = comparison.results[-1]  # the strategy with neither routing nor shading
    return create_table(
        [
            "Strategy",
            "Cost per click",
            "Against neither",
            "Clicks",
            "Against neither",
            "Impressions",
            "Spend",
            "Most bought on",
        ],
        [
            [
                result.strategy,
                create_money_cell(result.cost_per_click),
                format_relative_change(result.cost_per_click, baseline.cost_per_click),
                f"{result.clicks:,.1f}",
                format_relative_change(result.clicks, baseline.clicks),
                f"{result.impressions:,.0f}",
                create_money_cell(result.spend),
                _format_top_exchange(result.shares),
            ]
            for result in comparison.results
        ],
    )


def _format_top_exchange(traffic_fractions: dict[str, float | None]) -> str:
    name = max(traffic_fractions, key=lambda name: traffic_fractions[name] or 0)
    return f"{name} ({traffic_fractions[name]:.0%})" if traffic_fractions[name] else MISSING_CELL
