"""Products within each channel, on the pairs of a support. They list no triples.

For each node i, a loop copies row i of a factor into scratch memory, and notes the *place* of each
of the row's nodes there. It then walks the rows of those nodes, and looks up what it meets. A node
outside row i has a spare place, whose term is dropped: a branch would often be mispredicted.

Each loop's last argument is ``Tables``. Indices are cast to unsigned in the innermost loops, which
spares Numba's test for a negative one.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from pyg_univgnn._algebra.local import LocalStep
from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tables import table
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.lanes import add_if, add_to, fill, inner, load, store
from pyg_univgnn._kernels.numba.loops import WIDTH, Floats, Integers, whole_vectors
from pyg_univgnn._kernels.numba.shares import equal_cuts
from pyg_univgnn._kernels.numba.threads import Loop, run_shares, threaded

Tables = tuple[Integers, Integers, Integers]
"""A support's ``pairs`` and ``nodes``, and the first node of each share."""

Factors = tuple[Floats, bool, Floats, bool]
"""The factors a and b, each followed by whether it is read as its transpose."""

Scratch = tuple[NDArray[np.uint32], Floats]
"""Each node's place, and two arrays with a vector for each place."""

SPARE = 16
"""The number of spare places. With only one, each addition to it would wait for the last."""

ENTRIES_PER_THREAD = 2**17


def accepts(step: LocalStep) -> bool:
    return step.is_matrix_product


def run(step: LocalStep, support: Support, operands: Sequence[Tensor]) -> Tensor:
    a, b = ((as_array(operands[place]), transposed) for place, transposed in step.factors)
    out = empty(*a[0].shape)
    run_loop(product, support, out.size(1), (*a, *b), None, out.numpy())
    return out[:, : operands[0].size(1)]


def as_array(values: Tensor) -> Floats:
    return whole_vectors(values.float()).numpy()


def run_loop(loop: Loop, support: Support, width: int, *arguments: object) -> None:
    """Run one of the loops below, on as many threads as ``width`` channels are worth."""
    pairs, nodes = support.pairs.contiguous().numpy(), support.nodes.contiguous().numpy()
    work = _work(support := support.original) * width
    cuts = _cuts(support, min(torch.get_num_threads(), 1 + work // ENTRIES_PER_THREAD))
    run_shares(loop, len(cuts) - 1, *arguments, (pairs, nodes, cuts))


@table
def _work(support: Support) -> int:
    """Return the number of walks of two steps in the support."""
    return int((support.lengths.numpy() ** 2).sum())


@table
def _cuts(support: Support, threads: int) -> Integers:
    return equal_cuts(support.lengths.numpy() ** 2, threads)


@njit(inline="always")
def _scratch(nodes: Integers) -> Scratch:
    """Return zeros that start on a cache line, with every node in a spare place."""
    size = (nodes[1].max() + SPARE) * WIDTH
    room = np.zeros(2 * size + WIDTH, np.float32)
    first = WIDTH - np.int64(room.ctypes.data) // 4 % WIDTH
    places = (np.arange(nodes.shape[1]) % SPARE * WIDTH).astype(np.uint32)
    return places, room[first : first + 2 * size].reshape(2, size)


@inner
def _row(
    count: int,
    factors: Factors,
    gate: Floats | None,
    out: Floats,
    tables: tuple[Integers, Integers, Scratch],
    i: int,
    lane: int,
) -> None:
    """Write row i of the product, for ``count`` vectors of channels. Two share their look-ups."""
    (a, flip_a, b, flip_b), (pairs, nodes, (place, row)) = factors, tables
    width, first, length = a.shape[1], nodes[0, i], nodes[1, i]
    for step in range(length):
        ik = pairs[2, np.uint64(first + step)] if flip_a else first + step
        for half in range(0, count * WIDTH, WIDTH):
            store(row, (SPARE + step) * count * WIDTH + half, load(a, ik * width + lane + half))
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
def product(share: int, factors: Factors, gate: Floats | None, out: Floats, tables: Tables) -> None:
    """Set ``out_ij = sum_k a_ik b_jk``, or with a gate ``out_i = sum_jk gate_ij a_ik b_jk``."""
    pairs, nodes, cuts = tables
    width, second = out.shape[1], pairs[1]
    place, row = scratch = _scratch(nodes)
    for i in range(cuts[share], cuts[share + 1]):
        first, length = nodes[0, i], nodes[1, i]
        for step in range(length):
            place[second[first + step]] = (SPARE + step) * WIDTH
        for lane in range(0, width - WIDTH, 2 * WIDTH):
            _row(2, factors, gate, out, (pairs, nodes, scratch), i, lane)
        if width % (2 * WIDTH):
            _row(1, factors, gate, out, (pairs, nodes, scratch), i, width - WIDTH)
        for step in range(length):
            place[second[first + step]] = 0
    row[0, 0] = 0  # Numba frees an array after its last use, and does not see through `load`.


@threaded
@njit(no_cpython_wrapper=True)
def triangle_gradients(
    share: int, inputs: tuple[Floats, ...], outs: tuple[Floats, ...], tables: Tables
) -> None:
    """Write the three gradients of ``sum grad_i a_ij b_ik c_kj``, in the rows of the share's nodes.

    Row k of c's gradient has terms from each i near k, so nodes outside the share are visited too.
    """
    (grad, a, b, c), (grad_a, grad_b, grad_c), (pairs, nodes, cuts) = inputs, outs, tables
    start, stop = cuts[share], cuts[share + 1]
    width, second = grad.shape[1], pairs[1]
    # For the current i, sums_j = sum_k b_ik c_kj and weighted_j = grad_i a_ij.
    place, (sums, weighted) = _scratch(nodes)
    grad_c[nodes[0, start] : nodes[0, stop - 1] + nodes[1, stop - 1]] = 0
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
                    add_to(sums, slot, left * right)
                    total = total + third * right
                    if owns_k:
                        add_to(grad_c, kj, third * left)
                if owns_i:
                    store(grad_b, ik * width + lane, total)
            for step in range(length if owns_i else 0):
                found = weight * load(sums, (SPARE + step) * WIDTH)
                store(grad_a, (first + step) * width + lane, found)
        for j in second[first : first + length]:
            place[j] = j % SPARE * WIDTH
    sums[0] = weighted[0] = 0  # This keeps them alive, as in `product`.


@threaded
@njit(no_cpython_wrapper=True)
def bridges(
    share: int, sends: bool, data: tuple[Floats, ...], listed: tuple[Integers, ...], tables: Tables
) -> None:
    """Add ``x_ik b_jk`` to ``out_m``, or if it ``sends``, ``x_m b_jk`` to ``out_ik``.

    The sum runs over the listed pairs m = (i, j), and over each k near both i and j. The pairs are
    sorted by i: the t-th is ``m = order[t]``, with ``i = firsts[t]`` and ``j = ends[m]``.
    """
    (x, b, out), (firsts, order, ends), (pairs, nodes, cuts) = data, listed, tables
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
            if ik >= first:  # A smaller row is left over from an earlier i.
                to, read = (ik * width, m * width) if sends else (m * width, ik * width)
                for lane in range(0, width, WIDTH):
                    add_to(out, to + lane, load(x, read + lane) * load(b, jk * width + lane))
