"""Recipes for sets of small graphs."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import networkx as nx
import torch
from torch import Tensor
from torch.nn import Linear, Module, ModuleList
from torch.nn.functional import cross_entropy, l1_loss, mse_loss
from torch.optim import Adam, AdamW
from torch.optim.lr_scheduler import OneCycleLR
from torch_geometric.data import Batch, Data
from torch_geometric.datasets import ZINC, MoleculeNet, TUDataset
from torch_geometric.loader import DataLoader
from torch_geometric.nn import MLP, GINConv, global_add_pool
from torch_geometric.utils import from_networkx

from benchmarks.experiments.deep.convs import gin_conv
from benchmarks.experiments.deep.networks import Residual
from benchmarks.experiments.zinc import ATOM_TYPES, BOND_TYPES, encode
from benchmarks.recipes.loop import Scores, Wrap, accuracy, best_epoch
from benchmarks.recipes.nodes import TwoLayers


@cache
def tu_set(root: Path, name: str) -> list[Data]:
    return list(TUDataset(str(root / "TU"), name))


@cache
def bbbp(root: Path) -> list[Data]:
    """Return the molecules as those of MUTAG are given: with one-hot elements, and a class."""
    molecules = list(MoleculeNet(str(root / "MoleculeNet"), "BBBP"))
    elements = torch.cat([molecule.x[:, 0] for molecule in molecules]).unique()
    return [
        Data((molecule.x[:, :1] == elements).float(), molecule.edge_index, y=molecule.y[0].long())
        for molecule in molecules
    ]


class GraphClassifier(Module):
    def __init__(self, wrap: Wrap, features: int, classes: int, width: int = 32) -> None:
        super().__init__()
        inputs = features, *[width] * 4
        self.convs = ModuleList(wrap(GINConv(MLP([each, width, width]))) for each in inputs)
        self.head = MLP([width, width, classes], norm=None, dropout=0.5)

    def forward(self, data: Batch) -> Tensor:
        x = data.x
        for conv in self.convs:
            x = conv(x, data.edge_index).relu()
        return self.head(global_add_pool(x, data.batch, data.num_graphs))


def gin(wrap: Wrap, graphs: Sequence[Data], epochs: int = 100) -> Scores:
    """``mutag_gin.py``. A fifth of the graphs validates and a fifth tests, to lessen the noise."""
    graphs, fifth = [graphs[k] for k in torch.randperm(len(graphs))], len(graphs) // 5
    held_out = [Batch.from_data_list(graphs[k : k + fifth]) for k in (0, fifth)]
    loader = DataLoader(graphs[2 * fifth :], batch_size=128, shuffle=True)
    model = GraphClassifier(wrap, graphs[0].num_features, max(int(g.y) for g in graphs) + 1)

    def losses() -> Iterator[Tensor]:
        return (cross_entropy(model(data), data.y) for data in loader)

    def evaluate() -> Scores:
        return tuple(accuracy(model(data), data.y) for data in held_out)

    return best_epoch(model, Adam(model.parameters(), 0.01), epochs, losses, evaluate, every=2)


@cache
def zinc(root: Path, molecules: int | None = None) -> list[list[Data]]:
    """Return the three splits of ZINC-12k, of which the first has at most so many molecules."""
    splits = (ZINC(str(root / "ZINC"), True, split) for split in ("train", "val", "test"))
    return [list(map(encode, split[:molecules])) for split in splits]


def gine(wrap: Wrap, splits: Sequence[Sequence[Data]], epochs: int = 30) -> Scores:
    """Four residual ``GINEConv``s, with the L1 loss, AdamW and one cycle of the learning rate."""
    model = Residual(
        ATOM_TYPES, 64, 4, 1, "graph", lambda: wrap(gin_conv(64, BOND_TYPES), edge_dim=BOND_TYPES)
    )
    loader = DataLoader(splits[0], batch_size=32, shuffle=True)
    held_out = [Batch.from_data_list(split) for split in splits[1:]]
    optimizer = AdamW(model.parameters(), fused=True)
    schedule = OneCycleLR(optimizer, 0.002, epochs * len(loader))

    def losses() -> Iterator[Tensor]:
        for data in loader:
            yield l1_loss(model(data), data.y)
            schedule.step()

    def evaluate() -> Scores:
        return tuple(l1_loss(model(data), data.y).item() for data in held_out)

    return best_epoch(model, optimizer, epochs, losses, evaluate, min, every=3)


@cache
def regular_graphs(scale: float = 1, shift: float = 0) -> list[Data]:
    """Return 4-regular graphs, whose targets are each node's triangles, scaled and shifted."""
    graphs = [nx.random_regular_graph(4, 16, seed) for seed in range(360)]
    counts = (torch.tensor([[nx.triangles(graph, node)] for node in graph]) for graph in graphs)
    return [
        Data(torch.ones(16, 1), from_networkx(graph).edge_index, y=scale * y.float() + shift)
        for graph, y in zip(graphs, counts, strict=True)
    ]


def triangles(wrap: Wrap, graphs: Sequence[Data], epochs: int = 50) -> Scores:
    """The model and the loop of docs/start.md. The score is the MSE over the variance."""
    convs = (wrap(GINConv(MLP([width, 32, 32], norm=None))) for width in (1, 32))
    body, head = TwoLayers(*convs), Linear(32, 1)
    model, loader = ModuleList([body, head]), DataLoader(graphs[:160], batch_size=16, shuffle=True)
    held_out = Batch.from_data_list(graphs[160:260]), Batch.from_data_list(graphs[260:])

    def error(data: Batch) -> Tensor:
        return mse_loss(head(body(data.x, data.edge_index).relu()), data.y)

    def evaluate() -> Scores:
        return tuple((error(data) / data.y.var()).item() for data in held_out)

    optimizer = Adam(model.parameters(), 0.003)
    return best_epoch(model, optimizer, epochs, lambda: map(error, loader), evaluate, min)
