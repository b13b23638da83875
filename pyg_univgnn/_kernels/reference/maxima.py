"""The maximum of each segment of a matrix's rows."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from math import inf

import torch
from torch import Tensor

TIE_EPSILONS = 4


def run(entries: Tensor, index: Tensor, num_rows: int) -> Tensor:
    """Return the maximum of the entries that ``index`` sends to each row, or -inf if none."""
    maxima = entries.new_full((num_rows, entries.size(1)), -inf)
    if (scatter_max := _torch_scatter_max()) is None:
        return maxima.scatter_reduce_(0, index.unsqueeze(1).expand_as(entries), entries, "amax")
    scatter_max(entries, index, dim=0, out=maxima)
    # torch-scatter skips NaN. Clamping keeps it, and turns all else into zero.
    return maxima.index_add_(0, index, entries.clamp(0, 0))


def lowest_tie(maxima: Tensor) -> Tensor:
    """Return the least value that counts as equal to each maximum.

    Torch rounds an activation of equal inputs differently by their place in memory.
    """
    return maxima * (1 - TIE_EPSILONS * torch.finfo(maxima.dtype).eps * maxima.sign())


@cache
def _torch_scatter_max() -> Callable[..., object] | None:
    return import_module("torch_scatter").scatter_max if find_spec("torch_scatter") else None
