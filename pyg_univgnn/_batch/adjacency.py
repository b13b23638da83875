"""The forms in which PyG's layers take edges: ``edge_index``, or a sparse ``adj_t``."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch_geometric.typing import SparseTensor

from pyg_univgnn._algebra.options import NOT_BIPARTITE
from pyg_univgnn._batch.arguments import check_tuples


def is_adjacency(value: object) -> bool:
    return isinstance(value, SparseTensor) or (
        isinstance(value, Tensor) and value.layout != torch.strided
    )


def check_pairs(edge_index: object) -> Tensor:
    """Return ``edge_index`` as integers ``[2, E]``. The ids are not read."""
    if isinstance(edge_index, Tensor) and edge_index.shape in ((0,), (0, 2), (2, 0)):
        # An empty list of pairs becomes a tensor of one of these shapes, and often of floats.
        return torch.empty(2, 0, dtype=torch.long, device=edge_index.device)
    if isinstance(edge_index, Tensor) and _is_dense_adjacency(edge_index):
        raise ValueError(
            f"edge_index is {edge_index.dtype} of shape {list(edge_index.shape)}, expected "
            f"integers [2, E]. For a dense adjacency matrix, take edge_index and edge_weight from "
            f"torch_geometric.utils.dense_to_sparse(adj), or for a padded batch from "
            f"dense_to_sparse(adj, mask), with x[mask] and batch=mask.nonzero()[:, 0]. For layers "
            f"on GraphTensor, use GraphTensor.from_padded(adj.unsqueeze(-1), mask)"
        )
    return check_tuples("edge_index", edge_index, 2)


def _is_dense_adjacency(matrix: Tensor) -> bool:
    """Whether it is [n, n] or [B, n, n], perhaps with channels. Integers [2, 2] are two edges."""
    shape = matrix.shape
    if matrix.dim() == 2 and shape[0] == 2:
        return (matrix.is_floating_point() or matrix.dtype == torch.bool) and shape[1] == 2
    return any(a == b for a, b in pairwise(shape[:3]))


def shape_of(adj_t: Any) -> list[int]:
    """Return the numbers of targets and of sources."""
    is_torch = isinstance(adj_t, Tensor)
    shape = list(
        adj_t.shape[: adj_t.dim() - adj_t.dense_dim()] if is_torch else adj_t.sparse_sizes()
    )
    if len(shape) != 2:
        raise ValueError(f"edge_index is a sparse tensor of shape {shape}, expected a matrix")
    return shape


def read_adjacency(adj_t: Any, is_square: bool = True) -> tuple[Tensor, Tensor | None, int]:
    """Return an ``edge_index`` in the order of the stored entries, their values, and the targets.

    ``adj_t`` is the transpose, as everywhere in PyG: its entry (i, j) is the edge j -> i.
    """
    shape = shape_of(adj_t)
    if is_square and shape[0] != shape[1]:
        raise ValueError(
            f"edge_index is a sparse matrix of shape {shape}, expected [num_nodes, num_nodes]: "
            f"{NOT_BIPARTITE}"
        )
    targets, sources, values = _entries(adj_t) if isinstance(adj_t, Tensor) else adj_t.coo()
    # The values are copied, since the compiler cannot take a view of a sparse tensor.
    values = None if values is None else values.clone()
    return torch.stack([sources, targets]), values, shape[0]


def _entries(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return rows, columns and values. PyG's ``to_edge_index`` would mark the matrix coalesced."""
    if matrix.layout == torch.sparse_coo:
        rows, columns = matrix._indices()
        return rows, columns, _stored_values(matrix)
    if matrix.layout == torch.sparse_csr:
        return _expand(matrix.crow_indices(), matrix), matrix.col_indices(), matrix.values()
    if matrix.layout == torch.sparse_csc:
        return matrix.row_indices(), _expand(matrix.ccol_indices(), matrix), matrix.values()
    raise TypeError(
        f"edge_index has layout {matrix.layout}, expected COO, CSR or CSC; "
        f"pass edge_index.to_sparse_coo()"
    )


def _expand(pointers: Tensor, matrix: Tensor) -> Tensor:
    """Return each entry's index along the compressed axis."""
    return torch.repeat_interleave(pointers.diff(), output_size=matrix.values().size(0))


def _stored_values(matrix: Tensor) -> Tensor:
    if matrix.is_coalesced():
        return matrix.values()
    if not matrix.requires_grad:
        return matrix._values()
    # Only the sums of repeated entries have a gradient, so the repeats share their sum evenly.
    _, entry, repeats = matrix._indices().unique(dim=1, return_inverse=True, return_counts=True)
    sums = matrix.coalesce().values()
    return (sums / repeats.view(-1, *[1] * matrix.dense_dim()))[entry]
