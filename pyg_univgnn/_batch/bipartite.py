"""Read a bipartite graph as one undirected graph, whose first nodes are the targets."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch_geometric import EdgeIndex

from pyg_univgnn._algebra.options import joint_width
from pyg_univgnn._batch.adjacency import is_adjacency, shape_of
from pyg_univgnn._batch.arguments import check_devices, require
from pyg_univgnn._batch.nodes import check_nodes, is_pair
from pyg_univgnn._batch.tables import Mirror, mirror_of
from pyg_univgnn._batch.tracing import is_traced


@dataclass(frozen=True)
class Sides:
    """The nodes of a bipartite graph. ``x`` has the rows of the targets, and then the sources'."""

    x: Tensor
    num_sources: int
    num_targets: int

    def join(self, index: Tensor) -> Tensor:
        """Return the edges in the ids of ``x``, followed by all their reverses."""
        message = "edge_index contains a node that x lacks, expected sources in its first row and "
        message += "targets in its second, each numbered from 0"
        if is_traced():
            in_range = (index >= 0).all(0) & (index[1] < self.num_targets)
            require((in_range & (index[0] < self.num_sources)).all(), message)
            edges = torch.stack([index[0].long() + self.num_targets, index[1].long()])
            return torch.cat([edges, edges.flip(0)], dim=1)
        ids = mirror_of(index).ids  # On the host, so that only the first layer waits for a device.
        if (ids < 0).any() or (ids >= [[self.num_sources], [self.num_targets]]).any():
            raise ValueError(message)
        ids = ids + np.array([[self.num_targets], [0]])
        return Mirror(np.hstack([ids, ids[::-1]]), {}).to(index.device)


def read_sides(x: Any, edge_index: Any, size: Any, width: int) -> Sides | None:
    """Return the two sides, or None unless ``x`` is a pair of different things.

    Sides of one width share their columns. Otherwise the targets' columns follow the sources'. A
    side without features gets zeros, and as many columns as the reader's ``width`` leaves for it.
    """
    if not is_pair(x) or x[0] is x[1]:
        return None
    sides = [None if side is None else check_nodes(side, None, True, False) for side in x]
    present = [side for side in sides if side is not None]
    check_devices("x[0]", present[0], **{"x[1]": present[-1]})
    counts = [_count(place, sides, _stated_sizes(edge_index, size)) for place in range(2)]
    known = present[0].size(-1)
    missing = width - known if width > known > 0 else known
    sources, targets = (
        present[0].new_zeros(*present[0].shape[:-2], count, missing) if side is None else side
        for side, count in zip(sides, counts, strict=True)
    )
    total = joint_width(sources.size(-1), targets.size(-1))
    rows = pad(targets, (total - targets.size(-1), 0)), pad(sources, (0, total - sources.size(-1)))
    signals = torch.broadcast_shapes(sources.shape[:-2], targets.shape[:-2])
    return Sides(torch.cat([side.expand(*signals, -1, -1) for side in rows], dim=-2), *counts)


def _stated_sizes(edge_index: Any, size: Any) -> list[Any]:
    """Return each pair of counts, of sources and targets, that the arguments other than x state."""
    if is_adjacency(edge_index):
        return [size or (None, None), shape_of(edge_index)[::-1]]
    return [size or (edge_index.sparse_size() if isinstance(edge_index, EdgeIndex) else [None] * 2)]


def _count(place: int, sides: list[Any], stated: list[Any]) -> int:
    """Return the nodes on one side. If nothing tells, PyG takes as many as on the other."""
    counts = [] if sides[place] is None else [sides[place].size(-2)]
    counts += [pair[place] for pair in stated if pair[place] is not None]
    if any(count != counts[0] for count in counts):
        raise ValueError(
            f"x, size and edge_index disagree on the number of {('source', 'target')[place]} "
            f"nodes: they give {counts}"
        )
    return counts[0] if counts else sides[1 - place].size(-2)
