"""The container that the layers read and write."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch_geometric.typing import Adj

from pyg_univgnn.algebra.cost import Cost
from pyg_univgnn.algebra.limits import check_cost
from pyg_univgnn.algebra.options import check_count
from pyg_univgnn.algebra.pricing import Pricer
from pyg_univgnn.packed import arguments, hyperedges
from pyg_univgnn.packed.graphs import Graphs
from pyg_univgnn.packed.precision import widen
from pyg_univgnn.packed.pyg_arguments import SparseBatch, check_incidences, check_pyg, check_set
from pyg_univgnn.packed.tables import uncompiled


@dataclass(frozen=True, eq=False)
class GraphTensor:
    """A batch of dense order-k tensors, one for each graph, with channels last and no padding.

    Build one with a ``from_*`` method.

    Attributes:
        order: The number k of node axes.
        values: ``[sum of n^k, C]``. Rows are the graphs at order 0, and the caller's nodes in the
            caller's order at order 1. Above that their order is private.

    >>> path = GraphTensor.from_pyg(None, torch.tensor([[0, 1], [1, 2]]))
    >>> path.to_list()[0].squeeze(-1)
    tensor([[0., 1., 0.],
            [0., 0., 1.],
            [0., 0., 0.]])
    """

    order: int
    values: Tensor
    _graphs: Graphs

    @property
    def sizes(self) -> Tensor:
        """The number of nodes in each graph, ``[B]``."""
        # A copy, because other tensors of the same batch share the original.
        return self._graphs.spread(self._graphs.sizes.clone(), 0)

    @property
    def batch(self) -> Tensor:
        """Each node's graph, ``[N]``."""
        return self._graphs.batch.clone()

    @classmethod
    @uncompiled
    def from_pyg(
        cls,
        x: Tensor | None,
        edge_index: Adj,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        batch_size: int | None = None,
        *,
        edge_weight: Tensor | None = None,
        num_nodes: int | None = None,
    ) -> "GraphTensor":
        """The order-2 tensor whose entry (i, j) is the edge i -> j. Parallel edges add.

        The channels are ``edge_weight`` (1 by default), then ``edge_attr``, then ``x`` on the
        diagonal.
        """
        inputs = check_pyg(
            cls, x, edge_index, edge_weight, edge_attr, batch, batch_size, num_nodes=num_nodes
        )
        _check_dense_size(inputs)
        return densify(inputs)

    @classmethod
    @uncompiled
    def from_set(
        cls, x: Tensor, batch: Tensor | None = None, batch_size: int | None = None
    ) -> "GraphTensor":
        """The order-1 tensor with one element for each row of ``x``."""
        return cls(1, *check_set(cls, x, batch, batch_size))

    @classmethod
    @uncompiled
    def from_hyperedges(
        cls,
        x: Tensor | None,
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        batch_size: int | None = None,
        *,
        edge_weight: Tensor | None = None,
        num_nodes: int | None = None,
    ) -> "GraphTensor":
        """The symmetric order-k tensor of the hyperedges in the columns of ``edge_index [k, M]``.

        List a hyperedge once: it fills the entries of all k! orders of its nodes, and repeats add.
        The channels are those of :meth:`from_pyg`. For ordered tuples, use :meth:`from_sparse`.
        """
        hyperedges.check_distinct(arguments.check_index("edge_index", edge_index, None))
        given = x, edge_index, edge_weight, edge_attr, batch, batch_size
        inputs = check_pyg(cls, *given, num_nodes=num_nodes, hyperedges=True)
        _check_dense_size(inputs)
        return densify(hyperedges.in_every_order(inputs))

    @classmethod
    @uncompiled
    def from_incidence(
        cls,
        x: Tensor | None,
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        batch_size: int | None = None,
        *,
        order: int,
        edge_weight: Tensor | None = None,
        num_nodes: int | None = None,
    ) -> "GraphTensor":
        """:meth:`from_hyperedges` for an incidence list, in a ``Data`` or a ``HyperGraphData``.

        Each column of ``edge_index`` is a node and the id of a hyperedge that holds it. Every
        hyperedge must have ``order`` nodes, and has one row of ``edge_attr`` and ``edge_weight``.
        """
        given = x, edge_index, batch, batch_size, num_nodes
        incidences, graphs, num_nodes = check_incidences(cls, *given)
        index = hyperedges.group_incidences(incidences, graphs, check_count("order", order, 1))
        return cls.from_hyperedges(
            x, index, edge_attr, batch, batch_size, edge_weight=edge_weight, num_nodes=num_nodes
        )

    @classmethod
    @uncompiled
    def from_sparse(
        cls,
        index: Tensor,
        values: Tensor,
        batch: Tensor | None = None,
        batch_size: int | None = None,
        *,
        num_nodes: int | None = None,
    ) -> "GraphTensor":
        """The order-k tensor with ``values [M, C]`` at the node ids ``index [k, M]``.

        Other entries are zero, and repeated tuples add.
        """
        index = arguments.check_index("index", index, None)
        values = arguments.check_features("values", values, index.size(1), "column of index")
        values = arguments.as_floating(values)
        graphs = arguments.check_graphs("index", index, batch, batch_size, num_nodes)
        _check_size(graphs, len(index), values.size(1), values, joined=False)
        return _scatter(graphs, len(index), graphs.rows(index), values)

    @classmethod
    @uncompiled
    def from_list(
        cls,
        tensors: Sequence[Tensor],
        sizes: Sequence[int] | Tensor | None = None,
        *,
        batch: Tensor | None = None,
    ) -> "GraphTensor":
        """From one ``[n, ..., n, C]`` tensor for each graph. Order 0 needs ``sizes``.

        ``batch`` is as in :meth:`from_padded`.
        """
        order, sizes = arguments.check_dense_list(tensors, sizes)
        graphs = arguments.check_numbered(sizes, batch)
        if order == 0:
            return cls(0, torch.stack(list(map(arguments.as_floating, tensors))), graphs)
        rows = (tensors[place].flatten(end_dim=-2) for place in sizes.argsort(stable=True).tolist())
        return cls._from_packed(order, torch.cat(list(map(arguments.as_floating, rows))), graphs)

    @classmethod
    @uncompiled
    def from_padded(cls, dense: Tensor, mask: Tensor, batch: Tensor | None = None) -> "GraphTensor":
        """From ``dense [B, n, ..., n, C]``, keeping the nodes where ``mask [B, n]`` is true.

        The nodes are numbered graph by graph, or as in ``batch``: the i-th node that it puts in a
        graph is the i-th one kept there.
        """
        order = arguments.check_padded(dense, mask)
        graphs = arguments.check_numbered(mask.sum(1), batch)
        if order == 0:
            return cls(0, arguments.as_floating(dense).clone(), graphs)
        places = graphs.batch.argsort(stable=True).argsort()  # The mask lists graph by graph.
        index = graphs.padded_index(order, slots=mask.nonzero()[places, 1])
        return cls._from_packed(order, arguments.as_floating(dense[index]), graphs)

    @uncompiled
    def to_list(self) -> list[Tensor]:
        """One ``[n, ..., n, C]`` tensor for each graph, with its nodes in the caller's order.

        ``from_list(t.to_list(), t.sizes, batch=t.batch)`` is ``t`` again.
        """
        if self.order == 0:
            return list(self.values.clone())
        graphs = self._graphs
        blocks = graphs.layout.blocks(self._packed().contiguous(), self.order)
        tensors = [tensor for block in blocks for tensor in block]
        places = graphs.spread(graphs.unpack(graphs.layout.rows(0), 0), 0)
        return [tensors[place] for place in places.tolist()]

    @uncompiled
    def to_padded(self) -> tuple[Tensor, Tensor]:
        """``dense [B, n, ..., n, C]``, padded with zeros, and its ``mask [B, n]``.

        These do not show how the nodes of different graphs interleave. To keep the numbering of an
        unsorted ``batch``, go back with ``from_padded(dense, mask, t.batch)``.
        """
        graphs = self._graphs
        census = graphs.layout.census
        largest, pricer = census.largest, Pricer(census, self.values.element_size())
        entries = census.num_graphs * largest**self.order * self.values.size(1)
        cost = Cost(pricer.bytes(entries) + census.num_graphs * largest, entries)
        cost += pricer.cost(pricer.layout(self.order))
        check_cost(cost, f"a padded tensor of order {self.order}", census, "use to_list()")
        mask = torch.arange(largest, device=self.values.device) < self.sizes.unsqueeze(1)
        if self.order == 0:
            return self.values.clone(), mask
        dense = self.values.new_zeros(len(mask), *[largest] * self.order, self.values.size(1))
        slots = graphs.unpack(graphs.layout.position(1), 1)
        return dense.index_put_(graphs.padded_index(self.order, slots), self._packed()), mask

    @uncompiled
    def at(self, index: Tensor) -> Tensor:
        """The entries ``[M, C]`` at the node ids ``index [k, M]``."""
        if self.order == 0:
            raise ValueError("a tensor of order 0 has no nodes to index; read its values")
        index = arguments.check_index("index", index, self.order)
        arguments.check_within_graphs("index", index, self._graphs)
        return self.values.index_select(0, self._graphs.rows(index))

    def with_values(self, values: Tensor) -> "GraphTensor":
        """The same graphs with new features, as in ``t.with_values(mlp(t.values))``."""
        values = arguments.check_features("values", values, len(self.values), "entry")
        return GraphTensor(self.order, arguments.as_floating(values), self._graphs)

    @uncompiled
    def to(self, target: torch.device | torch.dtype | str | int) -> "GraphTensor":
        """The same tensor on another device, or with another floating-point dtype."""
        values, graphs = self.values.to(target), self._graphs
        if not values.is_floating_point():
            raise TypeError(
                f"target is {values.dtype}, expected a device or a floating-point dtype"
            )
        if values.device != graphs.batch.device:
            graphs = Graphs.shared(graphs.batch.to(values.device), graphs.batch_size)
        return GraphTensor(self.order, values, graphs)

    def __repr__(self) -> str:
        return (
            f"GraphTensor(order={self.order}, graphs={self._graphs.batch_size}, "
            f"nodes={len(self._graphs.batch)}, channels={self.values.size(1)})"
        )

    def _packed(self) -> Tensor:
        return self._graphs.pack(self.values, self.order)

    @classmethod
    def _from_packed(cls, order: int, packed: Tensor, graphs: Graphs) -> "GraphTensor":
        return cls(order, graphs.spread(graphs.unpack(packed, order), order), graphs)


def densify_edges(inputs: SparseBatch) -> GraphTensor:
    """The tensor of ``edge_weight`` and ``edge_attr``."""
    edges = inputs.edges
    return _scatter(edges.graphs, len(edges.index), edges.rows(), inputs.edge_features())


def densify(inputs: SparseBatch) -> GraphTensor:
    """The tensor of the edges, followed by ``x`` on the diagonal."""
    graphs, edges = inputs.graphs, densify_edges(inputs)
    diagonal = graphs.layout.select(1, (0,) * edges.order)
    nodes = _scatter(graphs, edges.order, diagonal, graphs.pack(inputs.x, 1)).values
    return edges.with_values(torch.cat([edges.values, graphs.unpack(nodes, edges.order)], dim=1))


def _check_dense_size(inputs: SparseBatch) -> None:
    channels = 1 + inputs.edge_attr.size(1) + inputs.x.size(1)
    _check_size(inputs.graphs, len(inputs.edges.index), channels, inputs.x, joined=True)


def _check_size(graphs: Graphs, order: int, channels: int, like: Tensor, joined: bool) -> None:
    census = graphs.layout.census
    pricer = Pricer(census, like.element_size())
    cost = pricer.cost(pricer.tensor(order, channels, joined))
    check_cost(cost, f"a tensor of order {order} with {channels} channels", census)


def _scatter(graphs: Graphs, order: int, rows: Tensor, values: Tensor) -> GraphTensor:
    wide = widen(values)
    dense = wide.new_zeros(graphs.layout.num_rows(order), wide.size(1)).index_add_(0, rows, wide)
    return GraphTensor(order, dense.to(values.dtype), graphs)
