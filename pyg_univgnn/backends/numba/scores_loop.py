"""Standard scores within each graph and channel, and their gradient, while a graph is in the cache.

Sums run over a row of the graph's n x n entries first, since short sums round less.
"""

from typing import Any

from numba import njit

from pyg_univgnn.backends.numba.caching import cached
from pyg_univgnn.backends.numba.lanes import fill, load, store
from pyg_univgnn.backends.numba.planes import WIDTH


@cached
@njit(nogil=True, _nrt=False, error_model="numpy")
def forward(values: Any, eps: Any, out: Any, scales: Any, graphs: Any) -> None:
    """``graphs`` holds rows of ``(graph, n, first row)``. It writes ``out`` and ``scales``."""
    width = values.shape[1]
    for place in range(len(graphs)):
        graph, n, first = graphs[place, 0], graphs[place, 1], graphs[place, 2]
        row, share = n * width, fill(1 / (n * n))
        for lane in range(0, width, WIDTH):
            start = first * width + lane
            total = fill(0)
            for i in range(start, start + n * row, row):
                part = fill(0)
                for entry in range(i, i + row, width):
                    part = part + load(values, entry)
                total = total + part
            mean, total = total * share, fill(0)
            for i in range(start, start + n * row, row):
                part = fill(0)
                for entry in range(i, i + row, width):
                    centred = load(values, entry) - mean
                    part = part + centred * centred
                total = total + part
            store(scales, graph * width + lane, total * share)
            for channel in range(lane, lane + WIDTH):
                scales[graph, channel] = (scales[graph, channel] + eps[graph, 0]) ** -0.5
            scale = load(scales, graph * width + lane)
            for entry in range(start, start + n * row, width):
                store(out, entry, (load(values, entry) - mean) * scale)


@cached
@njit(nogil=True, _nrt=False, error_model="numpy")
def backward(scores: Any, scales: Any, grad: Any, out: Any, graphs: Any) -> None:
    width = scores.shape[1]
    for place in range(len(graphs)):
        graph, n, first = graphs[place, 0], graphs[place, 1], graphs[place, 2]
        row, share = n * width, fill(1 / (n * n))
        for lane in range(0, width, WIDTH):
            start = first * width + lane
            shift = stretch = fill(0)
            for i in range(start, start + n * row, row):
                shift_part = stretch_part = fill(0)
                for entry in range(i, i + row, width):
                    shift_part = shift_part + load(grad, entry)
                    stretch_part = stretch_part + load(grad, entry) * load(scores, entry)
                shift, stretch = shift + shift_part * share, stretch + stretch_part * share
            scale = load(scales, graph * width + lane)
            for entry in range(start, start + n * row, width):
                rest = load(grad, entry) - shift - load(scores, entry) * stretch
                store(out, entry, rest * scale)
