"""The first state of ``KroneckerGNN``, from the sparse input."""

from math import sqrt

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch_geometric.nn import Linear

from pyg_univgnn.algebra.options import LAZY
from pyg_univgnn.data.precision import widen
from pyg_univgnn.data.pyg_arguments import SparseBatch
from pyg_univgnn.ops.scatter import scatter


class PairEmbedding(torch.nn.Module):
    """Writes an edge to its pair and to the reverse pair, and a node to the diagonal.

    Channels are mixed first, so no matrix of n² rows is as wide as the features.
    """

    def __init__(self, in_channels: int, edge_dim: int, channels: int) -> None:
        super().__init__()
        self.nodes = _Features(in_channels, channels, variance=1)
        self.edges = _Features(edge_dim, 2 * channels, variance=0.5)

    def forward(self, inputs: SparseBatch) -> Tensor:
        graphs, edges = inputs.graphs, inputs.edges
        nodes = self.nodes(pad(graphs.pack(inputs.x, 1), (1, 0), value=1))
        values = widen(torch.cat([nodes, *self.edges(inputs.edge_features()).chunk(2, dim=1)]))
        rows = torch.cat([graphs.select(1, (0, 0)), edges.rows(), graphs.rows(edges.index.flip(0))])
        return scatter(graphs, 2, rows, values).to(inputs.x.dtype)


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
