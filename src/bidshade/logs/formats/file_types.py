"""Detect a file's format, compression and encoding, and open it."""

import codecs
import io
import json
from pathlib import Path

import pyarrow as pa

_COMPRESSION_BY_SUFFIX = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_FORMAT_BY_SUFFIX = {
    ".csv": "csv", ".tsv": "tsv", ".parquet": "parquet", ".pq": "parquet",
    ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl",
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".ods"), "workbook"),
}  # fmt: skip


def detect_format(path: Path) -> tuple[str | None, str | None]:
    """Return the format and compression that the suffixes of `path` indicate. Each is None if unrecognized."""
    compression = _COMPRESSION_BY_SUFFIX.get(path.suffix.lower())
    return _FORMAT_BY_SUFFIX.get(Path(path.stem if compression else path.name).suffix.lower()), compression


def open_bytes(path: Path) -> pa.NativeFile:
    return pa.input_stream(pa.OSFile(str(path)), compression=detect_format(path)[1])


def detect_encoding(first_bytes: bytes, encoding: str | None) -> str:
    """Return the codec for `encoding` or, if it is None, the UTF variant that `first_bytes` indicate."""
    name = codecs.lookup(encoding or json.detect_encoding(first_bytes)).name
    return "utf-8-sig" if name == "utf-8" else name  # Arrow does not validate a stream declared as utf-8


def open_text(path: Path, encoding: str) -> io.TextIOWrapper:
    return io.TextIOWrapper(open_bytes(path), encoding)
