"""The walks along a batch's edges, numbered so that any range of them can be listed alone."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyg_univgnn.data.layout import Layout
from pyg_univgnn.data.tables import TableOwner, table
from pyg_univgnn.data.tracing import integers


class Walks(TableOwner):
    """``edges`` is in packed nodes."""

    def __init__(self, edges: Tensor, sizes: Tensor, device: torch.device) -> None:
        super().__init__()
        self.layout, edges = Layout.of(sizes, device), edges.to(device)
        self.target, self.edge_ids = edges[1].sort(stable=True)
        self.source = edges[0][self.edge_ids]
        nodes = torch.arange(self.layout.num_rows(1) + 1, device=device)
        self.first_edge = torch.searchsorted(self.target, nodes)

    @table
    def starts(self, steps: int) -> Tensor:
        """For each edge, the number of the first walk of this many steps that ends with it."""
        if steps == 1:
            return torch.arange(len(self.source) + 1, device=self.source.device)
        ending_at = self.starts(steps - 1)[self.first_edge].diff()
        return pad(ending_at[self.source].cumsum(0), (1, 0))

    @table
    def counts(self, max_steps: int) -> tuple[int, ...]:
        return tuple(integers(torch.stack([self.starts(1 + t)[-1] for t in range(max_steps)])))

    def list(self, steps: int, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """The nodes ``[steps + 1, M]`` and edge ids ``[steps, M]`` of a range of walks."""
        numbers = torch.arange(start, stop, device=self.source.device)
        backwards = []
        for left in range(steps, 0, -1):
            starts = self.starts(left)
            backwards.append(edge := torch.searchsorted(starts, numbers, right=True) - 1)
            if left > 1:
                first = self.starts(left - 1)[self.first_edge[self.source[edge]]]
                numbers = first + numbers - starts[edge]
        edges = torch.stack(backwards[::-1])
        return torch.cat([self.source[edges[:1]], self.target[edges]]), self.edge_ids[edges]


def count_walks(edges: Tensor, num_nodes: int, max_steps: int) -> int:
    """In floating point, since parallel edges can make more walks than an int64 holds."""
    sources, targets = edges
    ending_at = edges.new_ones(num_nodes, dtype=torch.float32)
    total = ending_at.new_zeros(())
    for _ in range(max_steps):
        ending_at = torch.zeros_like(ending_at).index_add_(0, targets, ending_at[sources])
        total += ending_at.sum()
    return int(total.nan_to_num())
