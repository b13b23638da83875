"""The pairs that a model is asked about."""

import torch
from torch import Tensor

from pyg_univgnn.data.arguments import id_bound
from pyg_univgnn.data.reading import warn

LEAKING_SHARE = 1 / 3
"""With a non-edge for each edge, half of a step's pairs leak, and fewer in a sampled subgraph."""


def is_joined(pairs: Tensor, edges: Tensor, directed: bool = False) -> Tensor:
    """For each column of ``pairs``, whether it is one of ``edges``."""
    nodes = max(id_bound(pairs), id_bound(edges))
    ends = (each if directed else each.sort(0)[0] for each in (pairs.long(), edges.long()))
    asked, known = (first * nodes + second for first, second in ends)
    return torch.isin(asked, known)


def warn_of_leak(queries: Tensor, edges: Tensor) -> bool:
    """Whether it did."""
    leaking, count = int(is_joined(queries, edges).sum()), queries.size(1)
    if leaking <= LEAKING_SHARE * count:
        return False
    warn(
        f"{leaking} of the {count} pairs in edge_label_index are in edge_index, in one direction "
        f"or the other. The model sees that, and cannot learn to find missing links. Hide them "
        f"anew at each step, with pyg_univgnn.transforms.HideLinks"
    )
    return True
