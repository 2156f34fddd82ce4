"""Digests of the code and constants that a kernel references, used as compilation cache keys."""

import dis
import hashlib
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

# These are not traversed: numba's cache already detects a new version of them.
_EXCLUDED_PACKAGES = frozenset({"numba", "llvmlite", "numpy", *sys.stdlib_module_names})
_LEAF_TYPES = (type(None), int, float, complex, str, bytes, range, np.generic, np.dtype, np.ufunc, type)


def compute_fingerprint(*roots: Any) -> str:
    """Return 16 hex digits of a SHA-256 over `roots` and the code and constants they reference, transitively."""
    digest = hashlib.sha256()
    for value in _iterate_digest_inputs(roots, {}):
        digest.update(value if isinstance(value, bytes) else repr(value).encode())
    return digest.hexdigest()[:16]


def _iterate_digest_inputs(item: Any, visited: dict[int, Any]) -> Iterator[Any]:
    """Yield the values that identify `item`. `seen` holds the visited functions by id, which breaks cycles."""
    is_intrinsic = type(item).__name__ == "_Intrinsic"
    item = item._defn if is_intrinsic else getattr(item, "py_func", item)
    if isinstance(item, _LEAF_TYPES):
        yield item, getattr(item, "_fields", None), getattr(item, "_field_defaults", None)
    elif isinstance(item, np.ndarray):
        yield item.dtype, item.shape
        yield item.tobytes()
    elif isinstance(item, tuple | list | dict):
        yield len(item), getattr(item, "_fields", None)
        for member in item.items() if isinstance(item, dict) else item:
            yield from _iterate_digest_inputs(member, visited)
    elif isinstance(item, CodeType):
        yield item.co_code, item.co_names
        yield from _iterate_digest_inputs(item.co_consts, visited)
    elif isinstance(item, FunctionType) and id(item) not in visited and not _is_excluded_module(item.__module__):
        visited[id(item)] = item
        if is_intrinsic:  # its file also defines the types and operator overloads that it depends on
            yield _read_source(item.__code__.co_filename)
        cells = [cell.cell_contents for cell in item.__closure__ or ()]
        yield from _iterate_digest_inputs((item.__code__, item.__defaults__, cells, _resolve_globals(item)), visited)
    else:
        yield getattr(item, "__name__", type(item).__name__)


def _resolve_globals(function: FunctionType) -> list[Any]:
    """Return the globals that `function` loads, resolving module attributes such as `helpers.step`."""
    values: list[Any] = []
    for name, *attributes in _find_global_loads(function.__code__):
        item = function.__globals__.get(name)
        for attribute in attributes:
            if isinstance(item, ModuleType):
                item = getattr(item, attribute, None)
        values.append(item)
    return values


@cache
def _find_global_loads(code: CodeType) -> list[list[str]]:
    """Return `[name, *attributes]` for each global that `code` or its nested functions load."""
    names: list[list[str]] = []
    follows_global = False
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            names.append([instruction.argval])
            follows_global = True
        elif follows_global and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            names[-1].append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            follows_global = False
    nested = (inner for inner in code.co_consts if isinstance(inner, CodeType))
    return names + [name for inner in nested for name in _find_global_loads(inner)]


def _is_excluded_module(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _EXCLUDED_PACKAGES


@cache
def _read_source(path: str) -> bytes:
    return Path(path).read_bytes() if Path(path).is_file() else b""
