"""The precision in which sums are taken."""

from torch import Tensor


def widen(values: Tensor) -> Tensor:
    """Half precision overflows, and drops small terms, in a long sum."""
    return values if values.dtype.itemsize >= 4 else values.float()
