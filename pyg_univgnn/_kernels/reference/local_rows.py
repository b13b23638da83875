"""The steps of an einsum on local pairs that have at most two letters: gathers and sums."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from pyg_univgnn._algebra.local import LocalStep
from pyg_univgnn._batch.support import Support
from pyg_univgnn._kernels.reference.rows import sum_bags


def contract(
    step: LocalStep, support: Support, batch: Tensor, graphs: int, operands: Sequence[Tensor]
) -> Tensor:
    """Return the step's result. ``batch`` has each node's graph, of which there are ``graphs``."""
    letters, output = step.letters, step.output
    if len(output) == 1 < len(letters) and len(operands) == 1:
        return sum_rows(support, operands[0], step.terms[0].letters != letters)
    if (narrow := _weighting(step, [values.size(1) for values in operands])) is not None:
        weights = _arrange(support, batch, operands[narrow], step.terms[narrow].letters, letters)
        weights = weights.detach().flatten().contiguous()
        return sum_bags(operands[1 - narrow], support.index[1], support.starts, weights)
    terms = zip(operands, step.terms, strict=True)
    out = reduce(torch.mul, (_arrange(support, batch, x, t.letters, letters) for x, t in terms))
    if len(output) == len(letters):
        return out
    if output:
        return sum_rows(support, out, False)
    # A graph's running sum may have millions of terms, and would round too much in float32.
    wide = out if out.is_mps else out.double()
    return wide.new_zeros(graphs, out.size(1)).index_add_(0, batch, wide).to(out.dtype)


def _weighting(step: LocalStep, widths: Sequence[int]) -> int | None:
    """Return the place of a matrix of one channel that multiplies wider nodes, if that is the step.

    Such a step is one weighted sum, and needs no product on the pairs.
    """
    if len(step.output) != 1 or len(step.letters) != 2 or len(widths) != 2:
        return None
    for place, (matrix, nodes) in enumerate([step.terms, step.terms[::-1]]):
        is_pair = len(set(matrix.letters)) == 2 and nodes.letters == step.letters[1]
        if is_pair and widths[place] == 1 < widths[1 - place]:
            return place
    return None


def write_diagonal(support: Support, nodes: Tensor) -> Tensor:
    zeros = nodes.new_zeros(support.num_rows(2), nodes.size(1))
    return zeros.index_copy_(0, support.diagonal, nodes)


def sum_rows(support: Support, values: Tensor, transposed: bool) -> Tensor:
    """Return each node's sum over the pairs that begin with it, or if ``transposed`` end in it."""
    rows = support.transposed if transposed else torch.arange(len(values), device=values.device)
    return sum_bags(values, rows, support.starts) if values.size(1) else values[support.starts]


def _arrange(support: Support, batch: Tensor, values: Tensor, axes: str, letters: str) -> Tensor:
    """Return the values, whose axes have the letters ``axes``, on the rows of ``letters``."""
    if axes == letters:
        return values
    if not axes:
        return _arrange(support, batch, values.index_select(0, batch), letters[0], letters)
    if len(axes) == 1:
        return values.index_select(0, support.index[letters.index(axes)])
    return values.index_select(0, support.diagonal if axes[0] == axes[1] else support.transposed)
