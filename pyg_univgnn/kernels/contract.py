"""Pool an outer product without forming it."""

from collections.abc import Callable, Sequence
from functools import cache, reduce

import torch
from torch import Tensor

from pyg_univgnn.algebra.contraction import Contraction, Operand, ProductPlan
from pyg_univgnn.kernels.clique import clique_product
from pyg_univgnn.kernels.fibres import sum_last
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
            if step.is_triangle:
                sources, sides = zip(*step.operands, strict=True)
                values.append(clique_product(layout, sides, [values[each] for each in sources]))
            elif step.is_matrix_product and layout.groups:  # With no graphs there are no blocks.
                values.append(_by_size(step, layout, values))
            else:
                values.append(_by_row(step, layout, spread))
    forms = torch.cat([values[source] for source in plan.forms], dim=1)
    return pool_all(plan.pool, layout, forms, plan.pool.max_rank, mean)


def _by_row(step: Contraction, layout: Layout, spread: Callable[[Operand, int], Tensor]) -> Tensor:
    """On all the sizes at once: multiply entry by entry, then sum the last axes."""
    total = reduce(torch.mul, (spread(operand, step.indices) for operand in step.operands))
    return sum_last(layout, total, step.indices, step.rank)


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
