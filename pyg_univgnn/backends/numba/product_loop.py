"""Products within each channel, with channels last and graphs of any sizes.

A factor is an address, and whether to read it as its transpose. ``spans`` holds rows of
``(graph, n, first i, last i + 1)``.
"""

from typing import Any

from numba import njit

from pyg_univgnn.backends.numba.caching import cached
from pyg_univgnn.backends.numba.lanes import fill, inner, load, store
from pyg_univgnn.backends.numba.matrices import View, within_channels
from pyg_univgnn.backends.numba.planes import WIDTH

Factor = tuple[int, bool]


@inner
def _view(factor: Factor, first: int, n: int, width: int, i: int = 0) -> View:
    """Of the graph whose first float is ``first``, from its row i on."""
    down, across = (width, n * width) if factor[1] else (n * width, width)
    return factor[0] + 4 * (first + i * down), down, across


@inner
def _at(view: View, i: int, j: int) -> Any:
    return load(view[0], i * view[1] + j * view[2])


@cached
@njit(nogil=True, _nrt=False)
def triangles(factors: Any, out: int, width: int, first_rows: Any, spans: Any, _: int) -> None:
    """``out_ij = sum_k a_ik b_jk``."""
    for span in range(len(spans)):
        graph, n, start, stop = spans[span, 0], spans[span, 1], spans[span, 2], spans[span, 3]
        origin = first_rows[graph, 1] * width
        for first in range(origin, origin + width, WIDTH):
            a, b = _view(factors[0], first, n, width, start), _view(factors[1], first, n, width)
            within_channels(_view((out, False), first, n, width, start), a, b, stop - start, n, n)


@cached
@njit(nogil=True, _nrt=False)
def cliques(factors: Any, out: int, width: int, first_rows: Any, spans: Any, room: int) -> None:
    """``out_ij = sum_kl a_ik b_il c_jk d_jl e_kl``. ``room`` is the address of 3 n² vectors."""
    for span in range(len(spans)):
        graph, n, start, stop = spans[span, 0], spans[span, 1], spans[span, 2], spans[span, 3]
        origin, row = first_rows[graph, 1] * width, n * WIDTH
        near = room, row, WIDTH
        weighted, paths = (room + 4 * n * row, row, WIDTH), (room + 8 * n * row, row, WIDTH)
        for first in range(origin, origin + width, WIDTH):
            a, b = _view(factors[0], first, n, width), _view(factors[1], first, n, width)
            c, d = _view(factors[2], first, n, width), _view(factors[3], first, n, width)
            e = _view(factors[4], first, n, width)
            for j in range(n):  # Every i reads d, and finds more of it in the cache if it is dense.
                for m in range(n):
                    store(near[0], j * row + m * WIDTH, _at(d, j, m))
            for i in range(start, stop):
                for k in range(n):
                    for m in range(n):
                        store(weighted[0], k * row + m * WIDTH, _at(b, i, m) * _at(e, k, m))
                within_channels(paths, near, weighted, n, n, n)
                for j in range(n):
                    total = fill(0)
                    for k in range(n):
                        total = total + _at(a, i, k) * _at(c, j, k) * _at(paths, j, k)
                    store(out, first + (i * n + j) * width, total)
