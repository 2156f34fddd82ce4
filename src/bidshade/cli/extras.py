"""Error reporting for optional dependencies that are not installed."""

from collections.abc import Iterator
from contextlib import contextmanager

from bidshade.core.errors import InputError


@contextmanager
def require_service_extra() -> Iterator[None]:
    """Convert a ModuleNotFoundError in the block into an InputError that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f"this command needs {error.name}: install bidshade with its [service] extra") from error
