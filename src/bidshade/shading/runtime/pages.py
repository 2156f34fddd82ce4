"""Serialization of table rows as pages, so that checkpoints and replicas transfer only the changed rows.

A page's number is the index of its first row, plus _TABLE_STRIDE in the curve table. A page contains its rows'
TABLE_ENTRY records, followed by the rows.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidshade.shading.runtime.tables import TABLE_PREFIXES, TableArrays
from bidshade.shading.table import TABLE_ENTRY, TABLE_HEADER

_PAGE_BYTES = 16_384
_TABLE_STRIDE = 10**12


def get_changed_pages(tables: Sequence[TableArrays], since: int) -> dict[int, bytes]:
    """Return, by page number, the pages that contain a row whose `last_update` is greater than `since`."""
    pages = {}
    for index, table in enumerate(tables):
        row_count, rows_per_page = table.row_count, max(1, _PAGE_BYTES // max(table.rows[0].nbytes, 1))
        for page in np.unique(
            np.flatnonzero(table.entries["last_update"][:row_count] > since) // rows_per_page
        ).tolist():
            rows = slice(page * rows_per_page, min((page + 1) * rows_per_page, row_count))
            pages[index * _TABLE_STRIDE + rows.start] = b"".join((table.entries[rows].data, table.rows[rows].data))
    return pages


def load_pages(tables: Sequence[TableArrays], pages: Mapping[int, bytes]) -> None:
    for page_number, page in pages.items():
        index, first_row = divmod(page_number, _TABLE_STRIDE)
        rows = tables[index].rows
        tables[index].load_rows(first_row, *_split_page(page, rows.shape[1], rows.dtype))


def join_pages(head: Mapping[str, NDArray[Any]], pages: Mapping[int, bytes], row_type: type) -> dict[str, NDArray[Any]]:
    """Concatenate the entries and rows of each table in `head`. The row width is derived from the pages' size."""
    arrays: dict[str, NDArray[Any]] = {}
    for index, prefix in enumerate(TABLE_PREFIXES):
        if (header := head.get(f"{prefix}table")) is None:
            continue
        table_pages = [pages[number] for number in sorted(pages) if number // _TABLE_STRIDE == index]
        byte_count, row_count = sum(map(len, table_pages)), int(header.astype(TABLE_HEADER)["row_count"][0])
        width = (byte_count // row_count - TABLE_ENTRY.itemsize) // np.dtype(row_type).itemsize
        if byte_count % row_count or width < 0:
            raise ValueError(f"the pages of '{prefix}rows' have {byte_count} bytes, expected {row_count} equal rows")
        entries, rows = zip(*(_split_page(page, width, row_type) for page in table_pages), strict=True)
        arrays |= {f"{prefix}entries": np.concatenate(entries), f"{prefix}rows": np.concatenate(rows)}
    return arrays


def _split_page(page: bytes, width: int, row_type: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    row_count = len(page) // (TABLE_ENTRY.itemsize + width * np.dtype(row_type).itemsize)
    rows: NDArray[Any] = np.frombuffer(page, row_type, offset=row_count * TABLE_ENTRY.itemsize)
    return np.frombuffer(page, TABLE_ENTRY, row_count), rows.reshape(row_count, width)
