"""Pool an outer product without forming it, by einsums that its forms share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyg_univgnn.algebra.contraction import plan_product
from pyg_univgnn.algebra.pooling import Route
from pyg_univgnn.algebra.pricing import Pricer, Usage
from pyg_univgnn.data.packing import Packing
from pyg_univgnn.data.tracing import constant
from pyg_univgnn.ops.contract import contract, price_contraction
from pyg_univgnn.ops.routes import pool_all, price_route


def pool_outer(
    orders: tuple[int, ...], out_order: int, packing: Packing, factors: Sequence[Tensor], mean: bool
) -> list[Tensor]:
    """From packed factors to the forms of each rank that a projection reads."""
    (steps, sources), values = _steps(orders, out_order), list(factors)
    for equation, operands in steps:
        values.append(contract(equation, packing, [values[source] for source in operands]))
    route = Route(sum(orders), min(sum(orders), out_order))
    forms = torch.cat([values[source] for source in sources], dim=1)
    return pool_all(route, packing, forms, route.max_rank, mean)


def price_outer(pricer: Pricer, orders: tuple[int, ...], out_order: int, channels: int) -> Usage:
    plan, rows = plan_product(orders, out_order), pricer.census.rows
    results, largest = 0, Usage()
    for equation, count in plan.equations.items():
        results += count * pricer.size(len(equation.split(">")[1]), channels)
        one = price_contraction(pricer, equation, channels)
        largest += Usage(scratch=one.scratch, tables=one.tables)
    forms = pricer.forms(plan.pool, plan.pool.max_rank, channels)
    # The projection prices the forms that it saves.
    besides = max(forms if pricer.grad else 2 * forms, largest.scratch)
    work = channels * sum(count * rows(order) for order, count in plan.passes.items())
    step = pricer.step(results + besides, 0, results + besides, work) + largest
    return step + price_route(pricer, plan.pool, plan.pool.max_rank, channels, True)


@constant
def _steps(
    orders: tuple[int, ...], out_order: int
) -> tuple[tuple[tuple[str, tuple[int, ...]], ...], tuple[int, ...]]:
    plan = plan_product(orders, out_order)
    return plan.calls, plan.forms
