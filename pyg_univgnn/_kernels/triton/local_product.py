"""Launch the matrix product on local pairs."""

from collections.abc import Sequence

from torch import Tensor

from pyg_univgnn._algebra.local import LocalStep
from pyg_univgnn._batch.support import Support
from pyg_univgnn._kernels.triton.grid import blocks, launch

PAIRS, TERMS = 4, 8
"""A program's pairs, and the terms of each that it looks for at once: one for each thread."""


def accepts(step: LocalStep) -> bool:
    return step.is_matrix_product


def run(step: LocalStep, support: Support, operands: Sequence[Tensor]) -> Tensor:
    a, b = ((operands[place], *operands[place].stride(), int(flip)) for place, flip in step.factors)
    out, (count, channels) = operands[0].new_empty(operands[0].shape), operands[0].shape
    tables = *support.index, support.transposed, support.starts, support.lengths
    tasks, arguments = blocks(count, PAIRS), (count, *map(Tensor.contiguous, tables), *a, *b)
    launch("local_product", tasks, channels, out, *arguments, PAIRS=PAIRS, TERMS=TERMS)
    return out
