"""Divide a compiled loop's work into *shares*, one for each thread."""

import numpy as np
import torch

from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._batch.tables import table
from pyg_univgnn._kernels.numba.loops import Integers

Shares = tuple[Integers, Integers]
"""``spans`` and ``cuts``. A span is a part of one graph, as a row ``(graph, n, first, stop)``.
Share s has the spans from ``cuts[s]`` up to ``cuts[s + 1]``."""

ENTRIES_PER_THREAD = 2**21
"""About a millisecond of work. Less is not worth starting a thread for."""

THREADS_PER_GRAPH = 8
"""Each thread holds n² scratch memory for its graph, and its sums are added up afterwards."""


def count_threads(layout: Layout, width: int) -> int:
    """Return how many threads are worth starting for ``width`` entries on each triple of nodes."""
    enough = layout.num_rows(3) * width // ENTRIES_PER_THREAD
    return max(min(torch.get_num_threads(), enough), 1)


def equal_cuts(work: Integers, threads: int) -> Integers:
    """Return the bounds of up to ``threads`` runs of items, with about equal sums of ``work``."""
    before = np.append(0, work.cumsum())
    targets = np.arange(threads + 1, dtype=np.int64) * before[-1] // threads
    return np.unique(before.searchsorted(targets)).astype(np.int64)


@table
def starts_of(layout: Layout, order: int) -> Integers:
    """Return each graph's first row."""
    rows = layout.sizes.numpy() ** order
    return rows.cumsum() - rows


@table
def whole_graphs(layout: Layout, order: int, threads: int) -> Shares:
    """Return shares with a span for each graph that has nodes. Its bounds are rows of ``order``."""
    sizes, firsts = layout.sizes.numpy(), starts_of(layout, order)
    spans = np.stack([np.arange(len(sizes)), sizes, firsts, firsts + sizes**order], axis=1)
    return spans[sizes > 0], equal_cuts(sizes[sizes > 0] ** order, threads)


@table
def divide(layout: Layout, threads: int) -> Shares:
    """Return shares that may cut through a graph. A span's bounds count its graph's nodes i."""
    sizes, firsts = layout.sizes.numpy(), starts_of(layout, 1)
    graph_of = np.repeat(np.arange(len(sizes)), sizes)
    # A node has n fibres of n entries. Copying its rows costs as much as a dozen more fibres.
    node_work = sizes * (sizes + 12)
    graph_work = node_work * sizes
    most = THREADS_PER_GRAPH * graph_work.sum() // graph_work.max(initial=1)
    cuts = equal_cuts(node_work[graph_of], max(min(threads, most), 1))
    bounds = np.union1d(cuts, firsts)  # A span ends where a share does, or a graph.
    graphs = graph_of[bounds[:-1]]
    spans = graphs, sizes[graphs], bounds[:-1] - firsts[graphs], bounds[1:] - firsts[graphs]
    return np.stack(spans, axis=1), bounds.searchsorted(cuts).astype(np.int64)
