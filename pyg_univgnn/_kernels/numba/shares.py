"""How a compiled loop's work is shared among threads."""

from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from pyg_univgnn._algebra.cost import Census
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._batch.tables import table

Shares = tuple[NDArray[np.int64], NDArray[np.int64]]
"""Rows that describe some work, and where each thread's begin and the last one's end."""

ENTRIES_PER_THREAD = 2**21
"""About a millisecond of work. Less is not worth starting a thread for."""

THREADS_PER_GRAPH = 8
"""Each thread holds n² scratch memory for its graph, and its sums are added up afterwards."""


def count_threads(census: Census, width: int) -> int:
    """How many threads work of this many channels is worth."""
    enough = census.rows(3) * width // ENTRIES_PER_THREAD
    return max(min(torch.get_num_threads(), enough), 1)


def divide(layout: Layout, width: int) -> Shares:
    return _divide(layout, count_threads(layout.census, width))


@table
def starts(layout: Layout, order: int) -> NDArray[np.int64]:
    """Each graph's first row."""
    rows = layout.sizes.numpy() ** order
    return rows.cumsum() - rows


@table
def first_rows(layout: Layout) -> NDArray[np.int64]:
    return np.stack([starts(layout, 1), starts(layout, 2)], axis=1)


@table
def whole_graphs(layout: Layout, order: int, threads: int) -> Shares:
    """Runs with about as many entries each, of rows ``(graph, n, first row, last row + 1)``."""
    sizes, firsts = layout.sizes.numpy(), starts(layout, order)
    graphs = np.stack([np.arange(len(sizes)), sizes, firsts, firsts + sizes**order], axis=1)[
        sizes > 0
    ]
    cuts = graphs[:, 2].searchsorted(np.linspace(0, layout.num_rows(order), threads + 1)[1:-1])
    return graphs.astype(np.int64), np.unique(np.array([0, *cuts, len(graphs)], np.int64))


@table
def _divide(layout: Layout, threads: int) -> Shares:
    """Cut the nodes into runs of equal work, as rows of ``(graph, n, first i, last i + 1)``."""
    sizes = layout.sizes.numpy()
    firsts, graph_of = starts(layout, 1), np.repeat(np.arange(len(sizes)), sizes)
    # Copying a node's rows of the planes costs about as much as a dozen fibres.
    node_work = sizes * (sizes + 12)
    work, graph_work = node_work[graph_of].cumsum(), node_work * sizes
    threads = min(threads, THREADS_PER_GRAPH * graph_work.sum() // graph_work.max(initial=1))
    cuts = work.searchsorted(np.linspace(0, work.max(initial=0), threads + 1), side="right")
    shares = [np.empty((0, 4), np.int64)]
    for first, stop in pairwise(np.unique(cuts)):
        graphs = np.arange(graph_of[first], graph_of[stop - 1] + 1)
        ends = (np.clip(end - firsts[graphs], 0, sizes[graphs]) for end in (first, stop))
        shares.append(np.stack([graphs, sizes[graphs], *ends], axis=1).astype(np.int64))
    return np.concatenate(shares), np.cumsum(list(map(len, shares)), dtype=np.int64)
