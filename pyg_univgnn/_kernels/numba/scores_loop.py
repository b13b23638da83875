"""Standard scores within each graph and channel, and their gradient.

All passes over a graph follow one another while it is in the cache. The matrices are
``[rows, channels]``, ``scales`` is ``[graphs, channels]``, and the shares are ``whole_graphs``.
"""

from pyg_univgnn._kernels.numba.lanes import load, outer, store
from pyg_univgnn._kernels.numba.loops import WIDTH, Floats
from pyg_univgnn._kernels.numba.moments import moments, pull_scores_back, write_scores
from pyg_univgnn._kernels.numba.shares import Shares
from pyg_univgnn._kernels.numba.threaded import spans_of, threaded


@threaded
@outer
def forward(
    share: int, values: Floats, eps: Floats, out: Floats, scales: Floats, shares: Shares
) -> None:
    width = values.shape[1]
    for graph, n, first, stop in spans_of(shares, share):
        for lane in range(0, width, WIDTH):
            group = first * width + lane, (stop - first) // n, n, width, 0
            mean, scale = moments(values, group, eps[graph, 0])
            write_scores(out, values, group, mean, scale)
            store(scales, graph * width + lane, scale)


@threaded
@outer
def backward(
    share: int, scores: Floats, scales: Floats, grad: Floats, out: Floats, shares: Shares
) -> None:
    width = scores.shape[1]
    for graph, n, first, stop in spans_of(shares, share):
        for lane in range(0, width, WIDTH):
            group = first * width + lane, (stop - first) // n, n, width, 0
            pull_scores_back(out, grad, scores, group, load(scales, graph * width + lane))
