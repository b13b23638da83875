"""The bookkeeping of prices. Each operator in ``ops/`` states its own."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from pyg_univgnn._algebra.cost import Census, Cost, Reach
from pyg_univgnn._algebra.pooling import Route

INDEX_BYTES = 8

GRAPH_TABLES, NODE_TABLES, ROW_TABLES = 12, 10, 4
"""The tables with a row for each graph, each node, and each longer tuple besides its nodes."""

MOST_WASTE = 2**29
"""Bytes, beyond a quarter. The allocator wastes only small blocks: it hands large ones back."""


class Tables(NamedTuple):
    """Some index tables with the rows of one order. Steps that name the same ones share them."""

    name: Hashable
    order: int
    columns: int


@dataclass(slots=True)
class Usage:
    """What some steps of a call need. A sum is one step after the other.

    Attributes:
        held: Bytes that stay until the call ends, or its backward pass.
        scratch: The most bytes that any one step takes besides.
        work: As in :class:`Cost`.
        tables: Those that the steps build, or find built.
    """

    held: int = 0
    scratch: int = 0
    work: int = 0
    tables: tuple[Tables, ...] = ()

    def __add__(self, other: "Usage") -> "Usage":
        scratch, work = max(self.scratch, other.scratch), self.work + other.work
        return Usage(self.held + other.held, scratch, work, self.tables + other.tables)

    def beside(self, size: int) -> "Usage":
        """The same steps, while this many more bytes are alive."""
        return Usage(self.held, self.scratch + size, self.work, self.tables)

    def released(self) -> "Usage":
        """For the last steps of a call, whose backward pass frees them before any other begins."""
        return Usage(0, self.held + self.scratch, self.work, self.tables)

    def times(self, count: int) -> "Usage":
        return Usage(count * self.held, self.scratch, count * self.work, self.tables)


@dataclass(frozen=True)
class Pricer:
    """Prices steps for one batch and one floating-point width, with or without a backward pass."""

    census: Census
    itemsize: int
    grad: bool = False
    input_grad: bool = True
    """Whether a backward pass goes on past the weights, to the input."""
    holds_input: bool = False
    """Whether the input is priced too. It is freed before the last part of its gradient is made."""
    device: str = "cpu"
    num_edges: int = 0
    count_walks: Callable[[int], int] = lambda steps: 0
    """Of up to this many steps."""

    def cost(self, usage: Usage, deep: bool = False) -> Cost:
        """With room for freed blocks that are not reused. A ``deep`` model leaves more of them."""
        ids = sum(self.census.rows(order) * columns for _, order, columns in set(usage.tables))
        peak = usage.held + usage.scratch + INDEX_BYTES * ids
        return Cost(peak + peak // 4 + min(peak // (2 if deep else 4), MOST_WASTE), usage.work)

    def bytes(self, entries: int) -> int:
        return entries * max(self.itemsize, 4)  # Narrower input is pooled in single precision.

    def narrow(self, size: int) -> int:
        """Those bytes in the module's own precision."""
        return size * min(self.itemsize, 4) // 4

    def size(self, order: int, channels: int) -> int:
        return self.bytes(self.census.rows(order) * channels)

    def step(self, forward: int = 0, saved: int = 0, backward: int = 0, work: int = 0) -> Usage:
        """One that peaks at ``forward`` bytes. With gradients, it keeps ``saved`` of them, and
        takes ``backward`` more on the way back.
        """
        if self.grad:
            return Usage(saved, max(forward - saved, backward), work)
        return Usage(0, forward, work)

    def output(self, rows: int, channels: int) -> Usage:
        """The result, in the caller's order, and a loss on it."""
        size = rows * channels * self.itemsize
        return self.step(size, size, 2 * size)

    def edges(self, count: int, channels: int, order: int = 2) -> Usage:
        """Copies of the index and of the features, and the rows that they go to."""
        return Usage(held=count * (INDEX_BYTES * (3 * order + 2) + self.bytes(channels)))

    def layout(self, order: int) -> Usage:
        """The tables that say which nodes each row of this order is, and of the lower ones."""
        if order == 2 and isinstance(self.census, Reach):
            return Usage(tables=(*_layout_tables(1), Tables("support", 2, ROW_TABLES)))
        return Usage(tables=_layout_tables(order))

    def entries(self, route: Route, top: int, channels: int) -> int:
        """In the route's forms of every rank up to ``top``."""
        return channels * sum(self.census.rows(r) * len(route.forms(r)) for r in range(top + 1))

    def forms(self, route: Route, top: int, channels: int) -> int:
        return self.bytes(self.entries(route, top, channels))


@cache
def _layout_tables(order: int) -> tuple[Tables, ...]:
    # A pair's first node is its prefix, and needs no table of its own.
    counts = [
        GRAPH_TABLES,
        NODE_TABLES,
        ROW_TABLES + 1,
        *(ROW_TABLES + k for k in range(3, order + 1)),
    ]
    return tuple(Tables("layout", k, counts[k]) for k in range(order + 1))
