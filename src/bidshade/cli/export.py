"""The `bidshade export` command."""

from pathlib import Path
from typing import Annotated

import typer


def run_export(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A model file, as `train` writes.")],
    out: Annotated[Path, typer.Option(metavar="DIRECTORY", help="Where to write the files.")],
    target: Annotated[
        str | None, typer.Option(help="The library's architecture: x86_64 or aarch64. This machine's by default.")
    ] = None,
    snapshot_only: Annotated[
        bool, typer.Option("--snapshot-only", help="Write only the snapshot and its test vectors. Needs no linker.")
    ] = False,
    model_version: Annotated[
        int | None, typer.Option(help="The number that scorers report. The count of learned results by default.")
    ] = None,
) -> None:
    """Export a model with the native library and bindings that run it inside a Go, Java or C bidder."""
    from bidshade.api.export import export_model
    from bidshade.cli import terminal

    with terminal.show_progress("Exporting (the first export compiles for a few minutes)", None):
        path = export_model(model, out, target=target, snapshot_only=snapshot_only, model_version=model_version)
    contents = "its test vectors" if snapshot_only else "its test vectors, libbidshade.so and the bindings"
    terminal.print_lines(f"Wrote {path} with {contents}.")
