"""What the dense and the local einsum share: the schema, the shape and the gradient.

An operand's gradient is the einsum with the equation *turned*: that operand's letters become the
output, and the output's gradient becomes an operand.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import torch
from torch import Tensor

from pyg_univgnn._algebra.equation import Equation
from pyg_univgnn._batch.tracing import constant, is_traced
from pyg_univgnn._ops.library import define, refuse_tangents

MAX_TRACED_OPERANDS = 32
"""The schema may have no list, so it has a slot for each operand. Eager code has no such limit."""

ENTRIES = 2**22
"""The most entries that a one-channel operand's gradient has before its channels are summed."""

AllGradients = Callable[..., list[Tensor] | None]
"""Takes the tables, the result's gradient and the operands. Returns every gradient, or None."""


def define_einsum(
    name: str,
    tables: Sequence[str],
    run: Callable[..., Tensor],
    at_once: Callable[[str], AllGradients | None] = lambda equation: None,
) -> Callable[[str, Sequence[Tensor], int, Sequence[Tensor]], Tensor]:
    """Return a function of the equation, the tables, the result's number of rows and the operands.

    ``tables`` names the operator's index tensors. ``at_once`` may offer a faster way to all of an
    equation's gradients, which is used only where nothing traces or differentiates the backward
    pass.
    """
    count = len(tables)

    def call(
        equation: str, indices: Sequence[Tensor], rows: int, operands: Sequence[Tensor]
    ) -> Any:
        if len(operands) > MAX_TRACED_OPERANDS and is_traced():
            raise ValueError(f"a traced einsum takes {MAX_TRACED_OPERANDS} operands; split it up")
        return operator(equation, *indices, rows, *operands)

    def shape(equation: str, *args: Any) -> Tensor:
        rows, *slots = args[count:]
        return slots[0].new_empty(rows, width_of(slots))

    def keep(out: Tensor, equation: str, *args: Any) -> Any:
        operands = [x for x in args[count + 1 :] if x is not None]
        shapes = [x.shape for x in operands]
        # An operand's gradient reads only the others, so a single operand need not be kept.
        return [*args[:count], *(operands if len(operands) > 1 else ())], [equation, shapes]

    def gradient(needs: Sequence[bool], grads: Sequence[Tensor], *kept: Any) -> list[Tensor | None]:
        indices, (*operands, equation, shapes) = kept[:count], kept[count:]

        def gradient_of(place: int) -> Tensor:
            (rows, width), others = shapes[place], operands[:place] + operands[place + 1 :]
            turned = partial(operator, _turned(equation, place), *indices, rows)
            factors = [grads[0], *others]
            return _sum_channels(turned, factors, rows) if width == 1 else turned(*factors)

        leading: list[Tensor | None] = [None] * (count + 2)  # The equation, the tables and rows.
        needs, all_gradients = needs[len(leading) :][: len(shapes)], at_once(equation)
        if all_gradients and all(needs) and not (is_traced() or torch.is_grad_enabled()):
            refuse_tangents([*grads, *operands])
            if found := all_gradients(*indices, *grads, *operands):
                return [*leading, *found]
        return leading + [gradient_of(place) if need else None for place, need in enumerate(needs)]

    arguments = [*(f"Tensor {table}" for table in tables), "SymInt rows", "Tensor x0"]
    arguments += [f"Tensor? x{t}=None" for t in range(1, MAX_TRACED_OPERANDS)]
    schema = f"{name}(str equation, {', '.join(arguments)}) -> Tensor"
    operator = define(schema, run, shape, gradient, keep)
    return call


@constant
def parse(equation: str) -> tuple[tuple[int, ...], int, int]:
    """Return the operands' orders, the output's order, and the number of summed letters."""
    parsed = Equation.parse(equation)
    return tuple(map(len, parsed.inputs)), len(parsed.output), parsed.num_summed


def width_of(operands: Sequence[Tensor | None]) -> int:
    """Return the channels of a product, in which operands of one channel are broadcast."""
    return next((x.size(1) for x in operands if x is not None and x.size(1) != 1), 1)


def _sum_channels(run: Callable[..., Tensor], operands: Sequence[Tensor], rows: int) -> Tensor:
    """Return ``run``'s result summed over its channels, of which it computes some at a time.

    One weight for each pair may multiply node features that are very wide.
    """
    width = width_of(operands)
    if is_traced() or width <= (step := max(ENTRIES // max(rows, 1), 16)):
        return run(*operands).sum(1, keepdim=True)
    parts = (
        [x if x.size(1) == 1 else x[:, first : first + step] for x in operands]
        for first in range(0, width, step)
    )
    return reduce(Tensor.add, (run(*part).sum(1, keepdim=True) for part in parts))


@cache
def _turned(equation: str, place: int) -> str:
    return str(Equation.parse(equation).gradient(place))
