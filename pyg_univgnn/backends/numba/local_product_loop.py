"""Products within each channel, on the pairs of a support. They list no triples."""

from typing import Any

import numpy as np
from numba import njit

from pyg_univgnn.backends.numba.lanes import fill, load, store
from pyg_univgnn.backends.numba.planes import WIDTH
from pyg_univgnn.backends.numba.threaded import threaded

SPARE = 16
"""Sums that are never read. With only one, each addition to it would wait for the last."""


@njit(inline="always")
def _scratch(nodes: Any, count: int) -> Any:
    """Each node's spare place, and ``count`` aligned arrays with a vector for each place."""
    size = (nodes[1].max() + SPARE) * WIDTH
    room = np.zeros(count * size + WIDTH, np.float32)
    first = WIDTH - np.int64(room.ctypes.data) // 4 % WIDTH
    places = (np.arange(nodes.shape[1]) % SPARE * WIDTH).astype(np.uint32)
    return places, room[first : first + count * size].reshape(count, size)


@threaded
@njit(no_cpython_wrapper=True)
def product(
    share: int, a: Any, flip_a: bool, b: Any, gate: Any, out: Any, pairs: Any, nodes: Any, cuts: Any
) -> None:
    """``out_ij = sum_k a_ik b_kj`` for a share of the nodes i, or with ``a_ki`` if flipped.

    With a ``gate``, ``out_i`` is the sum of those times ``gate_ij``. A j outside row i adds to a
    spare sum: a branch would often miss.
    """
    start, stop = cuts[share], cuts[share + 1]
    width, second, transposed = out.shape[1], pairs[1], pairs[2]
    place, (sums,) = _scratch(nodes, 1)
    for i in range(start, stop):
        first, length = nodes[0, i], nodes[1, i]
        for step in range(length):
            place[second[first + step]] = (SPARE + step) * WIDTH
        for lane in range(0, width, WIDTH):
            for ik in range(first, first + length):
                k, left = second[ik], load(a, (transposed[ik] if flip_a else ik) * width + lane)
                for kj in range(np.uint64(nodes[0, k]), np.uint64(nodes[0, k] + nodes[1, k])):
                    target = place[np.uint64(second[kj])]
                    term = left * load(b, np.int64(kj) * width + lane)
                    store(sums, target, load(sums, target) + term)
            total = fill(0)
            for step in range(length):
                ij, target = (first + step) * width + lane, (SPARE + step) * WIDTH
                if gate is None:
                    store(out, ij, load(sums, target))
                else:
                    total = total + load(gate, ij) * load(sums, target)
                store(sums, target, fill(0))
            if gate is not None:
                store(out, i * width + lane, total)
        for j in second[first : first + length]:
            place[j] = j % SPARE * WIDTH
    sums[0] = 0  # Numba frees an array after its last use, and does not see through `load`.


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
