"""Detect the header line, delimiter and quote escaping of a delimited file."""

import csv
import re
from collections.abc import Set
from pathlib import Path
from typing import NamedTuple

from bidshade.logs.formats.file_types import open_text
from bidshade.logs.formats.source import wrap_read_errors
from bidshade.logs.parsing.column_names import normalize_name

_HEAD_CHARACTER_COUNT = 1 << 17  # length of the sample from which a text file's format is detected
HEADER_SEARCH_LINE_COUNT = 50
# Matches \" inside a cell. A quote that ends its cell, as after a Windows path, or is doubled does not match.
_ESCAPED_QUOTE_PATTERN = re.compile(r'\\"(?:[^,;|\t"\n]|"[,;|\t\n])')


class CsvDialect(NamedTuple):
    header: list[str]
    delimiter: str
    header_line_count: int  # lines before the first data row, including any title
    has_quoting: bool = True
    has_backslash_escapes: bool = False


def read_file_head(path: Path, encoding: str) -> str:
    with wrap_read_errors(str(path)), open_text(path, encoding) as file:
        return file.read(_HEAD_CHARACTER_COUNT)


def detect_dialect(head: str, expected_names: Set[str]) -> CsvDialect:
    """Detect the dialect of a file that starts with `head`.

    The header is the first line with the most `expected_names`, which are normalized column names. DuckDB's sniffer
    is unsuitable: it mistakes a title padded with delimiters for the header, and skips the header of a file with
    semicolons and decimal commas.
    """
    lines = head.split("\n", HEADER_SEARCH_LINE_COUNT)[:HEADER_SEARCH_LINE_COUNT]

    def score_header(line: str) -> tuple[int, bool]:
        names = {normalize_name(cell) for cell in re.split(r"[,;|\t]", line)}
        return len(names & expected_names), any(names)

    header_index = lines.index(max(lines, key=score_header))
    # Quoted text, and a comma followed by a space, are part of a column name.
    delimiter = max(",|;\t", key=re.sub(r'"[^"]*"|, ', "", lines[header_index]).count)
    header = next(csv.reader([lines[header_index]], delimiter=delimiter, skipinitialspace=True))
    has_escapes = bool(_ESCAPED_QUOTE_PATTERN.search(head))
    return CsvDialect([name.strip() for name in header], delimiter, header_index + 1, has_backslash_escapes=has_escapes)
