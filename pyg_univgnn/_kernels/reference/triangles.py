"""Each node's sum ``a_ij b_ik c_kj`` over its triangles of local pairs, by matrix products.

``kernel`` is the module that multiplies, so that any back end with a local product can use this.
"""

from types import ModuleType

from torch import Tensor

from pyg_univgnn._algebra.local import plan_local
from pyg_univgnn._batch.support import Support
from pyg_univgnn._kernels.reference import local_product
from pyg_univgnn._kernels.reference.local_rows import sum_rows


def run(
    support: Support, a: Tensor, b: Tensor, c: Tensor, kernel: ModuleType = local_product
) -> Tensor:
    return sum_rows(support, _product(kernel, support, "ik,kj->ij", b, c).mul_(a), False)


def gradient(
    support: Support, grad: Tensor, *operands: Tensor, kernel: ModuleType = local_product
) -> tuple[Tensor, ...]:
    (a, b, c), grad = operands, grad.index_select(0, support.index[0])
    grad_a = _product(kernel, support, "ik,kj->ij", b, c).mul_(grad)
    weighted = grad.mul_(a)
    grad_b = _product(kernel, support, "ij,kj->ik", weighted, c)
    return grad_a, grad_b, _product(kernel, support, "ik,ij->kj", b, weighted)


def _product(kernel: ModuleType, support: Support, equation: str, *operands: Tensor) -> Tensor:
    (step,) = plan_local(equation)
    return kernel.run(step, support, [operands[term.source] for term in step.terms])
