"""What the dense and the local einsum share: a gradient is the equation turned round."""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import torch
from torch import Tensor

from pyg_univgnn._algebra.equation import Equation
from pyg_univgnn._batch.tracing import constant, is_traced
from pyg_univgnn._ops.library import define, refuse_tangents

MAX_TRACED_OPERANDS = 32
"""The schema has a place for each, since it may have no list. Eager code has no such limit."""

ENTRIES = 2**22
"""Of the gradient of a one-channel operand, before its channels are summed."""

AllGradients = Callable[..., list[Tensor] | None]
"""Every operand's gradient, or None, from the tables, the result's gradient and the operands."""


def define_einsum(
    name: str,
    tables: Sequence[str],
    run: Callable[..., Tensor],
    at_once: Callable[[str], AllGradients | None] = lambda equation: None,
) -> Callable[[str, Sequence[Tensor], int, Sequence[Tensor]], Tensor]:
    """A function of the equation, the tables, the result's number of rows and the operands.

    What ``at_once`` has for an equation is used only where nothing traces or differentiates the
    backward pass.
    """
    count = len(tables)

    def call(equation: str, known: Sequence[Tensor], rows: int, operands: Sequence[Tensor]) -> Any:
        if len(operands) > MAX_TRACED_OPERANDS and is_traced():
            raise ValueError(f"a traced einsum takes {MAX_TRACED_OPERANDS} operands; split it up")
        return operator(equation, *known, rows, *operands)

    def shape(equation: str, *args: Any) -> Tensor:
        rows, *given = args[count:]
        return given[0].new_empty(rows, width_of(given))

    def keep(out: Tensor, equation: str, *args: Any) -> Any:
        operands = [each for each in args[count + 1 :] if each is not None]
        shapes = [each.shape for each in operands]
        return [*args[:count], *(operands if len(operands) > 1 else ())], [equation, shapes]

    def gradient(needs: Sequence[bool], grads: Sequence[Tensor], *kept: Any) -> list[Tensor | None]:
        known, (*operands, equation, shapes) = kept[:count], kept[count:]

        def of(place: int) -> Tensor:
            (rows, width), others = shapes[place], operands[:place] + operands[place + 1 :]
            turned = partial(operator, _turned(equation, place), *known, rows)
            given = [grads[0], *others]
            return _sum_channels(turned, given, rows) if width == 1 else turned(*given)

        first, given, all_gradients = count + 2, [grads[0], *operands], at_once(equation)
        if all_gradients and all(needs[first : first + len(shapes)]) and _is_final():
            refuse_tangents(given)
            if found := all_gradients(*known, *given):
                return [*[None] * first, *found]
        return [None] * first + [of(t) if needs[first + t] else None for t in range(len(shapes))]

    arguments = [*(f"Tensor {each}" for each in tables), "SymInt rows", "Tensor x0"]
    arguments += [f"Tensor? x{t}=None" for t in range(1, MAX_TRACED_OPERANDS)]
    schema = f"{name}(str equation, {', '.join(arguments)}) -> Tensor"
    operator = define(schema, run, shape, gradient, keep)
    return call


@constant
def parse(equation: str) -> tuple[tuple[int, ...], int, int]:
    """The operands' orders, the output's, and the number of summed letters."""
    parsed = Equation.parse(equation)
    return tuple(map(len, parsed.inputs)), len(parsed.output), parsed.num_summed


def width_of(operands: Sequence[Tensor | None]) -> int:
    return next((x.size(1) for x in operands if x is not None and x.size(1) != 1), 1)


def _is_final() -> bool:
    return not (is_traced() or torch.is_grad_enabled())


def _sum_channels(run: Callable[..., Tensor], operands: Sequence[Tensor], rows: int) -> Tensor:
    """Some at a time: weights on the pairs may multiply node features that are very wide."""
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
