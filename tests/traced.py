"""What the tests of torch's tracers share."""

from functools import partial

import pytest
import torch
from helpers import awake, random_batch
from torch_geometric.nn import GINEConv

from pyg_univgnn import GraphTensor, cat, einsum, graph_norm, max_readout, pair_distances
from pyg_univgnn._batch.tracing import OLDEST_COMPILER
from pyg_univgnn.nn import (
    IGN,
    PPGN,
    EquivariantLinear,
    KroneckerBlock,
    KroneckerConv,
    KroneckerGNN,
    KroneckerLayer,
    UniversalConv,
    UniversalGNN,
    WithPairs,
)

needs_compiler = pytest.mark.skipif(torch.__version__ < OLDEST_COMPILER, reason="needs a new torch")
# Torch's tracers warn about their own internals.
quiet = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning:torch",
    "ignore::FutureWarning:torch",
    "ignore::FutureWarning:copyreg",
    "ignore:The .grad attribute",
)


class UsersOwn(torch.nn.Module):
    """All the public operators, and the layers on ``GraphTensor``."""

    def __init__(self):
        super().__init__()
        self.linear, self.block = EquivariantLinear(6, 4, aggr="max"), KroneckerBlock(4)
        self.layer = KroneckerLayer(8, 2, 4, orders=(2, 1), out_order=2)

    def forward(self, x, edge_index, edge_attr, batch):
        pairs = self.block(self.linear(GraphTensor.from_pyg(x, edge_index, edge_attr, batch)))
        triples = einsum("ij,k->ijk", pairs, GraphTensor.from_set(x[:, :1], batch)) / 2
        walks = graph_norm(einsum("ikj,kl->ij", triples.apply(torch.sin), pairs, aggr="mean"))
        pairs = self.layer(cat([-pairs * walks, 1 - walks + einsum("->ii", einsum("ij->", pairs))]))
        marks = GraphTensor.from_sparse(edge_index, edge_attr[:, 0], batch)
        nodes = max_readout(pairs + marks, 1).values
        return torch.cat([pairs.at(edge_index).flatten(), nodes.flatten()])


class UsersLocal(torch.nn.Module):
    """The drop-ins, and the public operators on local pairs."""

    def __init__(self):
        super().__init__()
        self.conv, self.block = awake(KroneckerConv(3, 3, edge_dim=2)), KroneckerBlock(6)
        self.wrapped = awake(WithPairs(GINEConv(torch.nn.Linear(3, 3), edge_dim=2), edge_dim=2))

    def forward(self, x, edge_index, edge_attr, batch):
        x = self.conv(x, edge_index, edge_attr, edge_weight=edge_attr[:, 0].sigmoid())
        x = self.wrapped(x, edge_index, edge_attr).tanh()
        pairs = self.block(GraphTensor.from_pyg(x, edge_index, edge_attr, batch, hops=2))
        pairs = pairs - einsum("ik,jk->ij", pairs, pairs, aggr="mean").apply(torch.sin)
        return torch.cat([pairs.at(edge_index).flatten(), einsum("ij->", pairs).values.flatten()])


class Links(torch.nn.Module):
    def __init__(self):
        super().__init__()
        options = {"level": "link", "edge_dim": 2, "hops": 2, "node_channels": 6}
        self.gnn = KroneckerGNN(3, 4, 1, 2, **options).eval()  # It is asked for its own edges.

    def forward(self, x, edge_index, edge_attr, batch):
        return self.gnn(x, edge_index, None, edge_attr, batch, edge_label_index=edge_index.flip(0))


class Molecules(torch.nn.Module):
    """A dense model on distances and walks, and a local one that reads its first state."""

    def __init__(self):
        super().__init__()
        options = {"gated": True, "walk_length": 3, "edge_dim": 2, "act": "silu"}
        self.dense = KroneckerGNN(3, 4, 2, 1, pair_dim=1, norm="pair", jk="cat", **options)
        options |= {"level": "graph", "readout": ["sum", "mean"], "ckpt_grad": True}
        options |= {"hops": 1, "node_channels": 0, "norm": "layer"}
        self.local = KroneckerGNN(1, 4, 1, 2, pair_dim=4, **options)

    def forward(self, x, edge_index, edge_attr, batch):
        given, apart = (edge_index, None, edge_attr, batch), pair_distances(x, batch)
        nodes, states = self.dense(x, *given, pair_attr=apart, return_states=True)
        return self.local(nodes, *given, pair_attr=states[0].pairs, pair_weight=1 / (1 + apart))


MODULES = {
    "conv": partial(UniversalConv, 3, 4, order=3, edge_dim=2),
    "universal": partial(UniversalGNN, 3, 4, 2, order=3, level="graph", edge_dim=2),
    "kronecker": partial(KroneckerGNN, 3, 16, 2, 2, order=4, level="graph", edge_dim=2),
    "ppgn": partial(PPGN, 3, 4, 2, 2, edge_dim=2),
    "ign": partial(IGN, 3, 4, 2, 2, level="edge", edge_dim=2, mlp_channels=(8,)),
    "gelu": partial(UniversalConv, 3, 2, 2, edge_dim=2, act="gelu"),
    "pairs": partial(
        UniversalGNN, 3, (2, 2), 2, order=(2, 3), level="pair", edge_dim=2, aggr="min", act="cos"
    ),
    "own": UsersOwn,
    "local": partial(KroneckerGNN, 3, 4, 1, 2, level="graph", edge_dim=2, hops=2, node_channels=6),
    "own-local": UsersLocal,
    "links": Links,
    "molecules": Molecules,
}
every_module = pytest.mark.parametrize("name", MODULES)


def arguments(sizes, dtype=torch.float32):
    data = random_batch(sizes)
    features = {name: data[name].to(dtype) for name in ("x", "edge_attr")}
    return features | {"edge_index": data.edge_index, "batch": data.batch}


def values(out):
    return torch.cat([g.flatten() for g in out.to_list()]) if isinstance(out, GraphTensor) else out


def step(module, given):
    out = values(module(**given))
    return [out, *torch.autograd.grad(out.square().mean(), list(module.parameters()))]


def assert_same(actual, expected, tolerance=1e-4):
    """To a share of the largest entry of each tensor."""
    for one, other in zip(actual, expected, strict=True):
        scale = max(other.abs().max().item(), 1e-3) if other.numel() else 0
        torch.testing.assert_close(one, other, rtol=0, atol=tolerance * scale)
