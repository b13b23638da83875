"""Build the table of ``_ops/paths.py`` from lists of neighbours, without products on the pairs.

``pairs`` and ``nodes`` are the matrices of a ``Support``. Their rows are:

    pairs: 0 the first node, 1 the second, 2 the place of the reverse pair, 3 the distance
    nodes: 0 the place of the first pair, 1 the number of pairs, 2 the place of (i, i), 3 the degree

Indices are unsigned, which spares Numba's test for a negative one.
"""

from math import asinh
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from pyg_univgnn._algebra.paths import DAMPING, FIRST_PATH, GAIN, num_features
from pyg_univgnn._batch.support import Support
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.caching import cached
from pyg_univgnn._kernels.numba.local_terms import matrices_of
from pyg_univgnn._kernels.numba.loops import Floats, Integers

Neighbours = tuple[NDArray[np.uint64], NDArray[np.uint64], Floats]
"""For each node, where its neighbours start, where the hubs among them start, and where they end;
all neighbours in one list; and the weights of the edges from and to each of those."""

START, HUBS, END = range(3)
FROM, TO = range(2)


def run(support: Support, edges: Tensor) -> tuple[Tensor, Tensor]:
    """Return the features and the scales, from the adjacency matrix ``edges [pairs, 1]``."""
    pairs, nodes = (matrix.view(np.uint64) for matrix in matrices_of(support))
    hops, weights = support.hops, edges.numpy()[:, 0]
    cap = support.num_rows(1) if support.max_degree is None else support.max_degree
    features, scales = empty(len(edges), num_features(hops)), empty(support.num_rows(1), 1)
    # Until it is tabulated, a pair's row has the count of the paths of l edges in column l.
    (paths := features.numpy()).fill(0)
    neighbours = list_neighbours(pairs, nodes, cap, weights, paths)
    count_two_edges(pairs, nodes, neighbours, paths)
    if hops > 1:
        count_longer(pairs, nodes, cap, 2 * hops, neighbours, paths)
    tabulate(pairs, nodes, hops, paths, scales.numpy())
    return features, scales


def with_constants(loop: Any) -> Any:
    """Return a compiled loop that reads ``_algebra/paths.py``, and may sum in any order."""
    compiled = njit(nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")(loop)
    return cached(compiled, "pyg_univgnn._algebra.paths")


@cached
@njit(nogil=True)
def list_neighbours(
    pairs: Integers, nodes: Integers, cap: int, edges: Floats, paths: Floats
) -> Neighbours:
    """Return the lists, and write the paths of no edge and of one."""
    size, end = nodes[3].sum(), np.uint64(0)
    bounds, listed = np.empty((nodes.shape[1], 3), np.uint64), np.empty(size, np.uint64)
    weights = np.empty((size, 2), np.float32)
    for i in range(nodes.shape[1]):
        bounds[i, START], low, high = end, end, end + nodes[3, i]
        paths[nodes[2, i], 0], end = 1, high
        for ij in range(nodes[0, i], nodes[0, i] + nodes[1, i]):
            if pairs[3, ij] == 1:
                # Hubs fill the node's list from its end, and the others from its start.
                if nodes[3, pairs[1, ij]] > cap:
                    place = high = high - np.uint64(1)
                else:
                    place, low = low, low + np.uint64(1)
                listed[place], paths[ij, 1] = pairs[1, ij], edges[ij]
                weights[place, FROM], weights[place, TO] = edges[ij], edges[pairs[2, ij]]
        bounds[i, HUBS], bounds[i, END] = low, end
    return bounds, listed, weights


@cached
@njit(nogil=True)
def count_two_edges(pairs: Integers, nodes: Integers, graph: Neighbours, paths: Floats) -> None:
    """Write the paths of two edges. Of a pair's two lists, the shorter is walked."""
    bounds, listed, weights = graph
    noted = np.zeros((nodes.shape[1], 2), np.float32)
    for i in range(nodes.shape[1]):
        for ik in range(bounds[i, START], bounds[i, END]):
            noted[listed[ik], FROM], noted[listed[ik], TO] = weights[ik, FROM], weights[ik, TO]
        for ij in range(nodes[0, i], nodes[0, i] + nodes[1, i]):
            j = pairs[1, ij]
            # The end of higher degree, or else of higher id, does the pair in both directions.
            if nodes[3, j] + np.uint64(ij >= nodes[2, i]) <= nodes[3, i]:
                inward = outward = np.float32(0)
                for jk in range(bounds[j, START], bounds[j, END]):
                    inward += noted[listed[jk], FROM] * weights[jk, TO]
                    outward += noted[listed[jk], TO] * weights[jk, FROM]
                paths[ij, 2], paths[pairs[2, ij], 2] = inward, outward
        for ik in range(bounds[i, START], bounds[i, END]):
            noted[listed[ik], FROM] = noted[listed[ik], TO] = 0


@cached
@njit(nogil=True)
def count_longer(
    pairs: Integers, nodes: Integers, cap: int, longest: int, graph: Neighbours, paths: Floats
) -> None:
    """Write the paths of three edges and more, which spread from each node that is no hub.

    In the terms of ``_algebra/paths.py``, those of l edges are P(l) = A P(l - 1) - B P(l - 2) -
    K P(l - 3), except that P(2) takes B + C for B.
    """
    (bounds, listed, weights), size = graph, nodes.shape[1]
    onward, can_turn = np.zeros((2, size), np.float32)  # B and C.
    for i in range(size):
        degree = np.float32(0)
        for ik in range(bounds[i, START], bounds[i, HUBS]):
            degree += weights[ik, FROM] * weights[ik, TO]
        can_turn[i] = min(degree, np.float32(1))
        onward[i] = degree - can_turn[i]
    counts, reached = np.zeros((size, longest), np.float32), np.empty(size + 1, np.uint64)
    last_source = np.full(size, -1)

    for source in range(size):
        if nodes[3, source] > cap:
            continue
        # Each node that has been reached hands its counts on to its neighbours.
        reached[0], last_source[source], counts[source, 0], found = source, source, 1, 1
        for length in range(1, longest):
            for k in reached[:found]:
                last, older = counts[k, length - 1], counts[k, length - 3] * (length > 2)
                for ki in range(bounds[k, START], bounds[k, HUBS]):
                    i, there, back = listed[ki], weights[ki, TO], weights[ki, FROM]
                    counts[i, length] += there * (
                        last - can_turn[i] * there * (there - back) * older
                    )
                    reached[np.uint64(found)] = i  # It stays in the list only if it is new.
                    found += last_source[i] != source
                    last_source[i] = source
                if length > 1:
                    turns = onward[k] + can_turn[k] if length == 2 else onward[k]
                    counts[k, length] -= turns * counts[k, length - 2]
        # The last step is needed only at the source's pairs, which fetch it themselves.
        for row in range(nodes[0, source], nodes[0, source] + nodes[1, source]):
            i, ij = pairs[1, row], pairs[2, row]
            if last_source[i] == source:
                total = -onward[i] * counts[i, longest - 2]
                for ik in range(bounds[i, START], bounds[i, HUBS]):
                    k, there, back = listed[ik], weights[ik, FROM], weights[ik, TO]
                    last, older = counts[k, longest - 1], counts[k, longest - 3]
                    total += there * (last - can_turn[i] * there * (there - back) * older)
                for length in range(3, longest):
                    paths[ij, length] = counts[i, length]
                paths[ij, longest] = total
        for length in range(longest):
            for k in reached[:found]:
                counts[k, length] = 0


@with_constants
def tabulate(pairs: Integers, nodes: Integers, hops: int, rows: Floats, scales: Floats) -> None:
    """Turn each row's counts into its features, and write the scales."""
    of_integers = np.arcsinh(np.arange(64)).astype(np.float32)
    for i in range(nodes.shape[1]):
        total = np.float32(0)
        for ij in range(nodes[0, i], nodes[0, i] + nodes[1, i]):
            distance = np.int64(pairs[3, ij])
            first = min(max(rows[ij, distance], np.float32(-1)), np.float32(1))
            rows[ij, distance] -= first
            # Each count moves right, to the column of its cycle, so the longest goes first.
            for length in range(2 * hops, 1, -1):
                count, rows[ij, length] = rows[ij, length], 0
                if length + distance > 2:
                    is_listed = 0 <= count < len(of_integers) and count == np.uint64(count)
                    value = of_integers[np.uint64(count)] if is_listed else np.float32(asinh(count))
                    rows[ij, np.uint64(hops - 2 + length + distance)] = value
                    total += abs(value)
            rows[ij, distance] = np.float32(FIRST_PATH) * first
            total += abs(rows[ij, distance])
        scales[i, 0] = GAIN / (1 + DAMPING * total)
