"""Translate between the caller's numbering of nodes and graphs, and packed rows.

Operators work on *packed* rows, in which graphs are sorted by size: see :class:`Layout`. The caller
sees nodes and graphs in their own order. From order 2 on, rows are always packed.
"""

import operator
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyg_univgnn._algebra.cost import Census
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._batch.packing import Packing, extent
from pyg_univgnn._batch.support import Support, Supports
from pyg_univgnn._batch.tables import (
    Mirror,
    Recent,
    TableOwner,
    check_unchanged,
    ids_of,
    mirror_of,
    same_ids,
    table,
)
from pyg_univgnn._batch.tracing import is_traced, register, uncompiled
from pyg_univgnn._batch.transfer import HOST, Ids, download, upload


class Numbering(NamedTuple):
    """All the tensors of :class:`Graphs`, as operators pass them."""

    key: Tensor  # [graphs], on the host: the graphs' sizes, ascending
    batch: Tensor  # [nodes]: the caller's graph id of each of the caller's nodes
    pairs: Tensor  # [pairs, 0]: only its length counts, as in Packing
    packed_graphs: Tensor  # [graphs]: the caller's graph in each packed row
    packed_nodes: Tensor  # [nodes]: the caller's node in each packed row
    graph_rows: Tensor  # [graphs]: the packed row of each of the caller's graphs
    node_rows: Tensor  # [nodes]: the packed row of each of the caller's nodes


class Graphs(Packing):
    """The graphs of a batch.

    Graphs with no nodes all have the same output, and gaps in the ids can make millions of them. So
    they may be *merged* into one, which comes last. ``merged`` then holds the ids of the graphs
    that have nodes, and the number of all graphs.

    ``is_assumed`` says that the nodes are one graph only because the caller left ``batch`` out.
    ``edges`` are then the edges that could show otherwise, if any are still to be checked.
    """

    _recent: ClassVar[Recent["Graphs"]] = Recent()

    def __init__(
        self,
        numbering: Numbering,
        merged: tuple[Tensor, int] | None = None,
        is_assumed: bool = False,
        edges: "Edges | None" = None,
    ) -> None:
        super().__init__(numbering.key, numbering.batch.device, numbering.batch, numbering.pairs)
        self.numbering, self.batch, self.merged = numbering, numbering.batch, merged
        self.is_assumed, self.edges = is_assumed, edges

    @classmethod
    @torch.inference_mode(False)
    def number(
        cls, batch: Mirror, batch_size: int, device: torch.device, merge: bool = True
    ) -> "Graphs":
        """Return new graphs from each node's graph id, which is already checked."""
        prepared = batch.found.get(("graphs", batch_size)) if merge else None
        used, sizes, *orders = prepared or sort_graphs(batch.ids, batch_size, merge)
        key, tables = upload(sizes, HOST), [upload(ids, device) for ids in orders]
        numbering = Numbering(key, batch.to(device), extent(key, 2), *tables)
        if not is_traced():
            Layout.attach(key)
            for tensor in numbering:  # A compiler would tie its length to any size that is equal.
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return cls(numbering, None if used is None else (upload(used, device), batch_size))

    @classmethod
    def of(
        cls, batch: Mirror, batch_size: int, device: torch.device, owner: Tensor | None = None
    ) -> "Graphs":
        """Return the graphs of a recent equal batch, or new ones, cached while ``owner`` lives."""
        options = batch_size, device
        return cls._recent.get([batch.ids], options, lambda: cls.number(batch, *options), owner)

    @classmethod
    @uncompiled
    def shared(cls, batch: Tensor, batch_size: int) -> "Graphs":
        """Return :meth:`of` for the caller's tensor, which is already checked."""
        graphs = cls.of(mirror_of(batch), batch_size, batch.device, batch)
        check_unchanged(batch, graphs.batch)
        return graphs

    @uncompiled
    def to(self, device: torch.device) -> "Graphs":
        moved = Graphs.of(mirror_of(self.batch), self.batch_size, device)
        return moved.marked(self.is_assumed, self.edges)

    def marked(self, is_assumed: bool, edges: "Edges | None" = None) -> "Graphs":
        """Return the graphs with this mark, on a copy: calls with a ``batch`` share ``self``."""
        return Graphs(self.numbering, self.merged, True, edges) if is_assumed else self

    @property
    def batch_size(self) -> int:
        return self.key.size(0) if self.merged is None else self.merged[1]

    @property
    def census(self) -> Census:
        return Census(self.layout.groups, merged=self.batch_size - len(self.key))

    def sizes(self) -> Tensor:
        """Return the number of nodes in each of the caller's graphs."""
        return self.spread(self.unpack(self.graph_size(0), 0), 0)

    def pack(self, values: Tensor, order: int) -> Tensor:
        """Return the rows of ``values`` in packed order."""
        index = self.numbering.packed_nodes if order else self.numbering.packed_graphs
        return values.index_select(0, index) if order < 2 else values

    def unpack(self, values: Tensor, order: int) -> Tensor:
        """Return packed rows in the caller's order. Merged graphs still share one row."""
        index = self.numbering.node_rows if order else self.numbering.graph_rows
        return values.index_select(0, index) if order < 2 else values

    def spread(self, values: Tensor, order: int) -> Tensor:
        """Return unpacked rows with a row for each of the merged graphs."""
        if order or self.merged is None:
            return values
        empty = values[-1].expand(self.batch_size, *values.shape[1:])
        return empty.index_copy(0, self.merged[0], values[:-1])

    def compact(self) -> "Graphs":
        """Return the graphs renumbered without gaps, so that only the last layer need spread."""
        if self.merged is None:
            return self
        batch = torch.searchsorted(self.merged[0], self.batch)
        return Graphs(Numbering(self.key, batch, *self.numbering[2:]))

    def unmerged(self) -> "Graphs":
        """Return the graphs with none merged: in an input of order 0, empty graphs may differ."""
        if self.merged is None:
            return self
        if is_traced():
            return Graphs(Numbering(*_number(self.batch, self.batch_size)))
        return Graphs.number(mirror_of(self.batch), self.batch_size, self.device, merge=False)

    def rows(self, index: Tensor) -> Tensor:
        """Return the unpacked row of each tuple of the caller's node ids in ``index [k, M]``."""
        if index.size(0) == 1:
            return index[0]
        nodes = self.numbering.node_rows.index_select(0, index.flatten())
        return self.locate(nodes.view(index.shape))

    def padded_index(self, order: int, slots: Tensor) -> tuple[Tensor, ...]:
        """Return each packed row's place in a ``[B, n, ..., n]`` tensor, from each node's slot."""
        graph_ids, slots = self.pack(self.batch, 1), self.pack(slots, 1)
        nodes = [self.select(order, (axis,)) for axis in range(order)]
        return graph_ids[nodes[0]], *(slots[node] for node in nodes)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Graphs) or self.batch_size != other.batch_size:
            return False
        if self.batch is other.batch:
            return True
        return self.device == other.device and same_ids(ids_of(self.batch), ids_of(other.batch))

    def __hash__(self) -> int:
        return len(self.batch)

    def __getstate__(self) -> dict[str, Any]:
        assumed = self.is_assumed, None if self.edges is None else self.edges.index
        return {"batch": self.batch, "batch_size": self.batch_size, "assumed": assumed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        batch, (is_assumed, index) = state["batch"], state["assumed"]
        if not batch.is_meta:  # With map_location="meta", there are no ids to read.
            graphs = Graphs.number(mirror_of(batch), state["batch_size"], batch.device)
            edges = None if index is None else Edges(index, graphs)
            vars(self).update(vars(graphs.marked(is_assumed, edges)))


class Edges(TableOwner):
    """A checked ``[k, E]`` index and its graphs. Except in hypergraphs, k is 2.

    ``supports`` holds the local pairs that have been found, by their hops and ``max_degree``.
    """

    def __init__(self, index: Tensor, graphs: Graphs, supports: Supports | None = None) -> None:
        super().__init__()
        self.index, self.graphs = index, graphs
        self.supports = Supports() if supports is None else supports

    @property
    def order(self) -> int:
        return operator.index(self.index.size(0))  # Not a symbol, when traced.

    @table
    def rows(self, support: Support | None) -> Tensor:
        """Return each edge's row among these local pairs, or else in a dense tensor of order k."""
        if support is None:
            return self.graphs.rows(self.index)
        return torch.searchsorted(support.keys(support.index), support.keys(self.index))

    @table
    def reverse_rows(self, support: Support | None) -> Tensor:
        if support is None:
            return self.graphs.rows(self.index.flip(0))
        return support.transposed.index_select(0, self.rows(support))

    @table
    def key(self) -> Tensor:
        """Return the index in packed node ids, on the host. Operators find their walks by it."""
        if is_traced():
            return self.graphs.numbering.node_rows[self.index].cpu()
        node_rows = sort_graphs(ids_of(self.graphs.batch), self.graphs.batch_size)[-1]
        return upload(node_rows[ids_of(self.index)], HOST)


def sort_graphs(batch: Ids, batch_size: int, merge: bool = True) -> tuple[Any, ...]:
    """Return the ids for ``Graphs.merged`` or None, the key, and a Numbering's last four fields."""
    if batch_size == 1:  # This is the case of every convolution, which takes no batch.
        nodes, graphs = np.arange(len(batch)), np.arange(1)
        return None, np.array([len(batch)]), graphs, nodes, graphs.copy(), nodes.copy()
    sizes, used = np.bincount(batch, minlength=batch_size), None
    if merge and batch_size > np.count_nonzero(sizes) + 1:
        used = sizes.nonzero()[0]
        batch, sizes = used.searchsorted(batch), np.append(sizes[used], 0)
    packed_graphs = sizes.argsort(kind="stable")
    graph_rows = _inverse(packed_graphs)
    packed_nodes = graph_rows[batch].argsort(kind="stable")
    orders = packed_graphs, packed_nodes, graph_rows, _inverse(packed_nodes)
    return used, sizes[packed_graphs], *orders


def _inverse(permutation: Ids) -> Ids:
    inverse = np.empty_like(permutation)
    inverse[permutation] = np.arange(len(permutation))
    return inverse


def numbering_like(ids: Tensor, num_nodes: int, num_graphs: int | torch.SymInt) -> list[Tensor]:
    """Return the empty tensors of a :class:`Numbering` on the device of ``ids``, for a tracer."""
    on_host = (num_graphs,), (torch.library.get_ctx().new_dynamic_size(), 0)
    key, pairs = (torch.empty(shape, dtype=torch.long, device="cpu") for shape in on_host)
    lengths = num_nodes, num_graphs, num_nodes, num_graphs, num_nodes
    batch, *orders = (ids.new_empty(length, dtype=torch.long) for length in lengths)
    return [key, batch, pairs, *orders]


def _run(batch: Tensor, batch_size: int) -> list[Tensor]:
    graphs = Graphs.number(Mirror(download(batch), {}), batch_size, batch.device, merge=False)
    return [tensor.clone() for tensor in graphs.numbering]


_number = register(
    "number(Tensor batch, SymInt batch_size) -> Tensor[]",
    _run,
    lambda batch, batch_size: numbering_like(batch, batch.size(0), batch_size),
)
