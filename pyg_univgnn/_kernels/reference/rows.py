"""Gather and sum packed rows, on all the graphs' sizes at once."""

from collections.abc import Sequence
from functools import reduce
from itertools import permutations

import torch
from torch import Tensor

from pyg_univgnn._algebra.contraction import Axes, Contraction
from pyg_univgnn._algebra.partitions import Partition, num_blocks
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._batch.tables import table


def sum_bags(values: Tensor, rows: Tensor, starts: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the sum of ``values[rows]`` over each part of ``rows``, which is cut at ``starts``."""
    # With a gradient, or with strides, embedding_bag takes a slower path.
    values = values.detach() if values.requires_grad else values
    return torch.embedding_bag(values.contiguous(), rows, starts, per_sample_weights=weights)[0]


def sum_last(layout: Layout, values: Tensor, order: int, to_order: int) -> Tensor:
    """Return the sums over the last axes, which go one by one since short sums round less."""
    for upper in range(order, to_order, -1):
        # In float64, embedding_bag calls BLAS for each row, which is slow on narrow ones. And
        # autograd cannot follow `sum_bags`.
        if values.dtype == torch.float64 or (values.requires_grad and torch.is_grad_enabled()):
            zeros = values.new_zeros(layout.num_rows(upper - 1), values.size(1))
            values = zeros.index_add_(0, layout.prefix(upper), values)
        else:
            values = sum_bags(values, layout.rows(upper), layout.fibre_start(upper - 1))
    return values


def contract(step: Contraction, layout: Layout, operands: Sequence[Tensor]) -> Tensor:
    """Return the result of a step that is no product: it multiplies entrywise, and then sums."""
    order, factors = step.indices, list(zip(operands, step.operands, strict=True))
    widths = [values.size(1) for values in operands]
    if len(widths) == 2 and step.rank < order and min(widths) == 1 < max(widths):
        # An operand of one channel weights a sum of the other, so their product is not formed.
        (weights, narrow), (values, wide) = factors if widths[0] == 1 else factors[::-1]
        weights = _arrange(layout, weights.detach(), narrow.axes, order).flatten()
        bags = layout.select(order, wide.axes), layout.fibre_start(order - 1)
        return sum_last(layout, sum_bags(values, *bags, weights), order - 1, step.rank)
    arranged = (_arrange(layout, values, axes, order) for values, (_, axes) in factors)
    return sum_last(layout, reduce(torch.mul, arranged), order, step.rank)


def expand(layout: Layout, values: Tensor, axes: Axes, pattern: Partition) -> Tensor:
    """Return zeros but for the diagonal ``pattern``, where ``values`` vary along ``axes``."""
    blocks = num_blocks(pattern)
    values = _arrange(layout, values, axes, blocks)
    if blocks == len(pattern):
        return values
    zeros = values.new_zeros(layout.num_rows(len(pattern)), values.size(1))
    return zeros.index_copy_(0, layout.select(blocks, pattern), values)


def spread(layout: Layout, values: Tensor, rank: int, inverse: bool) -> Tensor:
    """Return the values under every permutation of the axes, or its inverse, side by side."""
    rows = _permuted_rows(layout, rank, inverse)
    gathered = values.contiguous().index_select(0, rows.flatten())
    return gathered.view(len(values), rows.size(1) * values.size(1))


def collect(layout: Layout, values: Tensor, rank: int, inverse: bool) -> Tensor:
    """Return the sum of the column blocks of ``values``, each under its own permutation."""
    count = _permuted_rows(layout, rank, inverse).size(1)
    blocks = values.reshape(-1, values.size(1) // count)
    return sum_bags(blocks, *_permuted_bags(layout, rank, inverse))


def _arrange(layout: Layout, values: Tensor, axes: Axes, order: int) -> Tensor:
    """Return ``values``, whose axes have the indices ``axes``, on the rows of ``order``."""
    if axes == tuple(range(order)):
        return values
    return values.index_select(0, layout.select(order, axes))


@table
def _permuted_rows(layout: Layout, rank: int, inverse: bool) -> Tensor:
    orders = list(permutations(range(rank)))
    orders = [tuple(map(axes.index, range(rank))) for axes in orders] if inverse else orders
    return torch.stack([layout.select(rank, axes) for axes in orders], dim=1)


@table
def _permuted_bags(layout: Layout, rank: int, inverse: bool) -> tuple[Tensor, Tensor]:
    rows = _permuted_rows(layout, rank, inverse)
    count = rows.size(1)
    blocks = torch.arange(count, device=rows.device).add(rows, alpha=count)
    return blocks.flatten(), layout.rows(rank) * count
