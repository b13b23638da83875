"""Universal invariant and equivariant graph networks of any order, for PyTorch Geometric."""

from importlib import import_module
from typing import TYPE_CHECKING

from pyg_univgnn.algebra.basis import Basis
from pyg_univgnn.algebra.cost import Cost
from pyg_univgnn.algebra.limits import set_limits

__version__ = "0.4.0"
__all__ = [
    "Basis",
    "Cost",
    "GraphTensor",
    "datasets",
    "edit_distance",
    "loader",
    "nn",
    "set_limits",
    "testing",
]

if TYPE_CHECKING:
    from pyg_univgnn import datasets, loader, nn, testing
    from pyg_univgnn.distance.edit import edit_distance
    from pyg_univgnn.packed.tensor import GraphTensor
else:

    def __getattr__(name: str) -> object:
        # Imported on first use, so that Basis works without torch.
        if name == "GraphTensor":
            return import_module("pyg_univgnn.packed.tensor").GraphTensor
        if name == "edit_distance":
            return import_module("pyg_univgnn.distance.edit").edit_distance
        if name in ("datasets", "loader", "nn", "testing"):
            return import_module(f"pyg_univgnn.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
