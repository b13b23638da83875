"""The first state of ``KroneckerGNN``."""

from dataclasses import replace

import torch
from torch import Tensor

from pyg_univgnn._batch.precision import widen
from pyg_univgnn._batch.pyg_arguments import SparseBatch
from pyg_univgnn._batch.tracing import reading
from pyg_univgnn._ops.scatter import densify_edges, localise, on_diagonal, scatter
from pyg_univgnn.functional.encodings import hop_counts, walk_probabilities
from pyg_univgnn.nn._weights import GainLinear
from pyg_univgnn.nn.first_layers import Affine, HopEmbedding, WithPresence
from pyg_univgnn.nn.node_path import on_graphs, on_pairs_of, spread
from pyg_univgnn.tensor import GraphTensor


class PairEmbedding(torch.nn.Module):
    """Writes an edge to its pair and to the reverse pair, and a node to the diagonal.

    Channels are mixed first, so no matrix of n² rows is as wide as the features.
    """

    def __init__(self, in_channels: int, edge_dim: int, channels: int) -> None:
        super().__init__()
        self.nodes = WithPresence(in_channels, channels, variance=1)
        self.edges = WithPresence(edge_dim, 2 * channels, variance=0.5)

    def forward(self, inputs: SparseBatch) -> Tensor:
        x, ones = inputs.x, inputs.edge_weight.new_ones(inputs.x.size(0), 1)
        x = torch.cat([ones.to_sparse() if x.is_sparse else ones, x], dim=1)
        diagonal, nodes = on_diagonal(inputs, self.nodes(x))
        values = widen(torch.cat([nodes, *self.edges(inputs.edge_features()).chunk(2, dim=1)]))
        rows = torch.cat([diagonal, inputs.edge_rows(), inputs.reverse_rows()])
        return scatter(inputs.num_rows(), rows, values).to(inputs.x.dtype)


class PairFeatures(torch.nn.Module):
    """Linear maps of ``pair_attr`` and of the walks, and of the two nodes that they are between."""

    def __init__(
        self, in_channels: int, pair_dim: int, steps: int, channels: int, is_dense: bool
    ) -> None:
        super().__init__()
        self.steps, self.ends = steps, Affine(in_channels, [channels] * 2, [2] * 2)
        # Probabilities are small, and the rest is mostly one-hot or a few radial functions.
        self.given = GainLinear(pair_dim, channels, 6, bias=False) if pair_dim else None
        self.walks = GainLinear(steps, channels, 7, bias=False) if steps else None
        self.hops = HopEmbedding(steps, channels) if steps and is_dense else None

    def forward(self, inputs: SparseBatch) -> Tensor:
        sources, targets = self.ends(inputs.x).chunk(2, dim=1)
        pairs = spread(inputs, sources, "i") + spread(inputs, targets, "j")
        if self.given is not None:
            pairs = pairs + self.given(inputs.pair_attr)
        if self.walks is not None:
            walks = walk_probabilities(self._adjacency(inputs, inputs.edge_weight), self.steps)
            pairs = pairs + self.walks(on_pairs_of(inputs, walks))
        if self.hops is not None:
            edges = self._adjacency(inputs, torch.ones_like(inputs.edge_weight))
            pairs = pairs + self.hops(hop_counts(edges, self.steps).values)
        return pairs

    def _adjacency(self, inputs: SparseBatch, weight: Tensor) -> GraphTensor:
        """The edges in one channel, on as many pairs as the walks need."""
        no_features = weight.new_empty(inputs.x.size(0), 0)
        bare = replace(inputs, x=no_features, edge_weight=weight, edge_attr=weight[:, None][:, :0])
        if inputs.support is not None:
            bare = reading(localise)(bare, hops_for_walks(inputs.support.hops, self.steps))
        return on_graphs(bare, 2, densify_edges(bare))


def hops_for_walks(hops: int, steps: int) -> int:
    """As many as make them exact."""
    return max(hops, -(-steps // 2))


_Features = WithPresence  # The name in older pickles.
