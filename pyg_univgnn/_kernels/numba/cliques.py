"""The product over cliques of four nodes, ``out_ij = sum_kl a_ik b_il c_jk d_jl e_kl``.

For one i, the sum over l is a matrix product. The factors are first copied into a thread's *room*,
its scratch memory, as dense vectors. Where few channels are left, a vector holds several *copies*
of them, and so serves as many values of i. The loops' arguments are as in ``product``.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from pyg_univgnn._algebra.contraction import Contraction
from pyg_univgnn._algebra.cost import Census
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.lanes import (
    Lanes,
    add_to,
    fill,
    inner,
    load,
    load_lanes,
    outer,
    store,
    store_lanes,
)
from pyg_univgnn._kernels.numba.loops import WIDTH, Floats, Integers
from pyg_univgnn._kernels.numba.matrices import (
    NOTHING,
    Factor,
    View,
    tile_side,
    view_of,
    within_channels,
)
from pyg_univgnn._kernels.numba.product import addresses
from pyg_univgnn._kernels.numba.shares import Shares, count_threads, divide, starts_of, whole_graphs
from pyg_univgnn._kernels.numba.threads import run_shares, spans_of, threaded


def accepts(step: Contraction, census: Census) -> bool:
    """Return whether it gives one side of the clique from the five others."""
    return step.rank == 2 and step.sides == ((0, 2), (0, 3), (1, 2), (1, 3), (2, 3))


def run(step: Contraction, layout: Layout, operands: Sequence[Tensor]) -> Tensor:
    values = [operand.float().contiguous() for operand in operands]
    out, width, n = empty(*values[0].shape), values[0].size(1), layout.census.largest
    _, cuts = shares = divide(layout, count_threads(layout, width * n))
    rooms = empty(len(cuts) - 1, WIDTH * n * (3 * n + 12)).numpy()
    arguments = addresses(step, values), out.data_ptr(), width, starts_of(layout, 2)
    run_shares(cliques, len(rooms), *arguments, shares, rooms)
    return out


def gradients(
    step: Contraction, layout: Layout, grad: Tensor, operands: Sequence[Tensor]
) -> list[Tensor] | None:
    """Return the gradients of all operands, or None where a product for each is faster."""
    width, n = grad.size(1), layout.census.largest
    threads = count_threads(layout, width * n)
    if threads * n**4 > layout.num_rows(4):
        return None  # A graph is one thread's work, and the largest would keep the others waiting.
    grad, *values = (tensor.contiguous() for tensor in (grad, *operands))
    outs = [empty(*operand.shape) for operand in values]
    _, cuts = shares = whole_graphs(layout, 4, threads)
    rooms = empty(len(cuts) - 1, WIDTH * n * (9 * n + 5)).numpy()
    tensors = addresses(step, values), addresses(step, outs), grad.data_ptr()
    run_shares(clique_gradients, len(rooms), *tensors, width, starts_of(layout, 2), shares, rooms)
    return outs


@inner
def _sum_of_products(a: int, b: int, c: int, n: int) -> Lanes:
    total = fill(0)
    for k in range(0, n * WIDTH, WIDTH):
        total = total + load(a, k) * load(b, k) * load(c, k)
    return total


@outer
def _pack(out: int, source: View, rows: int, n: int, count: int, copies: int, down: int) -> None:
    """Write dense vectors of ``copies`` times ``count`` channels, each ``down`` rows further."""
    address, row_step, column_step = source
    for row in range(rows):
        for column in range(n):
            start, value = row * row_step + column * column_step, fill(0)
            for copy in range(copies):
                at = start + copy * (down * row_step - count)
                value = value + load_lanes(address, at, copy * count, (copy + 1) * count)
            store(out, (row * n + column) * WIDTH, value)


@inner
def _unpack(out: View, column: int, value: Lanes, count: int, copies: int) -> None:
    """Write the copies in a vector to consecutive rows of one column."""
    for copy in range(copies):
        at = copy * (out[1] - count) + column * out[2]
        store_lanes(out[0], at, copy * count, (copy + 1) * count, value)


@threaded
@outer
def cliques(
    share: int,
    factors: tuple[Factor, ...],
    out: int,
    width: int,
    starts: Integers,
    shares: Shares,
    rooms: Floats,
) -> None:
    """Write the product. Each row of ``rooms`` has 3 n² + 12 n vectors, for the largest n."""
    room = np.int64(rooms[share].ctypes.data)
    for graph, n, start, stop in spans_of(shares, share):
        row, plane = n * WIDTH, 4 * n * n * WIDTH  # A row counts floats, and a plane bytes.
        c, d, e = room, room + plane, room + 2 * plane
        a, b, height = room + 3 * plane, room + 3 * plane + 4 * row, tile_side(n)
        weighted, paths = b + 4 * row, b + 4 * (1 + height) * row
        for lane in range(0, width, WIDTH):
            first, count = starts[graph] * width + lane, min(WIDTH, width - lane)
            most = WIDTH // count
            for side in range(3):
                factor = view_of(factors[2 + side], first, n, width)
                _pack(room + side * plane, factor, n, n, count, most, 0)
            for i in range(start, stop, most):
                copies = min(most, stop - i)
                _pack(a, view_of(factors[0], first, n, width, i), 1, n, count, copies, 1)
                _pack(b, view_of(factors[1], first, n, width, i), 1, n, count, copies, 1)
                # The rows of so few values of j stay in the first cache.
                for top in range(0, n, height):
                    rows = min(height, n - top)
                    # weighted_jl = b_il d_jl, and paths_jk = sum_l weighted_jl e_kl.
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
    """Write the sum of the copies in each vector of a dense n x n matrix."""
    for row in range(n):
        for column in range(n):
            start, total = (row * n + column) * WIDTH, fill(0)
            for copy in range(copies):
                total = total + load_lanes(plane, start + copy * count, 0, count)
            store_lanes(out[0], row * out[1] + column * out[2], 0, count, total)


@inner
def _pull_back(paths: int, at: int, a: int, c: int, grad_c: int, scale: Lanes, n: int) -> None:
    """Add the gradients of ``scale * sum_k a_k c_jk paths_jk``, for the row j that starts ``at``.

    The gradient of ``a`` follows ``a`` in memory.
    """
    for k in range(0, n * WIDTH, WIDTH):
        path = scale * load(paths, at + k)
        add_to(a, n * WIDTH + k, path * load(c, at + k))
        add_to(grad_c, at + k, path * load(a, k))


@threaded
@outer
def clique_gradients(
    share: int,
    factors: tuple[Factor, ...],
    outs: tuple[Factor, ...],
    grad: int,
    width: int,
    starts: Integers,
    shares: Shares,
    rooms: Floats,
) -> None:
    """Write the gradients of all five factors, from three matrix products for each i.

    The shares are ``whole_graphs``. Each row of ``rooms`` has 9 n² + 5 n vectors.
    """
    room = np.int64(rooms[share].ctypes.data)
    for graph, n, _, _ in spans_of(shares, share):
        row, plane = n * WIDTH, 4 * n * n * WIDTH
        c, d, e = room, room + plane, room + 2 * plane
        grad_c, grad_d, grad_e = room + 3 * plane, room + 4 * plane, room + 5 * plane
        at_k, at_l, paths = room + 6 * plane, room + 7 * plane, room + 8 * plane
        a, b, g = room + 9 * plane, room + 9 * plane + 8 * row, room + 9 * plane + 16 * row
        for lane in range(0, width, WIDTH):
            first, count = starts[graph] * width + lane, min(WIDTH, width - lane)
            most = WIDTH // count
            for side in range(3):
                factor = view_of(factors[2 + side], first, n, width)
                _pack(room + side * plane, factor, n, n, count, most, 0)
            for m in range(0, 3 * n * row, WIDTH):
                store(grad_c, m, fill(0))
            for i in range(0, n, most):
                copies = min(most, n - i)
                _pack(a, view_of(factors[0], first, n, width, i), 1, n, count, copies, 1)
                _pack(b, view_of(factors[1], first, n, width, i), 1, n, count, copies, 1)
                _pack(g, view_of((grad, 1, 0), first, n, width, i), 1, n, count, copies, 1)
                # at_k[j, k] = g_ij a_ik c_jk, and at_l[j, l] = b_il d_jl.
                for j in range(n):
                    store(a, row + j * WIDTH, fill(0))
                    store(b, row + j * WIDTH, fill(0))
                    scale = load(g, j * WIDTH)
                    for m in range(0, row, WIDTH):
                        store(at_k, j * row + m, scale * load(a, m) * load(c, j * row + m))
                        store(at_l, j * row + m, load(b, m) * load(d, j * row + m))
                # A sum over j gives e's gradient, one over l those of a and c, one over k the rest.
                sums, by_j = (grad_e, row, WIDTH), (paths, row, WIDTH)
                within_channels(sums, (at_k, WIDTH, row), (at_l, WIDTH, row), sums, n, n)
                within_channels(by_j, (at_l, row, WIDTH), (e, row, WIDTH), NOTHING, n, n)
                for j in range(n):
                    _pull_back(paths, j * row, a, c, grad_c, load(g, j * WIDTH), n)
                within_channels(by_j, (at_k, row, WIDTH), (e, WIDTH, row), NOTHING, n, n)
                for j in range(n):
                    _pull_back(paths, j * row, b, d, grad_d, fill(1), n)
                for side in range(2):
                    target = view_of(outs[side], first, n, width, i)
                    for m in range(n):
                        _unpack(target, m, load(b if side else a, row + m * WIDTH), count, copies)
            for side in range(3):
                target = view_of(outs[2 + side], first, n, width)
                _fold(target, grad_c + side * plane, n, count, most)
