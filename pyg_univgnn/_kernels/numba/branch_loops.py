"""The loops of ``PairBranch``. Each share takes a range of nodes, a block at a time.

A pair's filter is computed where it is needed, in both passes, so no channels of pairs are stored.
The loops take the records below as plain tuples, which Numba recognises faster. The docstring of
``paths.py`` names the rows of ``pairs`` and ``nodes``.
"""

from math import sqrt
from typing import NamedTuple

import numpy as np
from numba import njit

from pyg_univgnn._algebra.paths import LARGEST_SIZE, LEAST_BOUND
from pyg_univgnn._kernels.numba.caching import cached
from pyg_univgnn._kernels.numba.lanes import (
    add_to,
    at_least,
    fill,
    first_lanes,
    inner,
    load,
    store,
    where_at_most,
)
from pyg_univgnn._kernels.numba.loops import WIDTH, Floats, Integers
from pyg_univgnn._kernels.numba.matrices import across_channels
from pyg_univgnn._kernels.numba.threads import threaded

BLOCK, PAIRS = 64, 128
"""So many nodes and pairs stay in a cache from step to step. Sums by blocks also round less."""

_OPTIONS = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy", "no_cpython_wrapper": True}
_CONSTANTS = "pyg_univgnn._algebra.paths"


class Graph(NamedTuple):
    x: Floats
    edge_attr: Floats
    pairs: Integers
    nodes: Integers
    edge_rows: Integers
    """The pair that each edge sends along. It is empty if the edges' features are not read."""
    slots: Integers
    """For each pair, the edge that stands for all which send along it, or -1."""
    features: Floats
    scales: Floats


class Weights(NamedTuple):
    """The first four have a column for each channel of the pairs. The gates are in the last two."""

    of_nodes: Floats
    of_paths: Floats
    of_edges: Floats
    of_output: Floats
    wide_output: Floats  # [pair_channels, out_channels, padded to whole vectors]


class State(NamedTuple):
    """What the forward pass leaves for the backward pass."""

    sent: Floats  # [nodes, pair_channels]
    sums: Floats  # [nodes, pair_channels]
    on_edges: Floats  # [edges + 1, pair_channels]
    """What each slot adds to its pair's filter, and last a row of zeros."""
    measures: Floats  # [nodes, 3]
    """Each node's size, its correction's mean square, and the factor that shrinks that."""


class Gradients(NamedTuple):
    """The first five have a leading axis, along which each share has its own sum."""

    of_nodes: Floats
    of_paths: Floats
    of_edges: Floats
    of_output: Floats
    sent: Floats
    on_edges: Floats  # [edges + shares, pair_channels]
    """By slot. The last rows take what the pairs without an edge write."""
    sizes: Floats  # [nodes, 1]


@cached
@njit(nogil=True)
def find_slots(edge_rows: Integers, num_pairs: int) -> Integers:
    slots = np.full(num_pairs, -1)
    for edge, row in enumerate(edge_rows):
        slots[row] = edge
    return slots


@cached
@njit(nogil=True)
def merge_parallel_edges(slots: Integers, edge_rows: Integers, on_edges: Floats) -> None:
    for channel in range(on_edges.shape[1]):
        on_edges[-1, channel] = 0
    for edge, row in enumerate(edge_rows):
        if slots[row] != edge:
            for channel in range(on_edges.shape[1]):
                on_edges[slots[row], channel] += on_edges[edge, channel]


@cached
@njit(nogil=True)
def sum_of_transposes(parts: Floats) -> Floats:
    out = np.zeros((parts.shape[2], parts.shape[1]), np.float32)
    for part in parts:
        for row in range(parts.shape[1]):
            for column in range(parts.shape[2]):
                out[column, row] += part[row, column]
    return out


@inner
def _multiply(left: Floats, right: Floats, out: Floats, rows: int, is_added: bool) -> None:
    """Set so many rows of ``out`` to those of ``left @ right``, or add those."""
    width, address = out.shape[1], np.int64(out.ctypes.data)
    a = np.int64(left.ctypes.data), left.strides[0] // 4, left.strides[1] // 4
    b, plus = (np.int64(right.ctypes.data), WIDTH, width), (address * is_added, width, WIDTH)
    across_channels((address, width, WIDTH), a, b, plus, rows, width // WIDTH, len(right))


@inner
def _even_range(count: int, share: int, shares: int) -> tuple[int, int]:
    return count * share // shares, count * (share + 1) // shares


@inner
def _node_range(graph: Graph, share: int, shares: int) -> tuple[int, int]:
    """Return the nodes of a share, which have about their part of the pairs."""
    first, stop = _even_range(graph.pairs.shape[1], share, shares)
    start = graph.pairs[0, first] if share else 0
    return start, graph.pairs[0, stop] if share + 1 < shares else len(graph.x)


@inner
def _pair_range(graph: Graph, first: int, count: int) -> tuple[int, int]:
    """Return the pairs of a block of nodes."""
    last = first + count - 1
    return graph.nodes[0, first], graph.nodes[0, last] + graph.nodes[1, last]


@inner
def _slot(graph: Graph, ij: int, spare: int) -> int:
    """Return the slot of a pair's edges, or ``spare`` if it has none."""
    slot = graph.slots[np.uint64(ij)] if len(graph.slots) else -1
    return slot if slot >= 0 else spare


@inner
def _bound(factor: float, size: float) -> float:
    return factor * min(size, LARGEST_SIZE) ** 2 + LEAST_BOUND


@njit(**_OPTIONS)
def _project(share: int, shares: int, graph: Graph, weights: Weights, state: State) -> None:
    """Write ``sent`` and ``on_edges``, and add the mean squares of ``x`` to the sizes."""
    graph, weights, state = Graph(*graph), Weights(*weights), State(*state)
    x, (start, stop) = graph.x, _even_range(len(graph.x), share, shares)
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        _multiply(x[first:], weights.of_nodes, state.sent[first:], count, False)
        for i in range(np.uint64(first), np.uint64(first + count)):
            size = np.float32(0)
            for channel in range(x.shape[1]):
                size += x[i, channel] * x[i, channel]
            state.measures[i, 0] += size / max(x.shape[1], 1)
    start, stop = _even_range(len(graph.edge_rows), share, shares)
    _multiply(
        graph.edge_attr[start:], weights.of_edges, state.on_edges[start:], stop - start, False
    )


@inner
def _sum_pairs(
    graph: Graph, weights: Weights, state: State, first: int, count: int, filters: Floats
) -> None:
    """Write the sums of a block. A loop over each node's few pairs would often be mispredicted."""
    (start, stop), width = _pair_range(graph, first, count), filters.shape[1]
    for low in range(start, stop, PAIRS):
        high = min(low + PAIRS, stop)
        _multiply(graph.features[low:], weights.of_paths, filters, high - low, False)
        for lane in range(0, width, WIDTH):
            i = graph.pairs[0, low]
            total = load(state.sums, i * width + lane)  # The node may have had pairs before these.
            for ij in range(low, high):
                i, j = graph.pairs[0, np.uint64(ij)], graph.pairs[1, np.uint64(ij)]
                value = load(filters, (ij - low) * width + lane)
                value = value + load(
                    state.on_edges, _slot(graph, ij, len(graph.edge_rows)) * width + lane
                )
                message = fill(graph.scales[i, 0]) * (fill(1) + load(state.sent, j * width + lane))
                # The total starts again from zero at each node's first pair, without a jump.
                earlier = first_lanes(total, WIDTH * (ij != graph.nodes[0, np.uint64(i)]))
                total = earlier + at_least(value, fill(0)) * message
                store(state.sums, i * width + lane, total)


@njit(**_OPTIONS)
def _gather(
    share: int,
    shares: int,
    graph: Graph,
    weights: Weights,
    state: State,
    factor: float,
    out: Floats,
) -> None:
    """Sum over each node's pairs, and write its correction, shrunk below its bound."""
    graph, weights, state = Graph(*graph), Weights(*weights), State(*state)
    (width, wide), measures = weights.wide_output.shape, state.measures
    filters = np.empty((PAIRS, width), np.float32)
    rows, (start, stop) = np.empty((BLOCK, wide), np.float32), _node_range(graph, share, shares)
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        _sum_pairs(graph, weights, state, first, count, filters)
        _multiply(state.sums[first:], weights.wide_output, rows, count, False)
        for row in range(count):
            i, square = np.uint64(first + row), np.float32(0)
            for channel in range(out.shape[1]):
                square += rows[row, channel] * rows[row, channel]
            measures[i, 1] = square / out.shape[1]
            measures[i, 2] = 1 / sqrt(1 + measures[i, 1] / _bound(factor, measures[i, 0]) ** 2)
            shrink = measures[i, 2]
            for channel in range(out.shape[1]):
                out[i, channel] = shrink * rows[row, channel]


@njit(forceinline=True, _nrt=False, **_OPTIONS)
def _shrink_gradient(grad: Floats, measures: Floats, factor: float, row: Floats) -> float:
    """Replace a node's ``row``, as it was before it shrank, by its gradient. Return the size's."""
    size, square, shrink = measures[0], measures[1], measures[2]
    bound, along = _bound(factor, size), np.float32(0)
    for channel in range(len(grad)):
        along += grad[channel] * row[channel]
    pull = along * float(shrink) ** 3 / bound**2
    back = np.float32(pull / len(grad))
    for channel in range(len(grad)):
        row[channel] = shrink * grad[channel] - back * row[channel]
    return pull * square / bound * 2 * factor * size if size <= LARGEST_SIZE else 0.0


@inner
def _sum_pairs_gradient(
    share: int,
    graph: Graph,
    weights: Weights,
    state: State,
    grads: Gradients,
    first: int,
    grad_sums: Floats,
    filters: Floats,
) -> None:
    """Hand the gradients of a block's sums on to its pairs' filters, and to their sources."""
    (start, stop), width = _pair_range(graph, first, len(grad_sums)), filters.shape[1]
    grad_sent, num_edges = grads.sent[share], len(graph.edge_rows)
    for low in range(start, stop, PAIRS):
        high = min(low + PAIRS, stop)
        _multiply(graph.features[low:], weights.of_paths, filters, high - low, False)
        for lane in range(0, width, WIDTH):
            for ij in range(low, high):
                i, j = graph.pairs[0, np.uint64(ij)], graph.pairs[1, np.uint64(ij)] * width + lane
                value = load(filters, (ij - low) * width + lane)
                value = value + load(state.on_edges, _slot(graph, ij, num_edges) * width + lane)
                weight = fill(graph.scales[i, 0]) * load(grad_sums, (i - first) * width + lane)
                add_to(grad_sent, j, weight * at_least(value, fill(0)))
                passed = weight * (fill(1) + load(state.sent, j))
                passed = where_at_most(value, fill(0), fill(0), passed)
                store(filters, (ij - low) * width + lane, passed)
                store(grads.on_edges, _slot(graph, ij, num_edges + share) * width + lane, passed)
        features = graph.features[low:].T
        _multiply(features, filters[: high - low], grads.of_paths[share], len(features), True)


@njit(**_OPTIONS)
def _gather_gradient(
    share: int,
    shares: int,
    graph: Graph,
    weights: Weights,
    state: State,
    grads: Gradients,
    factor: float,
    grad: Floats,
) -> None:
    """Write all gradients but those of the nodes' and the edges' weights."""
    graph, weights, state = Graph(*graph), Weights(*weights), State(*state)
    grads, (width, wide) = Gradients(*grads), weights.wide_output.shape
    rows, grad_sums = np.empty((BLOCK, wide), np.float32), np.empty((BLOCK, width), np.float32)
    filters, (start, stop) = np.empty((PAIRS, width), np.float32), _node_range(graph, share, shares)
    grads.sent[share].fill(0)
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        sums = state.sums[first : first + count]
        _multiply(sums, weights.wide_output, rows, count, False)
        for row, i in enumerate(range(first, first + count)):
            grads.sizes[i, 0] = _shrink_gradient(grad[i], state.measures[i], factor, rows[row])
        _multiply(rows, weights.of_output, grad_sums, count, False)
        _multiply(rows.T, sums, grads.of_output[share], grad.shape[1], True)
        _sum_pairs_gradient(share, graph, weights, state, grads, first, grad_sums[:count], filters)


@njit(**_OPTIONS)
def _project_gradient(
    share: int,
    shares: int,
    graph: Graph,
    weights: Weights,
    state: State,
    grads: Gradients,
    wide_nodes: Floats,
    grad_x: Floats,
) -> None:
    """Write the gradients of the nodes' and the edges' weights, and ``grad_x`` if it has rows."""
    graph, grads, (width, wide) = Graph(*graph), Gradients(*grads), wide_nodes.shape
    block, rows = np.empty((BLOCK, width), np.float32), np.empty((BLOCK, wide), np.float32)
    x, (start, stop) = graph.x, _even_range(len(graph.x), share, shares)
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        for place in range(0, count * width, WIDTH):
            total = fill(0)
            for other in range(shares):
                total = total + load(grads.sent, (other * len(x) + first) * width + place)
            store(block, place, total)
        _multiply(x[first:].T, block[:count], grads.of_nodes[share], x.shape[1], True)
        if len(grad_x):
            _multiply(block, wide_nodes, rows, count, False)
            for row in range(count):
                i = np.uint64(first + row)
                slope = np.float32(2 * grads.sizes[i, 0] / x.shape[1])
                for channel in range(x.shape[1]):
                    grad_x[i, channel] = rows[row, channel] + slope * x[i, channel]

    attr, (start, stop) = graph.edge_attr, _even_range(len(graph.edge_rows), share, shares)
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        for row in range(count):
            slot = graph.slots[graph.edge_rows[first + row]]
            for lane in range(0, width, WIDTH):
                store(block, row * width + lane, load(grads.on_edges, slot * width + lane))
        _multiply(attr[first:].T, block[:count], grads.of_edges[share], attr.shape[1], True)


project, project_gradient = threaded(_project), threaded(_project_gradient)
gather, gather_gradient = threaded(_gather, _CONSTANTS), threaded(_gather_gradient, _CONSTANTS)
