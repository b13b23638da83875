import pytest
import torch
import twins
from helpers import OperationLog, assert_same_values_and_gradients, random_dense, randomise
from torch.testing import assert_close

from pyg_univgnn import GraphTensor
from pyg_univgnn.nn import EquivariantLinear

ORDERS = [(k, total - k) for total in range(7) for k in range(total + 1)]
MODES = [("diagram", "mean"), ("diagram", "sum"), ("orbit", "sum")]
SIZES = [3, 1, 4, 0, 2, 3]


def single_operators(in_order, out_order, basis, aggr):
    """A layer whose output channel p is operator p alone."""
    count = len(twins.growth_strings(in_order + out_order))
    layer = EquivariantLinear(
        1, count, in_order=in_order, out_order=out_order, aggr=aggr, basis=basis, bias=False
    ).double()
    layer.load_state_dict({"weight": torch.eye(count).unsqueeze(1)})
    return layer


def assert_equals_twin(layer, tensors, tolerance=1e-9):
    actual = layer(GraphTensor.from_list(tensors, SIZES)).to_list()
    expected = [twins.linear(layer, dense, n) for dense, n in zip(tensors, SIZES, strict=True)]
    assert_same_values_and_gradients(actual, expected, [*tensors, *layer.parameters()], tolerance)


@pytest.mark.parametrize(("basis", "aggr"), MODES)
@pytest.mark.parametrize(("in_order", "out_order"), ORDERS)
def test_each_operator_equals_its_twin(in_order, out_order, basis, aggr):
    layer = single_operators(in_order, out_order, basis, aggr)
    assert_equals_twin(layer, random_dense(SIZES, in_order, 1))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 2e-3)])
@pytest.mark.parametrize(("basis", "aggr"), MODES)
@pytest.mark.parametrize(("in_order", "out_order"), ORDERS)
def test_layer_equals_its_twin(in_order, out_order, basis, aggr, dtype, tolerance):
    layer = EquivariantLinear(3, 2, in_order=in_order, out_order=out_order, aggr=aggr, basis=basis)
    tensors = random_dense(SIZES, in_order, 3, dtype)
    assert_equals_twin(randomise(layer, dtype), tensors, tolerance)


@torch.no_grad()
def rank_of_operators(in_order, out_order, n, basis):
    """The rank of the package's own operators on random inputs, which can only lose rank."""
    layer = single_operators(in_order, out_order, basis, "sum")
    # Operators with one target differ only in what they pool, so each source needs an input.
    sizes = [n] * (2 + len(twins.growth_strings(min(in_order + 1, in_order + out_order))))
    out = layer(GraphTensor.from_list(random_dense(sizes, in_order, 1), sizes)).values
    return int(torch.linalg.matrix_rank(out, rtol=1e-11))


@pytest.mark.parametrize("basis", ["diagram", "orbit"])
@pytest.mark.parametrize(("in_order", "out_order"), ORDERS)
@pytest.mark.slow
def test_rank_is_the_bell_number(in_order, out_order, basis):
    total = in_order + out_order
    rank = rank_of_operators(in_order, out_order, max(total, 1), basis)
    assert rank == [1, 1, 2, 5, 15, 52, 203][total]


def test_small_graphs_keep_only_the_partitions_that_fit():
    assert [rank_of_operators(2, 2, n, "diagram") for n in (1, 2, 3)] == [1, 8, 14]


@pytest.mark.parametrize(("in_order", "out_order"), [(2, 2), (3, 1), (1, 3), (0, 2)])
def test_second_derivatives(in_order, out_order):
    layer = randomise(EquivariantLinear(2, 1, in_order=in_order, out_order=out_order))
    x = GraphTensor.from_list(random_dense([2, 1, 3], in_order, 2), [2, 1, 3])
    assert torch.autograd.gradgradcheck(
        lambda values: layer(x.with_values(values)).values.square(), [x.values]
    )


@pytest.mark.parametrize("n", [4, 20])
@pytest.mark.parametrize("orders", [(1, 1), (1, 2), (2, 0), (2, 1), (2, 2), (2, 3), (3, 1), (3, 3)])
def test_new_layer_gives_outputs_of_order_one(orders, n):
    layer = EquivariantLinear(16, 32, in_order=orders[0], out_order=orders[1])
    # Half the variance is shared within a graph: a mean rightly removes the rest.
    tensors = [(torch.randn(*[n] * orders[0], 16) + torch.randn(16)) / 2**0.5 for _ in range(4)]
    assert 0.5 < layer(GraphTensor.from_list(tensors)).values.std() < 2


def test_number_of_operations_does_not_grow_with_the_batch():
    layer = EquivariantLinear(2, 2)

    def operations(sizes):
        x = GraphTensor.from_list(random_dense(sizes, 2, 2, torch.float32))
        x = x.with_values(x.values.detach().requires_grad_())
        with OperationLog() as log:
            layer(x).values.sum().backward()
        return log.count

    operations([1])  # The first call also builds constants and gradients.
    assert operations(range(1, 40)) == operations([2, 3])


def test_half_precision_means_do_not_overflow():
    layer = EquivariantLinear(1, 1, out_order=0, bias=False).half()
    layer.load_state_dict({"weight": torch.tensor([0.0, 1.0]).view(2, 1, 1)})
    out = layer(GraphTensor.from_list([torch.ones(300, 300, 1).half()]))
    assert_close(out.values, torch.ones(1, 1).half())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aggr": "median"}, "aggr"),
        ({"basis": "fourier"}, "basis"),
        ({"basis": "orbit"}, "aggr='sum'"),
        ({"in_order": -1}, "in_order"),
        ({"out_channels": 0}, "out_channels"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        EquivariantLinear(**{"in_channels": 2, "out_channels": 2} | options)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.zeros(3, 3, 2), "expected a GraphTensor"),
        (GraphTensor.from_list([torch.zeros(3, 2)]), "in_order=1"),
        (GraphTensor.from_list([torch.zeros(3, 3, 5)]), "in_channels=5"),
        (GraphTensor.from_list([torch.zeros(3, 3, 2).double()]), "dtype"),
    ],
)
def test_wrong_input_is_refused(x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        EquivariantLinear(2, 2)(x)
