"""Factor a basis into pool, mix and broadcast."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count, cycle, permutations, product

from pyg_univgnn._algebra.basis import Basis
from pyg_univgnn._algebra.partitions import Partition, num_blocks, partitions
from pyg_univgnn._algebra.pooling import Pooling, Route


@dataclass(frozen=True)
class Stage:
    """The operators that carry ``rank`` axes across: every permutation, source and target."""

    rank: int
    permutations: tuple[tuple[int, ...], ...]
    sources: tuple[Pooling, ...]
    targets: tuple[Pooling, ...]
    operators: tuple[int, ...]
    """Places in the basis, as a flattened ``[permutations, sources, targets]`` grid."""

    def with_targets(self) -> Iterator[tuple[int, Pooling]]:
        """Each operator's place in the basis, and its target."""
        return zip(self.operators, cycle(self.targets))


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
        """Whether the tensor is larger than all that goes in and comes out, and so not stored."""
        return self.order > max(self.in_rank, self.out_rank)


@cache
def plan_linear(basis: Basis) -> LinearPlan:
    top = min(basis.in_order, basis.out_order)
    pool, broadcast = Route(basis.in_order, top), Route(basis.out_order, top)
    place_of = {p: place for place, p in enumerate(partitions(basis.in_order + basis.out_order))}
    stages, fan_in = [], [0] * len(basis)
    for rank in range(top + 1):
        grid = tuple(permutations(range(rank))), pool.forms(rank), broadcast.forms(rank)
        stages.append(Stage(rank, *grid, tuple(place_of[each] for each in _join(*grid))))
        # Ranks share the variance equally. Otherwise the many operators that average nearly
        # everything away would leave little to the few that carry entries through.
        peers = Counter(target.pattern for target in grid[2])
        for place, target in stages[-1].with_targets():
            fan_in[place] = (top + 1) * len(grid[0]) * len(grid[1]) * peers[target.pattern]
    return LinearPlan(pool, tuple(stages), broadcast, tuple(fan_in))


def _join(
    permutations: Sequence[tuple[int, ...]], sources: Sequence[Pooling], targets: Sequence[Pooling]
) -> Iterator[Partition]:
    """The operators that pool a source, permute the axes left, and broadcast to a target."""
    all_kept, blocks = {target.kept for target in targets}, range(len(targets[0].pattern))
    for axes, source in product(permutations, sources):
        labels = {}
        for kept in all_kept:
            carried = {kept[axis]: block for axis, block in zip(axes, source.kept, strict=True)}
            fresh = count(num_blocks(source.pattern))
            labels[kept] = [carried[block] if block in carried else next(fresh) for block in blocks]
        for pattern, kept in targets:
            yield source.pattern + tuple(map(labels[kept].__getitem__, pattern))


def plan_hidden(in_order: int, order: int, out_order: int) -> HiddenPlan:
    # Going no lower than one row a node keeps each sum over tiles short.
    return HiddenPlan(
        order=order,
        broadcast=Route(order, min(in_order, order)),
        in_rank=min(max(in_order, 1), order),
        pool=Route(order, min(out_order, order)),
        out_rank=min(max(out_order, 1), order),
    )


def max_steps(order: int) -> int:
    """The edges of the longest walk that an entry of a hidden tensor of this order lies on."""
    return max(order - 1, 1)
