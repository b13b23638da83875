"""``GraphTensor``, the container that the layers read and write, and its arithmetic.

Its fields and its ``from_*`` methods are in ``_tensor/``, as is the list of torch's functions that
take one.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from pyg_univgnn._algebra.cost import Cost
from pyg_univgnn._algebra.limits import check_cost
from pyg_univgnn._batch import arguments
from pyg_univgnn._batch.memory import gauge_of
from pyg_univgnn._batch.pytree import as_pytree
from pyg_univgnn._batch.tracing import traceable, uncompiled
from pyg_univgnn._ops import deferrable
from pyg_univgnn._ops.deferral import Deferred, Rows, read
from pyg_univgnn._ops.einsum import einsum_rows
from pyg_univgnn._ops.equations import parse
from pyg_univgnn._ops.scatter import admit_tensor, scatter
from pyg_univgnn._tensor import dispatch
from pyg_univgnn._tensor.constructors import Constructors
from pyg_univgnn._tensor.entries import check_alike, check_operands, common_support

__all__ = ["GraphTensor", "check_alike", "check_operands", "contracted", "joined"]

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
class GraphTensor(Constructors):
    """A batch of dense order-k tensors, one for each graph, with channels last and no padding.

    Build one with a ``from_*`` method. Those are differentiable, and cast integers and booleans to
    torch's default dtype. In them, ``batch=None`` says that the nodes are one graph, and leaving
    it out is an error where several collated graphs would be mixed.

    Arithmetic and torch's entrywise functions act on each entry, with a number, a ``[C]`` tensor,
    or a ``GraphTensor`` of the same order and graphs. One channel broadcasts to any number. Slices
    such as ``t[..., :8]``, ``Linear``, ``LayerNorm`` and functions with ``dim=-1`` act on the
    channels. ``@`` is the matrix product within each graph and channel.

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
        ids = (4 + 2 * self.order) * census.rows(self.order)  # The ids that place each row.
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
        if rows is self._rows or (
            isinstance(rows, Deferred) and rows.shape[0] == self._rows.shape[0]
        ):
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

    # PyG's Data calls these on its attributes, and silently skips an attribute that lacks one.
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

    def _with(self, values: Rows) -> "GraphTensor":
        return GraphTensor(self.order, values, self._graphs, self._support)

    def _moved(self, values: Tensor) -> "GraphTensor":
        """The same graphs with these values, and with their tables on the values' device."""
        if values.device == self._graphs.batch.device:
            return self._with(values)
        support = None if self._support is None else self._support.to(values.device)
        return GraphTensor(self.order, values, self._graphs.to(values.device), support)


def _call_method(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _call(method, args, kwargs)


def _call(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of one of torch's functions, some of whose arguments are ``GraphTensor``s."""
    name = dispatch.check_call(function, args, kwargs)
    if name in dispatch.JOINS:
        return joined(args[0] if args else kwargs["tensors"])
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


def joined(tensors: Sequence[GraphTensor]) -> GraphTensor:
    """The result of ``cat``, which ``torch.cat`` needs too."""
    support, values = check_alike(tensors), torch.cat([part.values for part in tensors], dim=1)
    return GraphTensor(tensors[0].order, values, tensors[0]._graphs, support)


def contracted(equation: str, operands: Sequence[GraphTensor], aggr: str) -> GraphTensor:
    """The result of ``einsum``, which ``@`` needs too."""
    check_operands(operands)
    orders, out_order, _ = parse(equation)
    if orders != tuple(operand.order for operand in operands):
        raise ValueError(
            f"equation {equation!r} is for operands of orders {list(orders)}, but they have "
            f"{[operand.order for operand in operands]}; graphs and channels take no letter"
        )
    graphs, support = operands[0]._graphs, common_support(operands, out_order)
    if support is not None and out_order > 2:
        raise ValueError(
            f"equation {equation!r} gives order {out_order}, but a local tensor has at most order "
            f"2; sum the other letters in the same einsum, or pass the operands' to_dense()"
        )
    values = einsum_rows(equation, graphs, support, [operand.values for operand in operands], aggr)
    return GraphTensor(out_order, values, graphs, support)
