"""Every module on PyG's arguments, and its right output, from the slow twins."""

from functools import partial

import pytest
import torch
import twins
from deep_twins import activation, ask_for, twin_of
from helpers import call, randomise
from torch_geometric.data import Data

from pyg_univgnn import GraphTensor
from pyg_univgnn.nn import IGN, PPGN, KroneckerConv, KroneckerGNN, UniversalConv, UniversalGNN

NODE_LEVEL = ["conv-2", "conv-3", "node", "deep-3-node", "local-conv", "local-3-node"]
DEEP = ["deep-4-graph", "deep-3-edge", "deep-4-pair", "triples-node", "ign-graph", "ppgn-graph"]
LOCAL = ["local-4-graph", "local-3-edge", "local-3-pair", "wide-3-graph", "local-all-graph"]
KINDS = [*NODE_LEVEL, "graph", "edge", "pair", *DEEP, *LOCAL]
DENSE = [kind for kind in KINDS if not kind.startswith("local")]
SHALLOW_TWINS = {UniversalConv: twins.universal_conv, UniversalGNN: twins.universal_gnn}
HAVE_TWINS = UniversalConv, UniversalGNN, KroneckerConv, KroneckerGNN, IGN, PPGN

dense_kind = pytest.mark.parametrize("kind", DENSE)
every_kind = pytest.mark.parametrize("kind", KINDS)
node_level = pytest.mark.parametrize("kind", NODE_LEVEL)


def level_of(kind):
    return "node" if "conv" in kind else kind.split("-")[-1]


def construct(kind, in_channels=3, out_channels=3, edge_dim=None, width=4, **more):
    options, (family, *_) = {"edge_dim": edge_dim, "act": "tanh", **more}, kind.split("-")
    if kind == "local-conv":
        return ask_for(KroneckerConv, in_channels, out_channels, pair_channels=width, **options)
    if kind == "local-all-graph":
        options |= {"level": "graph", "hops": 2, "node_channels": 0, "walk_length": 3}
        options |= {"gated": True, "jk": "cat", "readout": ["sum", "mean"], "ckpt_grad": True}
        return ask_for(KroneckerGNN, in_channels, width, 2, out_channels, **options)
    if family == "triples":
        options |= {"order": 4, "state_order": 3, "level": level_of(kind)}
        return ask_for(KroneckerGNN, in_channels, width, 2, out_channels, **options)
    if family in ("deep", "local", "wide"):
        options |= {"order": int(kind.split("-")[1]), "level": level_of(kind)}
        options |= {"hops": 2} if family == "local" else {}
        options |= {} if family == "deep" else {"node_channels": width + 2}
        return ask_for(KroneckerGNN, in_channels, width, 2, out_channels, **options)
    if model := {"ign": IGN, "ppgn": PPGN}.get(family):
        return ask_for(
            model, in_channels, width, 2, out_channels, level=level_of(kind), edge_dim=edge_dim
        )
    if family == "conv":
        return ask_for(
            UniversalConv, in_channels, out_channels, width, order=int(kind[-1]), **options
        )
    return ask_for(UniversalGNN, in_channels, width, out_channels, order=3, level=kind, **options)


def build(kind, *args, **kwargs):
    return randomise(construct(kind, *args, **kwargs))


def rows(out):
    """An output as a matrix, with pairs in row-major order."""
    if isinstance(out, GraphTensor):
        return torch.cat([graph.flatten(0, 1) for graph in out.to_list()])
    return out


def run(module, data, **overrides):
    return rows(call(module, data, **overrides))


def right_output(module, graphs):
    """Returns the twin's output, one graph at a time, for a module that ``ask_for`` built."""
    if type(module) in SHALLOW_TWINS:
        act = activation(module.asked_for[1]["act"])
        twin = partial(SHALLOW_TWINS[type(module)], module, act=act)
    else:
        twin = twin_of(module)
    return torch.cat([torch.atleast_2d(twin(_complete(graph))).flatten(0, -2) for graph in graphs])


def _complete(graph):
    n, edges = graph.num_nodes, graph.edge_index.size(1)
    defaults = {"x": (n, 0), "edge_weight": (edges,), "edge_attr": (edges, 0)}
    features = {
        name: graph.get(name, torch.ones(shape, dtype=torch.float64))
        for name, shape in defaults.items()
    }
    features["is_weighted"] = graph.edge_weight is not None
    features["pair_weight"] = graph.get("pair_weight", 1)
    return Data(edge_index=graph.edge_index, pair_attr=graph.get("pair_attr"), **features)


def plain_graph(n, channels=3):
    """A directed ring with one chord, so connected, and with no weights or edge features."""
    ring = torch.stack([torch.arange(n), torch.arange(n).roll(-1)])
    edge_index = torch.cat([ring, torch.tensor([[0], [2]])], dim=1)
    return Data(x=torch.randn(n, channels, dtype=torch.float64), edge_index=edge_index)


class OneByOne(torch.nn.Module):
    """Stands in for a module inside a container, and gives the right output of each graph."""

    def __init__(self, module, sizes):
        super().__init__()
        self.module, self.batch = module, torch.repeat_interleave(torch.tensor(sizes))

    def forward(self, x, edge_index, edge_weight=None, edge_attr=None):
        whole = Data(x=x, edge_index=edge_index, edge_weight=edge_weight, edge_attr=edge_attr)
        graphs = [whole.subgraph(self.batch == graph) for graph in self.batch.unique()]
        return right_output(self.module, graphs)
