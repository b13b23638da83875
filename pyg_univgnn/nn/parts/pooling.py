"""From a state on pairs to one on nodes."""

import torch

from pyg_univgnn._algebra.options import check_choice
from pyg_univgnn.functional import cat, einsum, row_norm, widen
from pyg_univgnn.graph_input import GraphInput
from pyg_univgnn.tensor import GraphTensor

ROW_POOLINGS = "mean", "scaled", "sum"

ROW_SCALE = 4
"""Divides a row's sum. It is about the total weight of an atom's neighbours."""


def pool_rows(graph: GraphInput, pairs: GraphTensor, rows: str = "mean") -> GraphTensor:
    """Return each node's diagonal entry, and in further channels its pooled row.

    Args:
        graph: The input whose pairs these are.
        pairs: ``[n, n, C]`` for each graph. The result is ``[n, 2 * C]``.
        rows: ``"mean"`` over the graph's nodes. ``"scaled"``, for local pairs, divides the sum by
            the root of the row's length, and ends with a layer norm. ``"sum"`` takes a quarter of
            the sum, weighted by ``graph.pair_weight``, so that a pair of no weight has no part.

    >>> graph = GraphInput.from_pyg(None, torch.tensor([[0], [1]]))
    >>> pool_rows(graph, graph.to_tensor()).values
    tensor([[0.0000, 0.5000],
            [0.0000, 0.0000]])
    """
    if check_choice("rows", rows, ROW_POOLINGS) == "mean":
        return cat([einsum("ii->i", pairs), einsum("ij->i", pairs, aggr="mean")])
    if rows == "scaled":
        wide = widen(pairs)
        roots = torch.sqrt(graph.row_lengths().to(wide.dtype)).unsqueeze(1)
        sums = einsum("ij->i", wide).apply(lambda sums: sums / roots)
        return row_norm(cat([einsum("ii->i", wide), sums])).to(pairs.dtype)
    terms = widen(pairs) if graph.pair_weight is None else pairs * widen(graph.pair_weight)
    return cat([einsum("ii->i", pairs), (einsum("ij->i", terms) / ROW_SCALE).to(pairs.dtype)])
