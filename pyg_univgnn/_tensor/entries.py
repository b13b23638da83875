"""What a ``GraphTensor`` holds, how it is read, and the checks that operands fit each other."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from pyg_univgnn._batch import arguments
from pyg_univgnn._batch.collated import confirm_one_graph
from pyg_univgnn._batch.graphs import Graphs
from pyg_univgnn._batch.reading import tuples_in
from pyg_univgnn._batch.support import Support
from pyg_univgnn._batch.tracing import is_symbolic, reading, refuse_capture, traceable
from pyg_univgnn._ops.deferral import Rows, read


@dataclass(init=False, eq=False, repr=False)  # DistributedDataParallel looks into dataclasses.
class Entries:
    """The fields of a ``GraphTensor``, and those of its methods that make no new one.

    ``_graphs`` says which row is which tuple of nodes. ``_support`` holds the local pairs: those of
    the tensor itself at order 2, and at lower orders those to which it would be broadcast.
    ``_rows`` is ``values``, or inside ``fused`` what stands for them until they are computed.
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
        """The device of ``values``."""
        return self._rows.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of ``values``."""
        return self._rows.dtype

    @property
    def hops(self) -> int | None:
        """How far the local pairs reach, also in a tensor pooled from them. None if it is dense."""
        return None if self._support is None else self._support.hops

    def support(self) -> tuple[Tensor, Tensor]:
        """A local tensor's pairs ``[2, P]``, sorted, and the hops ``[P]`` between their nodes.

        >>> GraphTensor.from_pyg(None, torch.tensor([[0], [1]]), hops=1).support()[1]
        tensor([0, 1, 1, 0])
        """
        if self._support is None:
            raise ValueError("the tensor is dense and keeps all pairs; build it with hops=")
        return self._support.index.clone(), self._support.distance.clone()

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
        """The result of :meth:`at`, for ids that are already checked."""
        if (support := self._local_pairs) is None:
            return self.values.index_select(0, self._graphs.rows(index))
        rows, inside = support.locate(index)
        return self.values.index_select(0, rows).where(inside.unsqueeze(1), 0)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Entries.__init__(self, **state)

    def __repr__(self) -> str:
        return (
            f"GraphTensor(order={self.order}, graphs={self._graphs.batch_size}, "
            f"nodes={self._graphs.num_rows(1)}, channels={self.channels}"
            f"{'' if self.hops is None else f', hops={self.hops}'})"
        )

    @property
    def _local_pairs(self) -> Support | None:
        """The pairs that are the rows of a local tensor of order 2, and None for any other."""
        return self._support if self.order == 2 else None

    def _shares_rows(self, other: "Entries") -> bool:
        """True for tensors that were computed from one another, which need no further check."""
        if is_symbolic() or self._graphs is not other._graphs:
            return False
        same_kind = self._support is other._support and self.order == other.order
        return same_kind and self._rows.shape[:-1] == other._rows.shape[:-1]

    def _whole_graphs(self) -> Graphs:
        """The graphs, for a step that reads whole graphs. It may be an error to omit ``batch``."""
        return confirm_one_graph(self._graphs, self._support)

    def _check_dense(self, reader: object) -> None:
        if self._local_pairs is not None:
            raise ValueError(
                f"x is local, with hops={self.hops}, but {reader} needs all pairs; pass "
                f"x.to_dense(), or use einsum and KroneckerBlock, which keep it local"
            )

    def _check_rows(self) -> None:
        """Check the shape of ``values``, into which ``tree_map`` and ``vmap`` can put anything."""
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
        """The values in the order in which kernels take them, with the graphs sorted by size."""
        return self._graphs.pack(self.values, self.order)


@traceable
def check_operands(tensors: Sequence[Any]) -> None:
    """Raise an error unless these are ``GraphTensor``s on the same graphs."""
    if not tensors:
        raise ValueError("there are no operands, expected at least one GraphTensor")
    for place, operand in enumerate(tensors):
        if not isinstance(operand, Entries):
            arguments.refuse_proxy_input(f"operand {place}", operand)
            raise TypeError(
                f"operand {place} is a {type(operand).__name__}, expected a GraphTensor"
            )
        operand._check_rows()
        arguments.check_same_graphs(tensors[0]._graphs, operand._graphs)


def check_alike(tensors: Sequence[Any]) -> Support | None:
    """The support of an entrywise result, after checking that the operands' rows agree."""
    check_operands(tensors)
    if any(operand.order != tensors[0].order for operand in tensors):
        raise ValueError(
            f"the operands have orders {[x.order for x in tensors]}, expected one order; "
            f"broadcast with einsum, as in einsum('i->ij', nodes)"
        )
    return common_support(tensors, tensors[0].order)


def common_support(tensors: Sequence[Entries], out_order: int) -> Support | None:
    """The local pairs of a result of these operands, or None if it is dense.

    Operands of order 2 and above decide it, and must agree. Without any, the nodes and graphs that
    were pooled from local tensors decide it.
    """
    supports = [operand._support for operand in tensors if operand.order > 1]
    if not supports:
        known = [operand._support for operand in tensors if operand._support is not None]
        if out_order < 2:  # Nodes may come from different pairs, and then belong to neither.
            return known[0] if known and _same_pairs(known) else None
        supports = [*known]
    for other in supports[1:]:
        arguments.check_same_support(supports[0], other)
    return supports[0] if supports else None


def _same_pairs(supports: Sequence[Support]) -> bool:
    first, is_readable = supports[0], not is_symbolic()
    return all(other.pairs is first.pairs or (is_readable and other == first) for other in supports)
