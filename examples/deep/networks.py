"""The deep models and their message-passing baseline, by name."""

import argparse

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GIN, MLP, GINEConv, global_add_pool

from pyg_univgnn import GraphTensor
from pyg_univgnn.nn import IGN, PPGN, KroneckerGNN

NAMES = {"gin": "GIN", "ign": "IGN", "ppgn": "PPGN", "kronecker": "KroneckerGNN"}


class GINE(GIN):
    supports_edge_attr = True

    def init_conv(self, in_channels: int, out_channels: int, edge_dim: int) -> GINEConv:
        return GINEConv(super().init_conv(in_channels, out_channels).nn, edge_dim=edge_dim)


class Baseline(torch.nn.Module):
    """PyG's GIN, with GINEConv if edges have features, and an MLP on each graph, node or pair."""

    def __init__(
        self,
        in_channels: int,
        width: int,
        num_layers: int,
        out_channels: int,
        level: str,
        edge_dim: int | None,
    ) -> None:
        super().__init__()
        self.level = level
        model, options = (GINE, {"edge_dim": edge_dim}) if edge_dim else (GIN, {})
        self.gnn = model(in_channels, width, num_layers, norm="batch_norm", jk="cat", **options)
        read = 2 * width if level == "pair" else width
        self.head = MLP([read, width, out_channels], norm=None)

    def forward(self, data: Batch) -> Tensor:
        x = self.gnn(data.x, data.edge_index, edge_attr=data.edge_attr)
        if self.level == "pair":
            first, second = x[data.pair_index]
            x = torch.cat([first * second, first + second], dim=1)
        elif self.level == "graph":
            x = global_add_pool(x, data.batch, data.num_graphs)
        return self.head(x)


class Deep(torch.nn.Module):
    """One of this package's models. Pairs are read at ``data.pair_index``."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, data: Batch) -> Tensor:
        out = self.model(data.x, data.edge_index, None, data.edge_attr, data.batch, data.num_graphs)
        return out.at(data.pair_index) if isinstance(out, GraphTensor) else out


def build(
    kind: str, sample: Data, out_channels: int, level: str, args: argparse.Namespace
) -> torch.nn.Module:
    """A function of a batch of graphs like ``sample``."""
    torch.manual_seed(args.seed)
    width = 2 * args.width if kind == "gin" else args.width
    counts = sample.num_node_features, width, args.layers, out_channels
    options = {"level": level, "edge_dim": sample.num_edge_features or None}
    if kind == "gin":
        return Baseline(*counts, **options).to(args.device)
    if kind == "kronecker":
        options["order"] = args.order
    model = {"ign": IGN, "ppgn": PPGN, "kronecker": KroneckerGNN}[kind](*counts, **options)
    return Deep(model).to(args.device)
