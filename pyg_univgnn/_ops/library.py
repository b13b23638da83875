"""Register an operator with torch, so that autograd and every tracer can use it.

An operator is written once, as four plain functions, and is reached in three ways. Tracers see a
registered operator. ``torch.func`` sees an ``autograd.Function`` around that. Eager code calls the
functions directly, because torch's dispatcher would add a third to a layer's time on small graphs.
"""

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
    """Return a function that calls a newly registered operator with a gradient.

    Args:
        schema: In torch's syntax. It may have no list of tensors, which ``vectorize=True`` refuses.
        run, shape: As in :func:`register`.
        gradient: Returns the gradients of the leading arguments. It is called with a flag for each
            argument that says whether it needs one, the results' gradients, and what was kept.
        keep: Returns the tensors and the other values that ``gradient`` reads. It is called with
            the result and the arguments.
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
        needs, is_zero = ctx.needs_input_grad, all(grad is None for grad in grads)
        found = () if is_zero else gradient(needs, grads, *ctx.saved_tensors, *ctx.options)
        return *found, *[None] * (len(needs) - len(found))

    def forward(ctx: Any, *args: Any) -> Any:
        setup_context(ctx, args, output := kernel(*args))
        return output

    def vmap(info: Any, axes: Sequence[int | None], *args: Any) -> tuple[Any, int]:
        if not info.batch_size:
            raise ValueError("vmap got an empty axis, expected at least one slice")
        slices = [
            arg.unbind(axis) if isinstance(axis, int) else [arg] * info.batch_size
            for arg, axis in zip(args, axes, strict=True)
        ]
        outs = list(map(registered, *slices))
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
    direct = eager_function(name, backward, forward)

    def call(*args: Any) -> Any:
        if is_traced():
            if torch.compiler.is_dynamo_compiling():  # The kernel will not see these arguments.
                refuse_tangents(args)
            return registered(*args)
        needs_grad = False
        for arg in args:
            if isinstance(arg, Tensor):
                if not is_plain(arg):
                    return registered(*args)
                needs_grad |= arg.requires_grad
        if needs_grad and torch.is_grad_enabled():
            return direct(*args)
        refuse_tangents(args)
        return kernel(*args)

    return call


def is_plain(tensor: Tensor) -> bool:
    """Return whether a tensor's memory holds its values.

    It does not for a subclass, the gradients of ``vectorize=True``, or lazy zeros and signs.
    """
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_neg():
        return False
    try:
        return tensor.data_ptr() > 0 or tensor.is_meta or not tensor.numel()
    except RuntimeError:
        return False


def is_intact(tensor: Tensor, shape: Sequence[int]) -> bool:
    """Return whether a CPU loop may read a saved tensor, which a hook or a cast can replace."""
    is_float = tensor.is_cpu and tensor.dtype == torch.float32
    return is_float and tensor.shape == shape and is_plain(tensor)


def _fresh(tensor: Tensor) -> Tensor:
    """Return a tensor that is no view, since autograd forbids changing those in place."""
    return tensor.contiguous().detach()


def refuse_tangents(args: Sequence[Any]) -> None:
    """Refuse forward mode, in which torch would take a registered operator's derivative for 0."""
    for arg in args:
        if isinstance(arg, Tensor) and unpack_dual(arg).tangent is not None:
            _refuse_forward_mode()


def _refuse_forward_mode(*_: Any) -> None:
    raise NotImplementedError(_NO_FORWARD_MODE)


def eager_function(name: str, *methods: Callable[..., Any]) -> Callable[..., Any]:
    """Return the ``apply`` of a new ``autograd.Function``. ``backward`` is its first method."""
    named = zip(("backward", "forward", "setup_context", "vmap"), methods, strict=False)
    body = {key: staticmethod(method) for key, method in (*named, ("jvp", _refuse_forward_mode))}
    function: Any = type(name.title().replace("_", ""), (torch.autograd.Function,), body)
    return function.apply
