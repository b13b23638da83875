"""How each operator runs, and the one place that chooses.

A back end is a package with ``runs_on(device)``, and a module for each kernel it has.
Such a module says which cases it ``accepts``, and has the functions of its namesake, if any, in
``reference``, which is plain torch and runs every case. It widens narrower numbers to float32,
and takes wider ones only in the cases in which it ``has_float64``.
"""

from typing import Any

from torch import Tensor

from pyg_univgnn._algebra.options import check_choice
from pyg_univgnn._kernels import numba, reference, triton

FASTER: list[Any] = [numba]
"""Tried in turn before ``reference``, by default."""

_selected = "auto"
"""For the whole process, since autograd runs a device's backward pass in a thread of its own."""


def selected() -> str:
    """Return the name that was last given to :func:`select`."""
    return _selected


def select(name: str) -> str:
    """Change the back ends that are tried, and return the earlier choice."""
    global _selected
    if check_choice("backend", name, ("auto", "torch", "triton")) == "triton":
        triton.check_installed()
    earlier, _selected = _selected, name
    reference.tuning.as_device = name == "torch"
    return earlier


def faster(kernel: str, site: Tensor, *case: object) -> Any:
    """The module that runs this case in place of torch's own operations, or None."""
    if _selected == "torch":
        return None
    device = site.device.type
    for backend in FASTER if _selected == "auto" else (triton, *FASTER):
        module = getattr(backend, kernel, None)
        if not (module and backend.runs_on(device) and module.accepts(*case)):
            continue
        if site.itemsize <= 4 or (hasattr(module, "has_float64") and module.has_float64(*case)):
            return module
    return None


def choose(kernel: str, site: Tensor, *case: object) -> Any:
    """The module that runs this case, on a tensor's device and in its precision."""
    return faster(kernel, site, *case) or getattr(reference, kernel)
