"""Options that several commands share."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

Logs = Annotated[
    list[Path] | None,
    typer.Argument(metavar="[LOG]...", help="Directories, or CSV, TSV, Parquet, JSON or Excel files."),
]
Feedback = Annotated[str, typer.Option(metavar="win-loss|min-to-win", help="What a policy observes after each bid.")]
Seed = Annotated[int, typer.Option(min=0, help="The random seed.")]
Tick = Annotated[float | None, typer.Option(help="The smallest price increment. 0.01 by default.")]
Delay = Annotated[int, typer.Option(help="Auctions between a bid and its feedback.")]
MemoryMb = Annotated[float, typer.Option(help="The memory limit for one policy's model, in MB.")]
NumericFeatures = Annotated[
    list[str] | None, typer.Option("--amount", metavar="NAME", help="Treat this integer feature as numeric.")
]
ServeRate = Annotated[float | None, typer.Option(metavar="SHARE", help="The fraction of auction wins that are served.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of a table.")]
Report = Annotated[Path | None, typer.Option(metavar="FILE", help="Write an HTML report.")]
Cluster = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")]
Url = Annotated[str, typer.Option(help="The service's URL. Its API key is read from BIDSHADE_API_KEY.")]
Arm = Annotated[str | None, typer.Option(help="The arm's name, if the service has several.")]

DEFAULT_URL = "http://127.0.0.1:8000"


def resolve_worker_paths(paths: Iterable[Path], cluster: str | None) -> tuple[str, ...]:
    """Return `paths` as strings, made absolute for a `cluster` because its workers have other working directories."""
    return tuple(str(path.absolute() if cluster else path) for path in paths)
