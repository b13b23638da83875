"""Which row is which pair, in a tensor that keeps only the pairs within some hops."""

from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from pyg_univgnn._algebra.cost import Reach
from pyg_univgnn._batch.tables import Mirror, TableOwner, ids_of, mirrored, same_ids, table
from pyg_univgnn._batch.tracing import is_traced, uncompiled
from pyg_univgnn._batch.transfer import HOST, Ids, upload

_originals: "WeakValueDictionary[int, Support]" = WeakValueDictionary()
"""Each support by the memory of its ``nodes``, which even a checkpoint's copy of them shares."""


class Support(TableOwner):
    """Pairs (i, j) in the caller's node ids, sorted. With (i, j) it has (j, i), and every (i, i).

    The tables are the rows of ``pairs [4, pairs]`` and ``nodes [4, nodes]``, so that an operator
    takes them as two arguments. The properties name those rows.

    It holds every edge, and the pairs that a path of up to ``hops`` edges joins on which no node,
    the ends included, is a *hub*: one with a degree above ``max_degree``.
    """

    def __init__(
        self, pairs: Tensor, nodes: Tensor, hops: int = 0, max_degree: int | None = None
    ) -> None:
        super().__init__()
        self.pairs, self.nodes, self.hops, self.max_degree = pairs, nodes, hops, max_degree

    @classmethod
    def from_host(
        cls, pairs: Tensor, nodes: Tensor, hops: int, max_degree: int | None, device: torch.device
    ) -> "Support":
        """Return an :attr:`original` on ``device``, from the host's tables, which never change."""
        # A loader may have made them in inference mode, and a backward pass could not save those.
        pairs, nodes = (ids.clone() if ids.is_inference() else ids for ids in (pairs, nodes))
        support = cls(mirrored(pairs, device), mirrored(nodes, device), hops, max_degree)
        vars(support)["_memory"] = memory = support.nodes.untyped_storage()  # Keeps its id.
        _originals[id(memory)] = support
        return support

    @property
    def original(self) -> "Support":
        """The first support of these matrices, whose cached tables an operator can then use."""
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
        """Raise an error for a wrong length: a compiled loop would read past a smaller tensor."""
        if values.size(0) != self.num_rows(order):
            raise ValueError(f"values has {len(values)} rows, expected {self.num_rows(order)}")

    def keys(self, index: Tensor) -> Tensor:
        """Return a number for each pair of ``index [2, M]``, which sorts as the pair does."""
        return index[0] * self.num_rows(1) + index[1]

    def locate(self, index: Tensor, keys: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return a row for each pair of ``index [2, M]``, and whether that row holds the pair."""
        keys, wanted = self.keys(self.index) if keys is None else keys, self.keys(index)
        rows = torch.searchsorted(keys, wanted)  # No key is above the last, which is a node's own.
        return rows, keys[rows] == wanted

    @cached_property
    def reach(self) -> Reach:
        original = self.original
        pairs, nodes = ids_of(original.pairs), ids_of(original.nodes)
        lengths = nodes[1].astype(np.int32)  # The size limit allows for little scratch memory.
        steps = lengths.take(pairs[0])
        np.minimum(steps, lengths.take(pairs[1]), out=steps)
        total = int(steps.sum(dtype=np.int64))
        steps *= pairs[3] <= 1
        return count_reach(nodes[1], self.hops, nodes[3], (total, int(steps.sum(dtype=np.int64))))

    @uncompiled
    def to(self, device: torch.device) -> "Support":
        with torch.inference_mode(False):
            pairs, nodes = (upload(ids_of(matrix), HOST) for matrix in (self.pairs, self.nodes))
            return Support.from_host(pairs, nodes, self.hops, self.max_degree, device)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Support) or self.pairs.device != other.pairs.device:
            return False
        return self.pairs is other.pairs or same_ids(ids_of(self.pairs), ids_of(other.pairs))

    def __hash__(self) -> int:
        return 0  # Its sizes may be symbols.

    def __reduce__(self) -> tuple[Any, ...]:
        return Support, (self.pairs, self.nodes, self.hops, self.max_degree)


class Supports(dict[tuple[int, int | None], Support]):
    """Supports by ``hops`` and ``max_degree``. Unlike a plain dict, it can be weakly referenced."""


@table
def near_pairs(support: Support) -> tuple[Tensor, Tensor]:
    """Return the rows of the pairs that are at most a hop apart, and those pairs ``[2, M]``."""
    if is_traced():
        rows = (support.distance <= 1).nonzero().squeeze(1)
        return rows, support.index.index_select(1, rows)
    pairs, device = ids_of(support.pairs), support.pairs.device
    near = (pairs[3] <= 1).nonzero()[0]
    return upload(near, device), Mirror(pairs[:2].take(near, axis=1), {}).to(device)


def count_reach(
    lengths: Ids, hops: int, degree: Ids, steps: tuple[int, int] | None = None
) -> Reach:
    """Return the summary of a support from which the size limit estimates its cost.

    A search that is still counting knows no ``steps``, but that each pair takes at least one.
    """
    counts = enumerate(np.bincount(lengths).tolist())
    groups = [(length, count) for length, count in counts if count]
    largest, near = int(degree.max(initial=0)), int(degree.sum()) + len(degree)
    return Reach(groups, hops, largest, bool(steps), near, steps or (int(lengths.sum()), near))
