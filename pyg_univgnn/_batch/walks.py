"""The walks along a batch's edges, numbered so that any range of them can be listed alone."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._batch.tables import TableOwner, ids_of, table
from pyg_univgnn._batch.transfer import Ids, host_ids, send


class Walks(TableOwner):
    """The walks along ``edges [2, E]``, which are on the host and in packed node ids.

    Edges are sorted by their target, and walks by their last edge. So the walks that end at one
    node have consecutive numbers, and a walk's number gives its edges, from the last to the first.
    """

    def __init__(self, edges: Tensor, sizes: Tensor, device: torch.device) -> None:
        super().__init__()
        self.layout, self._edges, edges = Layout.of(sizes, device), edges, send(edges, device)
        self.target, self.edge_ids = edges[1].sort(stable=True)
        self.source = edges[0][self.edge_ids]
        nodes = torch.arange(self.layout.num_rows(1) + 1, device=device)
        self.first_edge = torch.searchsorted(self.target, nodes)  # [nodes + 1]

    @table
    def starts(self, steps: int) -> Tensor:
        """Return for each edge the number of the first walk of this length that ends with it."""
        if steps == 1:
            return torch.arange(len(self.source) + 1, device=self.source.device)
        ending_at = self.starts(steps - 1)[self.first_edge].diff()  # [nodes]
        return pad(ending_at[self.source].cumsum(0), (1, 0))

    @table
    def counts(self, max_steps: int) -> tuple[int, ...]:
        """Return the number of walks of each length from 1 on."""
        return tuple(map(int, _counts(host_ids(self._edges), self.layout.num_rows(1), max_steps)))

    def list(self, steps: int, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """Return the nodes ``[steps + 1, M]`` and edge ids ``[steps, M]`` of a range of walks."""
        numbers = torch.arange(start, stop, device=self.source.device)
        backwards = []
        for left in range(steps, 0, -1):
            starts = self.starts(left)
            backwards.append(edge := torch.searchsorted(starts, numbers, right=True) - 1)
            if left > 1:  # Go on with the number of the walk that lacks this edge.
                first = self.starts(left - 1)[self.first_edge[self.source[edge]]]
                numbers = first + numbers - starts[edge]
        edges = torch.stack(backwards[::-1])
        return torch.cat([self.source[edges[:1]], self.target[edges]]), self.edge_ids[edges]


def count_walks(edges: Tensor, num_nodes: int, max_steps: int) -> int:
    """Return the number of walks of up to so many steps, capped short of a float's infinity."""
    return int(min(sum(_counts(ids_of(edges), num_nodes, max_steps)), 1e300))


def _counts(edges: Ids, num_nodes: int, max_steps: int) -> Iterator[float]:
    """Yield the walks of each length, in floats: parallel edges can overflow an int64."""
    ending_at = np.ones(num_nodes)
    for _ in range(max_steps):
        ending_at = np.bincount(edges[1], ending_at[edges[0]], num_nodes).astype(float)
        yield float(ending_at.sum())
