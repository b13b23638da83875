"""Register an operator with torch, so that autograd and every tracer can use it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from pyg_univgnn._batch.tracing import is_traced, register

_NO_FORWARD_MODE = (
    "pyg_univgnn's operators have no forward-mode derivative; use torch.func.grad, vjp or jacrev, "
    "and jacrev(jacrev(f)) in place of torch.func.hessian"
)


def define(
    schema: str,
    run: Callable[..., Any],
    shape: Callable[..., Any],
    gradient: Callable[..., Sequence[Tensor | None]],
    keep: Callable[..., tuple[Sequence[Tensor | None], Sequence[Any]]],
) -> Callable[..., Any]:
    """A function that calls a newly registered operator with a gradient.

    Args:
        schema: In torch's syntax. It may have no list of tensors, which ``vectorize=True`` refuses.
        run, shape: As in :func:`register`.
        gradient: From the arguments that need one, the result's gradients (None for zero) and what
            was kept, the gradients of the leading arguments.
        keep: From the result and the arguments, the tensors and the other values that
            ``gradient`` reads.
    """
    name = schema.partition("(")[0]
    qualified = f"pyg_univgnn::{name}"

    def kernel(*args: Any) -> Any:
        out = run(*args)
        return tuple(map(_fresh, out)) if isinstance(out, tuple) else _fresh(out)

    def checked_kernel(*args: Any) -> Any:
        try:
            refuse_tangents(args)
        except RuntimeError:  # Forward mode is on, and a compiler's run time hides the tangents.
            raise NotImplementedError(_NO_FORWARD_MODE) from None
        return kernel(*args)

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        tensors, ctx.options = keep(output, *inputs)
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs, zero = ctx.needs_input_grad, all(each is None for each in grads)
        found = () if zero else gradient(needs, grads, *ctx.saved_tensors, *ctx.options)
        return *found, *[None] * (len(needs) - len(found))

    def forward(ctx: Any, *args: Any) -> Any:
        setup_context(ctx, args, output := kernel(*args))
        return output

    def vmap(info: Any, axes: Sequence[int | None], *args: Any) -> tuple[Any, int]:
        if not info.batch_size:
            raise ValueError("vmap got an empty axis, expected at least one slice")
        outs = [
            registered(
                *(
                    a.select(d, i) if isinstance(d, int) else a
                    for a, d in zip(args, axes, strict=True)
                )
            )
            for i in range(info.batch_size)
        ]
        if isinstance(outs[0], Tensor):
            return torch.stack(outs), 0
        return tuple(map(torch.stack, zip(*outs, strict=True))), 0

    registered = register(schema, checked_kernel, shape)
    torch.library.register_autograd(qualified, backward, setup_context=setup_context)
    # torch.func cannot use that gradient, so its dispatch key gets an autograd.Function.
    transformed = eager_function(
        name, backward, lambda *args: registered(*args), setup_context, vmap
    )
    torch.library.impl(qualified, "FuncTorchDynamicLayerFrontMode", transformed)
    # Torch's dispatcher would add a third to the time of a layer on small graphs.
    direct = eager_function(name, backward, forward)

    def call(*args: Any) -> Any:
        if is_traced():
            if torch.compiler.is_dynamo_compiling():  # It does not run the kernel on them.
                refuse_tangents(args)
            return registered(*args)
        tracked = False
        for each in args:
            if isinstance(each, Tensor):
                if not is_plain(each):
                    return registered(*args)
                tracked |= each.requires_grad
        if tracked and torch.is_grad_enabled():
            return direct(*args)
        refuse_tangents(args)
        return kernel(*args)

    return call


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its values.

    Not so for a subclass, the gradients of ``vectorize=True``, or autograd's lazy zeros and signs.
    """
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_neg():
        return False
    try:
        return tensor.data_ptr() > 0 or tensor.is_meta or not tensor.numel()
    except RuntimeError:
        return False


def is_intact(tensor: Tensor, shape: Sequence[int]) -> bool:
    """Whether a CPU loop may read its address: a hook or a cast can replace what was saved."""
    is_float = tensor.is_cpu and tensor.dtype == torch.float32
    return is_float and tensor.shape == shape and is_plain(tensor)


def _fresh(tensor: Tensor) -> Tensor:
    """Autograd would forbid changing the result in place if it were a view."""
    return tensor.contiguous().detach()


def refuse_tangents(args: Sequence[Any]) -> None:
    """Torch would drop them at a registered operator, and take the derivative for zero."""
    for each in args:
        if isinstance(each, Tensor) and unpack_dual(each).tangent is not None:
            _refuse_forward_mode()


def _refuse_forward_mode(*_: Any) -> None:
    raise NotImplementedError(_NO_FORWARD_MODE)


def eager_function(name: str, *methods: Callable[..., Any]) -> Callable[..., Any]:
    """An ``autograd.Function`` that refuses forward mode. ``backward`` is its first method."""
    named = zip(("backward", "forward", "setup_context", "vmap"), methods, strict=False)
    body = {key: staticmethod(each) for key, each in (*named, ("jvp", _refuse_forward_mode))}
    function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), body)
    return function.apply
