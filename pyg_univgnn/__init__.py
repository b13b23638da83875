"""Universal invariant and equivariant graph networks of any order, for PyTorch Geometric."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from pyg_univgnn.algebra.basis import Basis
from pyg_univgnn.algebra.cost import Cost
from pyg_univgnn.algebra.limits import set_limits

__version__ = "0.8.0"
__all__ = [
    "Basis",
    "Cost",
    "GraphTensor",
    "cat",
    "datasets",
    "edge_product",
    "edit_distance",
    "einsum",
    "graph_norm",
    "hop_counts",
    "loader",
    "max_readout",
    "nn",
    "pair_distances",
    "product_at",
    "set_limits",
    "testing",
    "transforms",
    "update_diagonal",
    "walk_probabilities",
]

if TYPE_CHECKING:
    from pyg_univgnn import datasets, loader, nn, testing, transforms
    from pyg_univgnn.distance.edit import edit_distance
    from pyg_univgnn.encodings import hop_counts, pair_distances, walk_probabilities
    from pyg_univgnn.functional import cat, graph_norm, max_readout, update_diagonal
    from pyg_univgnn.products import edge_product, product_at
    from pyg_univgnn.tensor import GraphTensor, einsum
else:

    def __getattr__(name: str) -> object:
        # Imported on first use, so that Basis works without torch.
        if name in ("datasets", "loader", "nn", "testing", "transforms"):
            return import_module(f"pyg_univgnn.{name}")
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import_module("pyg_univgnn.nn")  # Registers the operators that an exported program names.
        homes = {"GraphTensor": "tensor", "einsum": "tensor", "edit_distance": "distance.edit"}
        homes |= dict.fromkeys(["edge_product", "product_at"], "products")
        homes |= dict.fromkeys(["hop_counts", "pair_distances", "walk_probabilities"], "encodings")
        return getattr(import_module(f"pyg_univgnn.{homes.get(name, 'functional')}"), name)

    if "torch" in sys.modules:
        import_module("pyg_univgnn.nn")
