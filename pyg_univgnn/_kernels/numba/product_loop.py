"""The products of pairs and of triples within each channel, on graphs of any sizes.

Tensors are packed rows of ``width`` floats, given by address. ``starts`` has the first row of each
graph, and the shares are those of ``divide``.
"""

from pyg_univgnn._kernels.numba.lanes import (
    Lanes,
    add_product_of_doubles,
    fill,
    inner,
    load,
    outer,
    store,
)
from pyg_univgnn._kernels.numba.loops import WIDTH, Integers
from pyg_univgnn._kernels.numba.matrices import NOTHING, Factor, view_of, within_channels
from pyg_univgnn._kernels.numba.shares import Shares
from pyg_univgnn._kernels.numba.threaded import spans_of, threaded

Face = tuple[int, int, int, int]
"""One graph's tensor of order 3, which is a face of the tetrahedron: its address and strides."""

Two = tuple[int, int]
"""Two values of an index."""

SIDE = 6
"""The side of a block of triples whose factors should fit the second cache."""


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
