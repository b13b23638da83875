"""How the code looks to torch's tracers: ``torch.compile``, ``torch.export`` and ``torch.func``."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

OLDEST_COMPILER = "2.13"


def is_traced() -> bool:
    """Whether tensors are stand-ins, which cannot be read or kept for a later call."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        raise RuntimeError(
            "torch.jit.trace would fix the sizes and edges of this one batch in pyg_univgnn's "
            "layers. Use torch.export, which keeps them as inputs"
        )
    # Torch has no public way to ask about torch.func.
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def unknown_size(fake: Any) -> Any:
    """In an operator's shape function, a size that depends on data.

    ``get_ctx().new_dynamic_size()`` would cut the graph here unless it had ``fullgraph=True``.
    """
    size = fake.fake_mode.shape_env.create_unbacked_symint()
    torch._check(size >= 0)
    return size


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
    name, signature = schema.split("(", 1)
    torch.library.define(
        f"pyg_univgnn::{name}", f"({signature}", tags=[torch.Tag.pt2_compliant_tag]
    )
    torch.library.impl(f"pyg_univgnn::{name}", "default", uncompiled(run))
    torch.library.register_fake(f"pyg_univgnn::{name}", shape)
    return getattr(torch.ops.pyg_univgnn, name).default
