"""Hand torch's tensors to the compiled products over cliques."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyg_univgnn.algebra.contraction import Contraction
from pyg_univgnn.algebra.cost import Census
from pyg_univgnn.algebra.pricing import Pricer
from pyg_univgnn.backends.memory import empty
from pyg_univgnn.backends.numba.loops import loops
from pyg_univgnn.backends.numba.planes import WIDTH
from pyg_univgnn.backends.numba.shares import divide, starts
from pyg_univgnn.backends.numba.threads import run_shares
from pyg_univgnn.data.layout import Layout

MAX_NODES = 160
"""Beyond this a factor leaves the cache, and BLAS gains more than moving the channels costs it."""

Sides = tuple[tuple[int, ...], ...]

_LOOPS: dict[Sides, str] = {
    ((0, 2), (1, 2)): "triangles",
    ((0, 2), (0, 3), (1, 2), (1, 3), (2, 3)): "cliques",
    ((0, 1, 3), (0, 2, 3), (1, 2, 3)): "tetrahedra",
}
"""By the axes of their factors."""


def accepts(step: Contraction, census: Census) -> bool:
    """All the other sides of a clique of 3 or 4 nodes, or the other faces of one of 4."""
    sides = _sides(step)
    is_small = step.rank > 2 or census.largest <= MAX_NODES
    return sides in _LOOPS and step.rank == len(sides[0]) and is_small


def run(step: Contraction, layout: Layout, operands: Sequence[Tensor]) -> Tensor:
    (rows, channels), sides = operands[0].shape, _sides(step)
    missing, factors = _missing(step, channels), {}
    for (_, axes), values in zip(step.operands, operands, strict=True):
        values = pad(values.detach(), (0, missing)) if missing else values
        powers = [len(axes) - 1 - axes.index(index) for index in sorted(axes)]
        factors[tuple(sorted(axes))] = values.float().contiguous(), powers
    given = tuple((factors[side][0].data_ptr(), *factors[side][1]) for side in sides)
    out = empty(rows, width := channels + missing)
    loop = getattr(loops("product"), _LOOPS[sides])
    spans, cuts = divide(layout, width * layout.census.largest ** (step.indices - 3))
    rooms = empty(count := len(cuts) - 1, size := _room(step, layout.census))
    where = out.data_ptr(), width, starts(layout, step.rank)
    run_shares(loop, count, given, *where, spans, cuts, (rooms.data_ptr(), size))
    return out[:, :channels]


def price(pricer: Pricer, step: Contraction, channels: int) -> int:
    """The bytes of the padded copies, and of the threads' scratch memory."""
    missing = _missing(step, channels)
    copies = (step.rank + 1) * (channels + missing) * bool(missing)
    rooms = torch.get_num_threads() * _room(step, pricer.census)
    return pricer.size(step.rank, copies) + pricer.bytes(rooms)


@cache
def _sides(step: Contraction) -> Sides:
    return tuple(sorted(tuple(sorted(each.axes)) for each in step.operands))


def _room(step: Contraction, census: Census) -> int:
    return WIDTH * census.largest * (3 * census.largest + 12) if _is_clique(step) else 0


def _missing(step: Contraction, channels: int) -> int:
    """The loop over larger cliques pads its own copies."""
    return 0 if _is_clique(step) else -channels % WIDTH


def _is_clique(step: Contraction) -> bool:
    return _LOOPS[_sides(step)] == "cliques"
