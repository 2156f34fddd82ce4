"""Temporary storage for working copies of a log."""

import tempfile
import threading
import weakref
from collections.abc import Iterator

import pyarrow as pa

from bidshade.core.errors import InputError

_IN_MEMORY_BYTES = 1 << 26  # a larger spool moves to disk


class Spool:
    """An append-only sequence of batches that several threads can iterate once it is complete.

    Its file is anonymous, so nothing remains on disk even if the process is killed.
    """

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._entries: list[tuple[int, pa.Schema]] = []  # each batch's size in bytes and schema

    def add(self, batch: pa.RecordBatch) -> None:
        data = batch.serialize()
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise create_storage_error(error.strerror) from error
        self._entries.append((data.size, batch.schema))

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        offset = 0
        for size, schema in self._entries:
            data = pa.allocate_buffer(size)
            with self._lock:
                self._file.seek(offset)
                self._file.readinto(data)
            offset += size
            yield pa.ipc.read_record_batch(data, schema)


def create_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    """Create a directory with mode 0700. SIGKILL leaves it on disk, so its prefix says where it came from."""
    return tempfile.TemporaryDirectory(prefix="bidshade-")


def create_storage_error(cause: object) -> InputError:
    return InputError(
        f"cannot write a working copy of the log to {tempfile.gettempdir()}: {cause}; "
        "set TMPDIR to a directory with more free space"
    )
