"""A width of -1 is taken from the first input or from saved weights, as in PyG's layers."""

import pickle
from copy import deepcopy

import pytest
import torch
from helpers import random_batch, random_graph
from subjects import build, construct, right_output, run
from torch.testing import assert_close

from pyg_univgnn import GraphTensor
from pyg_univgnn.nn import (
    EquivariantLinear,
    KroneckerLayer,
    UniversalConv,
    UniversalGNN,
    UniversalLayer,
)

kinds = pytest.mark.parametrize(
    "kind", ["conv-3", "graph", "deep-3-node", "ign-graph", "ppgn-graph"]
)
lazy_widths = pytest.mark.parametrize(("in_channels", "edge_dim"), [(-1, 2), (3, -1), (-1, -1)])


def shapes(module):
    return {name: weight.shape for name, weight in module.state_dict().items()}


@kinds
@lazy_widths
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("copy", [lambda m: m, deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_the_first_call_settles_the_widths(kind, in_channels, edge_dim, mode, copy):
    original, graph = construct(kind, in_channels, edge_dim=edge_dim), random_graph(4)
    module = copy(original).double()
    module.reset_parameters()
    module.load_state_dict(module.state_dict())
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    with mode():
        out = run(module, graph)
    assert_close(out, right_output(module, [graph]))
    assert shapes(module) == shapes(construct(kind, edge_dim=2))
    assert module is original or -1 in (original.in_channels, original.edge_dim)

    before = deepcopy(list(module.parameters()))
    run(module, graph).sum().backward()
    optimizer.step()
    assert not any(map(torch.equal, before, module.parameters()))
    with pytest.raises(ValueError, match="in_channels=5"):
        run(module, random_graph(4, channels=5))


@kinds
@lazy_widths
def test_saved_weights_settle_the_widths(kind, in_channels, edge_dim):
    trained, data = build(kind, edge_dim=2), random_batch([4, 2])
    lazy = torch.nn.ModuleList([construct(kind, in_channels, edge_dim=edge_dim).double()])
    lazy.load_state_dict(torch.nn.ModuleList([trained]).state_dict())
    with pytest.raises(ValueError, match=r"^x "):
        run(lazy[0], random_batch([4], channels=5))
    assert torch.equal(run(lazy[0], data), run(trained, data))


@kinds
def test_no_features_at_all(kind):
    lazy, loaded, trained = construct(kind, -1).double(), construct(kind, -1), build(kind, 0)
    edge_index = torch.tensor([[0, 1], [1, 2]])
    lazy(None, edge_index)
    assert shapes(lazy) == shapes(trained)
    loaded.double().load_state_dict(trained.state_dict())
    assert torch.equal(loaded(None, edge_index), trained(None, edge_index))


@kinds
def test_edge_dim_is_settled_only_by_edges_that_show_it(kind):
    lazy, x = construct(kind, edge_dim=-1), torch.ones(2, 3)
    with pytest.raises(ValueError, match="no edges to take it from"):
        lazy(x, torch.tensor([]), edge_attr=torch.tensor([]))
    lazy(x, torch.ones(2, 2, 1).to_sparse(2))
    assert lazy.edge_dim == 1


@kinds
def test_lazy_weights_are_drawn_like_the_others(kind):
    lazy, eager = construct(kind, -1, 64, -1, width=256), construct(kind, 64, 64, 32, width=256)
    run(lazy, random_graph(2, channels=64, edge_dim=32))
    spreads = [[weight.std() for weight in module.parameters()] for module in (lazy, eager)]
    assert_close(*spreads, rtol=0.15, atol=0)


@pytest.mark.parametrize(
    "layer",
    [
        lambda c: EquivariantLinear(c, 2),
        lambda c: UniversalLayer(c, (2, 3), 2, order=(2, 3)),
        lambda c: KroneckerLayer(c, 3, 2),
    ],
)
def test_layers_on_graph_tensors(layer):
    lazy, eager, loaded = layer(-1), layer(5), layer(-1)
    with pytest.raises(ValueError, match="in_channels is still -1"):
        lazy.estimate_cost(3)
    x = GraphTensor.from_list([torch.randn(3, 3, 5)])
    out = lazy(x).values
    for module in (eager, loaded):
        module.load_state_dict(lazy.state_dict())
        assert module.in_channels == 5
        assert torch.equal(module(x).values, out)


def test_repr():
    assert repr(UniversalConv(-1, 8, order=3)) == "UniversalConv(-1, 8, order=3)"
    assert repr(UniversalGNN(4, 8, 2)) == "UniversalGNN(4, 8, 2)"
