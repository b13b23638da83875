"""Layers on ``GraphTensor``, the parts of a model, and modules that take PyG's arguments."""

from pyg_univgnn._batch.batch_scope import using_batch
from pyg_univgnn.graph_input import GraphInput
from pyg_univgnn.nn.layers.kronecker_block import KroneckerBlock
from pyg_univgnn.nn.layers.kronecker_layer import KroneckerLayer
from pyg_univgnn.nn.layers.linear import EquivariantLinear
from pyg_univgnn.nn.layers.universal_layer import UniversalLayer
from pyg_univgnn.nn.parts.categories import Categories
from pyg_univgnn.nn.parts.encoders import PairEncoder, PairFeatures, TupleEncoder
from pyg_univgnn.nn.parts.heads import GraphHead, NodeHead, PairHead, Symmetric
from pyg_univgnn.nn.parts.layer_state import LayerState
from pyg_univgnn.nn.parts.lifted import pool_lifted
from pyg_univgnn.nn.parts.linears import Affine, HopEmbedding, WithPresence
from pyg_univgnn.nn.parts.link_head import LinkHead
from pyg_univgnn.nn.parts.pair_branch import PairBranch
from pyg_univgnn.nn.parts.pooling import pool_rows
from pyg_univgnn.nn.parts.readout import Readout, SumMeanMax
from pyg_univgnn.nn.parts.wide_path import NodeUpdate, WidePath

# isort: split
# The convolutions and the models import the names above from here, as a user would.
from pyg_univgnn.nn.conv.kronecker_conv import KroneckerConv
from pyg_univgnn.nn.conv.universal_conv import UniversalConv
from pyg_univgnn.nn.conv.with_pairs import WithPairs
from pyg_univgnn.nn.models.ign import IGN
from pyg_univgnn.nn.models.kronecker_gnn import KroneckerGNN
from pyg_univgnn.nn.models.ppgn import PPGN
from pyg_univgnn.nn.models.universal_gnn import UniversalGNN

__all__ = [
    "IGN",
    "PPGN",
    "Affine",
    "Categories",
    "EquivariantLinear",
    "GraphHead",
    "GraphInput",
    "HopEmbedding",
    "KroneckerBlock",
    "KroneckerConv",
    "KroneckerGNN",
    "KroneckerLayer",
    "LayerState",
    "LinkHead",
    "NodeHead",
    "NodeUpdate",
    "PairBranch",
    "PairEncoder",
    "PairFeatures",
    "PairHead",
    "Readout",
    "SumMeanMax",
    "Symmetric",
    "TupleEncoder",
    "UniversalConv",
    "UniversalGNN",
    "UniversalLayer",
    "WidePath",
    "WithPairs",
    "WithPresence",
    "pool_lifted",
    "pool_rows",
    "using_batch",
]
