"""The `bidshade copy-state` command."""

from typing import Annotated

import typer

from bidshade.cli.extras import require_service_extra

StateLocation = Annotated[str, typer.Argument(help="An SQLite file, a Redis URL, or a model file ending in .bidshade.")]


def run_copy_state(
    source: StateLocation,
    target: StateLocation,
    arm: Annotated[str | None, typer.Option(help="The arm that a model file is read from or written to.")] = None,
) -> None:
    """Copy the service's state between an SQLite file, a Redis server and a model file."""
    with require_service_extra():
        from bidshade.service.storage.state_copy import copy_state

    copy_state(source, target, arm)
    typer.echo("Copied.")
