"""The products of pairs and of triples within each channel, on graphs of any sizes.

The loops take tensors by address, as packed rows of ``width`` floats. ``starts`` has the first row
of each graph, and the shares are those of ``divide``.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyg_univgnn._algebra.contraction import Contraction
from pyg_univgnn._algebra.cost import Census
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.lanes import (
    Lanes,
    add_product_of_doubles,
    fill,
    inner,
    load,
    outer,
    store,
)
from pyg_univgnn._kernels.numba.loops import WIDTH, Integers, whole_vectors
from pyg_univgnn._kernels.numba.matrices import NOTHING, Factor, view_of, within_channels
from pyg_univgnn._kernels.numba.shares import Shares, count_threads, divide, starts_of
from pyg_univgnn._kernels.numba.threads import run_shares, spans_of, threaded

Face = tuple[int, int, int, int]
"""One graph's tensor of order 3, which is a face of the tetrahedron: its address and strides."""

Two = tuple[int, int]
"""Two values of an index."""

SIDE = 6
"""The side of a block of triples whose factors should fit the second cache."""

MAX_NODES = 160
"""Beyond this a matrix leaves the cache, and BLAS gains more than moving the channels costs it."""


def accepts(step: Contraction, census: Census) -> bool:
    """Return whether it gives a side of a triangle from the others, or a face of a tetrahedron."""
    if step.rank == 2:
        return step.sides == ((0, 2), (1, 2)) and census.largest <= MAX_NODES
    return step.rank == 3 and step.sides == ((0, 1, 3), (0, 2, 3), (1, 2, 3))


def has_float64(step: Contraction, census: Census) -> bool:
    """Return whether it is on triples. BLAS multiplies matrices of float64 well enough."""
    return step.rank == 3


def run(step: Contraction, layout: Layout, operands: Sequence[Tensor]) -> Tensor:
    dtype = torch.promote_types(operands[0].dtype, torch.float32)
    values = [whole_vectors(operand.to(dtype)) for operand in operands]
    rows, channels = values[0].shape
    out = empty(rows, width := channels * dtype.itemsize // 4)  # A float64 counts as two floats.
    threads = count_threads(layout, width * layout.census.largest ** (step.rank - 2))
    _, cuts = shares = divide(layout, threads)
    starts = starts_of(layout, step.rank)
    arguments = addresses(step, values), out.data_ptr(), width, starts, shares
    if step.rank == 2:
        run_shares(triangles, len(cuts) - 1, *arguments)
    else:
        run_shares(tetrahedra, len(cuts) - 1, *arguments, dtype == torch.float64)
    return out.view(-1).view(dtype).view(rows, channels)[:, : operands[0].size(1)]


def addresses(step: Contraction, values: Sequence[Tensor]) -> tuple[tuple[int, ...], ...]:
    """Return each tensor as a ``Factor``, with tensors and axes in the order of ``step.sides``."""
    pairs = sorted(zip(step.operands, values, strict=True), key=lambda pair: sorted(pair[0].axes))
    return tuple(
        (tensor.data_ptr(), *[len(axes) - 1 - axes.index(index) for index in sorted(axes)])
        for (_, axes), tensor in pairs
    )


@threaded
@outer
def triangles(
    share: int, factors: tuple[Factor, ...], out: int, width: int, starts: Integers, shares: Shares
) -> None:
    """Set ``out_ij = sum_k a_ik b_jk``."""
    for graph, n, start, stop in spans_of(shares, share):
        for first in range(starts[graph] * width, (starts[graph] + 1) * width, WIDTH):
            a, b = view_of(factors[0], first, n, width, start), view_of(factors[1], first, n, width)
            result = view_of((out, 1, 0), first, n, width, start)
            within_channels(result, a, b, NOTHING, stop - start, n)


@inner
def _face(factor: Factor, first: int, n: int, width: int) -> Face:
    steps = width * n ** factor[1], width * n ** factor[2], width * n ** factor[3]
    return factor[0] + 4 * first, steps[0], steps[1], steps[2]


@inner
def _square(face: Face, us: Two, vs: Two, m: int) -> tuple[Lanes, ...]:
    """Return the four entries ``(u, v, m)``."""
    address, down, across, along = face
    top, bottom = us[0] * down + m * along, us[1] * down + m * along
    return (
        load(address, top + vs[0] * across),
        load(address, top + vs[1] * across),
        load(address, bottom + vs[0] * across),
        load(address, bottom + vs[1] * across),
    )


@inner
def _add(wide: bool, total: Lanes, a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    return add_product_of_doubles(total, a, b, c) if wide else total + a * b * c


@inner
def _cube(wide: bool, faces: tuple[Face, ...], i: Two, j: Two, k: Two, n: int) -> None:
    """Write eight entries of the result, whose terms share twelve loads."""
    a, b, c, out = faces
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = fill(0)
    for m in range(n):
        ij, ik, jk = _square(a, i, j, m), _square(b, i, k, m), _square(c, j, k, m)
        s0 = _add(wide, s0, ij[0], ik[0], jk[0])
        s1 = _add(wide, s1, ij[0], ik[1], jk[1])
        s2 = _add(wide, s2, ij[1], ik[0], jk[2])
        s3 = _add(wide, s3, ij[1], ik[1], jk[3])
        s4 = _add(wide, s4, ij[2], ik[2], jk[0])
        s5 = _add(wide, s5, ij[2], ik[3], jk[1])
        s6 = _add(wide, s6, ij[3], ik[2], jk[2])
        s7 = _add(wide, s7, ij[3], ik[3], jk[3])
    sums = s0, s1, s2, s3, s4, s5, s6, s7
    for corner in range(8):
        at = i[corner >> 2] * out[1] + j[corner >> 1 & 1] * out[2] + k[corner & 1] * out[3]
        store(out[0], at, sums[corner])


@outer
def _block(wide: bool, faces: tuple[Face, ...], corner: tuple[int, ...], stop: int, n: int) -> None:
    """Write a block of the result, for i below ``stop``. An odd last value is computed twice."""
    for i in range(corner[0], min(corner[0] + SIDE, stop), 2):
        for j in range(corner[1], min(corner[1] + SIDE, n), 2):
            for k in range(corner[2], min(corner[2] + SIDE, n), 2):
                rows = (i, min(i + 1, stop - 1)), (j, min(j + 1, n - 1)), (k, min(k + 1, n - 1))
                if wide:  # With a constant, the innermost loop has no branch.
                    _cube(True, faces, rows[0], rows[1], rows[2], n)
                else:
                    _cube(False, faces, rows[0], rows[1], rows[2], n)


@threaded
@outer
def tetrahedra(
    share: int,
    factors: tuple[Factor, ...],
    out: int,
    width: int,
    starts: Integers,
    shares: Shares,
    wide: bool,
) -> None:
    """Set ``out_ijk = sum_l a_ijl b_ikl c_jkl``. If ``wide``, each two floats hold one float64."""
    for graph, n, start, stop in spans_of(shares, share):
        for first in range(starts[graph] * width, (starts[graph] + 1) * width, WIDTH):
            a, b = _face(factors[0], first, n, width), _face(factors[1], first, n, width)
            c, result = _face(factors[2], first, n, width), _face((out, 2, 1, 0), first, n, width)
            for i in range(start, stop, SIDE):
                for j in range(0, n, SIDE):
                    for k in range(0, n, SIDE):
                        _block(wide, (a, b, c, result), (i, j, k), stop, n)
