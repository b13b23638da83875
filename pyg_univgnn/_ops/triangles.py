"""The local einsum ``ij,ik,kj->i``, which sums over each node's triangles.

Its kernel stores no product of two factors, and one pass finds all three gradients.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pyg_univgnn._batch.support import Support
from pyg_univgnn._kernels import choose
from pyg_univgnn._ops.local import contract_tables
from pyg_univgnn._ops.twins import define_streamed


def _run(a: Tensor, b: Tensor, c: Tensor, pairs: Tensor, nodes: Tensor, batch: Tensor) -> Tensor:
    return choose("triangles", a).run(_checked(pairs, nodes, a, b, c), a, b, c)


def _run_gradient(grad: Tensor, a: Tensor, b: Tensor, c: Tensor, *rest: Any) -> Sequence[Tensor]:
    support = _checked(rest[0], rest[1], a, b, c)
    support.check_rows(grad, 1)
    return choose("triangles", grad).gradient(support, grad, a, b, c)


def _checked(pairs: Tensor, nodes: Tensor, *factors: Tensor) -> Support:
    support = Support(pairs, nodes)
    for factor in factors:
        support.check_rows(factor, 2)
    return support


def _shape(a: Tensor, b: Tensor, c: Tensor, pairs: Tensor, nodes: Tensor, batch: Tensor) -> Tensor:
    return a.new_empty(batch.size(0), a.size(1))


def _by_products(a: Tensor, b: Tensor, c: Tensor, *tables: Tensor) -> list[Tensor]:
    return [contract_tables("ij,ik,kj->i", tables, tables[-1].size(0), [a, b, c])]


triangle_sums = define_streamed(
    "triangle_sums(Tensor a, Tensor b, Tensor c, Tensor pairs, Tensor nodes, Tensor batch) "
    "-> Tensor",
    _run,
    _shape,
    _run_gradient,
    _by_products,
    num_inputs=3,
)
