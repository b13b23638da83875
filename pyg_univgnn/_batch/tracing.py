"""Let ``torch.compile``, ``torch.export``, ``torch.func`` and ``make_fx`` follow our code.

Code is *traced* under any of the four, and *symbolic* under all but ``torch.func``. Eager code
reads ids in NumPy and caches what it builds. Traced code calls registered operators instead.
"""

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
"""Returns the recorder of a running ``make_fx``, which would miss a kernel called directly."""


def is_traced() -> bool:
    """Whether tensors are a tracer's stand-ins, which have no memory and must not be cached."""
    refuse_jit_trace()
    return is_symbolic() or torch._C._are_functorch_transforms_active()


def refuse_jit_trace() -> None:
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        refuse_onnx()  # Its older exporter traces.
        raise RuntimeError(
            "torch.jit.trace would fix the sizes and edges of this one batch in pyg_univgnn's "
            "layers. Use torch.export, which keeps them as inputs"
        )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _exports_onnx() -> bool:
    """The compiler would put False in the place of torch's own function."""
    return torch.onnx.is_in_onnx_export()


def refuse_onnx() -> None:
    if _exports_onnx():
        raise RuntimeError(
            "pyg_univgnn's layers cannot be exported to ONNX, which has no operators that find the "
            "pairs of a graph. Use torch.export, and run the program where pyg_univgnn is installed"
        )


def has_values(tensor: torch.Tensor) -> bool:
    """Return whether Python can read the tensor's entries."""
    return not (tensor.is_meta or is_traced())


def is_symbolic() -> bool:
    """Whether values must not be read. ``is_compiling`` would be true in other threads too."""
    return torch.compiler.is_dynamo_compiling() or is_exporting() or _recorder() is not None


def refuse_capture() -> None:
    """Raise an error while a CUDA graph is captured, which would leave out the host's work."""
    if torch.compiler.is_dynamo_compiling() or not torch.cuda.is_initialized():
        return
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "pyg_univgnn's layers cannot be captured in a CUDA graph, which would replay this "
            "batch's index tables for every other. Call them outside the capture, or use "
            "torch.compile(mode='reduce-overhead'), which captures only the steps between them"
        )


def reading(function: Function) -> Function:
    """Return ``function``, ready to be called although the sizes of its result depend on data.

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
    """Return ``function`` cached, and hidden from the compiler: for plans made of plain values."""
    cached = cache(function)
    return cast(Function, torch.compiler.assume_constant_result(lambda *args: cached(*args)))


def uncompiled(function: Function) -> Function:
    """Return ``function``, always run eagerly: for code that reads tensors or changes a module."""
    return cast(Function, torch.compiler.disable(function))


def traceable(function: Function) -> Function:
    """Return a public entry point, which runs eagerly if the compiler is too old to follow it."""
    return function if torch.__version__ >= OLDEST_COMPILER else uncompiled(function)


def register(schema: str, run: Callable[..., Any], shape: Callable[..., Any]) -> Any:
    """Return the operator ``torch.ops.pyg_univgnn.<name>``, which tracers record and do not enter.

    ``run`` computes it into new memory, and ``shape`` returns empty tensors like its result.
    Exported programs store the names in ``schema``, those of the arguments too, so none may change.
    """

    def outside_capture(*args: Any) -> Any:
        refuse_capture()
        return run(*args)

    name, signature = schema.split("(", 1)
    torch.library.define(f"pyg_univgnn::{name}", f"({signature}", tags=_TAGS)
    torch.library.impl(f"pyg_univgnn::{name}", "default", uncompiled(outside_capture))
    torch.library.register_fake(f"pyg_univgnn::{name}", shape)
    return getattr(torch.ops.pyg_univgnn, name).default
