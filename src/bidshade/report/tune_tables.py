"""Text output for a parameter sweep."""

from bidshade.backtest.replay.sweeps import Sweep
from bidshade.report.tables import TextTable, create_money_cell, create_table, format_percent


def create_sweep_table(sweep: Sweep) -> TextTable:
    """Create one row for each trial. The first metric is from the selection rows, the rest from the evaluation rows."""
    headers = [sweep.name, "Choice: surplus share", "Score: surplus share", "Win rate", "CPM", "Wins kept"]
    return create_table(
        headers,
        [
            [
                trial.policy + " *" * (trial is sweep.best_trial),
                format_percent(trial.selection.metrics.surplus_share),
                format_percent(trial.evaluation.metrics.surplus_share),
                format_percent(trial.evaluation.metrics.win_rate),
                create_money_cell(trial.evaluation.metrics.avg_cpm),
                format_percent(trial.evaluation.retained_win_fraction),
            ]
            for trial in sweep.trials
        ],
    )


def format_sweep_choice(sweep: Sweep) -> str:
    if sweep.best_trial is None:
        return "No setting keeps enough wins."
    evaluation = sweep.best_trial.evaluation
    return (
        f"* Chosen: --policy {sweep.best_trial.policy}. On the scoring part it takes "
        f"{format_percent(evaluation.metrics.surplus_share)} of the possible surplus and keeps "
        f"{format_percent(evaluation.retained_win_fraction)} of the wins."
    )
