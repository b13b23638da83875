"""The caller's numbering of nodes and graphs, and its translation to packed rows."""

from typing import ClassVar

import torch
from torch import Tensor

from pyg_univgnn.packed.layout import Layout
from pyg_univgnn.packed.tables import Latest, TableOwner, table


class Graphs:
    """The graphs of a batch, given as each node's graph id. The ids must already be checked."""

    _latest: ClassVar[Latest["Graphs"]] = Latest()

    def __init__(self, batch: Tensor, batch_size: int) -> None:
        self.batch = batch.clone()  # The caller may change theirs.
        self.sizes = torch.bincount(self.batch, minlength=batch_size)
        sorted_sizes, packed_graphs = self.sizes.sort(stable=True)
        graph_rows = packed_graphs.argsort()
        packed_nodes = graph_rows[self.batch].argsort(stable=True)
        self.layout = Layout(sorted_sizes)
        self.node_rows = packed_nodes.argsort()
        self._to_packed = packed_graphs, packed_nodes
        self._from_packed = graph_rows, self.node_rows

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

    def rows(self, index: Tensor) -> Tensor:
        """The unpacked rows of the ``[k, M]`` tuples of the caller's node ids."""
        if len(index) == 1:
            return index[0]
        return self.layout.locate(self.node_rows[index].unbind())

    def padded_index(self, order: int, slots: Tensor) -> tuple[Tensor, ...]:
        """Index a ``[B, n, ..., n]`` tensor by packed row, given each node's slot in it."""
        slots = self.pack(slots, 1)
        nodes = (self.layout.node(order, axis) for axis in range(order))
        return self._to_packed[0][self.layout.graph(order)], *(slots[node] for node in nodes)


class Edges(TableOwner):
    """A checked ``[k, E]`` index and its graphs. Except in hypergraphs, k is 2."""

    def __init__(self, index: Tensor, graphs: Graphs) -> None:
        super().__init__()
        self.index, self.graphs = index.clone(), graphs

    @table
    def rows(self) -> Tensor:
        """Each edge's row at order k."""
        return self.graphs.rows(self.index)
