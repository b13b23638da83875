"""What a model returns: one row for each graph, node or edge, or the tensor of all pairs."""

from torch import Tensor

from pyg_univgnn.packed.graphs import Edges
from pyg_univgnn.packed.tensor import GraphTensor

LEVEL_ORDERS = {"graph": 0, "node": 1, "edge": 2, "pair": 2}


def read_level(level: str, output: GraphTensor, edges: Edges) -> Tensor | GraphTensor:
    """The model's result, from an ``output`` of order ``LEVEL_ORDERS[level]``."""
    if level == "pair":
        return output
    return output.values.index_select(0, edges.rows()) if level == "edge" else output.values
