"""Allocate large float32 tensors on the CPU in huge pages.

The allocator maps each afresh, and touching it 4 KiB at a time can take longer than the product
that fills it. NumPy asks the system for huge pages. Torch does so only if the process was started
with ``THP_MEM_ALLOC_ENABLE=1``, which a library cannot arrange.
"""

from math import prod

import numpy as np
import torch
from torch import Tensor

LARGE = 2**22
"""The entries of a large tensor. The allocator tends to keep and reuse smaller blocks."""

_CACHE_LINE = 64


def empty(*shape: int) -> Tensor:
    """Return an unset float32 tensor. Like one of ``torch.empty``, it starts on a cache line."""
    if (size := prod(shape)) < LARGE:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    block = np.empty(4 * size + _CACHE_LINE, np.uint8)
    start = -block.ctypes.data % _CACHE_LINE
    return torch.from_numpy(block[start : start + 4 * size].view(np.float32).reshape(shape))
