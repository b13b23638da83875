"""The size limit's estimate is from 1 to 2.5 times the most bytes that a call has allocated."""

from functools import partial

import pytest
from helpers import LiveBytes

from benchmarks.estimates import prepare
from pyg_univgnn import set_limits
from pyg_univgnn._kernels import memory
from pyg_univgnn.nn import (
    IGN,
    PPGN,
    EquivariantLinear,
    KroneckerConv,
    KroneckerGNN,
    KroneckerLayer,
    UniversalConv,
    UniversalGNN,
    UniversalLayer,
)


def case(module, *channels, n, degree=4, **options):
    make = partial(module, *channels, **options)
    return pytest.param(make, n, degree, id=f"{module.__name__}{channels}{options}-{n}-{degree}")


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("shape", ["one graph", "smaller graphs", "float64"])
@pytest.mark.parametrize(
    ("make", "n", "degree"),
    [
        case(EquivariantLinear, 16, 16, n=200),
        case(EquivariantLinear, 1, 1, n=200),
        case(EquivariantLinear, 32, 4, out_order=0, n=200),
        case(EquivariantLinear, 4, 32, in_order=1, n=200),
        case(EquivariantLinear, 8, 8, in_order=3, out_order=3, n=30),
        case(EquivariantLinear, 16, 16, aggr="min", n=200),
        case(UniversalLayer, 8, 32, 8, n=200),
        case(UniversalLayer, 8, 32, 8, order=3, out_order=1, n=80),
        case(UniversalLayer, 4, (8, 4), 4, order=(2, 3), out_order=2, n=100),
        case(UniversalLayer, 8, 16, 8, order=3, aggr="max", n=70),
        case(KroneckerLayer, 8, 8, 8, out_order=0, n=100),
        case(KroneckerLayer, 8, 8, 8, out_order=1, n=100),
        case(KroneckerLayer, 8, 8, 8, out_order=2, n=100),
        case(KroneckerLayer, 8, 8, 8, orders=(2, 2, 2), n=50),
        case(KroneckerLayer, 8, 8, 8, orders=(3, 1), out_order=1, n=20),
        case(KroneckerLayer, 8, 8, 8, orders=(3, 2), out_order=1, n=25),
        case(KroneckerLayer, 8, 8, 8, orders=(3, 3), out_order=1, n=25),
        case(KroneckerLayer, 8, 8, 8, orders=(3, 3), n=25),
        case(UniversalConv, 8, 32, n=200),
        case(UniversalConv, 8, 32, n=200, degree=190),
        case(UniversalConv, 8, 16, order=3, n=120),
        case(UniversalConv, 8, 16, order=3, n=60, degree=50),
        case(UniversalConv, 8, 8, 8, order=4, n=30),
        case(UniversalGNN, 8, 16, 4, level="graph", n=200),
        case(UniversalGNN, 8, 16, 4, order=3, level="pair", n=120),
        case(UniversalGNN, 8, 16, 4, level="pair", aggr="max", n=200),
        case(KroneckerGNN, 8, 16, 1, level="pair", n=100),
        case(KroneckerGNN, 8, 16, 1, n=100, degree=90),
        case(KroneckerGNN, 8, 16, 6, level="graph", n=100),
        case(KroneckerGNN, 8, 24, 3, dropout=0.1, act="gelu", n=200),
        case(KroneckerGNN, 8, 32, 3, order=4, n=70),
        case(KroneckerGNN, 8, 16, 3, order=4, state_order=3, n=24),
        case(KroneckerGNN, 8, 8, 1, order=4, state_order=3, level="graph", n=30),
        case(KroneckerGNN, 8, 16, 2, node_channels=128, n=100),
        case(KroneckerGNN, 8, 16, 3, hops=2, n=2000, degree=2),
        case(KroneckerGNN, 8, 32, 2, hops=1, level="graph", node_channels=256, n=4000, degree=1),
        case(KroneckerGNN, 8, 24, 2, hops=2, level="pair", node_channels=0, n=1000, degree=3),
        case(KroneckerGNN, 8, 16, 4, gated=True, norm="pair", act="silu", n=100),
        case(KroneckerGNN, 8, 16, 4, gated=True, norm="layer", act="silu", n=100),
        case(KroneckerGNN, 8, 16, 8, ckpt_grad=True, n=100),
        case(KroneckerGNN, 8, 16, 1, walk_length=24, n=100),
        case(KroneckerGNN, 8, 16, 4, level="pair", jk="cat", n=100),
        case(KroneckerGNN, 8, 16, 3, level="pair", jk="lstm", n=60),
        case(KroneckerGNN, 8, 16, 6, level="graph", jk="max", n=100),
        case(KroneckerGNN, 8, 16, 6, hops=2, ckpt_grad=True, gated=True, n=1000, degree=3),
        case(KroneckerGNN, 8, 16, 2, hops=2, walk_length=4, node_channels=0, n=1000, degree=3),
        case(KroneckerGNN, 8, 16, 1, hops=1, walk_length=6, node_channels=0, n=500, degree=2),
        case(KroneckerConv, 64, 64, n=2000, degree=2),
        case(KroneckerGNN, 8, 16, 2, 1, hops=2, level="link", n=1000, degree=3),
        case(KroneckerGNN, 8, 16, 1, 1, hops=1, level="link", n=2000, degree=1),
        case(KroneckerGNN, 8, 16, 2, 1, level="link", n=200),
        case(KroneckerConv, 1000, 7, hops=1, n=4000, degree=1),
        case(KroneckerConv, 8, 8, pair_channels=40, act="gelu", n=1000, degree=3),
        case(PPGN, 8, 16, 3, level="graph", n=100),
        case(PPGN, 8, 32, 2, level="edge", n=200),
        case(IGN, 8, 16, 3, level="graph", n=100),
        case(IGN, 8, 16, 3, level="edge", n=100, degree=50),
    ],
)
def test_the_estimate_covers_the_tensors_alive(make, n, degree, shape, grad, monkeypatch):
    monkeypatch.setattr(memory, "LARGE", float("inf"))  # NumPy's blocks would go uncounted.
    sizes = [n // 2, n // 3, n // 2] if shape == "smaller graphs" else [n]
    step, estimate = prepare(make().double() if shape == "float64" else make(), sizes, grad, degree)
    with LiveBytes() as allocated:
        step()
    assert 1 <= estimate / allocated.peak <= 2.5


@pytest.mark.parametrize(
    ("make", "n", "degree"),
    [
        case(EquivariantLinear, 16, 16, n=200),
        case(EquivariantLinear, 64, 1, n=200),
        case(EquivariantLinear, 64, 8, out_order=1, n=200),
        case(EquivariantLinear, 32, 8, out_order=1, aggr="max", n=200),
        case(UniversalLayer, 64, 8, 8, n=200),
        case(UniversalLayer, 8, 32, 8, in_order=1, order=3, n=100),
        case(KroneckerLayer, 64, 4, 4, n=150),
        case(UniversalConv, 64, 16, n=200),
        case(UniversalGNN, 32, 8, 4, n=200),
    ],
)
def test_a_first_layer_has_no_gradient_for_its_input(make, n, degree):
    step, estimate = prepare(make(), [n], True, degree, input_grad=False)
    with set_limits(memory=estimate), LiveBytes() as allocated:
        step()
    assert 1 <= estimate / allocated.peak <= 2.5


@pytest.mark.parametrize("level", ["graph", "node"])
@pytest.mark.parametrize(
    ("model", "head"), [(KroneckerGNN, "lin_out"), (IGN, "head"), (PPGN, "heads")]
)
def test_training_only_the_readout_keeps_no_pairs(model, head, level):
    module = model(8, 32, 4, 1, level=level).requires_grad_(False)
    getattr(module, head).requires_grad_()
    step, _ = prepare(module, [150], True, input_grad=False)
    estimate = module.estimate_cost(150).memory
    with set_limits(memory=estimate):
        with LiveBytes() as allocated:
            step()
        with pytest.raises(ValueError, match="set_limits"):
            prepare(module, [150], True)[0]()
    assert 1 <= estimate / allocated.peak <= 2.5


@pytest.mark.parametrize("out_order", [0, 1])
def test_a_pooled_product_holds_few_copies_of_its_factors(out_order, monkeypatch):
    monkeypatch.setattr(memory, "LARGE", float("inf"))
    step, _ = prepare(KroneckerLayer(2, 16, 2, out_order=out_order), [100], grad=False)
    with LiveBytes() as allocated:
        step()
    factor = 100 * 100 * 16 * 4
    assert 2 * factor < allocated.peak < 8 * factor
