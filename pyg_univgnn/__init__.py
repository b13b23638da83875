"""Universal invariant and equivariant graph networks of any order, for PyTorch Geometric."""

import sys
from contextlib import AbstractContextManager, ExitStack
from importlib import import_module
from typing import TYPE_CHECKING

from pyg_univgnn._algebra.basis import Basis
from pyg_univgnn._algebra.cost import Cost
from pyg_univgnn._algebra.footprint import Footprint
from pyg_univgnn._algebra.limits import set_limits
from pyg_univgnn._migrate import names

__version__ = "0.13.0"
__all__ = [
    "Basis",
    "Cost",
    "Footprint",
    "GraphTensor",
    "cat",
    "datasets",
    "edge_product",
    "edit_distance",
    "einsum",
    "fused",
    "graph_norm",
    "hop_counts",
    "loader",
    "max_readout",
    "nn",
    "pair_distances",
    "product_at",
    "row_norm",
    "set_backend",
    "set_limits",
    "testing",
    "transforms",
    "update_diagonal",
    "walk_probabilities",
    "widen",
]

names.install()


def set_backend(name: str) -> AbstractContextManager[object]:
    """Choose the kernels that run the operators, for the whole process.

    In a ``with`` statement, the earlier choice returns at its end. Results differ by rounding.

    Args:
        name: ``"auto"``, at first: compiled loops on a CPU, and torch's operations elsewhere.
            ``"torch"``: only torch's operations, and on a CPU the calls that a GPU would get.
            ``"triton"``: Triton's kernels on CUDA, where there is one for the case, and otherwise
            as ``"auto"``. They have not run on a device.

    >>> with set_backend("torch"):
    ...     pass  # A forward and a backward pass.
    """
    from pyg_univgnn._kernels import select

    restore = ExitStack()
    restore.callback(select, select(name))
    return restore


if TYPE_CHECKING:
    from pyg_univgnn import datasets, loader, nn, testing, transforms
    from pyg_univgnn.functional import (
        cat,
        edge_product,
        edit_distance,
        einsum,
        fused,
        graph_norm,
        hop_counts,
        max_readout,
        pair_distances,
        product_at,
        row_norm,
        update_diagonal,
        walk_probabilities,
        widen,
    )
    from pyg_univgnn.tensor import GraphTensor
else:

    def __getattr__(name: str) -> object:
        # Imported on first use, so that Basis works without torch.
        if name in ("datasets", "loader", "nn", "testing", "transforms"):
            return import_module(f"pyg_univgnn.{name}")
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import_module("pyg_univgnn.nn")  # Registers the operators that an exported program names.
        home = "tensor" if name == "GraphTensor" else "functional"
        return getattr(import_module(f"pyg_univgnn.{home}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

    if "torch" in sys.modules:
        import_module("pyg_univgnn.nn")
