"""Row source for the iPinYou data set, which maps its native columns to canonical names."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from bidshade.core.errors import InputError
from bidshade.logs.formats.delimited import DelimitedSource
from bidshade.logs.formats.dialect import CsvDialect, read_file_head
from bidshade.logs.formats.source import RawChunk, RowSource

_NATIVE_COLUMNS = (
    "bidid", "timestamp", "logtype", "ipinyouid", "useragent", "IP", "region", "city", "adexchange", "domain",
    "url", "urlid", "slotid", "slotwidth", "slotheight", "slotvisibility", "slotformat", "slotprice",
    "creative", "bidprice", "payprice", "keypage", "advertiser", "usertag",
)  # fmt: skip
_COUNT_COLUMNS = ("nclick", "nconversation")  # appended in the data set's test files
_CANONICAL_NAMES = {
    "bidprice": "value", "payprice": "market_price", "slotprice": "floor", "slotid": "placement",
    "adexchange": "exchange", "nclick": "click",
}  # fmt: skip
_ENCODING = "latin-1"  # accepts any byte: user agents contain invalid UTF-8, and the columns used are ASCII
_IMPRESSION_LOG_TYPE, _CLICK_LOG_TYPE = "1", "2"


def detect_ipinyou_dialect(first_line: str) -> CsvDialect | None:
    """Return the dialect of an iPinYou file, with or without a header, or None for any other file."""
    cells = first_line.split("\t")
    if set(_NATIVE_COLUMNS) <= set(cells):
        return CsvDialect(cells, "\t", 1, has_quoting=False)
    header = [*_NATIVE_COLUMNS, *_COUNT_COLUMNS]
    if len(cells) in (len(_NATIVE_COLUMNS), len(header)) and re.fullmatch(r"20\d{15}", cells[1]):
        return CsvDialect(header[: len(cells)], "\t", 0, has_quoting=False)
    return None


class IpinyouSource(RowSource):
    """An iPinYou impression, click or conversion log."""

    price_unit = "cents"  # fen

    def __init__(self, path: Path, dialect: CsvDialect, first_line: str) -> None:
        self.path = path
        self._delimited_source = DelimitedSource(path, _ENCODING, dialect)
        self.log_type = _IMPRESSION_LOG_TYPE if dialect.header_line_count else first_line.split("\t")[2]
        self._clicked_bid_ids: pa.Array | None = None
        canonical_names = {native: name for native, name in _CANONICAL_NAMES.items() if name not in dialect.header}
        # Name in `header` -> the native columns from which it is computed.
        self._native_columns_by_name = {canonical_names.get(name, name): [name] for name in dialect.header}
        self._native_columns_by_name["size"] = ["slotwidth", "slotheight"]
        for outcome in _COUNT_COLUMNS:
            self._native_columns_by_name.pop(outcome, None)
        super().__init__(str(path), list(self._native_columns_by_name))
        self.notes = self._delimited_source.notes

    def format_row_location(self, row: int) -> str:
        return self._delimited_source.format_row_location(row)

    def join_clicks(self, click_logs: Sequence["IpinyouSource"]) -> None:
        """Add a `click` column that is true for bid ids in `click_logs`, unless the file has one."""
        if click_logs and "click" not in self.header:
            bid_ids = [ids for log in click_logs for ids in log._read_bid_ids()]
            self._clicked_bid_ids = pa.chunked_array(bid_ids).unique()
            self._native_columns_by_name["click"] = ["bidid"]
            self.header.append("click")

    def read_chunks(self, columns: Mapping[str, str]) -> Iterator[RawChunk]:
        native_columns = {native: native for name in columns.values() for native in self._native_columns_by_name[name]}
        for chunk in self._delimited_source.read_chunks(native_columns):
            yield chunk._replace(cells={key: self._convert_column(name, chunk) for key, name in columns.items()})

    def _convert_column(self, name: str, chunk: RawChunk) -> pa.Array:
        cells, *extra_cells = (
            pc.if_else(pc.equal(chunk.cells[native], "null"), None, chunk.cells[native])
            for native in self._native_columns_by_name[name]
        )
        if name == "size":
            return pc.binary_join_element_wise(cells, *extra_cells, "x")
        if name == "exchange":
            return pc.binary_join_element_wise("adx", cells, "")
        if name == "click":
            if self._clicked_bid_ids is not None:
                return pc.is_in(cells, self._clicked_bid_ids)
            return pc.replace_substring_regex(cells, r"^[1-9]\d*$", "1")  # nclick is a count, not a flag
        return cells

    def _read_bid_ids(self) -> Iterator[pa.Array]:
        for chunk in self._delimited_source.read_chunks({"bidid": "bidid"}):
            for row, reason in chunk.malformed_rows:
                raise InputError(f"{self.format_row_location(row)}: {reason}")
            yield chunk.cells["bidid"]


def join_click_logs(sources: Sequence[RowSource]) -> list[RowSource]:
    """Return `sources` without its click logs, after joining them (or else sibling files) to the impression logs."""
    ipinyou_logs = [source for source in sources if isinstance(source, IpinyouSource)]
    impressions = [source for source in ipinyou_logs if source.log_type == _IMPRESSION_LOG_TYPE]
    for source in ipinyou_logs:
        if source.log_type != _IMPRESSION_LOG_TYPE and not (source.log_type == _CLICK_LOG_TYPE and impressions):
            raise InputError(f"{source.name} is an iPinYou click or conversion log; give the imp file")
    click_logs = [source for source in ipinyou_logs if source.log_type == _CLICK_LOG_TYPE]
    for source in impressions:
        source.join_clicks(click_logs or list(_find_sibling_click_logs(source.path)))
    return [source for source in sources if source not in click_logs]


def _find_sibling_click_logs(path: Path) -> Iterator[IpinyouSource]:
    name = "clk" + path.name.removeprefix("imp").removesuffix(".bz2")
    for sibling in (path.with_name(name), path.with_name(f"{name}.bz2")):
        if sibling.is_file():
            first_line = read_file_head(sibling, _ENCODING).partition("\n")[0]
            if dialect := detect_ipinyou_dialect(first_line):
                yield IpinyouSource(sibling, dialect, first_line)
