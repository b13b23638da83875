"""Factor a basis into pool, mix and broadcast."""

from collections import Counter
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import groupby
from typing import NamedTuple

from pyg_univgnn.algebra.basis import Basis, Operator
from pyg_univgnn.algebra.partitions import renumber
from pyg_univgnn.algebra.pooling import Pooling, Route


class Factors(NamedTuple):
    """An operator as: pool ``source``, permute the axes that are left, broadcast to ``target``."""

    rank: int
    permutation: tuple[int, ...]
    source: Pooling
    target: Pooling


@dataclass(frozen=True)
class Stage:
    """The operators that carry ``rank`` axes across: every permutation, source and target."""

    rank: int
    permutations: tuple[tuple[int, ...], ...]
    sources: tuple[Pooling, ...]
    targets: tuple[Pooling, ...]
    operators: tuple[int, ...]
    """Places in the basis, as a flattened ``[permutations, sources, targets]`` grid."""

    @cached_property
    def inverses(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(map(axes.index, range(self.rank))) for axes in self.permutations)


@dataclass(frozen=True)
class LinearPlan:
    """How to apply a whole basis with one matrix product for each rank."""

    pool: Route
    stages: tuple[Stage, ...]
    broadcast: Route
    fan_in: tuple[int, ...]
    """For each operator, the inverse of its share in the variance of a new layer's output."""


@dataclass(frozen=True)
class HiddenPlan:
    """How to go through a hidden tensor, from a lift's output to a projection's input.

    The tensor is given by its *pieces*: the forms of ``broadcast`` at ``in_rank``, which add up
    to it. It is read as the forms of ``pool`` at ``out_rank``.
    """

    order: int
    broadcast: Route
    in_rank: int
    pool: Route
    out_rank: int

    @property
    def streamed(self) -> bool:
        return self.order > max(self.in_rank, self.out_rank)


def factor(operator: Operator) -> Factors:
    shared = set(operator.inputs) & set(operator.outputs)

    def side(labels: tuple[int, ...]) -> tuple[Pooling, list[int]]:
        blocks = list(dict.fromkeys(labels))
        kept = tuple(place for place, block in enumerate(blocks) if block in shared)
        return Pooling(renumber(labels), kept), [blocks[place] for place in kept]

    source, source_axes = side(operator.inputs)
    target, target_axes = side(operator.outputs)
    return Factors(len(shared), tuple(map(target_axes.index, source_axes)), source, target)


@cache
def plan_linear(basis: Basis) -> LinearPlan:
    factors = [factor(operator) for operator in basis]
    stages = []
    by_factors = sorted(range(len(basis)), key=factors.__getitem__)
    for rank, group in groupby(by_factors, key=lambda place: factors[place].rank):
        places = tuple(group)
        _, *columns = zip(*(factors[place] for place in places), strict=True)
        permutations, sources, targets = (tuple(sorted(set(column))) for column in columns)
        stages.append(Stage(rank, permutations, sources, targets, places))
    # Ranks share the variance equally. Otherwise the many operators that average nearly
    # everything away would leave little to the few that carry entries through.
    peers = Counter((each.rank, each.target.pattern) for each in factors)
    return LinearPlan(
        pool=Route(basis.in_order, stages[-1].rank),
        stages=tuple(stages),
        broadcast=Route(basis.out_order, stages[-1].rank),
        fan_in=tuple(len(stages) * peers[each.rank, each.target.pattern] for each in factors),
    )


def plan_hidden(in_order: int, order: int, out_order: int) -> HiddenPlan:
    # Going no lower than one row a node keeps each sum over tiles short.
    return HiddenPlan(
        order=order,
        broadcast=Route(order, min(in_order, order)),
        in_rank=min(max(in_order, 1), order),
        pool=Route(order, min(out_order, order)),
        out_rank=min(max(out_order, 1), order),
    )
