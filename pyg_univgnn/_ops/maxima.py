"""Pool by maximum or minimum. Tied entries share a gradient: picking one would break symmetry."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyg_univgnn._algebra.pooling import Route
from pyg_univgnn._batch.packing import Packing
from pyg_univgnn._batch.precision import widen
from pyg_univgnn._batch.tracing import constant, is_traced
from pyg_univgnn._kernels.reference import maxima
from pyg_univgnn._ops.library import define

EXTREMES = "max", "min"


def pool_extremes(route: Route, packing: Packing, whole: Tensor, aggr: str) -> list[Tensor]:
    """Return the forms of each rank up to the route's, with an extreme in place of each sum."""
    if aggr == "min":
        return [-forms for forms in pool_extremes(route, packing, -whole, "max")]
    whole = widen(whole)

    # Each form reads its diagonal directly: a maximum of maxima would share gradients unevenly.
    def pooled(pattern: tuple[int, ...], kept: tuple[int, ...]) -> Tensor:
        blocks, entries = len(set(pattern)), whole
        if blocks < route.order:
            entries = whole.index_select(0, packing.select(blocks, pattern))
        if blocks == len(kept):
            return entries
        return _maxima(entries, packing.select(blocks, kept), packing.num_rows(len(kept)))

    levels = [
        torch.cat([pooled(*form) for form in _forms(*route, rank)], dim=1)
        for rank in range(route.max_rank + 1)
    ]
    return zero_empty_graphs(packing, levels) if route.order else levels


def split_maxima(packing: Packing, pairs: Tensor, to_order: int) -> Tensor:
    """Return the maxima on the diagonal and then those off it, for each graph or node's row."""
    off_diagonal = packing.select(2, (0,)) != packing.select(2, (1,))
    index = 2 * packing.select(2, (0,) * to_order) + off_diagonal
    sizes = packing.graph_size(to_order)
    found = _maxima(widen(pairs), index, 2 * sizes.size(0))
    empty = torch.stack([sizes < 1, sizes < 2], dim=1).view(-1, 1)
    return found.masked_fill(empty, 0).view(sizes.size(0), 2 * pairs.size(1))


def zero_empty_graphs(packing: Packing, levels: list[Tensor]) -> list[Tensor]:
    """Return the forms with zeros for graphs of no nodes, as in PyG. Only rank 0 has their rows."""
    return [levels[0].masked_fill((packing.graph_size(0) == 0).unsqueeze(1), 0), *levels[1:]]


@constant
def _forms(order: int, max_rank: int, rank: int) -> tuple[tuple[tuple[int, ...], ...], ...]:
    return tuple(map(tuple, Route(order, max_rank).forms(rank)))


def _gradient(needs: Sequence[bool], grads: Sequence[Tensor], *kept: Tensor) -> list[Tensor]:
    entries, index, found = (tensor.detach() for tensor in kept)
    # An entry wins if it is within rounding of its maximum.
    bars = maxima.lowest_tie(found).index_select(0, index)  # [entries, channels]
    winners = (bars <= entries).to(bars.dtype) if is_traced() else bars.le_(entries)
    ties = torch.zeros_like(found).index_add_(0, index, winners)
    return [(grads[0] / ties).index_select(0, index) * winners]


_maxima = define(
    "maxima(Tensor entries, Tensor index, SymInt rows) -> Tensor",
    maxima.run,
    lambda entries, index, rows: entries.new_empty(rows, entries.size(1)),
    _gradient,
    keep=lambda out, entries, index, rows: ([entries, index, out], []),
)
