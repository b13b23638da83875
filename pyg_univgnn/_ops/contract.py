"""An einsum on all tuples, within each graph and channel. Its gradients are such einsums too."""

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
    """Return the einsum of packed rows of one dtype, each with equally many channels or one."""
    return _contract(equation, (packing.key,), packing.num_rows(parse(equation)[1]), operands)


def _run(equation: str, sizes: Tensor, num_rows: int, *slots: Tensor | None) -> Tensor:
    values = [x for x in slots if x is not None]  # The operands, and then each step's result.
    plan, layout = plan_einsum(equation), Layout.of(sizes, values[0].device)
    for x, order in zip(values, parse(equation)[0], strict=True):
        layout.check_rows(x, order)
    for step in plan.steps:
        operands = [values[operand.source] for operand in step.operands]
        if step.is_product:
            kernel, width = _kernel(operands[0], step, layout.census), width_of(operands)
            values.append(kernel.run(step, layout, [x.expand(-1, width) for x in operands]))
        else:
            values.append(rows.contract(step, layout, operands))
    out = rows.expand(layout, values[plan.result.source], plan.result.axes, plan.pattern)
    return out.clone() if out is values[0] else out


def _kernel(site: Tensor, step: Contraction, census: Census) -> Any:
    return faster("cliques", site, step, census) or choose("product", site, step, census)


@cache
def _at_once(equation: str) -> AllGradients | None:
    """Return a function for all gradients in one pass, if the einsum is one product of 4 nodes."""
    plan = plan_einsum(equation)
    if [step.indices for step in plan.steps] == [4] and plan.result.axes == plan.pattern == (0, 1):
        return partial(_clique_gradients, plan.steps[0])
    return None


def _clique_gradients(
    step: Contraction, sizes: Tensor, grad: Tensor, *operands: Tensor
) -> list[Tensor] | None:
    layout = Layout.of(sizes, grad.device)
    kernel = faster("cliques", grad, step, layout.census)
    if not (kernel and all(is_intact(x, grad.shape) for x in (grad, *operands))):
        return None
    layout.check_rows(grad, 2)
    sources = [operand.source for operand in step.operands]
    found = kernel.gradients(step, layout, grad, [operands[source] for source in sources])
    return found and [found[sources.index(place)] for place in range(len(operands))]


_contract = define_einsum("contract", ("sizes",), _run, _at_once)
