"""Launch the compiled products of pairs and of triples."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyg_univgnn._algebra.contraction import Contraction
from pyg_univgnn._algebra.cost import Census
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.loops import loops, whole_vectors
from pyg_univgnn._kernels.numba.shares import count_threads, divide, starts
from pyg_univgnn._kernels.numba.threads import run_shares

MAX_NODES = 160
"""Beyond this a matrix leaves the cache, and BLAS gains more than moving the channels costs it."""


def accepts(step: Contraction, census: Census) -> bool:
    """Return whether it gives a side of a triangle from the others, or a face of a tetrahedron."""
    if step.rank == 2:
        return step.sides == ((0, 2), (1, 2)) and census.largest <= MAX_NODES
    return step.rank == 3 and step.sides == ((0, 1, 3), (0, 2, 3), (1, 2, 3))


def has_float64(step: Contraction, census: Census) -> bool:
    """Return whether it is on triples. BLAS multiplies matrices of float64 well enough."""
    return step.rank == 3


def run(step: Contraction, layout: Layout, operands: Sequence[Tensor]) -> Tensor:
    dtype = torch.promote_types(operands[0].dtype, torch.float32)
    values = [whole_vectors(operand.to(dtype)) for operand in operands]
    rows, channels = values[0].shape
    out = empty(rows, width := channels * dtype.itemsize // 4)  # A float64 counts as two floats.
    threads = count_threads(layout, width * layout.census.largest ** (step.rank - 2))
    _, cuts = shares = divide(layout, threads)
    arguments = addresses(step, values), out.data_ptr(), width, starts(layout, step.rank), shares
    if step.rank == 2:
        run_shares(loops("product").triangles, len(cuts) - 1, *arguments)
    else:
        run_shares(loops("product").tetrahedra, len(cuts) - 1, *arguments, dtype == torch.float64)
    return out.view(-1).view(dtype).view(rows, channels)[:, : operands[0].size(1)]


def addresses(step: Contraction, values: Sequence[Tensor]) -> tuple[tuple[int, ...], ...]:
    """Return each tensor as a ``Factor``, with tensors and axes in the order of ``step.sides``."""
    pairs = sorted(zip(step.operands, values, strict=True), key=lambda pair: sorted(pair[0].axes))
    return tuple(
        (tensor.data_ptr(), *[len(axes) - 1 - axes.index(index) for index in sorted(axes)])
        for (_, axes), tensor in pairs
    )
