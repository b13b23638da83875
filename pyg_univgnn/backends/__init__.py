"""How each operator runs, and the one place that chooses.

A back end is a package with ``runs_on(device, itemsize)``, and a module for each kernel that it has
among those of ``reference``, which is plain torch and runs everything. Such a module says which
cases it ``accepts``, and has the functions of its namesake there.
"""

from typing import Any

from torch import Tensor

from pyg_univgnn.algebra.pricing import Pricer
from pyg_univgnn.backends import numba, reference

FASTER: list[Any] = [numba]
"""Tried in turn before ``reference``."""


def choose(kernel: str, site: Tensor | Pricer, *case: object) -> Any:
    """The module that runs this case, on a tensor's device and in its precision."""
    device = site.device.type if isinstance(site, Tensor) else site.device
    for backend in FASTER:
        module = getattr(backend, kernel, None)
        if module and module.accepts(*case) and backend.runs_on(device, site.itemsize):
            return module
    return getattr(reference, kernel)
