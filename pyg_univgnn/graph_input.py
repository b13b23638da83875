"""PyG's arguments after their checks, and the ways from them to tensors on nodes and pairs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch_geometric.typing import Adj

from pyg_univgnn import _pair_arguments
from pyg_univgnn._algebra.footprint import Footprint
from pyg_univgnn._algebra.options import check_count, check_max_degree
from pyg_univgnn._batch.arguments import check_features, check_same_support
from pyg_univgnn._batch.batch_scope import LEFT_OUT, BatchVector
from pyg_univgnn._batch.graphs import Edges
from pyg_univgnn._batch.precision import widen
from pyg_univgnn._batch.pyg_arguments import SparseBatch, check_pyg
from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tables import table
from pyg_univgnn._batch.tracing import is_traced, reading, traceable
from pyg_univgnn._ops.admission import Request, admit, admit_local
from pyg_univgnn._ops.scatter import admit_tensor, densify, localise, on_diagonal, scatter
from pyg_univgnn.tensor import GraphTensor


@dataclass(frozen=True, eq=False)
class GraphInput:
    """A batch as PyG gives it, checked once for all the parts of a model.

    It knows which pairs the model keeps: all those of each graph, or those within ``hops``. Its
    features are still sparse, so a part can mix their channels before it writes them to the pairs.

    Attributes:
        pair_attr: Features of the kept pairs, or None.
        pair_weight: One weight for each kept pair, or None.
        edge_label_index: The pairs ``[2, M]`` to score, or None.

    >>> graph = GraphInput.from_pyg(torch.randn(3, 4), torch.tensor([[0, 1], [1, 2]]))
    >>> graph.scatter(diagonal=graph.x)
    GraphTensor(order=2, graphs=1, nodes=3, channels=4)
    """

    _batch: SparseBatch
    pair_attr: GraphTensor | None = None
    pair_weight: GraphTensor | None = None
    edge_label_index: Tensor | None = None
    _is_admitted: bool = True
    """Whether a model's footprint has already passed the size limit for all that is built here."""
    _with_gaps: SparseBatch | None = None
    """The caller's own batch, if ``_batch`` has one graph in the place of many with no nodes."""

    @classmethod
    @traceable
    def from_pyg(
        cls,
        x: Tensor | None,
        edge_index: Adj,
        edge_attr: Tensor | None = None,
        batch: BatchVector = LEFT_OUT,
        batch_size: int | None = None,
        *,
        edge_weight: Tensor | None = None,
        hops: int | None = None,
        max_degree: int | None = None,
        pair_attr: GraphTensor | None = None,
        pair_weight: GraphTensor | None = None,
        edge_label_index: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> "GraphInput":
        """Check the arguments, which mean what they do in ``KroneckerGNN``.

        The features are cast to ``dtype``, by default the widest among them. Unlike in the model,
        ``max_degree`` is by default None, and no node is a hub.
        """
        hops = None if hops is None else check_count("hops", hops, 1)

        def check(*arguments: Any) -> SparseBatch:
            checked = check_pyg(cls, *arguments, dtype=dtype, dense=hops is None)
            if hops is not None:
                return localise(checked, hops, check_max_degree(max_degree), channels=1)
            checked = checked.confirmed()
            return checked.on(admit_tensor(checked.graphs, 2, 1, checked.x, joined=False))

        arguments = x, edge_index, edge_weight, edge_attr, batch, batch_size
        on_pairs = pair_attr, pair_weight, edge_label_index
        return replace(reading(cls._read)(check, hops, arguments, *on_pairs), _is_admitted=False)

    @property
    def x(self) -> Tensor:
        """``[N, in_channels]``. It has no columns if it was None, and may be sparse."""
        return self._batch.x

    @property
    def edge_index(self) -> Tensor:
        """``[2, E]``. The layers share it, so it must not be changed in place."""
        return self._batch.edges.index

    @property
    def is_weighted(self) -> bool:
        """Whether the edges came with weights."""
        return self._batch.is_weighted

    @property
    def edge_weight(self) -> Tensor:
        """``[E]``, all ones if it was None."""
        return self._batch.edge_weight

    @property
    def edge_features(self) -> Tensor:
        """``[E, 1 + edge_dim]``: ``edge_weight``, then ``edge_attr``."""
        return self._batch.edge_features()

    @property
    def hops(self) -> int | None:
        """How far the kept pairs reach, or None if all are kept."""
        return None if self._batch.support is None else self._batch.support.hops

    def on_nodes(self, values: Tensor) -> GraphTensor:
        """Return ``values [N, C]`` as a tensor of order 1, which broadcasts to the kept pairs."""
        values = check_features("values", values, self.x.size(0), "node")
        return GraphTensor(1, values, self._batch.graphs, self._batch.support)

    def on_pairs(self, pairs: GraphTensor) -> GraphTensor:
        """Return the entries of a dense or local tensor at the kept pairs."""
        _pair_arguments.check_on_graphs("pairs", pairs, self._batch)
        support = self._batch.support
        return self._pairs(pairs.to_dense().values if support is None else pairs._at(support.index))

    def at_edges(self, pairs: GraphTensor) -> Tensor:
        """Return the entries ``[E, C]`` that a tensor on the kept pairs has at the edges."""
        return self._values_of(pairs).index_select(0, self._batch.edge_rows())

    def scatter(
        self,
        *,
        diagonal: Tensor | None = None,
        edges: Tensor | None = None,
        reverse: Tensor | None = None,
        onto: GraphTensor | None = None,
    ) -> GraphTensor:
        """Return the tensor on the kept pairs in which the given rows add up.

        Args:
            diagonal: ``[N, C]``. Node i goes to the pair (i, i).
            edges: ``[E, C]``. The edge from i to j goes to (i, j).
            reverse: ``[E, C]``. It goes to (j, i).
            onto: A tensor to start from, in place of zeros. It may be overwritten.
        """
        batch = self._batch
        parts = [] if diagonal is None else [on_diagonal(batch, diagonal)]
        parts += [] if edges is None else [(batch.edge_rows(), edges)]
        parts += [] if reverse is None else [(batch.reverse_rows(), reverse)]
        if not parts:
            raise TypeError("there is nothing to scatter; pass diagonal, edges or reverse")
        rows, values = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
        if onto is None:
            self._admit(values.size(1))
            return self._pairs(scatter(batch.num_rows(), rows, values))
        # Under vmap, the edges may be batched where the tensor that takes them is not.
        add = Tensor.index_add if is_traced() else Tensor.index_add_
        total = widen(self._values_of(onto))
        return self._pairs(add(total, 0, rows, values.to(total.dtype)).to(onto.dtype))

    def to_tensor(self) -> GraphTensor:
        """Return what ``GraphTensor.from_pyg`` gives for the same arguments."""
        self._admit(2 * (1 + self._batch.edge_attr.size(1) + self.x.size(1)))
        return self._pairs(densify(self._batch))

    def with_hops(self, hops: int) -> "GraphInput":
        """Return the same nodes and edges with the pairs within other ``hops``, and equal hubs."""
        support, hops = self._batch.support, check_count("hops", hops, 1)
        max_degree = None if support is None else support.max_degree
        batch = reading(localise)(self._batch, hops, max_degree, channels=1)
        return GraphInput(batch, _is_admitted=self._is_admitted)

    def gcn_matrix(self) -> GraphTensor:
        """Return the matrix whose entry (i, j) weighs what j sends to i in ``GCNConv``."""
        batch = self._batch
        if batch.is_weighted:
            return self._pairs(_gcn_entries(self))
        # The caller gets a copy of what is cached, here and below, since they may overwrite it.
        entries = _unweighted_gcn_entries(batch.edges, batch.support, batch.x.dtype)
        return self._pairs(entries.clone())

    def one_hot_hops(self) -> GraphTensor:
        """Return the hops between the nodes of each local pair, in ``hops + 1`` channels."""
        batch, support = self._batch, self._local_pairs()
        return self._pairs(_one_hot_hops(batch.edges, support, support.hops, batch.x.dtype).clone())

    def row_lengths(self) -> Tensor:
        """Return, as ``[N]``, how many local pairs begin with each node."""
        return self._local_pairs().lengths.clone()

    @classmethod
    def _read(
        cls,
        check: Callable[..., SparseBatch],
        hops: int | None,
        arguments: tuple[Any, ...],
        pair_attr: GraphTensor | None,
        pair_weight: GraphTensor | None,
        queries: Tensor | None,
    ) -> "GraphInput":
        """Return the input of one call. ``check`` takes the six ``arguments`` of PyG's ``GIN``."""
        arguments = _pair_arguments.complete(pair_attr, hops, *arguments)
        if pair_weight is not None:
            _pair_arguments.check_weight(pair_weight)
        batch = check(*arguments)
        if queries is not None:
            batch, queries = _pair_arguments.check_queries(queries, batch, check, arguments)
        graph = cls(batch, edge_label_index=queries)
        for name, pairs in ("pair_attr", pair_attr), ("pair_weight", pair_weight):
            if pairs is not None:
                _pair_arguments.check_fits(name, pairs, batch)
                kept: dict[str, Any] = {name: graph.on_pairs(pairs).to(batch.x.dtype)}
                graph = replace(graph, **kept)
        return graph

    def _without_gaps(self) -> "GraphInput":
        """Return the input with one graph for all those that have no nodes, and equal outputs.

        Gaps in the ids of ``batch`` can make millions of them, and a head would run on each.
        """
        if self._batch.graphs.merged is None:
            return self
        compact = GraphInput(self._batch.on(self._batch.graphs.compact()))
        on_pairs = self.pair_attr, self.pair_weight
        attr, weight = (None if t is None else compact._pairs(t.values) for t in on_pairs)
        return GraphInput(compact._batch, attr, weight, self.edge_label_index, True, self._batch)

    def _pairs(self, values: Tensor) -> GraphTensor:
        return GraphTensor(2, values, self._batch.graphs, self._batch.support)

    def _values_of(self, pairs: GraphTensor) -> Tensor:
        """Return the values of a tensor that must be on the kept pairs."""
        _pair_arguments.check_on_graphs("pairs", pairs, self._batch)
        check_same_support(self._batch.support, pairs._support)
        return pairs.values

    def _admit(self, channels: int) -> None:
        """Refuse a tensor of so many channels on the kept pairs, if it is past the size limit."""
        if not self._is_admitted:
            batch = self._batch
            request = Request(Footprint(2, held=channels), batch.x.dtype.itemsize)
            if batch.support is None:
                admit(request, "a tensor on the pairs", batch.graphs)
            else:
                admit_local(request, "a tensor on the pairs", batch.graphs, batch.support)

    def _local_pairs(self) -> Support:
        if self._batch.support is None:
            raise ValueError("the input keeps all pairs, expected local ones; pass hops=")
        return self._batch.support


def _gcn_entries(graph: GraphInput) -> Tensor:
    """Return the values of ``gcn_matrix``. A degree may be negative, so its size is taken."""
    (sources, targets), weight = graph._batch.edges.index, widen(graph.edge_weight)
    degrees = weight.new_zeros(graph.x.size(0)).index_add(0, targets, weight)
    scales = (1 + degrees.abs()).rsqrt()
    edges = weight * scales.index_select(0, sources) * scales.index_select(0, targets)
    return graph.scatter(diagonal=scales.square().unsqueeze(1), reverse=edges.unsqueeze(1)).values


@table
def _unweighted_gcn_entries(edges: Edges, support: Support | None, dtype: torch.dtype) -> Tensor:
    """Without weights, the matrix depends on the edges alone, so all layers share it."""
    ones = edges.index.new_ones(edges.index.size(1), dtype=dtype)
    x = ones.new_empty(edges.graphs.num_rows(1), 0)
    return _gcn_entries(GraphInput(SparseBatch(edges, x, ones, ones, torch.Size(), support)))


@table
def _one_hot_hops(edges: Edges, support: Support, hops: int, dtype: torch.dtype) -> Tensor:
    """``hops`` is in the cache's key, since other hops may give an equal support."""
    zeros = support.pairs.new_zeros(support.num_rows(2), hops + 1, dtype=dtype)
    return zeros.scatter_(1, support.distance.unsqueeze(1), 1)
