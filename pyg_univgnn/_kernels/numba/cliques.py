"""Hand torch's tensors to the compiled product over cliques of four nodes."""

from collections.abc import Sequence

from torch import Tensor

from pyg_univgnn._algebra.contraction import Contraction
from pyg_univgnn._algebra.cost import Census
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.loops import loops
from pyg_univgnn._kernels.numba.planes import WIDTH
from pyg_univgnn._kernels.numba.product import addresses, sides
from pyg_univgnn._kernels.numba.shares import count_threads, divide, starts, whole_graphs
from pyg_univgnn._kernels.numba.threads import run_shares


def accepts(step: Contraction, census: Census) -> bool:
    """One side from the five others."""
    return step.rank == 2 and sides(step) == ((0, 2), (0, 3), (1, 2), (1, 3), (2, 3))


def run(step: Contraction, layout: Layout, operands: Sequence[Tensor]) -> Tensor:
    values = [each.float().contiguous() for each in operands]
    out, width = empty(*values[0].shape), values[0].size(1)
    spans, cuts = divide(layout, width * layout.census.largest)
    rooms = empty(count := len(cuts) - 1, size := _room(layout.census))
    given = addresses(step, values), out.data_ptr(), width, starts(layout, 2)
    run_shares(loops("cliques").cliques, count, *given, spans, cuts, (rooms.data_ptr(), size))
    return out


def gradients(
    step: Contraction, layout: Layout, grad: Tensor, operands: Sequence[Tensor]
) -> list[Tensor] | None:
    """Of every operand at once, where that is faster than a product for each."""
    if not (threads := _threads_for_gradients(layout.census, width := grad.size(1))):
        return None
    grad, *values = (each.contiguous() for each in (grad, *operands))
    outs, (graphs, cuts) = [empty(*each.shape) for each in values], whole_graphs(layout, 4, threads)
    rooms = empty(count := len(cuts) - 1, size := _gradients_room(layout.census))
    given = addresses(step, values), addresses(step, outs), grad.data_ptr(), width
    loop = loops("cliques").clique_gradients
    run_shares(loop, count, *given, starts(layout, 2), graphs, cuts, (rooms.data_ptr(), size))
    return outs


def _threads_for_gradients(census: Census, width: int) -> int:
    """Zero if one graph, which is one thread's work there, would keep the others waiting."""
    threads = count_threads(census, width * census.largest)
    return threads * (threads * census.largest**4 <= census.rows(4))


def _room(census: Census) -> int:
    return WIDTH * census.largest * (3 * census.largest + 12)


def _gradients_room(census: Census) -> int:
    return WIDTH * census.largest * (9 * census.largest + 5)
