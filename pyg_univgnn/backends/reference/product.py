"""A contraction with more indices than any of its tensors, as batched matrix products.

Graphs of one size go together, with their channels as more of the batch. Several operands are
joined two at a time, on a slice of one index, so that no whole tensor larger than them is formed.
"""

from collections.abc import Iterator, Sequence
from itertools import product

import torch
from torch import Tensor

from pyg_univgnn.algebra.contraction import Axes, Contraction, Slicing, plan_slicing
from pyg_univgnn.algebra.pricing import Pricer
from pyg_univgnn.backends.reference.tiles import tile_entries
from pyg_univgnn.data.layout import Layout


def run(step: Contraction, layout: Layout, operands: Sequence[Tensor]) -> Tensor:
    out = operands[0].new_zeros(layout.num_rows(step.rank), operands[0].size(1))
    blocks = (
        layout.blocks(values.contiguous(), len(each.axes))
        for values, each in zip(operands, step.operands, strict=True)
    )
    with torch.autocast(out.device.type, enabled=False):
        for (n, _), target, *own in zip(
            layout.groups, layout.blocks(out, step.rank), *blocks, strict=True
        ):
            if n and target.numel():
                _equal_sizes(step, n, target, own)
    return out


def price(pricer: Pricer, step: Contraction, channels: int) -> int:
    """The bytes of the copies with channels first, and of a slice's results."""
    slicing, groups = plan_slicing(step), pricer.census.groups
    orders = step.rank, *(len(each.axes) for each in step.operands)
    copies = max((count * sum(n**order for order in orders) for n, count in groups), default=0)
    whole = max((count * n ** (slicing.order + 1) for n, count in groups), default=0)
    tile = max(tile_entries(pricer.device), pricer.census.largest**slicing.order)
    results = min(len(slicing.joins), 3) * min(whole * channels, tile)
    return pricer.bytes(copies * channels + results)


def _equal_sizes(step: Contraction, n: int, out: Tensor, blocks: Sequence[Tensor]) -> None:
    slicing, operands = plan_slicing(step), []
    for block, (_, axes) in zip(blocks, step.operands, strict=True):
        ascending = (1 + axes.index(index) for index in sorted(axes))
        moved = block.permute(0, -1, *ascending).contiguous().flatten(0, 1)
        operands.append((moved, tuple(sorted(axes))))
    total = out.new_zeros(len(out) * out.size(-1), *out.shape[1:-1])
    for window in _windows(slicing, len(total), n, out.device.type):
        values = {t: _cut(*each, slicing.index, window) for t, each in enumerate(operands)}
        for place, (a, b, left) in enumerate(slicing.joins, start=len(operands)):
            values[place] = _join(values.pop(a.source), a.axes, values.pop(b.source), b.axes, left)
        _cut(total, left, slicing.index, window).add_(values[place])
    out.copy_(total.unflatten(0, (len(out), -1)).movedim(1, -1))


def _join(a: Tensor, a_axes: Axes, b: Tensor, b_axes: Axes, left: Axes) -> Tensor:
    indices = sorted({*a_axes, *b_axes})
    summed = [1 + place for place, index in enumerate(indices) if index not in left]
    if summed and len(indices) > max(len(a_axes), len(b_axes)):
        return torch.einsum(a, [..., *a_axes], b, [..., *b_axes], [..., *left])
    a, b = (
        tensor[(slice(None), *(slice(None) if index in axes else None for index in indices))]
        for tensor, axes in ((a, a_axes), (b, b_axes))
    )
    return (a * b).sum(summed) if summed else a * b


def _cut(tensor: Tensor, axes: Axes, index: int, window: tuple[slice, slice]) -> Tensor:
    return tensor[(window[0], *(window[1] if each == index else slice(None) for each in axes))]


def _windows(slicing: Slicing, count: int, n: int, device: str) -> Iterator[tuple[slice, slice]]:
    """Ranges of the batch and of the sliced index, whose results fit a tile."""
    rows = max(tile_entries(device) // n**slicing.order, 1)
    at_once = max(rows // n, 1)
    for first, row in product(range(0, count, at_once), range(0, n, rows)):
        yield slice(first, first + at_once), slice(row, row + rows)
