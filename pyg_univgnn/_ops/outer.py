"""Pool an outer product without forming it.

Each pooled form is an einsum of the factors. A plan shares the steps that those have in common, and
runs the steps that have one equation in one call, with their channels side by side.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyg_univgnn._algebra.contraction import Axes, plan_product
from pyg_univgnn._algebra.footprint import Footprint
from pyg_univgnn._algebra.pooling import Route
from pyg_univgnn._batch.packing import Packing
from pyg_univgnn._batch.tracing import constant
from pyg_univgnn._ops.admission import planned
from pyg_univgnn._ops.contract import contract
from pyg_univgnn._ops.routes import pool_all


def pool_outer(
    orders: tuple[int, ...], out_order: int, packing: Packing, factors: Sequence[Tensor], mean: bool
) -> list[Tensor]:
    """Return the forms of each rank that a projection reads, from the packed factors."""
    (calls, sources), values = _calls(orders, out_order), dict(enumerate(factors))

    def joined(sources: Sequence[int]) -> Tensor:
        return torch.cat([values[t] for t in sources], 1) if sources[1:] else values[sources[0]]

    for equation, places, operands in calls:
        results = contract(equation, packing, [joined(operand) for operand in operands])
        values.update(zip(places, results.split(factors[0].size(1), dim=1), strict=True))
    route = Route(sum(orders), min(sum(orders), out_order))
    return pool_all(route, packing, joined(sources), route.max_rank, mean)


@planned
def outer_footprint(orders: tuple[int, ...], out_order: int, channels: int) -> Footprint:
    """Return the footprint of :func:`pool_outer`, which holds the result of every step."""
    plan, total = plan_product(orders, out_order), Footprint()
    for step in plan.steps:
        total += Footprint(step.rank, held=channels)
    for order, count in plan.passes.items():
        total += Footprint(order, work=count * channels)
    return total + Footprint(max(orders), scratch=2 * channels)


@constant
def _calls(
    orders: tuple[int, ...], out_order: int
) -> tuple[Sequence[tuple[str, Axes, Sequence[Axes]]], Axes]:
    plan = plan_product(orders, out_order)
    return plan.calls, plan.forms
