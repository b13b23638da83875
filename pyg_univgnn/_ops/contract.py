"""The operator ``contract``: an einsum on all tuples, within each graph and channel.

``"ik,kj->ij"`` takes two matrices ``[sum of n², C]`` of packed rows, and returns a third. The
gradient for one operand is the equation turned round, with the output's gradient in its place.
This operator has no size guard of its own: its callers, such as ``einsum.py``, pass theirs first.
"""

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
    _, out_order, _ = parse(equation)
    sizes = packing.key  # The graphs' sizes, by which a kernel finds the layout of the rows.
    return _contract(equation, (sizes,), packing.num_rows(out_order), operands)


def _run(equation: str, sizes: Tensor, num_rows: int, *slots: Tensor | None) -> Tensor:
    """Return the einsum. A schema has a fixed number of ``slots``, and the spare ones are None.

    ``num_rows`` is there for tracers, which need the result's shape without running this.
    """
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
    # Broadcast the letters that only the output has, and write those that it repeats as diagonals.
    out = rows.expand(layout, values[plan.result.source], plan.result.axes, plan.pattern)
    return out.clone() if out is values[0] else out


def _kernel(operand: Tensor, step: Contraction, census: Census) -> Any:
    """Return the compiled loop over cliques if it takes this step, or else a general product."""
    return faster("cliques", operand, step, census) or choose("product", operand, step, census)


@cache
def _at_once(equation: str) -> AllGradients | None:
    """Return a function for all gradients in one pass, if the einsum is one product of 4 nodes."""
    plan = plan_einsum(equation)
    is_one_clique = len(plan.steps) == 1 and plan.steps[0].indices == 4  # It has four letters.
    if is_one_clique and plan.result.axes == plan.pattern == (0, 1):
        return partial(_clique_gradients, plan.steps[0])
    return None


def _clique_gradients(
    step: Contraction, sizes: Tensor, grad: Tensor, *operands: Tensor
) -> list[Tensor] | None:
    """Return the operands' gradients, or None to leave them to one einsum each."""
    layout = Layout.of(sizes, grad.device)
    kernel = faster("cliques", grad, step, layout.census)
    # The loop reads raw memory, and a hook or a cast may have replaced what autograd saved.
    if not (kernel and all(is_intact(x, grad.shape) for x in (grad, *operands))):
        return None
    layout.check_rows(grad, 2)
    sources = [operand.source for operand in step.operands]
    found = kernel.gradients(step, layout, grad, [operands[source] for source in sources])
    if found is None:
        return None
    return [found[sources.index(place)] for place in range(len(operands))]  # In the caller's order.


# This registers the operator with torch, with its shape and its gradient.
_contract = define_einsum("contract", ("sizes",), _run, _at_once)
