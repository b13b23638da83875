"""Each model as a function of a batch. The baselines have twice our channels, at the nodes."""

import argparse

import torch
from torch import Tensor
from torch.nn import BatchNorm1d, Identity, Linear, Module, ModuleList
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GCN, MLP, global_add_pool, global_mean_pool

from benchmarks.defaults.tasks import Task
from benchmarks.experiments.deep.convs import gin_conv
from benchmarks.experiments.deep.networks import Deep
from pyg_univgnn.nn import KroneckerGNN

OURS = "KroneckerGNN"


class Baseline(Module):
    """Reads the same one-hot features as our model."""

    def __init__(self, task: Task, sample: Data) -> None:
        super().__init__()
        self.nodes, self.edges = task.categories or (Identity(), Identity())
        self.in_channels = self.nodes(sample.x).size(1)
        self.edge_dim = None if sample.edge_attr is None else self.edges(sample.edge_attr).size(1)


class GINE(Baseline):
    """Residual ``GINEConv``s with ``BatchNorm``. An MLP reads a node, or a graph's sum and mean."""

    def __init__(self, task: Task, sample: Data, width: int, layers: int, outputs: int) -> None:
        super().__init__(task, sample)
        self.embedding, self.pools = Linear(self.in_channels, width), task.level == "graph"
        self.convs = ModuleList(gin_conv(width, self.edge_dim) for _ in range(layers))
        self.norms = ModuleList(BatchNorm1d(width) for _ in range(layers))
        self.head = MLP([2 * width if self.pools else width, width, outputs], norm=None)

    def forward(self, data: Batch) -> Tensor:
        x, edge_attr = self.embedding(self.nodes(data.x)), self.edges(data.edge_attr)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = x + norm(conv(x, data.edge_index, edge_attr)).relu()
        if self.pools:
            x = torch.cat([global_add_pool(x, data.batch) / 16, global_mean_pool(x, data.batch)], 1)
        return self.head(x)


class TwoGCNConvs(Baseline):
    def __init__(self, task: Task, sample: Data, width: int, outputs: int) -> None:
        super().__init__(task, sample)
        self.gcn = GCN(self.in_channels, width, 2, outputs)

    def forward(self, data: Batch) -> Tensor:
        return self.gcn(data.x, data.edge_index)


def build(name: str, task: Task, sample: Data, outputs: int, args: argparse.Namespace) -> Module:
    if name == "GINE":
        return GINE(task, sample, 2 * args.width, args.layers, outputs)
    if name == "GCN":
        return TwoGCNConvs(task, sample, 2 * args.width, outputs)
    nodes, edges = task.categories or (sample.num_node_features, None)
    options = {"edge_dim": edges, "hops": args.hops, "level": task.level}
    return Deep(KroneckerGNN(nodes, args.width, args.layers, outputs, **options))
