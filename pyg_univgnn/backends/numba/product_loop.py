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
from pyg_univgnn.backends.numba.matrices import View, tile_side, within_channels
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
            within_channels(_view((out, False), first, n, width, start), a, b, stop - start, n)


@inner
def _sum_of_products(a: int, b: int, c: int, n: int) -> Any:
    total = fill(0)
    for k in range(0, n * WIDTH, WIDTH):
        total = total + load(a, k) * load(b, k) * load(c, k)
    return total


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
    """``out_ij = sum_kl a_ik b_il c_jk d_jl e_kl``. A share's room has 3 n² + 12 n vectors.

    Where few channels are left, the lanes of a vector take several values of i.
    """
    room = rooms[0] + 4 * share * rooms[1]
    for span in range(cuts[share], cuts[share + 1]):
        graph, n, start, stop = spans[span, 0], spans[span, 1], spans[span, 2], spans[span, 3]
        row, plane = n * WIDTH, 4 * n * n * WIDTH
        c, d, e = room, room + plane, room + 2 * plane
        a, b, height = room + 3 * plane, room + 3 * plane + 4 * row, tile_side(n)
        weighted, paths = b + 4 * row, b + 4 * (1 + height) * row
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
                for top in range(0, n, height):  # So few values of j stay in the first cache.
                    rows = min(height, n - top)
                    for j in range(0, rows * row, row):
                        for m in range(0, row, WIDTH):
                            store(weighted, j + m, load(b, m) * load(d, top * row + j + m))
                    left, right = (weighted, row, WIDTH), (e, row, WIDTH)
                    within_channels((paths, row, WIDTH), left, right, rows, n)
                    for j in range(top, top + rows):
                        total = _sum_of_products(a, c + 4 * j * row, paths + 4 * (j - top) * row, n)
                        for copy in range(copies):
                            at = first + ((i + copy) * n + j) * width - copy * count
                            store_lanes(out, at, copy * count, (copy + 1) * count, total)
