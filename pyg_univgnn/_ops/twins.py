"""Define an operator whose gradient is a kernel too, and differentiate that gradient.

A kernel's gradient is opaque to autograd. So a second derivative goes through a *twin*: a slow
version of the operator, made of steps that autograd can follow.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyg_univgnn._batch.tracing import is_traced
from pyg_univgnn._ops.library import define


def define_streamed(
    schema: str,
    run: Callable[..., Any],
    shape: Callable[..., Any],
    run_gradient: Callable[..., Any],
    twin: Callable[..., Sequence[Tensor]],
    num_inputs: int,
    check_twin: Callable[..., None] = lambda *args: None,
    reads_output: bool = False,
) -> Callable[..., Any]:
    """Return an operator that keeps only its arguments, and register a second for its gradient.

    Args:
        schema, run, shape: As in :func:`define`. The tensors must be the first arguments.
        run_gradient: Is called with the results' gradients, the result if ``reads_output``, the
            arguments, and a flag for each input that says whether it needs a gradient.
        twin: Computes what ``run`` does, and may store what the kernels stream.
        num_inputs: How many of the first arguments have a gradient.
        check_twin: Is called with the arguments, and raises an error if the twin is too large.
    """
    name, arguments, results = schema.replace(") -> ", "(").split("(", 2)
    count = results.count("Tensor")
    leading = count + 1 if reads_output else count  # The gradient's arguments before our own.

    def gradient(needs: Sequence[bool], grads: Sequence[Tensor | None], *kept: Any) -> Any:
        outputs, args = kept[: leading - count], kept[leading - count :]
        if torch.is_grad_enabled() and not is_traced():
            check_twin(*args)  # With create_graph=True, a second derivative is likely to follow.
        if any(grad is None for grad in grads):
            grads = [
                y.zero_() if g is None else g for g, y in zip(grads, shape(*args), strict=True)
            ]
        found = first_gradient(
            *grads, *map(Tensor.detach, outputs), *args, list(needs[:num_inputs])
        )
        return [found] if num_inputs == 1 else found

    def second_gradient(needs: Any, seconds: Sequence[Tensor | None], *kept: Any) -> Any:
        args = kept[leading:-1]
        if is_traced():
            check_twin(*args)

        def first_by_twin(*tensors: Tensor) -> Sequence[Tensor]:
            options = args[num_inputs:]
            return pull_back(lambda *x: twin(*x, *options), tensors[count:], tensors[:count])

        found = pull_back(first_by_twin, [*kept[:count], *args[:num_inputs]], seconds)
        return *found[:count], *[None] * (leading - count), *found[count:]

    def gradient_shape(*args: Any) -> Any:
        empty = tuple(x.new_empty(x.shape) for x in args[leading : leading + num_inputs])
        return empty[0] if num_inputs == 1 else empty

    def keep(out: Any, *args: Any) -> Any:
        return _split([out, *args] if reads_output else args)

    tensors = "".join(f"Tensor given{place}, " for place in range(leading))
    returns = ", ".join(["Tensor"] * num_inputs)
    signature = f"{name}_gradient({tensors}{arguments}, bool[] needs) -> ({returns})"
    first_gradient = define(
        signature, run_gradient, gradient_shape, second_gradient, lambda _, *args: _split(args)
    )
    return define(schema, run, shape, gradient, keep)


def _split(values: Sequence[Any]) -> tuple[Sequence[Tensor], Sequence[Any]]:
    """Return the leading tensors, and the other values."""
    count = len([value for value in values if isinstance(value, Tensor)])
    return values[:count], values[count:]


def pull_back(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    grads: Sequence[Tensor | None],
) -> tuple[Tensor, ...]:
    """Return the gradients of a function's inputs, in a way that autograd can follow again."""

    def wanted(*inputs: Tensor) -> list[Tensor]:
        return [out for out, grad in zip(function(*inputs), grads, strict=True) if grad is not None]

    nonzero = [grad for grad in grads if grad is not None]
    if is_traced():
        return torch.func.vjp(wanted, *inputs)[1](nonzero)
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # With views, no gradient passes from one input to another that it was made from.
        inputs = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
        pairs = [
            pair for pair in zip(wanted(*inputs), nonzero, strict=True) if pair[0].requires_grad
        ]
    outputs, nonzero = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    return torch.autograd.grad(
        outputs, inputs, nonzero, create_graph=create_graph, materialize_grads=True
    )
