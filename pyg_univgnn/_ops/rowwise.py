"""Run a row-wise program in one pass, and its gradient in another.

It is no registered operator: traced code and other devices run the steps one by one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pyg_univgnn._algebra.cost import Census
from pyg_univgnn._algebra.rowwise import Program, Shapes, derive, saved, shapes_of
from pyg_univgnn._batch.packing import Packing
from pyg_univgnn._kernels import faster
from pyg_univgnn._kernels.pointwise import row_norm
from pyg_univgnn._ops.library import eager_function, is_intact, is_plain
from pyg_univgnn._ops.norm import standardise
from pyg_univgnn._ops.twins import pull_back


def has_kernel(site: Tensor, shapes: Shapes = (), census: Census | None = None) -> bool:
    """For a program in float32 of these shapes, with a norm over the graphs of ``census``."""
    return site.itemsize == 4 and bool(faster("rowwise", site, shapes, census))


def run_rowwise(
    program: Program, packing: Packing | None, arguments: Sequence[Tensor]
) -> tuple[Tensor, ...] | None:
    """None if no kernel takes it. ``packing`` has the graphs of the pairs that a norm reads."""
    census = None if packing is None else packing.layout.census
    kernel = faster("rowwise", arguments[0], shapes_of(program), census)
    return kernel and _rowwise((kernel, program, packing), *arguments)


def _forward(ctx: Any, call: Any, *arguments: Tensor) -> tuple[Tensor, ...]:
    kernel, program, packing = ctx.call = call
    results = kernel.run(program, packing and packing.layout, arguments[0].size(0), arguments)
    tensors = *arguments, *results
    ctx.save_for_backward(
        *[t if keep else None for t, keep in zip(tensors, saved(program), strict=True)]
    )
    ctx.shapes = [each.shape for each in tensors]
    return tuple(results)


def _backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    (kernel, program, packing), needs = ctx.call, ctx.needs_input_grad[1:]
    kept, shapes = ctx.saved_tensors, ctx.shapes
    are_intact = all(t is None or is_intact(t, s) for t, s in zip(kept, shapes, strict=True))
    if torch.is_grad_enabled() or not (are_intact and all(map(is_plain, grads))):
        zero = torch.zeros((), dtype=torch.float32, device="cpu")
        given = [zero.expand(s) if t is None else t for t, s in zip(kept, shapes, strict=True)]
        return None, *pull_back(partial(_one_by_one, program, packing), given[: len(needs)], grads)
    layout = packing and packing.layout
    found = iter(kernel.run(derive(program, needs), layout, shapes[0][0], [*kept, *grads]))
    # The gradient of a bias comes as a matrix of one row.
    own = (next(found) if need else None for need in needs)
    return None, *[
        g if g is None or len(s) > 1 else g[0] for g, s in zip(own, shapes, strict=False)
    ]


_IN_TORCH: dict[str, Callable[..., Tensor]] = {
    "transpose": lambda weight: weight,
    "matmul": functional.linear,
    "silu": functional.silu,
}


def _one_by_one(program: Program, packing: Any, *arguments: Tensor) -> list[Tensor]:
    values: list[Tensor] = []
    for step in program.steps:
        name, given = step.operation, [values[each] for each in step.reads]
        if step.is_argument:
            values.append(arguments[step.number])
        elif name == "row_norm":
            values.append(row_norm(given[0], step.eps))
        elif name == "graph_norm":
            values.append(standardise(packing, 2, given[0], step.eps, step.number))
        else:
            values.append((_IN_TORCH.get(name) or getattr(torch, name))(*given))
    return [values[each] for each in program.results]


_rowwise = eager_function("rowwise", _backward, _forward)
