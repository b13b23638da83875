"""Launch the matrix product on local pairs."""

from collections.abc import Sequence

from torch import Tensor

from pyg_univgnn._algebra.local import LocalStep
from pyg_univgnn._batch.support import Support
from pyg_univgnn._kernels.triton.grid import blocks, launch

PAIRS, TERMS = 4, 8
"""A program's pairs, and the terms of each that it looks for at once: one for each thread."""


def accepts(step: LocalStep) -> bool:
    return len(step.letters) == 3 and len(step.output) == len(step.terms) == 2


def run(step: LocalStep, support: Support, operands: Sequence[Tensor]) -> Tensor:
    (i, _, k), terms = list(step.letters), zip(step.terms, operands, strict=True)
    factors = {i in letters: (values, letters[0] == k) for (_, letters), values in terms}
    return multiply(support, *factors[True], *factors[False])


def multiply(support: Support, a: Tensor, flip_a: bool, b: Tensor, flip_b: bool) -> Tensor:
    """``sum_k a_ik b_jk``, where a flipped factor is read as its transpose."""
    out, (count, channels) = a.new_empty(a.shape), a.shape
    tables = *support.index, support.transposed, support.starts, support.lengths
    factors = a, *a.stride(), int(flip_a), b, *b.stride(), int(flip_b)
    tasks, given = blocks(count, PAIRS), (*map(Tensor.contiguous, tables), *factors)
    launch("local_product", tasks, channels, out, count, *given, PAIRS=PAIRS, TERMS=TERMS)
    return out
