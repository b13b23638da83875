"""A contraction with more indices than any of its tensors, as batched matrix products.

Graphs of one size class go together, with their channels as more of the batch. Several operands are
joined two at a time, on a slice of one index, so that no whole tensor larger than them is formed.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from pyg_univgnn._algebra.contraction import Axes, Contraction, Slicing, plan_slicing
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._kernels.reference.padding import SizeClass, size_classes
from pyg_univgnn._kernels.reference.tiles import tile_entries


def run(step: Contraction, layout: Layout, operands: Sequence[Tensor]) -> Tensor:
    """Return the step's result, from packed operands that all have the same channels."""
    out = operands[0].new_empty(layout.num_rows(step.rank), operands[0].size(1))
    order, device = plan_slicing(step).order + 1, out.device.type
    with torch.autocast(device, enabled=False):
        for size in size_classes(layout.census, order, out.size(1), device):
            if size.n and out.size(1):
                size.write(layout, out, _product(step, layout, size, operands))
            else:
                out[size.span(step.rank)].zero_()
    return out


def _product(
    step: Contraction, layout: Layout, size: SizeClass, packed: Sequence[Tensor]
) -> Tensor:
    """Return the block of one size class. Padding adds only terms that are zero."""
    slicing, n, operands = plan_slicing(step), size.n, []
    for values, (_, axes) in zip(packed, step.operands, strict=True):
        order = 0, -1, *[1 + axes.index(index) for index in sorted(axes)]
        block = size.read(layout, values.contiguous(), len(axes)).permute(order)
        operands.append(block.reshape(-1, *[n] * len(axes)).contiguous())  # [graphs * C, n, ..., n]
    del block
    windows = _windows(slicing, len(operands[0]), n, packed[0].device.type)
    if len(windows) == 1:
        total = _join_all(slicing, operands)
    else:
        total = packed[0].new_zeros(len(operands[0]), *[n] * step.rank)
        for window in windows:
            pairs = zip(operands, step.operands, strict=True)
            parts = [_cut(x, sorted(axes), slicing.sliced, window) for x, (_, axes) in pairs]
            _cut(total, range(step.rank), slicing.sliced, window).add_(_join_all(slicing, parts))
    return total.unflatten(0, (size.count, -1)).movedim(1, -1)


def _join_all(slicing: Slicing, operands: Sequence[Tensor]) -> Tensor:
    values = dict(enumerate(operands))
    for place, (a, b, kept) in enumerate(slicing.joins, start=len(operands)):
        pair = values.pop(a.source), a.axes, values.pop(b.source), b.axes
        values[place] = _join(*pair, kept, overwrite_b=b.source >= len(operands))
    return values[place]


def _join(
    a: Tensor, a_axes: Axes, b: Tensor, b_axes: Axes, kept: Axes, overwrite_b: bool
) -> Tensor:
    """Return the product, summed to the ``kept`` indices. All axes follow a batch axis, sorted."""
    indices = sorted({*a_axes, *b_axes})
    summed = [axis for axis, index in enumerate(indices, start=1) if index not in kept]
    if summed and len(indices) > max(len(a_axes), len(b_axes)):
        return torch.einsum(b, [..., *b_axes], a, [..., *a_axes], [..., *kept])
    # The rest are no matrix products, and torch.einsum is slow on them.
    for axis, index in enumerate(indices, start=1):
        a = a if index in a_axes else a.unsqueeze(axis)
        b = b if index in b_axes else b.unsqueeze(axis)
    product = b.mul_(a) if overwrite_b and len(b_axes) == len(indices) else a * b
    return product.sum(summed) if summed else product


def _cut(tensor: Tensor, axes: Sequence[int], sliced: int, window: tuple[slice, slice]) -> Tensor:
    return tensor[(window[0], *(window[1] if index == sliced else slice(None) for index in axes))]


def _windows(slicing: Slicing, count: int, n: int, device: str) -> list[tuple[slice, slice]]:
    """Return ranges of the batch axis and of the sliced index, whose results fit a tile."""
    rows = max(tile_entries(device) // n**slicing.order, 1)
    at_once = max(rows // n, 1)
    corners = itertools.product(range(0, count, at_once), range(0, n, rows))
    return [(slice(first, first + at_once), slice(row, row + rows)) for first, row in corners]
