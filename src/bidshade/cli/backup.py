"""The `bidshade backup` command."""

from pathlib import Path
from typing import Annotated

import typer

from bidshade.cli import options
from bidshade.core.errors import InputError
from bidshade.core.files import write_atomically


def run_backup(
    out: Annotated[Path, typer.Argument(help="An SQLite file for the whole state, or a .bidshade file for a model.")],
    url: options.Url = options.DEFAULT_URL,
    arm: options.Arm = None,
) -> None:
    """Copy the state, or one arm's model, from a running service or cluster."""
    from bidshade.cli import terminal
    from bidshade.cli.client import create_operator_client, format_arm_query

    is_model = out.suffix == ".bidshade"
    if arm and not is_model:
        raise InputError(f"--arm requires a model file whose name ends in .bidshade, got {out}")
    if out.exists() and not is_model:
        raise InputError(f"{out} exists, and may be a service's state; back up to a new file")
    path = f"/v1/model{format_arm_query(arm)}" if is_model else "/v1/backup"
    content = create_operator_client(url).request_bytes(path)
    with write_atomically(out) as temporary_path:
        temporary_path.touch()
        temporary_path.chmod(0o600)  # the state contains the encryption key for bid ids
        temporary_path.write_bytes(content)
    terminal.print_lines(f"Wrote {out}")
