"""Samples from PyG's ``NeighborLoader``, and its ``SparseTensor``. See ``make test-sampling``."""

import re
import sys

import pytest
import sampled_graph
import torch
from torch.nn import ModuleList
from torch.testing import assert_close
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GCNConv, GraphSAGE, PANConv, RGCNConv, SAGEConv, to_hetero
from torch_geometric.transforms import ToSparseTensor, ToUndirected
from torch_geometric.typing import WITH_TORCH_SPARSE, SparseTensor
from torch_geometric.utils import to_undirected
from wrapped import SPARSE_WARNINGS, Stack, assert_differs, some_edges, trained, wrap

from pyg_univgnn.nn import KroneckerConv, WithPairs

pytestmark = pytest.mark.filterwarnings(
    SPARSE_WARNINGS, "ignore:Using 'NeighborSampler' without a 'pyg-lib'"
)
needs_sampler = pytest.mark.skipif(not WITH_TORCH_SPARSE, reason="needs torch-sparse")


def honeycomb(side=16):
    """Rings of six on a torus, with some chords, whose ends have four neighbours."""
    grid = torch.arange(side * side).view(side, side)
    is_even = (grid // side + grid) % 2 == 0
    chords = torch.rand(side, side) < 0.08
    parts = [
        (grid.flatten(), grid.roll(1, 1).flatten()),
        (grid[is_even], grid.roll(1, 0)[is_even]),
        (grid[chords], grid.roll(2, 1)[chords]),
    ]
    edge_index = to_undirected(torch.cat([torch.stack(part) for part in parts], dim=1))
    return Data(x=torch.randn(side * side, 4, dtype=torch.float64), edge_index=edge_index)


def enough_hops(hops, num_layers):
    """The last layer's cycles reach furthest, and one more hop shows which nodes are hubs."""
    return (num_layers - 1) * hops + 3 * hops // 2 + 1


def outputs_of_seeds(model, graph, hops, seeds, **options):
    loader = NeighborLoader(graph, [-1] * hops, seeds, **options)
    edges = "adj_t" if "adj_t" in graph else "edge_index"
    return torch.cat([model(each.x, each[edges])[: each.batch_size] for each in loader])


@needs_sampler
@pytest.mark.parametrize("kind", ["bidirectional", "induced"])
@pytest.mark.parametrize(("hops", "num_layers"), [(1, 2), (2, 1), (2, 2)])
def test_enough_hops_give_the_seeds_their_outputs_on_the_whole_graph(hops, num_layers, kind):
    graph, seeds = honeycomb(), torch.arange(0, 256, 4)
    convs = [wrap(SAGEConv(4, 4), hops=hops, max_degree=3) for _ in range(num_layers)]
    model, depth = Stack(*convs).double(), enough_hops(hops, num_layers)
    whole = model(graph.x, graph.edge_index)[seeds]
    assert_close(outputs_of_seeds(model, graph, depth, seeds, subgraph_type=kind), whole)
    if kind == "bidirectional":
        fewer = outputs_of_seeds(model, graph, depth - 1, seeds, subgraph_type=kind)
        assert (fewer - whole).abs().max() > 1e-5


@needs_sampler
@pytest.mark.parametrize("form", ["edge_index", "adj_t"])
def test_directed_samples_of_an_undirected_graph_need_no_more_hops(form):
    graph, seeds = honeycomb(), torch.arange(0, 256, 4)
    model = Stack(trained(KroneckerConv(4, 4, max_degree=3)), wrap(SAGEConv(4, 4))).double()
    whole = model(graph.x, graph.edge_index)[seeds]
    graph = ToSparseTensor()(graph) if form == "adj_t" else graph
    assert_close(outputs_of_seeds(model, graph, enough_hops(2, 2), seeds), whole)


@needs_sampler
@pytest.mark.parametrize("kind", ["directional", "bidirectional", "induced"])
def test_each_kind_of_sample_trains_the_pairs(kind):
    """The features are constant, so only the pairs can tell the classes apart."""
    graph = sampled_graph.rings_and_hubs(480)
    graph.x = graph.x.expand(-1, 8)
    model = Stack(WithPairs(SAGEConv(8, 8)), SAGEConv(8, 1))
    loader = NeighborLoader(graph, [4, 4, 4], batch_size=16, shuffle=True, subgraph_type=kind)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.02), []
    for sample in (sample for _ in range(4) for sample in loader):
        scores = model(sample.x, sample.edge_index)[:16, 0]
        losses.append((scores - (2 * sample.y[:16] - 1)).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert sum(losses[-30:]) / 30 < 0.6  # A guess has 1.


@needs_sampler
@pytest.mark.parametrize("form", ["edge_index", "adj_t"])
def test_samples_of_a_heterogeneous_graph(form):
    graph, users = HeteroData(), torch.arange(60)
    graph["user"].x, graph["item"].x = torch.randn(60, 4), torch.randn(60, 6)
    items = torch.cat([users, (users + 1) % 60, (users + 2) % 60])
    graph["user", "rates", "item"].edge_index = torch.stack([users.repeat(3), items])
    graph["user", "knows", "user"].edge_index = torch.stack([users, users.roll(1)])
    graph = ToUndirected()(graph)
    model = to_hetero(
        Stack(*(WithPairs(SAGEConv((-1, -1), 8)) for _ in range(2))), graph.metadata()
    )
    model(graph.x_dict, graph.edge_index_dict)
    whole = trained(model)(graph.x_dict, graph.edge_index_dict)["user"]

    graph = ToSparseTensor()(graph) if form == "adj_t" else graph
    (sample,) = NeighborLoader(graph, [-1] * enough_hops(2, 2), ("user", users[:3]), batch_size=3)
    assert sample["user"].num_nodes < 60
    assert_close(model(sample.x_dict, sample.collect(form))["user"][:3], whole[:3])

    # In one hop, a relation has no edges. Its weights must still get a gradient.
    (sample,) = NeighborLoader(graph, [2], ("user", users[:3]), batch_size=3)
    sum(out.sum() for out in model(sample.x_dict, sample.collect(form)).values()).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@needs_sampler
def test_inference_by_layers_is_refused():
    model = GraphSAGE(4, 4, 2).double().eval()
    model.convs = ModuleList(map(wrap, model.convs))
    with pytest.raises(NotImplementedError, match="inference gives each layer only one hop"):
        model.inference(NeighborLoader(honeycomb(), [-1], batch_size=8))


@needs_sampler
def test_the_values_of_a_sparse_tensor_mean_what_they_do_to_the_convolution():
    x, edge_index, weight = torch.randn(9, 4), some_edges(), torch.rand(30)
    kinds = torch.arange(30) % 3

    def matrix(values):
        return SparseTensor.from_edge_index(edge_index, values, (9, 9)).t()

    gcn, sage, rgcn = map(wrap, (GCNConv(4, 8), SAGEConv(4, 8), RGCNConv(4, 8, 3)))
    assert_close(gcn(x, matrix(weight)), gcn(x, edge_index, weight))
    assert_close(sage(x, matrix(weight)), sage(x, edge_index))
    assert_close(rgcn(x, matrix(kinds)), rgcn(x, edge_index, kinds))
    pan = wrap(PANConv(4, 8, 2))
    (out, paths), (bare, bare_paths) = pan(x, edge_index), pan.conv(x, edge_index)
    assert_differs(out, bare)
    assert paths == bare_paths


@needs_sampler
@pytest.mark.slow
def test_the_example_finds_the_rings(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["script", "--nodes", "2400", "--batch-size", "32"])
    sampled_graph.main()
    bare, wrapped = map(float, re.findall(r"SAGEConv\)? +([\d.]+)", capsys.readouterr().out))
    assert bare < 60 and wrapped > 90


def test_the_example_says_that_it_needs_a_sampler(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script"])
    for name in "WITH_PYG_LIB", "WITH_TORCH_SPARSE":
        monkeypatch.setattr(sampled_graph, name, False)
    with pytest.raises(SystemExit, match=r"pip install .* torch-sparse"):
        sampled_graph.main()
