"""Layers on ``GraphTensor``, and layers and models on PyG's arguments."""

from pyg_univgnn.nn.kronecker_layer import KroneckerLayer
from pyg_univgnn.nn.linear import EquivariantLinear
from pyg_univgnn.nn.models.universal_gnn import UniversalGNN
from pyg_univgnn.nn.universal_conv import UniversalConv
from pyg_univgnn.nn.universal_layer import UniversalLayer
from pyg_univgnn.packed.batch_scope import using_batch

__all__ = [
    "EquivariantLinear",
    "KroneckerLayer",
    "UniversalConv",
    "UniversalGNN",
    "UniversalLayer",
    "using_batch",
]
