"""Launch the matrix product, on graphs of all sizes at once."""

from collections.abc import Sequence

from torch import Tensor

from pyg_univgnn._algebra.contraction import Contraction
from pyg_univgnn._algebra.cost import Census
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._kernels.triton.grid import launch, tiles

SIDE = 8
"""The side of a tile, in which 16 loads serve 64 products."""


def accepts(step: Contraction, census: Census) -> bool:
    """Return whether it is the product of two matrices, either of them transposed or not."""
    return step.rank == 2 and step.sides == ((0, 2), (1, 2))


def run(step: Contraction, layout: Layout, operands: Sequence[Tensor]) -> Tensor:
    # Each factor is found by the index of the result that it has. Index 2 is the summed one.
    factors = {
        min(axes): (values, *values.stride(), int(axes[0] == 2))
        for (_, axes), values in zip(step.operands, operands, strict=True)
    }
    out, tasks = operands[0].new_empty(operands[0].shape), tiles(layout, SIDE, 2)
    launch("product", len(tasks), out.size(1), out, tasks, *factors[0], *factors[1], SIDE=SIDE)
    return out
