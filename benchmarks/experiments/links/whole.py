"""The models that score all links from one pass over the whole graph."""

import argparse
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import Embedding, Module
from torch.nn.functional import dropout
from torch_geometric.data import Data
from torch_geometric.nn import GCN

from pyg_univgnn.nn import KroneckerGNN
from pyg_univgnn.transforms import HideLinks


class WholeGraph(Module):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.hide, self.feature_dropout = HideLinks(args.hide, negatives=1), args.feature_dropout

    def batches(self, data: Data) -> Iterator[Data]:
        """An epoch supervises as many links as there are, and each step hides its own."""
        return (self.hide(data) for _ in range(round(1 / self.hide.share)))

    def features(self, data: Data) -> Tensor:
        if data.x is None:
            return torch.empty(data.num_nodes, 0, device=data.edge_index.device)
        words = data.x.nonzero(as_tuple=True)
        return data.x.index_put(words, dropout(data.x[words], self.feature_dropout, self.training))

    def score(self, data: Data) -> Tensor:
        return self(data)


class Pairs(WholeGraph):
    def __init__(self, data: Data, args: argparse.Namespace) -> None:
        super().__init__(args)
        counts = data.num_features, args.width, args.layers, 1
        options = {"hops": args.hops, "dropout": args.dropout, "node_channels": args.node_width}
        self.gnn = KroneckerGNN(*counts, level="link", **options)

    def forward(self, data: Data) -> Tensor:
        """The model tells (i, j) from (j, i), and these graphs do not."""
        both = torch.cat([data.edge_label_index, data.edge_label_index.flip(0)], dim=1)
        scores = self.gnn(self.features(data), data.edge_index, batch=None, edge_label_index=both)
        return scores.view(2, -1).mean(0)


class AutoEncoder(WholeGraph):
    """Kipf and Welling (2016). A graph without features gets a learned vector for each node."""

    def __init__(self, data: Data, args: argparse.Namespace) -> None:
        super().__init__(args)
        width = args.node_width
        self.embedding = None if data.num_features else Embedding(data.num_nodes, width)
        self.gnn = GCN(data.num_features or width, width, args.layers, dropout=args.dropout)

    def forward(self, data: Data) -> Tensor:
        x = self.features(data) if self.embedding is None else self.embedding.weight
        first, second = self.gnn(x, data.edge_index)[data.edge_label_index]
        return (first * second).sum(1)
