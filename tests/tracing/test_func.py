"""``torch.func`` and vectorised derivatives give autograd's values."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian
from torch.func import functional_call, grad, jacrev, jvp, stack_module_state, vmap
from torch.testing import assert_close
from traced import MODULES, arguments, assert_same, every_module, quiet

from pyg_univgnn import GraphTensor, einsum, set_limits
from pyg_univgnn.nn import UniversalLayer

pytestmark = quiet
both_widths = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def rows(out):
    return out.values if isinstance(out, GraphTensor) else out


def function_of(name, argument, dtype=torch.float64):
    module, given = MODULES[name]().to(dtype), arguments([3, 0, 2], dtype)
    return lambda value: rows(module(**given | {argument: value})).sin(), given[argument]


@every_module
@both_widths
def test_gradients_of_stacked_weights(name, dtype):
    modules, given = [MODULES[name]().to(dtype) for _ in range(3)], arguments([4, 1, 5], dtype)

    def loss(weights):
        return rows(functional_call(modules[0], weights, (), given)).square().mean()

    weights = stack_module_state(modules)[0]
    losses, gradients = vmap(loss)(weights), vmap(grad(loss))(weights)
    for place, module in enumerate(modules):
        own = dict(module.named_parameters())
        expected = torch.autograd.grad(value := loss(own), list(own.values()))
        assert_same(
            [losses[place], *(each[place] for each in gradients.values())], [value, *expected]
        )
        assert_same(list(grad(loss)(own).values()), expected)


@every_module
@pytest.mark.parametrize("argument", ["x", "edge_attr"])
def test_jacobians_and_stacked_inputs(name, argument):
    function, value = function_of(name, argument)
    expected = jacobian(function, value)
    assert_close(jacrev(function)(value), expected)
    assert_close(jacobian(function, value, vectorize=True), expected)
    stacked = torch.stack([value, 2 * value])
    assert_close(vmap(function)(stacked), torch.stack(list(map(function, stacked))))


@every_module
@both_widths
def test_hessians(name, dtype):
    function, x = function_of(name, "x", dtype)

    def total(x):
        return function(x).sum()

    expected = hessian(total, x)
    assert expected.abs().max() > 0
    assert_same([hessian(total, x, vectorize=True), jacrev(grad(total))(x)], [expected] * 2, 1e-3)


@every_module
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_forward_mode_is_an_error_and_never_zero(name, mode):
    function, x = function_of(name, "x")
    with mode():
        with pytest.raises(NotImplementedError, match="no forward-mode"):
            jvp(function, (x,), (x,))
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
            function(forward_ad.make_dual(x, x))


def test_a_graph_tensor_is_an_argument_and_a_result():
    def triangles(a):
        return einsum("ij,jk,ki->", a, a, a).values.sum()

    a = GraphTensor.from_list([torch.randn(n, n, 2) for n in (3, 1, 4)])
    assert_close(grad(triangles)(a).to_list(), (3 * einsum("jk,ki->ij", a, a)).to_list())


def test_only_a_second_derivative_stores_the_hidden_tensor():
    layer, x = UniversalLayer(1, 4, 1, order=4), GraphTensor.from_list([torch.randn(30, 30, 1)])

    def first(rows):
        return grad(lambda rows: layer(x.with_values(rows)).values.sum())(rows).square().sum()

    leaf = x.values.clone().requires_grad_()
    (expected,) = torch.autograd.grad(layer(x.with_values(leaf)).values.sum(), leaf)
    with set_limits(memory=layer.estimate_cost(30).memory):
        assert_close(first(x.values), expected.square().sum(), rtol=1e-4, atol=0)
        with pytest.raises(ValueError, match="stores a hidden tensor of order 4"):
            grad(first)(x.values)
