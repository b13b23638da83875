"""Operations on ``GraphTensor``. Each is also a name of ``pyg_univgnn`` itself."""

from pyg_univgnn.functional.encodings import hop_counts, pair_distances, walk_probabilities
from pyg_univgnn.functional.graph_distance import edit_distance
from pyg_univgnn.functional.products import edge_product, product_at
from pyg_univgnn.functional.rows import cat, graph_norm, max_readout, update_diagonal

__all__ = [
    "cat",
    "edge_product",
    "edit_distance",
    "graph_norm",
    "hop_counts",
    "max_readout",
    "pair_distances",
    "product_at",
    "update_diagonal",
    "walk_probabilities",
]
