"""The configuration of a replay, and construction of the shader that it specifies."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from bidshade.budgeting.budget import Budget
from bidshade.budgeting.goals import parse_goal
from bidshade.core.errors import InputError
from bidshade.core.validation import validate_integer, validate_positive
from bidshade.logs.batch import AuctionBatch
from bidshade.logs.log import Log
from bidshade.logs.validation.outcomes import MIN_PRICED_FRACTION
from bidshade.shading.limits import Limits
from bidshade.shading.runtime.runner import get_runner
from bidshade.shading.shader import Shader

WIN_LOSS, MIN_TO_WIN = "win-loss", "min-to-win"
UNSHADED_POLICY, CONTROL_POLICY = "unshaded", "control"
ALL_CAMPAIGNS = ""  # the campaign name of a budget that covers every row
UNTIMED_LOG_SPAN_SECONDS = 86_400  # the duration that budgets assume for a log without timestamps
MAX_DELAY_AUCTIONS = 1_000_000
DEFAULT_TICK = 0.01  # CPM; the same as Shader's default
_BATCH_ROWS = 32_768  # small enough to stay in the CPU cache


@dataclass(frozen=True)
class ReplayConfig:
    """The conditions of a replay. `bidshade.replay` documents the corresponding options."""

    feedback: str | None = None  # see `resolve_feedback_mode`
    delay_auctions: int = 0  # auctions between a bid and its feedback
    tick: float | None = None  # None for the model's tick, or else DEFAULT_TICK
    memory_mb: float = 256
    model: Shader | str | None = None  # the initial model; a path lets cluster workers load it themselves
    budgets: Mapping[str, float] = field(default_factory=dict)  # currency units, by campaign
    budget_period_seconds: float | None = None  # None for the log's whole time span
    max_row_count: int | None = None  # replay only this many initial rows
    serve_rate: float | None = None  # the fraction of auction wins that are served; overrides `served_share`
    late_win_fraction: float | None = None  # if set, only this fraction of wins is delayed, and no other feedback
    goals: Mapping[str, str] = field(default_factory=dict)  # `Budget.goal` strings, by campaign
    budget_timezone: str | None = None
    numeric_features: Sequence[str] = ()
    limits: Limits = field(default_factory=Limits)  # for every bid, overriding the campaign limits of `model`
    uses_model_goals: bool = False  # apply the goals of the shader's own campaigns, but not their budgets

    def __post_init__(self) -> None:
        if self.feedback not in (None, WIN_LOSS, MIN_TO_WIN):
            raise InputError(f"feedback must be {WIN_LOSS} or {MIN_TO_WIN}, got {self.feedback!r}")
        validate_integer(self.delay_auctions, "delay", 0, MAX_DELAY_AUCTIONS)
        if self.max_row_count is not None:
            validate_integer(self.max_row_count, "rows", 1)
        if self.serve_rate is not None:
            validate_positive(self.serve_rate, "served", 1)
        if self.late_win_fraction is not None and not (
            validate_positive(self.late_win_fraction, "late_wins", 1) and self.delay_auctions
        ):
            raise InputError(f"late_wins={self.late_win_fraction} needs a delay > 0, which sets how late the wins are")
        if ALL_CAMPAIGNS in self.budgets and len(self.campaigns) > 1:
            raise InputError("give one budget for the whole log, or one budget per campaign, not both")
        Budget(timezone=self.budget_timezone)  # validates the time zone
        if ALL_CAMPAIGNS in self.goals and not self.budgets and len(self.goals) > 1:
            raise InputError("give one goal for the whole log, or one goal per campaign, not both")
        if self.budget_period_seconds is not None and not self.budgets:
            raise InputError(f"a budget period needs a budget, got budget_period={self.budget_period_seconds} only")

    @property
    def campaigns(self) -> list[str]:
        """Campaign names in the order of the shader's accounts. With budgets, an ALL_CAMPAIGNS goal is a default."""
        goal_campaigns = [name for name in self.goals if name != ALL_CAMPAIGNS or not self.budgets]
        return list(dict.fromkeys([*self.budgets, *goal_campaigns]))

    def resolve_feedback_mode(self, log: Log) -> str:
        """Return `feedback` if it is set. Otherwise return MIN_TO_WIN for a partly priced log, and else WIN_LOSS.

        The priced rows of a partly priced log are those on which the buyer receives a minimum to win.
        """
        return self.feedback or (MIN_TO_WIN if 0 < log.outcomes.priced_fraction < MIN_PRICED_FRACTION else WIN_LOSS)

    def count_auctions(self, log: Log) -> int:
        return min(log.rows, self.max_row_count or log.rows)

    def iterate_batches(self, log: Log) -> Iterator[AuctionBatch]:
        """Yield the batches of `log`, up to `max_row_count` rows."""
        remaining_count = self.count_auctions(log)
        for batch in log.batches(_BATCH_ROWS):
            yield batch if len(batch) <= remaining_count else batch[:remaining_count]
            remaining_count -= len(batch)
            if remaining_count <= 0:
                return

    def load_initial_model(self) -> Shader | None:
        return Shader.load(self.model) if isinstance(self.model, str) else self.model

    def resolve_tick(self) -> float:
        return (self.load_initial_model() or Shader(UNSHADED_POLICY, tick=self.tick or DEFAULT_TICK)).tick

    def create_shader(self, log: Log, policy: str, seed: int) -> Shader:
        """Create a shader with the configured budgets. It starts from `model` only if that has the same policy name."""
        shader = Shader(policy, seed, DEFAULT_TICK if self.tick is None else self.tick, memory_mb=self.memory_mb)
        if model := self.load_initial_model():
            if self.tick not in (None, model.tick):
                raise InputError(f"the model was trained with a tick of {model.tick}, not {self.tick}")
            if self.campaigns and model.settings["budgets"]:
                model = model.without_budgets()  # they would limit other campaigns, and shift the account indices
            warm = model.name == shader.name
            shader = model.with_policy(policy) if warm else Shader(policy, tick=model.tick, memory_mb=self.memory_mb)
            shader.reseed(seed)
            for campaign, limits in get_runner(model).campaigns.limits.items():
                shader.set_limits(campaign, limits)
        shader.declare_numeric_features(self.numeric_features)
        budgets = {}
        for campaign in self.campaigns:
            goal = self.goals.get(campaign, self.goals.get(ALL_CAMPAIGNS))
            if goal and parse_goal(goal).target and not shader.definition.supports_goals:
                goal = None  # as in the service, where the holdout arm ignores goals
            budgets[campaign] = replace(self._create_budget(log, campaign), goal=goal)
        get_runner(shader).campaigns.set_budgets(budgets.items())
        return shader

    def _create_budget(self, log: Log, campaign: str) -> Budget:
        amount = self.budgets.get(campaign, math.inf)
        if not log.has_all_prices:
            raise InputError(f"a budget cannot be replayed on {log.name}: it lacks prices, so spend is unknown")
        if campaign != ALL_CAMPAIGNS and "campaign" not in log.columns:
            raise InputError(f"there is a budget for {campaign!r}, but {log.name} has no campaign column")
        if self.budget_period_seconds is None:
            start, end = log.span or (0, UNTIMED_LOG_SPAN_SECONDS)
            # The extra millisecond keeps the last auction inside the period.
            return Budget(amount, end - start + 1e-3, start, math.inf)
        if log.span is None:
            raise InputError(f"a budget period needs timestamps, and {log.name} has none")
        return Budget(amount, self.budget_period_seconds, horizon=math.inf, timezone=self.budget_timezone)
