"""Atomic file replacement and validation of output paths."""

import atexit
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from bidshade.core.errors import InputError


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block exits without an exception."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file")
    # The temporary name keeps the suffix, from which writers infer the format.
    temporary_path = target.with_name(f".{secrets.token_hex(4)}.{target.name}")
    remove_temporary = partial(temporary_path.unlink, missing_ok=True)
    atexit.register(remove_temporary)  # on a signal, a command exits without unwinding the stack
    try:
        temporary_path.touch(exist_ok=False)
    except OSError as error:
        atexit.unregister(remove_temporary)
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            temporary_path.chmod(target.stat().st_mode)
        temporary_path.replace(target)
    finally:
        remove_temporary()
        atexit.unregister(remove_temporary)


def get_file_version(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    """Return the file's size and modification time in nanoseconds, or None if `stat` fails."""
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def validate_output_paths(outputs: Iterable[Path | None], inputs: Iterable[Path | None] = ()) -> None:
    """Raise InputError if an output path is unusable or collides with an input or another output.

    Commands call this before they start long work. An input may be a file, a directory or a glob pattern.
    """
    used_paths = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        resolved = path.resolve()
        if path.suffix.lower() in (".sql", ".toml"):
            raise InputError(f"cannot write {path}: the suffix {path.suffix} is reserved for queries and settings")
        if resolved in used_paths or any(fnmatch(str(resolved), str(pattern)) for pattern in used_paths):
            raise InputError(f"cannot write {path}: this command also reads or writes that file")
        if (directories := used_paths.intersection(resolved.parents)) and path.suffix not in (".html", ".bidshade"):
            raise InputError(f"cannot write {path}: it would become part of the log in {min(directories)}")
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a directory")
        if not resolved.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no directory {path.parent}")
        used_paths.add(resolved)
