"""Hand torch's tensors to the compiled products of pairs, and of triples."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyg_univgnn._algebra.contraction import Contraction
from pyg_univgnn._algebra.cost import Census
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.loops import loops
from pyg_univgnn._kernels.numba.planes import WIDTH
from pyg_univgnn._kernels.numba.shares import divide, starts
from pyg_univgnn._kernels.numba.threads import run_shares

MAX_NODES = 160
"""Beyond this a factor leaves the cache, and BLAS gains more than moving the channels costs it."""

Sides = tuple[tuple[int, ...], ...]

_LOOPS: dict[Sides, str] = {
    ((0, 2), (1, 2)): "triangles",
    ((0, 1, 3), (0, 2, 3), (1, 2, 3)): "tetrahedra",
}


def accepts(step: Contraction, census: Census) -> bool:
    """One side of a triangle from the others, or one face of a tetrahedron."""
    axes, is_small = sides(step), step.rank > 2 or census.largest <= MAX_NODES
    return axes in _LOOPS and step.rank == len(axes[0]) and is_small


def has_float64(step: Contraction, census: Census) -> bool:
    """The others are matrix products, which BLAS does well enough."""
    return step.rank > 2


def run(step: Contraction, layout: Layout, operands: Sequence[Tensor]) -> Tensor:
    (rows, channels), loop = operands[0].shape, getattr(loops("product"), _LOOPS[sides(step)])
    dtype = torch.promote_types(operands[0].dtype, torch.float32)
    missing = _missing(channels, dtype.itemsize)
    filled = (pad(each.detach(), (0, missing)) if missing else each for each in operands)
    values = [each.to(dtype).contiguous() for each in filled]
    out = empty(rows, width := (channels + missing) * dtype.itemsize // 4)
    spans, cuts = divide(layout, width * layout.census.largest ** (step.indices - 3))
    given = addresses(step, values), out.data_ptr(), width, starts(layout, step.rank)
    run_shares(loop, len(cuts) - 1, *given, spans, cuts, dtype == torch.float64)
    return out.view(-1).view(dtype).view(rows, channels + missing)[:, :channels]


@cache
def sides(step: Contraction) -> Sides:
    return tuple(sorted(tuple(sorted(each.axes)) for each in step.operands))


def addresses(step: Contraction, values: Sequence[Tensor]) -> tuple[tuple[int, ...], ...]:
    """Each factor's, with the powers of n that are its strides, in the order of their sides."""
    pairs = sorted(zip(step.operands, values, strict=True), key=lambda each: sorted(each[0].axes))
    return tuple(
        (each.data_ptr(), *[len(axes) - 1 - axes.index(index) for index in sorted(axes)])
        for (_, axes), each in pairs
    )


def _missing(channels: int, itemsize: int) -> int:
    return -channels % (4 * WIDTH // itemsize)
