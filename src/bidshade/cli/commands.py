"""The Typer application. Each command imports its heavy dependencies only when it runs, to keep --help fast."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from bidshade.cli.backup import run_backup
from bidshade.cli.copy_state import run_copy_state
from bidshade.cli.demo import run_demo
from bidshade.cli.deploy import run_deploy
from bidshade.cli.drive import run_drive
from bidshade.cli.exchanges import run_exchanges
from bidshade.cli.export import run_export
from bidshade.cli.replay import run_replay
from bidshade.cli.serve import run_serve
from bidshade.cli.simulate import run_simulate
from bidshade.cli.train import run_train
from bidshade.cli.tune import run_tune

app = typer.Typer(
    help="Pay less in first-price ad auctions: backtest on your logs, run the same policy live.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"bidshade {version('bidshade')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


_COMMANDS: dict[str, Callable[..., Any]] = {
    "demo": run_demo,
    "replay": run_replay,
    "tune": run_tune,
    "train": run_train,
    "export": run_export,
    "simulate": run_simulate,
    "exchanges": run_exchanges,
    "serve": run_serve,
    "deploy": run_deploy,
    "backup": run_backup,
    "drive": run_drive,
    "copy-state": run_copy_state,
}
for name, command in _COMMANDS.items():
    app.command(name)(command)
