"""Sixteen float32 values as one Numba value, which LLVM maps to the vector registers of any CPU.

Numba's own vectoriser gives up on short loops over arrays that may overlap, so the loops are
written in these vectors by hand. Each of the sixteen places is a *lane*, and usually holds one
channel. Vectors have ``+``, ``-``, ``*`` and ``/``, and the instructions below, none of which
checks an address. Callers leave out an instruction's first parameter, which is LLVM's builder.
"""

import operator
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeAlias

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from pyg_univgnn._kernels.numba.loops import WIDTH, Floats

Lanes: TypeAlias = Any
"""A vector. It exists only in compiled code, so Python has no class for it."""

Memory: TypeAlias = Floats | int
"""A contiguous array of any shape, or an address. Places in it count floats from its start."""

_INT32 = ir.IntType(32)
FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), WIDTH), ir.VectorType(_INT32, WIDTH)

CONTRACT = ("contract",)
"""Lets LLVM fuse a product with a sum. Its other liberties would lose NaN and infinity."""

# The caller owns every array, so counting references to them would only cost time.
_OPTIONS = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inner, outer = njit(forceinline=True, **_OPTIONS), njit(**_OPTIONS)
"""Compile a part of a loop: ``inner`` into each of its callers, and ``outer`` once for all."""


class _LanesType(types.Type):
    """What Numba calls a vector."""


_LANES, _INDEX, _MEMORY = _LanesType("lanes"), types.intp, object()
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def instruction(result: types.Type, *parameters: types.Type) -> Callable[..., Any]:
    """Return a decorator that makes a function which emits LLVM callable from compiled code.

    The function gets the builder and the arguments. A ``_MEMORY`` arrives as a pointer to floats.
    """

    def define(emit: Callable[..., Value]) -> Any:
        def lower(context: Any, builder: IRBuilder, signature: Any, values: list[Value]) -> Value:
            if isinstance(kind := signature.args[0], types.Array):
                values = [context.make_array(kind)(context, builder, values[0]).data, *values[1:]]
            elif parameters[0] is _MEMORY:
                values = [pointer(builder, values[0]), *values[1:]]
            return emit(builder, *values)

        @wraps(emit)  # Numba reads the number of parameters from the signature.
        def typing(context: Any, first: types.Type, *others: types.Type) -> Any:
            first = first if parameters[0] is _MEMORY else parameters[0]
            return result(first, *parameters[1:]), lower

        return intrinsic(typing)

    return define


def pointer(builder: IRBuilder, address: Value) -> Value:
    return builder.inttoptr(address, ir.FloatType().as_pointer())


def spread(builder: IRBuilder, scalar: Value) -> Value:
    """Return a vector with the scalar in every lane."""
    undefined = ir.VectorType(scalar.type, WIDTH)(ir.Undefined)
    first = builder.insert_element(undefined, scalar, _INT32(0))
    return builder.shuffle_vector(first, first, _INTEGERS([0] * WIDTH))


def _vector_at(builder: IRBuilder, memory: Value, start: Value) -> Value:
    return builder.bitcast(builder.gep(memory, [start]), FLOATS.as_pointer())


def _call(builder: IRBuilder, name: str, result: ir.Type, *operands: Value) -> Value:
    """Return the result of one of LLVM's intrinsic functions."""
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def _between(builder: IRBuilder, first: Value, stop: Value) -> Value:
    """Return a mask of the lanes from ``first`` up to ``stop``."""
    places = _INTEGERS(list(range(WIDTH)))
    low, high = (spread(builder, builder.trunc(end, _INT32)) for end in (first, stop))
    is_past_low = builder.icmp_signed(">=", places, low)
    return builder.and_(is_past_low, builder.icmp_signed("<", places, high))


@instruction(_LANES, _MEMORY, _INDEX)
def load(builder: IRBuilder, memory: Value, start: Value) -> Value:
    """Return ``memory[start : start + WIDTH]``."""
    return builder.load(_vector_at(builder, memory, start), align=4)


@instruction(types.none, _MEMORY, _INDEX, _LANES)
def store(builder: IRBuilder, memory: Value, start: Value, value: Value) -> None:
    builder.store(value, _vector_at(builder, memory, start), align=4)


@inner
def add_to(memory: Memory, start: int, value: Lanes) -> None:
    store(memory, start, load(memory, start) + value)


@instruction(_LANES, _MEMORY, _INDEX, _INDEX, _INDEX)
def load_lanes(builder: IRBuilder, memory: Value, start: Value, first: Value, stop: Value) -> Value:
    """Return what :func:`load` would from lane ``first`` up to ``stop``, and zero elsewhere."""
    at, mask = _vector_at(builder, memory, start), _between(builder, first, stop)
    name = f"llvm.masked.load.v{WIDTH}f32.p0v{WIDTH}f32"
    return _call(builder, name, FLOATS, at, _INT32(4), mask, FLOATS(None))


@instruction(types.none, _MEMORY, _INDEX, _INDEX, _INDEX, _LANES)
def store_lanes(
    builder: IRBuilder, memory: Value, start: Value, first: Value, stop: Value, value: Value
) -> None:
    at, mask = _vector_at(builder, memory, start), _between(builder, first, stop)
    name = f"llvm.masked.store.v{WIDTH}f32.p0v{WIDTH}f32"
    _call(builder, name, ir.VoidType(), value, at, _INT32(4), mask)


@instruction(types.none, _MEMORY, _INDEX)
def prefetch(builder: IRBuilder, memory: Value, start: Value) -> None:
    """Start to bring a vector into the second cache. It may lie outside the array."""
    at = builder.bitcast(builder.gep(memory, [start]), cgutils.voidptr_t)
    _call(builder, "llvm.prefetch.p0i8", ir.VoidType(), at, *map(_INT32, (0, 2, 1)))


@instruction(types.CPointer(types.float32), _INDEX)
def floats_at(builder: IRBuilder, address: Value) -> Value:
    """Return a pointer, by which to index single floats."""
    return pointer(builder, address)


fill = instruction(_LANES, types.float32)(spread)


@instruction(_LANES, _LANES, _INDEX)
def first_lanes(builder: IRBuilder, value: Value, count: Value) -> Value:
    """Return the value in the first ``count`` lanes, and zero in the others."""
    return builder.select(_between(builder, count.type(0), count), value, FLOATS(None))


@instruction(_LANES, _LANES, _LANES, _LANES, _LANES)
def where_at_most(builder: IRBuilder, a: Value, b: Value, then: Value, otherwise: Value) -> Value:
    """Return ``then`` where ``a <= b``, which is false for NaN, and ``otherwise`` elsewhere."""
    return builder.select(builder.fcmp_ordered("<=", a, b), then, otherwise)


@instruction(types.boolean, _LANES, _LANES)
def all_at_most(builder: IRBuilder, a: Value, b: Value) -> Value:
    bits = builder.bitcast(builder.fcmp_ordered("<=", a, b), ir.IntType(WIDTH))
    return builder.icmp_signed("==", bits, bits.type(-1))


@instruction(_LANES, _LANES, _LANES)
def at_least(builder: IRBuilder, value: Value, bound: Value) -> Value:
    """Return the larger, or ``value`` if either is NaN. Only a strict comparison is one opcode."""
    return builder.select(builder.fcmp_ordered(">", bound, value), bound, value)


@instruction(_LANES, _LANES, _LANES)
def at_most(builder: IRBuilder, value: Value, bound: Value) -> Value:
    return builder.select(builder.fcmp_ordered("<", bound, value), bound, value)


@instruction(_LANES, _LANES, _LANES, _LANES, _LANES)
def add_product_of_doubles(builder: IRBuilder, total: Value, a: Value, b: Value, c: Value) -> Value:
    """Return ``total + a * b * c``, where each two lanes hold the bits of one float64."""
    doubles = ir.VectorType(ir.DoubleType(), WIDTH // 2)
    total, a, b, c = (builder.bitcast(vector, doubles) for vector in (total, a, b, c))
    term = builder.fmul(builder.fmul(a, b), c, flags=CONTRACT)
    return builder.bitcast(builder.fadd(total, term, flags=CONTRACT), FLOATS)


@instruction(_LANES, _LANES)
def low_bits_as_exponent(builder: IRBuilder, value: Value) -> Value:
    """Return the powers of two whose biased exponents are the lowest bits of ``value``."""
    bits = builder.shl(builder.bitcast(value, _INTEGERS), _INTEGERS([23] * WIDTH))
    return builder.bitcast(bits, FLOATS)


@instruction(_LANES, _LANES)
def root(builder: IRBuilder, value: Value) -> Value:
    return _call(builder, f"llvm.sqrt.v{WIDTH}f32", FLOATS, value)


@instruction(_LANES, _LANES)
def sum_of_lanes(builder: IRBuilder, total: Value) -> Value:
    """Return the sum of all lanes, in every lane."""
    for bit in range(WIDTH.bit_length() - 1):
        partners = _INTEGERS([lane ^ (1 << bit) for lane in range(WIDTH)])
        total = builder.fadd(total, builder.shuffle_vector(total, total, partners))
    return total


def _define_operator(function: Callable[..., Any], opcode: str) -> None:
    type_callable(function)(lambda _: lambda a, b: _LANES if a == b == _LANES else None)

    @lower_builtin(function, _LanesType, _LanesType)
    def emit(context: Any, builder: IRBuilder, signature: Any, operands: list[Value]) -> Value:
        return getattr(builder, opcode)(*operands, flags=CONTRACT)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
