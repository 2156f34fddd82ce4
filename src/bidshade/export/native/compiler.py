"""Ahead-of-time compilation of the native library's kernels to one object file with no Python symbol."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir

from bidshade.core.errors import InputError
from bidshade.core.files import write_atomically
from bidshade.core.fingerprint import compute_fingerprint
from bidshade.core.jit import compile_to_llvm, find_cache_directory
from bidshade.export.native.loader import close_model, create_open_function, get_model_version
from bidshade.export.native.records import MAX_SCRATCH_BYTES
from bidshade.export.native.requests import init_request
from bidshade.export.native.scoring import create_score_function
from bidshade.export.native.workspace import get_address, init_workspace
from bidshade.export.snapshot_format import compute_policy_id
from bidshade.export.status import STATUS_MESSAGES, Status
from bidshade.shading.registry import POLICIES
from bidshade.shading.runtime.arrays import create_constants_dtype, create_scratch_dtype, create_state_dtype

_CPU_NAMES = {"x86_64": "x86-64-v3", "aarch64": "generic"}
_INT, _LONG, _DOUBLE, _POINTER = ir.IntType(32), ir.IntType(64), ir.DoubleType(), ir.PointerType(ir.IntType(8))
_MESSAGE_BYTES = 128
_MESSAGES = np.frombuffer(
    b"".join(text.encode().ljust(_MESSAGE_BYTES, b"\0") for text in (*STATUS_MESSAGES.values(), "unknown status")),
    np.uint8,
)


class ExportedFunction(NamedTuple):
    """A function of bidshade.h. C passes pointers as it does 64-bit integers, so `parameters` declares them as such."""

    name: str
    kernel: Callable[..., int]  # takes int64 and float64, and returns int64
    return_type: Any
    parameters: tuple[Any, ...]
    get_arguments: Callable[..., tuple[Any, ...]] = lambda *values: values  # the kernel's, with constants as numbers


def _get_status_message(status: int) -> int:
    message_count = len(_MESSAGES) // _MESSAGE_BYTES
    return get_address(_MESSAGES) + _MESSAGE_BYTES * (status if 0 <= status < message_count else message_count - 1)


def _list_exported_functions() -> list[ExportedFunction]:
    layouts = []
    for name, policy in POLICIES.items():
        if (scratch_size := create_scratch_dtype(policy).itemsize) > MAX_SCRATCH_BYTES:
            raise InputError(f"policy {name!r} has {scratch_size} bytes of scratch; the limit is {MAX_SCRATCH_BYTES}")
        dtypes = (create_state_dtype(policy), create_constants_dtype(policy), np.dtype(policy.row_type))
        layouts.append((compute_policy_id(name, policy), *(dtype.itemsize for dtype in dtypes)))
    score = create_score_function([*POLICIES.values()])
    return [
        ExportedFunction("open", create_open_function(tuple(layouts)), _INT, (_LONG, _LONG)),
        ExportedFunction("close", close_model, _INT, (_LONG,)),
        ExportedFunction("get_model_version", get_model_version, _LONG, (_LONG,)),
        ExportedFunction("init_workspace", init_workspace, _INT, (_LONG, _LONG)),
        ExportedFunction("init_request", init_request, _INT, (_LONG,)),
        ExportedFunction("get_status_message", _get_status_message, _LONG, (_INT,)),
        ExportedFunction("bid", score, _INT, (_LONG,) * 4, lambda *values: (*values[:3], 1, values[3], 0, math.nan)),
        ExportedFunction("bid_batch", score, _INT, (_LONG,) * 5, lambda *values: (*values, 0, math.nan)),
        ExportedFunction(
            "predict_win_probability",
            score,
            _INT,
            (_LONG, _LONG, _LONG, _DOUBLE, _LONG),
            lambda *values: (*values[:3], 1, values[4], 1, values[3]),
        ),
    ]


def _emit_wrapper(module: ir.Module, function: ExportedFunction, compile_kernel: Callable[..., str]) -> None:
    """Define the C function. It replaces numba's own wrapper, whose error path calls into Python."""
    wrapper_type = ir.FunctionType(function.return_type, function.parameters)
    wrapper = ir.Function(module, wrapper_type, f"bidshade_{function.name}")
    builder = ir.IRBuilder(wrapper.append_basic_block())
    values = [builder.sext(value, _LONG) if value.type == _INT else value for value in wrapper.args]
    constant_types = {int: _LONG, float: _DOUBLE}
    arguments = [
        constant_types[type(value)](value) if type(value) in constant_types else value
        for value in function.get_arguments(*values)
    ]
    symbol = compile_kernel(function.kernel, *(0.0 if argument.type == _DOUBLE else 0 for argument in arguments))
    # In numba's calling convention, a function stores its result and exception, and returns 0 for success.
    arguments = [builder.alloca(_LONG), builder.alloca(_POINTER), *arguments]
    kernel_type = ir.FunctionType(_INT, [argument.type for argument in arguments])
    error_code = builder.call(module.globals.get(symbol) or ir.Function(module, kernel_type, symbol), arguments)
    has_failed = builder.icmp_signed("!=", error_code, _INT(0))
    result = builder.select(has_failed, _LONG(Status.INTERNAL_ERROR.value), builder.load(arguments[0]))
    builder.ret(builder.trunc(result, function.return_type))


def _build_bitcode(functions: list[ExportedFunction]) -> bytes:
    """Return one LLVM module that defines `functions` and exports nothing else."""
    wrappers, kernel_modules = ir.Module("bidshade"), []

    @cache
    def compile_kernel(kernel: Callable[..., int], *example_arguments: float) -> str:
        symbol, text = compile_to_llvm(kernel, *example_arguments)
        kernel_modules.append(llvm.parse_assembly(text))
        return symbol

    for function in functions:
        _emit_wrapper(wrappers, function, compile_kernel)
    wrappers.triple, wrappers.data_layout = kernel_modules[0].triple, kernel_modules[0].data_layout
    module = llvm.parse_assembly(str(wrappers))
    for kernel_module in kernel_modules:
        module.link_in(kernel_module)
    exported_names = {f"bidshade_{function.name}" for function in functions}
    for symbol in (*module.functions, *module.global_variables):
        if not (symbol.is_declaration or symbol.name in exported_names or symbol.name.startswith("llvm.")):
            symbol.linkage = "internal"
    return module.as_bitcode()


def _emit_object(bitcode: bytes, architecture: str) -> bytes:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module, triple = llvm.parse_bitcode(bitcode), f"{architecture}-unknown-linux-gnu"
    machine = llvm.Target.from_triple(triple).create_target_machine(
        cpu=_CPU_NAMES[architecture], opt=3, reloc="pic", codemodel="small"
    )
    module.triple, module.data_layout = triple, str(machine.target_data)
    pass_builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    pass_builder.getModulePassManager().run(module, pass_builder)  # also removes the unused Python wrappers
    return machine.emit_object(module)


def _load_or_build(file_name: str, build: Callable[[], bytes]) -> bytes:
    """Return the result of `build` through the compiler's disk cache. An unusable cache only costs a rebuild."""
    directory = find_cache_directory(_get_status_message)
    with suppress(OSError):
        if directory:
            return (directory / file_name).read_bytes()
    content = build()
    with suppress(OSError, InputError):
        if directory:
            with write_atomically(directory / file_name) as temporary_path:
                temporary_path.write_bytes(content)
    return content


def compile_object(architecture: str) -> bytes:
    """Return the library's ELF object for "x86_64" or "aarch64". The first call compiles every policy."""
    functions = _list_exported_functions()
    versions = (numba.__version__, llvm.llvm_version_info, numba.config.BOUNDSCHECK, Path(__file__).read_bytes())
    stem = f"libbidshade-{compute_fingerprint([function.kernel for function in functions], versions)}"
    return _load_or_build(
        f"{stem}-{architecture}.o",
        lambda: _emit_object(_load_or_build(f"{stem}.bc", lambda: _build_bitcode(functions)), architecture),
    )
