"""Products within each channel, on the pairs of a support. They list no triples."""

from typing import Any

import numpy as np
from numba import njit

from pyg_univgnn._kernels.numba.lanes import add_if, fill, inner, load, store
from pyg_univgnn._kernels.numba.planes import WIDTH
from pyg_univgnn._kernels.numba.threaded import threaded

SPARE = 16
"""Places for the nodes outside a row. With one, each addition to it would wait for the last."""


@njit(inline="always")
def _scratch(nodes: Any, count: int) -> Any:
    """Each node's spare place, and ``count`` aligned arrays with a vector for each place."""
    size = (nodes[1].max() + SPARE) * WIDTH
    room = np.zeros(count * size + WIDTH, np.float32)
    first = WIDTH - np.int64(room.ctypes.data) // 4 % WIDTH
    places = (np.arange(nodes.shape[1]) % SPARE * WIDTH).astype(np.uint32)
    return places, room[first : first + count * size].reshape(count, size)


@inner
def _row(count: int, factors: Any, gate: Any, out: Any, tables: Any, i: int, lane: int) -> None:
    """Of the product, in one or two vectors, which share the look-ups."""
    (a, flip_a, b, flip_b), (pairs, nodes, place, row) = factors, tables
    width, first, length = a.shape[1], nodes[0, i], nodes[1, i]
    for step in range(length):
        ik = pairs[2, np.uint64(first + step)] if flip_a else first + step
        for own in range(0, count * WIDTH, WIDTH):
            store(row, (SPARE + step) * count * WIDTH + own, load(a, ik * width + lane + own))
    low_total = high_total = fill(0)
    for ij in range(first, first + length):
        j, low, high = np.uint64(pairs[1, np.uint64(ij)]), fill(0), fill(0)
        for jk in range(np.uint64(nodes[0, j]), np.uint64(nodes[0, j] + nodes[1, j])):
            left = count * place[np.uint64(pairs[1, jk])]
            right = (pairs[2, jk] if flip_b else np.int64(jk)) * width + lane
            is_near = left >= count * SPARE * WIDTH
            low = add_if(is_near, low, load(row, left), load(b, right))
            if count > 1:
                high = add_if(is_near, high, load(row, left + WIDTH), load(b, right + WIDTH))
        at = ij * width + lane
        if gate is None:
            store(out, at, low)
            if count > 1:
                store(out, at + WIDTH, high)
        else:
            low_total = low_total + load(gate, at) * low
            if count > 1:
                high_total = high_total + load(gate, at + WIDTH) * high
    if gate is not None:
        store(out, i * width + lane, low_total)
        if count > 1:
            store(out, i * width + lane + WIDTH, high_total)


@threaded
@njit(no_cpython_wrapper=True)
def product(
    share: int, factors: Any, gate: Any, out: Any, pairs: Any, nodes: Any, cuts: Any
) -> None:
    """``out_ij = sum_k a_ik b_jk`` for a share of the nodes i. A flipped factor is transposed.

    ``factors`` is ``(a, flip_a, b, flip_b)``. With a ``gate``, ``out_i`` is the sum of those times
    ``gate_ij``. A k outside row i reads a spare place: a branch would often miss.
    """
    width, second = out.shape[1], pairs[1]
    place, row = _scratch(nodes, 2)
    tables = pairs, nodes, place, row
    for i in range(cuts[share], cuts[share + 1]):
        first, length = nodes[0, i], nodes[1, i]
        for step in range(length):
            place[second[first + step]] = (SPARE + step) * WIDTH
        for lane in range(0, width - WIDTH, 2 * WIDTH):
            _row(2, factors, gate, out, tables, i, lane)
        if width % (2 * WIDTH):
            _row(1, factors, gate, out, tables, i, width - WIDTH)
        for step in range(length):
            place[second[first + step]] = 0
    row[0, 0] = 0  # Numba frees an array after its last use, and does not see through `load`.


@threaded
@njit(no_cpython_wrapper=True)
def triangle_gradients(
    share: int,
    grad: Any,
    a: Any,
    b: Any,
    c: Any,
    of_a: Any,
    of_b: Any,
    of_c: Any,
    pairs: Any,
    nodes: Any,
    cuts: Any,
) -> None:
    """Those of ``sum grad_i a_ij b_ik c_kj``, in the rows of a share of the nodes.

    Row k of ``of_c`` has terms from each i near k, so nodes outside the range are visited too.
    """
    start, stop = cuts[share], cuts[share + 1]
    width, second = grad.shape[1], pairs[1]
    place, (sums, weighted) = _scratch(nodes, 2)
    of_c[nodes[0, start] : nodes[0, stop - 1] + nodes[1, stop - 1]] = 0
    for i in range(nodes.shape[1]):
        first, length, owns_i = nodes[0, i], nodes[1, i], start <= i < stop
        if second[first] >= stop or second[first + length - 1] < start:
            continue
        for step in range(length):
            place[second[first + step]] = (SPARE + step) * WIDTH
        for lane in range(0, width, WIDTH):
            weight = load(grad, i * width + lane)
            for step in range(length):
                target = (SPARE + step) * WIDTH
                store(weighted, target, weight * load(a, (first + step) * width + lane))
                store(sums, target, fill(0))
            for ik in range(first, first + length):
                k, left, total = second[ik], load(b, ik * width + lane), fill(0)
                owns_k = start <= k < stop
                if not (owns_i or owns_k):
                    continue
                for row in range(np.uint64(nodes[0, k]), np.uint64(nodes[0, k] + nodes[1, k])):
                    kj, slot = np.int64(row) * width + lane, place[np.uint64(second[row])]
                    right, third = load(c, kj), load(weighted, slot)
                    store(sums, slot, load(sums, slot) + left * right)
                    total = total + third * right
                    if owns_k:
                        store(of_c, kj, load(of_c, kj) + third * left)
                if owns_i:
                    store(of_b, ik * width + lane, total)
            for step in range(length if owns_i else 0):
                found = weight * load(sums, (SPARE + step) * WIDTH)
                store(of_a, (first + step) * width + lane, found)
        for j in second[first : first + length]:
            place[j] = j % SPARE * WIDTH
    sums[0] = weighted[0] = 0


@threaded
@njit(no_cpython_wrapper=True)
def bridges(
    share: int,
    sends: bool,
    x: Any,
    b: Any,
    out: Any,
    firsts: Any,
    order: Any,
    ends: Any,
    pairs: Any,
    nodes: Any,
    cuts: Any,
) -> None:
    """``out_m += x_ik b_jk``, or if it ``sends``, ``out_ik += x_m b_jk``, for a share of the i.

    The listed pairs come sorted: the t-th is number ``m = order[t]``, ``(firsts[t], ends[m])``.
    """
    start, stop = cuts[share], cuts[share + 1]
    width, second = out.shape[1], pairs[1]
    row_of = np.full(nodes.shape[1], -1)
    low, high = np.searchsorted(firsts, start), np.searchsorted(firsts, stop)
    for t in range(low, high):
        i, m = firsts[t], order[t]
        first, last, j = nodes[0, i], nodes[0, i] + nodes[1, i], ends[m]
        if t == low or i != firsts[t - 1]:
            for ik in range(first, last):
                row_of[np.uint64(second[ik])] = ik
        for jk in range(nodes[0, j], nodes[0, j] + nodes[1, j]):
            ik = row_of[np.uint64(second[np.uint64(jk)])]
            if ik >= first:  # Smaller ones are left from earlier rows.
                to, read = (ik * width, m * width) if sends else (m * width, ik * width)
                for lane in range(0, width, WIDTH):
                    term = load(x, read + lane) * load(b, jk * width + lane)
                    store(out, to + lane, load(out, to + lane) + term)
