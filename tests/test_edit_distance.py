from itertools import combinations, permutations

import networkx as nx
import pytest
import torch
import twins
from helpers import OperationLog
from torch_geometric.data import Data
from torch_geometric.utils import to_dense_adj

from pyg_univgnn import edit_distance, set_limits
from pyg_univgnn.datasets import KerivenPeyreDataset
from pyg_univgnn.functional import _edit_search as search

KINDS = {
    "signed": lambda shape: torch.randn(shape, dtype=torch.float64),
    "sparse": lambda shape: torch.rand(shape) * (torch.rand(shape) < 0.3),
    "ties": lambda shape: torch.randint(2, shape),
    "wide": lambda shape: 10 ** (8 * torch.rand(shape, dtype=torch.float64) - 4),
}


def draw(kind, order, most):
    return KINDS[kind]((int(torch.randint(most + 1, ())),) * order)


def relabel(tensor):
    permutation = torch.randperm(len(tensor))
    for axis in range(tensor.dim()):
        tensor = tensor.index_select(axis, permutation)
    return tensor


def adjacency(graph):
    return torch.tensor(nx.to_numpy_array(graph))


@pytest.fixture
def bounded_states(monkeypatch):
    counts, bounds = [], search._bounds

    def counting(a, b, *rest):
        counts.append(len(b))
        return bounds(a, b, *rest)

    monkeypatch.setattr(search, "_bounds", counting)
    return counts


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("order", "most"), [(1, 7), (2, 7), (3, 6), (4, 5), (5, 4)])
def test_equals_exhaustive_search(order, most, kind):
    pairs = [(draw(kind, order, most), draw(kind, order, most)) for _ in range(10)]
    pairs += [(KINDS[kind]((most,) * order), KINDS[kind]((most,) * order)) for _ in range(3)]
    for a, b in pairs:
        assert edit_distance(a, b, 0.7) == pytest.approx(twins.edit_distance(a, b, 0.7), rel=1e-12)


def test_does_not_depend_on_how_many_states_are_bounded_at_once(monkeypatch):
    monkeypatch.setattr(search, "_ENTRIES_AT_ONCE", 1)
    a, b = torch.rand(2, 8, 8)
    assert edit_distance(a, b) == pytest.approx(twins.edit_distance(a, b, 1), rel=1e-12)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("order", [1, 2, 3])
def test_is_a_metric_on_tensors_up_to_relabelling(order, kind):
    tensors = [draw(kind, order, 6) for _ in range(5)]
    distance = {
        (i, j): edit_distance(tensors[i], tensors[j], 0.3) for i, j in permutations(range(5), 2)
    }
    for i, j, k in permutations(range(5), 3):
        assert distance[i, k] <= (distance[i, j] + distance[j, k]) * (1 + 1e-12)
    for i, j in combinations(range(5), 2):
        assert distance[i, j] == pytest.approx(distance[j, i], rel=1e-12)
    for tensor in tensors:
        assert edit_distance(tensor, relabel(tensor)) == 0


def test_is_zero_only_between_isomorphic_graphs():
    graphs = [adjacency(graph) for graph in nx.graph_atlas_g()[:19]]  # All of up to four nodes.
    assert min(edit_distance(a, b) for a, b in combinations(graphs, 2)) == 1
    two_triangles = nx.disjoint_union(nx.cycle_graph(3), nx.cycle_graph(3))
    assert edit_distance(adjacency(two_triangles), adjacency(nx.cycle_graph(6))) == 8


def test_a_small_difference_shows_beside_large_entries():
    a = 1e9 * (1 - torch.eye(6, dtype=torch.float64)) + torch.randint(100, (6, 6)) / 1024
    b = a.clone()
    b[1, 2] += 1 / 1024
    assert edit_distance(a, relabel(b)) == 1 / 1024


def test_the_papers_graphs_need_a_small_part_of_the_search(bounded_states):
    by_family = {int(graph.family): graph for graph in KerivenPeyreDataset(40, sizes=10)}
    assert len(by_family) == 5
    dense = [to_dense_adj(g.edge_index, edge_attr=g.edge_weight)[0] for g in by_family.values()]
    for a, b in combinations(dense, 2):
        bounded_states.clear()
        assert edit_distance(a, b) == pytest.approx(edit_distance(relabel(b), a), rel=1e-12)
        assert sum(bounded_states) < 20_000  # Two full searches have 12 million.


def test_ties_are_not_explored(bounded_states):
    complete = 1 - torch.eye(12, dtype=torch.float64)
    assert edit_distance(0.1 * complete, 0.3 * complete) == pytest.approx(0.2 * 132)
    assert sum(bounded_states) == 1


def test_large_sets_and_a_small_graph_in_a_large_one():
    elements = torch.rand(100_000, dtype=torch.float64)
    assert edit_distance(elements, relabel(elements) + 1) == pytest.approx(100_000)
    wheel, triangle = adjacency(nx.wheel_graph(30)), adjacency(nx.cycle_graph(3))
    assert edit_distance(wheel, triangle, node_cost=2) == 2 * 27 + 2 * (58 - 3)
    assert edit_distance(triangle, adjacency(nx.cycle_graph(30))) == 27 + 2 * (28 + 1)
    assert edit_distance(torch.ones(0, 0), torch.eye(1000)) == 2000


def test_any_real_tensor_will_do():
    a, b = torch.rand(2, 5, 5) < 0.5
    expected = twins.edit_distance(a, b, 1)
    for given in (
        a,
        a.to(torch.uint8),
        a.bfloat16(),
        a.float().requires_grad_(),
        a.t().clone().t(),
    ):
        assert edit_distance(given, b.int(), torch.tensor(1)) == expected


@pytest.mark.parametrize(("order", "n"), [(2, 13), (2, 3000), (3, 11), (4, 10), (5, 9)])
def test_a_search_past_the_limit_is_refused_before_it_starts(order, n):
    tensor = torch.ones(()).expand((n,) * order)
    with OperationLog() as log, pytest.raises(ValueError, match=rf"{n} and {n} nodes.*set_limits"):
        edit_distance(tensor, tensor)
    assert log.count == 0


def test_the_limit_can_be_raised():
    a = torch.rand(14, 14)
    with set_limits(work=float("inf")):
        assert edit_distance(a, relabel(a)) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"a": torch.ones(2, 5)}, r"a has shape \[2, 5\]"),
        ({"b": torch.ones(3, 3, 1)}, r"pass b.squeeze\(\)"),
        ({"b": torch.ones(1, 3, 3)}, r"pass b.squeeze\(\)"),
        ({"a": Data(edge_index=torch.zeros(2, 0))}, "a is a Data.*from_pyg"),
        ({"a": torch.ones(())}, r"a has shape \[\]"),
        ({"b": torch.ones(3, 3, 3)}, "a has order 2 and b has order 3"),
        ({"a": [[0, 1], [1, 0]]}, r"torch.tensor\(a\)"),
        ({"a": torch.eye(3).to_sparse()}, r"a.to_dense\(\)"),
        ({"a": torch.eye(3, dtype=torch.cfloat)}, "expected real numbers"),
        ({"b": torch.full((3, 3), torch.nan)}, "b has entries that are NaN"),
        ({"a": torch.full((3, 3), torch.inf)}, "a has entries that are NaN, infinite"),
        ({"node_cost": -1}, "node_cost is -1"),
        ({"node_cost": torch.nan}, "node_cost is nan"),
        ({"node_cost": "1"}, "node_cost is '1'"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        edit_distance(**{"a": torch.eye(3), "b": torch.eye(3)} | arguments)
