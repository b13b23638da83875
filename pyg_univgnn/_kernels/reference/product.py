"""A contraction with more indices than any of its tensors, as batched matrix products.

Graphs of one size class go together, with their channels as more of the batch. Several operands are
joined two at a time, on a slice of one index, so that no whole tensor larger than them is formed.
"""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pyg_univgnn._algebra.contraction import Axes, Contraction, Slicing, plan_slicing
from pyg_univgnn._algebra.cost import Census
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._kernels.reference.padding import SizeClass, size_classes
from pyg_univgnn._kernels.reference.tiles import tile_entries


def run(step: Contraction, layout: Layout, operands: Sequence[Tensor]) -> Tensor:
    out = operands[0].new_empty(layout.num_rows(step.rank), operands[0].size(1))
    with torch.autocast(out.device.type, enabled=False):
        for size in _classes(step, layout.census, out.size(1), out.device.type):
            if size.n and out.size(1):
                size.write(layout, out, _product(step, layout, size, operands))
            else:
                out[size.span(step.rank)].zero_()
    return out


def _classes(step: Contraction, census: Census, channels: int, device: str) -> list[SizeClass]:
    return size_classes(census, plan_slicing(step).order + 1, channels, device)


def _product(step: Contraction, layout: Layout, size: SizeClass, given: Sequence[Tensor]) -> Tensor:
    """Each term with a padded index is zero, so the real entries of the result are right."""
    slicing, n, operands = plan_slicing(step), size.n, []
    for values, (_, axes) in zip(given, step.operands, strict=True):
        order = 0, -1, *[1 + axes.index(index) for index in sorted(axes)]
        block = size.read(layout, values.contiguous(), len(axes)).permute(order)
        operands.append(block.reshape(-1, *[n] * len(axes)).contiguous())
    del block
    windows = list(_windows(slicing, len(operands[0]), n, given[0].device.type))
    if len(windows) == 1:
        total = _join_all(slicing, operands)
    else:
        total = given[0].new_zeros(len(operands[0]), *[n] * step.rank)
        for window in windows:
            pairs = zip(operands, step.operands, strict=True)
            parts = [_cut(each, sorted(axes), slicing.sliced, window) for each, (_, axes) in pairs]
            _cut(total, range(step.rank), slicing.sliced, window).add_(_join_all(slicing, parts))
    return total.unflatten(0, (size.count, -1)).movedim(1, -1)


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
