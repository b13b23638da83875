"""Pool by maximum or minimum, on packed rows."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from math import inf
from typing import Any

import torch
from torch import Tensor

from pyg_univgnn.algebra.pooling import Pooling, Route
from pyg_univgnn.packed.layout import Layout
from pyg_univgnn.packed.precision import widen

EXTREMES = "max", "min"

TIE_EPSILONS = 4


def pool_extremes(route: Route, layout: Layout, whole: Tensor, aggr: str) -> list[Tensor]:
    """The forms of each rank up to ``route.max_rank``, with an extreme in place of each sum."""
    if aggr == "min":
        return [-forms for forms in pool_extremes(route, layout, -whole, "max")]
    whole = widen(whole)

    # Each form reads its diagonal directly: a maximum of maxima would share gradients unevenly.
    def pooled(form: Pooling) -> Tensor:
        blocks = form.rank + len(form.summed)
        entries = whole
        if blocks < route.order:
            entries = whole.index_select(0, layout.select(blocks, form.pattern))
        if not form.summed:
            return entries
        return _Maximum.apply(entries, layout.select(blocks, form.kept), layout.num_rows(form.rank))

    levels = [
        torch.cat([pooled(form) for form in route.forms(rank)], dim=1)
        for rank in range(route.max_rank + 1)
    ]
    return zero_empty_graphs(layout, levels) if route.order else levels


def split_maxima(layout: Layout, pairs: Tensor, to_order: int) -> Tensor:
    """For each graph or each node's row: the maxima on the diagonal, then those off it."""
    off_diagonal = layout.node(2, 0) != layout.node(2, 1)
    index = 2 * layout.select(2, tuple(range(to_order))) + off_diagonal
    sizes = layout.graph_size(to_order)
    maxima = _Maximum.apply(widen(pairs), index, 2 * len(sizes))
    empty = torch.stack([sizes < 1, sizes < 2], dim=1).view(-1, 1)
    return maxima.masked_fill(empty, 0).view(len(sizes), 2 * pairs.size(1))


def zero_empty_graphs(layout: Layout, levels: list[Tensor]) -> list[Tensor]:
    """The extreme of nothing is zero, as in PyG. Only rank 0 has rows for a graph of no nodes."""
    return [levels[0].masked_fill((layout.sizes == 0).unsqueeze(1), 0), *levels[1:]]


def lowest_tie(maxima: Tensor) -> Tensor:
    """Entries this close tie. Torch rounds equal inputs differently by their place in memory."""
    return maxima * (1 - TIE_EPSILONS * torch.finfo(maxima.dtype).eps * maxima.sign())


class _Maximum(torch.autograd.Function):
    """Shares a gradient evenly among tied entries. Picking one would break equivariance."""

    @staticmethod
    def forward(ctx: Any, entries: Tensor, index: Tensor, num_rows: int) -> Tensor:
        maxima = entries.new_full((num_rows, entries.size(1)), -inf)
        if (scatter_max := _torch_scatter_max()) is None:
            maxima.scatter_reduce_(0, index.unsqueeze(1).expand_as(entries), entries, "amax")
        else:
            scatter_max(entries, index, dim=0, out=maxima)
            # torch-scatter skips NaN. Clamping keeps it, and turns all else into zero.
            maxima.index_add_(0, index, entries.clamp(0, 0))
        ctx.save_for_backward(entries, index, maxima)
        return maxima

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        entries, index, maxima = ctx.saved_tensors
        with torch.no_grad():
            winners = lowest_tie(maxima).index_select(0, index).le_(entries)
            ties = torch.zeros_like(maxima).index_add_(0, index, winners)
        return (grad / ties).index_select(0, index) * winners, None, None


@cache
def _torch_scatter_max() -> Callable[..., object] | None:
    return import_module("torch_scatter").scatter_max if find_spec("torch_scatter") else None
