"""The caller's numbering of nodes and graphs, and its translation to packed rows."""

import operator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from pyg_univgnn.algebra.cost import Census
from pyg_univgnn.data.layout import Layout
from pyg_univgnn.data.packing import Packing, extent
from pyg_univgnn.data.tables import Latest, TableOwner, table
from pyg_univgnn.data.tracing import is_traced


class Numbering(NamedTuple):
    key: Tensor
    """The graphs' sizes, ascending, on the host."""
    batch: Tensor
    pairs: Tensor
    """No entries, but a row for each pair of nodes: see :class:`Packing`."""
    packed_graphs: Tensor
    packed_nodes: Tensor
    graph_rows: Tensor
    node_rows: Tensor


class Graphs(Packing):
    """The graphs of a batch.

    Those with no nodes all have the same output, and gaps in the ids can make millions of them. So
    one may stand for them all, after the others. ``merged`` then holds the ids of the others,
    and the number of all graphs.
    """

    _latest: ClassVar[Latest["Graphs"]] = Latest()

    def __init__(self, numbering: Numbering, merged: tuple[Tensor, int] | None = None) -> None:
        super().__init__(numbering.key, numbering.batch.device, numbering.batch, numbering.pairs)
        self.numbering, self.batch, self.merged = numbering, numbering.batch, merged

    @classmethod
    def number(cls, batch: Tensor, batch_size: int) -> "Graphs":
        """From each node's graph id, already checked."""
        used, owners = batch.unique(return_inverse=True)
        if batch_size <= len(used) + 1:
            return cls(_number(batch, batch, batch_size))
        return cls(_number(batch, owners, len(used) + 1), (used, batch_size))

    @classmethod
    def shared(cls, batch: Tensor, batch_size: int) -> "Graphs":
        """Reuse the latest batch's tables if ``batch`` holds the same ids."""
        return cls._latest.get([batch], batch_size, lambda: cls.number(batch, batch_size))

    @property
    def batch_size(self) -> int:
        return self.key.size(0) if self.merged is None else self.merged[1]

    @property
    def census(self) -> Census:
        return Census(self.layout.groups, merged=self.batch_size - len(self.key))

    def sizes(self) -> Tensor:
        """The nodes in each of the caller's graphs."""
        return self.spread(self.unpack(self.graph_size(0), 0), 0)

    def pack(self, values: Tensor, order: int) -> Tensor:
        """From the caller's row order, which exists at orders 0 and 1, to the layout's."""
        index = self.numbering.packed_nodes if order else self.numbering.packed_graphs
        return values.index_select(0, index) if order < 2 else values

    def unpack(self, values: Tensor, order: int) -> Tensor:
        """The inverse of :meth:`pack`."""
        index = self.numbering.node_rows if order else self.numbering.graph_rows
        return values.index_select(0, index) if order < 2 else values

    def spread(self, values: Tensor, order: int) -> Tensor:
        """From unpacked rows to the caller's, where each merged graph has its own."""
        if order or self.merged is None:
            return values
        empty = values[-1].expand(self.batch_size, *values.shape[1:])
        return empty.index_copy(0, self.merged[0], values[:-1])

    def compact(self) -> "Graphs":
        """With ids that leave no gaps, so that :meth:`spread` can wait for the last layer."""
        if self.merged is None:
            return self
        batch = torch.searchsorted(self.merged[0], self.batch)
        return Graphs(Numbering(self.key, batch, *self.numbering[2:]))

    def unmerged(self) -> "Graphs":
        """For an input of order 0, in which graphs with no nodes hold different values."""
        if self.merged is None:
            return self
        return Graphs(_number(self.batch, self.batch, self.batch_size))

    def rows(self, index: Tensor) -> Tensor:
        """The unpacked rows of the ``[k, M]`` tuples of the caller's node ids."""
        return index[0] if index.size(0) == 1 else self.locate(self.numbering.node_rows[index])

    def padded_index(self, order: int, slots: Tensor) -> tuple[Tensor, ...]:
        """Index a ``[B, n, ..., n]`` tensor by packed row, given each node's slot in it."""
        owners, slots = self.pack(self.batch, 1), self.pack(slots, 1)
        nodes = [self.select(order, (axis,)) for axis in range(order)]
        return owners[nodes[0]], *(slots[node] for node in nodes)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Graphs) or self.batch_size != other.batch_size:
            return False
        same_device = self.device == other.device
        return self.batch is other.batch or (same_device and self.batch.equal(other.batch))

    def __hash__(self) -> int:
        return len(self.batch)

    def __getstate__(self) -> dict[str, Any]:
        return {"batch": self.batch, "batch_size": self.batch_size}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Up to version 0.4, the state had ``sizes`` and all the tables."""
        batch_size = state["batch_size"] if "batch_size" in state else len(state["sizes"])
        if not state["batch"].is_meta:  # With map_location="meta", there are no ids to read.
            vars(self).update(vars(Graphs.number(state["batch"], batch_size)))


class Edges(TableOwner):
    """A checked ``[k, E]`` index and its graphs. Except in hypergraphs, k is 2."""

    def __init__(self, index: Tensor, graphs: Graphs) -> None:
        super().__init__()
        self.index, self.graphs = index, graphs

    @property
    def order(self) -> int:
        return operator.index(self.index.size(0))  # Not a symbol, when traced.

    @table
    def rows(self) -> Tensor:
        """Each edge's row at order k."""
        return self.graphs.rows(self.index)

    @table
    def key(self) -> Tensor:
        """The index in packed nodes, on the host."""
        return self.graphs.numbering.node_rows[self.index].cpu()


@torch.inference_mode(False)
def _number(batch: Tensor, owners: Tensor, count: int) -> Numbering:
    sizes, packed_graphs = torch.bincount(owners, minlength=count).sort(stable=True)
    graph_rows, key = packed_graphs.argsort(), sizes.cpu()
    packed_nodes = graph_rows[owners].argsort(stable=True)
    rows = packed_graphs, packed_nodes, graph_rows, packed_nodes.argsort()
    # The caller may change their batch.
    numbering = Numbering(key, batch.clone(), extent(key, 2), *rows)
    if not is_traced():
        Layout.attach(key, batch.device)
        for each in numbering:  # Or a compiler would tie its length to any size that is equal now.
            torch._dynamo.maybe_mark_dynamic(each, 0)
    return numbering
