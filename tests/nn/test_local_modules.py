"""``KroneckerConv`` and the local ``KroneckerGNN`` see only what is near a node."""

from functools import partial

import networkx as nx
import pytest
import torch
from deep_twins import ask_for
from helpers import (
    OperationLog,
    apply,
    assert_same_values_and_gradients,
    awake,
    forget_batches,
    random_graph,
    randomise,
)
from subjects import DENSE, KINDS, build, construct, level_of, plain_graph, right_output, rows, run
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.utils import from_networkx, k_hop_subgraph

from pyg_univgnn import GraphTensor, set_limits
from pyg_univgnn._ops import equations
from pyg_univgnn._ops import support as support_op
from pyg_univgnn.nn import KroneckerConv, KroneckerGNN

LOCAL = [kind for kind in KINDS if kind not in DENSE]
local_kind = pytest.mark.parametrize("kind", LOCAL)
on_nodes = pytest.mark.parametrize("kind", ["local-conv", "local-3-node"])


def sparse_graph(n):
    """Many of its pairs are out of reach."""
    return random_graph(n).edge_subgraph(torch.arange(n))


def path(n):
    return torch.stack([torch.arange(n - 1), torch.arange(1, n)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("hops", [1, 2, 3])
@pytest.mark.parametrize("level", ["conv", "node", "graph", "edge", "pair"])
@pytest.mark.parametrize("node_channels", [0, 5])
def test_equals_its_twin(level, hops, dtype, node_channels):
    options = {"hops": hops, "edge_dim": 2, "act": "tanh"}
    if level == "conv":
        module = ask_for(KroneckerConv, 3, 2, pair_channels=node_channels or 16, **options)
    else:
        module = ask_for(
            KroneckerGNN, 3, 4, 2, 2, level=level, node_channels=node_channels, **options
        )
    graphs = [sparse_graph(n) for n in (12, 1, 7)]
    out = run(randomise(module, dtype), Batch.from_data_list(graphs))
    if dtype == torch.float32:
        assert_close(out, right_output(module.double(), graphs).float(), rtol=1e-4, atol=1e-4)
    else:
        expected = right_output(module, graphs)
        assert_same_values_and_gradients([out], [expected], list(module.parameters()))


@pytest.mark.parametrize("kind", [kind for kind in LOCAL if level_of(kind) in ("node", "edge")])
def test_alone_in_a_batch_and_in_a_union_with_no_batch(kind):
    module, graphs = build(kind, edge_dim=2), [sparse_graph(n) for n in (9, 1, 30, 4)]
    data, alone = Batch.from_data_list(graphs), torch.cat([run(module, g) for g in graphs])
    assert_close(run(module, data), alone, rtol=1e-12, atol=1e-12)
    assert_close(run(module, data, batch=None, batch_size=None), alone, rtol=1e-12, atol=1e-12)


def test_a_sampled_neighbourhood_gives_its_seed_the_whole_graphs_output():
    conv, graph = build("local-conv"), from_networkx(nx.watts_strogatz_graph(200, 4, 0.1, seed=0))
    x = torch.randn(200, 3, dtype=torch.float64)
    # Two nodes that are two hops from the seed may meet through a node that is three away.
    nodes, edge_index, seed, _ = k_hop_subgraph(7, 3, graph.edge_index, relabel_nodes=True)
    assert len(nodes) < 100
    assert_close(conv(x[nodes], edge_index)[seed], conv(x, graph.edge_index)[[7]])


@on_nodes
def test_weights_are_read_after_a_call_on_the_same_edges_without_them(kind):
    module, graph = build(kind, edge_dim=2), sparse_graph(6)
    plain = Data(graph.x, graph.edge_index, graph.edge_attr)
    for each in (plain, graph, plain):
        assert_close(run(module, each), right_output(module, [each]))


@on_nodes
@pytest.mark.parametrize("length", [3, 4, 5, 6])
def test_short_cycles_are_told_from_long_ones(kind, length):
    module = build(kind, 0)
    short, long, longer = (
        module(None, from_networkx(nx.cycle_graph(n)).edge_index)[0] for n in (length, 20, 30)
    )
    assert (short - long).norm() > 1e-4
    assert_close(long, longer)


@local_kind
def test_a_long_path_takes_linear_memory(kind):
    module, n = construct(kind), 5000
    with OperationLog() as log:
        out = module(torch.ones(n, 3), path(n))
        getattr(out, "values" if level_of(kind) == "pair" else "T").sum().backward()
    assert log.largest < max(500 * n, 2**21)


@local_kind
def test_a_hub_is_refused_with_its_degree_and_the_ways_out(kind):
    star = torch.stack([torch.zeros(50_000).long(), 1 + torch.arange(50_000)])
    message = r"50001 nodes.*degree of 50000.*lower hops.*max_degree.*NeighborLoader.*set_limits\("
    module = construct(kind)
    module.max_degree = None
    with OperationLog() as log, pytest.raises(ValueError, match=message):
        module(torch.ones(50_001, 3), star)
    assert log.largest <= 4 * 50_001


@local_kind
def test_layers_share_one_search(kind, monkeypatch):
    searches, search = [], support_op._build
    forget_batches(monkeypatch)
    monkeypatch.setattr(support_op, "_build", lambda *args: searches.append(1) or search(*args))
    graph = sparse_graph(9)
    for _ in range(3):
        rows(apply(build(kind), graph.x, graph.edge_index)).sum().backward()
    assert searches == [1]


def test_the_cost_needs_the_edges():
    with pytest.raises(ValueError, match=r"^edge_index is None"):
        KroneckerConv(3, 3).estimate_cost(10)


@pytest.mark.parametrize("hops", [0, -1, 1.5, "2"])
@pytest.mark.parametrize(
    "make", [KroneckerConv, lambda *args, hops: KroneckerGNN(*args, 1, hops=hops)]
)
def test_hops_is_a_positive_count(make, hops):
    with pytest.raises((TypeError, ValueError), match=r"^hops is"):
        make(3, 3, hops=hops)


def test_other_hops_that_reach_the_same_pairs():
    graph = plain_graph(3)
    for hops in (2, 3, 50):
        conv = randomise(ask_for(KroneckerConv, 3, 2, hops=hops, act="tanh"))
        with OperationLog() as log:
            out = run(conv, graph)
        assert log.largest <= 16 * max(30, 4 * hops - 1)  # A pair has 4 * hops - 1 counts of paths.
        assert_close(out, right_output(conv, [graph]))


def test_trained_edge_weights_do_not_store_pairs_times_wide_channels(monkeypatch):
    monkeypatch.setattr(equations, "ENTRIES", 1)
    conv, graph = build("local-conv", out_channels=400), plain_graph(30)
    graph.edge_index = torch.stack([torch.zeros(29).long(), torch.arange(1, 30)])
    graph.edge_weight = torch.rand(29, dtype=torch.float64, requires_grad=True)
    out = run(conv, graph)
    with OperationLog() as log:
        out.sum().backward(retain_graph=True)
    assert log.largest < 30 * 30 * 400 / 2
    assert_same_values_and_gradients([out], [right_output(conv, [graph])], [graph.edge_weight])


@pytest.mark.parametrize("shape", [(5, 3), (2, 5, 3)])
def test_the_size_of_gine_conv_must_be_that_of_x(shape):
    conv, x, edges = awake(KroneckerConv(3, 2)), torch.randn(shape), path(5)
    for size in (None, (5, 5), (None, 5)):
        assert_close(conv(x, edges, size=size), conv(x, edges))
    with pytest.raises(ValueError, match=r"size is \(5, 2\), expected x's 5 nodes"):
        conv(x, edges, size=(5, 2))


@pytest.mark.parametrize("kind", ["local-conv", "conv-2"])
def test_size_by_position_as_in_gin_and_gine(kind):
    graph, plain, with_edges = random_graph(5), build(kind), build(kind, edge_dim=2)
    x, edges = graph.x, graph.edge_index
    assert_close(plain(x, edges, (5, 5)), plain(x, edges))
    assert_close(
        with_edges(x, edges, graph.edge_attr, (None, 5)), with_edges(x, edges, graph.edge_attr)
    )
    assert len(build(kind, 0)(None, path(3), (7, 7))) == 7
    with pytest.raises(ValueError, match=r"^size is \(5, 2\).*bipartite"):
        plain(x, edges, (5, 2))


@pytest.mark.parametrize(
    "function",
    [KroneckerConv(0, 1), KroneckerGNN(0, 1, 1, hops=1), partial(GraphTensor.from_pyg, hops=1)],
)
def test_many_nodes_with_few_edges_and_no_features_are_not_priced_as_dense(function):
    with torch.no_grad(), set_limits(memory=2e9):
        out = function(None, torch.tensor([[0, 7], [199_999, 3]]))
    assert (len(out.batch) if isinstance(out, GraphTensor) else len(out)) == 200_000
