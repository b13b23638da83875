"""A breadth-first search from each node: once to count its pairs, and once to write them."""

from typing import Any

import numpy as np
from numba import njit

from pyg_univgnn._kernels.numba.caching import cached


@cached
@njit(nogil=True)
def list_neighbours(index: Any, degree: Any) -> Any:
    """Where each node's start, and the list, without loops or repeats. It writes ``degree``."""
    starts = np.zeros(len(degree) + 1, np.int64)
    for edge in range(index.shape[1]):
        starts[index[0, edge]] += 1
        starts[index[1, edge]] += 1
    for node in range(len(degree)):
        starts[node + 1] += starts[node]
    listed = np.empty(2 * index.shape[1], np.int64)
    for edge in range(index.shape[1]):
        for end in range(2):
            starts[index[end, edge]] -= 1
            listed[starts[index[end, edge]]] = index[1 - end, edge]
    seen_from, kept = np.full(len(degree), -1), 0
    for node in range(len(degree)):
        first, starts[node], seen_from[node] = starts[node], kept, node
        for place in range(first, starts[node + 1]):
            if seen_from[listed[place]] != node:
                seen_from[listed[place]], listed[kept] = node, listed[place]
                kept += 1
        degree[node] = kept - starts[node]
    starts[-1] = kept
    return starts, listed


@njit(inline="always")
def _search(starts: Any, listed: Any, hops: int, source: int, scratch: Any) -> tuple[int, int]:
    """How many nodes it reaches, and in how many steps. ``scratch`` gets them and their hops."""
    reached, distance, seen_from = 0, 1, 2
    scratch[reached, 0], scratch[distance, 0], scratch[seen_from, source] = source, 0, source
    head, size, steps = 0, 1, 0
    while head < size and scratch[distance, head] < hops:
        node = scratch[reached, head]
        for place in range(starts[node], starts[node + 1]):
            other = listed[place]
            if scratch[seen_from, other] != source:
                scratch[seen_from, other], scratch[reached, size] = source, other
                scratch[distance, size] = scratch[distance, head] + 1
                size += 1
        head, steps = head + 1, steps + starts[node + 1] - starts[node]
    return size, steps


@cached
@njit(nogil=True)
def count(starts: Any, listed: Any, hops: int, lengths: Any, source: int, budget: int) -> int:
    """Write ``lengths`` from ``source`` on, for ``budget`` steps. It returns the next source."""
    scratch = np.full((3, len(lengths)), -1)
    while source < len(lengths) and budget > 0:
        lengths[source], steps = _search(starts, listed, hops, source, scratch)
        source, budget = source + 1, budget - steps
    return source


@cached
@njit(nogil=True)
def fill(starts: Any, listed: Any, hops: int, pairs: Any, nodes: Any) -> None:
    """Each source joins the row of every node that it reaches, which leaves the rows sorted."""
    scratch = np.full((3, nodes.shape[1]), -1)
    for node in range(1, nodes.shape[1]):
        nodes[0, node] = nodes[0, node - 1] + nodes[1, node - 1]
    ends = nodes[0].copy()
    for source in range(nodes.shape[1]):
        nodes[2, source] = ends[source]
        for place in range(_search(starts, listed, hops, source, scratch)[0]):
            node = scratch[0, place]
            row = ends[node]
            pairs[0, row], pairs[1, row], pairs[3, row] = node, source, scratch[1, place]
            ends[node] += 1
    for row in range(pairs.shape[1] - 1, -1, -1):
        ends[pairs[1, row]] -= 1
        pairs[2, row] = ends[pairs[1, row]]
