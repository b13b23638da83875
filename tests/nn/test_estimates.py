"""The size limit's estimate is from 0.8 to 3 times the most bytes that a call has allocated."""

import copy

import pytest
import torch
from helpers import LiveBytes, forget_batches

from benchmarks.estimates import CASES, HIGHEST, LOWEST, case, prepare
from pyg_univgnn import set_limits
from pyg_univgnn._kernels import memory
from pyg_univgnn._kernels.numba import branch
from pyg_univgnn._kernels.reference import tiles
from pyg_univgnn._ops import equations
from pyg_univgnn.nn import (
    IGN,
    PPGN,
    EquivariantLinear,
    KroneckerGNN,
    KroneckerLayer,
    UniversalConv,
    UniversalGNN,
    UniversalLayer,
)

FURTHER_CASES = [
    case(UniversalLayer, 8, 32, 8, in_order=1, order=3, n=16),
    case(KroneckerLayer, 8, 8, 8),
    case(KroneckerLayer, 8, 8, 8, orders=(2, 2, 2), n=24),
    case(KroneckerLayer, 8, 8, 8, orders=(3, 2), out_order=1, n=24),
    case(KroneckerLayer, 8, 8, 8, orders=(3, 3), n=24),
    case(UniversalConv, 8, 16, order=3, n=60, degree=50),
    case(UniversalConv, 8, 8, 8, order=4, n=30),
    case(UniversalGNN, 8, 16, 4, level="pair", aggr="max"),
    case(KroneckerGNN, 8, 16, 3, level="pair", jk="lstm"),
    case(KroneckerGNN, 8, 16, 6, level="graph", jk="max"),
    case(KroneckerGNN, 8, 16, 6, hops=2, ckpt_grad=True, gated=True, n=500, degree=3),
    case(KroneckerGNN, 8, 24, 2, hops=2, level="pair", node_channels=0, n=500, degree=3),
    case(KroneckerGNN, 8, 16, 1, hops=1, walk_length=6, node_channels=0, n=250, degree=2),
    case(KroneckerGNN, 8, 16, 1, 1, hops=1, level="link", n=1000, degree=1),
    case(PPGN, 8, 32, 2, level="edge"),
]


@pytest.fixture(autouse=True)
def only_tensors(monkeypatch):
    """A footprint leaves out scratch memory of a fixed size, so that is made small here."""
    forget_batches(
        monkeypatch
    )  # The estimate counts the index tables, so the step must build them.
    monkeypatch.setattr(tiles, "CPU_TILE_ENTRIES", 2**14)
    monkeypatch.setattr(equations, "ENTRIES", 1)
    monkeypatch.setattr(memory, "LARGE", float("inf"))  # NumPy's blocks would go uncounted.


def peak_of(step):
    with LiveBytes() as allocated:
        step()
    return allocated.peak


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("each", CASES + FURTHER_CASES, ids=lambda each: each.name)
def test_the_estimate_covers_the_tensors_alive(each, grad, monkeypatch):
    def ratio():
        n = each.nodes
        step, estimate = prepare(each.build(), [n, n // 2, *[n] * 6], grad, each.degree)
        return estimate / peak_of(step)

    ratios = [ratio()]
    if "KroneckerConv" in each.name:  # One formula covers its kernel, and torch's operations.
        monkeypatch.setattr(branch, "accepts", lambda pair_channels: False)
        ratios.append(ratio())
    assert LOWEST <= min(ratios) <= HIGHEST


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "module", [EquivariantLinear(16, 16), KroneckerGNN(8, 16, 3), PPGN(8, 16, 3)]
)
def test_so_it_does_in_other_precisions(module, dtype, grad):
    step, estimate = prepare(copy.deepcopy(module).to(dtype), [200], grad)
    assert LOWEST <= estimate / peak_of(step) <= HIGHEST


@pytest.mark.parametrize(
    "each",
    [
        case(EquivariantLinear, 16, 16),
        case(EquivariantLinear, 64, 1),
        case(EquivariantLinear, 64, 8, out_order=1),
        case(EquivariantLinear, 32, 8, out_order=1, aggr="max"),
        case(UniversalLayer, 64, 8, 8),
        case(KroneckerLayer, 64, 4, 4),
        case(UniversalConv, 64, 16),
        case(UniversalGNN, 32, 8, 4),
    ],
    ids=lambda each: each.name,
)
def test_a_first_layer_has_no_gradient_for_its_input(each):
    step, estimate = prepare(each.build(), [200], True, input_grad=False)
    with set_limits(memory=estimate):
        assert LOWEST <= estimate / peak_of(step) <= HIGHEST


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
        assert LOWEST <= estimate / peak_of(step) <= HIGHEST
        with pytest.raises(ValueError, match="set_limits"):
            prepare(module, [150], True)[0]()


@pytest.mark.parametrize("out_order", [0, 1])
def test_a_pooled_product_holds_few_copies_of_its_factors(out_order):
    step, _ = prepare(KroneckerLayer(2, 16, 2, out_order=out_order), [100], grad=False)
    factor = 100 * 100 * 16 * 4
    assert 2 * factor < peak_of(step) < 8 * factor
