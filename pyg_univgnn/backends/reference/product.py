"""A contraction with more indices than any of its tensors, as batched matrix products.

Graphs of one size go together, with their channels as more of the batch. Several operands are
joined two at a time, on a slice of one index, so that no whole tensor larger than them is formed.
"""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pyg_univgnn.algebra.contraction import Axes, Contraction, Slicing, plan_slicing
from pyg_univgnn.algebra.pricing import Pricer
from pyg_univgnn.backends.reference.tiles import tile_entries
from pyg_univgnn.data.layout import Layout


def run(step: Contraction, layout: Layout, operands: Sequence[Tensor]) -> Tensor:
    out = operands[0].new_empty(layout.num_rows(step.rank), operands[0].size(1))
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
            else:
                target.zero_()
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
        moved = block.permute(0, -1, *[1 + axes.index(index) for index in sorted(axes)])
        operands.append(moved.reshape(-1, *[n] * len(axes)).contiguous())
    windows = list(_windows(slicing, len(operands[0]), n, out.device.type))
    if len(windows) == 1:
        total = _join_all(slicing, operands)
    else:
        total = out.new_zeros(len(operands[0]), *[n] * step.rank)
        for window in windows:
            pairs = zip(operands, step.operands, strict=True)
            parts = [_cut(each, sorted(axes), slicing.sliced, window) for each, (_, axes) in pairs]
            _cut(total, range(step.rank), slicing.sliced, window).add_(_join_all(slicing, parts))
    out.copy_(total.unflatten(0, (len(out), -1)).movedim(1, -1))


def _join_all(slicing: Slicing, operands: Sequence[Tensor]) -> Tensor:
    values = dict(enumerate(operands))
    for place, (a, b, left) in enumerate(slicing.joins, start=len(operands)):
        pair = values.pop(a.source), a.axes, values.pop(b.source), b.axes
        values[place] = _join(*pair, left, overwrite_b=b.source >= len(operands))
    return values[place]


def _join(
    a: Tensor, a_axes: Axes, b: Tensor, b_axes: Axes, left: Axes, overwrite_b: bool
) -> Tensor:
    indices = sorted({*a_axes, *b_axes})
    summed = [1 + place for place, index in enumerate(indices) if index not in left]
    if summed and len(indices) > max(len(a_axes), len(b_axes)):
        return torch.einsum(b, [..., *b_axes], a, [..., *a_axes], [..., *left])
    for axis, index in enumerate(indices, start=1):
        a, b = (
            a if index in a_axes else a.unsqueeze(axis),
            b if index in b_axes else b.unsqueeze(axis),
        )
    product = b.mul_(a) if overwrite_b and len(b_axes) == len(indices) else a * b
    return product.sum(summed) if summed else product


def _cut(tensor: Tensor, axes: Sequence[int], index: int, window: tuple[slice, slice]) -> Tensor:
    return tensor[(window[0], *(window[1] if each == index else slice(None) for each in axes))]


def _windows(slicing: Slicing, count: int, n: int, device: str) -> Iterator[tuple[slice, slice]]:
    """Ranges of the batch and of the sliced index, whose results fit a tile."""
    rows = max(tile_entries(device) // n**slicing.order, 1)
    at_once = max(rows // n, 1)
    for first, row in itertools.product(range(0, count, at_once), range(0, n, rows)):
        yield slice(first, first + at_once), slice(row, row + rows)
