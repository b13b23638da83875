"""Standard scores within each graph and channel, and their gradient, while a graph is in the cache.

``graphs`` and ``cuts`` are those of ``whole_graphs``.
"""

from typing import Any

from pyg_univgnn.backends.numba.lanes import load, outer, store
from pyg_univgnn.backends.numba.moments import moments, pull_scores_back, write_scores
from pyg_univgnn.backends.numba.planes import WIDTH
from pyg_univgnn.backends.numba.threaded import threaded


@threaded
@outer
def forward(
    share: int, values: Any, eps: Any, out: Any, scales: Any, graphs: Any, cuts: Any
) -> None:
    width = values.shape[1]
    for place in range(cuts[share], cuts[share + 1]):
        graph, n, first, stop = (
            graphs[place, 0],
            graphs[place, 1],
            graphs[place, 2],
            graphs[place, 3],
        )
        for lane in range(0, width, WIDTH):
            group = first * width + lane, (stop - first) // n, n, width, 0
            mean, scale = moments(values, group, eps[graph, 0])
            write_scores(out, values, group, mean, scale)
            store(scales, graph * width + lane, scale)


@threaded
@outer
def backward(
    share: int, scores: Any, scales: Any, grad: Any, out: Any, graphs: Any, cuts: Any
) -> None:
    width = scores.shape[1]
    for place in range(cuts[share], cuts[share + 1]):
        graph, n, first, stop = (
            graphs[place, 0],
            graphs[place, 1],
            graphs[place, 2],
            graphs[place, 3],
        )
        for lane in range(0, width, WIDTH):
            group = first * width + lane, (stop - first) // n, n, width, 0
            pull_scores_back(out, grad, scores, group, load(scales, graph * width + lane))
