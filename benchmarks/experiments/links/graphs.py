"""Undirected graphs from edge lists, and as sparse matrices."""

from pathlib import Path

import numpy as np
import torch
from scipy.sparse import csr_array
from torch_geometric.data import Data
from torch_geometric.utils import remove_self_loops, to_undirected


def read_edge_list(path: Path, delimiter: str | None = None, nodes: int | None = None) -> Data:
    """Two integer ids a line. Without the number of ``nodes``, only the ids that occur count."""
    options = {"comments": ("#", "%"), "delimiter": delimiter, "encoding": "utf-8-sig"}
    try:
        ids = torch.from_numpy(np.loadtxt(path, np.int64, usecols=(0, 1), ndmin=2, **options)).T
    except (OSError, ValueError) as error:
        raise SystemExit(
            f"{path}: {error} Expected two integers on each line. Pass --delimiter if it is not "
            f"white space, and put # before a header"
        ) from None
    if nodes is None:
        used, ids = ids.unique(return_inverse=True)
        nodes = len(used)
    elif ids.numel() and not 0 <= ids.min() <= ids.max() < nodes:
        raise SystemExit(
            f"{path} has ids from {ids.min()} to {ids.max()}, expected 0 to {nodes - 1}"
        )
    return Data(edge_index=to_undirected(remove_self_loops(ids)[0]), num_nodes=nodes)


def matrix_of(data: Data) -> csr_array:
    ends = tuple(data.edge_index.cpu().int().numpy())
    return csr_array((np.ones(data.num_edges), ends), shape=(data.num_nodes,) * 2)
