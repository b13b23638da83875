"""How the code looks to ``torch.compile``, ``torch.export``, ``torch.func`` and ``make_fx``."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar, cast

import torch
from torch.fx.experimental import proxy_tensor

Function = TypeVar("Function", bound=Callable[..., Any])

OLDEST_COMPILER = "2.13"

is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", lambda: False)

_TAGS = [
    getattr(torch.Tag, name)
    for name in ("pt2_compliant_tag", "cudagraph_unsafe")
    if hasattr(torch.Tag, name)  # A torch that lacks the second does not compile our layers.
]

_recorder = getattr(proxy_tensor, "get_proxy_mode", None) or proxy_tensor.get_innermost_proxy_mode
"""Of ``make_fx``, which would miss a kernel that is called directly."""


def is_traced() -> bool:
    """Whether tensors are stand-ins, which cannot be read or kept for a later call."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        raise RuntimeError(
            "torch.jit.trace would fix the sizes and edges of this one batch in pyg_univgnn's "
            "layers. Use torch.export, which keeps them as inputs"
        )
    return is_symbolic() or torch._C._are_functorch_transforms_active()


def is_symbolic() -> bool:
    """Whether values must not be read. ``is_compiling`` would be true in other threads too."""
    return torch.compiler.is_dynamo_compiling() or is_exporting() or _recorder() is not None


def refuse_capture() -> None:
    """A CUDA graph replays the device's work alone, and a batch is indexed on the host."""
    if torch.compiler.is_dynamo_compiling() or not torch.cuda.is_initialized():
        return
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "pyg_univgnn's layers cannot be captured in a CUDA graph, which would replay this "
            "batch's index tables for every other. Call them outside the capture, or use "
            "torch.compile(mode='reduce-overhead'), which captures only the steps between them"
        )


def integers(vector: torch.Tensor) -> list[int]:
    """Under ``torch.func``, the oldest torch has no ``tolist``."""
    try:
        return vector.tolist()
    except RuntimeError:
        return list(map(int, vector))


def reading(function: Function) -> Function:
    """Wrap the call of a function that returns sizes which depend on data.

    Without ``fullgraph=True``, the compiler must cut its graph there. One cut before the function
    is far cheaper than one in each frame down to the operator.
    """
    if torch.compiler.is_dynamo_compiling() and not _takes_unknown_sizes():
        return partial(_eagerly, function)  # type: ignore[return-value]
    return function


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _eagerly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _takes_unknown_sizes() -> bool:
    mode: Any = torch._guards.TracingContext.get().fake_mode
    return mode.shape_env.allow_dynamic_output_shape_ops


def constant(function: Function) -> Function:
    """``functools.cache`` for planning from plain values, which the compiler does not trace."""
    cached = cache(function)
    return cast(Function, torch.compiler.assume_constant_result(lambda *args: cached(*args)))


def uncompiled(function: Function) -> Function:
    """For code that reads tensors in Python, or changes a module."""
    return cast(Function, torch.compiler.disable(function))


def traceable(function: Function) -> Function:
    """For a public entry point. An older compiler cannot follow it, and runs it eagerly."""
    return function if torch.__version__ >= OLDEST_COMPILER else uncompiled(function)


def register(schema: str, run: Callable[..., Any], shape: Callable[..., Any]) -> Any:
    """The operator ``torch.ops.pyg_univgnn.<name>``, which tracers record and do not enter.

    ``run`` computes it into new memory, and ``shape`` returns empty tensors like its result.
    """

    def outside_capture(*args: Any) -> Any:
        refuse_capture()
        return run(*args)

    name, signature = schema.split("(", 1)
    torch.library.define(f"pyg_univgnn::{name}", f"({signature}", tags=_TAGS)
    torch.library.impl(f"pyg_univgnn::{name}", "default", uncompiled(outside_capture))
    torch.library.register_fake(f"pyg_univgnn::{name}", shape)
    return getattr(torch.ops.pyg_univgnn, name).default
