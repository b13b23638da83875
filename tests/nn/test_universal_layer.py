import json
from itertools import product
from pathlib import Path

import numpy as np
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

from pyg_univgnn import GraphTensor
from pyg_univgnn._kernels.reference import tiles
from pyg_univgnn.nn import UniversalLayer

REFERENCE = Path(__file__).parents[3] / "shared/data/reference/one_layer_networks.json"
BELL = [1, 1, 2, 5, 15, 52, 203]
SIZES = [3, 1, 5, 0, 2, 3, 2, 2]


def assert_equals_twin(layer, act=torch.sigmoid, dtype=torch.float64, tolerance=1e-9):
    randomise(layer, dtype)
    tensors = random_dense(SIZES, layer.in_order, layer.in_channels, dtype)
    actual = layer(GraphTensor.from_list(tensors, SIZES)).to_list()
    expected = [
        twins.universal_layer(layer, dense, n, act) for dense, n in zip(tensors, SIZES, strict=True)
    ]
    assert_same_values_and_gradients(actual, expected, [*tensors, *layer.parameters()], tolerance)


@pytest.mark.parametrize(
    ("in_order", "order", "out_order"),
    [(d, k, out) for d, k, out in product(range(4), range(5), range(4)) if k + max(d, out) <= 6],
)
def test_equals_its_twin_at_every_order(in_order, order, out_order):
    assert_equals_twin(UniversalLayer(2, 3, 2, in_order=in_order, order=order, out_order=out_order))


@pytest.mark.parametrize("entries", [1, 50, 120])
@pytest.mark.parametrize("out_order", [0, 1, 2])
@pytest.mark.parametrize(("in_order", "order"), [(1, 2), (1, 3), (2, 3), (2, 4)])
def test_result_does_not_depend_on_the_tiling(in_order, order, out_order, entries, monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE_ENTRIES", entries)
    assert_equals_twin(UniversalLayer(2, 3, 2, in_order=in_order, order=order, out_order=out_order))


@pytest.mark.parametrize("basis", ["diagram", "orbit"])
@pytest.mark.parametrize("out_order", [0, 1, 2])
def test_mixed_orders_and_sums_equal_their_twin(out_order, basis):
    assert_equals_twin(
        UniversalLayer(
            2, (2, 3, 1, 1), 2, order=(1, 3, 2, 4), out_order=out_order, aggr="sum", basis=basis
        )
    )


@pytest.mark.parametrize(
    ("act", "twin"),
    [
        ("relu", torch.relu),
        ("cos", torch.cos),
        ("swish", torch.nn.functional.silu),
        (torch.tanh, torch.tanh),
        (torch.nn.SiLU(inplace=True), torch.nn.functional.silu),
        (torch.relu_, torch.relu),
        (torch.nn.Hardtanh(-5, 5, inplace=True), lambda z: z.clamp(-5, 5)),
    ],
)
@pytest.mark.parametrize("order", [2, 3])
def test_activations_in_single_precision(order, act, twin):
    layer = UniversalLayer(2, 3, 2, order=order, out_order=1, act=act)
    assert_equals_twin(layer, twin, torch.float32, 1e-4)


@pytest.mark.parametrize(
    ("act", "reason"),
    [
        ("rrelu", "random"),
        (torch.nn.RReLU().eval(), "random"),
        (torch.nn.Dropout(1e-6), "random"),
        ("prelu", "parameters"),
        (torch.nn.PReLU().forward, "parameters"),
        ("softmax", "not pointwise"),
        (lambda x: x - x.mean(0), "not pointwise"),
        ("glu", "entry by entry"),
        (torch.pow, "entry by entry"),
        (np.tanh, "entry by entry"),
        (lambda z: (z > 0).to(z.dtype), "no gradient"),
        ("no such thing", "cannot build"),
        (None, "expected a name"),
        (torch.nn.ReLU, "module instance"),
    ],
)
def test_activations_that_cannot_be_recomputed_are_refused(act, reason):
    with pytest.raises((TypeError, ValueError), match=f"^act .*{reason}"):
        UniversalLayer(1, 2, 1, act=act)


@pytest.mark.parametrize(
    ("hidden_channels", "order"), [((2, 3), 2), (2, (2, 3)), ((2, 3), (2, 2)), ((), ()), (2, -1)]
)
def test_orders_and_widths_must_pair_up(hidden_channels, order):
    with pytest.raises(ValueError, match=r"^order is"):
        UniversalLayer(1, hidden_channels, 1, order=order)


@pytest.mark.skipif(not REFERENCE.exists(), reason="the paper's reference outputs are not here")
def test_reproduces_the_papers_own_code():
    cases = json.loads(REFERENCE.read_text())
    assert cases
    for case in cases:
        k = case["order"]
        f, b, h, bias = (torch.tensor(case[key], dtype=torch.float64) for key in "FBHb")
        layer = UniversalLayer(
            1, f.size(1), 1, order=k, out_order=case["out_order"], aggr="sum", basis="orbit"
        ).double()
        layer.load_state_dict(
            {
                f"lift.{k}.weight": f.unsqueeze(1),
                f"lift.{k}.bias": b,
                f"project.{k}.weight": h.unsqueeze(2),
                "bias": bias.view(1, 1),
            }
        )
        graphs = [torch.tensor(graph, dtype=torch.float64)[..., None] for graph in case["graphs"]]
        actual = [out.flatten() for out in layer(GraphTensor.from_list(graphs)).to_list()]
        expected = [torch.tensor(out, dtype=torch.float64) for out in case["outputs"]]
        assert_close(actual, expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize("out_order", [0, 1])
@pytest.mark.parametrize("in_order", [1, 2])
@pytest.mark.parametrize("widths", [{1: 3}, {2: 5}, {3: 4}, {4: 2}, {1: 2, 2: 3, 3: 4}])
def test_has_the_papers_parameter_count(widths, in_order, out_order):
    layer = UniversalLayer(
        1, list(widths.values()), 1, in_order=in_order, order=list(widths), out_order=out_order
    )
    assert sum(parameter.numel() for parameter in layer.parameters()) == 1 + sum(
        width * (BELL[in_order + k] + BELL[k] + BELL[k + out_order]) for k, width in widths.items()
    )


@pytest.mark.parametrize(("order", "n"), [(3, 60), (4, 20)])
def test_memory_grows_with_the_square_of_the_size(order, n):
    layer = UniversalLayer(1, 8, 1, order=order, out_order=1)
    assert_quadratic_memory(
        lambda n: layer(GraphTensor.from_list([torch.randn(n, n, 1)])).values, n
    )


@pytest.mark.parametrize("order", [2, 3, 4])
def test_second_derivatives(order):
    layer = randomise(UniversalLayer(1, 2, 1, order=order, out_order=1))
    assert_second_derivatives(layer, GraphTensor.from_list(random_dense([2, 3], 2, 1)))


def test_a_backward_hook_on_the_activation_is_obeyed():
    layer = UniversalLayer(1, 2, 1, order=3, act="tanh")
    x = GraphTensor.from_list([torch.randn(4, 4, 1)])
    (without_hook,) = torch.autograd.grad(layer(x).values, layer.project["3"].weight)
    layer.act.register_full_backward_hook(lambda _, grads, __: (0 * grads[0],))
    layer(x).values.backward()
    torch.testing.assert_close(layer.project["3"].weight.grad, without_hook)
    assert not layer.lift["3"].weight.grad.any()
