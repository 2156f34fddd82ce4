"""Replay alternative policy settings on the start of a log, for the trade-off charts of a report."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bidshade.backtest.estimation.aggregates import ReplayMetrics, compute_decided_metrics
from bidshade.backtest.replay.comparison import run_backtest
from bidshade.backtest.replay.config import DEFAULT_TICK, ReplayConfig
from bidshade.backtest.replay.jobs import LogFiles, resolve_log
from bidshade.backtest.replay.results import ReplayControl
from bidshade.backtest.replay.workers import MapFunction
from bidshade.logs.log import Log

MAX_TRADEOFF_ROWS = 200_000  # bounds the time to replay all the settings
_KEEP_WINS_TARGETS = (0.6, 0.7, 0.8, 0.85, 0.9, 0.925, 0.95, 0.98)
_WIN_RATE_TARGETS = (0.1, 0.3, 0.5, 0.7, 0.9)
_MIN_WIN_PROBABILITIES = (0.05, 0.1, 0.2, 0.3, 0.5)


@dataclass(frozen=True)
class TradeoffPoint:
    """The result of one setting."""

    policy_spec: str  # in the syntax of --policy
    target: float  # the value of the swept parameter
    metrics: ReplayMetrics
    bid_count: float


@dataclass(frozen=True)
class Tradeoffs:
    """The points of each sweep, and the baselines on the same auctions."""

    auction_count: int
    unshaded_metrics: ReplayMetrics
    control: ReplayControl
    max_surplus_point: TradeoffPoint
    keep_wins_points: tuple[TradeoffPoint, ...]
    win_rate_points: dict[str, tuple[TradeoffPoint, ...]]  # by policy
    min_win_probability_points: tuple[TradeoffPoint, ...]


def compute_tradeoffs(
    log: Log | LogFiles, config: ReplayConfig, seeds: Sequence[int] = (0,), mapper: MapFunction = map
) -> Tradeoffs | None:
    """Return None for a log that lacks prices. Budgets and goals are omitted, since they would mask each setting."""
    loaded_log = resolve_log(log)
    if not loaded_log.has_all_prices:
        return None
    row_count = min(config.count_auctions(loaded_log), MAX_TRADEOFF_ROWS)
    config = replace(config, max_row_count=row_count, budgets={}, budget_period_seconds=None, goals={})
    # The default arms of `ts` are prices for DEFAULT_TICK, so scale them to keep their size in ticks.
    tick = config.resolve_tick()
    arm_arguments = "" if tick == DEFAULT_TICK else f",step={tick * 5:.12g},top={tick * 10_000:.12g}"
    sweeps = [
        {"landscape": 0.0},
        {f"landscape:keep_wins={fraction}": fraction for fraction in _KEEP_WINS_TARGETS},
        {f"landscape:win_rate={rate}": rate for rate in _WIN_RATE_TARGETS},
        {f"ts:target={rate}{arm_arguments}": rate for rate in _WIN_RATE_TARGETS},
        {f"landscape:min_chance={probability}": probability for probability in _MIN_WIN_PROBABILITIES},
    ]
    backtest = run_backtest(log, [spec for sweep in sweeps for spec in sweep], config, seeds, mapper=mapper)
    totals = {result.policy: result.total_aggregates for result in backtest.results}
    (default,), keep_wins, landscape, ts, min_probabilities = (
        tuple(
            TradeoffPoint(name, target, compute_decided_metrics(totals[name]), totals[name]["bid_count"])
            for name, target in sweep.items()
        )
        for sweep in sweeps
    )
    win_rates = {"landscape": landscape, "ts": ts}
    unshaded = compute_decided_metrics(backtest.unshaded_result.total_aggregates)
    return Tradeoffs(
        backtest.auction_count, unshaded, backtest.control, default, keep_wins, win_rates, min_probabilities
    )
