import networkx as nx
import pytest
import torch
import twins
from helpers import (
    assert_quadratic_memory,
    assert_same_values_and_gradients,
    assert_second_derivatives,
    random_dense,
    randomise,
)
from torch.testing import assert_close

from pyg_univgnn import Basis, GraphTensor
from pyg_univgnn.nn import KroneckerLayer, UniversalLayer

SIZES = [3, 1, 4, 0, 2, 3]


def assert_equals_twin(layer, act=torch.sigmoid, sizes=SIZES, dtype=torch.float64, tolerance=1e-9):
    randomise(layer, dtype)
    tensors = random_dense(sizes, layer.in_order, layer.in_channels, dtype)
    actual = layer(GraphTensor.from_list(tensors, sizes)).to_list()
    expected = [
        twins.kronecker_layer(layer, dense, n, act) for dense, n in zip(tensors, sizes, strict=True)
    ]
    assert_same_values_and_gradients(actual, expected, [*tensors, *layer.parameters()], tolerance)


@pytest.mark.parametrize("aggr", ["mean", "sum"])
@pytest.mark.parametrize(
    ("orders", "out_order"),
    [
        (orders, out_order)
        for orders in [
            *((k,) for k in range(3)),
            *((0, 0), (0, 2), (1, 1), (1, 2), (2, 1), (2, 2), (3, 1), (2, 3), (3, 3)),
            *((1, 1, 1), (1, 0, 2), (2, 1, 2), (2, 2, 2), (1, 2, 1, 1)),
        ]
        for out_order in range(4)
        if sum(orders) + out_order <= 6
    ],
    ids=str,
)
def test_equals_its_twin_at_every_order(orders, out_order, aggr):
    assert_equals_twin(KroneckerLayer(2, 3, 2, orders=orders, out_order=out_order, aggr=aggr))


@pytest.mark.parametrize(
    ("orders", "out_order"), [((2, 2, 2), 1), ((2, 2), 3), ((3, 2), 2)], ids=str
)
def test_equals_its_twin_with_seven_positions(orders, out_order):
    assert_equals_twin(KroneckerLayer(1, 2, 1, orders=orders, out_order=out_order), sizes=[3, 2])


@pytest.mark.parametrize("in_order", [0, 1, 3])
def test_equals_its_twin_on_sets_and_hypergraphs(in_order):
    assert_equals_twin(KroneckerLayer(2, 3, 2, in_order=in_order, out_order=1))


@pytest.mark.parametrize(
    ("act", "twin"),
    [("relu", torch.relu), ("cos", torch.cos), (torch.relu_, torch.relu), (torch.tanh, torch.tanh)],
)
def test_activations_in_single_precision(act, twin):
    layer = KroneckerLayer(2, 3, 2, out_order=2, act=act)
    assert_equals_twin(layer, twin, dtype=torch.float32, tolerance=1e-4)


def test_one_factor_is_equation_1():
    universal = randomise(UniversalLayer(2, 3, 2, order=3, out_order=1))
    kronecker = KroneckerLayer(2, 3, 2, orders=[3], out_order=1).double()
    weights = universal.state_dict().items()
    kronecker.load_state_dict(
        {k.replace("lift.3", "lift.0").replace("project.3", "project"): w for k, w in weights}
    )
    x = GraphTensor.from_list(random_dense(SIZES, 2, 2))
    assert_close(kronecker(x).values, universal(x).values)


def choose(linear, operator, weight):
    operators = list(map(str, Basis(linear.in_order, linear.out_order)))
    with torch.no_grad():
        linear.weight.zero_()[operators.index(operator)] = weight


@pytest.mark.parametrize(
    ("out_order", "operator", "share"), [(0, "ijjkki->", 1), (1, "ijjkki->i", 1 / 2)]
)
def test_chosen_weights_count_triangles_exactly(out_order, operator, share):
    layer = KroneckerLayer(1, 1, 1, orders=(2, 2, 2), out_order=out_order, act="relu", aggr="sum")
    for lift in layer.lift:
        choose(lift, "ij->ij", 1)
    choose(layer.project, operator, share)
    graphs = [nx.gnp_random_graph(n, 0.4, seed=n) for n in (12, 2, 30, 12, 7)]
    dense = [torch.tensor(nx.to_numpy_array(graph)).float().unsqueeze(-1) for graph in graphs]
    counts = [list(nx.triangles(graph).values()) for graph in graphs]
    # A triangle is six closed walks, and is counted at three nodes.
    expected = counts if out_order else [[2 * sum(each)] for each in counts]
    assert max(map(max, counts)) > 10
    assert [
        out.flatten().tolist() for out in layer(GraphTensor.from_list(dense)).to_list()
    ] == expected


def test_two_factors_count_common_neighbours_exactly():
    layer = KroneckerLayer(1, 1, 1, out_order=2, act="relu", aggr="sum")
    for lift in layer.lift:
        choose(lift, "ij->ij", 1)
    choose(layer.project, "ijjk->ik", 1)
    adjacency = (torch.rand(20, 20) < 0.3).float()
    (out,) = layer(GraphTensor.from_list([adjacency.unsqueeze(-1)])).to_list()
    assert torch.equal(out.squeeze(-1), adjacency @ adjacency)


@pytest.mark.parametrize(
    ("orders", "out_order"), [((2, 2), 2), ((2, 2), 0), ((2, 2, 2), 1)], ids=str
)
def test_memory_grows_with_the_square_of_the_size(orders, out_order):
    layer = KroneckerLayer(1, 2, 1, orders=orders, out_order=out_order)
    assert_quadratic_memory(
        lambda n: layer(GraphTensor.from_list([torch.randn(n, n, 1)])).values, 50
    )


def test_second_derivatives():
    layer = randomise(KroneckerLayer(1, 2, 1, out_order=2))
    assert_second_derivatives(layer, GraphTensor.from_list(random_dense([2, 3], 2, 1)))


@pytest.mark.parametrize("sizes", [[], [0], [0, 0]], ids=str)
def test_no_nodes_still_reach_every_weight(sizes):
    layer = KroneckerLayer(1, 2, 1, out_order=2)
    nothing = torch.empty(2, 0, dtype=torch.long)
    out = layer(GraphTensor.from_pyg(None, nothing, None, nothing[0], len(sizes)))
    out.values.sum().backward()
    assert out.sizes.tolist() == sizes
    assert all(parameter.grad.eq(0).all() for parameter in layer.parameters())


@pytest.mark.parametrize("n", [3, 60])
@pytest.mark.parametrize("out_order", [0, 1, 2])
def test_a_new_layer_gives_outputs_of_order_one(out_order, n):
    layer = KroneckerLayer(8, 16, 16, out_order=out_order)
    out = layer(GraphTensor.from_list([torch.randn(n, n, 8)])).values
    assert 0.1 < out.square().mean().sqrt() < 2


@pytest.mark.parametrize("mode", ["autocast", "cast"])
def test_sums_past_the_range_of_float16(mode):
    layer = KroneckerLayer(1, 2, 2, out_order=2, act=lambda z: 40 + z).requires_grad_(False)
    x = GraphTensor.from_list([torch.rand(80, 80, 1).half()])
    expected = layer.half().double()(x.to(torch.float64)).values
    with torch.autocast("cpu", torch.float16, enabled=mode == "autocast"):
        out = (layer.half() if mode == "cast" else layer.float())(x).values
    assert (out - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"orders": 2}, "orders is 2, expected one order for each factor"),
        ({"orders": ()}, "orders is empty"),
        ({"orders": (2, -1)}, "in orders is -1"),
        ({"orders": (2, 2.0)}, "in orders is 2.0"),
        ({"orders": (3, 3, 3), "out_order": 2}, "add up to 11"),
        ({"aggr": "max"}, "aggr is 'max', expected one of 'mean', 'sum'"),
        ({"act": "softmax"}, "not pointwise"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        KroneckerLayer(1, 2, 1, **options)
