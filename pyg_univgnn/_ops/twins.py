"""Differentiate a kernel's gradient, through a slow twin of it that autograd can follow."""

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
    """An operator that keeps only its arguments, and a second one for its gradient.

    Tensors come first, and the first ``num_inputs`` have a gradient. ``run_gradient`` takes the
    results' gradients, the one result if it ``reads_output``, the arguments, and which need it.
    ``twin`` may store what the kernels stream, and ``check_twin`` refuses that if it is too large.
    """
    name, arguments, results = schema.replace(") -> ", "(").split("(", 2)
    count = results.count("Tensor")
    leading = count + reads_output

    def gradient(needs: Sequence[bool], grads: Sequence[Tensor | None], *kept: Any) -> Any:
        outputs, args = kept[: leading - count], kept[leading - count :]
        if torch.is_grad_enabled() and not is_traced():
            check_twin(*args)  # With create_graph=True, a second derivative is likely to follow.
        if any(grad is None for grad in grads):
            grads = [
                y.zero_() if g is None else g for g, y in zip(grads, shape(*args), strict=True)
            ]
        found = first(*grads, *map(Tensor.detach, outputs), *args, list(needs[:num_inputs]))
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

    tensors = "".join(f"Tensor given{place}, " for place in range(leading))
    returns = ", ".join(["Tensor"] * num_inputs)
    signature = f"{name}_gradient({tensors}{arguments}, bool[] needs) -> ({returns})"
    first = define(
        signature, run_gradient, gradient_shape, second_gradient, lambda _, *args: _split(args)
    )
    return define(
        schema, run, shape, gradient, lambda out, *args: _split([out] * reads_output + [*args])
    )


def _split(values: Sequence[Any]) -> tuple[Sequence[Tensor], Sequence[Any]]:
    count = sum(isinstance(each, Tensor) for each in values)
    return values[:count], values[count:]


def pull_back(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    grads: Sequence[Tensor | None],
) -> tuple[Tensor, ...]:
    """The gradient of a function that autograd can follow, itself differentiable."""

    def wanted(*inputs: Tensor) -> list[Tensor]:
        return [out for out, grad in zip(function(*inputs), grads, strict=True) if grad is not None]

    given = [grad for grad in grads if grad is not None]
    if is_traced():
        return torch.func.vjp(wanted, *inputs)[1](given)
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that no gradient passes from one input to another that it was made from.
        inputs = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
        pairs = [pair for pair in zip(wanted(*inputs), given, strict=True) if pair[0].requires_grad]
    outputs, given = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    return torch.autograd.grad(
        outputs, inputs, given, create_graph=create_graph, materialize_grads=True
    )
