"""The components of a report, and their rendering as one self-contained HTML file."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from bidshade.core.files import write_atomically
from bidshade.report.tables import TextTable

_MAX_TEXT_LENGTH = 1_000  # characters


@dataclass(frozen=True)
class Card:
    """A key metric in the page header: its title (`label`), its formatted `value`, and a line of context."""

    label: str
    value: str
    detail: str


@dataclass(frozen=True)
class Panel:
    """A chart, a table or both, with a title and a caption. A `wide` panel spans the full page width."""

    title: str
    caption: str = ""
    chart: dict[str, Any] | None = None
    table: TextTable | None = None
    wide: bool = False


@dataclass(frozen=True)
class Section:
    """A titled group of text and panels, with a link in the page's navigation bar."""

    title: str
    paragraphs: Sequence[str] = ()
    panels: Sequence[Panel] = ()
    bullet_points: Sequence[str] = ()


@dataclass(frozen=True)
class ReportPage:
    """The content of a report. `subject` describes the input; all fields but `sections` appear in the header."""

    subject: str
    headline: str
    summary: Sequence[str]
    cards: Sequence[Card]
    sections: Sequence[Section]
    caveats: Sequence[str] = ()
    glossary: str = ""


def create_table_panel(title: str, caption: str, table: TextTable) -> Panel:
    """Create a full-width panel that has no chart."""
    return Panel(title, caption, table=table, wide=True)


def _render_template(template_name: str, **context: Any) -> str:
    environment = Environment(
        loader=PackageLoader("bidshade.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # Names from a log can have any length, so templates truncate them to bound the file size.
    environment.filters["truncate_middle"] = truncate_middle
    return environment.get_template(template_name).render(**context)


def render_summary_html(sentences: Sequence[str], tables: Sequence[TextTable], notes: Sequence[str]) -> str:
    """Render a result as an HTML fragment for display in a notebook."""
    return _render_template("summary.html", sentences=sentences, tables=tables, notes=notes)


def write_page(path: str | os.PathLike[str], page: ReportPage) -> None:
    """Write `page` atomically to `path`. Plotly is embedded, so the file needs no network access."""
    html = _render_template("page.html", page=page, plotly=get_plotlyjs())
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8", errors="replace")


def truncate_middle(text: str, max_length: int = _MAX_TEXT_LENGTH) -> str:
    """Shorten `text` to `max_length` characters by removing its middle, since long names often differ at the end."""
    return text if len(text) <= max_length else f"{text[: (max_length - 1) // 2]}…{text[-(max_length // 2) :]}"
