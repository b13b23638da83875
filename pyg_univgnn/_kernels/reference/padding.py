"""Pad graphs of nearby sizes to one dense block, so that a device needs few calls for a batch."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyg_univgnn._algebra.cost import Census
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._batch.tables import table
from pyg_univgnn._kernels.reference.tiles import tile_entries
from pyg_univgnn._kernels.reference.tuning import for_cpu

FREE_SHARE = 16
"""The calls for one more block take about as long as a tile divided by this."""

MOST_WASTE = 8
"""Beyond that, padding may be this many times the real entries, but never more than a tile."""


class SizeClass(NamedTuple):
    """``count`` consecutive graphs of a layout, padded with zeros to ``n`` nodes."""

    n: int
    count: int  # type: ignore[assignment]
    groups: tuple[tuple[int, int], ...]
    """Its graphs, as in a census: ``(n, count)`` for each size."""
    before: tuple[tuple[int, int], ...]
    """The same for the layout's smaller graphs."""

    @property
    def is_padded(self) -> bool:
        return len(self.groups) > 1

    def span(self, order: int) -> slice:
        """Return the packed rows of its graphs."""
        start, length = (Census(part).rows(order) for part in (self.before, self.groups))
        return slice(start, start + length)

    def read(self, layout: Layout, values: Tensor, order: int) -> Tensor:
        """Return its values as a block ``[count, n, ..., n, C]``: a view if nothing is padded."""
        rows, channels = values[self.span(order)], values.size(1)
        if self.is_padded and order:
            zeros = rows.new_zeros(self.count * self.n**order, channels)
            rows = zeros.index_copy_(0, _slots(layout, self, order), rows)
        return rows.view(self.count, *[self.n] * order, channels)

    def write(self, layout: Layout, values: Tensor, block: Tensor) -> None:
        """Put a block's real entries into ``values``."""
        order = block.dim() - 2
        rows = values[self.span(order)]
        if self.is_padded and order:
            padded = block.contiguous().flatten(0, -2)
            torch.index_select(padded, 0, _slots(layout, self, order), out=rows)
        else:
            rows.view(block.shape).copy_(block)


def size_classes(census: Census, order: int, channels: int, device: str) -> list[SizeClass]:
    """Return the classes, largest first, for a kernel whose time goes to tensors of this order.

    Empty graphs are never padded. On a CPU no graph is: the copies would cost more than the calls.
    """
    tile, groups, classes = tile_entries(device), tuple(census.groups), []
    while groups:
        n, first, count, real = groups[-1][0], len(groups), 0, 0
        for size, more in reversed(groups):
            real += more * size**order * channels
            waste = (count + more) * n**order * channels - real
            spare = 0 if for_cpu(device) else tile // FREE_SHARE + MOST_WASTE * real
            if count and (not size or waste >= min(spare, tile)):
                break
            first, count = first - 1, count + more
        classes.append(SizeClass(n, count, groups[first:], groups[:first]))
        groups = groups[:first]
    return classes


@table
def _slots(layout: Layout, size: SizeClass, order: int) -> Tensor:
    """Return the place of each packed row of a size class in its block."""
    span = size.span(order)
    fibres = layout.prefix(order)[span] - size.span(order - 1).start
    fibres = _slots(layout, size, order - 1)[fibres] if order > 1 else fibres
    return layout.position(order)[span].add(fibres, alpha=size.n)


@table
def is_padding(layout: Layout, size: SizeClass) -> Tensor:
    """Return ``[count, n]``, true at the nodes of a block that are padding."""
    sizes = layout.sizes[size.span(0)]
    return torch.arange(size.n, device=sizes.device) >= sizes.unsqueeze(1)
