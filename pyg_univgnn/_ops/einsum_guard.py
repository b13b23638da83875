"""The footprint of an einsum, from the steps of its plan."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from pyg_univgnn._algebra.contraction import Axes, plan_einsum, plan_slicing
from pyg_univgnn._algebra.footprint import Footprint
from pyg_univgnn._algebra.local import as_triangle, plan_local
from pyg_univgnn._batch.arguments import common_width
from pyg_univgnn._batch.graphs import Graphs
from pyg_univgnn._batch.tracing import is_traced
from pyg_univgnn._kernels import faster
from pyg_univgnn._ops.admission import Request, planned
from pyg_univgnn._ops.equations import parse

PADDED = 3
"""A loop copies its factors and its result, unless they have a multiple of 16 channels."""

(_MATRIX_PRODUCT,) = plan_einsum("ik,kj->ij").steps
"""If a compiled loop takes this step, one takes most products of the same operands."""


def einsum_request(
    equation: str,
    graphs: Graphs,
    is_local: bool,
    operands: Sequence[Tensor],
    dtype: torch.dtype,
    divides: bool,
) -> Request:
    """Return what the size limit checks for an einsum of these rows."""
    channels = common_width([x.size(1) for x in operands])
    narrow = tuple(place for place, x in enumerate(operands) if x.size(1) == 1)
    trained = tuple(place for place, x in enumerate(operands) if x.requires_grad)
    copies = _copies(graphs, is_local, operands[0], channels) if len(operands) > 1 else 0
    case = equation, is_local, narrow, trained, copies, divides, dtype.itemsize < 4
    once, per_channel = _footprint(False, *case), _footprint(True, *case)
    grad = torch.is_grad_enabled() and bool(trained)
    return Request(once, dtype.itemsize, grad, per_channel=per_channel, channels=channels)


def _copies(graphs: Graphs, is_local: bool, operand: Tensor, channels: int) -> int:
    """Return how many tensors of a factor's size the kernel of a product makes."""
    if is_traced():
        has_loop = operand.device.type == "cpu"
    elif is_local:
        has_loop = faster("triangles", operand)
    else:
        has_loop = faster("product", operand, _MATRIX_PRODUCT, graphs.layout.census)
    if not has_loop:
        return 2
    return PADDED if statically_known_true(channels % 16 != 0) else 0


@planned
def _footprint(
    per_channel: bool,
    equation: str,
    is_local: bool,
    narrow: Axes,
    trained: Axes,
    copies: int,
    divides: bool,
    widens: bool,
) -> Footprint:
    """Return what each channel of an einsum needs, or else what it needs whatever its width.

    ``narrow`` has the places of the operands of one channel, and ``trained`` of those that need a
    gradient. A product makes so many ``copies`` of a factor.
    """
    (orders, out_order, _), steps = parse(equation), _steps(equation, is_local)
    ranks, is_wide = list(orders), [place not in narrow for place in range(len(orders))]
    is_copied = divides or (out_order < 2 and not is_local)
    # The two totals, by whether they are for each channel. Any memory in the first counts tables.
    totals = {
        False: Footprint(),
        True: Footprint(out_order, held=2 if is_copied else 1, saved=2, work=1),
    }
    if not steps or steps[-1][2] != out_order:
        totals[False] += Footprint(out_order, scratch=1)
    for place, order in enumerate(orders):
        totals[is_wide[place]] += Footprint(order, held=int(widens), saved=int(place in trained))
    for number, (sources, letters, rank) in enumerate(steps, start=1):
        widths, reads = {is_wide[t] for t in sources}, [ranks[t] for t in sources]
        step = Footprint(letters, work=1) + Footprint(rank, held=int(number < len(steps)))
        if letters > max(rank, *reads):  # A product's kernel streams the tuples of all letters.
            step += Footprint(max(reads), scratch=copies)
            totals[False] += Footprint(max(reads), scratch=24 if copies == PADDED else 0)
        else:  # The operands are gathered and multiplied, unless one only weights a sum.
            totals[False] += Footprint(letters, scratch=1)
            if len(sources) > 1 and (len(widths) == 1 or rank == letters):
                step += Footprint(letters, scratch=2 if min(reads) < letters else 1)
        totals[True in widths] += step
        ranks.append(rank)
        is_wide.append(True in widths)
    return totals[per_channel]


def _steps(equation: str, is_local: bool) -> list[tuple[list[int], int, int]]:
    """Return each step's sources, how many nodes it runs over, and the order of its result."""
    if is_local and (sides := as_triangle(equation)):
        return [([place], 2, 2) for place, flipped in sides if flipped] + [([0, 1, 2], 3, 1)]
    if is_local:
        return [
            ([term.source for term in step.terms], len(step.letters), len(step.output))
            for step in plan_local(equation)
        ]
    steps = []
    for step in plan_einsum(equation).steps:
        letters = plan_slicing(step).indices if step.is_product else step.indices
        steps.append(([operand.source for operand in step.operands], letters, step.rank))
    return steps
