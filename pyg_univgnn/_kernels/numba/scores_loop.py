"""Standard scores within each graph and channel, and their gradient, while a graph is in the cache.

``graphs`` and ``cuts`` are those of ``whole_graphs``.
"""

from typing import Any

from pyg_univgnn._kernels.numba.lanes import inner, load, outer, store
from pyg_univgnn._kernels.numba.moments import moments, pull_scores_back, write_scores
from pyg_univgnn._kernels.numba.planes import WIDTH
from pyg_univgnn._kernels.numba.threaded import threaded


@inner
def _group(graphs: Any, place: int, lane: int, width: int) -> Any:
    n, first, stop = graphs[place, 1], graphs[place, 2], graphs[place, 3]
    return first * width + lane, (stop - first) // n, n, width, 0


@threaded
@outer
def forward(
    share: int, values: Any, eps: Any, out: Any, scales: Any, graphs: Any, cuts: Any
) -> None:
    width = values.shape[1]
    for place in range(cuts[share], cuts[share + 1]):
        graph = graphs[place, 0]
        for lane in range(0, width, WIDTH):
            group = _group(graphs, place, lane, width)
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
        graph = graphs[place, 0]
        for lane in range(0, width, WIDTH):
            group = _group(graphs, place, lane, width)
            pull_scores_back(out, grad, scores, group, load(scales, graph * width + lane))
