"""Standard scores within each graph and channel, and their gradient, while a graph is in the cache.

``graphs`` holds rows of ``(graph, n, first row, last row + 1)``.
"""

from typing import Any

from numba import njit

from pyg_univgnn.backends.numba.caching import cached
from pyg_univgnn.backends.numba.lanes import load, store
from pyg_univgnn.backends.numba.moments import moments, pull_scores_back, write_scores
from pyg_univgnn.backends.numba.planes import WIDTH


@cached
@njit(nogil=True, _nrt=False)
def forward(values: Any, eps: Any, out: Any, scales: Any, graphs: Any) -> None:
    width = values.shape[1]
    for place in range(len(graphs)):
        graph, n, first = graphs[place, 0], graphs[place, 1], graphs[place, 2]
        for lane in range(0, width, WIDTH):
            group = first * width + lane, n, n, width, 0
            mean, scale = moments(values, group, eps[graph, 0])
            write_scores(out, values, group, mean, scale)
            store(scales, graph * width + lane, scale)


@cached
@njit(nogil=True, _nrt=False)
def backward(scores: Any, scales: Any, grad: Any, out: Any, graphs: Any) -> None:
    width = scores.shape[1]
    for place in range(len(graphs)):
        graph, n, first = graphs[place, 0], graphs[place, 1], graphs[place, 2]
        for lane in range(0, width, WIDTH):
            group = first * width + lane, n, n, width, 0
            pull_scores_back(out, grad, scores, group, load(scales, graph * width + lane))
