"""The first state of ``KroneckerGNN``, from the sparse input."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyg_univgnn.data.precision import widen
from pyg_univgnn.data.pyg_arguments import SparseBatch
from pyg_univgnn.nn.first_layers import WithPresence
from pyg_univgnn.ops.scatter import on_diagonal, scatter


class PairEmbedding(torch.nn.Module):
    """Writes an edge to its pair and to the reverse pair, and a node to the diagonal.

    Channels are mixed first, so no matrix of n² rows is as wide as the features.
    """

    def __init__(self, in_channels: int, edge_dim: int, channels: int) -> None:
        super().__init__()
        self.nodes = WithPresence(in_channels, channels, variance=1)
        self.edges = WithPresence(edge_dim, 2 * channels, variance=0.5)

    def forward(self, inputs: SparseBatch) -> Tensor:
        diagonal, x = on_diagonal(inputs, inputs.x)
        nodes = self.nodes(pad(x, (1, 0), value=1))
        values = widen(torch.cat([nodes, *self.edges(inputs.edge_features()).chunk(2, dim=1)]))
        rows = torch.cat([diagonal, inputs.edge_rows(), inputs.reverse_rows()])
        return scatter(inputs.num_rows(), rows, values).to(inputs.x.dtype)


_Features = WithPresence  # The name in older pickles.
