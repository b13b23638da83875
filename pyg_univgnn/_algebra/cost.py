"""What a call costs, and the sizes of the graphs on which that depends.

A *census* counts a batch's graphs by size. Kernels plan by it, and it words the size limit's
errors.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

from pyg_univgnn._algebra.options import MAX_DEGREE, check_count


@dataclass(frozen=True)
class Cost:
    """What one layer needs for one batch. In training, a model's layers add up.

    Attributes:
        memory: An estimate of the peak, in bytes, of the call and of any backward pass.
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
        """Let ``sum`` start from 0."""
        return self if zero == 0 else NotImplemented

    def __str__(self) -> str:
        return (
            f"{format_bytes(self.memory)} of memory and {format_count(self.work)} entries of work"
        )


class Census:
    """How many graphs of each size a batch has.

    Attributes:
        groups: A pair ``(n, count)`` for each size, by ascending n.
        merged: How many more graphs have no nodes, and share the rows of one that is counted.
    """

    CHEAPER_LAYER = "lower the order or the channels"

    def __init__(self, groups: Iterable[tuple[int, int]], merged: int = 0) -> None:
        self.groups, self.merged = list(groups), merged
        self._rows: dict[int, int] = {}

    @classmethod
    def of(cls, sizes: Any, merge: bool = True) -> "Census":
        """Return the census of a number of nodes, or of a list, array or tensor of them."""
        sizes = sizes.tolist() if hasattr(sizes, "tolist") else sizes
        sizes = sizes if isinstance(sizes, Iterable) else [sizes]
        counts = Counter(check_count("a size in sizes", n) for n in sizes)
        merged = max(counts[0] - 1, 0) if merge else 0
        return cls(sorted((counts - Counter({0: merged})).items()), merged)

    def times(self, copies: int) -> "Census":
        """Return the census of so many copies of these graphs."""
        if copies == 1:
            return self
        groups = [(n, count * copies if n else 1) for n, count in self.groups if copies]
        return Census(groups).in_graphs(self.num_graphs * copies)

    def in_graphs(self, num_graphs: int) -> "Census":
        """Return this census with as many more empty graphs as make ``num_graphs``."""
        if num_graphs == self.num_graphs:
            return self
        census = object.__new__(type(self))  # It shares the sums that are known.
        vars(census).update(vars(self), merged=num_graphs - self.rows(0))
        return census

    @property
    def num_graphs(self) -> int:
        return self.rows(0) + self.merged

    @property
    def num_empty(self) -> int:
        return self.num_graphs - sum(count for n, count in self.groups if n)

    @property
    def largest(self) -> int:
        return self.groups[-1][0] if self.groups else 0

    def rows(self, order: int) -> int:
        """Return the sum of n^order over the graphs."""
        if order not in self._rows:
            self._rows[order] = sum(count * n**order for n, count in self.groups)
        return self._rows[order]

    def ways_to_shrink(self) -> Iterator[str]:
        if 2 * self.num_empty > self.num_graphs:
            yield f"number the graphs in batch from 0 without gaps, as {self.num_empty} are empty"
        if self.num_graphs == 1:
            yield "pass batch, if these are several graphs"
        else:
            yield "make smaller batches with BudgetBatchSampler"
        yield "cut large graphs into subgraphs"
        yield "keep only local pairs, with KroneckerConv or hops="

    def __str__(self) -> str:
        if self.num_graphs == 1:
            return f"one graph of {self.largest} nodes"
        return f"{self.rows(1)} nodes in {self.num_graphs} graphs of up to {self.largest} nodes"


class Reach(Census):
    """The census of local pairs. Its ``groups`` count the nodes at which n pairs begin.

    No connected pattern of k nodes occurs more than ``rows(k)`` times (Sidorenko 1994). Of three
    nodes, though, a product needs only the triangles, and ``rows(3)`` counts its *steps*: for each
    pair, the length of the shorter of its two rows.

    Attributes:
        degree: The largest degree of a node.
        exact: False while the search for the pairs goes on, and may find more.
        edge_triples: The steps of the pairs that are at most a hop apart.
        near: How many pairs are known to be at most a hop apart.
    """

    CHEAPER_LAYER = "lower the channels"

    def __init__(
        self,
        groups: Iterable[tuple[int, int]],
        hops: int,
        degree: int,
        exact: bool = True,
        near: int = 0,
        steps: tuple[int, int] | None = None,
    ) -> None:
        """``steps`` are ``rows(3)`` and ``edge_triples``. By default each group is of cliques."""
        super().__init__(groups)
        self.hops, self.degree, self.exact, self.near, self._rows[0] = hops, degree, exact, near, 0
        self._rows[3], self.edge_triples = steps or (self.rows(3), self.rows(3))

    def rows(self, order: int) -> int:
        if order not in self._rows:
            self._rows[order] = sum(count * n ** (order - 1) for n, count in self.groups)
        return self._rows[order]

    def ways_to_shrink(self) -> Iterator[str]:
        if self.hops > 1:
            yield "lower hops"
        if self.degree > MAX_DEGREE and self.rows(2) > 2 * self.near:
            yield "set or lower max_degree, above which a node keeps only its edges"
        yield "sample fewer neighbours with NeighborLoader, or remove edges of the largest hubs"
        yield "make smaller batches, with BudgetBatchSampler at order=1"

    def __str__(self) -> str:
        pairs = f"{'' if self.exact else 'at least '}{format_count(self.rows(2))} pairs"
        hops = "1 hop" if self.hops == 1 else f"{self.hops} hops"
        degree = f"a largest degree of {self.degree}"
        return f"{self.rows(1)} nodes, with {pairs} within {hops} and {degree},"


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
