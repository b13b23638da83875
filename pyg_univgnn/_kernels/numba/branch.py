"""The steps of ``_ops/branch.py`` for ReLU.

The loops are a small part of a layer on any large graph, and so take one thread.
"""

from collections.abc import Sequence
from math import sqrt
from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor

from pyg_univgnn._algebra.paths import GROWTH, LARGEST_SIZE, LEAST_BOUND
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.caching import cached
from pyg_univgnn._kernels.numba.lanes import (
    add_to,
    at_least,
    fill,
    load,
    store,
    where_at_most,
)
from pyg_univgnn._kernels.numba.local_terms import matrices_of
from pyg_univgnn._kernels.numba.loops import WIDTH, Floats, Integers
from pyg_univgnn._kernels.numba.matrices import across_channels
from pyg_univgnn._kernels.numba.paths import with_constants

SMALL_PRODUCT = 2**24
"""The most multiplications in a product of matrices that one thread does."""


def accepts(pair_channels: int) -> bool:
    return pair_channels % WIDTH == 0


def run(call: Any, operands: Any) -> tuple[Tensor | None, ...]:
    """Return the result, and then what :func:`gradient` takes last."""
    x, of_nodes, of_paths, of_output, gates, edge_attr, of_edges, sizes = map(_array, operands)
    (features, scales), tables = map(Tensor.numpy, call.paths), matrices_of(call.batch.support)
    sent, filters = _product(x, of_nodes.T), _product(features, of_paths.T)
    if of_edges is not None:
        add_rows(call.batch.reverse_rows().numpy(), _product(edge_attr, of_edges.T), filters)
    sums = _empty(*sent.shape)
    filter_sums(*tables, scales, filters, sent, sums)
    out = _product(sums, of_output * (1 + GROWTH * gates[:, None]))
    # For each node: its size, the correction's mean square, and the factor that shrinks it.
    measures = np.zeros((len(x), 3), np.float32)
    if sizes is not None:
        measures[:, :1] = sizes
    shrink(x, call.bound, measures, out)
    return tuple(map(_tensor, (out, sent, filters, sums, measures)))


def gradient(
    call: Any, operands: Any, needs: Sequence[bool], grad: Tensor, *kept: Any
) -> tuple[Tensor | None, ...]:
    """Return the gradients of the operands."""
    x, of_nodes, _, of_output, gates, edge_attr, of_edges, _ = map(_array, operands)
    (features, scales), tables = map(Tensor.numpy, call.paths), matrices_of(call.batch.support)
    sent, filters, sums, measures = map(_array, kept)
    gated = of_output * (gains := 1 + GROWTH * gates[:, None])
    grad_out, grad_sizes = _product(sums, gated), _empty(len(x), 1)
    shrink_gradient(_array(grad), call.bound, measures, grad_out, grad_sizes)

    grad_sums, grad_gated = _product(grad_out, gated.T), _product(sums.T, grad_out)
    grad_filters, grad_sent = _empty(*filters.shape), np.zeros_like(sent)
    filter_gradients(*tables, scales, filters, sent, grad_sums, grad_filters, grad_sent)
    if of_edges is not None:
        grad_edges = grad_filters.take(call.batch.reverse_rows().numpy(), axis=0)
    if needs[0]:
        add_size_gradient(x, grad_sizes, grad_x := _product(grad_sent, of_nodes))
    found = (
        grad_x if needs[0] else None,
        _product(x.T, grad_sent).T.copy(),
        _product(features.T, grad_filters).T.copy(),
        grad_gated * gains,
        GROWTH * (grad_gated * of_output).sum(1),
        _product(grad_edges, of_edges) if needs[5] else None,
        _product(edge_attr.T, grad_edges).T.copy() if needs[6] else None,
        grad_sizes if needs[7] else None,
    )
    return tuple(map(_tensor, found))


def _array(values: Tensor | None) -> Any:
    return None if values is None else values.detach().contiguous().numpy()


def _tensor(values: Floats | None) -> Tensor | None:
    return None if values is None else torch.from_numpy(values)


def _empty(*shape: int) -> Floats:
    return empty(*shape).numpy()


def _product(left: Floats, right: Floats) -> Floats:
    """Return ``left @ right``. BLAS is slow on narrow matrices, but has threads for many rows."""
    out = _empty(len(left), right.shape[1])
    if right.shape[1] % WIDTH or not 0 < left.size * right.shape[1] <= SMALL_PRODUCT:
        torch.mm(torch.from_numpy(left), torch.from_numpy(right), out=torch.from_numpy(out))
    else:
        multiply(left, np.ascontiguousarray(right), out)
    return out


@cached
@njit(nogil=True)
def multiply(left: Floats, right: Floats, out: Floats) -> None:
    """Set ``out = left @ right``. Long sums go in parts, which stay cached and round less."""
    (rows, count), width = left.shape, out.shape[1]
    down, across = left.strides[0] // 4, left.strides[1] // 4
    result = np.int64(out.ctypes.data), width, WIDTH
    for first in range(0, count, 128):
        a = np.int64(left.ctypes.data) + 4 * first * across, down, across
        b = np.int64(right.ctypes.data) + 4 * first * width, WIDTH, width
        plus = (result[0] if first else 0), width, WIDTH
        across_channels(result, a, b, plus, rows, width // WIDTH, min(128, count - first))


@cached
@njit(nogil=True)
def add_rows(rows: Integers, values: Floats, out: Floats) -> None:
    """Do ``out.index_add_(0, rows, values)``."""
    width = out.shape[1]
    for place in range(len(rows)):
        for lane in range(0, width, WIDTH):
            add_to(out, rows[place] * width + lane, load(values, place * width + lane))


@cached
@njit(nogil=True)
def filter_sums(
    pairs: Integers, nodes: Integers, scales: Floats, filters: Floats, sent: Floats, out: Floats
) -> None:
    """Set ``out_i = scales_i sum_j relu(filters_ij) (1 + sent_j)``."""
    width = sent.shape[1]
    for i in range(nodes.shape[1]):
        for lane in range(0, width, WIDTH):
            total = fill(0)
            for ij in range(nodes[0, i], nodes[0, i] + nodes[1, i]):
                message = fill(1) + load(sent, pairs[1, np.uint64(ij)] * width + lane)
                total = total + at_least(load(filters, ij * width + lane), fill(0)) * message
            store(out, i * width + lane, fill(scales[i, 0]) * total)


@cached
@njit(nogil=True)
def filter_gradients(
    pairs: Integers,
    nodes: Integers,
    scales: Floats,
    filters: Floats,
    sent: Floats,
    grad: Floats,
    grad_filters: Floats,
    grad_sent: Floats,
) -> None:
    """Write ``grad_filters``, and add to ``grad_sent``."""
    width = sent.shape[1]
    for i in range(nodes.shape[1]):
        for lane in range(0, width, WIDTH):
            weight = fill(scales[i, 0]) * load(grad, i * width + lane)
            for row in range(nodes[0, i], nodes[0, i] + nodes[1, i]):
                ij, j = row * width + lane, pairs[1, np.uint64(row)] * width + lane
                value, message = load(filters, ij), fill(1) + load(sent, j)
                add_to(grad_sent, j, weight * at_least(value, fill(0)))
                store(grad_filters, ij, where_at_most(value, fill(0), fill(0), weight * message))


@njit(inline="always")
def _bound(factor: float, size: float) -> float:
    return factor * min(size, LARGEST_SIZE) ** 2 + LEAST_BOUND


@with_constants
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


@with_constants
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


@with_constants
def add_size_gradient(x: Floats, grad_sizes: Floats, grad_x: Floats) -> None:
    for i in range(len(x)):
        factor = np.float32(2 * grad_sizes[i, 0] / x.shape[1])
        for channel in range(x.shape[1]):
            grad_x[i, channel] += factor * x[i, channel]
