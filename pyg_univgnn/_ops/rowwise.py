"""Run a row-wise program in one pass over the rows, and its gradient in another.

This is no registered operator, since nothing is fused in traced code.
"""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.nn import functional

from pyg_univgnn._algebra.rowwise import Program, derive
from pyg_univgnn._batch.packing import Packing
from pyg_univgnn._kernels import faster
from pyg_univgnn._kernels.pointwise import row_norm
from pyg_univgnn._ops.library import eager_function, is_intact, is_plain
from pyg_univgnn._ops.norm import standardise
from pyg_univgnn._ops.twins import pull_back


class Call(NamedTuple):
    """All that a run of a program takes, other than its tensors."""

    kernel: ModuleType
    program: Program
    packing: Packing | None
    """The graphs whose pairs are the rows, if the program has a ``graph_norm``."""
    handed_on: tuple[int, ...] = ()
    """The numbers of the arguments that are returned again, after the results.

    If later steps read such a copy in place of the argument, their gradient arrives here, and is
    added within this pass. Autograd would take a pass of its own to add it.
    """


def find_kernel(site: Tensor, width: int) -> ModuleType | None:
    """The kernel for a program on float32 rows of so many channels, if there is one."""
    return faster("rowwise", site, width)


def run_rowwise(call: Call, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
    """The program's results, and then the arguments that are handed on."""
    has_tangent = any(unpack_dual(tensor).tangent is not None for tensor in arguments)
    # Without a linear map, the loop gains little, and would keep more for the gradient than torch.
    if has_tangent or not call.program.has_matmul:
        return _in_torch(call, *arguments)
    if torch.is_grad_enabled():
        return _differentiable(call, *arguments)
    return _in_kernel(call, call.program, arguments[0].size(0), arguments)


def _in_kernel(call: Call, program: Program, rows: int, tensors: Sequence[Any]) -> list[Tensor]:
    return call.kernel.run(program, call.packing and call.packing.layout, rows, tensors)


def _forward(ctx: Any, call: Call, *arguments: Tensor) -> tuple[Tensor, ...]:
    program, needs = call.program, ctx.needs_input_grad[1:]
    results = _in_kernel(call, program, arguments[0].size(0), arguments)
    tensors = *arguments, *results
    ctx.call, ctx.shapes = call, [tensor.shape for tensor in tensors]
    ctx.save_for_backward(
        *[tensor if saved else None for tensor, saved in zip(tensors, program.saved, strict=True)]
    )
    ctx.set_materialize_grads(False)
    if not all(needs):
        by_result = zip(results, program.sources, strict=True)
        ctx.mark_non_differentiable(
            *[result for result, sources in by_result if not any(needs[k] for k in sources)]
        )
    return *results, *[arguments[number] for number in call.handed_on]


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    call, needs, shapes = ctx.call, ctx.needs_input_grad[1:], ctx.shapes
    program, count = call.program, len(call.program.results)
    if all(grad is None for grad in grads[:count]):
        gradients = dict(zip(call.handed_on, grads[count:], strict=True))
        return None, *map(gradients.get, range(len(needs)))
    places = [place for place, step in enumerate(program.steps) if step.is_argument]
    outputs = *program.results, *[places[number] for number in call.handed_on]
    seeds = [None if grad is None else place for place, grad in zip(outputs, grads, strict=True)]
    gradient, numbers = derive(program, needs, tuple(seeds))
    saved = list(zip(ctx.saved_tensors, shapes, strict=True))
    is_readable = all(tensor is None or is_intact(tensor, shape) for tensor, shape in saved)
    is_readable = is_readable and all(grad is None or is_plain(grad) for grad in grads)
    if is_readable and not torch.is_grad_enabled():
        found = _in_kernel(call, gradient, shapes[0][0], [*[pair[0] for pair in saved], *grads])
        # The kernel gives the gradient of a bias as a matrix of one row.
        by_number = zip(numbers, found, strict=True)
        gradients = {k: grad if len(shapes[k]) > 1 else grad[0] for k, grad in by_number}
    else:  # A second derivative may follow, or the kernel cannot read one of the tensors.
        zero = torch.zeros((), dtype=torch.float32, device="cpu")
        tensors = [zero.expand(shape) if tensor is None else tensor for tensor, shape in saved]
        pulled = pull_back(partial(_in_torch, call), tensors[: len(needs)], grads)
        gradients = {number: pulled[number] for number in numbers}
    return None, *map(gradients.get, range(len(needs)))


_IN_TORCH: dict[str, Callable[..., Tensor]] = {
    "transpose": lambda weight: weight,  # Torch's linear transposes it.
    "matmul": functional.linear,
    "silu": functional.silu,
    **{name: getattr(torch, name) for name in ("add", "mul", "relu", "sigmoid", "tanh")},
}


def _in_torch(call: Call, *arguments: Tensor) -> list[Tensor]:
    """The same as :func:`run_rowwise`, one step at a time."""
    matrices: list[Tensor] = []
    for step in call.program.steps:
        operands = [matrices[place] for place in step.reads]
        if step.is_argument:
            matrices.append(arguments[step.number])
        elif step.operation == "row_norm":
            matrices.append(row_norm(operands[0], step.eps))
        elif step.operation == "graph_norm":
            assert call.packing is not None
            matrices.append(standardise(call.packing, 2, operands[0], step.eps, step.number))
        else:
            matrices.append(_IN_TORCH[step.operation](*operands))
    results = [matrices[place] for place in call.program.results]
    return results + [arguments[number] for number in call.handed_on]


_differentiable = eager_function("rowwise", _backward, _forward)
