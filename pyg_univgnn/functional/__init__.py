"""Operations on ``GraphTensor``. Each is also a name of ``pyg_univgnn`` itself."""

from pyg_univgnn.functional.encodings import hop_counts, pair_distances, walk_probabilities
from pyg_univgnn.functional.fusion import fused
from pyg_univgnn.functional.graph_distance import edit_distance
from pyg_univgnn.functional.products import edge_product, einsum, product_at
from pyg_univgnn.functional.rows import (
    cat,
    graph_norm,
    max_readout,
    row_norm,
    update_diagonal,
    widen,
)

__all__ = [
    "cat",
    "edge_product",
    "edit_distance",
    "einsum",
    "fused",
    "graph_norm",
    "hop_counts",
    "max_readout",
    "pair_distances",
    "product_at",
    "row_norm",
    "update_diagonal",
    "walk_probabilities",
    "widen",
]
