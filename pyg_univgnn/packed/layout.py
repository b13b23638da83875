"""Index tables of packed rows. They depend on the graphs' sizes alone."""

from collections.abc import Callable, Hashable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Method = TypeVar("Method", bound=Callable[..., Tensor])


def _table(build: Method) -> Method:
    """Build a table on first use and keep it for the life of the layout."""

    @wraps(build)
    def lookup(self: "Layout", *args: Hashable) -> Tensor:
        key = build.__name__, *args
        if key not in self._tables:
            # A table first needed for evaluation may be saved for a backward pass later.
            with torch.inference_mode(False):
                self._tables[key] = build(self, *args)
        return self._tables[key]

    return cast(Method, lookup)


class Layout:
    """Where each tuple of nodes lies among the packed rows of every order.

    Graphs follow one another by ascending size, each in row-major order, so graphs of one size
    form a dense ``[count, n, ..., n, C]`` block. Nodes are numbered by their row at order 1.
    The *fibre* of a row is the n consecutive rows of the next order that extend its tuple.
    """

    def __init__(self, sizes: Tensor) -> None:
        self.sizes = sizes
        distinct = torch.stack(sizes.unique_consecutive(return_counts=True), dim=1)
        self.groups: list[tuple[int, int]] = [(n, count) for n, count in distinct.tolist()]
        self._tables: dict[Any, Tensor] = {}

    def num_rows(self, order: int) -> int:
        return sum(count * n**order for n, count in self.groups)

    def blocks(self, values: Tensor, order: int) -> list[Tensor]:
        """One dense view of ``values`` for each distinct size."""
        chunks = values.split([count * n**order for n, count in self.groups])
        return [
            chunk.view(count, *[n] * order, values.size(1))
            for chunk, (n, count) in zip(chunks, self.groups, strict=True)
        ]

    def locate(self, nodes: Sequence[Tensor]) -> Tensor:
        """The row of each tuple, given one tensor of nodes for each of its positions."""
        rows = nodes[0]
        for order, node in enumerate(nodes[1:], start=1):
            rows = self.fibre_start(order)[rows] + self.position(1)[node]
        return rows

    @_table
    def select(self, order: int, axes: tuple[int, ...]) -> Tensor:
        """For each row's tuple ``t``, the row of the tuple ``(t[axis] for axis in axes)``.

        Gathering with it permutes (``(1, 0)``), takes a diagonal (``(0, 0)``) or broadcasts
        (``(0,)``, ``()``).
        """
        if not axes:
            return self.graph(order)
        return self.locate([self.node(order, axis) for axis in axes])

    @_table
    def graph(self, order: int) -> Tensor:
        """Each row's graph."""
        if order == 0:
            return torch.arange(len(self.sizes), device=self.sizes.device)
        return self.graph(order - 1)[self.prefix(order)]

    @_table
    def node(self, order: int, axis: int) -> Tensor:
        """The node at ``axis`` of each row's tuple."""
        if axis < order - 1:
            return self.node(order - 1, axis)[self.prefix(order)]
        first_node = self.fibre_start(0)[self.graph(order - 1)]
        return first_node[self.prefix(order)] + self.position(order)

    @_table
    def prefix(self, order: int) -> Tensor:
        """The row of the order below whose fibre holds each row."""
        return torch.repeat_interleave(self.graph_size(order - 1), output_size=self.num_rows(order))

    @_table
    def position(self, order: int) -> Tensor:
        """Each row's place in its fibre; at order 1, each node's place in its graph."""
        rows = torch.arange(self.num_rows(order), device=self.sizes.device)
        return rows - self.fibre_start(order - 1)[self.prefix(order)]

    @_table
    def fibre_start(self, order: int) -> Tensor:
        """The first row of each row's fibre."""
        return self.graph_size(order).cumsum(0) - self.graph_size(order)

    @_table
    def graph_size(self, order: int) -> Tensor:
        """The number of nodes in each row's graph."""
        return self.sizes[self.graph(order)]

    @_table
    def num_terms(self, order: int, summed: int, dtype: torch.dtype) -> Tensor:
        """The divisor of a mean over ``summed`` axes, as a column. A mean of nothing is zero."""
        return self.graph_size(order).clamp(min=1).to(dtype).pow(summed).unsqueeze(1)
