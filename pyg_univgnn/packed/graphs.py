"""The caller's numbering of nodes and graphs, and its translation to packed rows."""

from typing import ClassVar

import torch
from torch import Tensor

from pyg_univgnn.packed.layout import Layout
from pyg_univgnn.packed.tables import Latest, TableOwner, table


class Graphs:
    """The graphs of a batch, given as each node's graph id. The ids must already be checked.

    Graphs with no nodes all have the same output, and gaps in the ids can make millions of them.
    So with ``merge`` one stands for them all, after the other graphs, until :meth:`spread`.
    """

    _latest: ClassVar[Latest["Graphs"]] = Latest()
    _used_ids: Tensor | None = None

    def __init__(self, batch: Tensor, batch_size: int, merge: bool = True) -> None:
        self.batch = batch.clone()  # The caller may change theirs.
        used_ids, ranks = self.batch.unique(return_inverse=True)
        owners, count = self.batch, batch_size
        if merge and batch_size > len(used_ids) + 1:
            self._used_ids, owners, count = used_ids, ranks, len(used_ids) + 1
        self.sizes = torch.bincount(owners, minlength=count)
        sorted_sizes, packed_graphs = self.sizes.sort(stable=True)
        graph_rows = packed_graphs.argsort()
        packed_nodes = graph_rows[owners].argsort(stable=True)
        self.layout = Layout(sorted_sizes, merged=batch_size - count)
        self.node_rows = packed_nodes.argsort()
        self._to_packed = packed_graphs, packed_nodes
        self._from_packed = graph_rows, self.node_rows

    @property
    def batch_size(self) -> int:
        return self.layout.census.num_graphs

    @classmethod
    def shared(cls, batch: Tensor, batch_size: int) -> "Graphs":
        """Reuse the latest batch's tables if ``batch`` holds the same ids."""
        return cls._latest.get([batch], batch_size, lambda: cls(batch, batch_size))

    @classmethod
    def of_sizes(cls, sizes: Tensor) -> "Graphs":
        """Graphs whose nodes are numbered consecutively."""
        return cls.shared(torch.repeat_interleave(sizes), len(sizes))

    def pack(self, values: Tensor, order: int) -> Tensor:
        """From the caller's row order, which exists at orders 0 and 1, to the layout's."""
        return values.index_select(0, self._to_packed[order]) if order < 2 else values

    def unpack(self, values: Tensor, order: int) -> Tensor:
        """The inverse of :meth:`pack`."""
        return values.index_select(0, self._from_packed[order]) if order < 2 else values

    def spread(self, values: Tensor, order: int) -> Tensor:
        """From unpacked rows to the caller's, where each merged graph has its own."""
        if order or self._used_ids is None:
            return values
        empty = values[-1].expand(self.batch_size, *values.shape[1:])
        return empty.clone().index_copy_(0, self._used_ids, values[:-1])

    def unmerged(self) -> "Graphs":
        """For an input of order 0, in which graphs with no nodes hold different values."""
        return self if self._used_ids is None else Graphs(self.batch, self.batch_size, merge=False)

    def rows(self, index: Tensor) -> Tensor:
        """The unpacked rows of the ``[k, M]`` tuples of the caller's node ids."""
        if len(index) == 1:
            return index[0]
        return self.layout.locate(self.node_rows[index].unbind())

    def padded_index(self, order: int, slots: Tensor) -> tuple[Tensor, ...]:
        """Index a ``[B, n, ..., n]`` tensor by packed row, given each node's slot in it."""
        owners, slots = self.pack(self.batch, 1), self.pack(slots, 1)
        nodes = [self.layout.node(order, axis) for axis in range(order)]
        return owners[nodes[0]], *(slots[node] for node in nodes)


class Edges(TableOwner):
    """A checked ``[k, E]`` index and its graphs. Except in hypergraphs, k is 2."""

    def __init__(self, index: Tensor, graphs: Graphs) -> None:
        super().__init__()
        self.index, self.graphs = index.clone(), graphs

    @table
    def rows(self) -> Tensor:
        """Each edge's row at order k."""
        return self.graphs.rows(self.index)
