"""Hand torch's tensors to the compiled loop that runs a row-wise program."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_univgnn._algebra.rowwise import Program
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba import rowwise_loop
from pyg_univgnn._kernels.numba.loops import WIDTH
from pyg_univgnn._kernels.numba.schedule import schedule
from pyg_univgnn._kernels.numba.shares import Shares, whole_graphs
from pyg_univgnn._kernels.numba.threads import run_shares

MAX_WEIGHTS = 2**15
"""The most entries of one weight. The loop reads it for each tile, so BLAS is as fast on more."""

MAX_GRAPH_ENTRIES = 2**18
"""The most entries of one graph under a graph norm. One thread takes it, within its cache."""

ENTRIES_PER_THREAD = 2**14
"""Fewer entries are not worth a further thread."""


def accepts(width: int) -> bool:
    """Return whether the loop pays on rows of so many channels. Narrow ones are mostly padding."""
    return width >= WIDTH


def holds_weight(height: int, width: int) -> bool:
    """Return whether the loop takes a linear map with a weight of this shape."""
    return height * width <= MAX_WEIGHTS


def holds_graphs(layout: Layout, width: int) -> bool:
    """Return whether the loop takes a ``graph_norm`` of so many channels on these graphs' pairs."""
    return layout.census.largest**2 * max(width, WIDTH) <= MAX_GRAPH_ENTRIES


def run(
    program: Program, layout: Layout | None, rows: int, arguments: Sequence[Any]
) -> list[Tensor]:
    """Return the program's results. An argument that it does not read may be None.

    With a ``layout``, the rows are its pairs, and each graph goes to one thread whole.
    """
    is_strided = [tensor is not None and not tensor.is_contiguous() for tensor in arguments]
    plan = schedule(program, tuple(is_strided))
    wanted = min(torch.get_num_threads(), 1 + rows * program.widest // ENTRIES_PER_THREAD)
    spans, cuts = _even_shares(rows, wanted) if layout is None else whole_graphs(layout, 2, wanted)
    threads = len(cuts) - 1

    # Allocate the results, and describe each tensor by its address and strides.
    tensors, views = [], []
    for step in plan.tensors:
        if not step.reads:
            tensor = arguments[step.number]
        elif step.height and threads != 1:  # Each thread sums a weight's gradient on its own.
            tensor = empty(threads, step.height, step.width)
        else:
            tensor = empty(step.height or rows, step.width)
        by_thread, down, across = (0, 0, *tensor.stride())[-3:]
        if step.operation == "transpose":
            down, across = across, down
        tensors.append(tensor)
        views.append((tensor.data_ptr(), by_thread, down, across))

    longest_span = 0 if layout is None else layout.census.largest**2
    floats = plan.scratch.fixed + plan.scratch.tile + plan.scratch.span * longest_span
    scratch = empty(threads, floats)
    code = plan.instructions, plan.eps, plan.stages, plan.homes, tuple(plan.scratch)
    memory = np.array(views, np.int64), scratch.data_ptr(), floats
    run_shares(rowwise_loop.run, threads, *code, *memory, spans, cuts)
    results = [tensors[place] for place in plan.results]
    return [result.sum(0) if result.dim() > 2 else result for result in results]


@lru_cache(maxsize=16)
def _even_shares(rows: int, threads: int) -> Shares:
    """Return one span for each thread, of about equally many rows and of no particular graph."""
    ends = pairwise(rows * thread // threads for thread in range(threads + 1))
    spans = np.array([(0, 0, first, stop) for first, stop in ends], np.int64)
    return spans, np.arange(threads + 1, dtype=np.int64)
