"""The deep models equal their definitions, and each separates what its theory says."""

from collections import Counter
from itertools import product

import networkx as nx
import pytest
import torch
from deep_twins import ask_for
from helpers import (
    assert_quadratic_memory,
    assert_same_values_and_gradients,
    random_batch,
    random_graph,
    randomise,
)
from subjects import build, right_output, run
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.utils import from_networkx

from pyg_univgnn._kernels.numba import cliques, rowwise, scores
from pyg_univgnn._kernels.numba import product as products
from pyg_univgnn._kernels.reference import tiles
from pyg_univgnn.nn import IGN, PPGN, KroneckerConv, KroneckerGNN

LEVELS = ["graph", "node", "edge", "pair"]
every_model = pytest.mark.parametrize("model", [KroneckerGNN, IGN, PPGN])


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("family", ["deep-3", "deep-4", "ign", "ppgn"])
def test_equals_its_twin(family, level):
    model = build(f"{family}-{level}", edge_dim=2)
    graphs = [random_graph(n) for n in (5, 0, 1, 3, 5, 2)]
    out = run(model, Batch.from_data_list(graphs))
    assert_same_values_and_gradients([out], [right_output(model, graphs)], list(model.parameters()))


@pytest.mark.parametrize(
    ("module_class", "counts", "options"),
    [
        (KroneckerGNN, (3, 4, 2), {}),
        (KroneckerGNN, (3, 36, 1), {"hops": 1}),
        (KroneckerConv, (3, 2), {}),
        (IGN, (3, 4, 1), {}),
        (IGN, (3, 4, 3), {"mlp_channels": (5,)}),
        (PPGN, (3, 4, 3), {}),
    ],
)
def test_the_defaults_are_the_documented_ones(module_class, counts, options):
    module = randomise(ask_for(module_class, *counts, edge_dim=2, **options))
    graphs = [random_graph(n).edge_subgraph(torch.arange(n)) for n in (9, 3)]
    out = run(module, Batch.from_data_list(graphs))
    assert_close(out, right_output(module, graphs))
    assert out.shape == (12, counts[1])


@pytest.mark.parametrize("order", [3, 4])
def test_the_compiled_loops_equal_the_twin(order, monkeypatch):
    def unfused(values):
        return values.tanh()

    monkeypatch.setattr(rowwise, "MAX_GRAPH_ENTRIES", 0)  # Or the fused loop would take the norms.
    ran = Counter()
    loops = {"triangles": products, "cliques": cliques, "clique_gradients": cliques}
    for name, module in (loops | {"forward": scores, "backward": scores}).items():
        loop = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, n=name, f=loop: ran.update([n]) or f(*a))
    model = ask_for(KroneckerGNN, 3, 64, 2, 2, order=order, edge_dim=2, act=unfused)
    graphs = [random_graph(n) for n in (7, 0, 1, 4)]
    out = run(model, Batch.from_data_list(graphs))
    actual = [out, *torch.autograd.grad(out.square().sum(), list(model.parameters()))]
    # In each of two blocks: each product and its gradients, and a norm for each order from 2.
    norms = 2 * (order - 1)
    of_cliques = dict.fromkeys(["cliques", "clique_gradients"], 2 * (order - 3))
    # The walks and the hop counts take three more products each.
    assert ran == Counter(triangles=12, forward=norms, backward=norms, **of_cliques)
    out = right_output(model.double(), graphs)
    expected = [out, *torch.autograd.grad(out.square().sum(), list(model.parameters()))]
    assert_close(actual, expected, rtol=1e-3, atol=1e-4, check_dtype=False)


def on_torus(*steps):
    graph = nx.Graph()
    for (row, column), (down, right) in product(product(range(4), repeat=2), steps):
        graph.add_edge((row, column), ((row + down) % 4, (column + right) % 4))
    return graph


PAIRS = {
    "degrees differ": (nx.path_graph(6), nx.star_graph(5)),
    "regular": (nx.cycle_graph(6), nx.disjoint_union(nx.cycle_graph(3), nx.cycle_graph(3))),
    # Shrikhande's graph, and the rook's graph.
    "strongly regular": (
        on_torus((0, 1), (1, 0), (1, 1)),
        on_torus((0, 1), (0, 2), (1, 0), (2, 0)),
    ),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("model", "options", "separated"),
    [(IGN, {}, 1), (PPGN, {}, 2), (KroneckerGNN, {}, 2), (KroneckerGNN, {"order": 4}, 3)],
)
def test_each_model_separates_up_to_its_own_pair(model, options, separated, seed):
    torch.manual_seed(seed)
    model = model(1, 16, 3, level="graph", **options).double()
    for place, pair in enumerate(PAIRS.values()):
        graphs = [Data(torch.ones(len(g), 1), from_networkx(g).edge_index) for g in pair]
        first, second = run(model, Batch.from_data_list(graphs))
        gap = (first - second).norm() / first.norm()
        assert gap > 1e-6 if place < separated else gap < 1e-11


def test_order_4_holds_every_model_of_order_3():
    lower, higher = (build(f"deep-{order}-node", edge_dim=2) for order in (3, 4))
    data = random_batch([5, 3])
    assert not higher.load_state_dict(lower.state_dict(), strict=False).unexpected_keys
    assert not torch.allclose(run(higher, data), run(lower, data))
    for block in higher.blocks:
        block.lin_products["4"].weight.data.zero_()
    assert_close(run(higher, data), run(lower, data))


@pytest.mark.parametrize("order", [3, 4])
def test_memory_is_quadratic(order, monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE_ENTRIES", 100)
    model = randomise(KroneckerGNN(3, 4, 2, order=order, edge_dim=2))
    assert_quadratic_memory(lambda n: run(model, random_graph(n)), 10)


@pytest.mark.parametrize("n", [1, 10, 150])
@pytest.mark.parametrize("order", [3, 4])
def test_untrained_outputs_are_of_order_one_at_any_size_and_depth(order, n):
    out = run(KroneckerGNN(3, 16, 8, order=order, edge_dim=2), random_graph(n))
    assert 0.03 < out.std() < 3


SYMMETRIC = {
    "complete": nx.complete_graph(40),
    "edgeless": nx.empty_graph(20),
    "matching": nx.disjoint_union_all([nx.path_graph(2)] * 10),
    "cycle": nx.cycle_graph(30),
    "bipartite": nx.complete_bipartite_graph(10, 10),
}


@pytest.mark.parametrize("name", SYMMETRIC)
@pytest.mark.parametrize("order", [3, 4])
def test_rounding_is_not_magnified_on_symmetric_graphs(order, name):
    graph, results = SYMMETRIC[name], []
    model, edge_index = KroneckerGNN(0, 32, 6, order=order), from_networkx(graph).edge_index
    for dtype in (torch.float32, torch.float64):
        out = model.to(dtype)(None, edge_index, batch=torch.zeros(len(graph), dtype=torch.long))
        gradients = torch.autograd.grad(out.square().sum(), list(model.parameters()))
        results.append([out, torch.cat([each.flatten() for each in gradients])])
    for single, double in zip(*results, strict=True):
        assert (single - double).norm() < 1e-3 * double.norm()


def test_dropout_acts_in_training_alone():
    plain, dropping = (KroneckerGNN(3, 8, 2, edge_dim=2, dropout=p) for p in (0, 0.5))
    dropping.load_state_dict(plain.state_dict())
    data = random_batch([5, 3])
    assert not torch.allclose(run(dropping, data), run(dropping, data))
    assert_close(run(dropping.eval(), data), run(plain, data))


@pytest.mark.parametrize("act", [torch.nn.ReLU(inplace=True), "prelu", "cos"])
def test_any_activation_trains(act):
    model = KroneckerGNN(3, 8, 2, edge_dim=2, act=act)
    run(model, random_batch([5, 3])).sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters())


@every_model
def test_the_output_is_as_wide_as_the_layers_by_default(model):
    assert run(model(3, 5, 1, edge_dim=2), random_graph(4)).shape == (4, 5)


@every_model
@pytest.mark.parametrize(
    ("name", "value"),
    [("hidden_channels", 0), ("num_layers", 0), ("out_channels", -1), ("level", "links")],
)
def test_bad_counts_are_named(model, name, value):
    with pytest.raises(ValueError, match=f"^{name} is"):
        model(**{"in_channels": 1, "hidden_channels": 4, "num_layers": 2, name: value})


@pytest.mark.parametrize(
    ("name", "value"), [("order", 2), ("order", 5), ("dropout", 1.5), ("act", "none such")]
)
def test_bad_options_are_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} is"):
        KroneckerGNN(1, 4, 2, **{name: value})


def test_repr():
    assert repr(KroneckerGNN(-1, 8, 2)) == "KroneckerGNN(-1, 8, 2, 8)"
    assert repr(PPGN(4, 8, 2, 1, level="graph")) == "PPGN(4, 8, 2, 1, level='graph')"
