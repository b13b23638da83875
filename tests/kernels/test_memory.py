"""Large matrices take another allocator and another product, with the same results."""

import pytest
import torch
from helpers import assert_same_values_and_gradients, random_dense, randomise, shares_of
from torch.testing import assert_close

from pyg_univgnn import GraphTensor
from pyg_univgnn._kernels import memory
from pyg_univgnn._kernels.numba import rowwise_loop
from pyg_univgnn._ops.matmul import matmul
from pyg_univgnn.nn import EquivariantLinear, UniversalLayer


@pytest.fixture
def all_large(monkeypatch):
    monkeypatch.setattr(memory, "LARGE", 1)


@pytest.mark.parametrize("shape", [(0, 3), (1,), (5, 7, 3), (memory.LARGE + 1,)], ids=str)
def test_memory_starts_on_a_cache_line(shape, all_large):
    tensor = memory.empty(*shape)
    assert (tensor.shape, tensor.dtype, tensor.data_ptr() % 64) == (shape, torch.float32, 0)


@pytest.mark.parametrize("wanted", [(True, True), (True, False), (False, True)], ids=str)
@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (3, 48), (32, 5), (16, 16)], ids=str)
def test_product_and_its_two_derivatives(shape, wanted, all_large):
    factors = [torch.randn(7, shape[0]), torch.randn(shape)]
    inputs = [factor.requires_grad_() for factor, want in zip(factors, wanted, strict=True) if want]
    results = []
    for product in (matmul, torch.matmul):
        out = product(*factors).add_(1)
        results.append([out, *torch.autograd.grad(out.sin().sum(), inputs, create_graph=True)])
    assert_same_values_and_gradients(*results, inputs, tolerance=1e-4)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "build",
    [lambda: EquivariantLinear(3, 2), lambda: UniversalLayer(3, 4, 2, order=3, out_order=2)],
)
def test_layers_do_not_notice(build, dtype, autocast, monkeypatch):
    layer, results = randomise(build(), dtype), []
    x = GraphTensor.from_list(random_dense([4, 1, 6], 2, 3, dtype))
    for _ in range(2):
        with torch.autocast("cpu", enabled=autocast):
            out = layer(x).values
        results.append([out, *torch.autograd.grad(out.sum(), [x.values, *layer.parameters()])])
        monkeypatch.setattr(memory, "LARGE", 1)
    assert_close(*results, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("shape", [(8, 96), (48, 3)], ids=str)
def test_narrow_products_are_compiled(shape, all_large, monkeypatch):
    calls = shares_of(monkeypatch, rowwise_loop, "run")
    factors = [torch.randn(150, shape[0]).requires_grad_(), torch.randn(shape).requires_grad_()]
    assert_same_values_and_gradients([matmul(*factors)], [torch.matmul(*factors)], factors, 1e-4)
    assert len(calls) == 3
