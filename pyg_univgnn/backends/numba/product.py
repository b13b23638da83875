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
from pyg_univgnn.backends.numba.shares import count_threads, divide, starts, whole_graphs
from pyg_univgnn.backends.numba.threads import run_shares
from pyg_univgnn.data.layout import Layout

MAX_NODES = 160
"""Beyond this a factor leaves the cache, and BLAS gains more than moving the channels costs it."""

Sides = tuple[tuple[int, ...], ...]

_LOOPS: dict[Sides, tuple[str, str]] = {
    ((0, 2), (1, 2)): ("product", "triangles"),
    ((0, 2), (0, 3), (1, 2), (1, 3), (2, 3)): ("cliques", "cliques"),
    ((0, 1, 3), (0, 2, 3), (1, 2, 3)): ("product", "tetrahedra"),
}
"""A module and a loop, by the axes of its factors."""


def accepts(step: Contraction, census: Census) -> bool:
    """All the other sides of a clique of 3 or 4 nodes, or the other faces of one of 4."""
    sides = _sides(step)
    is_small = step.rank > 2 or census.largest <= MAX_NODES
    return sides in _LOOPS and step.rank == len(sides[0]) and is_small


def has_float64(step: Contraction, census: Census) -> bool:
    """The others are matrix products, which BLAS does well enough."""
    return step.rank > 2


def run(step: Contraction, layout: Layout, operands: Sequence[Tensor]) -> Tensor:
    (rows, channels), (module, name) = operands[0].shape, _LOOPS[_sides(step)]
    dtype = torch.promote_types(operands[0].dtype, torch.float32)
    missing = _missing(step, channels, dtype.itemsize)
    filled = (pad(each.detach(), (0, missing)) if missing else each for each in operands)
    values, width = (
        [each.to(dtype).contiguous() for each in filled],
        (channels + missing) * dtype.itemsize // 4,
    )
    out, given = empty(rows, width), _factors(step, values)
    loop = getattr(loops(module), name)
    spans, cuts = divide(layout, width * layout.census.largest ** (step.indices - 3))
    rooms = empty(count := len(cuts) - 1, size := _room(step, layout.census))
    where = out.data_ptr(), width, starts(layout, step.rank)
    last = (rooms.data_ptr(), size) if _is_clique(step) else dtype == torch.float64
    run_shares(loop, count, given, *where, spans, cuts, last)
    return out.view(-1).view(dtype).view(rows, channels + missing)[:, :channels]


def gradients(
    step: Contraction, layout: Layout, grad: Tensor, operands: Sequence[Tensor]
) -> list[Tensor] | None:
    """Of every operand at once, where that is faster than a product for each."""
    if not (threads := _threads_for_gradients(step, layout.census, width := grad.size(1))):
        return None
    grad, *values = (each.contiguous() for each in (grad, *operands))
    outs, (graphs, cuts) = [empty(*each.shape) for each in values], whole_graphs(layout, 4, threads)
    rooms = empty(count := len(cuts) - 1, size := _gradients_room(layout.census))
    given = _factors(step, values), _factors(step, outs), grad.data_ptr(), width, starts(layout, 2)
    loop = loops("cliques").clique_gradients
    run_shares(loop, count, *given, graphs, cuts, (rooms.data_ptr(), size))
    return outs


def price(pricer: Pricer, step: Contraction, channels: int) -> int:
    """The bytes of the padded copies, and of the threads' scratch memory."""
    missing = _missing(step, channels, pricer.bytes(1))
    copies = (step.rank + 1) * (channels + missing) * bool(missing)
    rooms = torch.get_num_threads() * _room(step, pricer.census)
    threads = pricer.grad * _threads_for_gradients(step, pricer.census, channels)
    rooms = max(rooms, threads * _gradients_room(pricer.census))
    return pricer.size(step.rank, copies) + pricer.bytes(rooms)


@cache
def _sides(step: Contraction) -> Sides:
    return tuple(sorted(tuple(sorted(each.axes)) for each in step.operands))


def _factors(step: Contraction, values: Sequence[Tensor]) -> tuple[tuple[int, ...], ...]:
    """In the order of their sides."""
    pairs = sorted(zip(step.operands, values, strict=True), key=lambda each: sorted(each[0].axes))
    return tuple(
        (each.data_ptr(), *[len(axes) - 1 - axes.index(index) for index in sorted(axes)])
        for (_, axes), each in pairs
    )


def _threads_for_gradients(step: Contraction, census: Census, width: int) -> int:
    """Zero if one graph, which is one thread's work there, would keep the others waiting."""
    threads = count_threads(census, width * census.largest)
    return threads * (_is_clique(step) and threads * census.largest**4 <= census.rows(4))


def _gradients_room(census: Census) -> int:
    return WIDTH * census.largest * (9 * census.largest + 5)


def _room(step: Contraction, census: Census) -> int:
    return WIDTH * census.largest * (3 * census.largest + 12) if _is_clique(step) else 0


def _missing(step: Contraction, channels: int, itemsize: int) -> int:
    """The loop over larger cliques pads its own copies."""
    return 0 if _is_clique(step) else -channels % (4 * WIDTH // itemsize)


def _is_clique(step: Contraction) -> bool:
    return _LOOPS[_sides(step)][1] == "cliques"
