"""Each node's sum ``a_ij b_ik c_kj`` over its triangles of local pairs, by the local product."""

from torch import Tensor

from pyg_univgnn._batch.support import Support
from pyg_univgnn._kernels.reference.local_rows import sum_rows
from pyg_univgnn._kernels.triton.local_product import multiply


def accepts() -> bool:
    return True


def run(support: Support, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return sum_rows(support, multiply(support, b, False, c, True).mul_(a), False)


def gradient(support: Support, grad: Tensor, a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, ...]:
    grad = grad.index_select(0, support.index[0])
    of_a = multiply(support, b, False, c, True).mul_(grad)
    a = grad.mul_(a)
    return of_a, multiply(support, a, False, c, False), multiply(support, b, True, a, True)
