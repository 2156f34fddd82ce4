"""Linking of libbidshade.so with the system's linker, which needs no C compiler, headers or startup files."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bidshade.core.errors import InputError

LIBRARY_FILE_NAME = "libbidshade.so"
ARCHITECTURES = ("x86_64", "aarch64")
_ALIASES = {"amd64": "x86_64", "x86-64": "x86_64", "x86-64-v3": "x86_64", "arm64": "aarch64"}
_SYSTEM_LIBRARIES = ("libm.so.6", "libc.so.6")


def parse_architecture(target: str | None) -> str:
    """Return the member of ARCHITECTURES that `target` names. None means this machine's."""
    name = (target or platform.machine()).strip().lower()
    if (architecture := _ALIASES.get(name, name)) not in ARCHITECTURES:
        raise InputError(f"target must be one of {', '.join(ARCHITECTURES)}, got {name!r}")
    return architecture


def find_linker(architecture: str) -> str:
    """Return the path of an ELF linker for `architecture`: $LD if it is set, or else the first one on PATH."""
    is_native = sys.platform == "linux" and _ALIASES.get(platform.machine(), platform.machine()) == architecture
    names = [*["ld"] * is_native, f"{architecture}-linux-gnu-ld", "ld.lld"]
    names = [os.environ["LD"]] if os.environ.get("LD") else names
    for path in filter(None, map(shutil.which, names)):
        return path
    package = "binutils" if is_native else f"binutils-{architecture.replace('_', '-')}-linux-gnu"
    raise InputError(
        f"cannot build {LIBRARY_FILE_NAME}: there is no linker for {architecture} on PATH (tried {', '.join(names)}). "
        f"Install {package} or lld, or pass --snapshot-only; bidshade.Scorer needs no linker"
    )


def link_library(linker: str, object_code: bytes) -> bytes:
    """Return the shared library for an ELF object."""
    with tempfile.TemporaryDirectory(prefix="bidshade-") as directory:
        Path(directory, "bidshade.o").write_bytes(object_code)
        # Linking against stubs records the dependency on libm and libc with no symbol version. Otherwise the library
        # would require a glibc as new as this machine's.
        Path(directory, "stub.map").write_text("{ local: *; };")
        for name in _SYSTEM_LIBRARIES:
            _run_linker(linker, directory, name, "--version-script=stub.map", "bidshade.o")
        _run_linker(linker, directory, LIBRARY_FILE_NAME, "bidshade.o", "--no-as-needed", *_SYSTEM_LIBRARIES)
        return Path(directory, LIBRARY_FILE_NAME).read_bytes()


def _run_linker(linker: str, directory: str, name: str, *arguments: str) -> None:
    options = (
        "-shared",
        "-soname",
        name,
        "-o",
        name,
        "-z",
        "noexecstack",
        "-z",
        "relro",
        "-z",
        "now",
        "--eh-frame-hdr",
    )
    process = subprocess.run([linker, *options, *arguments], cwd=directory, capture_output=True, text=True)
    if process.returncode:
        raise InputError(f"cannot build {LIBRARY_FILE_NAME}: {linker} failed: {process.stderr.strip()}")
