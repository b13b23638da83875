"""The steps of an einsum on local pairs that run over no more than those pairs."""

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
    letters, output = step.letters, step.output
    if len(output) == 1 < len(letters) and len(operands) == 1:
        return sum_rows(support, operands[0], step.terms[0].letters != letters)
    if (narrow := weighting(step, [each.size(1) for each in operands])) is not None:
        weights = _arrange(support, batch, operands[narrow], step.terms[narrow].letters, letters)
        weights = weights.detach().flatten().contiguous()
        return sum_bags(operands[1 - narrow], support.index[1], support.starts, weights)
    terms = zip(operands, step.terms, strict=True)
    out = reduce(torch.mul, (_arrange(support, batch, x, t.letters, letters) for x, t in terms))
    if len(output) == len(letters):
        return out
    if output:
        return sum_rows(support, out, False)
    # One running sum for each graph, of up to millions of nodes.
    wide = out if out.is_mps else out.double()
    return wide.new_zeros(graphs, out.size(1)).index_add_(0, batch, wide).to(out.dtype)


def weighting(step: LocalStep, widths: Sequence[int]) -> int | None:
    """If the step is one matrix times the channels of the nodes, that matrix's place."""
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
    rows = support.transposed if transposed else torch.arange(len(values), device=values.device)
    return sum_bags(values, rows, support.starts) if values.size(1) else values[support.starts]


def _arrange(support: Support, batch: Tensor, values: Tensor, own: str, letters: str) -> Tensor:
    """From the rows of the letters ``own`` to those of ``letters``."""
    if own == letters:
        return values
    if not own:
        return _arrange(support, batch, values.index_select(0, batch), letters[0], letters)
    if len(own) == 1:
        return values.index_select(0, support.index[letters.index(own)])
    return values.index_select(0, support.diagonal if own[0] == own[1] else support.transposed)
