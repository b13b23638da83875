"""CPU loops. Each ``*_loop`` module is compiled, or read from a cache, on first use."""

from functools import cache
from importlib import import_module

from pyg_univgnn._batch.reading import warn
from pyg_univgnn._kernels.numba import (
    bridges,
    cliques,
    hidden,
    local_product,
    matmul,
    product,
    rowwise,
    scores,
    support,
    triangles,
)

__all__ = [
    "bridges",
    "cliques",
    "hidden",
    "local_product",
    "matmul",
    "product",
    "rowwise",
    "runs_on",
    "scores",
    "support",
    "triangles",
]


def runs_on(device: str) -> bool:
    return device == "cpu" and _is_usable()


@cache
def _is_usable() -> bool:
    try:
        if import_module("numba").config.DISABLE_JIT:
            return False
        for name in "matrices", "threaded":  # They import all that the loops need of Numba.
            import_module(f"{__name__}.{name}")
    except Exception as error:
        warn(f"Numba failed to import ({error!r}), so pyg_univgnn runs torch's slower operations")
        return False
    return True
