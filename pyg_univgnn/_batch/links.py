"""Compare *links*, the pairs that a model is asked about, with the edges that it is shown."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pyg_univgnn._batch.reading import warn
from pyg_univgnn._batch.tables import ids_of
from pyg_univgnn._batch.tracing import is_traced

LEAKING_SHARE = 1 / 3
"""Links that are not hidden make up half of a step's pairs, and less in a sampled subgraph."""


def is_joined(pairs: Tensor, edges: Tensor, directed: bool = False) -> NDArray[np.bool_]:
    """Return for each column of ``pairs`` whether it is one of ``edges``."""
    lists = ids_of(pairs), ids_of(edges)
    num_nodes = 1 + max(ids.max(initial=0) for ids in lists)
    ends = (ids if directed else (ids.min(0), ids.max(0)) for ids in lists)
    asked, known = (first * num_nodes + second for first, second in ends)  # One number a pair.
    known = np.append(np.sort(known), -1)  # A search that runs past the last edge finds this.
    return known[known[:-1].searchsorted(asked)] == asked


def warn_of_leak(queries: Tensor, edges: Tensor) -> bool:
    """Warn if many links are edges of the input, and return whether it did."""
    if is_traced():
        return False
    # In a directed graph, the reverse of a hidden link rightly stays.
    leaking, count = int(is_joined(queries, edges, directed=True).sum()), queries.size(1)
    if leaking <= LEAKING_SHARE * count:
        return False
    warn(
        f"{leaking} of the {count} pairs in edge_label_index are in edge_index. The model sees "
        f"that, and cannot learn to find missing links. Hide them anew at each step, "
        f"with pyg_univgnn.transforms.HideLinks"
    )
    return True
