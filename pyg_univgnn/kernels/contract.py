"""Pool an outer product without forming it."""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce

import torch
from torch import Tensor

from pyg_univgnn.algebra.contraction import Contraction, Operand, ProductPlan
from pyg_univgnn.kernels.linear_maps import apply_linear, sum_bags
from pyg_univgnn.kernels.routes import pool_all
from pyg_univgnn.packed.layout import Layout


def pool_product(
    plan: ProductPlan, layout: Layout, factors: Sequence[Tensor], mean: bool
) -> list[Tensor]:
    """From packed factors to the forms of each rank that a projection reads."""
    values = list(factors)

    @cache
    def spread(operand: Operand, order: int) -> Tensor:
        if operand.axes == tuple(range(order)):
            return values[operand.source]
        return values[operand.source].index_select(0, layout.select(order, operand.axes))

    # The sums are divided only afterwards, and would overflow in half precision.
    with torch.autocast(factors[0].device.type, enabled=False):
        for step in plan.steps:
            # A batch of no graphs has no blocks to multiply.
            by_size = step.is_matrix_product and layout.groups
            values.append(
                _by_size(step, layout, values) if by_size else _by_row(step, layout, spread)
            )
    forms = torch.cat([values[source] for source in plan.forms], dim=1)
    return pool_all(plan.pool, layout, forms, plan.pool.max_rank, mean)


def _by_row(step: Contraction, layout: Layout, spread: Callable[[Operand, int], Tensor]) -> Tensor:
    """On all the sizes at once: multiply entry by entry, then sum the last axes."""
    total = reduce(torch.mul, (spread(operand, step.indices) for operand in step.operands))
    for order in range(step.indices, step.rank, -1):
        add_up = partial(sum_bags, rows=layout.rows(order), starts=layout.fibre_start(order - 1))
        repeat = partial(torch.index_select, dim=0, index=layout.prefix(order))
        total = apply_linear(add_up, repeat, total)
    return total


def _by_size(step: Contraction, layout: Layout, values: Sequence[Tensor]) -> Tensor:
    """One batched matrix product for the graphs of each size."""
    graph, channel = step.indices, step.indices + 1
    left, right, out = (
        [graph, *axes, channel]
        for axes in (*(operand.axes for operand in step.operands), range(step.rank))
    )
    blocks = (
        layout.blocks(values[source].contiguous(), len(axes)) for source, axes in step.operands
    )
    products = (torch.einsum(a, left, b, right, out) for a, b in zip(*blocks, strict=True))
    return torch.cat([product.flatten(end_dim=-2) for product in products])
