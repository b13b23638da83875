"""The table of paths, from Numba and from torch, against a list of all the paths."""

import networkx as nx
import pytest
import torch
from helpers import assert_same_values_and_gradients, forget_batches
from path_twins import listed_paths, weighted_paths
from path_twins import path_table as twin_table
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.utils import from_networkx, to_undirected

from pyg_univgnn._kernels.numba import paths as kernel
from pyg_univgnn._ops import paths
from pyg_univgnn.nn import GraphInput


def random_edges(n=9, count=14):
    """Directed, with a loop and a pair of parallel edges."""
    return torch.cat([torch.randint(n, (2, count)), torch.tensor([[0, 1, 1], [0, 2, 2]])], dim=1)


def partly_returned():
    edges = random_edges()
    return torch.cat([edges, edges[:, ::2].flip(0)], dim=1)


GRAPHS = {
    "tree": lambda: from_networkx(nx.balanced_tree(2, 2)).edge_index,
    "wheel": lambda: from_networkx(nx.wheel_graph(8)).edge_index,
    "undirected": lambda: to_undirected(random_edges(count=10)),
    "one way": lambda: torch.tensor([[0, 1, 2, 3, 4, 0, 2], [1, 2, 3, 4, 0, 2, 4]]),
    "tree, partly one way": lambda: torch.tensor([[0, 1, 1, 3, 2, 4], [1, 0, 2, 1, 4, 2]]),
    "directed": random_edges,
    "partly returned": partly_returned,
    "no edges": lambda: torch.empty(2, 0, dtype=torch.long),
}
every_reach = pytest.mark.parametrize(
    ("hops", "max_degree"), [(1, None), (1, 3), (2, None), (2, 3), (3, None), (3, 4)]
)


def table_of(edge_index, weight=None, hops=2, max_degree=None, dtype=torch.float32):
    """The tables of float32 come from Numba, and those of float64 from torch."""
    x, reach = torch.ones(10, 1, dtype=dtype), {"hops": hops, "max_degree": max_degree}
    graph = GraphInput.from_pyg(x, edge_index, edge_weight=weight, dtype=dtype, **reach)
    return paths.path_table(graph._batch)


def right_table(edge_index, weight=None, hops=2, max_degree=None, count=weighted_paths):
    weight = torch.ones(edge_index.size(1)) if weight is None else weight
    data = Data(edge_index=edge_index, edge_weight=weight.double(), num_nodes=10)
    features, scales, mask = twin_table(data, hops, max_degree, count)
    return features[mask[..., 0]], scales[:, None]


def assert_same_table(found, expected):
    tolerance = 1e-5 if found.features.dtype == torch.float32 else 1e-12
    assert_close(tuple(found), expected, rtol=tolerance, atol=tolerance, check_dtype=False)


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, run = [], kernel.run
    forget_batches(monkeypatch)
    monkeypatch.setattr(kernel, "run", lambda *args: calls.append(1) or run(*args))
    return calls


@every_reach
@pytest.mark.parametrize("graph", GRAPHS)
def test_the_table_counts_the_paths(graph, hops, max_degree, kernel_calls):
    given = GRAPHS[graph](), None, hops, max_degree
    expected = right_table(*given, count=listed_paths)
    assert_close(right_table(*given), expected)  # The other twins rely on the recurrence.
    for dtype in (torch.float32, torch.float64):
        assert_same_table(table_of(*given, dtype), expected)
    assert kernel_calls == [1]


@every_reach
def test_weights_of_any_size_and_sign_and_their_gradients(hops, max_degree):
    edge_index = partly_returned()
    weight = torch.randn(edge_index.size(1), dtype=torch.float64, requires_grad=True)
    expected = right_table(edge_index, weight, hops, max_degree)
    assert_same_table(table_of(edge_index, weight.detach(), hops, max_degree), expected)
    found = table_of(edge_index, weight, hops, max_degree, torch.float64)
    assert_same_values_and_gradients(tuple(found), expected, [weight])


def test_layers_share_one_table_while_the_weights_are_the_same(kernel_calls):
    edge_index, weight = GRAPHS["wheel"](), torch.rand(28)
    for each in (None, None, weight, weight.clone(), None):
        table_of(edge_index, each)
    assert kernel_calls == [1, 1]


CHANGES = {
    "weights in place": lambda edges, weight: weight.mul_(0.5),
    "weights through data": lambda edges, weight: weight.data.mul_(0.5),
    "weights through numpy": lambda edges, weight: weight.detach().numpy().fill(0.25),
    "edges in place": lambda edges, weight: edges.copy_(edges.flip(0)),  # The pairs stay.
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", CHANGES)
def test_the_table_follows_a_change(change, mode):
    with mode():
        edge_index = partly_returned()
        weight = torch.rand(edge_index.size(1))
        before = table_of(edge_index, weight)
        CHANGES[change](edge_index, weight)
        after = table_of(edge_index, weight)
    assert not after.features.allclose(before.features)
    assert_same_table(after, right_table(edge_index, weight))


def test_other_hops_and_caps_on_the_same_pairs_have_their_own_tables():
    clique = from_networkx(nx.complete_graph(5)).edge_index
    for reach in (1, None), (2, None), (3, None), (2, 3), (2, 4), (3, 3), (2, None):
        assert_same_table(table_of(clique, None, *reach), right_table(clique, None, *reach))


def test_weights_that_were_evaluated_first_still_get_a_gradient():
    edge_index, weight = GRAPHS["wheel"](), torch.rand(28, dtype=torch.float64, requires_grad=True)
    with torch.inference_mode():
        table_of(edge_index, weight, dtype=torch.float64)
    for _ in range(2):
        found, expected = (
            table_of(edge_index, weight, dtype=torch.float64),
            right_table(edge_index, weight),
        )
        assert_same_values_and_gradients(tuple(found), expected, [weight])
