"""The `bidshade` entry point, with its error and signal handling."""

import atexit
import gc
import io
import os
import signal
import sys

from bidshade.core.errors import InputError

_CLEAR_LINE_AND_SHOW_CURSOR = b"\r\x1b[2K\x1b[?25h"
_GC_THRESHOLD = 100_000  # allocations; imports and numba create many long-lived objects, so collection frees little
_SIGNAL_STATUS_OFFSET = 128  # shell convention: the exit status is 128 plus the signal number


def main() -> None:
    """Run the command line. An InputError or OSError prints one message and exits with status 1."""
    gc.set_threshold(_GC_THRESHOLD)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # no matrix is large enough to benefit from threads
    atexit.register(gc.freeze)  # skips the collection at exit
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, _handle_signal)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for characters that the encoding cannot represent
    from bidshade.cli.commands import app  # imported after the handlers are set, so that they cover the import

    try:
        app()
    except InputError as error:
        _exit_with_error(str(error))
    except OSError as error:
        _exit_with_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))


def _handle_signal(signal_number: int, frame: object) -> None:
    """Exit immediately, because numba's compiler callbacks would print a KeyboardInterrupt and continue."""
    if os.isatty(2):
        os.write(2, _CLEAR_LINE_AND_SHOW_CURSOR)  # removes any progress bar
    _exit_process(_SIGNAL_STATUS_OFFSET + signal_number)


def _exit_with_error(message: str) -> None:
    from bidshade.cli.terminal import escape_control_characters

    print(f"Error: {escape_control_characters(message)}", file=sys.stderr)
    _exit_process(1)


def _exit_process(status: int) -> None:
    """Run the atexit handlers and exit, without joining worker threads that may be compiling or reading a log."""
    try:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
