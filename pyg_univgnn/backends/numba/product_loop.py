"""Products within each channel, with channels last and graphs of any sizes.

A factor is an address, and whether to read it as its transpose. ``spans`` and ``cuts`` are those of
``divide``.
"""

from typing import Any

from pyg_univgnn.backends.numba.lanes import (
    fill,
    inner,
    load,
    load_lanes,
    outer,
    store,
    store_lanes,
)
from pyg_univgnn.backends.numba.matrices import View, within_channels
from pyg_univgnn.backends.numba.planes import WIDTH
from pyg_univgnn.backends.numba.threaded import threaded

Factor = tuple[int, bool]


@inner
def _view(factor: Factor, first: int, n: int, width: int, i: int = 0) -> View:
    """Of the graph whose first float is ``first``, from its row i on."""
    down, across = (width, n * width) if factor[1] else (n * width, width)
    return factor[0] + 4 * (first + i * down), down, across


@threaded
@outer
def triangles(
    share: int, factors: Any, out: int, width: int, first_rows: Any, spans: Any, cuts: Any, _: Any
) -> None:
    """``out_ij = sum_k a_ik b_jk``."""
    for span in range(cuts[share], cuts[share + 1]):
        graph, n, start, stop = spans[span, 0], spans[span, 1], spans[span, 2], spans[span, 3]
        origin = first_rows[graph, 1] * width
        for first in range(origin, origin + width, WIDTH):
            a, b = _view(factors[0], first, n, width, start), _view(factors[1], first, n, width)
            within_channels(_view((out, False), first, n, width, start), a, b, stop - start, n, n)


@outer
def _pack(out: int, source: View, rows: int, n: int, count: int, copies: int, down: int) -> None:
    """To dense vectors that hold ``copies`` of ``count`` channels, each ``down`` rows further."""
    address, row_step, column_step = source
    for row in range(rows):
        for column in range(n):
            start, value = row * row_step + column * column_step, fill(0)
            for copy in range(copies):
                at = start + copy * (down * row_step - count)
                value = value + load_lanes(address, at, copy * count, (copy + 1) * count)
            store(out, (row * n + column) * WIDTH, value)


@threaded
@outer
def cliques(
    share: int,
    factors: Any,
    out: int,
    width: int,
    first_rows: Any,
    spans: Any,
    cuts: Any,
    rooms: Any,
) -> None:
    """``out_ij = sum_kl a_ik b_il c_jk d_jl e_kl``. A share's room has 5 n² + 2 n vectors.

    Where few channels are left, the lanes of a vector take several values of i.
    """
    room = rooms[0] + 4 * share * rooms[1]
    for span in range(cuts[share], cuts[share + 1]):
        graph, n, start, stop = spans[span, 0], spans[span, 1], spans[span, 2], spans[span, 3]
        row, plane = n * WIDTH, 4 * n * n * WIDTH
        c, d, e = room, room + plane, room + 2 * plane
        weighted, paths, a = room + 3 * plane, room + 4 * plane, room + 5 * plane
        b = a + 4 * row
        for lane in range(0, width, WIDTH):
            first, count = first_rows[graph, 1] * width + lane, min(WIDTH, width - lane)
            most = WIDTH // count
            for side in range(3):
                given = _view(factors[2 + side], first, n, width)
                _pack(room + side * plane, given, n, n, count, most, 0)
            for i in range(start, stop, most):
                copies = min(most, stop - i)
                _pack(a, _view(factors[0], first, n, width, i), 1, n, count, copies, 1)
                _pack(b, _view(factors[1], first, n, width, i), 1, n, count, copies, 1)
                for k in range(0, n * row, row):
                    for m in range(0, row, WIDTH):
                        store(weighted, k + m, load(b, m) * load(e, k + m))
                within_channels(
                    (paths, row, WIDTH), (d, row, WIDTH), (weighted, row, WIDTH), n, n, n
                )
                for j in range(n):
                    total = fill(0)
                    for k in range(0, row, WIDTH):
                        total = total + load(a, k) * load(c, j * row + k) * load(paths, j * row + k)
                    for copy in range(copies):
                        at = first + ((i + copy) * n + j) * width - copy * count
                        store_lanes(out, at, copy * count, (copy + 1) * count, total)
