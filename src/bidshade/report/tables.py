"""Number formatting and text tables, shared by the terminal output and the HTML reports."""

import math
from collections.abc import Sequence
from typing import NamedTuple

TextTable = tuple[list[str], list[list[str]]]  # headers and rows
MISSING_CELL = "-"


class MoneyCell(NamedTuple):
    """Amounts of money whose decimal count is chosen for the whole column. `template` has a {} for each number."""

    numbers: Sequence[float | None]
    template: str = "{}"


TableRow = list[str | MoneyCell]


def create_money_cell(number: float | None, prefix: str = "") -> MoneyCell:
    return MoneyCell([number], prefix + "{}")


def create_money_range_cell(bounds: Sequence[float]) -> MoneyCell:
    return MoneyCell(bounds, "{} to {}")


def create_table(headers: Sequence[str], rows: Sequence[Sequence[str | MoneyCell]]) -> TextTable:
    """Format the money cells of each column with the number of decimals that its largest amount needs."""

    def format_column(column: Sequence[str | MoneyCell]) -> list[str]:
        numbers = [number for cell in column if isinstance(cell, MoneyCell) for number in cell.numbers if number]
        decimal_count = _choose_decimal_count(max(map(abs, numbers), default=0))
        return [
            cell if isinstance(cell, str)
            else MISSING_CELL if None in cell.numbers
            else cell.template.format(*(f"{number:z,.{decimal_count}f}" for number in cell.numbers))
            for cell in column
        ]  # fmt: skip

    return [*headers], [[*row] for row in zip(*map(format_column, zip(*rows, strict=True)), strict=True)]


def _choose_decimal_count(magnitude: float) -> int:
    """Return the number of decimals that shows `magnitude` to three significant digits, and at least 2."""
    return max(2, 2 - math.floor(math.log10(magnitude))) if magnitude else 2


def format_percent(fraction: float | None) -> str:
    return MISSING_CELL if fraction is None else f"{fraction:z.1%}"


def format_percent_range(bounds: Sequence[float | None]) -> str:
    return " to ".join(map(format_percent, bounds))


def format_money(number: float | None, currency: str | None = None) -> str:
    if number is None:
        return MISSING_CELL
    return f"{number:z,.{_choose_decimal_count(abs(number))}f}" + (f" {currency}" if currency else "")


def format_reduction_as_change(reduction: float | None) -> str:
    """Format a fractional reduction as a signed change: 0.1 becomes "-10.0%"."""
    return MISSING_CELL if reduction is None else f"{-reduction:+z.1%}"


def table_to_text(table: TextTable) -> str:
    """Render `table` as plain text, with the first column left-aligned and the others right-aligned."""
    rows = [table[0], *table[1]]
    first_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([row[0].ljust(first_width), *map(str.rjust, row[1:], widths)]) for row in rows)


def format_relative_change(value: float | None, baseline: float | None) -> str:
    return MISSING_CELL if value is None or not baseline else f"{value / baseline - 1:+z.1%}"
