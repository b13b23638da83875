"""Activations: how to tell that one is torch's own, and how an operator is told which to use.

A kernel may stand in for a module only if the call would run nothing but torch's code. A registered
operator takes no function, so it knows an activation by a string, its *key*: the name of a stock
activation, ``#`` and an id within this process, or a pickle in an exported program.
"""

import pickle
from collections.abc import Callable
from inspect import isbuiltin, ismethoddescriptor
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._device import DeviceContext

from pyg_univgnn._batch.precision import widen
from pyg_univgnn._batch.tracing import is_exporting, is_traced

Activation = Callable[[Tensor], Tensor]

_STOCK = {
    "sigmoid": (torch.sigmoid, torch.nn.Sigmoid, functional.sigmoid, torch.sigmoid_),
    "relu": (torch.relu, torch.nn.ReLU, functional.relu, torch.relu_),
    "tanh": (torch.tanh, torch.nn.Tanh),
}
"""The spellings of the functions whose gradient needs only their output."""


def _call_of(kind: Any) -> tuple[Any, ...]:
    """The functions that a call of a module of one of the stock classes can go through."""
    return (
        kind.forward,
        kind.__call__,
        kind._call_impl,
        functional.linear,
        functional.relu,
        functional.silu,
        functional.layer_norm,
        functional.dropout,
        torch.relu,
        torch.sigmoid,
        torch.tanh,
    )


def if_unpatched(function: Any) -> Any:
    """The function if it is torch's own, and None for a patch that was made before this import."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    is_builtin = isbuiltin(function) or ismethoddescriptor(function)
    return function if is_builtin or home.startswith("torch.nn.") else None


_STOCK_CLASSES = "Linear ReLU SiLU Sigmoid Tanh LayerNorm Dropout Identity Sequential"
_UNPATCHED: dict[type, tuple[Any, ...]] = {
    kind: tuple(map(if_unpatched, _call_of(kind)))
    for kind in (getattr(torch.nn, name) for name in _STOCK_CLASSES.split())
}


class OnCopy(torch.nn.Module):
    """Runs an in-place activation on a copy, since the backward pass needs its input."""

    def __init__(self, act: Activation) -> None:
        super().__init__()
        self.act = act

    def forward(self, x: Tensor) -> Tensor:
        return self.act(x.clone())


class _Key(str):
    """A key that keeps its function alive until the backward pass, which may outlast the layer."""

    act: Activation


_live: WeakValueDictionary[str, Activation] = WeakValueDictionary()
"""The activations that are in use, by their keys."""

_pinned: dict[str, Activation] = {}
"""Those kept for good: traced code holds only their keys, or they take no weak reference."""


def has_hooks(function: object) -> bool:
    """Whether it is a module whose call does more than its class's ``forward``."""
    return isinstance(function, torch.nn.Module) and bool(
        function._forward_hooks
        or function._forward_pre_hooks
        or function._backward_hooks
        or function._backward_pre_hooks
        or "forward" in (attributes := vars(function))
        or "_call_impl" in attributes
        or "_compiled_call_impl" in attributes
    )


def function_modes() -> list[Any]:
    """The active ``TorchFunctionMode``s, but for that of ``torch.set_default_device``."""
    modes = torch.overrides._get_current_function_mode_stack()
    return [mode for mode in modes if not isinstance(mode, DeviceContext)]


def has_global_hooks() -> bool:
    """Whether a hook watches every module."""
    hooks = torch.nn.modules.module
    return bool(
        hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    )


def runs_like(module: object, kind: type[torch.nn.Module]) -> bool:
    """Whether its call is exactly torch's own of a ``kind``, so that a kernel may take its place.

    A hook, a subclass, or a patch of one of the functions on its way could compute anything.
    """
    if not isinstance(module, kind) or has_hooks(module):
        return False
    if not torch.compiler.is_dynamo_compiling() and _call_of(type(module)) == _UNPATCHED[kind]:
        return True
    # A tracer patches the call of every module, and nothing is fused under it.
    return is_traced() and type(module) is kind and kind.forward is _UNPATCHED[kind][0]


def stock_name(act: Activation) -> str:
    """The name of a sigmoid, ReLU or tanh in any of torch's spellings, or an empty string."""
    if isinstance(act, OnCopy) and not has_hooks(act):
        return stock_name(act.act)
    for name, spellings in _STOCK.items():
        if any(
            runs_like(act, form) if isinstance(form, type) else act is form for form in spellings
        ):
            return name
    return ""


def row_norm(rows: Tensor, eps: float) -> Tensor:
    """A layer norm with no weights, in the dtype of its input."""
    if not is_traced():
        return functional.layer_norm(rows, rows.shape[1:], eps=eps).to(rows.dtype)
    # For layer_norm, the compiler would trace the model again with a constant eps.
    centred = widen(rows) - widen(rows).mean(1, keepdim=True)
    return (centred * (centred.square().mean(1, keepdim=True) + eps).rsqrt()).to(rows.dtype)


def key_of(act: Activation) -> str:
    """The string from which :func:`from_key` finds the activation again."""
    # Reading the id here makes the compiler check that later calls have the same function.
    return stock_name(act) or _register(act, id(act), is_traced())


def from_key(key: str) -> Activation:
    if key in _STOCK:
        return _STOCK[key][0]
    if key.startswith("#"):
        return _pinned[key] if key in _pinned else _live[key]
    return pickle.loads(bytes.fromhex(key))


def with_gradient(act: Activation, inputs: Tensor) -> tuple[Tensor, Activation]:
    """``act(inputs)``, and the map from its gradient to that of ``inputs``."""
    if act is torch.relu:  # Starting autograd takes longer than a small layer's activation.
        return (kept := act(inputs)), lambda grad: torch.ops.aten.threshold_backward(grad, kept, 0)
    # Inside an operator autograd is off, and leaving inference mode turns it on.
    with torch.inference_mode(False), torch.enable_grad():
        outputs = act(inputs.requires_grad_())
    return outputs.detach(), lambda grad: torch.autograd.grad(outputs, inputs, grad)[0]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _register(act: Activation, identity: int, traced: bool) -> str:
    """The key of an activation that is not a stock one."""
    if traced and is_exporting():
        try:
            return pickle.dumps(act).hex()
        except (pickle.PicklingError, AttributeError) as error:
            raise ValueError(
                f"act is {act!r}, which an exported program cannot store ({error}); "
                f"use a module, or a function that can be imported"
            ) from None
    key = _Key(f"#{identity}")
    key.act = act
    weak = not traced and type(act).__weakrefoffset__
    (_live if weak else _pinned)[str(key)] = act
    return str(key) if traced else key
