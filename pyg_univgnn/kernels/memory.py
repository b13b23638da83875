"""Large float32 matrices on the CPU, in huge pages.

The allocator maps each afresh, and touching it 4 KiB at a time can take longer than the product
that fills it. NumPy asks the system for huge pages, where torch does not.
"""

from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

LARGE = 2**22
"""Entries. The allocator tends to keep and reuse smaller blocks."""

_CACHE_LINE = 64


def empty(*shape: int) -> Tensor:
    """Like ``torch.empty``, it starts on a cache line."""
    if (size := prod(shape)) < LARGE:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    block = np.empty(4 * size + _CACHE_LINE, np.uint8)
    start = -block.ctypes.data % _CACHE_LINE
    return torch.from_numpy(block[start : start + 4 * size].view(np.float32).reshape(shape))


def product(rows: Tensor, matrix: Tensor) -> Tensor:
    """``rows @ matrix``, where the result or the gradient of ``rows`` may be large."""
    if (
        len(rows) * max(matrix.shape) < LARGE
        or not rows.is_cpu
        or not rows.dtype == matrix.dtype == torch.float32
        or torch.is_autocast_enabled("cpu")
    ):
        return rows @ matrix
    return _Product.apply(rows, matrix)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrix: Tensor) -> Tensor:
        for_rows, for_matrix = ctx.needs_input_grad
        ctx.save_for_backward(rows if for_matrix else None, matrix if for_rows else None)
        return torch.mm(rows, matrix, out=empty(len(rows), matrix.size(1)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, matrix = ctx.saved_tensors
        grad_rows = None if matrix is None else product(grad, matrix.T)
        if rows is None:
            return grad_rows, None
        # A long sum is several times faster with the narrower factor on the left.
        return grad_rows, rows.T @ grad if rows.size(1) <= grad.size(1) else (grad.T @ rows).T
