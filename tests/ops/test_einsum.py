"""``einsum`` against ``torch.einsum`` on each graph."""

import random
from pathlib import Path
from string import ascii_letters

import pytest
import torch
import twins
from helpers import (
    Observer,
    OperationLog,
    assert_quadratic_memory,
    assert_same_values_and_gradients,
    random_dense,
)
from torch.testing import assert_close

from pyg_univgnn import Basis, GraphTensor, einsum, set_backend, set_limits
from pyg_univgnn._algebra.contraction import plan_einsum
from pyg_univgnn._kernels.reference import tiles
from pyg_univgnn.nn import EquivariantLinear


def orders_of(equation):
    return [len(each) for each in equation.split("->")[0].split(",")]


def assert_equals_twin(equation, sizes, widths, aggr="sum", dtype=torch.float64, tolerance=1e-9):
    """In value and in two derivatives, with the nodes of the graphs interleaved."""
    batch = torch.repeat_interleave(torch.tensor(sizes))[torch.randperm(sum(sizes))]
    dense = [
        random_dense(sizes, *each, dtype) for each in zip(orders_of(equation), widths, strict=True)
    ]
    operands = [GraphTensor.from_list(each, sizes, batch=batch) for each in dense]
    graphs = zip(zip(*dense, strict=True), sizes, strict=True)
    expected = [twins.einsum(equation, tensors, n, aggr == "mean") for tensors, n in graphs]
    leaves, results = [tensor for each in dense for tensor in each], []
    for outputs in (einsum(equation, *operands, aggr=aggr).to_list(), expected):
        loss = sum(out.square().sum() for out in outputs)
        results.append([*outputs, *torch.autograd.grad(loss, leaves, create_graph=True)])
    assert_same_values_and_gradients(*results, leaves, tolerance)


@pytest.mark.parametrize("seed", range(300))
def test_random_equations(seed):
    rng = random.Random(seed)
    letters = "ijklm"[: rng.randint(2, 5)]
    *inputs, output = (
        "".join(rng.choices(letters, k=rng.randint(0, 3))) for _ in range(rng.randint(2, 4))
    )
    sizes, width = rng.choices(range(5), k=rng.randint(1, 5)), rng.randint(1, 3)
    widths = [rng.choice([1, width, width]) for _ in inputs]
    assert_equals_twin(f"{','.join(inputs)}->{output}", sizes, widths, rng.choice(["sum", "mean"]))


LARGE_CORES = [
    "ljk,ilk,ijl->ijk",
    "ik,il,kj,lj,kl->ij",
    "ij,ik,il,jk,jl,kl->",
    "ij,ik,il,jk,jl,kl->mii",
    "il,jl,kl->ijk",
    "ijk,klm,mni->",
    "ij,ik,il,im,jk,jl,jm,kl,km,lm,i->i",
]


@pytest.mark.parametrize("tile", [1, 50, 2**20])
@pytest.mark.parametrize("equation", LARGE_CORES)
def test_products_of_many_operands_in_slices(equation, tile, monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE_ENTRIES", tile)
    widths = [2] * len(orders_of(equation))
    assert_equals_twin(equation, [3, 0, 1, 3, 2], widths, "mean", tolerance=1e-7)


@pytest.mark.parametrize("equation", ["ik,kj->ij", "ki,jk->jii", "ij,jk,ki->", "iik,kj,j->ij"])
def test_in_single_precision(equation):
    widths = [17, *[1] * len(orders_of(equation))][:-1]
    assert_equals_twin(equation, [4, 0, 5], widths, "mean", torch.float32, 1e-3)


@pytest.mark.parametrize("aggr", ["sum", "mean"])
@pytest.mark.parametrize("orders", [(0, 2), (1, 3), (2, 0), (2, 2), (3, 1)], ids=str)
def test_a_basis_operator_is_its_own_equation(orders, aggr):
    x = GraphTensor.from_list(random_dense([4, 0, 2, 0], orders[0], 1), [4, 0, 2, 0])
    layer = EquivariantLinear(1, 1, in_order=orders[0], out_order=orders[1], aggr=aggr).double()
    for place, operator in enumerate(Basis(*orders)):
        torch.nn.init.zeros_(layer.weight).data[place] = 1
        assert_close(einsum(str(operator), x, aggr=aggr).values, layer(x).values)


@pytest.mark.parametrize(
    "equation", ["ij,kl,jk->il", "ij,jk,kl,li->", "ik,il,kj,lj,kl->ij", "ij,ik,il,jk,jl,kl->"]
)
def test_operands_of_order_2_take_quadratic_memory(equation, monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE_ENTRIES", 100)

    def run(n):
        a = GraphTensor.from_list(random_dense([n], 2, 2))
        return einsum(equation, *[a] * len(orders_of(equation))).values

    assert_quadratic_memory(run, 10)


@pytest.mark.parametrize(("equation", "power"), [("ij,jk,kl,l->i", 2), ("mki,jmi,j,k->", 3)])
def test_vectors_are_absorbed_before_anything_grows(equation, power):
    assert max(step.indices for step in plan_einsum(equation).steps) == power


def test_one_channel_is_not_copied_to_weight_a_sum():
    a = GraphTensor.from_list([torch.rand(200, 200, 1)])
    x = GraphTensor.from_set(torch.randn(200, 256, requires_grad=True))
    with set_limits(memory=1e7), OperationLog() as log:
        (out := (a @ x).values).sum().backward()
    assert log.largest <= x.values.numel()
    assert_close(out, a.to_list()[0][..., 0] @ x.values, rtol=1e-4, atol=1e-4)


def test_a_mean_over_many_letters_does_not_overflow():
    x = GraphTensor.from_set(torch.ones(200))
    letters = ",".join(ascii_letters[:40])
    assert einsum(f"{letters}->", *[x] * 40, aggr="mean").values.item() == pytest.approx(1)


def test_spaces_and_an_implicit_output_are_as_in_torch():
    a = GraphTensor.from_list(random_dense([3, 2], 2, 2))
    assert_close(einsum("jk, ki", a, a).values, einsum("jk,ki -> ij", a, a).values)


def test_the_result_is_new_memory():
    a = GraphTensor.from_list([torch.ones(3, 3, 2)])
    einsum("ij->ij", a).values.zero_()
    assert a.values.all()


def test_half_precision_sums_in_single_precision():
    a = GraphTensor.from_list([torch.full((300, 300, 1), 100.0)]).to(torch.float16)
    assert_close(einsum("ij->", a, aggr="mean").values, torch.full((1, 1), 100).half())
    with torch.autocast("cpu"):
        assert (a.to(torch.float32) @ a).values.unique().tolist() == [3e6]


@pytest.mark.parametrize(
    ("equation", "limit"), [("ij->ijkl", "memory"), ("ik,il,kj,lj,kl->ij", "work")]
)
def test_too_large_a_contraction_is_refused_before_it_allocates(equation, limit):
    operands = [GraphTensor.from_list([torch.ones(800, 800, 1)])] * len(orders_of(equation))
    with OperationLog() as log, pytest.raises(ValueError, match=f"einsum.*800 nodes.*on {limit}"):
        einsum(equation, *operands)
    assert log.largest < 1000


def test_the_limit_counts_a_backward_pass():
    a = GraphTensor.from_list([torch.ones(100, 100, 16, requires_grad=True)])
    with set_limits(memory=2e6):
        assert (a.detach() @ a.detach()).values.unique().tolist() == [100]
        with pytest.raises(ValueError, match="set_limits"):
            a @ a


def test_errors_name_the_cause():
    a, b = (GraphTensor.from_list(random_dense(sizes, 2, 2)) for sizes in ([3, 2], [2, 3]))
    wide = a.with_values(a.values.repeat(1, 2))
    for error, message, arguments in [
        (ValueError, r"orders \[2, 1\], but they have \[2, 2\]", ("ij,j->i", a, a)),
        (ValueError, r"orders \[2, 2\], but they have \[2\]", ("ij,jk->ik", a)),
        (ValueError, "no ellipsis", ("...ij->...i", a)),
        (ValueError, "expected a letter", ("ij->i->", a)),
        (ValueError, "different graphs", ("ij,jk->ik", a, b)),
        (ValueError, r"\[2, 4\] channels", ("ij,jk->ik", a, wide)),
        (ValueError, "no operands", ("->",)),
        (TypeError, "operand 1 is a Tensor", ("ij,jk->ik", a, a.values)),
        (TypeError, "expected a str", (Basis(2, 1)[0], a)),
    ]:
        with pytest.raises(error, match=message):
            einsum(*arguments)
    with pytest.raises(ValueError, match="aggr is 'max'"):
        einsum("ij->i", a, aggr="max")


def test_a_lowered_precision_of_torchs_leaves_the_compiled_product_in_float32():
    a, before = (
        GraphTensor.from_list([torch.randn(100, 100, 16)]),
        torch.get_float32_matmul_precision(),
    )
    expected = (a @ a).values
    torch.set_float32_matmul_precision("medium")
    try:
        assert (a @ a).values.equal(expected)
    finally:
        torch.set_float32_matmul_precision(before)


def test_products_in_torch_follow_its_precision_as_the_manual_says():
    class Precisions(Observer):
        def observe(self, operation, args, kwargs, result):
            if operation is torch.ops.aten.bmm.default:
                seen.add(torch.get_float32_matmul_precision())

    a, seen = GraphTensor.from_list([torch.randn(9, 9, 2)]), set()
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        with set_backend("torch"), Precisions():
            a @ a
    finally:
        torch.set_float32_matmul_precision(before)
    manual = (Path(__file__).parents[2] / "docs/operators.md").read_text("utf-8")
    assert seen == {"high"} and "set_float32_matmul_precision" in manual
