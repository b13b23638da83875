"""Write a batch's edges and nodes into the rows of a tensor, dense or local.

Torch's own operations suffice, so this file has only their size guards besides.
"""

from dataclasses import replace

import torch
from torch import Tensor

from pyg_univgnn._algebra.footprint import Footprint
from pyg_univgnn._batch.graphs import Graphs
from pyg_univgnn._batch.precision import widen
from pyg_univgnn._batch.pyg_arguments import SparseBatch
from pyg_univgnn._ops.admission import Request, admit
from pyg_univgnn._ops.support import TABLES, find_support


def scatter(count: int, rows: Tensor, values: Tensor) -> Tensor:
    """Return ``count`` rows, each the sum of the ``values`` that ``rows`` sends to it."""
    wide = widen(values)
    return wide.new_zeros(count, wide.size(1)).index_add_(0, rows, wide).to(values.dtype)


def densify_edges(inputs: SparseBatch) -> Tensor:
    """Return the tensor's rows, with ``edge_weight`` and then ``edge_attr`` as channels."""
    return scatter(inputs.num_rows(), inputs.edge_rows(), inputs.edge_features())


def densify(inputs: SparseBatch) -> Tensor:
    """Return the channels of :func:`densify_edges`, followed by ``x`` on the diagonal."""
    graphs, order = inputs.graphs, inputs.edges.order
    nodes = graphs.unpack(scatter(inputs.num_rows(), *on_diagonal(inputs, inputs.x)), order)
    return torch.cat([densify_edges(inputs), nodes], dim=1)


def on_diagonal(inputs: SparseBatch, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the diagonal's rows, and the values of the caller's ``nodes`` in the same order."""
    if inputs.support is not None:
        return inputs.support.diagonal, nodes
    return inputs.graphs.select(1, (0,) * inputs.edges.order), inputs.graphs.pack(nodes, 1)


def localise(
    inputs: SparseBatch, hops: int, max_degree: int | None, channels: int | None = None
) -> SparseBatch:
    """Return the batch with its local pairs, if ``channels`` on them are within the limits.

    By default those are the channels of all its features.
    """
    channels = channels or 1 + inputs.edge_attr.size(1) + inputs.x.size(1)
    request = _request(TABLES.footprint, 2, channels, inputs.x, joined=True)
    support = find_support(request, "a local tensor", inputs.edges, hops, max_degree)
    return replace(inputs, support=support)


def admit_dense(inputs: SparseBatch) -> SparseBatch:
    """Return the batch to go on with, if its dense tensor is within the limits."""
    inputs = inputs.confirmed()
    channels, order = 1 + inputs.edge_attr.size(1) + inputs.x.size(1), inputs.edges.order
    return inputs.on(admit_tensor(inputs.graphs, order, channels, inputs.x, joined=True))


def admit_tensor(graphs: Graphs, order: int, channels: int, values: Tensor, joined: bool) -> Graphs:
    """Return the graphs to go on with, if a tensor of this shape is within the limits."""
    return admit(
        _request(Footprint(), order, channels, values, joined), f"a tensor of order {order}", graphs
    )


def _request(tables: Footprint, order: int, channels: int, values: Tensor, joined: bool) -> Request:
    """A ``joined`` tensor is built in two parts, the edges and ``x``, and then copied into one."""
    per_channel = Footprint(order, held=2 if joined else 1, work=1)
    return Request(tables, values.dtype.itemsize, per_channel=per_channel, channels=channels)
