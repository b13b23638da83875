"""Layers on ``GraphTensor``, and layers and models on PyG's arguments."""

from pyg_univgnn._batch.batch_scope import using_batch
from pyg_univgnn.nn.conv.kronecker_conv import KroneckerConv
from pyg_univgnn.nn.conv.universal_conv import UniversalConv
from pyg_univgnn.nn.layers.kronecker_block import KroneckerBlock
from pyg_univgnn.nn.layers.kronecker_layer import KroneckerLayer
from pyg_univgnn.nn.layers.linear import EquivariantLinear
from pyg_univgnn.nn.layers.universal_layer import UniversalLayer
from pyg_univgnn.nn.models.ign import IGN
from pyg_univgnn.nn.models.kronecker_gnn import KroneckerGNN, LayerState
from pyg_univgnn.nn.models.ppgn import PPGN
from pyg_univgnn.nn.models.universal_gnn import UniversalGNN

__all__ = [
    "IGN",
    "PPGN",
    "EquivariantLinear",
    "KroneckerBlock",
    "KroneckerConv",
    "KroneckerGNN",
    "KroneckerLayer",
    "LayerState",
    "UniversalConv",
    "UniversalGNN",
    "UniversalLayer",
    "using_batch",
]
