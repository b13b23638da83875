"""Hand torch's tensors to the compiled loop that runs a row-wise program."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_univgnn._algebra.rowwise import Program, Shapes
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.loops import WIDTH, loops
from pyg_univgnn._kernels.numba.schedule import schedule
from pyg_univgnn._kernels.numba.shares import Shares, whole_graphs
from pyg_univgnn._kernels.numba.threads import run_shares

MAX_WEIGHTS = 2**15
"""Of one matrix. The loop reads it again for each tile, and BLAS is as fast on a larger one."""

MAX_GRAPH_ENTRIES = 2**18
"""With a graph norm, a graph is one thread's work, and should stay in its cache."""

ENTRIES_PER_THREAD = 2**14


def accepts(shapes: Shapes) -> bool:
    """Whether the loop pays on matrices of these shapes. A narrow row is mostly padding."""
    return max(map(max, shapes)) >= WIDTH and all(holds_weight(*shape) for shape in shapes)


def holds_weight(height: int, width: int) -> bool:
    return height * width <= MAX_WEIGHTS


def holds_graphs(layout: Layout, width: int) -> bool:
    """Whether the loop takes a ``graph_norm`` of so many channels on these graphs' pairs."""
    return layout.census.largest**2 * max(width, WIDTH) <= MAX_GRAPH_ENTRIES


def run(
    program: Program, layout: Layout | None, rows: int, arguments: Sequence[Any]
) -> list[Tensor]:
    """An argument that is not read may be None."""
    plan = schedule(program, tuple([a is not None and not a.is_contiguous() for a in arguments]))
    span = 0 if layout is None else layout.census.largest**2
    threads = _threads(rows, program.widest)
    spans, cuts = _ranges(rows, threads) if layout is None else whole_graphs(layout, 2, threads)
    count = len(cuts) - 1
    tensors, views, lead = [], [], (count,) * (count != 1)
    for step in plan.tensors:
        if not step.reads:
            tensor = arguments[step.number]
        elif step.height:  # Each thread has a sum of its own.
            tensor = empty(*lead, step.height, step.width)
        else:
            tensor = empty(rows, step.width)
        strides = (0, 0, *tensor.stride())[-3:]
        strides = (0, strides[2], strides[1]) if step.operation == "transpose" else strides
        tensors.append(tensor)
        views.append((tensor.data_ptr(), *strides))
    room = empty(count, size := plan.room.fixed + plan.room.tile + plan.room.span * span)
    code = plan.instructions, plan.eps, plan.stages, plan.homes, tuple(plan.room)
    memory = np.array(views, np.int64), room.data_ptr(), size
    run_shares(loops("rowwise").run, count, *code, *memory, spans, cuts)
    results = [tensors[each] for each in plan.results]
    return [each.sum(0) if each.dim() > 2 else each for each in results]


@lru_cache(maxsize=16)
def _ranges(rows: int, threads: int) -> Shares:
    ends = pairwise(rows * thread // threads for thread in range(threads + 1))
    return np.array([(0, 0, *own) for own in ends], np.int64), np.arange(
        threads + 1, dtype=np.int64
    )


def _threads(rows: int, width: int) -> int:
    return min(torch.get_num_threads(), 1 + rows * width // ENTRIES_PER_THREAD)
