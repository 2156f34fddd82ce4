"""`bidshade.replay`, and its result."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from bidshade.api.arguments import (
    LogSource,
    PathLike,
    ProgressBarFactory,
    create_seed_range,
    filter_paths,
    ignore_progress,
    load_model,
    parse_names,
    validate_path,
    validate_policies,
)
from bidshade.backtest.replay.bid_table import generate_bid_batches
from bidshade.backtest.replay.comparison import run_backtest
from bidshade.backtest.replay.config import ALL_CAMPAIGNS, ReplayConfig
from bidshade.backtest.replay.result_tables import build_segments_table, build_totals_table
from bidshade.backtest.replay.results import Backtest
from bidshade.backtest.replay.tradeoffs import compute_tradeoffs
from bidshade.backtest.replay.workers import open_worker_pool
from bidshade.budgeting.budget import validate_distinct_campaigns
from bidshade.core.categories import format_category
from bidshade.core.files import validate_output_paths
from bidshade.logs.parsing.column_names import to_canonical_name
from bidshade.logs.writer import get_output_format, write_table
from bidshade.report.data_attribution import get_data_attribution
from bidshade.report.page import render_summary_html, write_page
from bidshade.report.replay_page import REPORTED_SEGMENT_COLUMNS, create_replay_page
from bidshade.report.replay_summary import format_summary
from bidshade.report.replay_tables import create_result_table, create_returns_table
from bidshade.report.tables import table_to_text
from bidshade.shading.limits import Limits
from bidshade.shading.shader import Shader


def replay(
    logs: Any = None,
    policies: str | Sequence[str] | None = None,
    *,
    feedback: str | None = None,
    seed: int = 0,
    seeds: int = 1,
    delay: int = 0,
    tick: float | None = None,
    model: Shader | PathLike | None = None,
    budget: float | Mapping[str, float] | None = None,
    budget_period: float | None = None,
    budget_timezone: str | None = None,
    goal: str | Mapping[str, str] | None = None,
    min_bid: float | None = None,
    max_bid: float | None = None,
    max_shade: float | None = None,
    served: float | None = None,
    late_wins: float | None = None,
    rows: int | None = None,
    amounts: str | Sequence[str] = (),
    memory_mb: float = 256,
    by: str | Sequence[str] = (),
    report: PathLike | None = None,
    bids: PathLike | None = None,
    cluster: str | None = None,
    progress: ProgressBarFactory = ignore_progress,
    **reading: Any,
) -> "ReplayResult":
    """Backtest bid-shading policies on an auction log.

    Parameters
    ----------
    logs : path, list of paths, data frame, Arrow table or Log
        The auction log. It may be omitted if the `sql` option names its own sources.
    policies : str or sequence of str, optional
        Policy specs, such as "landscape:keep_wins=0.9". The default is the policy of `model`, or else "landscape".
    feedback : {"win-loss", "min-to-win"}, optional
        What a policy observes of each auction. The default is "win-loss", unless only some rows have a market price.
    seed : int, default 0
        The first random seed, >= 0.
    seeds : int, default 1
        Number of consecutive seeds to average over, from 1 to 1000.
    delay : int, default 0
        Auctions between a bid and its feedback, from 0 to 1,000,000.
    tick : float, optional
        The smallest price step, in CPM. The default is the tick of `model`, or else 0.01.
    model : Shader or path, optional
        A trained model to start from. It is copied, not modified.
    budget : float or mapping of str to float, optional
        Maximum spend per period in currency units, for the whole log or by campaign.
    budget_period : float, optional
        Length of a budget period in seconds. The default is the log's time span.
    budget_timezone : str, optional
        Time zone in which budget periods start. The default is UTC.
    goal : str or mapping of str to str, optional
        "value", "surplus", "roas=R", "keep_value=K" or "keep_wins=K", for the whole log or by campaign.
    min_bid, max_bid, max_shade : float, optional
        Limits on every price, as in `Shader.bid`. They override the campaign limits of `model`. Neither kind applies
        to the baselines, `unshaded` and `control`.
    served : float, optional
        Fraction of auction wins that are served, in (0, 1]. It overrides the log's `served_share`.
    late_wins : float, optional
        Fraction of wins, in (0, 1], that arrive after `delay` and count as losses until then. All other feedback
        is then immediate.
    rows : int, optional
        Replay only this many auctions from the start of the log.
    amounts : str or sequence of str
        Columns to use as numeric features.
    memory_mb : float, default 256
        Memory limit of each policy's model, in megabytes.
    by : str or sequence of str
        Columns to group results by. `ReplayResult.by` replays the log again for a column that is not listed here.
    report : path, optional
        Write an HTML report to this file. This is faster than calling `ReplayResult.report` afterwards.
    bids : path, optional
        Write every bid of the first seed to this file.
    cluster : str, optional
        Address of a Dask scheduler to run on. `logs` must then be paths that its workers can read.
    progress : callable, optional
        `progress(description, total)` returns a context manager that yields a function to advance a progress bar.
    **reading
        Options for reading the log: `columns`, `features`, `skip_bad_rows`, `date_format`, `timezone`, `encoding`,
        `decimal`, `price_unit`, `currency`, `sql` and `settings`. They match the options of `bidshade replay`.

    Returns
    -------
    ReplayResult

    Raises
    ------
    InputError
        If an argument is invalid, the log cannot be read, or an output path would overwrite an input.

    Examples
    --------

    >>> import pyarrow as pa
    >>> log = pa.table({"value": [2.0, 2.0], "market_price": [0.9, 1.1], "exchange": ["adx1", "adx2"]})
    >>> result = replay(log, ["fixed-ratio:ratio=0.5"])
    >>> result.by("exchange").select(["exchange", "wins"]).to_pylist()
    [{'exchange': 'adx1', 'wins': 1.0}, {'exchange': 'adx2', 'wins': 0.0}]
    """
    source = LogSource(logs, reading, cluster, amounts)
    model_paths = filter_paths(model)
    source.input_paths += model_paths
    validate_output_paths([validate_path(report, "report"), validate_path(bids, "bids")], source.input_paths)
    if bids:
        get_output_format(bids)
    initial_model = load_model(model)
    specs = parse_names(policies) or [initial_model.policy if initial_model else "landscape"]
    validate_policies(specs, tick, memory_mb)
    job_model = str(model_paths[0].absolute()) if cluster and model_paths else initial_model
    config = ReplayConfig(
        feedback, delay, tick, memory_mb, job_model,
        _to_campaign_mapping(budget, "budget"), budget_period, rows, serve_rate=served, late_win_fraction=late_wins,
        goals=_to_campaign_mapping(goal, "goal"), budget_timezone=budget_timezone,
        numeric_features=source.numeric_features, limits=Limits(min_bid, max_bid, max_shade),
    )  # fmt: skip
    seed_range = create_seed_range(seed, seeds)
    result = ReplayResult(source, specs, config, seed_range, cluster, progress, parse_names(by), bool(report))
    if report:
        result.report(report)
    if bids:
        result.write_bids(bids)
    return result


def _to_campaign_mapping(argument: Any, name: str) -> dict[str, Any]:
    """Return `argument` keyed by campaign name. A single budget or goal applies to ALL_CAMPAIGNS."""
    entries = {} if argument is None else argument if isinstance(argument, Mapping) else {ALL_CAMPAIGNS: argument}
    validate_distinct_campaigns(entries, name)
    return {format_category(campaign): entry for campaign, entry in entries.items()}


class ReplayResult:
    """The result of `bidshade.replay`. Metrics are means over the seeds, and money is in currency units.

    A method that needs data which the first replay did not collect replays the log again. It raises InputError if
    the log's files have changed since.

    Attributes
    ----------
    backtest : Backtest
        The underlying runs and aggregates.
    """

    def __init__(
        self, source: LogSource, policies: Sequence[str], config: ReplayConfig, seeds: Sequence[int],
        cluster: str | None, progress: ProgressBarFactory, by: Sequence[str], for_report: bool,
    ) -> None:  # fmt: skip
        self._source, self._policies, self._config, self._seeds = source, policies, config, seeds
        self._cluster, self._progress = cluster, progress
        self._backtests_by_column: dict[str, Backtest] = {}
        self._detailed_backtest: Backtest | None = None
        self._requested_columns = [*map(to_canonical_name, by)]
        self.backtest = self._run_backtest(self._requested_columns, for_report)

    @property
    def notes(self) -> list[str]:
        """Caveats that may invalidate the metrics, followed by other remarks on the log and the settings."""
        return list(self.backtest.notes)

    @property
    def answer(self) -> list[str]:
        """Sentences that state the first policy's saving, against the buyer's bids if the log has them."""
        return format_summary(self.backtest)

    def table(self, baselines: bool = False) -> pa.Table:
        """Return the metrics and savings of each policy.

        Parameters
        ----------
        baselines : bool, default False
            Add rows for bidding the value, and for the log's logged and current bids where they can be scored.

        Returns
        -------
        pyarrow.Table
            One row per policy. A metric is null if the log does not determine it; `bounds` then has its range.
        """
        return build_totals_table(self.backtest, baselines)

    def by(self, column: str, baselines: bool = False) -> pa.Table:
        """Return the metrics and savings of each policy for each category of a column.

        Parameters
        ----------
        column : str
            Any column of the log. Naming it here does not make it a feature.
        baselines : bool, default False
            Add rows for the baselines, as in `table`.

        Returns
        -------
        pyarrow.Table
            One row per policy and category, in descending order of traffic within a policy.

        Raises
        ------
        InputError
            If the log has no such column.
        """
        column = to_canonical_name(format_category(column))
        backtest = self._backtests_by_column.get(column) or self._run_backtest([column])
        return build_segments_table(backtest, column, baselines)

    @property
    def segment_columns(self) -> list[str]:
        """The columns passed as `by`, and "exchange" if only some exchanges have market prices."""
        log = self.backtest.log
        is_partly_priced = log.outcomes.priced_exchanges and not log.has_all_prices
        return parse_names(self._requested_columns + (["exchange"] if is_partly_priced else []))

    def paths(self) -> pa.Table:
        """Rank each domain's exchanges, and identify those that should be dropped.

        Returns
        -------
        pyarrow.Table
            One row per domain and exchange, for the domains that several exchanges sell. It is empty unless the log
            has `exchange`, and `domain` or `placement`.
        """
        return pa.Table.from_pylist(self._get_detailed_backtest().results[0].runs[0].ranked_paths)

    def bids(self) -> pa.Table:
        """Return every bid of the first seed.

        Returns
        -------
        pyarrow.Table
            One row per policy and auction, ordered by policy. Prices are CPM. `bid` is null for no bid, and `won` is
            null where the log does not determine it.
        """
        return pa.Table.from_batches(self._iterate_bid_batches())

    def write_bids(self, path: PathLike) -> None:
        """Write the table of `bids` to a file, without holding it all in memory.

        Parameters
        ----------
        path : path
            The output file. Its extension selects the format.

        Raises
        ------
        InputError
            If the extension is not supported, or `path` is an input of the replay.
        """
        validate_output_paths([validate_path(path, "path")], self._source.input_paths)
        with self._progress("Writing bids", None):
            write_table(path, self._iterate_bid_batches())

    def report(self, path: PathLike) -> None:
        """Write an HTML report. This replays alternative settings for its trade-off charts.

        Parameters
        ----------
        path : path
            The output file.

        Raises
        ------
        InputError
            If `path` is an input of the replay.
        """
        validate_output_paths([validate_path(path, "path")], self._source.input_paths)
        backtest = self._get_detailed_backtest()
        with open_worker_pool(self._cluster) as mapper, self._progress("Trying other settings for the report", None):
            tradeoffs = compute_tradeoffs(self._source.get_job_log(), self._config, self._seeds, mapper)
        attribution = get_data_attribution(self._source.paths, self._source.options)
        write_page(path, create_replay_page(backtest, tradeoffs, attribution))

    def as_json(self) -> dict[str, Any]:
        """Return the result as a JSON-serialisable dict, as `bidshade replay --json` prints it."""
        by = {column: self.by(column).to_pylist() for column in self.segment_columns}
        return {"answer": self.answer} | self.backtest.to_json() | ({"by": by} if by else {})

    def __repr__(self) -> str:
        return "\n".join([*self.answer, table_to_text(create_result_table(self.backtest)), *self.notes])

    def _repr_html_(self) -> str:
        tables = [create_result_table(self.backtest), create_returns_table(self.backtest)]
        return render_summary_html(self.answer, tables, self.notes)

    def _get_detailed_backtest(self) -> Backtest:
        return self._detailed_backtest or self._run_backtest(self._requested_columns, for_report=True)

    def _iterate_bid_batches(self) -> Iterator[pa.RecordBatch]:
        return generate_bid_batches(self._source.load_log(), self._policies, self._config, self._seeds[0])

    def _run_backtest(self, by: Sequence[str], for_report: bool = False) -> Backtest:
        with self._progress("Reading", None):
            log = self._source.load_log(by)
        report_columns = [name for name in REPORTED_SEGMENT_COLUMNS if for_report and name in log.columns]
        columns = parse_names([*report_columns, *by])
        row_count = None if self._cluster else log.rows * (len(self._policies) * len(self._seeds) + 1)
        with open_worker_pool(self._cluster) as mapper, self._progress("Replaying", row_count) as advance:
            backtest = run_backtest(
                self._source.get_job_log(by), self._policies, self._config, self._seeds,
                detail=for_report, by=columns, mapper=mapper, on_rows=None if self._cluster else advance,
            )  # fmt: skip
        self._backtests_by_column |= dict.fromkeys(backtest.unshaded_result.runs[0].segments, backtest)
        if for_report:
            self._detailed_backtest = backtest
        return backtest
