"""The deep models and their message-passing baselines, by name."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import BatchNorm1d, Linear, ModuleList
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GIN, MLP, GINEConv, global_add_pool

from benchmarks.experiments.deep.convs import gin_conv
from pyg_univgnn import GraphTensor
from pyg_univgnn.nn import IGN, PPGN, KroneckerConv, KroneckerGNN, WithPairs

NAMES = {
    "gin": "GIN",
    "ign": "IGN",
    "ppgn": "PPGN",
    "kronecker": "KroneckerGNN",
    "local": "KroneckerGNN, local",
    "gin-conv": "GIN(E)Conv",
    "wrapped-conv": "WithPairs",
    "kronecker-conv": "KroneckerConv",
}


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
        return self.head(_at_level(x, data, self.level))


class Residual(torch.nn.Module):
    """Blocks of a convolution, BatchNorm and ReLU."""

    def __init__(
        self,
        in_channels: int,
        width: int,
        num_layers: int,
        out_channels: int,
        level: str,
        make_conv: Callable[[], torch.nn.Module],
    ) -> None:
        super().__init__()
        self.level, self.embedding = level, Linear(in_channels, width)
        self.convs = ModuleList(make_conv() for _ in range(num_layers))
        self.norms = ModuleList(BatchNorm1d(width) for _ in range(num_layers))
        self.head = MLP([2 * width if level == "pair" else width, width, out_channels], norm=None)

    def forward(self, data: Batch) -> Tensor:
        x = self.embedding(data.x)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = x + norm(conv(x, data.edge_index, data.edge_attr)).relu()
        return self.head(_at_level(x, data, self.level))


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
    width = 2 * args.width if kind == "gin" or kind.endswith("conv") else args.width
    counts = sample.num_node_features, width, args.layers, out_channels
    options = {"level": level, "edge_dim": sample.num_edge_features or None}
    if kind == "gin":
        return Baseline(*counts, **options).to(args.device)
    if kind.endswith("conv"):
        make_conv = partial(_conv, kind, width, options["edge_dim"], args.hops)
        return Residual(*counts, level, make_conv).to(args.device)
    if kind in ("kronecker", "local"):
        options["walk_length"] = getattr(args, "walk_length", None)
        if frequency := getattr(args, "frequency", None):
            # A cosine magnifies faint differences only if it is applied to the products.
            options |= {"gated": False, "walk_length": 0, "act": lambda x: torch.cos(frequency * x)}
            options["readout"] = "sum"
        options |= {"order": args.order, "hops": args.hops if kind == "local" else None}
        options["max_degree"] = None  # Small dense graphs would lose all their far pairs to a cap.
    if kind == "kronecker":
        options["state_order"] = getattr(args, "state_order", 2)
    model = {"ign": IGN, "ppgn": PPGN}.get(kind, KroneckerGNN)(*counts, **options)
    return Deep(model).to(args.device)


def _conv(kind: str, width: int, edge_dim: int | None, hops: int) -> torch.nn.Module:
    options = {"hops": hops, "max_degree": None, "edge_dim": edge_dim}
    if kind == "kronecker-conv":
        return KroneckerConv(width, width, **options)
    conv = gin_conv(width, edge_dim)
    return WithPairs(conv, **options) if kind == "wrapped-conv" else conv


def _at_level(x: Tensor, data: Batch, level: str) -> Tensor:
    if level == "pair":
        first, second = x[data.pair_index]
        return torch.cat([first * second, first + second], dim=1)
    return global_add_pool(x, data.batch, data.num_graphs) if level == "graph" else x
