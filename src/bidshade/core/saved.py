"""The saved-state format: a zip archive of one JSON header and plain NumPy arrays, with no pickles."""

import json
import os
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from bidshade.core.errors import InputError
from bidshade.core.files import write_atomically

FORMAT_VERSION = 3
_HEADER_FILE_NAME = "header.json"
# The exceptions that zipfile, NumPy and a `restore` callback raise on corrupt data.
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile, zlib.error, EOFError, OSError, LookupError, TypeError, ValueError, RuntimeError,
)  # fmt: skip

Restored = TypeVar("Restored")


class State(NamedTuple):
    """An object's serializable state: JSON-compatible settings and named arrays."""

    settings: dict[str, Any]
    arrays: Mapping[str, NDArray[Any]]


def write_state(file: IO[bytes], kind: str, state: State) -> None:
    """Write `state` to `file`. `kind` names the object's type, such as "shader"."""
    with zipfile.ZipFile(file, "w", compresslevel=1) as archive:
        header = {"version": FORMAT_VERSION, "kind": kind, "settings": state.settings, "arrays": [*state.arrays]}
        archive.writestr(_HEADER_FILE_NAME, json.dumps(header))
        for name, array in state.arrays.items():
            # Structured arrays hold mostly small integers. Float arrays compress poorly and slowly.
            archive.compression = zipfile.ZIP_DEFLATED if array.dtype.names else zipfile.ZIP_STORED
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read_state(file: IO[bytes], kind: str, restore: Callable[[State], Restored], source: str) -> Restored:
    """Read a State from `file` and return `restore(state)`.

    Raise InputError, naming `source`, if the file is corrupt, has a newer format or is not of this `kind`.
    """
    try:
        with zipfile.ZipFile(file) as archive:
            header = json.loads(archive.read(_HEADER_FILE_NAME))
            if (version := header["version"]) > FORMAT_VERSION:
                raise InputError(f"format version {version} is newer than {FORMAT_VERSION}; upgrade bidshade")
            if header["kind"] != kind:
                raise InputError(f"the file contains a {header['kind']}, expected a {kind}")
            arrays = {name: _read_array(archive, name) for name in header["arrays"]}
        return restore(State(header["settings"], arrays))
    except InputError as error:
        raise InputError(f"cannot load {source}: {error}") from error
    except _CORRUPTION_ERRORS as error:
        raise InputError(f"cannot load {source}: it is corrupt or not a bidshade file ({error})") from error


def save_state_file(path: str | os.PathLike[str], kind: str, state: State) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        write_state(file, kind, state)


def load_state_file(path: str | os.PathLike[str], kind: str, restore: Callable[[State], Restored]) -> Restored:
    with Path(path).open("rb") as file:
        return read_state(file, kind, restore, str(path))


def validate_field(name: str, records: NDArray[Any], field: str, low: Any, high: Any) -> None:
    """Raise ValueError unless `low` <= `records[field]` <= `high`. Each bound is a scalar or a per-record array."""
    values, low, high = np.broadcast_arrays(records[field], low, high)
    if not (is_valid := (low <= values) & (values <= high)).all():
        index = is_valid.argmin()
        raise ValueError(f"{name}[{index}].{field} is {values[index]}, expected {low[index]} to {high[index]}")


def validate_finite(name: str, array: NDArray[Any]) -> None:
    """Raise ValueError if `array` contains NaN or infinity. It allocates no copy of `array`."""
    for extreme in (array.min(initial=0), array.max(initial=0)):
        if not np.isfinite(extreme):
            raise ValueError(f"array {name!r} contains {extreme}, expected finite numbers")


def _read_array(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    with archive.open(f"{name}.npy") as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        # zipfile verifies the CRC only when a read reaches the end of the member.
        if member.read(1):
            raise ValueError(f"array {name!r} has more data than its header declares")
    return array
