"""Recipes that classify the nodes of one graph."""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import LayerNorm, Linear, Module, ModuleList
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, dropout, elu, gelu
from torch.optim import Adam, Optimizer
from torch_geometric.data import Data
from torch_geometric.datasets import HeterophilousGraphDataset, Planetoid
from torch_geometric.nn import GATConv, GCNConv, SAGEConv
from torch_geometric.transforms import NormalizeFeatures

from benchmarks.recipes.loop import Scores, Wrap, accuracy, auc, best_epoch


@cache
def citations(root: Path, name: str = "Cora") -> Data:
    return Planetoid(str(root / "Planetoid"), name, transform=NormalizeFeatures())[0]


class TwoLayers(Module):
    def __init__(
        self, first: Module, second: Module, act: Callable = torch.relu, rate: float = 0.0
    ) -> None:
        super().__init__()
        self.first, self.second, self.act, self.rate = first, second, act, rate

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = dropout(self.act(self.first(x, edge_index)), self.rate, self.training)
        return self.second(x, edge_index)


def classify(model: Module, optimizer: Optimizer, data: Data, rate: float, epochs: int) -> Scores:
    """Train on the whole graph, with dropout of this ``rate`` on the features."""
    words, x = data.x.nonzero(as_tuple=True), data.x.clone()

    def losses() -> Iterator[Tensor]:
        # Dropout on the few entries that are not zero draws a hundredth of the random numbers.
        out = model(x.index_put_(words, dropout(data.x[words], rate)), data.edge_index)
        yield cross_entropy(out[data.train_mask], data.y[data.train_mask])

    def evaluate() -> Scores:
        out = model(data.x, data.edge_index)
        return tuple(accuracy(out[mask], data.y[mask]) for mask in (data.val_mask, data.test_mask))

    return best_epoch(model, optimizer, epochs, losses, evaluate)


def gcn(wrap: Wrap, data: Data, epochs: int = 200) -> Scores:
    """``gcn.py``. Only the first layer has weight decay."""
    first, second = wrap(GCNConv(data.num_features, 16)), wrap(GCNConv(16, _classes(data)))
    groups = [{"params": first.parameters(), "weight_decay": 5e-4}, {"params": second.parameters()}]
    return classify(TwoLayers(first, second, rate=0.5), Adam(groups, 0.01), data, 0.5, epochs)


def gat(wrap: Wrap, data: Data, epochs: int = 200) -> Scores:
    """``gat.py``."""
    first = wrap(GATConv(data.num_features, 8, heads=8, dropout=0.6))
    second = wrap(GATConv(64, _classes(data), concat=False, dropout=0.6))
    model = TwoLayers(first, second, elu, 0.6)
    return classify(model, Adam(model.parameters(), 0.005, weight_decay=5e-4), data, 0.6, epochs)


def sage(wrap: Wrap, data: Data, epochs: int = 200) -> Scores:
    """The two ``SAGEConv``s of ``reddit.py``, on a whole graph, at the width of ``gcn.py``."""
    convs = wrap(SAGEConv(data.num_features, 16)), wrap(SAGEConv(16, _classes(data)))
    model = TwoLayers(*convs, rate=0.5)
    return classify(model, Adam(model.parameters(), 0.01, weight_decay=5e-4), data, 0.0, epochs)


def _classes(data: Data) -> int:
    return int(data.y.max()) + 1


@cache
def heterophilous(root: Path, name: str) -> Data:
    return HeterophilousGraphDataset(str(root / "Heterophilous"), name)[0]


class ResidualSAGE(Module):
    """Residual blocks with layer norms, GELU and dropout, as in Platonov et al. (2023)."""

    def __init__(self, wrap: Wrap, features: int, width: int = 32, layers: int = 2) -> None:
        super().__init__()
        self.lin_in, self.lin_out = Linear(features, width), Linear(width, 1)
        self.convs = ModuleList(wrap(SAGEConv(width, width)) for _ in range(layers))
        self.norms = ModuleList(LayerNorm(width) for _ in range(layers + 1))

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = gelu(dropout(self.lin_in(x), 0.2, self.training))
        for conv, norm in zip(self.convs, self.norms, strict=False):
            x = x + gelu(dropout(conv(norm(x), edge_index), 0.2, self.training))
        return self.lin_out(self.norms[-1](x)).squeeze(1)


def residual_sage(wrap: Wrap, data: Data, epochs: int = 100) -> Scores:
    """The seed also picks one of the graph's ten splits."""
    model, split = ResidualSAGE(wrap, data.num_features), torch.initial_seed() % 10
    train, *held_out = (mask[:, split] for mask in (data.train_mask, data.val_mask, data.test_mask))

    def losses() -> Iterator[Tensor]:
        out = model(data.x, data.edge_index)
        yield binary_cross_entropy_with_logits(out[train], data.y[train].float())

    def evaluate() -> Scores:
        out = model(data.x, data.edge_index)
        return tuple(auc(out[mask], data.y[mask]) for mask in held_out)

    return best_epoch(model, Adam(model.parameters(), 0.01), epochs, losses, evaluate, every=10)
