"""Price a plan from the graphs' sizes alone."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from math import ceil, comb
from typing import Any, Literal

from pyg_univgnn.algebra.contraction import ProductPlan
from pyg_univgnn.algebra.options import check_count
from pyg_univgnn.algebra.partitions import partitions
from pyg_univgnn.algebra.plan import HiddenPlan, LinearPlan
from pyg_univgnn.algebra.pooling import Route

INDEX_BYTES = 8

LAYOUT_TABLES = 6
"""Index tables that a batch keeps for the rows of any order, beside those of the routes."""

CPU_TILE_ENTRIES = 2**20
"""Large enough to hide the cost of dispatching a tile's operations, small enough for the cache.

An accelerator's larger tiles add up to a gigabyte, which is not priced.
"""


@dataclass(frozen=True)
class Cost:
    """What one layer needs for one batch. The costs of a model's layers add up.

    Attributes:
        memory: Roughly the peak, in bytes, of a forward and a backward pass.
        work: The tensor entries that a forward pass computes, stored or not, weighted by how
            slow they are.

    >>> print(Cost(1_200_000, 10**6) + Cost(300_000, 10**6))
    1.5 MB of memory and 2e+6 entries of work
    """

    memory: int = 0
    work: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.memory + other.memory, self.work + other.work)

    def __radd__(self, zero: Literal[0]) -> "Cost":
        """For ``sum``."""
        return self if zero == 0 else NotImplemented

    def __str__(self) -> str:
        return (
            f"{format_bytes(self.memory)} of memory and {format_count(self.work)} entries of work"
        )


class Census:
    """How many graphs of each size a batch has."""

    def __init__(self, groups: Iterable[tuple[int, int]]) -> None:
        self.groups = list(groups)
        """``(n, count)``, by ascending n."""
        self._rows: dict[int, int] = {}

    @classmethod
    def of(cls, sizes: Any) -> "Census":
        """From the nodes in one graph, or in each of several."""
        sizes = sizes.tolist() if hasattr(sizes, "tolist") else sizes
        each = sizes if isinstance(sizes, Iterable) else [sizes]
        return cls(sorted(Counter(check_count("a size in sizes", n) for n in each).items()))

    @property
    def largest(self) -> int:
        return self.groups[-1][0] if self.groups else 0

    def rows(self, order: int) -> int:
        """The sum of n^order."""
        if order not in self._rows:
            self._rows[order] = sum(count * n**order for n, count in self.groups)
        return self._rows[order]

    def __str__(self) -> str:
        if self.rows(0) == 1:
            return f"one graph of {self.largest} nodes"
        return f"{self.rows(1)} nodes in {self.rows(0)} graphs of up to {self.largest} nodes"


@dataclass(frozen=True)
class Pricer:
    """Prices the parts of a layer for one batch and one floating-point width."""

    census: Census
    itemsize: int

    def matrix(self, rows: int, channels: int, tables: int = 0) -> Cost:
        """A stored matrix, its gradient, and some index tables of as many rows."""
        # Narrower input is pooled in single precision.
        row_bytes = 2 * channels * max(self.itemsize, 4) + tables * INDEX_BYTES
        return Cost(rows * row_bytes, rows * channels)

    def tensor(self, order: int, channels: int) -> Cost:
        return self.matrix(self.census.rows(order), channels, LAYOUT_TABLES)

    def route(self, route: Route, top: int, channels: int) -> Cost:
        """The route's forms of every rank up to ``top``, and the tables between the ranks."""
        total, below = Cost(), 0
        for rank in range(top + 1):
            forms = len(route.forms(rank))
            total += self.matrix(self.census.rows(rank), forms * channels, forms + 2 * below)
            below = forms
        return total

    def mix(self, plan: LinearPlan, in_channels: int, out_channels: int) -> Cost:
        """The permuted copies on the narrower side of each stage's product."""
        total = Cost()
        for stage in plan.stages[2:]:
            width = min(len(stage.sources) * in_channels, len(stage.targets) * out_channels)
            copies = len(stage.permutations)
            total += self.matrix(self.census.rows(stage.rank), copies * width, 2 * copies)
        return total

    def lift(self, plan: LinearPlan, in_channels: int, out_channels: int) -> Cost:
        """A linear map whose output is not formed."""
        pooling = self.route(plan.pool, plan.pool.order, in_channels)
        return pooling + self.mix(plan, in_channels, out_channels)

    def project(self, plan: LinearPlan, in_channels: int, out_channels: int) -> Cost:
        """A linear map whose input is already pooled."""
        broadcasting = self.route(plan.broadcast, plan.broadcast.order, out_channels)
        return self.mix(plan, in_channels, out_channels) + broadcasting

    def linear(self, plan: LinearPlan, in_channels: int, out_channels: int) -> Cost:
        pooling = self.route(plan.pool, plan.pool.order, in_channels)
        return pooling + self.project(plan, in_channels, out_channels)

    def hidden(self, plan: HiddenPlan, channels: int, stored: bool = False) -> Cost:
        """From a lift's terms to a projection's input."""
        if stored or not plan.streamed:
            whole = self.route(plan.broadcast, plan.order, channels)
            return whole + self.route(plan.pool, plan.order, channels)
        entries = self.census.rows(plan.order) * channels
        # From order 5 on, the time goes to a tile's Bell(k) diagonals and not to its entries.
        weight = ceil(len(partitions(plan.order)) / len(partitions(4)))
        return (
            self.route(plan.broadcast, plan.in_rank, channels)
            + Cost(self.matrix(min(entries, CPU_TILE_ENTRIES), 2).memory, weight * entries)
            + self.route(plan.pool, plan.out_rank, channels)
        )

    def product(self, plan: ProductPlan, channels: int) -> Cost:
        """From the factors to a projection's input."""
        total = self.route(plan.pool, plan.pool.max_rank, channels)
        for (rank, indices), count in plan.shapes.items():
            memory = self.matrix(self.census.rows(rank), count * channels).memory
            total += Cost(memory, self.census.rows(indices) * count * channels)
        copies = self.matrix(sum(map(self.census.rows, plan.temporaries)), channels)
        return total + Cost(copies.memory // 2, copies.work)  # Their gradients are short-lived.

    def clique(self, order: int, channels: int) -> Cost:
        """A product over cliques of this many nodes, with its factors."""
        stored = self.matrix(self.census.rows(2), comb(order, 2) * channels)
        return stored + Cost(work=self.census.rows(order) * channels)


def format_count(count: float) -> str:
    if count < 1000:
        return f"{count:.3g}"
    # The sum of n^order can pass the range of a float.
    return f"{Decimal(f'{Decimal(count):.2e}').normalize():e}"


def format_bytes(count: float) -> str:
    for power, unit in enumerate(("bytes", "kB", "MB", "GB", "TB")):
        if count < 999.5 * 1000**power:
            return f"{count / 1000**power:.3g} {unit}"
    return f"{format_count(count)} bytes"
