"""Pool an outer product without forming it, by einsums that its forms share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyg_univgnn._algebra.contraction import plan_product
from pyg_univgnn._algebra.equation import Equation
from pyg_univgnn._algebra.pooling import Route
from pyg_univgnn._algebra.pricing import Pricer, Usage
from pyg_univgnn._batch.packing import Packing
from pyg_univgnn._batch.tracing import constant
from pyg_univgnn._ops.contract import contract, price_contraction
from pyg_univgnn._ops.routes import pool_all, price_route


def pool_outer(
    orders: tuple[int, ...], out_order: int, packing: Packing, factors: Sequence[Tensor], mean: bool
) -> list[Tensor]:
    """From packed factors to the forms of each rank that a projection reads."""
    (calls, sources), values = _calls(orders, out_order), dict(enumerate(factors))

    def joined(sources: Sequence[int]) -> Tensor:
        return torch.cat([values[t] for t in sources], 1) if sources[1:] else values[sources[0]]

    for equation, places, operands in calls:
        results = contract(equation, packing, [joined(each) for each in operands])
        values.update(zip(places, results.split(factors[0].size(1), dim=1), strict=True))
    route = Route(sum(orders), min(sum(orders), out_order))
    return pool_all(route, packing, joined(sources), route.max_rank, mean)


def price_outer(pricer: Pricer, orders: tuple[int, ...], out_order: int, channels: int) -> Usage:
    plan, rows = plan_product(orders, out_order), pricer.census.rows
    results, copies, largest = 0, 0, Usage()
    for equation, places, _ in _calls(orders, out_order)[0]:
        (inputs, output), width = Equation.parse(equation), len(places) * channels
        joined = sum(pricer.size(len(each), width) for each in inputs) if places[1:] else 0
        results, copies = (
            results + pricer.size(len(output), width),
            copies + joined * bool(inputs[1:]),
        )
        one = price_contraction(pricer, equation, [width] * len(inputs))
        largest += Usage(scratch=one.scratch + joined, tables=one.tables)
    forms = pricer.forms(plan.pool, plan.pool.max_rank, channels)
    # In training, one copy of the forms is in the price of the projection, which keeps it.
    besides = max(forms if pricer.grad else 2 * forms, largest.scratch)
    work = channels * sum(count * rows(order) for order, count in plan.passes.items())
    step = (
        pricer.step(results + besides + copies * pricer.grad, copies, results + besides, work)
        + largest
    )
    return step + price_route(pricer, plan.pool, plan.pool.max_rank, channels, True)


@constant
def _calls(orders: tuple[int, ...], out_order: int) -> tuple[Any, tuple[int, ...]]:
    plan = plan_product(orders, out_order)
    return plan.calls(len(orders)), plan.forms
