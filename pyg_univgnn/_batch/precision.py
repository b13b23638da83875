"""The precision in which sums are taken."""

from torch import Tensor


def widen(values: Tensor) -> Tensor:
    """Return ``values`` in at least 32 bits: half precision overflows or stalls in a long sum."""
    return values if values.dtype.itemsize >= 4 else values.float()
