"""SIMD vectors for kernels: 16 float32 lanes, or 4 (a quad), which LLVM lowers to the target's vector unit.

numba's auto-vectorizer fails on short loops, on a running argmax, and wherever arrays might alias. Vectors support
+ - * / and < with a vector of the same width or a scalar. A comparison gives 1.0 or 0.0 in each lane.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANE_COUNT, QUAD_LANE_COUNT = 16, 4


class _SimdType(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(name=f"Lanes{width}")


_VECTOR_TYPE, _QUAD_TYPE = _SimdType(LANE_COUNT), _SimdType(QUAD_LANE_COUNT)


def _get_llvm_type(vector_type: _SimdType) -> Any:
    return ir.VectorType(ir.FloatType(), vector_type.width)


@register_model(_SimdType)
class _SimdDataModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _get_llvm_type(numba_type))


def _emit_broadcast(context: Any, builder: Any, value: Any, numba_type: Any, vector_type: _SimdType) -> Any:
    if numba_type == vector_type:
        return value
    number = context.cast(builder, value, numba_type, types.float32)
    first_lane = builder.insert_element(_get_llvm_type(vector_type)(None), number, cgutils.int32_t(0))
    return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(cgutils.int32_t, vector_type.width)(None))


def _define_operation(emit: Callable[..., Any], result_type: Any = None) -> Any:
    """Define an intrinsic of 1 to 3 vector or scalar operands, whose IR `emit` builds. Scalars are broadcast.

    `result_type` defaults to the operands' vector type.
    """

    def resolve_signature(*argument_types: Any) -> Any:
        vector_type = _QUAD_TYPE if _QUAD_TYPE in argument_types else _VECTOR_TYPE

        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pairs = zip(arguments, signature.args, strict=True)
            return emit(builder, *(_emit_broadcast(context, builder, *pair, vector_type) for pair in pairs))

        return (result_type or vector_type)(*argument_types), build

    definitions = (
        lambda _, a: resolve_signature(a),
        lambda _, a, b: resolve_signature(a, b),
        lambda _, a, b, c: resolve_signature(a, b, c),
    )
    return intrinsic(definitions[emit.__code__.co_argcount - 2])


def _emit_intrinsic_call(builder: Any, name: str, vector: Any) -> Any:
    signature = ir.FunctionType(vector.type, [vector.type])
    function = cgutils.get_or_insert_function(builder.module, signature, f"{name}.v{vector.type.count}f32")
    return builder.call(function, [vector])


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_reduction(builder: Any, vector: Any, combine: Callable[..., Any]) -> Any:
    """Reduce all lanes to a scalar with `combine`, in log2(width) butterfly steps."""
    width = vector.type.count
    for shift in range(1, width.bit_length()):
        partners = ir.VectorType(cgutils.int32_t, width)([lane ^ width >> shift for lane in range(width)])
        vector = combine(builder, vector, builder.shuffle_vector(vector, vector, partners))
    return builder.extract_element(vector, cgutils.int32_t(0))


def _emit_select(builder: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    return builder.select(builder.fcmp_unordered("!=", condition, condition.type(None)), if_true, if_false)


def _emit_less_than(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a.type([1.0] * a.type.count), a.type(None))


extract_first = _define_operation(lambda builder, a: builder.extract_element(a, cgutils.int32_t(0)), types.float32)
broadcast = _define_operation(lambda builder, number: number)
sqrt = _define_operation(lambda builder, a: _emit_intrinsic_call(builder, "llvm.sqrt", a))
absolute = _define_operation(lambda builder, a: _emit_intrinsic_call(builder, "llvm.fabs", a))
maximum = _define_operation(_emit_maximum)
minimum = _define_operation(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
reduce_max = _define_operation(lambda builder, a: _emit_reduction(builder, a, _emit_maximum), types.float32)
reduce_sum = _define_operation(lambda builder, a: _emit_reduction(builder, a, type(builder).fadd), types.float32)
where = _define_operation(_emit_select)


def _overload_operator(operators: tuple[Any, ...], emit: Callable[..., Any]) -> None:
    operation = _define_operation(emit)

    def implementation(a: Any, b: Any) -> Any:
        return (lambda a, b: operation(a, b)) if {_VECTOR_TYPE, _QUAD_TYPE} & {a, b} else None

    for python_operator in operators:
        overload(python_operator, jit_options={"forceinline": True, "_nrt": False}, strict=False)(implementation)


_overload_operator((operator.add, operator.iadd), lambda builder, a, b: builder.fadd(a, b))
_overload_operator((operator.sub, operator.isub), lambda builder, a, b: builder.fsub(a, b))
_overload_operator((operator.mul, operator.imul), lambda builder, a, b: builder.fmul(a, b))
_overload_operator((operator.truediv,), lambda builder, a, b: builder.fdiv(a, b))
_overload_operator((operator.lt,), _emit_less_than)


def _emit_pointer(context: Any, builder: Any, signature: Any, arguments: Any, vector_type: _SimdType) -> Any:
    """Return a vector pointer to `array.flat[start]`, where `arguments` begins with the array and the start index."""
    array_type = signature.args[0]
    if array_type.dtype != types.float32 or array_type.layout != "C":
        raise TypeError(f"array must be a contiguous float32 array, got {array_type}")
    array, start = context.make_array(array_type)(context, builder, arguments[0]), arguments[1]
    if context.enable_boundscheck:
        for lane in (start, builder.add(start, start.type(vector_type.width - 1))):
            cgutils.do_boundscheck(context, builder, lane, array.nitems)
    return builder.bitcast(builder.gep(array.data, [start]), _get_llvm_type(vector_type).as_pointer())


def _emit_load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.load(_emit_pointer(context, builder, signature, arguments, signature.return_type), align=4)


@intrinsic
def load_vector(typing_context: Any, array: Any, start: Any) -> Any:
    """Load `array.flat[start : start + LANE_COUNT]`. Bounds are checked only under NUMBA_BOUNDSCHECK."""
    return _VECTOR_TYPE(array, types.int64), _emit_load


@intrinsic
def load_quad(typing_context: Any, array: Any, start: Any) -> Any:
    return _QUAD_TYPE(array, types.int64), _emit_load


@intrinsic
def create_quad(typing_context: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        quad = _get_llvm_type(_QUAD_TYPE)(None)
        for lane, number in enumerate(arguments):
            quad = builder.insert_element(quad, number, cgutils.int32_t(lane))
        return quad

    return _QUAD_TYPE(*[types.float32] * QUAD_LANE_COUNT), build


@intrinsic
def store_vector(typing_context: Any, array: Any, start: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _emit_pointer(context, builder, signature, arguments, vector), align=4)
        return context.get_dummy_value()

    return types.none(array, types.int64, vector), build
