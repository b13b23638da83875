"""The basis of permutation-equivariant linear maps between two tensor orders."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

from pyg_univgnn._algebra.options import check_count
from pyg_univgnn._algebra.partitions import Partition, partitions

MAX_POSITIONS = 10
"""Bell(10) is 115,975 operators, and each further position multiplies that by six or more."""


@dataclass(frozen=True)
class Operator:
    """One basis operator: a partition of the input positions followed by the output positions."""

    partition: Partition
    in_order: int

    @property
    def inputs(self) -> tuple[int, ...]:
        """The block of each input position."""
        return self.partition[: self.in_order]

    @property
    def outputs(self) -> tuple[int, ...]:
        """The block of each output position."""
        return self.partition[self.in_order :]

    def __repr__(self) -> str:
        sides = self.inputs, self.outputs
        return "->".join("".join(chr(ord("i") + block) for block in side) for side in sides)


@dataclass(frozen=True)
class Basis(Sequence[Operator]):
    """The Bell(``in_order + out_order``) equivariant operators, in the order of the weights.

    It is an immutable sequence, and needs no torch. Each operator has its ``partition``, and prints
    as the equation by which :func:`einsum` applies it. Here and in every layer, the two orders of a
    map may add up to at most 10.

    >>> list(Basis(2, 1))
    [ii->i, ii->j, ij->i, ij->j, ij->k]
    """

    in_order: int
    out_order: int

    def __post_init__(self) -> None:
        total = check_count("in_order", self.in_order) + check_count("out_order", self.out_order)
        if total > MAX_POSITIONS:
            highest = max(self.in_order, self.out_order)
            raise ValueError(
                f"a map from order {self.in_order} to order {self.out_order} has Bell({total}) "
                f"operators, and one graph of 10 nodes needs 10^{highest} entries of memory or "
                f"work for each channel. Lower the order: the two may add up to at most "
                f"{MAX_POSITIONS}, whatever the size limits"
            )

    @property
    def _partitions(self) -> tuple[Partition, ...]:
        return partitions(self.in_order + self.out_order)

    def __len__(self) -> int:
        return len(self._partitions)

    @overload
    def __getitem__(self, index: int) -> Operator: ...

    @overload
    def __getitem__(self, index: slice) -> tuple[Operator, ...]: ...

    def __getitem__(self, index: int | slice) -> Operator | tuple[Operator, ...]:
        if isinstance(index, slice):
            return tuple(Operator(blocks, self.in_order) for blocks in self._partitions[index])
        return Operator(self._partitions[index], self.in_order)
