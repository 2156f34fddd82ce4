"""Attribution text for reports on public data sets."""

from collections.abc import Sequence
from pathlib import Path

from bidshade.logs.formats.directories import expand_directories
from bidshade.logs.formats.factory import open_sources
from bidshade.logs.formats.ipinyou import IpinyouSource
from bidshade.logs.options import LogOptions

_IPINYOU_ATTRIBUTION = (
    "Data: the iPinYou 2013 RTB data set (Liao, Peng, Liu and Shen, ADKDD 2014; Zhang, Yuan, Wang and Shen, "
    "arXiv:1407.7073), offered for non-commercial use. It contains second-price auctions that iPinYou won, so the "
    "price paid is used as the minimum to win, and more expensive auctions are missing."
)
_MAX_OPENED_FILE_COUNT = 20  # bounds the cost of format detection on a large directory


def get_data_attribution(paths: Sequence[Path], options: LogOptions) -> str | None:
    """Return the iPinYou attribution if a file's name or format identifies that data set, otherwise None."""
    if any("ipinyou" in path.name.lower() for path in paths):
        return _IPINYOU_ATTRIBUTION
    # Open regular files only, because a pipe cannot be read twice.
    files = [path for path in expand_directories(paths)[-_MAX_OPENED_FILE_COUNT:] if path.is_file() and not options.sql]
    is_native = files and any(isinstance(source, IpinyouSource) for source in open_sources(files, options))
    return _IPINYOU_ATTRIBUTION if is_native else None
