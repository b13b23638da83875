"""Undirected graphs from edge lists, and as sparse matrices."""

from pathlib import Path

import numpy as np
import torch
from scipy.sparse import csr_array
from torch_geometric.data import Data
from torch_geometric.utils import remove_self_loops, to_undirected

from examples.link_prediction import read_edges


def read_edge_list(
    path: Path,
    delimiter: str | None = None,
    nodes: int | None = None,
    columns: list[int] | None = None,
) -> Data:
    """The graph of two integer ids a line. Without ``nodes``, only the ids that occur count."""
    ids = read_edges(path, delimiter, columns)
    if nodes is None:
        used, ids = np.unique(ids, return_inverse=True)
        nodes = len(used)
    elif not 0 <= ids.min() <= ids.max() < nodes:
        raise SystemExit(
            f"{path} has ids from {ids.min()} to {ids.max()}, expected 0 to {nodes - 1}"
        )
    edges = torch.from_numpy(ids.astype(np.int64).reshape(2, -1))
    return Data(edge_index=to_undirected(remove_self_loops(edges)[0]), num_nodes=nodes)


def matrix_of(data: Data) -> csr_array:
    ends = tuple(data.edge_index.cpu().int().numpy())
    return csr_array((np.ones(data.num_edges), ends), shape=(data.num_nodes,) * 2)
