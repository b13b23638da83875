"""Products within each channel, with channels last and graphs of any sizes.

``starts`` has the first row of each graph. ``spans`` and ``cuts`` are those of ``divide``.
"""

from typing import Any

from pyg_univgnn._kernels.numba.lanes import (
    add_product_of_doubles,
    fill,
    inner,
    load,
    outer,
    store,
)
from pyg_univgnn._kernels.numba.matrices import NOTHING, Factor, view_of, within_channels
from pyg_univgnn._kernels.numba.planes import WIDTH
from pyg_univgnn._kernels.numba.threaded import threaded

Face = tuple[int, int, int, int]
"""A tensor of order 3: its address and its strides."""
Two = tuple[int, int]

SIDE = 6
"""Of a block of triples, whose factors should fit the second cache."""


@threaded
@outer
def triangles(
    share: int, factors: Any, out: int, width: int, starts: Any, spans: Any, cuts: Any, _: Any
) -> None:
    """``out_ij = sum_k a_ik b_jk``."""
    for span in range(cuts[share], cuts[share + 1]):
        graph, n, start, stop = spans[span, 0], spans[span, 1], spans[span, 2], spans[span, 3]
        origin = starts[graph] * width
        for first in range(origin, origin + width, WIDTH):
            a, b = view_of(factors[0], first, n, width, start), view_of(factors[1], first, n, width)
            own = view_of((out, 1, 0), first, n, width, start)
            within_channels(own, a, b, NOTHING, stop - start, n)


@inner
def _face(factor: Factor, first: int, n: int, width: int) -> Face:
    steps = width * n ** factor[1], width * n ** factor[2], width * n ** factor[3]
    return factor[0] + 4 * first, steps[0], steps[1], steps[2]


@inner
def _square(face: Face, us: Two, vs: Two, m: int) -> Any:
    address, down, across, along = face
    top, bottom = us[0] * down + m * along, us[1] * down + m * along
    return (
        load(address, top + vs[0] * across),
        load(address, top + vs[1] * across),
        load(address, bottom + vs[0] * across),
        load(address, bottom + vs[1] * across),
    )


@inner
def _add(wide: bool, total: Any, a: Any, b: Any, c: Any) -> Any:
    return add_product_of_doubles(total, a, b, c) if wide else total + a * b * c


@inner
def _cube(wide: bool, out: Face, a: Face, b: Face, c: Face, i: Two, j: Two, k: Two, n: int) -> None:
    """Eight entries, which share their twelve loads."""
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
def _block(
    wide: bool, out: Face, a: Face, b: Face, c: Face, corner: Any, stop: int, n: int
) -> None:
    """An odd last value of an index is computed twice."""
    for i in range(corner[0], min(corner[0] + SIDE, stop), 2):
        for j in range(corner[1], min(corner[1] + SIDE, n), 2):
            for k in range(corner[2], min(corner[2] + SIDE, n), 2):
                rows = (i, min(i + 1, stop - 1)), (j, min(j + 1, n - 1)), (k, min(k + 1, n - 1))
                if wide:  # With a constant, the innermost loop has no branch.
                    _cube(True, out, a, b, c, rows[0], rows[1], rows[2], n)
                else:
                    _cube(False, out, a, b, c, rows[0], rows[1], rows[2], n)


@threaded
@outer
def tetrahedra(
    share: int, factors: Any, out: int, width: int, starts: Any, spans: Any, cuts: Any, wide: bool
) -> None:
    """``out_ijk = sum_l a_ijl b_ikl c_jkl``. If ``wide``, each two channels hold one float64."""
    for span in range(cuts[share], cuts[share + 1]):
        graph, n, start, stop = spans[span, 0], spans[span, 1], spans[span, 2], spans[span, 3]
        for first in range(starts[graph] * width, (starts[graph] + 1) * width, WIDTH):
            a, b = _face(factors[0], first, n, width), _face(factors[1], first, n, width)
            c, own = _face(factors[2], first, n, width), _face((out, 2, 1, 0), first, n, width)
            for i in range(start, stop, SIDE):
                for j in range(0, n, SIDE):
                    for k in range(0, n, SIDE):
                        _block(wide, own, a, b, c, (i, j, k), stop, n)
