"""The container that the layers read and write."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch_geometric.typing import Adj

from pyg_univgnn._algebra.cost import Cost
from pyg_univgnn._algebra.limits import check_cost
from pyg_univgnn._algebra.options import check_count
from pyg_univgnn._batch import arguments, hyperedges
from pyg_univgnn._batch.batch_scope import LEFT_OUT, BatchVector
from pyg_univgnn._batch.collated import confirm_one_graph
from pyg_univgnn._batch.graphs import Graphs
from pyg_univgnn._batch.memory import gauge_of
from pyg_univgnn._batch.pyg_arguments import check_incidences, check_pyg, check_set, read_tuples
from pyg_univgnn._batch.pytree import as_pytree
from pyg_univgnn._batch.reading import tuples_in
from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tracing import is_symbolic, reading, refuse_capture, traceable, uncompiled
from pyg_univgnn._ops import deferrable
from pyg_univgnn._ops.deferral import Deferred, Rows, read
from pyg_univgnn._ops.einsum import einsum_rows
from pyg_univgnn._ops.equations import parse
from pyg_univgnn._ops.scatter import admit_dense, admit_tensor, densify, localise, scatter
from pyg_univgnn._tensor import dispatch

Operator = Callable[["GraphTensor", Any], "GraphTensor"]


def _operator(function: Callable[[Any, Any], Any], reflected: bool = False) -> Operator:
    def method(self: "GraphTensor", other: Any) -> "GraphTensor":
        if not isinstance(other, GraphTensor | Tensor | Real | torch.SymInt | torch.SymFloat):
            return NotImplemented
        return _entrywise(function, (other, self) if reflected else (self, other), {})

    return method


def _on_values(name: str) -> Callable[..., "GraphTensor"]:
    def method(self: "GraphTensor", *args: Any, **kwargs: Any) -> "GraphTensor":
        values = getattr(self.values, name)(*args, **kwargs)
        return self if values is None or values is self.values else self._moved(values)

    method.__doc__ = f"The same graphs, after ``values.{name}``."
    return method


@as_pytree
@dataclass(init=False, eq=False, repr=False)
class GraphTensor:
    """A batch of dense order-k tensors, one for each graph, with channels last and no padding.

    Build one with a ``from_*`` method. Those are differentiable, and cast integers and booleans to
    torch's default dtype. In them, ``batch=None`` says that the nodes are one graph, and leaving
    it out is an error where several collated graphs would be mixed.

    ``+``, ``-``, ``*`` and ``/`` act on each entry, with a number, a ``[C]``
    tensor, or a ``GraphTensor`` of the same order and graphs. ``@`` is the matrix product within
    each graph and channel. One channel broadcasts to any number.

    A *local* tensor, from ``from_pyg(..., hops=r)``, keeps only the pairs within r hops. It is zero
    elsewhere, and every result on pairs is kept only there.

    Attributes:
        order: The number k of node axes.
        values: ``[sum of n^k, C]``. Rows are the graphs at order 0, the caller's nodes at order 1,
            and in a local tensor the pairs of :meth:`support`. Otherwise their order is private.

    >>> path = GraphTensor.from_pyg(None, torch.tensor([[0, 1], [1, 2]]))
    >>> path.to_list()[0].squeeze(-1)
    tensor([[0., 1., 0.],
            [0., 0., 1.],
            [0., 0., 0.]])
    """

    order: int
    values: Tensor
    _graphs: Graphs
    _support: Support | None

    def __init__(
        self, order: int, values: Rows, _graphs: Graphs, _support: Support | None = None
    ) -> None:
        self.order, self._rows, self._graphs, self._support = order, values, _graphs, _support

    @property  # type: ignore[no-redef]
    def values(self) -> Tensor:
        """The entries. Inside ``fused``, reading them runs the steps that have been put off."""
        return read(self._rows)

    @property
    def channels(self) -> int:
        """The number C of channels."""
        return self._rows.shape[1]

    @property
    @traceable
    def sizes(self) -> Tensor:
        """The number of nodes in each graph, ``[B]``."""
        return self._whole_graphs().sizes()

    @property
    def batch(self) -> Tensor:
        """Each node's graph, ``[N]``."""
        return self._graphs.batch.clone()

    @property
    def device(self) -> torch.device:
        """That of ``values``."""
        return self._rows.device

    @property
    def dtype(self) -> torch.dtype:
        """That of ``values``."""
        return self._rows.dtype

    @property
    def hops(self) -> int | None:
        """How far the pairs of a local tensor reach, and those made from its nodes and graphs."""
        return None if self._support is None else self._support.hops

    def support(self) -> tuple[Tensor, Tensor]:
        """A local tensor's pairs ``[2, P]``, sorted, and the hops ``[P]`` between their nodes.

        >>> GraphTensor.from_pyg(None, torch.tensor([[0], [1]]), hops=1).support()[1]
        tensor([0, 1, 1, 0])
        """
        if self._support is None:
            raise ValueError("the tensor is dense and keeps all pairs; build it with hops=")
        return self._support.index.clone(), self._support.distance.clone()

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
        num_nodes: int | None = None,
        hops: int | None = None,
    ) -> "GraphTensor":
        """The order-2 tensor whose entry (i, j) is the edge i -> j. Parallel edges add.

        The channels are ``edge_weight`` (1 by default), then ``edge_attr``, then ``x`` on the
        diagonal. With ``hops``, the tensor is local: it keeps the pairs that are at most so many
        edges apart, in either direction and of any weight.

        Shapes:
            - **input:** ``x [N, F]``, ``edge_index [2, E]``, ``edge_attr [E, D]``, ``batch [N]``
            - **output:** ``[n, n, 1 + D + F]`` for each graph

        >>> GraphTensor.from_pyg(torch.ones(3, 4), torch.tensor([[0], [1]]), hops=2)
        GraphTensor(order=2, graphs=1, nodes=3, channels=5, hops=2)
        """
        given = x, edge_index, edge_weight, edge_attr, batch, batch_size
        inputs = reading(check_pyg)(cls, *given, num_nodes=num_nodes, dense=hops is None)
        if hops is None:
            return cls(2, densify(admit_dense(inputs)), inputs.callers_graphs)
        inputs = reading(localise)(inputs, check_count("hops", hops, 1))
        return cls(2, densify(inputs), inputs.callers_graphs, inputs.support)

    @classmethod
    @traceable
    def from_set(
        cls, x: Tensor, batch: BatchVector = LEFT_OUT, batch_size: int | None = None
    ) -> "GraphTensor":
        """The order-1 tensor with one element for each row of ``x [N, C]``.

        >>> GraphTensor.from_set(torch.ones(3, 4), torch.tensor([0, 0, 1]))
        GraphTensor(order=1, graphs=2, nodes=3, channels=4)
        """
        return cls(1, *reading(check_set)(cls, x, batch, batch_size))

    @classmethod
    @uncompiled
    def from_hyperedges(
        cls,
        x: Tensor | None,
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        batch: BatchVector = LEFT_OUT,
        batch_size: int | None = None,
        *,
        edge_weight: Tensor | None = None,
        num_nodes: int | None = None,
    ) -> "GraphTensor":
        """The symmetric order-k tensor of the hyperedges in the columns of ``edge_index [k, M]``.

        List a hyperedge once: it fills the entries of all k! orders of its nodes, and repeats add.
        The channels are those of :meth:`from_pyg`. For ordered tuples, use :meth:`from_sparse`.

        >>> GraphTensor.from_hyperedges(None, torch.tensor([[0], [1], [2]])).values.sum()
        tensor(6.)
        """
        hyperedges.check_distinct(arguments.check_index("edge_index", edge_index, None))
        given = x, edge_index, edge_weight, edge_attr, batch, batch_size
        inputs = check_pyg(cls, *given, num_nodes=num_nodes, hyperedges=True)
        values = densify(hyperedges.in_every_order(admit_dense(inputs)))
        return cls(inputs.edges.order, values, inputs.graphs)

    @classmethod
    @uncompiled
    def from_incidence(
        cls,
        x: Tensor | None,
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        batch: BatchVector = LEFT_OUT,
        batch_size: int | None = None,
        *,
        order: int,
        edge_weight: Tensor | None = None,
        num_nodes: int | None = None,
    ) -> "GraphTensor":
        """:meth:`from_hyperedges` for an incidence list, in a ``Data`` or a ``HyperGraphData``.

        Each column of ``edge_index`` is a node and the id of a hyperedge that holds it. Every
        hyperedge must have ``order`` nodes, and has one row of ``edge_attr`` and ``edge_weight``.

        >>> GraphTensor.from_incidence(None, torch.tensor([[0, 1, 2], [0, 0, 0]]), order=3)
        GraphTensor(order=3, graphs=1, nodes=3, channels=1)
        """
        given = x, edge_index, batch, batch_size, num_nodes
        incidences, graphs, num_nodes = check_incidences(cls, *given)
        index = hyperedges.group_incidences(incidences, graphs, check_count("order", order, 1))
        return cls.from_hyperedges(
            x, index, edge_attr, batch, batch_size, edge_weight=edge_weight, num_nodes=num_nodes
        )

    @classmethod
    @traceable
    def from_sparse(
        cls,
        index: Tensor,
        values: Tensor,
        batch: BatchVector = LEFT_OUT,
        batch_size: int | None = None,
        *,
        num_nodes: int | None = None,
    ) -> "GraphTensor":
        """The order-k tensor with ``values [M, C]`` at the node ids ``index [k, M]``.

        Other entries are zero, and repeated tuples add.

        >>> GraphTensor.from_sparse(torch.tensor([[0], [2]]), torch.ones(1, 4))
        GraphTensor(order=2, graphs=1, nodes=3, channels=4)
        """
        index = arguments.check_tuples("index", index, None)
        values = arguments.check_features("values", values, index.size(1), "column of index")
        values = arguments.as_floating(values)
        tuples, callers = reading(read_tuples)(cls, "index", index, batch, batch_size, num_nodes)
        order, graphs = tuples.order, confirm_one_graph(callers, tuples)
        graphs = admit_tensor(graphs, order, values.size(1), values, joined=False)
        values = scatter(graphs.num_rows(order), graphs.rows(tuples.index), values)
        return cls(order, values, callers)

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

        >>> GraphTensor.from_list([torch.ones(2, 2, 4), torch.ones(3, 3, 4)]).sizes
        tensor([2, 3])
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

        The last axis is always channels: pass a dense adjacency as ``adj.unsqueeze(-1)``.

        >>> mask = torch.tensor([[True, True], [True, False]])
        >>> GraphTensor.from_padded(torch.ones(2, 2, 2, 4), mask).sizes
        tensor([2, 1])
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
        blocks = graphs.layout.blocks(self.to_dense()._packed().contiguous(), self.order)
        tensors = [tensor for block in blocks for tensor in block]
        places = graphs.spread(graphs.unpack(graphs.layout.rows(0), 0), 0)
        return [tensors[place] for place in places.tolist()]

    @uncompiled
    def to_padded(self) -> tuple[Tensor, Tensor]:
        """``dense [B, n, ..., n, C]``, padded with zeros, and its ``mask [B, n]``.

        These do not show how the nodes of different graphs interleave. To keep the numbering of an
        unsorted ``batch``, go back with ``from_padded(dense, mask, t.batch)``.

        >>> GraphTensor.from_set(torch.ones(3, 4), torch.tensor([0, 0, 1])).to_padded()[0].shape
        torch.Size([2, 2, 4])
        """
        graphs = self._graphs
        census = graphs.census
        largest = census.largest
        entries = census.num_graphs * largest**self.order * self.values.size(1)
        ids = (4 + 2 * self.order) * census.rows(self.order)  # They say where each row goes.
        cost = Cost(entries * self.values.element_size() + 8 * ids, entries)
        what = f"a padded tensor of order {self.order}"
        check_cost(cost, what, census, "use to_list()", gauge_of(self.values.device))
        mask = torch.arange(largest, device=self.values.device) < self.sizes.unsqueeze(1)
        if self.order == 0:
            return self.values.clone(), mask
        dense = self.values.new_zeros(len(mask), *[largest] * self.order, self.values.size(1))
        slots = graphs.unpack(graphs.layout.position(1), 1)
        return dense.index_put_(
            graphs.padded_index(self.order, slots), self.to_dense()._packed()
        ), mask

    @traceable
    def to_dense(self) -> "GraphTensor":
        """A local tensor on all pairs, with zeros where it has none. A dense one is unchanged."""
        values, graphs = self.values, self._whole_graphs()
        if (support := self._local_pairs) is not None:
            graphs = admit_tensor(graphs, 2, values.size(1), values, joined=False)
            values = scatter(graphs.num_rows(2), graphs.rows(support.index), values)
        return GraphTensor(self.order, values, graphs)

    @traceable
    def at(self, index: Tensor) -> Tensor:
        """The entries ``[M, C]`` at the node ids ``index [k, M]``; zero outside a support.

        >>> edge = GraphTensor.from_pyg(None, torch.tensor([[0], [1]]))
        >>> edge.at(torch.tensor([[0, 1], [1, 0]])).T
        tensor([[1., 0.]])
        """
        if self.order == 0:
            raise ValueError("a tensor of order 0 has no nodes to index; read its values")
        index = reading(tuples_in)(
            self._graphs, "index", arguments.check_tuples("index", index, self.order)
        )
        return self._at(index)

    def _at(self, index: Tensor) -> Tensor:
        """For ids that are already checked."""
        if (support := self._local_pairs) is None:
            return self.values.index_select(0, self._graphs.rows(index))
        rows, inside = support.locate(index)
        return self.values.index_select(0, rows).where(inside.unsqueeze(1), 0)

    def with_values(self, values: Tensor) -> "GraphTensor":
        """The same graphs with new features, as in ``t.with_values(mlp(t.values))``."""
        values = arguments.check_features("values", values, self.values.size(0), "entry")
        return self._with(arguments.as_floating(values))

    def apply(self, function: Callable[[Tensor], Tensor]) -> "GraphTensor":
        """The same graphs with ``function`` of each entry's channels, such as an MLP.

        >>> GraphTensor.from_list([torch.ones(3, 3, 4)]).apply(torch.nn.Linear(4, 8))
        GraphTensor(order=2, graphs=1, nodes=3, channels=8)
        """
        rows = deferrable.apply(function, self._rows)
        if isinstance(rows, Deferred) and rows.shape[0] == self._rows.shape[0]:
            return self._with(rows)
        return self.with_values(read(rows))

    @traceable
    def to(self, target: Any = None, *args: Any, **kwargs: Any) -> "GraphTensor":
        """The same tensor on another device, or with another floating-point dtype.

        It takes the arguments of ``torch.Tensor.to``. ``cpu``, ``cuda``, ``pin_memory``, ``clone``,
        ``contiguous`` and ``detach`` are also as on a tensor, so a ``Data`` can hold this one.
        """
        if target is self.dtype and not (args or kwargs):
            return self
        target = target.values if isinstance(target, GraphTensor) else target
        values = self.values.to(*[] if target is None else [target], *args, **kwargs)
        if not values.is_floating_point():
            raise TypeError(
                f"target is {values.dtype}, expected a device or a floating-point dtype"
            )
        return self._moved(values)

    # Each is called by the method of the same name of PyG's Data, which would hide its absence.
    cpu, cuda, pin_memory = _on_values("cpu"), _on_values("cuda"), _on_values("pin_memory")
    clone, contiguous, detach = _on_values("clone"), _on_values("contiguous"), _on_values("detach")
    detach_, requires_grad_ = _on_values("detach_"), _on_values("requires_grad_")
    share_memory_, record_stream = _on_values("share_memory_"), _on_values("record_stream")

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, reflected=True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, reflected=True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, reflected=True)
    __truediv__ = _operator(operator.truediv)
    __rtruediv__ = _operator(operator.truediv, reflected=True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, reflected=True)
    __iter__ = None  # Python would otherwise iterate by calling __getitem__.
    __array_ufunc__ = None  # A NumPy number on the left then leaves the operation to this class.

    def __neg__(self) -> "GraphTensor":
        return self._with(-self.values)

    def __abs__(self) -> "GraphTensor":
        return self._with(self.values.abs())

    def __getitem__(self, index: Any) -> "GraphTensor":
        """Some of the channels, as in ``t[..., :8]``. An integer keeps one channel."""
        values = self.values[:, dispatch.channel_index(index)]
        return self._with(values.unsqueeze(1) if values.dim() == 1 else values)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _call(function, args, kwargs or {})

    def __getattr__(self, name: str) -> Callable[..., "GraphTensor"]:
        """The methods of a tensor that act on each entry or on its channels, as ``t.relu()``."""
        return partial(_call_method, dispatch.find_method(name), self)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        GraphTensor.__init__(
            self, state["order"], state["values"], state["_graphs"], state.get("_support")
        )

    @traceable
    def __matmul__(self, other: "GraphTensor") -> "GraphTensor":
        if not isinstance(other, GraphTensor):
            raise TypeError(
                f"@ got a {type(other).__name__}, expected a GraphTensor to multiply by; "
                f"to mix channels, use t.with_values(t.values @ matrix)"
            )
        if self.order not in (1, 2) or other.order not in (1, 2):
            raise ValueError(
                f"@ got orders {self.order} and {other.order}, expected 1 or 2; use einsum"
            )
        rows, columns = "i" * (self.order == 2), "j" * (other.order == 2)
        return contracted(f"{rows}k,k{columns}->{rows}{columns}", (self, other), "sum")

    def __repr__(self) -> str:
        return (
            f"GraphTensor(order={self.order}, graphs={self._graphs.batch_size}, "
            f"nodes={self._graphs.num_rows(1)}, channels={self.channels}"
            f"{'' if self.hops is None else f', hops={self.hops}'})"
        )

    @property
    def _local_pairs(self) -> Support | None:
        """Nodes and graphs only hand their support on."""
        return self._support if self.order == 2 else None

    def _shares_rows(self, other: "GraphTensor") -> bool:
        """True for tensors that were computed from one another, which need no further check."""
        if is_dynamo_compiling() or self._graphs is not other._graphs:
            return False
        same_kind = self._support is other._support and self.order == other.order
        return same_kind and self._rows.shape[:-1] == other._rows.shape[:-1]

    def _whole_graphs(self) -> Graphs:
        """For a step that looks past the local pairs, and so needs ``batch``."""
        return confirm_one_graph(self._graphs, self._support)

    def _with(self, values: Rows) -> "GraphTensor":
        return GraphTensor(self.order, values, self._graphs, self._support)

    def _moved(self, values: Tensor) -> "GraphTensor":
        """With these values, and its tables on their device."""
        if values.device == self._graphs.batch.device:
            return self._with(values)
        support = None if self._support is None else self._support.to(values.device)
        return GraphTensor(self.order, values, self._graphs.to(values.device), support)

    def _check_dense(self, reader: object) -> None:
        if self._local_pairs is not None:
            raise ValueError(
                f"x is local, with hops={self.hops}, but {reader} needs all pairs; pass "
                f"x.to_dense(), or use einsum and KroneckerBlock, which keep it local"
            )

    def _check_rows(self) -> None:
        """``tree_map`` and ``vmap`` can put anything into ``values``."""
        if not is_symbolic():
            refuse_capture()
            owner = self._local_pairs or self._graphs
            rows = owner.num_rows(self.order) if self.order else self._graphs.batch_size
            if len(shape := self._rows.shape) != 2 or shape[0] != rows:
                raise ValueError(
                    f"a GraphTensor's values has shape {list(shape)}, expected "
                    f"[{rows}, channels]: one row for each entry"
                )

    def _packed(self) -> Tensor:
        return self._graphs.pack(self.values, self.order)

    @classmethod
    def _from_packed(cls, order: int, packed: Tensor, graphs: Graphs) -> "GraphTensor":
        return cls(order, graphs.spread(graphs.unpack(packed, order), order), graphs)


def _call_method(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _call(method, args, kwargs)


def _call(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of one of torch's functions, some of whose arguments are ``GraphTensor``s."""
    name = dispatch.check_call(function, args, kwargs)
    if name in dispatch.JOINS:
        tensors = args[0] if args else kwargs["tensors"]
        support, values = check_alike(tensors), torch.cat([t.values for t in tensors], dim=1)
        return GraphTensor(tensors[0].order, values, tensors[0]._graphs, support)
    if name == "where":
        function = dispatch.where_method if function is Tensor.where else dispatch.where
    if name in dispatch.ENTRYWISE:
        return _entrywise(function, args, kwargs)
    x, *others = *args, *kwargs.values()
    if not isinstance(x, GraphTensor) or any(isinstance(other, GraphTensor) for other in others):
        raise TypeError(f"{name} takes a GraphTensor as its input only; pass the others' values")
    return _on_rows(function, args, kwargs, x)


def _entrywise(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of a function of single entries, after checking that its operands fit."""
    tensors, widths = [], []
    for operand in (*args, *kwargs.values()):
        if isinstance(operand, GraphTensor):
            tensors.append(operand)
            widths.append(operand._rows.shape[-1])
        elif isinstance(operand, Tensor):
            if operand.dim() > 1 or operand.is_complex():
                raise ValueError(
                    f"the tensor is {operand.dtype} of shape {list(operand.shape)}, expected real "
                    f"numbers of shape [channels]; for a value in every entry, pass "
                    f"t.with_values(tensor)"
                )
            widths.extend(operand.shape)
    first = tensors[0]
    if not all(first._shares_rows(other) for other in tensors[1:]):
        first = GraphTensor(first.order, first._rows, first._graphs, check_alike(tensors))
    arguments.common_width(widths)
    return _on_rows(function, args, kwargs, first)


def _on_rows(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], like: GraphTensor
) -> Any:
    """``function`` with the values in place of each ``GraphTensor``, on the graphs of ``like``."""
    if not kwargs or not any(isinstance(value, GraphTensor) for value in kwargs.values()):
        rows = [arg._rows if isinstance(arg, GraphTensor) else arg for arg in args]
        if (deferred := deferrable.defer(function, *rows, **kwargs)) is not None:
            return like._with(deferred)
    result = function(*map(_values_of, args), **{k: _values_of(v) for k, v in kwargs.items()})
    if not isinstance(result, Tensor):
        return tuple(like._with(part) for part in result)
    result = result if result.is_floating_point() else result.to(like.dtype)
    return like._with(result if result.dim() == 2 else result.unsqueeze(1))


def _values_of(argument: Any) -> Any:
    return argument.values if isinstance(argument, GraphTensor) else argument


def contracted(equation: str, operands: Sequence[GraphTensor], aggr: str) -> GraphTensor:
    """The result of ``einsum``, which ``@`` needs too."""
    check_operands(operands)
    orders, out_order, _ = parse(equation)
    if orders != tuple(each.order for each in operands):
        raise ValueError(
            f"equation {equation!r} is for operands of orders {list(orders)}, but they have "
            f"{[each.order for each in operands]}; graphs and channels take no letter"
        )
    graphs, support = operands[0]._graphs, _common_support(operands, out_order)
    if support is not None and out_order > 2:
        raise ValueError(
            f"equation {equation!r} gives order {out_order}, but a local tensor has at most order "
            f"2; sum the other letters in the same einsum, or pass the operands' to_dense()"
        )
    values = einsum_rows(equation, graphs, support, [each.values for each in operands], aggr)
    return GraphTensor(out_order, values, graphs, support)


@traceable
def check_operands(tensors: Sequence[Any]) -> None:
    """They must be ``GraphTensor``s on the same graphs."""
    if not tensors:
        raise ValueError("there are no operands, expected at least one GraphTensor")
    for place, each in enumerate(tensors):
        if not isinstance(each, GraphTensor):
            arguments.refuse_proxy_input(f"operand {place}", each)
            raise TypeError(f"operand {place} is a {type(each).__name__}, expected a GraphTensor")
        each._check_rows()
        arguments.check_same_graphs(tensors[0]._graphs, each._graphs)


def check_alike(tensors: Sequence[Any]) -> Support | None:
    """They must have the same rows. It returns the support of a result with those."""
    check_operands(tensors)
    if any(each.order != tensors[0].order for each in tensors):
        raise ValueError(
            f"the operands have orders {[each.order for each in tensors]}, expected one order; "
            f"broadcast with einsum, as in einsum('i->ij', nodes)"
        )
    return _common_support(tensors, tensors[0].order)


def _common_support(tensors: Sequence[GraphTensor], out_order: int) -> Support | None:
    """Operands on pairs settle it, and otherwise the nodes and graphs of local tensors."""
    supports = [each._support for each in tensors if each.order > 1]
    if not supports:
        known = [each._support for each in tensors if each._support is not None]
        if out_order < 2:  # Nodes may come from different pairs, and then belong to neither.
            return known[0] if known and _same_pairs(known) else None
        supports = [*known]
    for other in supports[1:]:
        arguments.check_same_support(supports[0], other)
    return supports[0] if supports else None


def _same_pairs(supports: Sequence[Support]) -> bool:
    first, readable = supports[0], not is_symbolic()
    return all(each.pairs is first.pairs or (readable and each == first) for each in supports)
