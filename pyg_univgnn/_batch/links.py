"""The pairs that a model is asked about."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pyg_univgnn._batch.reading import warn
from pyg_univgnn._batch.tables import ids_of

LEAKING_SHARE = 1 / 3
"""With a non-edge for each edge, half of a step's pairs leak, and fewer in a sampled subgraph."""


def is_joined(pairs: Tensor, edges: Tensor, directed: bool = False) -> NDArray[np.bool_]:
    """For each column of ``pairs``, whether it is one of ``edges``."""
    lists = ids_of(pairs), ids_of(edges)
    nodes = 1 + max(each.max(initial=0) for each in lists)
    ends = (each if directed else (each.min(0), each.max(0)) for each in lists)
    asked, known = (first * nodes + second for first, second in ends)
    known = np.append(np.sort(known), -1)  # For a search that runs past the last.
    return known[known[:-1].searchsorted(asked)] == asked


def warn_of_leak(queries: Tensor, edges: Tensor) -> bool:
    """Whether it did. In a directed graph, the reverse of a hidden link rightly stays."""
    leaking, count = int(is_joined(queries, edges, directed=True).sum()), queries.size(1)
    if leaking <= LEAKING_SHARE * count:
        return False
    warn(
        f"{leaking} of the {count} pairs in edge_label_index are in edge_index. The model sees "
        f"that, and cannot learn to find missing links. Hide them anew at each step, "
        f"with pyg_univgnn.transforms.HideLinks"
    )
    return True
