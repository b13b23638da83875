"""Input is either read as its tidy equivalent, or refused by name."""

import re

import numpy
import pytest
import torch
from helpers import call, random_batch, randomise
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric.utils import dense_to_sparse, to_dense_adj, to_dense_batch

from pyg_univgnn import GraphTensor
from pyg_univgnn.nn import KroneckerGNN, UniversalConv, UniversalGNN, using_batch

MODULES = {
    "conv": lambda channels, **options: UniversalConv(channels, 2, order=3, **options),
    "model": lambda channels, **options: UniversalGNN(channels, 4, 2, order=3, **options),
    "deep": lambda channels, **options: KroneckerGNN(channels, 4, 2, **options),
}


@pytest.fixture
def data():
    return random_batch([3, 4])


@pytest.fixture(params=MODULES)
def build(request):
    return lambda channels, **options: randomise(MODULES[request.param](channels, **options))


@pytest.fixture(params=[*MODULES, "from_pyg"])
def entry(request):
    """Every way in for PyG's arguments."""
    if request.param == "from_pyg":
        return lambda **arguments: GraphTensor.from_pyg(**arguments).values
    return randomise(MODULES[request.param](3, edge_dim=2))


def with_first_source(data, node):
    edge_index = data.edge_index.clone()
    edge_index[0, 0] = node
    return edge_index


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("edge_index", lambda d: with_first_source(d, 5), r"\[:, 0\] joins .* graphs \[1, 0\]"),
        ("edge_index", lambda d: with_first_source(d, 7), "contains node 7"),
        ("edge_index", lambda d: with_first_source(d, -1), "contains -1"),
        ("edge_index", lambda d: d.edge_index.t(), r"pass edge_index\.t\(\)"),
        ("edge_index", lambda d: d.edge_index[0], "has shape"),
        ("edge_index", lambda d: d.edge_index.float(), "has dtype"),
        ("edge_index", lambda d: d.edge_index.bool(), "has dtype"),
        ("edge_index", lambda d: d.edge_index.tolist(), r"is a list.*pass torch\.tensor"),
        ("edge_index", lambda d: torch.eye(7), "dense adjacency"),
        ("edge_index", lambda d: torch.eye(6).to_sparse(), r"expected \[7, 7\]"),
        ("edge_index", lambda d: torch.eye(7, 3).to_sparse(), "bipartite"),
        ("x", lambda d: d.x[:, None], "has shape"),
        ("x", lambda d: d.x[None][:0], "has shape"),
        ("x", lambda d: d.x.sum(), "has shape"),
        ("x", lambda d: [d.x, d.x.clone()], "bipartite"),
        ("edge_attr", lambda d: d.edge_attr.to_sparse(), "to_dense"),
        ("x", lambda d: d.x.cdouble(), "has dtype"),
        ("x", lambda d: (d.x, d.x[:2]), "bipartite"),
        ("x", lambda d: (d.x, None), "bipartite"),
        ("edge_attr", lambda d: d.edge_attr[1:], "has shape"),
        ("edge_attr", lambda d: d.edge_attr.cdouble(), "has dtype"),
        ("edge_attr", lambda d: d.edge_attr[None], "has shape"),
        ("edge_weight", lambda d: d.edge_weight[:1], "shape"),
        ("edge_weight", lambda d: d.edge_attr, "shape"),
        ("batch", lambda d: d.batch[1:], "has shape"),
        ("batch", lambda d: d.batch[:, None], "has shape"),
        ("batch", lambda d: d.batch - 1, "contains -1"),
        ("batch", lambda d: d.batch.float(), "has dtype"),
        ("batch_size", lambda d: 1, "batch contains graph 1"),
        ("batch_size", lambda d: 2.0, "expected an integer"),
    ],
)
def test_bad_argument_is_refused_by_name(entry, data, name, spoil, message):
    with pytest.raises((TypeError, ValueError), match=message) as error:
        call(entry, data, **{name: spoil(data)})
    assert name in str(error.value)


@pytest.mark.parametrize(
    ("name", "restate"),
    [
        ("edge_index", lambda d: d.edge_index.int()),
        ("edge_index", lambda d: d.edge_index.t().contiguous().t()),
        ("edge_index", lambda d: EdgeIndex(d.edge_index)),
        ("x", lambda d: d.x.t().contiguous().t()),
        ("x", lambda d: (d.x, d.x)),
        ("x", lambda d: [d.x, d.x]),
        ("edge_weight", lambda d: d.edge_weight[:, None]),
        ("batch", lambda d: d.batch.to(torch.uint8)),
        ("batch_size", lambda d: None),
        ("batch_size", lambda d: torch.tensor(2)),
    ],
)
def test_equivalent_argument_gives_the_same_result(entry, data, name, restate):
    assert_close(call(entry, data, **{name: restate(data)}), call(entry, data))


class Table:
    """Like a pandas DataFrame, it converts to an array but not to a tensor."""

    def __init__(self, tensor):
        self.array = tensor.numpy()

    def __array__(self, dtype=None, copy=None):
        return self.array


@pytest.mark.parametrize(
    ("name", "restate"),
    [
        ("edge_index", lambda d: tuple(d.edge_index)),
        ("edge_index", lambda d: list(d.edge_index)),
        ("edge_index", lambda d: list(d.edge_index.t())),
        ("edge_index", lambda d: tuple(d.edge_index.numpy())),
        ("edge_index", lambda d: (d.edge_index[0], d.edge_index[1].tolist())),
        ("edge_index", lambda d: list(map(tuple, d.edge_index.t().tolist()))),
        ("edge_index", lambda d: d.edge_index.numpy()),
        ("edge_index", lambda d: d.edge_index.t().double()),
        ("x", lambda d: Table(d.x)),
        ("x", lambda d: list(d.x)),
        ("x", lambda d: d.x.to_sparse()),
        ("edge_attr", lambda d: list(d.edge_attr)),
        ("edge_weight", lambda d: list(d.edge_weight)),
        ("batch", lambda d: d.batch.tolist()),
        ("batch", lambda d: list(d.batch)),
    ],
)
def test_following_the_advice_gives_the_right_result(entry, data, name, restate):
    value = restate(data)
    for _ in range(2):
        try:
            call(entry, data, **{name: value})
        except (TypeError, ValueError) as error:
            (code,) = re.findall(r"; pass (\S+)$", str(error))
            value = eval(code, {"torch": torch, "numpy": numpy, name: value})
    assert_close(call(entry, data, **{name: value}), call(entry, data))


def test_the_advice_for_an_axis_left_by_an_embedding(build, data):
    with pytest.raises(ValueError, match=r"x has shape \[7, 1, 3\].*pass x.flatten\(1\)$"):
        call(build(3, edge_dim=2), data, x=data.x[:, None])


@pytest.mark.parametrize(
    "adj",
    [torch.eye(3), torch.eye(2), torch.eye(3).long(), torch.ones(2, 4, 4), torch.ones(1, 3, 3, 2)],
)
def test_a_dense_adjacency_is_known_without_x(build, adj):
    with pytest.raises(ValueError, match=r"dense adjacency.*dense_to_sparse.*from_padded"):
        build(0)(None, adj)


def test_the_advice_for_a_dense_adjacency_works(build):
    module, data = build(3), random_batch([3, 4])
    adj = to_dense_adj(data.edge_index, data.batch, data.edge_weight)
    x, mask = to_dense_batch(data.x, data.batch)
    edge_index, weight = dense_to_sparse(adj, mask)
    assert_close(
        module(x[mask], edge_index, edge_weight=weight, batch=mask.nonzero()[:, 0]),
        call(module, data, edge_attr=None),
    )
    assert GraphTensor.from_padded(adj.unsqueeze(-1), mask).sizes.tolist() == [3, 4]


def test_wrong_widths_name_the_option_to_change(build, data):
    with pytest.raises(ValueError, match=r"^x .*in_channels=3"):
        call(build(5, edge_dim=2), data)
    with pytest.raises(ValueError, match=r"^edge_attr .*edge_dim=2"):
        call(build(3), data)
    with pytest.raises(ValueError, match=r"^edge_attr is missing.*expected 2"):
        call(build(3, edge_dim=2), data, edge_attr=None)
    with pytest.raises(ValueError, match=r"^edge_attr .*edge_weight=.*edge_dim=1"):
        call(build(3), data, edge_attr=data.edge_weight)


def test_vectors_are_one_channel(build):
    data, module = random_batch([3, 4], channels=1, edge_dim=1), build(1, edge_dim=1)
    flat = call(module, data, x=data.x[:, 0], edge_attr=data.edge_attr[:, 0])
    assert_close(flat, call(module, data))


def test_no_features_and_unit_weights_are_the_defaults(build, data):
    module, ones = build(0), torch.ones(data.num_edges, dtype=torch.long)
    assert_close(
        module(None, data.edge_index, batch=data.batch),
        module(torch.empty(7, 0), data.edge_index, edge_weight=ones, batch=data.batch),
    )


def test_batch_in_the_third_place_is_refused(build, data):
    with pytest.raises(TypeError, match="batch=batch"):
        build(3)(data.x, data.edge_index, data.batch)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_batch_left_out_is_refused_and_none_is_one_graph(entry, data, batch_size):
    given = {name: data[name] for name in ("x", "edge_index", "edge_attr", "edge_weight")}
    with pytest.raises(ValueError, match=r"^batch is left out"):
        entry(**given, batch_size=batch_size)
    expected = call(entry, data, batch=torch.zeros_like(data.batch), batch_size=1)
    assert_close(entry(**given, batch=None, batch_size=batch_size), expected)
    with using_batch(None):
        assert_close(entry(**given, batch_size=batch_size), expected)


def pairs():
    return GraphTensor.from_list([torch.zeros(2, 2, 1), torch.zeros(3, 3, 1)])


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: pairs().at(torch.tensor([[0], [2]])), r"^index\[:, 0\] joins"),
        (lambda: pairs().at(torch.tensor([[0], [5]])), "^index contains node 5"),
        (lambda: pairs().at(torch.tensor([[0], [-1]])), "^index contains -1"),
        (lambda: pairs().at(torch.tensor([[0], [0], [0]])), "^index has shape"),
        (lambda: pairs().with_values(torch.zeros(5, 1)), "^values has shape"),
        (lambda: GraphTensor.from_sparse(torch.tensor([[0], [1]]), torch.ones(2)), "^values"),
        (
            lambda: GraphTensor.from_sparse(
                torch.tensor([[0], [0], [1]]), torch.ones(1), torch.tensor([0, 1])
            ),
            r"^index\[:, 0\] joins",
        ),
        (
            lambda: GraphTensor.from_pyg(torch.ones(2), torch.tensor([[0], [1]]), num_nodes=3),
            "^x has shape",
        ),
        (lambda: GraphTensor.from_set(torch.ones(2), batch_size=2), "pass batch too"),
        (lambda: pairs().to(torch.long), "^target is torch.int64"),
        (lambda: GraphTensor.from_padded(*pairs().to_padded(), torch.zeros(5).long()), "^batch"),
        (lambda: GraphTensor.from_padded(*pairs().to_padded(), pairs().batch * 10**12), "^batch"),
        (lambda: GraphTensor.from_list(pairs().to_list(), batch=pairs().batch[None]), "^batch"),
        (lambda: GraphTensor.from_list([]), "^tensors is empty"),
        (lambda: GraphTensor.from_list([torch.zeros(2, 3, 1)]), r"^tensors\[0\]"),
        (lambda: GraphTensor.from_list([torch.zeros(2, 2), torch.zeros(3, 3)]), r"^tensors\[1\]"),
        (lambda: GraphTensor.from_list([torch.zeros(2, 1), torch.zeros(1)]), r"^tensors\[1\]"),
        (lambda: GraphTensor.from_list([torch.zeros(2)]), "pass sizes"),
        (lambda: GraphTensor.from_list([torch.zeros(2, 1)], [3]), "sizes"),
        (lambda: GraphTensor.from_list([torch.zeros(2)], [3, 3]), "^sizes"),
        (lambda: GraphTensor.from_padded(torch.zeros(1, 2, 1), torch.ones(1, 2)), "^mask"),
        (lambda: GraphTensor.from_padded(torch.zeros(1, 2, 3, 1), torch.ones(1, 2) > 0), "^dense"),
    ],
)
def test_graph_tensor_refuses_by_name(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()
