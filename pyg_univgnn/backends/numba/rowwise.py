"""Hand torch's tensors to the compiled loop that runs a row-wise program."""

from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from itertools import pairwise
from math import prod

import numpy as np
import torch
from torch import Tensor

from pyg_univgnn.algebra.cost import Census
from pyg_univgnn.algebra.rowwise import Program, Shapes
from pyg_univgnn.backends.memory import empty
from pyg_univgnn.backends.numba.planes import WIDTH
from pyg_univgnn.backends.numba.schedule import SUMS, TILE_ROWS, schedule
from pyg_univgnn.backends.numba.shares import whole_graphs
from pyg_univgnn.backends.numba.threads import run_together
from pyg_univgnn.data.layout import Layout

MAX_WEIGHTS = 2**15
"""Of one matrix. The loop reads it again for each tile, and BLAS is as fast on a larger one."""

MAX_GRAPH_ENTRIES = 2**20
"""With a graph norm, each thread holds a few values of a whole graph."""

ENTRIES_PER_THREAD = 2**16


def accepts(shapes: Shapes, census: Census | None) -> bool:
    """``census`` counts the graphs that a ``graph_norm`` reads."""
    if not (width := _widest(shapes)) or census is None:
        return bool(width)
    largest, rows = census.largest**2, census.rows(2)
    # A graph is one thread's work, so a large one would keep the others waiting.
    return largest * width <= MAX_GRAPH_ENTRIES and largest * _threads(rows, width) <= 4 * rows


def run(program: Program, layout: Layout | None, arguments: Sequence[Tensor]) -> list[Tensor]:
    """The first argument has a row for each entry."""
    (steps, results), plan, rows = program, schedule(program), arguments[0].size(0)
    threads = _threads(rows, max(each.width for each in steps))
    if layout is None:
        cuts = pairwise(rows * thread // threads for thread in range(threads + 1))
        shares = [np.array([[0, 0, first, stop]], np.int64) for first, stop in cuts]
    else:
        shares = whole_graphs(layout, threads)
    values: dict[int, Tensor] = {}
    strides = np.zeros(len(plan.tensors), np.int64)
    for slot, place in enumerate(plan.tensors):
        step = steps[place]
        if step.is_argument:
            values[place] = arguments[step.number].contiguous()
        elif step.operation == "transpose":
            values[place] = values[step.reads[0]].t().contiguous()
        elif step.operation in SUMS:
            shape = [steps[source].width for source in step.reads]
            values[place] = empty(len(shares), *shape).zero_()
            strides[slot] = 4 * values[place].stride(0)
        else:
            values[place] = empty(rows, step.width)
    addresses = np.array([each.data_ptr() for each in values.values()], np.int64)
    span = 0 if layout is None else layout.census.largest**2
    room = empty(len(shares), plan.tile_width * TILE_ROWS + plan.span_width * span)
    loop = import_module("pyg_univgnn.backends.numba.rowwise_loop").run
    loop = partial(loop, plan.instructions, plan.eps, plan.stages, plan.homes, plan.tile_width)
    rooms = (room.data_ptr() + 4 * thread * room.size(1) for thread in range(len(shares)))
    run_together(
        [
            partial(loop, addresses + thread * strides, own, spans)
            for thread, (own, spans) in enumerate(zip(rooms, shares, strict=True))
        ]
    )
    return [values[r].sum(0) if steps[r].operation in SUMS else values[r] for r in results]


def _threads(rows: int, width: int) -> int:
    return min(torch.get_num_threads(), 1 + rows * width // ENTRIES_PER_THREAD)


@cache
def _widest(shapes: Shapes) -> int:
    """Zero if a width is no whole number of vectors, or a matrix is too large."""
    widths = [width for shape in shapes for width in shape]
    if any(w % WIDTH or not w for w in widths) or any(prod(s) > MAX_WEIGHTS for s in shapes):
        return 0
    return max(widths, default=WIDTH)
