"""The `bidshade deploy` command."""

import json
from pathlib import Path
from typing import Annotated

import typer

from bidshade.cli import options
from bidshade.core.errors import InputError


def run_deploy(
    model: Annotated[Path | None, typer.Argument(help="A file from bidshade train.")] = None,
    url: options.Url = options.DEFAULT_URL,
    arm: options.Arm = None,
    rollback: Annotated[bool, typer.Option("--rollback", help="Restore the previous model.")] = False,
) -> None:
    """Deploy a model to a running service or cluster. Budgets, results and issued bid ids are preserved."""
    from bidshade.cli import terminal
    from bidshade.cli.client import create_operator_client, format_arm_query

    if (model is None) != rollback:
        raise InputError(f"give either a model file or --rollback, got {'both' if rollback else 'neither'}")
    path = "/v1/model" + "/rollback" * rollback + format_arm_query(arm)
    reply = json.loads(create_operator_client(url).request_bytes(path, model.read_bytes() if model else b""))
    terminal.print_lines(f"Arm {reply['arm']} now has a model that has learned from {reply['outcomes']:,} results.")
