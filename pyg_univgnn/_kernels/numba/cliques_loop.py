"""The product over cliques of four nodes, and its gradients. Arguments are as in ``product_loop``.

Where few channels are left, the lanes of a vector take several values of i.
"""

from typing import Any

from pyg_univgnn._kernels.numba.lanes import (
    fill,
    inner,
    load,
    load_lanes,
    outer,
    store,
    store_lanes,
)
from pyg_univgnn._kernels.numba.matrices import NOTHING, View, tile_side, view_of, within_channels
from pyg_univgnn._kernels.numba.planes import WIDTH
from pyg_univgnn._kernels.numba.threaded import threaded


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


@inner
def _unpack(out: View, column: int, value: Any, count: int, copies: int) -> None:
    """Each copy to the next row."""
    for copy in range(copies):
        at = copy * (out[1] - count) + column * out[2]
        store_lanes(out[0], at, copy * count, (copy + 1) * count, value)


@threaded
@outer
def cliques(
    share: int,
    factors: Any,
    out: int,
    width: int,
    starts: Any,
    spans: Any,
    cuts: Any,
    rooms: Any,
) -> None:
    """``out_ij = sum_kl a_ik b_il c_jk d_jl e_kl``. A share's room has 3 n² + 12 n vectors."""
    room = rooms[0] + 4 * share * rooms[1]
    for span in range(cuts[share], cuts[share + 1]):
        graph, n, start, stop = spans[span, 0], spans[span, 1], spans[span, 2], spans[span, 3]
        row, plane = n * WIDTH, 4 * n * n * WIDTH
        c, d, e = room, room + plane, room + 2 * plane
        a, b, height = room + 3 * plane, room + 3 * plane + 4 * row, tile_side(n)
        weighted, paths = b + 4 * row, b + 4 * (1 + height) * row
        for lane in range(0, width, WIDTH):
            first, count = starts[graph] * width + lane, min(WIDTH, width - lane)
            most = WIDTH // count
            for side in range(3):
                given = view_of(factors[2 + side], first, n, width)
                _pack(room + side * plane, given, n, n, count, most, 0)
            for i in range(start, stop, most):
                copies = min(most, stop - i)
                _pack(a, view_of(factors[0], first, n, width, i), 1, n, count, copies, 1)
                _pack(b, view_of(factors[1], first, n, width, i), 1, n, count, copies, 1)
                for top in range(0, n, height):  # So few values of j stay in the first cache.
                    rows = min(height, n - top)
                    for j in range(0, rows * row, row):
                        for m in range(0, row, WIDTH):
                            store(weighted, j + m, load(b, m) * load(d, top * row + j + m))
                    left, right = (weighted, row, WIDTH), (e, row, WIDTH)
                    within_channels((paths, row, WIDTH), left, right, NOTHING, rows, n)
                    for j in range(top, top + rows):
                        total = _sum_of_products(a, c + 4 * j * row, paths + 4 * (j - top) * row, n)
                        _unpack(view_of((out, 1, 0), first, n, width, i), j, total, count, copies)


@inner
def _fold(out: View, plane: int, n: int, count: int, copies: int) -> None:
    """Add up the copies in each vector."""
    for row in range(n):
        for column in range(n):
            total = fill(0)
            for copy in range(copies):
                total = total + load_lanes(
                    plane, (row * n + column) * WIDTH + copy * count, 0, count
                )
            store_lanes(out[0], row * out[1] + column * out[2], 0, count, total)


@inner
def _pull_back(
    paths: int, at: int, weights: int, factor: int, grad: int, scale: Any, n: int
) -> None:
    """For one row of a factor, from the sums over all that it is multiplied by but ``weights``.

    The gradient of ``weights`` follows them in memory.
    """
    for m in range(0, n * WIDTH, WIDTH):
        path, after = scale * load(paths, at + m), n * WIDTH + m
        store(weights, after, load(weights, after) + path * load(factor, at + m))
        store(grad, at + m, load(grad, at + m) + path * load(weights, m))


@threaded
@outer
def clique_gradients(
    share: int,
    factors: Any,
    outs: Any,
    grad: int,
    width: int,
    starts: Any,
    graphs: Any,
    cuts: Any,
    rooms: Any,
) -> None:
    """Of all five factors of ``cliques``, from three matrix products for each i.

    ``graphs`` and ``cuts`` are those of ``whole_graphs``. A share's room has 9 n² + 5 n vectors.
    """
    room = rooms[0] + 4 * share * rooms[1]
    for place in range(cuts[share], cuts[share + 1]):
        graph, n = graphs[place, 0], graphs[place, 1]
        row, plane = n * WIDTH, 4 * n * n * WIDTH
        c, d, e = room, room + plane, room + 2 * plane
        of_c, of_d, of_e = room + 3 * plane, room + 4 * plane, room + 5 * plane
        at_k, at_l, paths = room + 6 * plane, room + 7 * plane, room + 8 * plane
        a, b, g = room + 9 * plane, room + 9 * plane + 8 * row, room + 9 * plane + 16 * row
        for lane in range(0, width, WIDTH):
            first, count = starts[graph] * width + lane, min(WIDTH, width - lane)
            most = WIDTH // count
            for side in range(3):
                given = view_of(factors[2 + side], first, n, width)
                _pack(room + side * plane, given, n, n, count, most, 0)
            for m in range(0, 3 * n * row, WIDTH):
                store(of_c, m, fill(0))
            for i in range(0, n, most):
                copies = min(most, n - i)
                _pack(a, view_of(factors[0], first, n, width, i), 1, n, count, copies, 1)
                _pack(b, view_of(factors[1], first, n, width, i), 1, n, count, copies, 1)
                _pack(g, view_of((grad, 1, 0), first, n, width, i), 1, n, count, copies, 1)
                for j in range(n):
                    store(a, row + j * WIDTH, fill(0))
                    store(b, row + j * WIDTH, fill(0))
                    scale = load(g, j * WIDTH)
                    for m in range(0, row, WIDTH):
                        store(at_k, j * row + m, scale * load(a, m) * load(c, j * row + m))
                        store(at_l, j * row + m, load(b, m) * load(d, j * row + m))
                sums, by_j = (of_e, row, WIDTH), (paths, row, WIDTH)
                within_channels(sums, (at_k, WIDTH, row), (at_l, WIDTH, row), sums, n, n)
                within_channels(by_j, (at_l, row, WIDTH), (e, row, WIDTH), NOTHING, n, n)
                for j in range(n):
                    _pull_back(paths, j * row, a, c, of_c, load(g, j * WIDTH), n)
                within_channels(by_j, (at_k, row, WIDTH), (e, WIDTH, row), NOTHING, n, n)
                for j in range(n):
                    _pull_back(paths, j * row, b, d, of_d, fill(1), n)
                for side in range(2):
                    own = view_of(outs[side], first, n, width, i)
                    for m in range(n):
                        _unpack(own, m, load(b if side else a, row + m * WIDTH), count, copies)
            for side in range(3):
                _fold(view_of(outs[2 + side], first, n, width), of_c + side * plane, n, count, most)
