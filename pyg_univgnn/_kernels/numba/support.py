"""Find the local pairs by a breadth-first search from each node.

Each search runs twice: first to count the pairs, so that too many can be refused before their
tables are allocated, and then to write them.
"""

import numpy as np
from numba import njit
from torch import Tensor

from pyg_univgnn._kernels.numba.caching import cached
from pyg_univgnn._kernels.numba.loops import Integers
from pyg_univgnn._kernels.reference.support import Check

Graph = tuple[Integers, Integers]
"""Where each node's neighbours start, and all neighbours in one list."""

REACHED, DISTANCE, SEEN_FROM = range(3)
"""The rows of a search's scratch memory: its queue, their hops, and each node's last source."""

STEPS = 2**24
"""The edges that the search follows between two checks of the size."""

HUB = 2**62
"""A hub counts as seen from this source, which is after all others. So no search enters it."""


def run(
    index: Tensor, num_nodes: int, hops: int, max_degree: int, check: Check
) -> tuple[Tensor, Tensor]:
    nodes = index.new_zeros(4, num_nodes)
    _, lengths, _, degree = node_tables = nodes.numpy()
    graph = list_neighbours(index.contiguous().numpy(), degree)
    lengths += degree + 1  # Until a node is searched, this is its lower bound.
    done, hops = 0, min(hops, num_nodes)
    while done < num_nodes:
        done = count(graph, hops, max_degree, lengths, done, STEPS)
        check(degree, lengths)
    pairs = index.new_empty(4, int(lengths.sum()))
    fill(graph, hops, max_degree, pairs.numpy(), node_tables)
    return pairs, nodes


@cached
@njit(nogil=True)
def list_neighbours(index: Integers, degree: Integers) -> Graph:
    """Return the undirected graph of these edges, without loops or repeats. Write ``degree``."""
    # A counting sort lists each edge at both its ends.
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
    # Loops and repeats are then squeezed out in place.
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
def _scratch(graph: Graph, max_degree: int) -> Integers:
    starts = graph[0]
    scratch = np.empty((3, len(starts)), np.int64)
    for node in range(len(starts) - 1):
        scratch[SEEN_FROM, node] = HUB if starts[node + 1] - starts[node] > max_degree else -1
    return scratch


@njit(inline="always")
def _search(graph: Graph, hops: int, source: int, scratch: Integers) -> tuple[int, int]:
    """Return how many nodes the source is paired with, and how many edges were followed.

    The sources must ascend from call to call.
    """
    starts, listed = graph
    # The source and all its neighbours count, whether they are hubs or not.
    size = steps = 1 + starts[source + 1] - starts[source]
    for place in range(size):
        node = listed[starts[source] + place - 1] if place else source
        scratch[REACHED, place], scratch[DISTANCE, place] = node, min(place, 1)
        scratch[SEEN_FROM, node] = max(scratch[SEEN_FROM, node], source)
    head = size if scratch[SEEN_FROM, source] == HUB else 1
    while head < size and scratch[DISTANCE, head] < hops:
        node, distance = scratch[REACHED, head], scratch[DISTANCE, head] + 1
        if scratch[SEEN_FROM, node] != HUB:
            for place in range(starts[node], starts[node + 1]):
                # Each node is written past the queue's end, which moves on only if it is new.
                other = listed[place]
                seen_from = scratch[SEEN_FROM, other]
                scratch[REACHED, size], scratch[DISTANCE, size] = other, distance
                scratch[SEEN_FROM, other] = max(seen_from, source)
                size += 1 if seen_from < source else 0
            steps += starts[node + 1] - starts[node]
        head += 1
    return size, steps


@cached
@njit(nogil=True)
def count(
    graph: Graph, hops: int, max_degree: int, lengths: Integers, source: int, budget: int
) -> int:
    """Return the next source, after writing ``lengths`` until ``budget`` edges were followed."""
    scratch = _scratch(graph, max_degree)
    while source < len(lengths) and budget > 0:
        lengths[source], steps = _search(graph, hops, source, scratch)
        source, budget = source + 1, budget - steps
    return source


@cached
@njit(nogil=True)
def fill(graph: Graph, hops: int, max_degree: int, pairs: Integers, nodes: Integers) -> None:
    """Write the two matrices of a ``Support``, whose lengths and degrees are known."""
    scratch = _scratch(graph, max_degree)
    for node in range(1, nodes.shape[1]):
        nodes[0, node] = nodes[0, node - 1] + nodes[1, node - 1]
    # Each source in turn joins the row of every node that it reaches, which leaves the rows sorted.
    ends = nodes[0].copy()
    for source in range(nodes.shape[1]):
        nodes[2, source] = ends[source]
        for place in range(_search(graph, hops, source, scratch)[0]):
            node = scratch[REACHED, place]
            row = ends[node]
            pairs[0, row], pairs[1, row], pairs[3, row] = node, source, scratch[DISTANCE, place]
            ends[node] += 1
    # Going backwards, the pairs (i, j) meet their transposes in row j from last to first.
    for row in range(pairs.shape[1] - 1, -1, -1):
        ends[pairs[1, row]] -= 1
        pairs[2, row] = ends[pairs[1, row]]
