"""The local einsum ``ij,ik,kj->i``. One pass finds all three gradients, and none is a product."""

from typing import Any

from torch import Tensor

from pyg_univgnn._batch.support import Support
from pyg_univgnn._kernels import choose
from pyg_univgnn._ops.local import contract_tables
from pyg_univgnn._ops.twins import define_streamed


def _run(*given: Any) -> Tensor:
    *operands, pairs, nodes, _ = given
    return choose("triangles", operands[0]).run(_checked(pairs, nodes, operands), *operands)


def _run_gradient(grad: Tensor, *given: Any) -> tuple[Tensor, ...]:
    *operands, pairs, nodes, _, _ = given
    support = _checked(pairs, nodes, operands)
    support.check_rows(grad, 1)
    return choose("triangles", grad).gradient(support, grad, *operands)


def _checked(pairs: Tensor, nodes: Tensor, operands: list[Tensor]) -> Support:
    support = Support(pairs, nodes)
    for each in operands:
        support.check_rows(each, 2)
    return support


def _shape(a: Tensor, *rest: Tensor) -> Tensor:
    return a.new_empty(rest[-1].size(0), a.size(1))


def _by_products(*given: Tensor) -> list[Tensor]:
    return [contract_tables("ij,ik,kj->i", given[3:], given[-1].size(0), given[:3])]


triangle_sums = define_streamed(
    "triangle_sums(Tensor a, Tensor b, Tensor c, Tensor pairs, Tensor nodes, Tensor batch) "
    "-> Tensor",
    _run,
    _shape,
    _run_gradient,
    _by_products,
    num_inputs=3,
)
