"""Derive the pooled forms of an outer product from its factors, two at a time."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, combinations, pairwise
from typing import NamedTuple

from pyg_univgnn.algebra.pooling import Pooling, Route


class Operand(NamedTuple):
    source: int
    """A place among the factors, followed by the results of the steps."""
    axes: tuple[int, ...]
    """The index on each axis. One that repeats takes a diagonal."""


class Contraction(NamedTuple):
    """An einsum within each graph and channel. It keeps the first ``rank`` of its indices."""

    operands: tuple[Operand, ...]
    rank: int
    indices: int

    @property
    def is_matrix_product(self) -> bool:
        """Whether a tensor of all the indices would be larger than the operands and the result."""
        return self.indices > max(self.rank, *(len(each.axes) for each in self.operands))

    @property
    def is_triangle(self) -> bool:
        """Whether it is the product of two matrices."""
        sides = sorted(sorted(each.axes) for each in self.operands)
        return self.rank == 2 and sides == [[0, 2], [1, 2]]


@dataclass(frozen=True)
class ProductPlan:
    """The steps from the factors to the forms of ``pool`` at its ``max_rank``."""

    pool: Route
    steps: tuple[Contraction, ...]
    forms: tuple[int, ...]
    """The ``source`` of each form."""

    @cached_property
    def shapes(self) -> Counter[tuple[int, int]]:
        """How many steps have each ``rank`` and number of ``indices``."""
        return Counter((step.rank, step.indices) for step in self.steps)

    @cached_property
    def gathers(self) -> set[tuple[Operand, int]]:
        """Each operand that is rearranged row by row, and the order that it then has."""
        return {
            (each, step.indices)
            for step in self.steps
            for each in step.operands
            if not step.is_matrix_product and each.axes != tuple(range(step.indices))
        }

    @cached_property
    def temporaries(self) -> list[int]:
        """The order of each rearranged operand that is kept for the backward pass."""
        shared, own = set(), []
        for step in self.steps:
            if step.is_matrix_product:
                own += [len(each.axes) for each in step.operands]
            elif len(step.operands) > 1:
                whole = tuple(range(step.indices))
                shared |= {(each, step.indices) for each in step.operands if each.axes != whole}
        return own + [indices for _, indices in shared]


@cache
def plan_product(orders: tuple[int, ...], out_order: int) -> ProductPlan:
    route, planner = Route(sum(orders), min(sum(orders), out_order)), _Planner(orders)
    forms = tuple(map(planner.pool, route.forms(route.max_rank)))
    return ProductPlan(route, tuple(planner.sources), forms)


class _Planner:
    """Numbers the indices of each step in one way, so that forms share their equal steps."""

    def __init__(self, orders: Sequence[int]) -> None:
        self.spans = list(pairwise(accumulate(orders, initial=0)))
        self.sources: dict[Contraction, int] = {}

    def pool(self, form: Pooling) -> int:
        """Shrink each factor alone, then always join the two that leave the smallest tensor."""
        pending = [Operand(t, form.pattern[a:b]) for t, (a, b) in enumerate(self.spans)]
        for place in range(len(pending)):
            pending[place] = self._step([pending[place]], _left(pending, (place,), form))
        while len(pending) > 1:
            pair = min(
                combinations(range(len(pending)), 2),
                key=lambda pair: len(_left(pending, pair, form)),
            )
            joined = self._step([pending[place] for place in pair], _left(pending, pair, form))
            pending = [joined, *(each for place, each in enumerate(pending) if place not in pair)]
        return pending[0].source

    def _step(self, operands: Sequence[Operand], kept: tuple[int, ...]) -> Operand:
        if len(operands) == 1 and sorted(operands[0].axes) == list(kept):
            return operands[0]
        blocks = list(dict.fromkeys((*kept, *(b for each in operands for b in each.axes))))
        renamed = (Operand(source, tuple(map(blocks.index, axes))) for source, axes in operands)
        step = Contraction(tuple(sorted(renamed)), len(kept), len(blocks))
        return Operand(self.sources.setdefault(step, len(self.spans) + len(self.sources)), kept)


def _left(operands: Sequence[Operand], chosen: Sequence[int], form: Pooling) -> tuple[int, ...]:
    """The blocks of the chosen operands that cannot be summed yet, in ascending order."""
    inside, needed = set[int](), set(form.kept)
    for place, operand in enumerate(operands):
        (inside if place in chosen else needed).update(operand.axes)
    return tuple(sorted(inside & needed))
