"""Which row is which pair, in a tensor that keeps only the pairs within some hops."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyg_univgnn.algebra.cost import Reach


class Support:
    """Pairs (i, j) in the caller's node ids, sorted. With (i, j) it has (j, i), and every (i, i).

    The tables are rows of two matrices, so that an operator takes them as two arguments.
    """

    lacks_batch = False
    """Whether the edges look like several graphs that came without ``batch``."""

    def __init__(self, pairs: Tensor, nodes: Tensor, hops: int = 0) -> None:
        self.pairs, self.nodes, self.hops = pairs, nodes, hops

    @property
    def index(self) -> Tensor:
        return self.pairs[:2]

    @property
    def transposed(self) -> Tensor:
        """For each pair, the row of its reverse."""
        return self.pairs[2]

    @property
    def distance(self) -> Tensor:
        return self.pairs[3]

    @property
    def starts(self) -> Tensor:
        """For each node, the first of the pairs that begin with it."""
        return self.nodes[0]

    @property
    def lengths(self) -> Tensor:
        """For each node, how many pairs begin with it."""
        return self.nodes[1]

    @property
    def diagonal(self) -> Tensor:
        return self.nodes[2]

    @property
    def degree(self) -> Tensor:
        """For each node, how many others an edge joins it to."""
        return self.nodes[3]

    def num_rows(self, order: int) -> int:
        return (self.pairs if order == 2 else self.nodes).size(1)

    def check_rows(self, values: Tensor, order: int) -> None:
        """A compiled loop would read past a smaller tensor."""
        if values.size(0) != self.num_rows(order):
            raise ValueError(f"values has {len(values)} rows, expected {self.num_rows(order)}")

    def keys(self, index: Tensor) -> Tensor:
        """Numbers that sort as these pairs do."""
        return index[0] * self.num_rows(1) + index[1]

    def locate(self, index: Tensor, keys: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A row for each pair of ``index [2, M]``, and whether it is that pair's.

        The last pair is the greatest there can be, so no search runs past it.
        """
        keys, wanted = self.keys(self.index) if keys is None else keys, self.keys(index)
        rows = torch.searchsorted(keys, wanted)
        return rows, keys[rows] == wanted

    @cached_property
    def reach(self) -> Reach:
        return count_reach(self.lengths, self.hops, self.degree)

    def to(self, device: torch.device) -> "Support":
        return Support(self.pairs.to(device), self.nodes.to(device), self.hops)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Support) or self.pairs.device != other.pairs.device:
            return False
        return self.pairs is other.pairs or self.pairs.equal(other.pairs)

    def __hash__(self) -> int:
        return 0  # Its sizes may be symbols.

    def __reduce__(self) -> tuple[Any, ...]:
        return Support, (self.pairs, self.nodes, self.hops)


def count_reach(lengths: Tensor, hops: int, degree: Tensor, exact: bool = True) -> Reach:
    counts = enumerate(torch.bincount(lengths).tolist())
    near = int(degree.sum()) + len(degree), int(((degree + 1) * lengths).sum())
    return Reach([each for each in counts if each[1]], hops, largest(degree), exact, near=near)


def largest(counts: Tensor) -> int:
    return int(counts.max()) if len(counts) else 0
