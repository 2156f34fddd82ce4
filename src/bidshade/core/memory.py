"""Intrinsics for raw addresses. Passing one address from Python to a kernel is far faster than passing ten arrays."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array


@intrinsic
def view_memory(typing_context: Any, address: Any, shape: Any, dtype: Any) -> Any:
    """Return an array view of `address`, like `numba.carray` without reference counting. The caller owns the memory."""
    array_type = types.Array(dtype.dtype, len(shape), "C")

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, sizes = context.make_array(array_type)(context, builder), cgutils.unpack_tuple(builder, arguments[1])
        strides = [context.get_constant(types.intp, context.get_abi_sizeof(context.get_data_type(dtype.dtype)))]
        for size in reversed(sizes[1:]):
            strides.insert(0, builder.mul(strides[0], size))
        data = builder.inttoptr(arguments[0], array.data.type)
        populate_array(array, data=data, shape=sizes, strides=strides, itemsize=strides[-1], meminfo=None)
        return array._getvalue()

    return array_type(types.int64, types.UniTuple(types.intp, len(shape)), dtype), build


@intrinsic
def call_address(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call the function at an address from `jit.compile_callback`. `arguments` must have exactly its types."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        items = cgutils.unpack_tuple(builder, values[1])
        function_type = ir.FunctionType(cgutils.voidptr_t, [item.type for item in items])
        builder.call(builder.inttoptr(values[0], function_type.as_pointer()), items)
        return context.get_dummy_value()

    return types.none(types.int64, arguments), build


@intrinsic
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Prefetch `array.flat[index]` into the CPU cache. Any index is safe, including one out of bounds."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        write_access, max_locality, data_cache = map(cgutils.int32_t, (1, 3, 1))
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, write_access, max_locality, data_cache])
        return context.get_dummy_value()

    return types.none(array, types.int64), build
