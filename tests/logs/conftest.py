import pytest

from bidshade.logs.reader import LogOptions, read_log


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="log.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.fixture
def collect_columns():
    """Return a function that reads a log's columns into lists, with None for each empty cell."""

    def collect_columns(log, size=1000):
        columns = {}
        for batch in log.batches(size):
            arrays = dict(vars(batch))
            for name, column in (arrays.pop("features") | arrays.pop("passthrough_columns") | arrays).items():
                if column is not None:
                    columns.setdefault(name, []).extend(cell if cell == cell else None for cell in column.tolist())
        return columns

    return collect_columns


@pytest.fixture
def read_file_columns(write_file, collect_columns):
    """Return a function that writes `content` to a file and collects the columns of that log."""
    return lambda content, name="log.csv", **options: collect_columns(
        read_log(write_file(content, name), LogOptions(**options))
    )
