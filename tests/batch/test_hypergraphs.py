"""Sets and hypergraphs, as a PyG DataLoader hands them over."""

from functools import partial
from itertools import combinations, permutations

import pytest
import torch
import twins
from helpers import assert_same_values_and_gradients, randomise
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric.data import Data
from torch_geometric.data.hypergraph_data import HyperGraphData
from torch_geometric.loader import DataLoader

from pyg_univgnn import GraphTensor
from pyg_univgnn.nn import UniversalLayer, using_batch

TWO_TRIPLES = torch.tensor([[0, 1, 2, 1, 2, 3], [0, 0, 0, 1, 1, 1]])


def collate(graphs):
    (data,) = DataLoader(graphs, batch_size=len(graphs))
    return data


def random_hypergraph(n, order, count):
    """Some hyperedges repeat."""
    return Data(
        x=torch.randn(n, 2, dtype=torch.float64, requires_grad=True),
        hyperedge_index=torch.rand(n, count).argsort(0)[:order],
        edge_attr=torch.randn(count, 3, dtype=torch.float64, requires_grad=True),
        edge_weight=torch.randn(count, dtype=torch.float64, requires_grad=True),
    )


def dense(graph):
    order = len(graph.hyperedge_index)
    tensor = torch.zeros(*[graph.num_nodes] * order, 6, dtype=torch.float64)
    for edge, nodes in enumerate(graph.hyperedge_index.t().tolist()):
        for entry in permutations(nodes):
            tensor[entry][:4] += torch.cat([graph.edge_weight[edge, None], graph.edge_attr[edge]])
    for node, features in enumerate(graph.x):
        tensor[(node,) * order][4:] = features
    return tensor


def as_incidences(graph, container):
    order, count = graph.hyperedge_index.shape
    incidences = torch.stack([graph.hyperedge_index.flatten(), torch.arange(count).repeat(order)])
    shuffled = incidences[:, torch.randperm(order * count)]
    return container(graph.x, shuffled, graph.edge_attr, edge_weight=graph.edge_weight)


def read(reader, data, index, **options):
    return reader(
        data.x, index, data.edge_attr, data.batch, edge_weight=data.edge_weight, **options
    )


def assert_holds(tensor, graphs):
    inputs = [graph[name] for graph in graphs for name in ("x", "edge_attr", "edge_weight")]
    assert_same_values_and_gradients(tensor.to_list(), list(map(dense, graphs)), inputs)


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_hyperedges_fill_every_order_of_their_nodes(order):
    graphs = [random_hypergraph(n, order, count) for n, count in [(6, 9), (4, 0), (5, 2), (4, 4)]]
    data = collate(graphs)
    assert_holds(read(GraphTensor.from_hyperedges, data, data.hyperedge_index), graphs)


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("container", [HyperGraphData, Data])
def test_incidence_lists(container, order):
    """A plain Data gives the first two graphs common ids, and skips some after the second."""
    graphs = [random_hypergraph(n, order, count) for n, count in [(4, 9), (6, 2), (5, 3)]]
    data = collate([as_incidences(graph, container) for graph in graphs])
    assert_holds(read(GraphTensor.from_incidence, data, data.edge_index, order=order), graphs)


def test_consecutive_ids_are_rows_of_the_features_in_any_order_of_the_graphs():
    incidences = torch.tensor([[0, 2, 1, 3], [0, 0, 1, 1]], dtype=torch.int32)
    batch, weight = torch.tensor([1, 0, 1, 0]), torch.tensor([5.0, 7.0])
    tensor = GraphTensor.from_incidence(None, incidences, None, batch, order=2, edge_weight=weight)
    assert [graph.flatten().tolist() for graph in tensor.to_list()] == [[0, 7, 7, 0], [0, 5, 5, 0]]


def test_no_features_and_no_hyperedges():
    (tensor,) = GraphTensor.from_incidence(None, TWO_TRIPLES, order=3, num_nodes=5).to_list()
    assert (tensor.shape, tensor.sum(), tensor[3, 1, 2]) == ((5, 5, 5, 1), 12, 1)
    (tensor,) = GraphTensor.from_incidence(torch.ones(2), TWO_TRIPLES[:, :0], order=3).to_list()
    assert (tensor.shape, tensor.sum(), tensor[1, 1, 1, 1]) == ((2, 2, 2, 2), 2, 1)


def test_as_many_nodes_as_hyperedges_as_nodes_in_one():
    index = torch.tensor([[0, 1, 2], [1, 2, 0], [2, 0, 1]])
    assert GraphTensor.from_hyperedges(None, index, num_nodes=3).values.sum() == 3 * 6


def test_an_empty_list_and_the_isolated_nodes_that_an_edge_index_declares():
    assert not GraphTensor.from_incidence(None, torch.tensor([]), order=3, num_nodes=2).values.any()
    pairs, incidences = torch.tensor([[0], [1]]), EdgeIndex(TWO_TRIPLES, sparse_size=(6, 9))
    assert GraphTensor.from_hyperedges(None, EdgeIndex(pairs, sparse_size=(7, 7))).sizes == 7
    assert GraphTensor.from_incidence(None, incidences, order=3).sizes == 6


@pytest.mark.parametrize("order", [1, 2, 3])
def test_integer_weights(order):
    index = torch.tensor(list(combinations(range(5), order))).t()
    weight = torch.arange(index.size(1)) + 1
    tensor = GraphTensor.from_hyperedges(None, index, edge_weight=weight)
    assert tensor.at(index).flatten().tolist() == weight.tolist()


def test_the_batches_that_hyper_graph_data_shifts_are_noticed():
    index = torch.tensor([[0, 1, 2]] * 4 + [[1, 2, 3]]).t()
    first = torch.stack([index.flatten(), torch.arange(5).repeat(3)])
    graphs = [(torch.ones(5), first), (torch.ones(4), torch.tensor([[1, 2, 3], [0, 0, 0]]))]
    data = collate([HyperGraphData(*graph) for graph in graphs])
    with pytest.raises(ValueError, match="graph 0 has as many hyperedges as nodes"):
        GraphTensor.from_incidence(data.x, data.edge_index, batch=data.batch, order=3)
    data = collate([HyperGraphData(*graph) for graph in graphs[::-1]])  # Nothing follows it.
    GraphTensor.from_incidence(data.x, data.edge_index, batch=data.batch, order=3)


def test_sets():
    sets = [Data(x=torch.randn(n, 2)) for n in (3, 0, 1, 3, 0)]
    data = collate(sets)
    tensor = GraphTensor.from_set(data.x, data.batch, data.num_graphs)
    assert_close(tensor.to_list(), [each.x for each in sets])
    shuffled = GraphTensor.from_set(torch.arange(4.0), torch.tensor([1, 0, 1, 0]))
    assert [each.flatten().tolist() for each in shuffled.to_list()] == [[1, 3], [0, 2]]
    assert GraphTensor.from_set(data.x).sizes.tolist() == [7]


def test_using_batch_supplies_the_batch():
    x, batch = torch.ones(6), torch.tensor([0, 0, 0, 0, 1, 1])
    with using_batch(batch, 3):
        tensors = GraphTensor.from_set(x), GraphTensor.from_incidence(x, TWO_TRIPLES, order=3)
    assert [tensor.sizes.tolist() for tensor in tensors] == [[4, 2, 0]] * 2


def test_a_forgotten_batch_is_noticed():
    incidences = torch.tensor([[0, 1, 2, 3, 4, 5], [0, 0, 0, 1, 1, 1]])
    hyperedges = incidences[0].view(2, 3).t()
    for build in [
        partial(GraphTensor.from_incidence, None, incidences, order=3),
        partial(GraphTensor.from_hyperedges, None, hyperedges),
        partial(GraphTensor.from_sparse, hyperedges, torch.ones(2)),
    ]:
        with pytest.raises(ValueError, match=r"^batch is left out"):
            build()
        assert build(batch=None).sizes.tolist() == [6]
        with using_batch(incidences[1]):
            assert build().sizes.tolist() == [3, 3]


@pytest.mark.parametrize("out_order", [0, 1, 3])
def test_mixed_orders_on_a_batch_of_hypergraphs(out_order):
    graphs = [random_hypergraph(n, 3, 3) for n in (4, 3)]
    data = collate([as_incidences(graph, HyperGraphData) for graph in graphs])
    layer = UniversalLayer(
        6, (2, 2, 1), 2, in_order=3, order=(1, 2, 3), out_order=out_order, act="cos"
    )
    out = randomise(layer)(read(GraphTensor.from_incidence, data, data.edge_index, order=3))
    expected = [twins.universal_layer(layer, dense(g), g.num_nodes, torch.cos) for g in graphs]
    assert_close(out.to_list(), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"edge_index": TWO_TRIPLES[:, :5]}, "hyperedge 1 of edge_index has 2 nodes.*expected 3"),
        ({"order": 2}, "hyperedge 0 of edge_index has 3 nodes.*pass batch=batch.*uniform"),
        ({"order": 0}, "order is 0"),
        ({"edge_index": TWO_TRIPLES.flip(0)}, "nodes in row 0"),
        ({"edge_index": TWO_TRIPLES.t()}, r"pass edge_index.t\(\)"),
        ({"edge_index": TWO_TRIPLES.float()}, "edge_index has dtype"),
        ({"edge_index": TWO_TRIPLES - 1}, "edge_index contains -1"),
        ({"edge_index": torch.tensor([[0, 1, 1], [0, 0, 0]])}, "lists node 1 twice"),
        ({"x": torch.ones(3, 1)}, "edge_index contains node 3"),
        ({"batch": torch.tensor([0, 0, 0, 1])}, "hyperedge 1 of edge_index has 2 nodes in graph 0"),
        (
            {"edge_attr": torch.ones(6, 1)},
            r"edge_attr has shape \[6, 1\], expected \[2, channels\]",
        ),
        ({"edge_weight": torch.ones(6)}, r"edge_weight .* expected \[2\]"),
        ({"edge_attr": torch.zeros(4, dtype=torch.long)}, "pass batch=batch"),
    ],
)
def test_bad_incidence_lists_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        GraphTensor.from_incidence(**{"x": None, "edge_index": TWO_TRIPLES, "order": 3} | arguments)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ([[0, 1], [1, 2], [2, 1]], "hyperedge 1 of edge_index lists node 1 twice.*from_sparse"),
        ([[0], [1], [3]], r"joins nodes \[0, 1, 3\]"),
        ([0, 1, 2], r"expected \[k, M\]"),
    ],
)
def test_bad_hyperedges_are_named(index, message):
    with pytest.raises(ValueError, match=message):
        GraphTensor.from_hyperedges(None, torch.tensor(index), batch=torch.tensor([0, 0, 0, 1]))
