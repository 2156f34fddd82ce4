"""List the data files of a directory as Spark, Athena and BigQuery write it, and parse its Hive partitions."""

import os
import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from bidshade.core.errors import InputError
from bidshade.logs.formats.source import wrap_read_errors

_NON_DATA_FILE_PATTERN = re.compile(
    r"^[._]|^~\$|^readme|(manifest(\.json)?|-manifest\.csv)$|(\.(crc|metadata|md|toml|sql|html|bidshade)|\$folder\$)$",
    re.IGNORECASE,
)
_NULL_PARTITION_VALUES = ("__HIVE_DEFAULT_PARTITION__", "")


def list_data_files(directory: Path) -> list[Path]:
    """Return the non-empty data files under `directory` at any depth, in natural order (part-2 before part-10)."""

    def raise_error(error: OSError) -> None:
        raise error

    files = []
    with wrap_read_errors(str(directory)):
        for parent, subdirectories, names in os.walk(directory, onerror=raise_error, followlinks=True):
            if {"_delta_log", ".hoodie"} & {*subdirectories} or any(name.endswith(".metadata.json") for name in names):
                raise InputError(
                    f"{directory} is a Delta, Hudi or Iceberg table, whose files also contain deleted rows; "
                    "export it, or read it with --sql"
                )
            subdirectories[:] = [name for name in subdirectories if name[0] not in "._" or "=" in name]
            paths = (Path(parent, name) for name in names if not _NON_DATA_FILE_PATTERN.search(name))
            files += [path for path in paths if path.stat().st_size]
    return sorted(files, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))


def expand_directories(paths: Sequence[Path]) -> list[Path]:
    return [file for path in paths for file in (list_data_files(path) if path.is_dir() else [path])]


def parse_partitions(path: Path, root: Path) -> dict[str, str | None]:
    """Return the Hive partitions of `path`: those below `root`, and any consecutive ones that end at `root`.

    Arrow's parser needs the keys in advance and DuckDB's opens the file. Both would also read unrelated ancestors
    of `root` as partitions.
    """
    directories = Path(os.path.normpath(path.absolute())).parent.parts
    root_depth = len(Path(os.path.normpath(root.absolute())).parts)
    ancestors = takewhile(lambda name: "=" in name, reversed(directories[:root_depth]))
    pairs = (unquote(name).partition("=") for name in (*ancestors, *directories[root_depth:]))
    return {key: None if value in _NULL_PARTITION_VALUES else value for key, equals, value in pairs if key and equals}
