"""Plan a linear map between two orders as three steps: pool, mix and broadcast.

Every basis operator pools its input to some rank, permutes the axes that are left, and broadcasts
them. So one matrix product for each rank applies all the operators of that rank at once.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count, cycle, permutations, product
from math import factorial

from pyg_univgnn._algebra.basis import Basis
from pyg_univgnn._algebra.partitions import Partition, num_blocks, partitions
from pyg_univgnn._algebra.pooling import Pooling, Route


@dataclass(frozen=True)
class Stage:
    """The operators of one rank: one for each permutation, source form and target form."""

    targets: tuple[Pooling, ...]
    operators: tuple[int, ...]
    """Places in the basis, as a flattened ``[permutations, sources, targets]`` grid."""

    def with_targets(self) -> Iterator[tuple[int, Pooling]]:
        """Return each operator's place in the basis, and its target."""
        return zip(self.operators, cycle(self.targets))


@dataclass(frozen=True)
class LinearPlan:
    """The operators of a basis, sorted into stages by ascending rank."""

    stages: tuple[Stage, ...]
    fan_in: tuple[int, ...]
    """For each operator, the inverse of its share in the variance of a new layer's output."""


@dataclass(frozen=True)
class HiddenPlan:
    """How to go through a hidden tensor, which lies between two linear maps.

    Before its activation, the tensor is the sum of its *pieces*: the forms of ``broadcast`` at
    ``in_rank``. The second map reads only the forms of ``pool`` at ``out_rank``.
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

    def channels(self, width: int) -> int:
        """Return the hidden tensor's channels, given the width of the matrix of its pieces."""
        return width // len(self.broadcast.forms(self.in_rank))


@cache
def plan_linear(basis: Basis) -> LinearPlan:
    top = min(basis.in_order, basis.out_order)
    place_of = {p: place for place, p in enumerate(partitions(basis.in_order + basis.out_order))}
    stages, fan_in = [], [0] * len(basis)
    for rank in range(top + 1):
        sources = Route(basis.in_order, top).forms(rank)
        targets = Route(basis.out_order, top).forms(rank)
        stages.append(Stage(targets, tuple(map(place_of.__getitem__, _join(sources, targets)))))
        # Ranks share the variance equally. Otherwise the many operators that average nearly
        # everything away would leave little to the few that carry entries through.
        peers = Counter(target.pattern for target in targets)
        for place, target in stages[-1].with_targets():
            fan_in[place] = (top + 1) * factorial(rank) * len(sources) * peers[target.pattern]
    return LinearPlan(tuple(stages), tuple(fan_in))


def _join(sources: Sequence[Pooling], targets: Sequence[Pooling]) -> Iterator[Partition]:
    """Yield the operators that pool to a source, permute its axes, and broadcast as a target."""
    all_kept, blocks = {target.kept for target in targets}, range(len(targets[0].pattern))
    for axes, source in product(permutations(range(sources[0].rank)), sources):
        # A kept block of the target continues a block of the source. Any other block is new.
        labels = {}
        for kept in all_kept:
            carried = {kept[axis]: block for axis, block in zip(axes, source.kept, strict=True)}
            fresh = count(num_blocks(source.pattern))
            labels[kept] = [carried[block] if block in carried else next(fresh) for block in blocks]
        for pattern, kept in targets:
            yield source.pattern + tuple(map(labels[kept].__getitem__, pattern))


def plan_hidden(in_order: int, order: int, out_order: int) -> HiddenPlan:
    """Return the plan of a hidden tensor of ``order``, between maps from and to these orders."""
    # Neither rank is 0, since a sum for each node is short, and so rounds little.
    return HiddenPlan(
        order=order,
        broadcast=Route(order, min(in_order, order)),
        in_rank=min(max(in_order, 1), order),
        pool=Route(order, min(out_order, order)),
        out_rank=min(max(out_order, 1), order),
    )


def max_steps(order: int) -> int:
    """Return the number of edges in the longest walk that a tuple of this order can hold."""
    return max(order - 1, 1)
