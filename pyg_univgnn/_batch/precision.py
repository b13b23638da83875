"""The precision in which sums are taken."""

from torch import Tensor


def widen(values: Tensor) -> Tensor:
    """Return ``values`` in at least 32 bits: half precision overflows or stalls in a long sum."""
    return values if values.dtype.itemsize >= 4 else values.float()


def squared_lengths(x: Tensor) -> Tensor:
    """Return the sum of the squares in each row as ``[rows, 1]``, in at least float32."""
    if not x.is_sparse:
        return widen(x).square().sum(1, keepdim=True)
    # These are copies, since the compiler cannot take a view of a sparse tensor.
    rows, entries = x.indices()[0].clone(), widen(x.values().clone())
    return entries.new_zeros(x.size(0)).index_add(0, rows, entries.square())[:, None]
