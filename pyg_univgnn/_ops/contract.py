"""An einsum within each graph and channel. Its gradients are einsums of the same tensors."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor

from pyg_univgnn._algebra.contraction import Contraction, plan_einsum
from pyg_univgnn._algebra.cost import Census
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._batch.packing import Packing
from pyg_univgnn._kernels import choose, faster
from pyg_univgnn._kernels.reference import rows
from pyg_univgnn._ops.equations import (
    AllGradients,
    define_einsum,
    parse,
    width_of,
)
from pyg_univgnn._ops.library import is_intact


def contract(equation: str, packing: Packing, operands: Sequence[Tensor]) -> Tensor:
    """On packed rows of one dtype, with equally many channels or one."""
    return _contract(equation, (packing.key,), packing.num_rows(parse(equation)[1]), operands)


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


def _kernel(site: Tensor, step: Contraction, census: Census) -> Any:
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


_contract = define_einsum("contract", ("sizes",), _run, _at_once)
