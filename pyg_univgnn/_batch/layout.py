"""The index tables of packed rows, for the kernels. They depend on the graphs' sizes alone."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from pyg_univgnn._algebra.cost import Census
from pyg_univgnn._batch.tables import TableOwner, shared, table
from pyg_univgnn._batch.tracing import is_traced
from pyg_univgnn._batch.transfer import host_ids, send

KEPT_TRIPLES = 2**20
"""The last layout of up to so many triples outlives its batch, as the next often has its sizes."""


class Layout(TableOwner):
    """Where each tuple of nodes lies among the packed rows of every order.

    Graphs follow one another by ascending size, each in row-major order, so graphs of one size
    form a dense ``[count, n, ..., n, C]`` block. Nodes are numbered by their row at order 1.
    The *fibre* of a row is the n consecutive rows of the next order that extend its tuple.
    """

    _last_small: "Layout | None" = None

    def __init__(self, sizes: Tensor, device: torch.device) -> None:
        super().__init__()
        self.sizes, self.device = send(sizes, device), device.type
        self.census = Census(Counter(host_ids(sizes).tolist()).items())
        self.groups = self.census.groups

    @classmethod
    def of(cls, sizes: Tensor, device: torch.device) -> "Layout":
        """Return the layout of these ``sizes``, which are ascending and on the host."""
        if (layout := vars(sizes).get("_layout")) is None:
            layout = shared(cls, device, sizes)
            if layout.num_rows(3) <= KEPT_TRIPLES and not is_traced():
                cls._last_small = layout
            if "_layout" in vars(sizes) and not is_traced():
                vars(sizes)["_layout"] = layout
        return layout

    @staticmethod
    def attach(sizes: Tensor) -> None:
        """Promise that ``sizes`` never changes, so that :meth:`of` may keep its result there."""
        vars(sizes)["_layout"] = None

    def num_rows(self, order: int) -> int:
        return self.census.rows(order)

    def check_rows(self, values: Tensor, order: int) -> None:
        """Raise an error for a wrong shape: a compiled loop would run past a smaller tensor."""
        if values.dim() != 2 or len(values) != self.num_rows(order):
            raise ValueError(
                f"values has shape {list(values.shape)}, expected [{self.num_rows(order)}, "
                f"channels] at order {order}: one row for each entry"
            )

    def blocks(self, values: Tensor, order: int) -> list[Tensor]:
        """Return a view ``[count, n, ..., n, C]`` of ``values`` for each distinct size n."""
        chunks = values.split([count * n**order for n, count in self.groups])
        return [
            chunk.view(count, *[n] * order, values.size(1))
            for chunk, (n, count) in zip(chunks, self.groups, strict=True)
        ]

    def locate(self, nodes: Sequence[Tensor]) -> Tensor:
        """Return the row of each tuple, from one tensor of nodes for each of its positions."""
        rows = nodes[0]
        for order, node in enumerate(nodes[1:], start=1):
            rows = _take(self.fibre_start(order), rows).add_(_take(self.position(1), node))
        return rows

    @table
    def select(self, order: int, axes: tuple[int, ...]) -> Tensor:
        """Return for each row's tuple ``t`` the row of the tuple ``(t[axis] for axis in axes)``.

        Gathering with it permutes (``(1, 0)``), takes a diagonal (``(0, 0)``) or broadcasts
        (``(0,)``, ``()``).
        """
        if not axes:
            return self.graph(order)
        if axes == tuple(range(order)):
            return self.rows(order)
        return self.locate([self.node(order, axis) for axis in axes])

    @table
    def rows(self, order: int) -> Tensor:
        return torch.arange(self.num_rows(order), device=self.sizes.device)

    @table
    def graph(self, order: int) -> Tensor:
        """Return each row's graph."""
        if order < 2:
            return self.prefix(1) if order else self.rows(0)
        return _take(self.graph(order - 1), self.prefix(order))

    @table
    def node(self, order: int, axis: int) -> Tensor:
        """Return the node at ``axis`` of each row's tuple."""
        if axis == 0 and order < 3:
            return self.prefix(2) if order == 2 else self.rows(1)
        if axis < order - 1:
            return _take(self.node(order - 1, axis), self.prefix(order))
        first_node = _take(self.fibre_start(0), self.graph(order - 1))
        return _take(first_node, self.prefix(order)).add_(self.position(order))

    @table
    def prefix(self, order: int) -> Tensor:
        """Return for each row the row of the order below whose fibre holds it."""
        return torch.repeat_interleave(self.graph_size(order - 1), output_size=self.num_rows(order))

    @table
    def position(self, order: int) -> Tensor:
        """Return each row's place in its fibre; at order 1, each node's place in its graph."""
        return self.rows(order) - _take(self.fibre_start(order - 1), self.prefix(order))

    @table
    def fibre_start(self, order: int) -> Tensor:
        """Return the first row of each row's fibre."""
        return self.graph_size(order).cumsum(0) - self.graph_size(order)

    @table
    def graph_size(self, order: int) -> Tensor:
        """Return the number of nodes in each row's graph."""
        return _take(self.sizes, self.graph(order)) if order else self.sizes


def _take(vector: Tensor, ids: Tensor) -> Tensor:
    """Return ``vector[ids]``, which on a CPU is several times as fast in this form."""
    return vector.index_select(0, ids)
