"""A matrix product with many rows on a CPU, whose result and gradient go into huge pages."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyg_univgnn._batch.tracing import is_traced
from pyg_univgnn._kernels import faster, memory
from pyg_univgnn._ops.library import define, is_plain


def matmul(rows: Tensor, matrix: Tensor) -> Tensor:
    """Return ``rows @ matrix``. Torch computes it, unless it is large and in float32 on a CPU."""
    if (
        is_traced()
        or len(rows) * max(matrix.shape) < memory.LARGE
        or not rows.is_cpu
        or not rows.dtype == matrix.dtype == torch.float32
        or torch.is_autocast_enabled("cpu")
    ):
        return rows @ matrix
    return _matmul(rows, matrix)


def _gradient(
    needs: Sequence[bool], grads: Sequence[Tensor], rows: Tensor | None, matrix: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    (grad,) = grads
    grad_rows = matmul(grad, matrix.T) if needs[0] else None
    if rows is None:
        return grad_rows, None
    # A long sum is several times faster with the narrower factor on the left.
    if rows.size(1) <= grad.size(1):
        return grad_rows, _sum_outer(rows, grad)
    return grad_rows, _sum_outer(grad, rows).T


def _sum_outer(narrow: Tensor, wide: Tensor) -> Tensor:
    """Return ``narrow.T @ wide``, from a kernel if no tracer or autograd must follow the step."""
    is_followed = torch.is_grad_enabled() or is_traced() or not all(map(is_plain, (narrow, wide)))
    kernel = None if is_followed else faster("matmul", wide, narrow.size(1), wide.size(1))
    return kernel.sum_outer(narrow, wide) if kernel else narrow.T @ wide


def _run(rows: Tensor, matrix: Tensor) -> Tensor:
    if rows.size(1) == len(matrix) and (kernel := faster("matmul", rows, *matrix.shape)):
        return kernel.run(rows, matrix)
    return torch.mm(rows, matrix, out=memory.empty(len(rows), matrix.size(1)))


_matmul = define(
    "matmul(Tensor rows, Tensor matrix) -> Tensor",
    _run,
    lambda rows, matrix: rows.new_empty(rows.size(0), matrix.size(1)),
    _gradient,
    keep=lambda out, rows, matrix: ([rows if matrix.requires_grad else None, matrix], []),
)
