"""An einsum within each graph and channel. Its gradients are einsums of the same tensors."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor

from pyg_univgnn._algebra.contraction import Contraction, plan_einsum, plan_slicing
from pyg_univgnn._algebra.cost import Census
from pyg_univgnn._algebra.partitions import num_blocks
from pyg_univgnn._algebra.pricing import Pricer, Tables, Usage
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._batch.packing import Packing
from pyg_univgnn._kernels import choose, faster
from pyg_univgnn._kernels.reference import rows
from pyg_univgnn._ops.equations import (
    AllGradients,
    define_einsum,
    parse,
    price_with_gradients,
    width_of,
)
from pyg_univgnn._ops.library import is_intact


def contract(equation: str, packing: Packing, operands: Sequence[Tensor]) -> Tensor:
    """On packed rows of one dtype, with equally many channels or one."""
    return _contract(equation, (packing.key,), packing.num_rows(parse(equation)[1]), operands)


def price_contraction(
    pricer: Pricer, equation: str, widths: Sequence[int], frozen: Sequence[int] = ()
) -> Usage:
    return price_with_gradients(_price_run, pricer, equation, widths, frozen)


def _run(equation: str, sizes: Tensor, count: int, *given: Any) -> Tensor:
    plan, layout = plan_einsum(equation), Layout.of(sizes, given[0].device)
    values = [each for each in given if each is not None]
    for each, order in zip(values, parse(equation)[0], strict=True):
        layout.check_rows(each, order)
    for step in plan.steps:
        operands = [values[each.source] for each in step.operands]
        if step.is_product:
            kernel, width = _kernel(operands[0], step, layout.census), width_of(operands)
            values.append(kernel.run(step, layout, [each.expand(-1, width) for each in operands]))
        else:
            values.append(rows.contract(step, layout, operands))
    out = rows.expand(layout, values[plan.result.source], plan.result.axes, plan.pattern)
    return out.clone() if out is given[0] else out


def _kernel(site: Tensor | Pricer, step: Contraction, census: Census) -> Any:
    return faster("cliques", site, step, census) or choose("product", site, step, census)


@cache
def _at_once(equation: str) -> AllGradients | None:
    """For a single product over four nodes whose result is the output as it stands."""
    plan = plan_einsum(equation)
    if [step.indices for step in plan.steps] == [4] and plan.result.axes == plan.pattern == (0, 1):
        return partial(_clique_gradients, plan.steps[0])
    return None


def _clique_gradients(step: Contraction, sizes: Tensor, grad: Tensor, *given: Tensor) -> Any:
    layout = Layout.of(sizes, grad.device)
    kernel = faster("cliques", grad, step, layout.census)
    if not (kernel and all(is_intact(each, grad.shape) for each in (grad, *given))):
        return None
    layout.check_rows(grad, 2)
    sources = [each.source for each in step.operands]
    found = kernel.gradients(step, layout, grad, [given[source] for source in sources])
    return found and [found[sources.index(place)] for place in range(len(given))]


def _price_run(pricer: Pricer, equation: str, given: Sequence[int]) -> Usage:
    """Its scratch memory is all but the output."""
    plan, census, widths = plan_einsum(equation), pricer.census, list(given)
    blocks, order = num_blocks(plan.pattern), len(plan.pattern)
    gathers, results, total = [(plan.result.axes, blocks), (plan.pattern, blocks)], 0, Usage()
    for step in plan.steps:
        own, indices = [widths[each.source] for each in step.operands], step.indices
        widths.append(width := max(own))
        if step.is_product:
            scratch = _kernel(pricer, step, census).price(pricer, step, width)
            indices = plan_slicing(step).indices
        else:
            gathers += [(each.axes, indices) for each in step.operands]
            moved = sum(each.axes != tuple(range(indices)) for each in step.operands)
            formed = (moved + len(own) - 1) * width if rows.weighting(step, own) is None else 1
            scratch = pricer.size(indices, formed)
            total += pricer.layout(indices)
        total += Usage(0, results + scratch, width * census.rows(indices))
        results += pricer.size(step.rank, width)
    for axes, rank in gathers:
        if axes != tuple(range(rank)):
            total += Usage(scratch=results, tables=(Tables(axes, rank, 1),)) + pricer.layout(rank)
    return total.beside(pricer.size(blocks, max(widths)) if blocks < order else 0)


_contract = define_einsum("contract", ("sizes",), _run, _at_once)
