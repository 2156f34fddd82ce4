"""Errors that are returned to HTTP clients."""

import msgspec

from bidshade.core.errors import InputError

INPUT_ERRORS = (InputError, msgspec.DecodeError, UnicodeDecodeError)  # these mean HTTP status 400


class HttpError(Exception):
    """A rejected request, with the HTTP status of its response."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def to_http_error(error: Exception) -> HttpError:
    """Map invalid input to status 400, and any unexpected exception to 500 without disclosing its message."""
    if isinstance(error, HttpError):
        return error
    if isinstance(error, INPUT_ERRORS):
        return HttpError(400, str(error))
    return HttpError(500, "internal error; see the service's log for the cause")
