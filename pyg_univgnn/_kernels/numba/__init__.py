"""The back end of compiled CPU loops.

A kernel's module prepares torch's tensors, divides the work among threads, and holds the loops, or
has them in a ``*_loop`` module if they are long. A loop is compiled, or read from a cache, on first
use. The modules are imported on first use too, so that the package works without a working Numba.
"""

from functools import cache
from importlib import import_module
from types import ModuleType

from pyg_univgnn._batch.reading import warn

KERNELS = (
    "branch bridges cliques hidden local_product matmul paths product rowwise scores support "
    "triangles"
)


def __getattr__(name: str) -> ModuleType:
    if name not in KERNELS.split():
        raise AttributeError(f"{__name__} has no kernel {name!r}")
    return import_module(f"{__name__}.{name}")


def runs_on(device: str) -> bool:
    return device == "cpu" and _is_usable()


@cache
def _is_usable() -> bool:
    try:
        if import_module("numba").config.DISABLE_JIT:
            return False
        for name in "matrices", "threads":  # They import all that the loops need of Numba.
            import_module(f"{__name__}.{name}")
    except Exception as error:
        warn(f"Numba failed to import ({error!r}), so pyg_univgnn runs torch's slower operations")
        return False
    return True
