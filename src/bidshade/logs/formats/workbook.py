"""Row source for Excel and OpenDocument workbooks, which converts one sheet to a temporary CSV file."""

import csv
from collections.abc import Set
from datetime import date
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook

from bidshade.core.categories import format_category
from bidshade.core.errors import InputError
from bidshade.logs.formats.delimited import DelimitedSource
from bidshade.logs.formats.dialect import HEADER_SEARCH_LINE_COUNT, detect_dialect, read_file_head
from bidshade.logs.options import LogOptions
from bidshade.logs.parsing.column_names import normalize_name
from bidshade.logs.spool import create_temporary_directory


class WorkbookSource(DelimitedSource):
    """The sheet whose header has the most `expected_names`, which are normalized column names."""

    def __init__(self, path: Path, expected_names: Set[str], options: LogOptions) -> None:
        try:
            with CalamineWorkbook.from_path(path) as workbook:
                sheets = {
                    name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(False)
                    for name in workbook.sheet_names
                }
        except CalamineError as error:
            raise InputError(f"cannot read {path}: {error}") from error
        match_counts = {
            name: max(
                len({normalize_name(str(cell)) for cell in row} & expected_names)
                for row in rows[:HEADER_SEARCH_LINE_COUNT]
            )
            for name, rows in sheets.items()
            if rows
        }
        best_sheets = [name for name, count in match_counts.items() if count == max(match_counts.values())]
        if not best_sheets:
            raise InputError(f"{path} is empty")
        if len(best_sheets) > 1:
            raise InputError(
                f"{path}: the sheets {best_sheets} match the log's columns equally; save the log's sheet alone"
            )
        self._temporary_directory = create_temporary_directory()
        csv_path = Path(self._temporary_directory.name, "sheet.csv")
        with csv_path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows((_format_cell(cell, options) for cell in row) for row in sheets[best_sheets[0]])
        dialect = detect_dialect(read_file_head(csv_path, "utf-8"), expected_names)
        super().__init__(csv_path, "utf-8", dialect._replace(has_backslash_escapes=False))
        self.name = self.argument_name = str(path)
        self.notes += [f"Read only the sheet {best_sheets[0]!r} of {path}."] * (len(match_counts) > 1)


def _format_cell(cell: Any, options: LogOptions) -> str:
    """Format a typed cell with the date format and decimal mark in `options`, so that parsing restores its value."""
    if isinstance(cell, date) and "%" in (options.date_format or ""):
        return cell.strftime(str(options.date_format))
    text = format_category(cell)
    return text.replace(".", options.decimal or ".") if isinstance(cell, float) else text
