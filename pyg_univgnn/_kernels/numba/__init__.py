"""The back end of compiled CPU loops.

A kernel's module prepares torch's tensors and divides the work among threads. Its loops are in the
``*_loop`` module beside it, which is compiled, or read from a cache, on first use.
"""

from functools import cache
from importlib import import_module

from pyg_univgnn._batch.reading import warn
from pyg_univgnn._kernels.numba import (  # noqa: F401 (`faster` finds them by name)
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
