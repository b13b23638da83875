"""Each node's sum ``a_ij b_ik c_kj`` over its triangles of local pairs, by matrix products."""

from torch import Tensor

from pyg_univgnn._algebra.local import plan_local
from pyg_univgnn._batch.support import Support
from pyg_univgnn._kernels.reference import local_product
from pyg_univgnn._kernels.reference.local_rows import sum_rows


def run(support: Support, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return sum_rows(support, _product("ik,kj->ij", support, b, c).mul_(a), False)


def gradient(support: Support, grad: Tensor, a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, ...]:
    grad = grad.index_select(0, support.index[0])
    of_a = _product("ik,kj->ij", support, b, c).mul_(grad)
    a = grad.mul_(a)
    return of_a, _product("ij,kj->ik", support, a, c), _product("ik,ij->kj", support, b, a)


def _product(equation: str, support: Support, *operands: Tensor) -> Tensor:
    (step,) = plan_local(equation)
    return local_product.run(step, support, [operands[each.source] for each in step.terms])
