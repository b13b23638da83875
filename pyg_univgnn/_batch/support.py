"""Which row is which pair, in a tensor that keeps only the pairs within some hops."""

from functools import cached_property
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from pyg_univgnn._algebra.cost import Reach
from pyg_univgnn._batch.tables import Mirror, TableOwner, ids_of, mirrored, same_ids, table
from pyg_univgnn._batch.tracing import is_traced, uncompiled
from pyg_univgnn._batch.transfer import HOST, Ids, upload

Vectors = TypeVar("Vectors", Tensor, Ids)

_originals: "WeakValueDictionary[int, Support]" = WeakValueDictionary()
"""By the memory of their ``nodes``, which is all that a checkpoint's copy has in common."""


class Support(TableOwner):
    """Pairs (i, j) in the caller's node ids, sorted. With (i, j) it has (j, i), and every (i, i).

    The tables are rows of two matrices, so that an operator takes them as two arguments.
    """

    def __init__(self, pairs: Tensor, nodes: Tensor, hops: int = 0) -> None:
        super().__init__()
        self.pairs, self.nodes, self.hops = pairs, nodes, hops

    @classmethod
    def from_host(cls, pairs: Tensor, nodes: Tensor, hops: int, device: torch.device) -> "Support":
        """An :attr:`original`, from tables that never change."""
        # A loader may have made them in inference mode, and a backward pass could not save those.
        pairs, nodes = (each.clone() if each.is_inference() else each for each in (pairs, nodes))
        support = cls(mirrored(pairs, device), mirrored(nodes, device), hops)
        vars(support)["_memory"] = memory = support.nodes.untyped_storage()
        _originals[id(memory)] = support
        return support

    @property
    def original(self) -> "Support":
        """An operator gets only the two matrices. This has what is known of them, if anything."""
        if is_traced():
            return self
        return _originals.get(id(self.nodes.untyped_storage()), self)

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

    def keys(self, index: Vectors) -> Vectors:
        """Numbers that sort as these pairs do."""
        return index[0] * self.num_rows(1) + index[1]

    def locate(self, index: Tensor, keys: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A row for each pair of ``index [2, M]``, and whether it is that pair's.

        The last pair is the greatest there can be, so no search runs past it.
        """
        keys, wanted = self.keys(self.index) if keys is None else keys, self.keys(index)
        rows = torch.searchsorted(keys, wanted)
        return rows, keys[rows] == wanted

    def rows_of(self, index: Tensor) -> Tensor:
        """Of pairs that are known to be here. On the host, NumPy finds them in half the time."""
        if is_traced() or not index.is_cpu:
            return self.locate(index)[0]
        keys, wanted = self.keys(self.pairs.numpy()), self.keys(index.numpy())
        return upload(keys.searchsorted(wanted), index.device)

    @cached_property
    def reach(self) -> Reach:
        _, lengths, _, degree = ids_of(self.original.nodes)
        return count_reach(lengths, self.hops, degree)

    @uncompiled
    def to(self, device: torch.device) -> "Support":
        with torch.inference_mode(False):
            pairs, nodes = (upload(ids_of(each), HOST) for each in (self.pairs, self.nodes))
            return Support.from_host(pairs, nodes, self.hops, device)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Support) or self.pairs.device != other.pairs.device:
            return False
        return self.pairs is other.pairs or same_ids(ids_of(self.pairs), ids_of(other.pairs))

    def __hash__(self) -> int:
        return 0  # Its sizes may be symbols.

    def __reduce__(self) -> tuple[Any, ...]:
        return Support, (self.pairs, self.nodes, self.hops)


@table
def near_pairs(support: Support) -> tuple[Tensor, Tensor]:
    """The rows of the pairs that are at most a hop apart, and those pairs."""
    if is_traced():
        rows = (support.distance <= 1).nonzero().squeeze(1)
        return rows, support.index.index_select(1, rows)
    pairs, device = ids_of(support.pairs), support.pairs.device
    near = (pairs[3] <= 1).nonzero()[0]
    return upload(near, device), Mirror(pairs[:2].take(near, axis=1), {}).to(device)


def count_reach(lengths: Ids, hops: int, degree: Ids, exact: bool = True) -> Reach:
    counts = enumerate(np.bincount(lengths).tolist())
    groups = [each for each in counts if each[1]]
    return Reach(groups, hops, int(degree.max(initial=0)), exact, int((degree + 1) @ lengths))
