"""Recipes that predict links. As in PyG's scripts, the training links are in the input."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import Embedding, Module, ModuleDict
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.optim import Adam
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import MLP, GCNConv, SAGEConv, to_hetero
from torch_geometric.transforms import RandomLinkSplit, ToUndirected
from torch_geometric.utils import negative_sampling

from benchmarks.recipes.loop import Scores, Wrap, auc, best_epoch
from benchmarks.recipes.nodes import TwoLayers

PLAYS, PLAYED_BY = ("user", "plays", "artist"), ("artist", "rev_plays", "user")


def link_pred(wrap: Wrap, data: Data, epochs: int = 100) -> Scores:
    """``link_pred.py``."""
    return _inner_products(wrap, data, 128, 64, epochs)


def autoencoder(wrap: Wrap, data: Data, epochs: int = 400) -> Scores:
    """``autoencoder.py``. Its loss, with as many non-edges as links, is twice the one above."""
    return _inner_products(wrap, data, 32, 16, epochs)


def _inner_products(wrap: Wrap, data: Data, hidden: int, out: int, epochs: int) -> Scores:
    split = RandomLinkSplit(0.05, 0.1, is_undirected=True, add_negative_train_samples=False)
    train, *held_out = split(data)
    model = TwoLayers(wrap(GCNConv(data.num_features, hidden)), wrap(GCNConv(hidden, out)))
    links = train.edge_label_index

    def score(graph: Data, pairs: Tensor) -> Tensor:
        z = model(graph.x, graph.edge_index)
        return (z.index_select(0, pairs[0]) * z.index_select(0, pairs[1])).sum(1)

    def losses() -> Iterator[Tensor]:
        others = negative_sampling(train.edge_index, train.num_nodes, links.size(1))
        yield _link_loss(score(train, torch.cat([links, others], dim=1)), links.size(1))

    def evaluate() -> Scores:
        return tuple(auc(score(part, part.edge_label_index), part.edge_label) for part in held_out)

    return best_epoch(model, Adam(model.parameters(), 0.01), epochs, losses, evaluate, every=5)


def _link_loss(scores: Tensor, num_links: int) -> Tensor:
    """Return the loss of scores whose first ``num_links`` are those of true links."""
    return binary_cross_entropy_with_logits(scores, (torch.arange(len(scores)) < num_links).float())


@cache
def listeners(path: Path) -> HeteroData:
    """Return the graph of a file whose lines begin with the ids of a user and of an artist."""
    columns = np.loadtxt(path, np.int64, usecols=(0, 1), ndmin=2, encoding="utf-8-sig").T
    data, ends = HeteroData(), []
    for kind, column in zip(("user", "artist"), columns, strict=True):
        ids, numbers = torch.from_numpy(column).unique(return_inverse=True)
        data[kind].num_nodes = len(ids)
        ends.append(numbers)
    data[PLAYS].edge_index = torch.stack(ends)
    return ToUndirected()(data)


class Encoder(Module):
    def __init__(self, wrap: Wrap, width: int) -> None:
        super().__init__()
        self.first, self.second = (wrap(SAGEConv((-1, -1), width)) for _ in range(2))

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.second(self.first(x, edge_index).relu(), edge_index)


class Recommender(Module):
    def __init__(self, wrap: Wrap, data: HeteroData, width: int = 32) -> None:
        super().__init__()
        counts = data.num_nodes_dict.items()
        self.embeddings = ModuleDict({kind: Embedding(count, width) for kind, count in counts})
        self.encoder = to_hetero(Encoder(wrap, width), data.metadata())
        self.decoder = MLP([2 * width, width, 1], norm=None)

    def forward(self, graph: HeteroData, pairs: Tensor) -> Tensor:
        x = {kind: embedding.weight for kind, embedding in self.embeddings.items()}
        z = self.encoder(x, graph.edge_index_dict)
        ends = z["user"].index_select(0, pairs[0]), z["artist"].index_select(0, pairs[1])
        return self.decoder(torch.cat(ends, dim=1)).squeeze(1)


def bipartite(wrap: Wrap, data: HeteroData, epochs: int = 300) -> Scores:
    """``hetero/hetero_link_pred.py``, with embeddings for features and links for ratings."""
    kinds = {"edge_types": PLAYS, "rev_edge_types": PLAYED_BY}
    train, *held_out = RandomLinkSplit(0.1, 0.1, add_negative_train_samples=False, **kinds)(data)
    model, links = Recommender(wrap, data), train[PLAYS].edge_label_index

    def losses() -> Iterator[Tensor]:
        others = torch.stack(
            [torch.randint_like(ids, n) for ids, n in zip(links, sizes, strict=True)]
        )
        yield _link_loss(model(train, torch.cat([links, others], dim=1)), links.size(1))

    def score(part: HeteroData) -> float:
        return auc(model(part, part[PLAYS].edge_label_index), part[PLAYS].edge_label)

    sizes, optimizer = data[PLAYS].size(), Adam(model.parameters(), 0.01)
    return best_epoch(
        model, optimizer, epochs, losses, lambda: tuple(map(score, held_out)), every=5
    )
