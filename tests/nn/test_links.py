"""``KroneckerGNN(level="link")`` answers for any two nodes, and the queries only read."""

import warnings

import pytest
import torch
from deep_twins import ask_for
from helpers import OperationLog, assert_same_values_and_gradients, call, random_graph, randomise
from subjects import right_output, run
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.utils import to_undirected

from pyg_univgnn import set_limits
from pyg_univgnn.nn import IGN, KroneckerGNN
from pyg_univgnn.nn.parts import link_head
from pyg_univgnn.transforms import HideLinks

any_hops = pytest.mark.parametrize("hops", [None, 1, 2])


def build(hops, features=3, dtype=torch.float64, **options):
    options = {"level": "link", "hops": hops, "act": "tanh", "node_channels": 5} | options
    return randomise(ask_for(KroneckerGNN, features, 4, 2, 2, **options), dtype).eval()


def sparse_graph(n):
    return random_graph(n).edge_subgraph(torch.arange(n))


def all_pairs(batch):
    return (batch[:, None] == batch).nonzero().T


def path(n):
    return to_undirected(torch.stack([torch.arange(n - 1), torch.arange(1, n)]))


@any_hops
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"node_channels": 0},
        {"order": 4},
        {"product": "pairs"},
        {"gated": True, "norm": "layer"},
    ],
)
@pytest.mark.parametrize("at_once", [50, 1000])
def test_equals_its_twin(hops, options, at_once, monkeypatch):
    monkeypatch.setattr(link_head, "QUERIES", at_once)
    model, graphs = build(hops, edge_dim=2, **options), [sparse_graph(n) for n in (12, 1, 7)]
    data = Batch.from_data_list(graphs)
    out = call(model, data, edge_label_index=all_pairs(data.batch))
    expected = right_output(model, graphs)
    assert_same_values_and_gradients([out], [expected], list(model.parameters()))
    narrow = call(model.float(), data, edge_label_index=all_pairs(data.batch))
    assert_close(narrow, expected.float(), rtol=1e-4, atol=1e-4)


@any_hops
def test_without_features(hops):
    model, graph = build(hops, 0, edge_dim=2), sparse_graph(9)
    graph.x = graph.x[:, :0]
    out = call(model, graph, edge_label_index=all_pairs(torch.zeros(9)))
    assert_close(out, right_output(model, [graph]))


@pytest.mark.parametrize("level", ["node", "graph", "edge"])
def test_other_levels_take_the_product_over_edges(level):
    model, graph = build(2, edge_dim=2, level=level, product="edges"), sparse_graph(12)
    assert_close(run(model, graph), right_output(model, [graph]))


@any_hops
def test_a_query_alone_and_among_others(hops):
    model, graph, index = build(hops, edge_dim=2), sparse_graph(20), torch.randint(20, (2, 12))
    alone = torch.cat([call(model, graph, edge_label_index=each) for each in index.split(1, 1)])
    assert_close(call(model, graph, edge_label_index=index), alone, rtol=1e-12, atol=1e-12)
    assert call(model, graph, edge_label_index=index[:, :0]).shape == (0, 2)


@pytest.mark.parametrize("hops", [1, 2, 3])
def test_it_reaches_twice_as_far_as_hops(hops):
    ring = torch.cat([path(40), torch.tensor([[0, 39], [39, 0]])], dim=1)
    index = torch.stack([torch.zeros(3).long(), 2 * hops + torch.arange(3)])
    within, beyond, further = build(hops, 0)(None, ring, edge_label_index=index)
    assert (within - beyond).norm() > 1e-6
    assert_close(beyond, further)


@any_hops
def test_direction_is_kept(hops):
    ring = torch.stack([torch.arange(9), torch.arange(9).roll(-1)])
    model, index = build(hops, 0), torch.tensor([[0, 2], [2, 0]])
    along, against = model(None, ring, edge_label_index=index)
    assert (along - against).norm() > 1e-4
    assert_close(model(None, ring.flip(0), edge_label_index=index)[0], against)


def test_last_nodes_that_lost_their_edges():
    model, index = build(2, 0), torch.tensor([[0, 1], [3, 6]])
    expected = model(torch.empty(9, 0), path(4), edge_label_index=index)
    assert_close(model(None, path(4), edge_label_index=index), expected)
    with pytest.raises(ValueError, match="edge_label_index contains node 6"):
        build(None, 0)(None, path(4), edge_label_index=index)
    with OperationLog() as log, pytest.raises(ValueError, match="1000000000001"):
        model(None, path(4), edge_label_index=torch.tensor([[0], [10**12]]))
    assert log.largest < 10**4


@any_hops
def test_several_signals(hops):
    model, x, index = build(hops), torch.randn(2, 3, 6, 3), torch.randint(6, (2, 5))
    each = [model(one, path(6), edge_label_index=index) for one in x.flatten(0, 1)]
    assert_close(model(x, path(6), edge_label_index=index), torch.stack(each).view(2, 3, 5, 2))


@any_hops
@pytest.mark.parametrize("mode", ["autocast", "cast"])
def test_half_precision(hops, mode):
    model, x, index = build(hops), torch.randn(30, 3), torch.randint(30, (2, 50))
    expected = model(x, path(30), edge_label_index=index)
    model.to(torch.bfloat16 if mode == "cast" else torch.float32)
    with torch.autocast("cpu", torch.bfloat16, enabled=mode == "autocast"):
        out = model(x, path(30), edge_label_index=index)
    assert out.dtype == torch.bfloat16
    assert (out - expected).norm() < 0.05 * expected.norm()


def test_lazy_widths_and_a_reset():
    model, lazy = (
        build(2),
        KroneckerGNN(-1, 4, 2, 2, level="link", hops=2, node_channels=5, act="tanh"),
    )
    lazy.double().eval().load_state_dict(model.state_dict())
    x, index = torch.randn(6, 3), torch.randint(6, (2, 5))
    assert_close(*(each(x, path(6), edge_label_index=index) for each in (model, lazy)))
    model.reset_parameters()
    assert not any(map(torch.equal, model.parameters(), lazy.parameters()))


def test_many_queries_keep_no_more_than_their_ids(monkeypatch):
    monkeypatch.setattr(link_head, "QUERIES", 500)
    model, index, kept = build(2), torch.randint(8, (2, 20_000)), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t)
    with OperationLog() as log, hooks:
        model(torch.randn(8, 3), path(8), edge_label_index=index).sum().backward()
    assert log.largest <= index.numel()
    assert sum(each.numel() for each in kept) < 2 * index.numel()


def test_many_queries_keep_the_weights_and_the_mode_of_their_call(monkeypatch):
    monkeypatch.setattr(link_head, "QUERIES", 5)
    model, other = build(2, 0, dropout=0.3).train(), build(2, 0, dropout=0.3).train()
    given, weights = (None, path(40)), dict(other.named_parameters())
    asked = {"edge_label_index": torch.stack([torch.arange(20), torch.arange(20) + 3])}
    torch.manual_seed(0)
    out = torch.func.functional_call(model, weights, given, asked)
    model.eval()
    torch.manual_seed(0)
    assert_same_values_and_gradients([out], [other(*given, **asked)], list(weights.values()))


def test_constant_features_do_not_saturate_the_first_scores():
    model = KroneckerGNN(1, 16, 2, 1, level="link", hops=2).eval()
    assert model(torch.ones(9, 1), path(9), edge_label_index=path(9)).abs().max() < 2


def test_a_hub_is_priced_by_the_square_of_its_degree():
    def work(degree, **options):
        star = torch.stack([torch.zeros(degree).long(), 1 + torch.arange(degree)])
        return build(2, 0, torch.float32, **options).estimate_cost(degree + 1, star).work

    assert work(800) < 4.1 * work(400)
    assert work(800, product="pairs") > 7 * work(400, product="pairs")
    with set_limits(work=1e4), pytest.raises(ValueError, match="largest degree of 2"):
        build(2, 0)(None, path(50), edge_label_index=path(50))


@any_hops
def test_a_leak_warns_once_and_only_in_training(hops):
    model, edges = build(hops, 0), path(12)
    far = torch.stack([torch.arange(6), torch.arange(6) + 5])
    leaking = torch.cat([edges[:, :6], far], dim=1)
    model(None, edges, edge_label_index=leaking)
    model.train()(None, edges, edge_label_index=leaking[:, 5:])
    with pytest.warns(UserWarning, match="6 of the 12 pairs.*HideLinks"):
        model(None, edges, edge_label_index=leaking)
    model(None, edges, edge_label_index=leaking)


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_the_reverse_of_a_directed_link_is_no_leak(share):
    step = HideLinks(share, directed=True)(Data(edge_index=path(40), num_nodes=40))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        build(2, 0).train()(None, step.edge_index, edge_label_index=step.edge_label_index)
    assert caught == []


def test_a_huge_id_is_refused_before_its_nodes_are_numbered():
    refused = pytest.raises(ValueError, match="number the nodes in edge_label_index")
    with set_limits(memory=16e9), OperationLog() as log, refused:
        build(2, 0)(None, path(5), edge_label_index=torch.tensor([[0], [10**8]]))
    assert log.largest < 1000


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (None, "pass the pairs"),
        (torch.zeros(5, 2).long(), r"pass edge_label_index\.t"),
        (torch.zeros(2, 5), "edge_label_index"),
        (torch.tensor([[0], [-1]]), "contains -1"),
        (torch.tensor([[0], [8]]), "contains node 8"),
        (torch.tensor([[0], [7]]), "nodes of one graph"),
    ],
)
@any_hops
def test_bad_queries(hops, index, message):
    data = Batch.from_data_list([Data(torch.ones(4, 3), path(4))] * 2)
    with pytest.raises((TypeError, ValueError), match=message):
        call(build(hops), data, edge_label_index=index)


def test_options_that_do_not_go_together():
    with pytest.raises(TypeError, match="only 'link' reads"):
        build(2, 0, level="edge")(None, path(3), edge_label_index=path(3))
    with pytest.raises(ValueError, match="pass hops"):
        build(None, product="edges")
    with pytest.raises(ValueError, match="order 4"):
        build(2, product="edges", order=4)
    with pytest.raises(ValueError, match="level is 'link'"):
        IGN(3, 4, 2, level="link")
