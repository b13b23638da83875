"""Products of small matrices inside a compiled loop, with a tile of the result in registers."""

from itertools import product
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from pyg_univgnn._kernels.numba.lanes import (
    CONTRACT,
    FLOATS,
    inner,
    instruction,
    outer,
    pointer,
    spread,
)

View = tuple[int, int, int]
"""A matrix: its address, the floats from row to row, and the floats from column to column."""

Factor = tuple[int, ...]
"""A packed tensor on all graphs: its address, and for each axis the power of n in its stride."""

NOTHING = 0, 0, 0
"""The view of a matrix of zeros."""

_VIEW = types.UniTuple(types.intp, 3)
_HAS_32_REGISTERS = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]


def _tiled(height: int, width: int, of_scalars: bool) -> Any:
    """Return a compiled ``out_ij = plus_ij + sum_k a_ik b_jk``, which goes by tiles of this shape.

    The entries are vectors, but ``of_scalars`` makes those of ``a`` single floats. ``plus`` may be
    ``out``. A tile that passes the edge repeats the last row or column.
    """

    @instruction(types.none, *[_VIEW] * 4, types.UniTuple(types.intp, 5))
    def tile(builder: IRBuilder, out: Value, a: Value, b: Value, plus: Value, box: Value) -> None:
        out, a, b, plus = (cgutils.unpack_tuple(builder, view) for view in (out, a, b, plus))
        top, left, m, n, count = cgutils.unpack_tuple(builder, box)

        def clamped_range(first: Value, length: int, stop: Value) -> list[Value]:
            last = builder.sub(stop, stop.type(1))
            places = (builder.add(first, first.type(step)) for step in range(length))
            return [builder.select(builder.icmp_signed("<", p, last), p, last) for p in places]

        def entry(view: list[Value], i: Value, j: Value, kind: ir.Type = FLOATS) -> Value:
            row = builder.gep(pointer(builder, view[0]), [builder.mul(i, view[1])])
            return builder.bitcast(builder.gep(row, [builder.mul(j, view[2])]), kind.as_pointer())

        rows, columns = clamped_range(top, height, m), clamped_range(left, width, n)
        places = list(product(rows, columns))
        sums = [cgutils.alloca_once(builder, FLOATS, zfill=True) for _ in places]
        with cgutils.for_range(builder, count) as loop:
            rights = [builder.load(entry(b, j, loop.index), align=4) for j in columns]
            for row, i in enumerate(rows):
                kind = ir.FloatType() if of_scalars else FLOATS
                factor = builder.load(entry(a, i, loop.index, kind), align=4)
                factor = spread(builder, factor) if of_scalars else factor
                for total, right in zip(sums[row * width :], rights, strict=False):
                    term = builder.fmul(factor, right, flags=CONTRACT)
                    builder.store(builder.fadd(builder.load(total), term, flags=CONTRACT), total)
        # `plus` is added last, since short sums round less.
        with builder.if_then(cgutils.is_not_null(builder, plus[0])):
            for total, place in zip(sums, places, strict=True):
                term = builder.load(entry(plus, *place), align=4)
                builder.store(builder.fadd(builder.load(total), term), total)
        for total, place in zip(sums, places, strict=True):
            builder.store(builder.load(total), entry(out, *place), align=4)

    def multiply(out: View, a: View, b: View, plus: View, m: int, n: int, k: int) -> None:
        for top in range(0, m, height):
            for left in range(0, n, width):
                tile(out, a, b, plus, (top, left, m, n, k))

    return outer(multiply)


# Tiles are as large as the registers allow. A vector takes two of AVX2's sixteen.
_SMALL, _LARGE = (4, 5) if _HAS_32_REGISTERS else (2, 2)
_small, _large = _tiled(_SMALL, _SMALL, False), _tiled(_LARGE, _LARGE, False)
_narrow = _tiled(8 if _HAS_32_REGISTERS else 6, 1, True)
_wide = _tiled(8, 2, True) if _HAS_32_REGISTERS else _narrow


@inner
def view_of(factor: Factor, first: int, n: int, width: int, i: int = 0) -> View:
    """Return, from its row i on, the matrix of the graph that starts at the float ``first``."""
    down, across = width * n ** factor[1], width * n ** factor[2]
    return factor[0] + 4 * (first + i * down), down, across


@inner
def tile_side(n: int) -> int:
    """Return the side of the tiles that pass the edge of an n x n result least."""
    return _SMALL if -n % _SMALL < -n % _LARGE else _LARGE


@inner
def within_channels(out: View, a: View, b: View, plus: View, m: int, n: int) -> None:
    """Set ``out_ij = plus_ij + sum_k a_ik b_jk`` in each lane, for i below m and j, k below n."""
    if tile_side(n) == _SMALL:
        _small(out, a, b, plus, m, n, n)
    else:
        _large(out, a, b, plus, m, n, n)


@inner
def across_channels(out: View, a: View, b: View, plus: View, m: int, n: int, k: int) -> None:
    """Set ``out_ij = plus_ij + sum_k a_ik b_jk``, for scalars ``a_ik`` and n vectors in a row."""
    if n % 2:
        _narrow(out, a, b, plus, m, n, k)
    else:
        _wide(out, a, b, plus, m, n, k)
