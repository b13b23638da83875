"""The pooled forms of a tensor, and how each derives from one of the next higher rank.

A *form* of a tensor is a diagonal of it, summed over some axes. Its *rank* is the number of axes
that are left. A matrix has three forms of rank 1: its diagonal, its row sums and its column sums.

Broadcasting is the adjoint of pooling, so one description serves both: go down a route to pool,
and up it to broadcast.
"""

from functools import cache
from itertools import combinations
from typing import NamedTuple

from pyg_univgnn._algebra.partitions import Partition, num_blocks, partitions, renumber


class Pooling(NamedTuple):
    """A form: the diagonal that ties each block of ``pattern``, summed to the ``kept`` blocks."""

    pattern: Partition
    kept: tuple[int, ...]

    @property
    def rank(self) -> int:
        return len(self.kept)

    @property
    def summed(self) -> tuple[int, ...]:
        return tuple(block for block in range(num_blocks(self.pattern)) if block not in self.kept)


class Step(NamedTuple):
    """``child`` is ``parent`` summed over one axis, or a diagonal of it."""

    child: Pooling
    parent: Pooling
    axes: tuple[int, ...]
    """The child's axis for each of the parent's. ``child.rank`` stands for the summed one."""

    @property
    def summed_axis(self) -> int | None:
        """The parent's axis that is summed, or None if the child is a diagonal."""
        return self.axes.index(self.child.rank) if self.child.rank in self.axes else None


class Route(NamedTuple):
    """The way from a tensor of ``order`` to all its pooled forms of up to ``max_rank`` axes.

    The forms of one rank lie side by side in one matrix, so a step between ranks is one gather.
    """

    order: int
    max_rank: int

    @cache  # noqa: B019 (equal routes share an entry, and there are few)
    def forms(self, rank: int) -> tuple[Pooling, ...]:
        """Return a rank's forms, sorted. Above ``max_rank``, these are only the needed parents."""
        if rank > self.max_rank:
            return tuple(sorted({step.parent for step in self.steps(rank - 1)}))
        return tuple(
            Pooling(pattern, kept)
            for pattern in partitions(self.order)
            for kept in combinations(range(num_blocks(pattern)), rank)
        )

    @cache  # noqa: B019
    def steps(self, rank: int) -> tuple[Step, ...]:
        """Return how each form of ``rank`` derives from one of ``rank + 1``."""
        return tuple(map(_step_to, self.forms(rank)))


def _step_to(form: Pooling) -> Step:
    """Return the step from the parent that also keeps the last summed axis, or the last tied one.

    Any axis would do, but with a fixed choice many forms share a parent.
    """
    pattern, kept = form
    if form.summed:
        blocks = tuple(sorted((*kept, form.summed[-1])))
        axes = tuple(kept.index(block) if block in kept else form.rank for block in blocks)
        return Step(form, Pooling(pattern, blocks), axes)
    tied = max(place for place, block in enumerate(pattern) if block in pattern[:place])
    finer = renumber(-1 if place == tied else block for place, block in enumerate(pattern))
    parent = Pooling(finer, tuple(range(num_blocks(finer))))
    return Step(form, parent, tuple(pattern[finer.index(block)] for block in parent.kept))
