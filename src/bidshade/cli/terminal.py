"""Terminal output: messages, tables, JSON and progress bars. Progress bars go to standard error."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.measure import Measurement
from rich.progress import Progress
from rich.table import Table

_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_MAX_TABLE_WIDTH = 1000  # characters


def escape_control_characters(text: str) -> str:
    """Escape control characters except newlines, so that names from a log cannot inject terminal escape sequences."""
    return _CONTROL_CHARACTER_PATTERN.sub(lambda match: repr(match[0])[1:-1], text)


def _create_console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def print_lines(*lines: str, stderr: bool = False) -> None:
    for line in lines:
        _create_console(stderr).print(escape_control_characters(line), soft_wrap=True)


def print_json(body: Any) -> None:
    print(json.dumps(body, indent=2, allow_nan=False))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(header, justify="right" if index else "left")
    for row in rows:
        table.add_row(*map(escape_control_characters, row))
    console = _create_console()
    # Widen the console to the table, so that a narrow terminal wraps lines and Rich does not truncate numbers.
    table_width = Measurement.get(console, console.options.update_width(_MAX_TABLE_WIDTH), table).maximum
    console.width = max(console.width, table_width)
    console.print(table)


@contextmanager
def show_progress(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show a progress bar if standard error is a terminal. Yield a function that advances it by a step count."""
    console = _create_console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(description, total=total)
        yield lambda step_count: progress.advance(task, step_count)
