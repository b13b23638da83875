"""The steps of ``_ops/branch.py`` for ReLU. The loops store nothing for a pair.

Torch does the products of matrices, and the loops what lies between them. They are a small part of
a layer on any large graph, and so take one thread.
"""

from collections.abc import Sequence
from math import sqrt
from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor
from torch.nn.functional import linear

from pyg_univgnn._algebra.paths import LARGEST_SIZE, LEAST_BOUND
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.caching import cached
from pyg_univgnn._kernels.numba.lanes import (
    Lanes,
    add_to,
    at_least,
    fill,
    inner,
    load,
    store,
    where_at_most,
)
from pyg_univgnn._kernels.numba.local_terms import matrices_of
from pyg_univgnn._kernels.numba.loops import WIDTH, Floats, Integers

Filters = tuple[Floats, Floats, Floats, Integers, Integers]
"""The pairs' features and their weights; the edges' vectors; and each pair's first edge and each
edge's next one on the same pair, or -1."""

_SUMS_IN_ANY_ORDER: Any = {
    "nogil": True,
    "fastmath": {"reassoc", "contract"},
    "error_model": "numpy",
}
_CONSTANTS = "pyg_univgnn._algebra.paths"


def accepts(pair_channels: int) -> bool:
    return pair_channels % WIDTH == 0


def run(call: Any, operands: Any) -> tuple[Tensor | None, ...]:
    """Return the result, and then what :func:`gradient` takes last."""
    x, of_nodes, of_paths, of_output, edge_attr, of_edges, sizes = operands
    sent, edges = linear(x, of_nodes), None if of_edges is None else linear(edge_attr, of_edges)
    sums = empty(*sent.shape)
    filter_sums(*_tables(call, of_paths, edges), _array(sent), sums.numpy())
    out = sums @ of_output
    # For each node: its size, the correction's mean square, and the factor that shrinks it.
    measures = empty(x.size(0), 3)
    measures[:, :1] = 0 if sizes is None else sizes
    shrink(_array(x), call.bound, measures.numpy(), out.numpy())
    return out, sent, edges, sums, measures


def gradient(
    call: Any, operands: Any, needs: Sequence[bool], grad: Tensor, *kept: Any
) -> tuple[Tensor | None, ...]:
    """Return the gradients of the operands."""
    (x, of_nodes, of_paths, of_output, edge_attr, of_edges, _) = operands
    sent, edges, sums, measures = kept
    grad_out, grad_sizes = sums @ of_output, empty(x.size(0), 1)
    shrink_gradient(
        _array(grad), call.bound, _array(measures), grad_out.numpy(), grad_sizes.numpy()
    )

    grad_sums, grad_sent = linear(grad_out, of_output), torch.zeros_like(sent)
    grad_paths, grad_edges = np.zeros(of_paths.shape[::-1]), empty(*_edge_shape(edges, sent))
    outs = grad_sent.numpy(), grad_paths, grad_edges.numpy()
    filter_gradients(*_tables(call, of_paths, edges), _array(sent), grad_sums.numpy(), outs)

    grad_x = (
        (x * (grad_sizes * (2 / max(x.size(1), 1)))).addmm_(grad_sent, of_nodes)
        if needs[0]
        else None
    )
    return (
        grad_x,
        grad_sent.T @ x,
        torch.from_numpy(grad_paths.T.astype(np.float32, order="C")),
        sums.T @ grad_out,
        grad_edges @ of_edges if needs[4] else None,
        grad_edges.T @ edge_attr if needs[5] else None,
        grad_sizes if needs[6] else None,
    )


def _array(values: Tensor) -> Floats:
    return values.contiguous().numpy(force=True)


def _edge_shape(edges: Tensor | None, sent: Tensor) -> Sequence[int]:
    return (0, sent.size(1)) if edges is None else edges.shape


def _tables(call: Any, of_paths: Tensor, edges: Tensor | None) -> tuple[Any, ...]:
    """Return the first four arguments of the two loops over the pairs."""
    (pairs, nodes), (features, scales) = matrices_of(call.batch.support), call.paths
    weights = _array(of_paths).T.copy()
    if edges is None:
        on_edges = weights[:0], nodes[0, :0], nodes[0, :0]
    else:
        on_edges = _array(edges), *link_edges(call.batch.reverse_rows().numpy(), pairs.shape[1])
    return pairs, nodes, scales.numpy(), (features.numpy(), weights, *on_edges)


@cached
@njit(nogil=True)
def link_edges(rows: Integers, num_pairs: int) -> tuple[Integers, Integers]:
    """Return the last two ``Filters``, for edges that lie on these rows of the pairs."""
    first, following = np.full(num_pairs, -1), np.empty(len(rows), np.int64)
    for edge in range(len(rows)):
        following[edge], first[rows[edge]] = first[rows[edge]], edge
    return first, following


@inner
def _filter(filters: Filters, ij: int, lane: int) -> Lanes:
    """Return a pair's filter before the ReLU."""
    features, weights, edges, first, following = filters
    width, total = weights.shape[1], fill(0)
    for feature in range(weights.shape[0]):
        total = total + fill(features[ij, feature]) * load(weights, feature * width + lane)
    edge = first[ij] if len(first) else -1
    while edge >= 0:
        total, edge = total + load(edges, edge * width + lane), following[edge]
    return total


@cached
@njit(nogil=True)
def filter_sums(
    pairs: Integers, nodes: Integers, scales: Floats, filters: Filters, sent: Floats, out: Floats
) -> None:
    """Set ``out_i = scales_i sum_j relu(filter_ij) (1 + sent_j)``."""
    width = sent.shape[1]
    for i in range(nodes.shape[1]):
        for lane in range(0, width, WIDTH):
            total = fill(0)
            for ij in range(np.uint64(nodes[0, i]), np.uint64(nodes[0, i] + nodes[1, i])):
                message = fill(1) + load(sent, pairs[1, ij] * width + lane)
                total = total + at_least(_filter(filters, ij, lane), fill(0)) * message
            store(out, i * width + lane, fill(scales[i, 0]) * total)


@cached
@njit(nogil=True)
def filter_gradients(
    pairs: Integers,
    nodes: Integers,
    scales: Floats,
    filters: Filters,
    sent: Floats,
    grad: Floats,
    outs: tuple[Floats, Any, Floats],
) -> None:
    """Add to the gradients of ``sent`` and of the weights, and write that of the edges."""
    (features, weights, _, first, following), (grad_sent, grad_weights, grad_edges) = filters, outs
    width, recent = sent.shape[1], np.zeros_like(weights)
    for i in range(nodes.shape[1]):
        for lane in range(0, width, WIDTH):
            weight = fill(scales[i, 0]) * load(grad, i * width + lane)
            for ij in range(np.uint64(nodes[0, i]), np.uint64(nodes[0, i] + nodes[1, i])):
                j, value = pairs[1, ij] * width + lane, _filter(filters, ij, lane)
                add_to(grad_sent, j, weight * at_least(value, fill(0)))
                found = where_at_most(value, fill(0), fill(0), weight * (fill(1) + load(sent, j)))
                for feature in range(weights.shape[0]):
                    add_to(recent, feature * width + lane, fill(features[ij, feature]) * found)
                edge = first[ij] if len(first) else -1
                while edge >= 0:
                    store(grad_edges, edge * width + lane, found)
                    edge = following[edge]
        if i % 64 == 63 or i == nodes.shape[1] - 1:  # A long sum would round too much in float32.
            grad_weights += recent
            recent[:] = 0


@njit(inline="always")
def _bound(factor: float, size: float) -> float:
    return factor * min(size, LARGEST_SIZE) ** 2 + LEAST_BOUND


def _with_constants(loop: Any) -> Any:
    return cached(njit(**_SUMS_IN_ANY_ORDER)(loop), _CONSTANTS)


@_with_constants
def shrink(x: Floats, factor: float, measures: Floats, out: Floats) -> None:
    """Shrink each row of ``out`` below its bound, and complete the node's measures."""
    for i in range(len(out)):
        size = square = np.float32(0)
        for channel in range(x.shape[1]):
            size += x[i, channel] * x[i, channel]
        for channel in range(out.shape[1]):
            square += out[i, channel] * out[i, channel]
        measures[i, 0] += size / max(x.shape[1], 1)
        measures[i, 1] = square / out.shape[1]
        measures[i, 2] = 1 / sqrt(1 + measures[i, 1] / _bound(factor, measures[i, 0]) ** 2)
        share = measures[i, 2]
        for channel in range(out.shape[1]):
            out[i, channel] *= share


@_with_constants
def shrink_gradient(
    grad: Floats, factor: float, measures: Floats, rows: Floats, grad_sizes: Floats
) -> None:
    """Replace the ``rows`` that were shrunk by their gradients, and write that of the sizes."""
    for i in range(len(rows)):
        size, square, share = measures[i, 0], measures[i, 1], measures[i, 2]
        bound, along = _bound(factor, size), np.float32(0)
        for channel in range(rows.shape[1]):
            along += grad[i, channel] * rows[i, channel]
        pull = along * float(share) ** 3 / bound**2
        grad_sizes[i, 0] = pull * square / bound * 2 * factor * size if size <= LARGEST_SIZE else 0
        back = np.float32(pull / rows.shape[1])
        for channel in range(rows.shape[1]):
            rows[i, channel] = share * grad[i, channel] - back * rows[i, channel]
