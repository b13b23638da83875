"""The precision in which sums are taken."""

import torch
from torch import Tensor


def widen(values: Tensor) -> Tensor:
    """Half precision overflows, and drops small terms, in a long sum."""
    return values.to(torch.promote_types(values.dtype, torch.float32))
