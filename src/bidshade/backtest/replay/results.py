"""The results of a backtest: each policy's metrics, and its savings against the baselines."""

from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bidshade.backtest.estimation.aggregates import (
    REPLAY_AGGREGATES,
    ReplayMetrics,
    average_aggregates,
    compute_decided_metrics,
    compute_goal_metrics,
    compute_metric_bounds,
    compute_savings,
    sum_aggregates,
)
from bidshade.backtest.estimation.counterfactual import ESTIMATED_FIELDS
from bidshade.backtest.estimation.equal_value import EqualValueBaseline
from bidshade.backtest.replay.config import ReplayConfig
from bidshade.backtest.replay.jobs import ReplayRun
from bidshade.core.statistics import Estimate, compute_t_interval, return_metrics_to_dict
from bidshade.logs.log import Log

CURRENT_BID_CONTROL, LOGGED_BID_CONTROL, UNSHADED_CONTROL = "current", "logged", "value"  # `ReplayControl.name`
_METRIC_NAMES = [field.name for field in fields(ReplayMetrics)]


@dataclass(frozen=True)
class PolicyRuns:
    """One policy's runs, one per seed. Its metrics are means over the runs."""

    policy: str
    runs: tuple[ReplayRun, ...]

    @property
    def total_aggregates(self) -> Any:
        return self.aggregate_slices(slice(None))

    def aggregate_slices(self, slices: slice) -> Any:
        """Return one REPLAY_AGGREGATES record: the sum over `slices`, averaged over the runs."""
        totals = [np.array([sum_aggregates(run.slice_aggregates[slices])], REPLAY_AGGREGATES) for run in self.runs]
        return average_aggregates(totals)[0]

    @property
    def measured_metrics(self) -> ReplayMetrics | None:
        """The exact metrics, or None if the log does not determine the result of every bid."""
        return None if self.total_aggregates["undecided_count"] else compute_decided_metrics(self.total_aggregates)

    @property
    def metric_bounds(self) -> dict[str, tuple[float, float]]:
        return compute_metric_bounds(self.total_aggregates)

    @property
    def mean_estimate(self) -> NDArray[np.float64] | None:
        """The mean of the runs' estimates. None if the metrics are measured, or if any run has no estimate."""
        estimates = [run.estimate for run in self.runs if run.estimate is not None]
        return None if self.measured_metrics or len(estimates) < len(self.runs) else np.mean(estimates, axis=0)

    @property
    def estimated_metrics(self) -> ReplayMetrics | None:
        estimate = self.mean_estimate
        return None if estimate is None else self._estimate_to_metrics(estimate[:, 0])

    @property
    def estimate_intervals(self) -> dict[str, tuple[float, float]]:
        """95% intervals of `estimated_metrics`, by metric name."""
        if (estimate := self.mean_estimate) is None:
            return {}
        low, high = map(self._estimate_to_metrics, estimate.T[1:])
        return {name: (getattr(low, name), getattr(high, name)) for name in ("wins", "win_rate", "spend", "surplus")}

    @property
    def seed_intervals(self) -> dict[str, tuple[float, float]]:
        """95% intervals of the mean over seeds. They cover the policy's randomness, not the market's."""
        if len(self.runs) < 2 or not self.measured_metrics:
            return {}
        metrics = [compute_decided_metrics(run.total_aggregates) for run in self.runs]
        samples = {name: [getattr(run_metrics, name) for run_metrics in metrics] for name in _METRIC_NAMES}
        return {name: compute_t_interval(sample) for name, sample in samples.items() if None not in sample}

    def _estimate_to_metrics(self, totals: NDArray[np.float64]) -> ReplayMetrics:
        record = np.zeros(1, REPLAY_AGGREGATES)
        record[["auction_count", *ESTIMATED_FIELDS]] = self.total_aggregates["auction_count"], *totals
        return compute_decided_metrics(record[0])


@dataclass(frozen=True)
class ReplaySaving:
    """Gains over a baseline. Surplus is in currency units; `cpm_cut` and `wins_lost` are relative reductions."""

    surplus: float
    surplus_per_auction: float
    cpm_cut: float | None
    wins_lost: float | None


class ReplayControl(NamedTuple):
    """The buyer's existing bidding, against which the headline saving is measured."""

    name: str
    metrics: ReplayMetrics | None


@dataclass(frozen=True)
class Backtest:
    """The runs of all policies and baselines over one log."""

    log: Log
    config: ReplayConfig
    results: tuple[PolicyRuns, ...]
    unshaded_result: PolicyRuns  # bidding the value, under the same budgets
    current_bid_result: PolicyRuns | None  # bidding `current_bid`, if the log has it and every market price
    top_placements: tuple[str, ...]  # by traffic; empty unless `detail` was requested
    caveats: tuple[str, ...] = ()  # warnings that may invalidate the saving
    notes: tuple[str, ...] = ()  # the caveats, followed by less important remarks

    @property
    def auction_count(self) -> int:
        return self.config.count_auctions(self.log)

    @property
    def logged_metrics(self) -> ReplayMetrics | None:
        slices = self.unshaded_result.runs[0].logged_slice_aggregates
        return None if slices is None else compute_decided_metrics(sum_aggregates(slices))

    @property
    def control(self) -> ReplayControl:
        """The first available of the current bids, the logged bids, and bidding the value."""
        if self.current_bid_result:
            return ReplayControl(CURRENT_BID_CONTROL, self.current_bid_result.measured_metrics)
        if self.logged_metrics:
            return ReplayControl(LOGGED_BID_CONTROL, self.logged_metrics)
        return ReplayControl(UNSHADED_CONTROL, self.unshaded_result.measured_metrics)

    @property
    def time_span(self) -> tuple[float, float] | None:
        """The log's first and last timestamps, or None if it has none or was only partly replayed."""
        return self.log.span if self.auction_count == self.log.rows else None

    def find_equal_value_baseline(self, metrics: ReplayMetrics | None, use_control: bool) -> EqualValueBaseline | None:
        """Find the multiplier on the value (or on the control bids) that buys the same value as `metrics`."""
        curves = self.unshaded_result.runs[0].multiplier_curves[use_control:]
        return curves[0].solve_for_value(metrics.spend + metrics.surplus) if metrics and curves else None

    def compute_saving(self, metrics: ReplayMetrics | None, baseline: ReplayMetrics | None) -> ReplaySaving | None:
        if metrics is None or baseline is None:
            return None
        savings: dict[str, Any] = compute_savings(self.auction_count, asdict(metrics), asdict(baseline))
        return ReplaySaving(**{name: Estimate(value).mean_or_none for name, value in savings.items()})  # type: ignore[arg-type]

    def to_json(self) -> dict[str, Any]:
        return {
            "auctions": self.auction_count,
            "skipped_rows": self.log.skipped,
            "feedback": self.config.resolve_feedback_mode(self.log),
            "currency": self.log.currency,
            "period": self.time_span,
            "control": self.control.name,
            "results": [self._result_to_json(result) for result in self.results],
            "baseline": self._result_to_json(self.unshaded_result),
            "logged": self.logged_metrics and asdict(self.logged_metrics),
            "current": self.current_bid_result and self._result_to_json(self.current_bid_result),
            "caveats": list(self.caveats),
            "notes": list(self.notes),
        }

    def _result_to_json(self, result: PolicyRuns) -> dict[str, Any]:
        body: dict[str, Any] = {"policy": result.policy, "seeds": [run.seed for run in result.runs]}
        body |= self._metrics_to_json(result.measured_metrics) | {"bids": float(result.total_aggregates["bid_count"])}
        returns = return_metrics_to_dict(compute_goal_metrics(result.total_aggregates))
        if result.measured_metrics:
            body |= returns | {"intervals": result.seed_intervals | returns["intervals"]}
        else:
            body |= dict.fromkeys(returns)
            body |= {"bounds": result.metric_bounds, "undecided": float(result.total_aggregates["undecided_count"])}
            body["estimate"] = result.estimated_metrics and self._estimate_to_json(result)
        for name, use_control in (("flat_ratio", False), ("own_bids_scaled", True)):
            baseline = self.find_equal_value_baseline(result.measured_metrics, use_control)
            body[f"same_value_{name}"] = baseline and baseline._asdict()
        return body

    def _estimate_to_json(self, result: PolicyRuns) -> dict[str, Any]:
        body, intervals = self._metrics_to_json(result.estimated_metrics), result.estimate_intervals
        for name, baseline in self.baseline_metrics.items():
            if baseline:
                body[name]["intervals"] = {"surplus": [bound - baseline.surplus for bound in intervals["surplus"]]}
        return body | {"intervals": intervals}

    @property
    def baseline_metrics(self) -> dict[str, ReplayMetrics | None]:
        """Each baseline's metrics, by the JSON key of the saving against it."""
        return {
            "saving": self.unshaded_result.measured_metrics,
            "saving_against_logged": self.logged_metrics,
            "saving_against_control": self.control.metrics,
        }

    def _metrics_to_json(self, metrics: ReplayMetrics | None) -> dict[str, Any]:
        body = asdict(metrics) if metrics else dict.fromkeys(_METRIC_NAMES)
        for name, baseline in self.baseline_metrics.items():
            saving = self.compute_saving(metrics, baseline)
            body[name] = saving and asdict(saving)
        return body
