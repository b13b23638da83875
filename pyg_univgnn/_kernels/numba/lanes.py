"""Sixteen float32 values as one Numba value. LLVM maps it to the vector registers of any CPU.

Numba's own vectoriser gives up on short loops over arrays that may overlap.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from pyg_univgnn._kernels.numba.planes import WIDTH

FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), WIDTH), ir.VectorType(ir.IntType(32), WIDTH)

# The caller owns every array, so counting references to them would only cost time.
_OPTIONS: Any = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inner, outer = njit(forceinline=True, **_OPTIONS), njit(**_OPTIONS)
"""Compile a part of a loop: into its callers, or once for all of them."""


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__("lanes")


lanes = _Lanes()


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


def pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.FloatType().as_pointer())


def spread(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(
        ir.VectorType(scalar.type, WIDTH)(ir.Undefined), scalar, ir.IntType(32)(0)
    )
    return builder.shuffle_vector(first, first, _INTEGERS([0] * WIDTH))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    if isinstance(signature.args[0], types.Integer):
        data = pointer(builder, arguments[0])
    else:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), FLOATS.as_pointer())


@intrinsic
def load(_: Any, array: Any, start: Any) -> Any:
    """``array.flat[start : start + WIDTH]`` of a contiguous array or an address, unchecked."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return lanes(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, start: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)

    return types.none(array, types.intp, lanes), emit


def _masked(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in operands])
    name = f"llvm.masked.{name}.v{WIDTH}f32.p0v{WIDTH}f32"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def _between(builder: Any, first: Any, stop: Any) -> Any:
    places = _INTEGERS(list(range(WIDTH)))
    low, high = (spread(builder, builder.trunc(each, ir.IntType(32))) for each in (first, stop))
    return builder.and_(
        builder.icmp_signed(">=", places, low), builder.icmp_signed("<", places, high)
    )


@intrinsic
def load_lanes(_: Any, array: Any, start: Any, first: Any, stop: Any) -> Any:
    """:func:`load` for the lanes from ``first`` to ``stop`` alone. The others are zero."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        at, mask = (
            _address(context, builder, signature, arguments),
            _between(builder, *arguments[2:]),
        )
        return _masked(builder, "load", FLOATS, at, ir.IntType(32)(4), mask, FLOATS(None))

    return lanes(array, *[types.intp] * 3), emit


@intrinsic
def store_lanes(_: Any, array: Any, start: Any, first: Any, stop: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        at, mask = (
            _address(context, builder, signature, arguments),
            _between(builder, *arguments[2:4]),
        )
        _masked(builder, "store", ir.VoidType(), arguments[4], at, ir.IntType(32)(4), mask)

    return types.none(array, *[types.intp] * 3, lanes), emit


@intrinsic
def first_lanes(_: Any, value: Any, count: Any) -> Any:
    """The others are zero."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value, count = arguments
        return builder.select(_between(builder, count.type(0), count), value, FLOATS(None))

    return lanes(lanes, types.intp), emit


@intrinsic
def floats_at(_: Any, address: Any) -> Any:
    """A pointer, by which to index single floats."""
    return types.CPointer(types.float32)(types.intp), lambda _, b, __, given: pointer(b, *given)


@intrinsic
def prefetch(_: Any, array: Any, start: Any) -> Any:
    """Start to bring a vector into the second cache. It may be outside the array."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        at = builder.bitcast(_address(context, builder, signature, arguments), cgutils.voidptr_t)
        given = at, *map(ir.IntType(32), (0, 2, 1))
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in given])
        builder.call(
            cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0i8"), given
        )

    return types.none(array, types.intp), emit


@intrinsic
def fill(_: Any, scalar: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return spread(builder, arguments[0])

    return lanes(types.float32), emit


@intrinsic
def where_at_most(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """``then`` where ``left <= right``, which is false for NaN, and ``otherwise`` elsewhere."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<=", *arguments[:2]), *arguments[2:])

    return lanes(lanes, lanes, lanes, lanes), emit


@intrinsic
def add_if(_: Any, condition: Any, total: Any, left: Any, right: Any) -> Any:
    """``total + left * right`` or ``total``, with no branch. A product of zero would keep NaN."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        condition, total, left, right = arguments
        term = builder.fmul(left, right, flags=["contract"])
        # LLVM would turn a choice by one bit into a branch, so each lane gets a bit of its own.
        places = _INTEGERS(list(range(WIDTH)))
        count = builder.mul(builder.zext(condition, ir.IntType(32)), ir.IntType(32)(WIDTH))
        mask = builder.icmp_signed("<", places, spread(builder, count))
        return builder.select(mask, builder.fadd(total, term, flags=["contract"]), total)

    return lanes(types.boolean, lanes, lanes, lanes), emit


@intrinsic
def add_product_of_doubles(_: Any, total: Any, a: Any, b: Any, c: Any) -> Any:
    """``total + a * b * c``, where each two lanes hold the bits of one float64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        doubles = ir.VectorType(ir.DoubleType(), WIDTH // 2)
        total, a, b, c = (builder.bitcast(each, doubles) for each in arguments)
        term = builder.fmul(builder.fmul(a, b), c, flags=["contract"])
        return builder.bitcast(builder.fadd(total, term, flags=["contract"]), FLOATS)

    return lanes(*[lanes] * 4), emit


def _bound(comparison: str) -> Any:
    """Keeps the value if either is NaN. A strict comparison makes it one instruction."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value, bound = arguments
        return builder.select(builder.fcmp_ordered(comparison, bound, value), bound, value)

    return intrinsic(lambda _, value, bound: (lanes(lanes, lanes), emit))


at_least, at_most = _bound(">"), _bound("<")


@intrinsic
def low_bits_as_exponent(_: Any, value: Any) -> Any:
    """The powers of two whose biased exponents are the lowest bits of ``value``."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.shl(builder.bitcast(arguments[0], _INTEGERS), _INTEGERS([23] * WIDTH))
        return builder.bitcast(bits, FLOATS)

    return lanes(lanes), emit


@intrinsic
def root(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind, name = ir.FunctionType(FLOATS, [FLOATS]), f"llvm.sqrt.v{WIDTH}f32"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)

    return lanes(lanes), emit


@intrinsic
def sum_of_lanes(_: Any, value: Any) -> Any:
    """In every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (total,) = arguments
        for bit in range(WIDTH.bit_length() - 1):
            partners = _INTEGERS([lane ^ (1 << bit) for lane in range(WIDTH)])
            total = builder.fadd(total, builder.shuffle_vector(total, total, partners))
        return total

    return lanes(lanes), emit


@intrinsic
def all_at_most(_: Any, left: Any, right: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<=", *arguments), ir.IntType(WIDTH))
        return builder.icmp_signed("==", bits, bits.type(-1))

    return types.boolean(lanes, lanes), emit


def _define(function: Callable[..., Any], instruction: str) -> None:
    @type_callable(function)
    def typing(_: Any) -> Any:
        return lambda left, right: lanes if left == right == lanes else None

    @lower_builtin(function, _Lanes, _Lanes)
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # Fusing a product with a sum is the only liberty: the others would lose NaN and infinity.
        return getattr(builder, instruction)(*arguments, flags=["contract"])


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
