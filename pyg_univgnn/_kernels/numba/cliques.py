"""Launch the compiled product over cliques of four nodes. Its twin is ``reference.product``."""

from collections.abc import Sequence

from torch import Tensor

from pyg_univgnn._algebra.contraction import Contraction
from pyg_univgnn._algebra.cost import Census
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.loops import WIDTH, loops
from pyg_univgnn._kernels.numba.product import addresses
from pyg_univgnn._kernels.numba.shares import count_threads, divide, starts, whole_graphs
from pyg_univgnn._kernels.numba.threads import run_shares


def accepts(step: Contraction, census: Census) -> bool:
    """Return whether it gives one side of the clique from the five others."""
    return step.rank == 2 and step.sides == ((0, 2), (0, 3), (1, 2), (1, 3), (2, 3))


def run(step: Contraction, layout: Layout, operands: Sequence[Tensor]) -> Tensor:
    values = [operand.float().contiguous() for operand in operands]
    out, width, n = empty(*values[0].shape), values[0].size(1), layout.census.largest
    _, cuts = shares = divide(layout, count_threads(layout, width * n))
    rooms = empty(len(cuts) - 1, WIDTH * n * (3 * n + 12)).numpy()
    arguments = addresses(step, values), out.data_ptr(), width, starts(layout, 2)
    run_shares(loops("cliques").cliques, len(rooms), *arguments, shares, rooms)
    return out


def gradients(
    step: Contraction, layout: Layout, grad: Tensor, operands: Sequence[Tensor]
) -> list[Tensor] | None:
    """Return the gradients of all operands, or None where a product for each is faster."""
    width, n = grad.size(1), layout.census.largest
    threads = count_threads(layout, width * n)
    if threads * n**4 > layout.num_rows(4):
        return None  # A graph is one thread's work, and the largest would keep the others waiting.
    grad, *values = (tensor.contiguous() for tensor in (grad, *operands))
    outs = [empty(*operand.shape) for operand in values]
    _, cuts = shares = whole_graphs(layout, 4, threads)
    rooms = empty(len(cuts) - 1, WIDTH * n * (9 * n + 5)).numpy()
    tensors = addresses(step, values), addresses(step, outs), grad.data_ptr()
    loop = loops("cliques").clique_gradients
    run_shares(loop, len(rooms), *tensors, width, starts(layout, 2), shares, rooms)
    return outs
