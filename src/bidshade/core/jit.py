"""Decorators that compile functions with numba, and a disk cache keyed by a fingerprint of their dependencies."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache, NullCache
from numba.extending import register_jitable

from bidshade.core.fingerprint import compute_fingerprint

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels never allocate, so reference counting (_nrt), which costs more than most kernels do, is disabled.
# fastmath stays off: a single call and a replay must round identically, and NaN marks missing data.
_JIT_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_CALLBACKS: list[Any] = []  # references that keep the callbacks' machine code loaded


def kernel(function: Function) -> Function:
    """Register `function` as callable from compiled code, where it is inlined.

    Parameters
    ----------
    function : callable
        A function in numba's nopython subset. It must not allocate arrays. Array indexes are not bounds-checked,
        and division by zero follows NumPy's rules instead of raising.

    Returns
    -------
    callable
        `function` itself, which still runs as plain Python when it is called from Python.

    Examples
    --------
    >>> @kernel
    ... def choose(model, auction):
    ...     return auction.high
    """
    register_jitable(forceinline=True, **_JIT_OPTIONS)(function)
    return function


def outlined_kernel(function: Function) -> Function:
    """Register a kernel that is not force-inlined, because it is large or rarely runs."""
    register_jitable(**_JIT_OPTIONS)(function)
    return function


def slicing_kernel(function: Function) -> Function:
    """Register a kernel that returns an array view, which numba allows only if it inlines the kernel itself."""
    return numba.njit(inline="always", **_JIT_OPTIONS)(function)


def compile_cached(function: Function, **options: bool) -> Function:
    """Compile an entry point from Python on its first call, and cache it on disk if a directory is writable."""
    dispatcher = numba.njit(**_JIT_OPTIONS | options)(function)
    dispatcher._cache = _FingerprintCache(function)
    return dispatcher


def compile_nogil(function: Function) -> Function:
    """Apply `compile_cached` and release the GIL during calls, for long loops over arrays."""
    return compile_cached(function, nogil=True)


def compile_for_types(function: Any, *example_arguments: Any) -> Callable[..., Any]:
    """Return the compiled entry point of `function` for the types of `example_arguments`.

    The entry point skips numba's type dispatch, so callers must pass exactly those types.
    """
    return function.compile(tuple(numba.typeof(argument) for argument in example_arguments))


def compile_callback(function: Callable[..., None], *example_arguments: Any) -> int:
    """Compile `function` for the types of `example_arguments`, and return its address for `memory.call_address`."""
    dispatcher: Any = compile_cached(function, no_cfunc_wrapper=False)
    compile_for_types(dispatcher, *example_arguments)
    (result,) = dispatcher.overloads.values()
    _CALLBACKS.append(dispatcher)
    return result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name)


def compile_to_llvm(function: Callable[..., Any], *example_arguments: Any) -> tuple[str, str]:
    """Compile `function` for the types of `example_arguments`. Return its symbol and the LLVM IR of all it calls."""
    dispatcher = numba.njit(no_cpython_wrapper=True, **_JIT_OPTIONS)(function)
    compile_for_types(dispatcher, *example_arguments)
    (result,) = dispatcher.overloads.values()
    return result.fndesc.llvm_func_name, result.library.get_llvm_str()


def find_cache_directory(function: Callable[..., Any]) -> Path | None:
    """Return the directory in which numba would cache `function`, or None if no directory is writable."""
    try:
        return Path(FunctionCache(function).cache_path)
    except RuntimeError:
        return None


def compile_monomorphic(function: Function) -> Function:
    """Apply `compile_cached`, specialized to the argument types of the first call.

    This skips type dispatch, which for tuples of arrays takes far longer than passing them.
    """
    dispatcher, entry_point = compile_cached(function), None

    @wraps(function)
    def call(*arguments: Any) -> Any:
        nonlocal entry_point
        entry_point = entry_point or compile_for_types(dispatcher, *arguments)
        return entry_point(*arguments)

    return cast(Function, call)


class _FingerprintCache:
    """A numba function cache whose file names include a fingerprint of the referenced code and constants.

    numba alone checks only the function's own source file. A corrupt or unwritable cache causes a recompilation,
    never an error.
    """

    cache_path = None

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @cached_property
    def _function_cache(self) -> Any:
        # Deferred to the first call, when all the globals that the function references are defined.
        digest = compute_fingerprint(self._function, _JIT_OPTIONS, numba.config.BOUNDSCHECK)
        self._function.__qualname__ = f"{self._function.__name__}_{digest}"
        try:
            return FunctionCache(self._function)
        except RuntimeError:  # no cache directory is writable
            return NullCache()

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return self._function_cache.load_overload(signature, context)
        except Exception:  # unpickling corrupt bytes can raise any exception
            with suppress(OSError):
                self._function_cache.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):
            self._function_cache.save_overload(signature, result)
