"""Standard scores within each graph and channel, and their gradient.

All passes over a graph follow one another while it is in the cache. The matrices are
``[rows, channels]``, ``scales`` is ``[graphs, channels]``, and the shares are ``whole_graphs``.
"""

import torch
from torch import Tensor

from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.lanes import load, outer, store
from pyg_univgnn._kernels.numba.loops import WIDTH, Floats
from pyg_univgnn._kernels.numba.moments import moments, pull_scores_back, write_scores
from pyg_univgnn._kernels.numba.shares import Shares, whole_graphs
from pyg_univgnn._kernels.numba.threads import Loop, run_shares, spans_of, threaded

ENTRIES_PER_THREAD = 2**17


def accepts(order: int, channels: int) -> bool:
    # Padding other widths would cost as many passes as the loop saves.
    return order >= 2 and channels % WIDTH == 0


def run(layout: Layout, order: int, values: Tensor, eps: Tensor) -> tuple[Tensor, Tensor]:
    # The loop skips graphs without nodes, so their scales are set here.
    out, scales = empty(*values.shape), eps.rsqrt().expand(-1, values.size(1)).contiguous()
    _run(forward, layout, order, values, eps, out, scales)
    return out, scales


def gradient(layout: Layout, order: int, scores: Tensor, scales: Tensor, grad: Tensor) -> Tensor:
    out = empty(*scores.shape)
    _run(backward, layout, order, scores, scales, grad, out)
    return out


def _run(loop: Loop, layout: Layout, order: int, *tensors: Tensor) -> None:
    arrays = [tensor.detach().contiguous().numpy() for tensor in tensors]
    threads = min(torch.get_num_threads(), 1 + tensors[0].numel() // ENTRIES_PER_THREAD)
    _, cuts = shares = whole_graphs(layout, order, threads)
    run_shares(loop, len(cuts) - 1, *arrays, shares)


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
