"""``aggr="max"`` and ``"min"``. Where torch-scatter is installed, each test runs both ways."""

from importlib.util import find_spec
from itertools import product
from math import inf, nan

import pytest
import torch
import twins
from helpers import (
    assert_quadratic_memory,
    assert_same_values_and_gradients,
    assert_second_derivatives,
    call,
    random_batch,
    random_dense,
    randomise,
)
from torch.testing import assert_close

from pyg_univgnn import Basis, GraphTensor
from pyg_univgnn._kernels.reference import maxima, tiles
from pyg_univgnn.nn import EquivariantLinear, UniversalGNN, UniversalLayer

SIZES = [3, 1, 4, 0, 2, 3]
both = pytest.mark.parametrize("aggr", ["max", "min"])


@pytest.fixture(
    autouse=True, params=["torch", *["torch_scatter"] * bool(find_spec("torch_scatter"))]
)
def backend(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(maxima, "_torch_scatter_max", lambda: None)
    return request.param


def with_ties(tensors):
    return [tensor.detach().round().requires_grad_() for tensor in tensors]


def assert_equals_twin(layer, twin, tensors):
    actual = layer(GraphTensor.from_list(tensors, SIZES)).to_list()
    expected = [twin(layer, dense, n) for dense, n in zip(tensors, SIZES, strict=True)]
    assert_same_values_and_gradients(actual, expected, [*tensors, *layer.parameters()])


def test_torch_scatter_is_used_if_installed(backend):
    with torch.autograd.profiler.profile() as profile:
        EquivariantLinear(1, 1, aggr="max")(GraphTensor.from_list([torch.randn(3, 3, 1)]))
    names = {event.name for event in profile.function_events}
    assert ("torch_scatter::scatter_max" in names) == (backend == "torch_scatter")


@both
@pytest.mark.parametrize("prepare", [list, with_ties])
@pytest.mark.parametrize(("k", "out"), [(k, out) for k in range(5) for out in range(6 - k)])
def test_linear_equals_its_twin(k, out, prepare, aggr):
    layer = randomise(EquivariantLinear(2, 3, in_order=k, out_order=out, aggr=aggr))
    assert_equals_twin(layer, twins.linear, prepare(random_dense(SIZES, k, 2)))


@both
@pytest.mark.parametrize("entries", [20, tiles.CPU_TILE_ENTRIES])
@pytest.mark.parametrize("act", [torch.cos, torch.relu], ids=["distinct", "tied"])
@pytest.mark.parametrize(
    ("in_order", "order", "out_order"), [*product([1, 2], [0, 1, 2, 3], [0, 1, 2]), (1, 4, 1)]
)
def test_universal_layer_equals_its_twin(
    in_order, order, out_order, act, entries, aggr, monkeypatch
):
    monkeypatch.setattr(tiles, "CPU_TILE_ENTRIES", entries)
    layer = UniversalLayer(
        2, 2, 2, in_order=in_order, order=order, out_order=out_order, act=act, aggr=aggr
    )
    assert_equals_twin(
        randomise(layer),
        lambda *arguments: twins.universal_layer(*arguments, act),
        random_dense(SIZES, in_order, 2),
    )


@both
def test_ties_across_tiles_share_the_gradient(aggr, monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE_ENTRIES", 16)
    layer = randomise(UniversalLayer(1, 2, 1, order=3, out_order=1, act=torch.square, aggr=aggr))
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.mul_(4).round_()  # Integers tie in whatever order they are added.
    assert_equals_twin(
        layer,
        lambda *arguments: twins.universal_layer(*arguments, torch.square),
        with_ties(random_dense(SIZES, 2, 1)),
    )


@both
@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("width", [7, 16])
def test_gradients_share_the_symmetry_of_a_cycle(width, order, aggr):
    step = torch.eye(9).roll(1, 0)
    cycle = (step + step.T).unsqueeze(-1).requires_grad_()
    for _ in range(5):
        out = UniversalLayer(1, width, 1, order=order, aggr=aggr)(GraphTensor.from_list([cycle]))
        (grad,) = torch.autograd.grad(out.values, cycle)
        assert_close(grad.roll((1, 1), (0, 1)), grad)


@both
def test_an_activation_may_round_differently_on_the_way_back(aggr):
    def act(z):
        return z.sigmoid() * factor

    factor, x, grads = 1, GraphTensor.from_list(random_dense(SIZES, 2, 1)), []
    layer = UniversalLayer(1, 4, 1, order=3, act=act, aggr=aggr).double()
    out = layer(x).values.sum()
    for factor in (1, 1 - 2**-52, 1 + 2**-52):  # noqa: B007
        grads.append(torch.autograd.grad(out, x.values, retain_graph=True))
        assert_close(grads[-1], grads[0])


@both
@pytest.mark.parametrize("special", [nan, inf, -inf, torch.finfo().min, torch.finfo().max])
def test_special_values_pool_as_in_torch(special, aggr):
    layer = EquivariantLinear(1, 1, in_order=1, out_order=0, aggr=aggr)
    torch.nn.init.ones_(layer.weight)
    sets = [torch.tensor(row).unsqueeze(1) for row in ([special], [1, special, -2], [3.0, 4])]
    expected = torch.stack([getattr(torch, f"a{aggr}")(each, 0) for each in sets])
    assert_close(layer(GraphTensor.from_list(sets)).values, expected, equal_nan=True)


def test_row_maxima_by_example():
    layer = EquivariantLinear(1, 1, out_order=1, aggr="max")
    torch.nn.init.zeros_(layer.weight)
    layer.weight.data[[str(operator) for operator in Basis(2, 1)].index("ij->i")] = 1
    dense = torch.tensor([[-3.0, -1], [2, 2]], requires_grad=True)
    out = layer(GraphTensor.from_list([dense.unsqueeze(-1)])).values
    out.sum().backward()
    assert out.flatten().tolist() == [-1, 2]
    assert dense.grad.tolist() == [[0, 1], [0.5, 0.5]]


@both
@pytest.mark.parametrize("order", [2, 3])
def test_second_derivatives(order, aggr):
    layer = randomise(UniversalLayer(1, 2, 1, order=order, out_order=1, aggr=aggr))
    assert_second_derivatives(layer, GraphTensor.from_list(random_dense([2, 3], 2, 1)))


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("level", ["graph", "node", "edge"])
def test_model_trains_in_lower_precision(level, dtype, aggr):
    model = UniversalGNN(3, (4, 5), 2, order=(2, 3), level=level, edge_dim=2, aggr=aggr)
    data = random_batch([9, 0, 2, 1])
    out = call(model.to(dtype), data)
    out.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    expected = call(model.double(), data)
    assert (out - expected).norm() < 10 * torch.finfo(dtype).eps * expected.norm()


def test_memory_grows_with_the_square_of_the_size():
    layer = UniversalLayer(1, 8, 1, order=3, out_order=1, aggr="max")
    assert_quadratic_memory(
        lambda n: layer(GraphTensor.from_list([torch.randn(n, n, 1)])).values, 60
    )
