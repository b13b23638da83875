"""Price the steps of a call from the graphs' sizes alone.

The counts of matrices and tables follow the executors in ``kernels/``, and the tests compare them
with what those allocate.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cache
from math import factorial
from typing import NamedTuple

from pyg_univgnn.algebra.contraction import ProductPlan
from pyg_univgnn.algebra.cost import Census, Cost
from pyg_univgnn.algebra.plan import LinearPlan
from pyg_univgnn.algebra.pooling import Route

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
    """Whether a backward pass goes on past the weights, to the input of a :meth:`lift`."""
    body_grad: bool = True
    """Whether it goes on past a model's readout."""
    holds_input: bool = False
    """Whether the input is priced too. It is freed before the last part of its gradient is made."""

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

    def tensor(self, order: int, channels: int, joined: bool = True) -> Usage:
        """Scattering some entries into a dense tensor, perhaps in parts that are ``joined``."""
        size = self.size(order, channels)
        step = self.step((1 + joined) * size, size, size, self.census.rows(order) * channels)
        return step + self.layout(max(order - 1, 1))

    def edges(self, count: int, channels: int, order: int = 2) -> Usage:
        """Copies of the index and of the features, and the rows that they go to."""
        return Usage(held=count * (INDEX_BYTES * (3 * order + 2) + self.bytes(channels)))

    def layout(self, order: int) -> Usage:
        """The tables that say which nodes each row of this order is, and of the lower ones."""
        return Usage(tables=_layout_tables(order))

    def entries(self, route: Route, top: int, channels: int) -> int:
        """In the route's forms of every rank up to ``top``."""
        return channels * sum(self.census.rows(r) * len(route.forms(r)) for r in range(top + 1))

    def forms(self, route: Route, top: int, channels: int) -> int:
        return self.bytes(self.entries(route, top, channels))

    def route(self, route: Route, top: int, channels: int, pools: bool) -> Usage:
        """The work and tables of going down from ``top``, or up to it. Gradients go both ways."""
        down, up = pools or self.grad, not pools or self.grad
        tables, joined = _route_tables(route, top, down, up)
        scratch = INDEX_BYTES * joined * self.census.rows(top)
        return Usage(0, scratch, self.entries(route, top, channels), tables)

    def lift(self, plan: LinearPlan, in_channels: int, out_channels: int, top: int) -> Usage:
        """From a tensor to the forms that add up to a map's output, up to rank ``top``."""
        order = plan.pool.order
        whole, pooled = self.size(order, in_channels), self.forms(plan.pool, order - 1, in_channels)
        copied = whole if order < 2 or self.itemsize < 4 else 0  # It is packed, or widened.
        # The input's gradient comes in a second part if some operators carry it through whole.
        parts = 1 + (plan.pool.max_rank == order and not self.holds_input)
        inner = replace(self, grad=self.grad and self.input_grad)
        pooling = inner.step(copied + 2 * pooled, whole * (order < 2), parts * whole + 2 * pooled)
        mixing = self._mix(plan, in_channels, out_channels, top, inner.grad)
        if not inner.grad:
            mixing = mixing.beside(copied + pooled)
        return inner.route(plan.pool, order, in_channels, True) + pooling + mixing

    def project(self, plan: LinearPlan, in_channels: int, out_channels: int) -> Usage:
        """A linear map whose input is already pooled."""
        order, forms = plan.broadcast.order, self.forms(plan.pool, plan.pool.max_rank, in_channels)
        mixing = self._mix(plan, in_channels, out_channels, order, self.grad)
        return mixing.beside(0 if self.grad else forms) + self._finish(plan, out_channels)

    def linear(self, plan: LinearPlan, in_channels: int, out_channels: int) -> Usage:
        lifting = self.lift(plan, in_channels, out_channels, plan.broadcast.order)
        return lifting + self._finish(plan, out_channels)

    def product(self, plan: ProductPlan, channels: int) -> Usage:
        """From the factors to a projection's input."""
        rows, top = self.census.rows, plan.pool.max_rank
        results = sum(count * rows(rank) for (rank, _), count in plan.shapes.items())
        work = sum(count * rows(indices) for (_, indices), count in plan.shapes.items())
        gathered = sum(rows(order) for _, order in plan.gathers)
        saved = sum(map(rows, plan.temporaries))
        highest = max((order for _, order in plan.gathers), default=0)
        forms, largest = self.forms(plan.pool, top, channels), self.size(highest, channels)
        copies = forms if self.grad else 2 * forms  # The projection prices those that it saves.
        forward = results + gathered + (saved if self.grad else 0)
        step = self.step(
            self.bytes(channels * forward) + max(copies, 2 * largest),
            self.bytes(channels * saved),
            self.bytes(channels * results) + max(copies, 4 * largest),
            channels * (work + saved),
        )
        step += Usage(tables=tuple(Tables(each.axes, order, 1) for each, order in plan.gathers))
        return step + self.route(plan.pool, top, channels, True) + self.layout(highest)

    def _mix(
        self, plan: LinearPlan, in_channels: int, out_channels: int, top: int, to_sources: bool
    ) -> Usage:
        """Each stage's product, with permuted copies on its narrower side."""
        tables, forward, saved, backward = Usage(), 0, 0, 0
        for stage in plan.stages:
            rank, copies = stage.rank, len(stage.permutations)
            sources, targets = len(stage.sources) * in_channels, len(stage.targets) * out_channels
            spread = sources <= targets
            permuted = copies * min(sources, targets) if copies > 1 else 0
            forward += self.size(rank, permuted + (0 if spread and rank else targets))
            own = sources if rank < plan.pool.order else 0  # Or they are the caller's tensor.
            saved += self.size(rank, max(permuted, sources) if spread else own)
            # The weights' gradient needs permuted copies only if the products were permuted.
            permutes_back = self.grad and (to_sources or not spread)
            backward += self.size(rank, permuted * permutes_back + sources * to_sources)
            if copies > 1:
                count = copies * (4 if permutes_back else 2 if spread else 3)
                work = self.census.rows(rank) * permuted
                tables += Usage(work=work, tables=(Tables("permutations", rank, count),))
        out = self.forms(plan.broadcast, top, out_channels)
        return tables + self.step(forward + out, self.narrow(saved), self.narrow(backward) + out)

    def _finish(self, plan: LinearPlan, channels: int) -> Usage:
        """Broadcasting, and the copies that put the result in the caller's order and precision."""
        order = plan.broadcast.order
        copied = self.size(order, channels) if order < 2 or self.itemsize < 4 else 0
        return self.route(plan.broadcast, order, channels, False) + self.step(3 * copied)


@cache
def _layout_tables(order: int) -> tuple[Tables, ...]:
    counts = [GRAPH_TABLES, NODE_TABLES, *(ROW_TABLES + k for k in range(2, order + 1))]
    return tuple(Tables("layout", k, counts[k]) for k in range(order + 1))


@cache
def _route_tables(route: Route, top: int, down: bool, up: bool) -> tuple[tuple[Tables, ...], int]:
    """The tables, and how many of the top order exist twice while they are joined."""
    tables, sums = list(_layout_tables(top)), 0
    for rank in range(top):
        sums = sum(step.summed_axis is not None for step in route.steps(rank))
        diagonals, parents = len(route.steps(rank)) - sums, len(route.forms(rank + 1))
        key = route.order, sums, parents
        if down:
            tables.append(Tables(("down", key), rank + 1, sums))
            tables.append(Tables(("starts", key), rank, sums + 2 * diagonals))
        if up:
            tables.append(Tables(("up", key), rank + 1, sums + parents))
        if rank > 1:
            tables.append(Tables("select", rank + 1, min(sums, factorial(rank + 1))))
    return tuple(tables), sums if down else 0
