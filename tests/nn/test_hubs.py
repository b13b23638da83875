"""Under ``max_degree``, a hub keeps its edges and its triangles, and costs little."""

import pickle
import random

import networkx as nx
import pytest
import torch
from deep_twins import ask_for
from helpers import assert_same_values_and_gradients, forget_batches, random_graph, randomise
from local_twins import distances
from subjects import right_output, run
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.utils import from_networkx
from traced import needs_compiler, quiet

from pyg_univgnn import GraphTensor, edge_product, einsum, pair_distances, product_at, set_limits
from pyg_univgnn import _kernels as backends
from pyg_univgnn._kernels import numba, reference
from pyg_univgnn._ops import support as support_op
from pyg_univgnn.nn import GraphInput, KroneckerGNN
from pyg_univgnn.testing import separable
from pyg_univgnn.transforms import Prepare


@pytest.fixture(params=["reference", "numba"])
def backend(request, monkeypatch):
    if request.param == "reference":
        monkeypatch.setattr(backends, "FASTER", [])
    forget_batches(monkeypatch)


def star(degree):
    return torch.stack([torch.zeros(degree).long(), 1 + torch.arange(degree)])


def with_hubs(n):
    """Directed, with loops and repeats. Nodes with low ids have most of the edges."""
    graph = random_graph(n)
    graph.edge_index[0] = (n * torch.rand(graph.num_edges) ** 3).long()
    return graph.edge_subgraph(torch.arange(min(2 * n, graph.num_edges)))


def local(graph, hops, max_degree):
    edges, n = graph.edge_index, graph.num_nodes
    return GraphTensor.from_pyg(
        None, edges, None, None, num_nodes=n, hops=hops, max_degree=max_degree
    )


@pytest.mark.parametrize("seed", range(30))
def test_the_support_follows_its_definition(backend, seed, monkeypatch):
    monkeypatch.setattr(reference.support, "CANDIDATES", 7)
    monkeypatch.setattr(numba.support, "STEPS", 7)
    rng = random.Random(seed)
    torch.manual_seed(seed)
    n, hops, cap = rng.choice([0, 2, 9, 30, 40]), rng.choice([1, 2, 3, 99]), rng.randint(1, 6)
    graph = with_hubs(n)
    support, far = local(graph, hops, cap)._support, distances(graph.edge_index, n, cap)
    assert support.index.equal((far <= hops).nonzero().T)
    assert support.distance.equal(far[far <= hops].long())
    assert support.index[:, support.transposed].equal(support.index.flip(0))
    assert support.index[:, support.diagonal].equal(torch.arange(n).expand(2, n))
    assert support.lengths.equal((far <= hops).sum(1))
    assert support.degree.equal((far == 1).sum(1))


def test_a_cap_that_no_degree_passes_changes_nothing(backend):
    graph = with_hubs(30)
    plain = local(graph, 3, None)._support
    largest = int(plain.degree.max())
    for cap in largest, 10**30:
        capped = local(graph, 3, cap)._support
        assert capped.pairs.equal(plain.pairs) and capped.nodes.equal(plain.nodes)
    assert local(graph, 3, largest - 1)._support != plain


def test_triangles_are_counted_exactly_at_hubs(backend):
    graph = nx.powerlaw_cluster_graph(200, 3, 0.7, seed=0)
    a = local(from_networkx(graph), 2, 4)
    counts = einsum("ij,ik,kj->i", a, a, a).values.flatten() / 2
    assert counts.tolist() == list(nx.triangles(graph).values())


@pytest.mark.parametrize("level", ["node", "graph", "pair"])
def test_a_model_equals_its_twin_and_is_equivariant(level):
    options = {"hops": 3, "max_degree": 3, "edge_dim": 2, "act": "tanh", "level": level}
    model, graph = randomise(ask_for(KroneckerGNN, 3, 4, 2, 2, **options)), with_hubs(14)
    out = run(model, Batch.from_data_list([graph]))
    assert_same_values_and_gradients([out], [right_output(model, [graph])], [*model.parameters()])
    order, moved = torch.randperm(14), graph.clone()
    moved.x, moved.edge_index = graph.x[order], order.argsort()[graph.edge_index]
    if level != "pair":
        assert_close(run(model, moved), out[order] if level == "node" else out)


def test_the_defaults_and_their_repr():
    for options, cap in ({}, None), ({"hops": 2}, 16), ({"hops": 2, "level": "link"}, None):
        model = KroneckerGNN(1, 2, 1, **options)
        assert model.max_degree == cap and "max_degree" not in repr(model)
    assert "max_degree=None" in repr(KroneckerGNN(1, 2, 1, hops=2, max_degree=None))
    assert "max_degree=16" in repr(KroneckerGNN(1, 2, 1, hops=2, max_degree=16, level="link"))


@pytest.mark.parametrize("cap", [0, 1.5, "16"])
def test_the_cap_is_a_positive_count(cap):
    for call in (
        lambda: KroneckerGNN(1, 2, 1, hops=2, max_degree=cap),
        lambda: Prepare(2, max_degree=cap),
        lambda: GraphTensor.from_pyg(None, star(2), hops=2, max_degree=cap),
        lambda: GraphInput.from_pyg(None, star(2), hops=2, max_degree=cap),
    ):
        with pytest.raises((TypeError, ValueError), match=r"^max_degree is"):
            call()


def test_other_hops_and_copies_keep_the_cap():
    graph = GraphInput.from_pyg(None, star(5), hops=1, max_degree=4)
    assert graph.with_hops(2).row_lengths().tolist() == [6, 2, 2, 2, 2, 2]
    assert pickle.loads(pickle.dumps(graph.to_tensor()))._support.max_degree == 4
    near = pair_distances(torch.randn(6, 2), edge_index=star(5), hops=2, max_degree=4)
    assert len(near.values) == 16
    with pytest.raises(ValueError, match=r"lacks some pairs.*max_degree=None"):
        GraphInput.from_pyg(None, star(5), hops=2, pair_attr=near)


@needs_compiler
@quiet
def test_an_exported_program_keeps_the_cap():
    model, x = KroneckerGNN(1, 2, 1, hops=2, max_degree=4), torch.randn(6, 1)
    path = torch.stack([torch.arange(5), torch.arange(1, 6)])
    program = torch.export.export(model, (x, path)).module()
    assert_close(program(x, star(5)), model(x, star(5)))


def test_a_query_sees_the_paths_of_two_and_three_edges_through_hubs():
    # Nodes 0 and 21 are joined hubs. Node 1 is a leaf of the first, and node 22 of the second.
    edges = torch.cat([star(20), star(20) + 21, torch.tensor([[0], [21]])], dim=1)
    queries = torch.tensor([[1, 1], [2, 22]])

    def sees(max_degree):
        pairs = GraphTensor.from_pyg(None, edges, hops=2, max_degree=max_degree) * 0 + 1
        return (product_at(pairs, pairs, queries) > 0).flatten().tolist()

    assert sees(16) == [True, False]
    assert sees(KroneckerGNN(0, 2, 1, hops=2, level="link").max_degree) == [True, True]


def test_separable_has_the_models_default():
    # Every node is a hub, and is in equally many triangles in both graphs, but not in 4-cycles.
    steps = range(1, 19, 2), (*range(1, 17, 2), 19)
    a, b = (from_networkx(nx.circulant_graph(80, list(odd))) for odd in steps)
    assert not separable(a, b, hops=2) and separable(a, b, hops=2, max_degree=None)


@pytest.mark.parametrize("level", ["node", "link"])
def test_prepare_finds_what_a_default_model_looks_up(level, monkeypatch):
    queries = {"edge_label_index": torch.tensor([[1], [2]])} if level == "link" else {}
    model, data = KroneckerGNN(0, 2, 1, hops=2, level=level), Data(edge_index=star(20), **queries)
    data.num_nodes, expected = 21, model(None, star(20), **queries)
    data = pickle.loads(pickle.dumps(Prepare(2)(data)))
    forget_batches(monkeypatch)
    monkeypatch.setattr(support_op, "search", None)
    assert model(None, data.edge_index, **queries).equal(expected)


def test_the_cap_is_no_advice_where_the_edges_alone_are_too_many():
    with set_limits(memory=7e5), pytest.raises(ValueError, match="degree of 5000") as caught:
        GraphTensor.from_pyg(None, star(5000), hops=2, max_degree=16)
    assert "max_degree" not in str(caught.value)


def test_a_large_star_takes_linear_work(backend):
    """Walking the hub's row from each leaf would take 1e10 steps in each product."""
    d = 100_000
    a = GraphTensor.from_pyg(None, star(d), hops=3, max_degree=16)
    assert len(a.values) == 3 * d + 1
    a = a.with_values(torch.ones_like(a.values).requires_grad_())
    with set_limits(work=1e7):
        results = (
            (a @ a).values,
            einsum("ij,ik,kj->i", a, a, a).values,
            edge_product(a, a).values / 2,
        )
    for result in results:
        assert result.sum() == 7 * d + 1
        assert torch.autograd.grad(result.sum(), a.values)[0].sum() % (7 * d + 1) == 0


def test_the_work_is_counted_along_the_shorter_rows():
    graph = with_hubs(40)
    far, reach = distances(graph.edge_index, 40, 4), local(graph, 2, 4)._support.reach
    lengths = (far <= 2).sum(1)
    steps = lengths.minimum(lengths[:, None])
    assert (reach.rows(3), reach.edge_triples) == (steps[far <= 2].sum(), steps[far <= 1].sum())


@pytest.mark.parametrize("kept", [0, 2**20])
@pytest.mark.parametrize("equation", ["ij,ik,kj->i", "ik,kj->ij", "ki,jk->ij", "edges"])
def test_products_at_hubs_equal_the_dense_ones_on_any_threads(backend, equation, kept, monkeypatch):
    for name, value in {
        "KEPT": kept,
        "ENTRIES_PER_THREAD": 1,
        "TILE_ENTRIES": 1,
        "TILE_STEPS": 1,
    }.items():
        monkeypatch.setattr(numba.local_terms, name, value)
    monkeypatch.setattr(reference.local_product, "KEPT", kept)
    graph = with_hubs(60)
    x, far = local(graph, 2, 5), distances(graph.edge_index, 60, 5)
    leaves = [torch.randn(len(x.values), 20, requires_grad=True) for _ in equation.split(",")]
    leaves += [torch.randn_like(leaves[0], requires_grad=True)] * (equation == "edges")
    operands = list(map(x.with_values, leaves))
    dense = [each.to_list()[0] for each in operands]
    if equation == "edges":
        (a, b), near = dense, (far <= 1).unsqueeze(2)
        expected = sum(torch.einsum("ikc,kjc->ijc", *two) for two in [(a * near, b), (a, b * near)])
    else:
        expected = torch.einsum(equation.replace(",", "c,").replace("->", "c->") + "c", *dense)
    expected, results = expected if expected.dim() == 2 else expected[far <= 2], []
    for threads in 1, 2, 7:
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        out = edge_product(*operands) if equation == "edges" else einsum(equation, *operands)
        results.append(
            [out.values, *torch.autograd.grad(out.values.sin().sum(), leaves, retain_graph=True)]
        )
        assert_close(results[-1], results[0], rtol=0, atol=0)
    assert_same_values_and_gradients([out.values], [expected], leaves, 1e-4)


def test_a_cap_that_is_too_high_is_refused_early(backend):
    edges = torch.cat([star(30_000), star(40_000) + 30_001], dim=1)
    with (
        set_limits(memory=2e8),
        pytest.raises(ValueError, match=r"at least \S+e\+[67] .*max_degree"),
    ):
        GraphTensor.from_pyg(None, edges, hops=2, max_degree=35_000)
