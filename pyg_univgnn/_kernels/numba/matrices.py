"""Products of small matrices inside a compiled loop, with a tile of the result in registers.

A matrix is a *view*: its address, and the floats from row to row and from column to column.
"""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from pyg_univgnn._kernels.numba.lanes import FLOATS, inner, outer, pointer, spread

View = tuple[int, int, int]

Factor = tuple[int, ...]
"""Packed rows: their address, and for each axis the power of n in its stride."""

NOTHING = 0, 0, 0
"""The view of a matrix of zeros."""

_VIEW = types.UniTuple(types.intp, 3)
_HAS_32_REGISTERS = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]


def _tiled(height: int, width: int, of_scalars: bool) -> Any:
    """``out_ij = plus_ij + sum_k a_ik b_jk``, whose entries are vectors; those of a may be scalars.

    ``plus`` may be ``out``. A tile that passes the edge repeats the last row or column.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, a, b, plus = (cgutils.unpack_tuple(builder, each) for each in arguments[:4])
        top, left, m, n, count = arguments[4:]

        def span(first: Any, length: int, stop: Any) -> list[Any]:
            last = builder.sub(stop, stop.type(1))
            places = (builder.add(first, first.type(step)) for step in range(length))
            return [builder.select(builder.icmp_signed("<", p, last), p, last) for p in places]

        def entry(view: Any, i: Any, j: Any, kind: Any = FLOATS) -> Any:
            row = builder.gep(pointer(builder, view[0]), [builder.mul(i, view[1])])
            return builder.bitcast(builder.gep(row, [builder.mul(j, view[2])]), kind.as_pointer())

        rows, columns = span(top, height, m), span(left, width, n)
        places = list(product(rows, columns))
        sums = [cgutils.alloca_once(builder, FLOATS, zfill=True) for _ in places]
        with cgutils.for_range(builder, count) as loop:
            rights = [builder.load(entry(b, j, loop.index), align=4) for j in columns]
            for row, i in enumerate(rows):
                kind = ir.FloatType() if of_scalars else FLOATS
                factor = builder.load(entry(a, i, loop.index, kind), align=4)
                factor = spread(builder, factor) if of_scalars else factor
                for total, right in zip(sums[row * width :], rights, strict=False):
                    term = builder.fmul(factor, right, flags=["contract"])
                    builder.store(
                        builder.fadd(builder.load(total), term, flags=["contract"]), total
                    )
        # Added last, since short sums round less.
        with builder.if_then(cgutils.is_not_null(builder, plus[0])):
            for total, place in zip(sums, places, strict=True):
                term = builder.load(entry(plus, *place), align=4)
                builder.store(builder.fadd(builder.load(total), term), total)
        for total, place in zip(sums, places, strict=True):
            builder.store(builder.load(total), entry(out, *place), align=4)

    @intrinsic
    def tile(
        _: Any, out: Any, a: Any, b: Any, plus: Any, top: Any, left: Any, m: Any, n: Any, k: Any
    ) -> Any:
        return types.none(*[_VIEW] * 4, *[types.intp] * 5), emit

    def multiply(out: View, a: View, b: View, plus: View, m: int, n: int, k: int) -> None:
        for top in range(0, m, height):
            for left in range(0, n, width):
                tile(out, a, b, plus, top, left, m, n, k)

    return outer(multiply)


# A vector takes two of AVX2's sixteen registers.
_SMALL, _LARGE = (4, 5) if _HAS_32_REGISTERS else (2, 2)
_small, _large = _tiled(_SMALL, _SMALL, False), _tiled(_LARGE, _LARGE, False)
_narrow = _tiled(8 if _HAS_32_REGISTERS else 6, 1, True)
_wide = _tiled(8, 2, True) if _HAS_32_REGISTERS else _narrow


@inner
def view_of(factor: Factor, first: int, n: int, width: int, i: int = 0) -> View:
    """Of the graph whose first float is ``first``, from its row i on."""
    down, across = width * n ** factor[1], width * n ** factor[2]
    return factor[0] + 4 * (first + i * down), down, across


@inner
def tile_side(n: int) -> int:
    """The one that passes the edge of an n x n result least."""
    return _SMALL if -n % _SMALL < -n % _LARGE else _LARGE


@inner
def within_channels(out: View, a: View, b: View, plus: View, m: int, n: int) -> None:
    """``out_ij = plus_ij + sum_k a_ik b_jk`` in each lane, for m values of i, n of j and of k."""
    if tile_side(n) == _SMALL:
        _small(out, a, b, plus, m, n, n)
    else:
        _large(out, a, b, plus, m, n, n)


@inner
def across_channels(out: View, a: View, b: View, plus: View, m: int, n: int, k: int) -> None:
    """``out_ij = plus_ij + sum_k a_ik b_jk``, for scalars ``a_ik`` and n vectors in each row."""
    if n % 2:
        _narrow(out, a, b, plus, m, n, k)
    else:
        _wide(out, a, b, plus, m, n, k)
