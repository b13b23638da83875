"""List the terms of products on a support, for ``local_product`` and ``triangles``.

The *terms* of two nodes i and j are the nodes k in both their rows. The node with the longer row is
the *pivot*: its row is noted once in a table by node, and each shorter row is then walked and
looked up there. One such walk serves both (i, j) and (j, i).

A share *owns* a range of nodes, and writes only their rows. It visits each pair of which it owns an
end, and in one fixed order, so that no result depends on the number of threads.

Indices are cast to unsigned in the innermost loops, which spares Numba's test for a negative one.
"""

from typing import Any

import numpy as np
import torch
from numba import njit

from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tables import table
from pyg_univgnn._kernels.numba.caching import cached
from pyg_univgnn._kernels.numba.lanes import inner
from pyg_univgnn._kernels.numba.loops import WIDTH, Integers
from pyg_univgnn._kernels.numba.shares import equal_cuts
from pyg_univgnn._kernels.numba.threads import Loop, run_shares

Lists = tuple[Integers, Integers, Integers]
"""For each node k, the last noted pair (pivot, k); each listed pair, beside the place of its first
term; and the terms, which :func:`rows_of` reads."""

END = -1
"""Follows a pair's terms. LLVM would unroll a loop over their count, which slows short ones."""

Tables = tuple[Integers, Integers, Integers, Integers, Integers, Integers, Integers, Integers]
"""A support's ``pairs`` and ``nodes``; the bounds of the shares and of the tiles; each pivot's
first listed pair, if the lists are kept; and ``Lists``, with a leading axis for the shares."""

Pair = tuple[int, int, int, int, int, int, bool, bool]
"""The nodes i and j, the pairs ij and ji, the starts of both rows, and whether each is written."""

ENTRIES_PER_THREAD = 2**17

KEPT = 2**20
"""Up to so many steps, the terms are listed once for a batch, and not for each product."""

TILE_ENTRIES, TILE_STEPS = 2**20, 8
"""A *tile* is a range of the shorter rows that stays in a cache while all pivots pass by. Each tile
costs a pass over the pairs, so there is at most one for so many steps of the average pair."""


def run_loop(loop: Loop, support: Support, width: int, *arguments: object) -> None:
    """Run a loop that calls :func:`visit`, on as many threads as ``width`` channels are worth."""
    original = support.original
    matrices, cuts = matrices_of(support), cuts_for(original, width)
    (row_steps, steps), count = _steps(original), support.num_rows(2)
    if steps <= KEPT:
        rest = _kept(original)
    else:
        tiles = min(count * width // TILE_ENTRIES, steps // (count * TILE_STEPS))
        bounds = equal_cuts(matrices[1][1], max(tiles, 1))
        lists = _empty_lists(original, len(cuts) - 1, matrices[1][1].max(), row_steps.max())
        rest = bounds, cuts[:0], *lists
    run_shares(loop, len(cuts) - 1, *arguments, (*matrices, cuts, *rest))


def matrices_of(support: Support) -> tuple[Integers, Integers]:
    return support.pairs.contiguous().numpy(), support.nodes.contiguous().numpy()


def cuts_for(support: Support, width: int) -> Integers:
    """Return the bounds of as many shares as ``width`` channels are worth."""
    worth = 1 + _steps(support)[1] * width // ENTRIES_PER_THREAD
    return _cuts(support, min(torch.get_num_threads(), worth))


@table
def _cuts(support: Support, threads: int) -> Integers:
    if threads == 1 or not support.num_rows(1):
        return np.array([0, support.num_rows(1)], np.int64)
    return equal_cuts(_steps(support)[0], threads)


@table
def _steps(support: Support) -> tuple[Integers, int]:
    """Return the steps of each node's pairs, and of all. ``reach`` would take longer."""
    return _count_steps(*matrices_of(support))


@cached
@njit(nogil=True)
def _count_steps(pairs: Integers, nodes: Integers) -> tuple[Integers, int]:
    steps = np.zeros(nodes.shape[1], np.int64)
    for row in range(pairs.shape[1]):
        i, j = np.uint64(pairs[0, row]), np.uint64(pairs[1, row])
        steps[i] += min(nodes[1, i], nodes[1, j])
    return steps, steps.sum()


def _empty_lists(support: Support, shares: int, pairs: int, terms: int) -> Lists:
    noted = np.full((shares, support.num_rows(1)), -1, np.int64)
    listed = np.empty((shares, pairs + 1, 2), np.int64)
    return noted, listed, np.empty((shares, terms + pairs), np.int64)


@table
def _kept(support: Support) -> tuple[Any, ...]:
    """Return the last five ``Tables``, with the terms of all pivots."""
    count, size = support.num_rows(2), support.num_rows(1)
    # Of a pair and its reverse only one is listed.
    lists = _empty_lists(support, 1, (count + size) // 2, (_steps(support)[1] + count) // 2)
    return _cuts(support, 1), _list_all(*matrices_of(support), *lists), *lists


@inner
def note_row(pairs: Integers, nodes: Integers, noted: Integers, pivot: int) -> None:
    for row in range(np.uint64(nodes[0, pivot]), np.uint64(nodes[0, pivot] + nodes[1, pivot])):
        noted[np.uint64(pairs[1, row])] = row


@inner
def list_terms(
    pairs: Integers,
    nodes: Integers,
    noted: Integers,
    pivot: int,
    j: int,
    terms: Integers,
    size: int,
) -> int:
    """Return the size of ``terms``, once those of a noted pivot and j, and ``END``, are added."""
    first, length, start = nodes[0, pivot], np.uint64(nodes[1, pivot]), nodes[0, np.uint64(j)]
    for step in range(nodes[1, np.uint64(j)]):
        # What another pivot has noted lies outside this one's row. Each k is written, and a miss
        # is then overwritten, since a branch would often be mispredicted.
        place = noted[np.uint64(pairs[1, np.uint64(start + step)])] - first
        terms[np.uint64(size)] = place << 32 | step
        size += int(np.uint64(place) < length)
    terms[np.uint64(size)] = END
    return size + 1


@inner
def rows_of(term: int, pivot_start: int, other_start: int) -> tuple[int, int]:
    """Return a term's pairs in the pivot's row and in the other one, given where those start."""
    return pivot_start + (term >> 32), other_start + (term & 0xFFFFFFFF)


@inner
def _list_pairs(
    pairs: Integers, nodes: Integers, lists: Lists, i: int, rows: tuple[int, int], size: int
) -> int:
    """Return how many pairs are listed, once those in ``rows`` whose pivot is i follow ``size``."""
    (noted, listed, terms), before = lists, size
    for ij in range(*rows):
        j = pairs[1, np.uint64(ij)]
        listed[np.uint64(size), 0] = ij
        size += int(nodes[1, np.uint64(j)] + int(j > i) <= nodes[1, i])  # Ids break ties.
    if size > before:
        note_row(pairs, nodes, noted, i)
    for t in range(np.uint64(before), np.uint64(size)):
        j = pairs[1, np.uint64(listed[t, 0])]
        listed[t + np.uint64(1), 1] = list_terms(pairs, nodes, noted, i, j, terms, listed[t, 1])
    return size


@cached
@njit(nogil=True)
def _list_all(
    pairs: Integers, nodes: Integers, noted: Integers, listed: Integers, terms: Integers
) -> Integers:
    """Return each pivot's first listed pair, and then their number, after filling the lists."""
    firsts, lists = np.zeros(nodes.shape[1] + 1, np.int64), (noted[0], listed[0], terms[0])
    listed[0, 0, 1] = 0
    for i in range(nodes.shape[1]):
        rows = nodes[0, i], nodes[0, i] + nodes[1, i]
        firsts[i + 1] = _list_pairs(pairs, nodes, lists, i, rows, firsts[i])
    return firsts


@inner
def _first_from(pairs: Integers, row: int, stop: int, node: int) -> int:
    """Return the first pair from ``row`` up to ``stop`` whose second node is at least ``node``."""
    if pairs[1, row] >= node or pairs[1, stop - 1] < node:
        return row if pairs[1, row] >= node else stop
    while row < stop:
        middle = (row + stop) // 2
        row, stop = (middle + 1, stop) if pairs[1, middle] < node else (row, middle)
    return row


@inner
def visit(body: Any, arguments: Any, width: int, share: int, tables: Tables) -> None:
    """Call ``body(arguments, pair, terms, first_term, lane)`` for each ``Pair`` and each vector."""
    pairs, nodes, cuts, tiles, firsts, noted, listed, terms = tables
    start, stop, is_kept = cuts[share], cuts[share + 1], len(firsts) > 0
    own = 0 if is_kept else share
    _, listed, terms = lists = noted[own], listed[own], terms[own]
    for tile in range(len(tiles) - 1):
        for i in range(nodes.shape[1]):
            first, end, owns_i = nodes[0, i], nodes[0, i] + nodes[1, i], start <= i < stop
            if pairs[1, np.uint64(first)] >= stop or pairs[1, np.uint64(end - 1)] < start:
                continue
            if is_kept:
                low, high = firsts[i], firsts[i + 1]
            else:
                least = tiles[tile] if owns_i else max(tiles[tile], start)
                bound = tiles[tile + 1] if owns_i else min(tiles[tile + 1], stop)
                rows = _first_from(pairs, first, end, least), _first_from(pairs, first, end, bound)
                listed[0, 1] = 0
                low, high = 0, _list_pairs(pairs, nodes, lists, i, rows, 0)
            for t in range(np.uint64(low), np.uint64(high)):
                ij = listed[t, 0]
                j, ji = pairs[1, np.uint64(ij)], pairs[2, np.uint64(ij)]
                owns_j = (start <= j) & (j < stop) & (j != i)  # The diagonal is written once.
                if owns_i | owns_j:
                    pair = i, j, ij, ji, first, nodes[0, np.uint64(j)], owns_i, owns_j
                    for lane in range(0, width, WIDTH):
                        body(arguments, pair, terms, listed[t, 1], lane)
