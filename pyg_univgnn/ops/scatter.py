"""From sparse entries to the rows of a dense tensor. Torch's own operations suffice."""

import torch
from torch import Tensor

from pyg_univgnn.algebra.pricing import Pricer, Usage
from pyg_univgnn.data.graphs import Graphs
from pyg_univgnn.data.precision import widen
from pyg_univgnn.data.pyg_arguments import SparseBatch
from pyg_univgnn.ops.admission import Request, admit, priced


def scatter(graphs: Graphs, order: int, rows: Tensor, values: Tensor) -> Tensor:
    wide = widen(values)
    dense = wide.new_zeros(graphs.num_rows(order), wide.size(1)).index_add_(0, rows, wide)
    return dense.to(values.dtype)


def densify_edges(inputs: SparseBatch) -> Tensor:
    """``edge_weight`` and ``edge_attr``."""
    edges = inputs.edges
    return scatter(edges.graphs, edges.order, edges.rows(), inputs.edge_features())


def densify(inputs: SparseBatch) -> Tensor:
    """The edges, followed by ``x`` on the diagonal."""
    graphs, order = inputs.graphs, inputs.edges.order
    nodes = scatter(graphs, order, graphs.select(1, (0,) * order), graphs.pack(inputs.x, 1))
    return torch.cat([densify_edges(inputs), graphs.unpack(nodes, order)], dim=1)


def admit_dense(inputs: SparseBatch) -> SparseBatch:
    channels, order = 1 + inputs.edge_attr.size(1) + inputs.x.size(1), inputs.edges.order
    return inputs.on(admit_tensor(inputs.graphs, order, channels, inputs.x, joined=True))


def admit_tensor(graphs: Graphs, order: int, channels: int, like: Tensor, joined: bool) -> Graphs:
    request = Request(("price_dense", order, joined), like.dtype.itemsize, channels=channels)
    return admit(request, f"a tensor of order {order}", graphs)


@priced
def price_dense(pricer: Pricer, order: int, joined: bool, channels: int) -> Usage:
    """A ``joined`` tensor is built in two parts, the edges and ``x``, and then copied into one."""
    size = pricer.size(order, channels)
    step = pricer.step((1 + joined) * size, size, size, pricer.census.rows(order) * channels)
    return step + pricer.layout(max(order - 1, 1))
