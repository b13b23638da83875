"""Launch the compiled standard scores."""

import torch
from torch import Tensor

from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._kernels.memory import empty
from pyg_univgnn._kernels.numba.loops import WIDTH, loops
from pyg_univgnn._kernels.numba.shares import whole_graphs
from pyg_univgnn._kernels.numba.threads import run_shares

ENTRIES_PER_THREAD = 2**17


def accepts(order: int, channels: int) -> bool:
    # Padding other widths would cost as many passes as the loop saves.
    return order >= 2 and channels % WIDTH == 0


def run(layout: Layout, order: int, values: Tensor, eps: Tensor) -> tuple[Tensor, Tensor]:
    # The loop skips graphs without nodes, so their scales are set here.
    out, scales = empty(*values.shape), eps.rsqrt().expand(-1, values.size(1)).contiguous()
    _run("forward", layout, order, values, eps, out, scales)
    return out, scales


def gradient(layout: Layout, order: int, scores: Tensor, scales: Tensor, grad: Tensor) -> Tensor:
    out = empty(*scores.shape)
    _run("backward", layout, order, scores, scales, grad, out)
    return out


def _run(name: str, layout: Layout, order: int, *tensors: Tensor) -> None:
    arrays = [tensor.detach().contiguous().numpy() for tensor in tensors]
    threads = min(torch.get_num_threads(), 1 + tensors[0].numel() // ENTRIES_PER_THREAD)
    _, cuts = shares = whole_graphs(layout, order, threads)
    run_shares(getattr(loops("scores"), name), len(cuts) - 1, *arrays, shares)
