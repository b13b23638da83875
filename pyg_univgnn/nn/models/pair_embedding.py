"""The first state of ``KroneckerGNN``, from the sparse input."""

from math import sqrt

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch_geometric.nn import Linear

from pyg_univgnn.algebra.options import LAZY
from pyg_univgnn.nn.weights import materialize_linear
from pyg_univgnn.packed.precision import widen
from pyg_univgnn.packed.pyg_arguments import SparseBatch


class PairEmbedding(torch.nn.Module):
    """Writes an edge to its pair and to the reverse pair, and a node to the diagonal.

    Channels are mixed first, so no matrix of n² rows is as wide as the features.
    """

    def __init__(self, in_channels: int, edge_dim: int, channels: int) -> None:
        super().__init__()
        self.nodes = _Features(in_channels, channels, variance=1)
        self.edges = _Features(edge_dim, 2 * channels, variance=0.5)

    def forward(self, inputs: SparseBatch) -> Tensor:
        graphs, index = inputs.graphs, inputs.edges.index
        nodes = widen(self.nodes(pad(graphs.pack(inputs.x, 1), (1, 0), value=1)))
        along, against = widen(self.edges(inputs.edge_features())).chunk(2, dim=1)
        pairs = nodes.new_zeros(graphs.layout.num_rows(2), nodes.size(1))
        pairs.index_add_(0, graphs.layout.select(1, (0, 0)), nodes)
        pairs.index_add_(0, inputs.edges.rows(), along)
        return pairs.index_add_(0, graphs.rows(index.flip(0)), against).to(inputs.x.dtype)

    def materialize(self, in_channels: int | None, edge_dim: int | None, like: Tensor) -> None:
        for linear, features in ((self.nodes, in_channels), (self.edges, edge_dim)):
            if features is not None:
                materialize_linear(linear, 1 + features, like)


class _Features(Linear):  # type: ignore[misc]
    """The first input says that a node or an edge is there. It weighs as much as all the others."""

    def __init__(self, features: int, out_channels: int, variance: float) -> None:
        self.variance = variance
        super().__init__(LAZY if features == LAZY else 1 + features, out_channels, bias=False)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.in_channels != LAZY:
            self.weight.normal_(std=sqrt(self.variance))
            self.weight[:, 1:] /= sqrt(max(self.in_channels - 1, 1))
