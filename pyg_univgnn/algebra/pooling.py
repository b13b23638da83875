"""The pooled forms of a tensor, and the cheapest way to derive them from one another.

Broadcasting is the adjoint of pooling, so one description serves both: read a route from its
roots to pool, and from its leaves to broadcast.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from pyg_univgnn.algebra.partitions import Partition, num_blocks


class Pooling(NamedTuple):
    """Take the diagonal on which each block of ``pattern`` is tied; sum the blocks not ``kept``."""

    pattern: Partition
    kept: tuple[int, ...]

    @classmethod
    def identity(cls, order: int) -> "Pooling":
        return cls(tuple(range(order)), tuple(range(order)))

    @property
    def rank(self) -> int:
        """The order of the pooled tensor."""
        return len(self.kept)

    @property
    def summed(self) -> tuple[int, ...]:
        return tuple(block for block in range(num_blocks(self.pattern)) if block not in self.kept)


class Step(NamedTuple):
    """``child`` is ``parent`` summed over the block ``summed``, or its diagonal if that is None."""

    child: Pooling
    parent: Pooling
    summed: int | None


@dataclass(frozen=True)
class Route:
    """A forest whose ``steps``, parents first, derive the ``leaves`` from the ``roots``."""

    roots: tuple[Pooling, ...]
    steps: tuple[Step, ...]
    leaves: tuple[Pooling, ...]


def route(leaves: Iterable[Pooling], max_rank: int | None = None) -> Route:
    """The route to ``leaves`` from the whole tensor, or from pooled forms up to ``max_rank``."""
    leaves = tuple(leaves)
    roots: set[Pooling] = set()
    steps: set[Step] = set()
    for form in leaves:
        # Always restoring the last summed block makes the leaves share most of their ancestors.
        while form.summed and form.rank != max_rank:
            block = form.summed[-1]
            parent = Pooling(form.pattern, tuple(sorted((*form.kept, block))))
            steps.add(Step(form, parent, block))
            form = parent
        whole = Pooling.identity(len(form.pattern))
        if max_rank is None and form != whole:
            steps.add(Step(form, whole, None))
            form = whole
        roots.add(form)
    # Diagonals come first, so that a broadcast reaches them last, when there is a tensor to add to.
    ordered = sorted(steps, key=lambda step: (len(step.child.summed), step.child))
    return Route(tuple(sorted(roots)), tuple(ordered), leaves)
