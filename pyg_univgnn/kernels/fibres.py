"""Sum the last axes of a packed tensor, and repeat a tensor along new ones."""

from functools import partial

import torch
from torch import Tensor

from pyg_univgnn.kernels.linear_maps import Map, apply_linear, sum_bags
from pyg_univgnn.packed.layout import Layout


def sum_last(layout: Layout, values: Tensor, order: int, to_order: int) -> Tensor:
    return apply_linear(*_maps(layout, order, to_order), values) if order > to_order else values


def mean_last(layout: Layout, values: Tensor, order: int, to_order: int) -> Tensor:
    """A mean of nothing is zero."""
    terms = layout.graph_size(to_order).clamp(min=1).pow(order - to_order).unsqueeze(1)
    return sum_last(layout, values, order, to_order) / terms


def repeat_last(layout: Layout, values: Tensor, order: int, to_order: int) -> Tensor:
    add_up, repeat = _maps(layout, to_order, order)
    return apply_linear(repeat, add_up, values)


def _maps(layout: Layout, upper: int, lower: int) -> tuple[Map, Map]:
    def add_up(values: Tensor) -> Tensor:
        # An axis at a time, since short sums round less.
        for order in range(upper, lower, -1):
            values = sum_bags(values, layout.rows(order), layout.fibre_start(order - 1))
        return values

    index = layout.select(upper, tuple(range(lower)))
    return add_up, partial(torch.index_select, dim=0, index=index)
