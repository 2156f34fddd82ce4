"""`bidshade.train`: train a shader on a log."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bidshade.api.arguments import (
    LogSource,
    PathLike,
    ProgressBarFactory,
    ignore_progress,
    load_model,
    validate_path,
    validate_policies,
)
from bidshade.backtest.replay.config import MIN_TO_WIN, ReplayConfig
from bidshade.backtest.replay.diagnostics import ONLY_WINS_WARNING
from bidshade.backtest.replay.playback import replay_log
from bidshade.backtest.replay.training_overlap import MAX_MODEL_HASH_COUNT, update_sketch
from bidshade.budgeting.budget import Budget
from bidshade.core.errors import InputError
from bidshade.core.files import validate_output_paths
from bidshade.shading.runtime.runner import get_runner
from bidshade.shading.shader import Shader


def train(
    logs: Any = None,
    policy: str | None = None,
    *,
    out: PathLike | None = None,
    model: Shader | PathLike | None = None,
    goal: Mapping[str, str] | None = None,
    seed: int = 0,
    tick: float | None = None,
    memory_mb: float = 256,
    amounts: str | Sequence[str] = (),
    progress: ProgressBarFactory = ignore_progress,
    on_message: Callable[[str], object] | None = None,
    **reading: Any,
) -> Shader:
    """Train a shader on an auction log, using every market price and logged result in it.

    Parameters
    ----------
    logs : path, list of paths, data frame, Arrow table or Log
        The auction log. Rows are weighted by its `weight` column, if it has one.
    policy : str, optional
        A policy spec. The default is the policy of `model`, or else "landscape".
    out : path, optional
        Save the trained model to this file.
    model : Shader or path, optional
        A model to continue training. It is copied, not modified.
    goal : mapping of str to str, optional
        Goals by campaign, such as {"spring": "roas=2"}, in addition to those of `model`. The model learns each goal's
        multiplier from that campaign's rows. No budget is charged.
    seed : int, default 0
        Random seed, >= 0.
    tick : float, optional
        The smallest price step, in CPM. The default is the tick of `model`, or else 0.01.
    memory_mb : float, default 256
        Memory limit of a new model, in megabytes.
    amounts : str or sequence of str
        Columns to use as numeric features.
    progress : callable, optional
        A progress bar factory, as for `replay`.
    on_message : callable, optional
        Called with each sentence of a training summary, and with each note on the log. If it is omitted, the notes
        are issued as UserWarning and there is no summary.
    **reading
        Options for reading the log, as for `replay`.

    Returns
    -------
    Shader
        The trained shader.

    Raises
    ------
    InputError
        If an argument is invalid, the log cannot be read, or `out` would overwrite the log.

    Examples
    --------

    >>> import pyarrow as pa
    >>> train(pa.table({"value": [2.0] * 500, "market_price": [0.7] * 500})).outcome_count
    500
    """
    source = LogSource(logs, reading, None, amounts)
    validate_output_paths([validate_path(out, "out")], source.input_paths)
    base_model = load_model(model)
    if base_model:
        policy = (base_model.with_policy(policy) if policy else base_model).policy
    policy = policy or "landscape"
    validate_policies([policy], tick, memory_mb)
    with progress("Reading", None):
        log = source.load_log(use_weights=True)
    config = ReplayConfig(tick=tick, memory_mb=memory_mb, model=base_model, numeric_features=source.numeric_features)
    shader = config.create_shader(log, policy, seed)
    _set_goals(shader, {} if goal is None else goal)
    initial_outcome_count, sketch, feature_names = shader.outcome_count, list[int](), list[str]()
    untrained_campaigns = {
        campaign.goal.code: name
        for name, campaign in get_runner(shader).campaigns.by_name.items()
        if campaign.goal.target
    }
    with progress("Training", log.rows) as advance:
        for replayed in replay_log(log, shader, ReplayConfig(MIN_TO_WIN, uses_model_goals=True)):
            sketch, feature_names = update_sketch(sketch, replayed.batch), [*replayed.batch.features]
            for code in np.unique(replayed.auctions.rows["goal"]).tolist() if untrained_campaigns else ():
                untrained_campaigns.pop(code, None)
            advance(len(replayed.batch))
    if outcome_count := shader.outcome_count - initial_outcome_count:
        shader.trained_on = [*shader.trained_on, *sketch][-MAX_MODEL_HASH_COUNT:]
    summary, notes = [f"{shader.policy} learned from {outcome_count:,} of {log.rows:,} auctions."], log.notes
    if feature_names:
        summary.append(f"When you bid, use these feature names: {', '.join(feature_names)}.")
    for name in untrained_campaigns.values():
        notes = (*notes, f"The log has no rows of campaign {name!r}, so its goal was not trained.")
    if log.weight_column:
        summary.append(f"Each row was weighted by its column {log.weight_column!r}.")
    if log.outcomes.has_only_wins:
        notes = (ONLY_WINS_WARNING, *notes)
    elif outcome_count < log.rows:
        summary.append("The other auctions had no bid between floor and value, or no result.")
    if out:
        shader.save(out)
        summary[0] = f"Saved {out}: {summary[0]}"
    for sentence in (*summary, *notes) if on_message else notes:
        on_message(sentence) if on_message else warnings.warn(sentence, stacklevel=2)
    return shader


def _set_goals(shader: Shader, goals: Mapping[str, str]) -> None:
    if not isinstance(goals, Mapping) or "" in goals:
        raise InputError(
            f"goal must name a campaign, as in spring:roas=2, got {goals!r}. "
            "For all auctions, use a policy such as landscape:roas=2"
        )
    for name, goal in goals.items():
        campaign = get_runner(shader).campaigns.find_campaign(name)
        shader.set_budget(name, replace(campaign.budget, goal=goal) if campaign else Budget(goal=goal))
