"""How each operator runs, and the one place that chooses.

A *back end* is a package with a module for each *kernel* that it has. ``reference`` is plain torch,
and runs every case. A faster back end has ``runs_on(device)``, and its modules have the functions
of their namesakes in ``reference``. Where a kernel has cases, such a module says which of them it
``accepts``. It computes in float32, and takes float64 only in the cases where it ``has_float64``.

The words that the engine invents are defined in ``docs/glossary.md``.
"""

from types import ModuleType
from typing import Any

from torch import Tensor

from pyg_univgnn._algebra.options import check_choice
from pyg_univgnn._kernels import numba, reference, triton

FASTER: list[ModuleType] = [numba]
"""The back ends that are tried before ``reference`` by default."""

_selected = "auto"
"""One choice holds for all threads, as autograd runs a device's backward pass in its own thread."""


def select(name: str) -> str:
    """Change the back ends that are tried, and return the earlier choice."""
    global _selected
    if check_choice("backend", name, ("auto", "torch", "triton")) == "triton":
        triton.check_installed()
    earlier, _selected = _selected, name
    reference.tuning.as_device = name == "torch"
    return earlier


def faster(kernel: str, site: Tensor, *case: object) -> Any:
    """Return the module that runs this case in place of torch's own operations, or None."""
    if _selected == "torch":
        return None
    device = site.device.type
    for backend in FASTER if _selected == "auto" else (triton, *FASTER):
        module = getattr(backend, kernel, None) if backend.runs_on(device) else None
        if module is None or (case and not module.accepts(*case)):
            continue
        if site.itemsize <= 4 or (hasattr(module, "has_float64") and module.has_float64(*case)):
            return module
    return None


def choose(kernel: str, site: Tensor, *case: object) -> Any:
    """Return the module that runs this case, on the device and in the precision of ``site``."""
    return faster(kernel, site, *case) or getattr(reference, kernel)
