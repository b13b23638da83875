"""Plan an einsum, or all the pooled forms of an outer product, as a few small contractions."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, combinations, pairwise
from math import inf
from string import ascii_letters
from typing import NamedTuple

from pyg_univgnn._algebra.equation import Equation
from pyg_univgnn._algebra.partitions import Partition, num_blocks, renumber
from pyg_univgnn._algebra.pooling import Route

Axes = tuple[int, ...]


class Operand(NamedTuple):
    source: int
    """A place among the factors, followed by the results of the steps."""
    axes: Axes
    """The index on each axis. One that repeats takes a diagonal."""


class Contraction(NamedTuple):
    """An einsum within each graph and channel. It keeps the first ``rank`` of its indices."""

    operands: tuple[Operand, ...]
    rank: int
    indices: int

    @property
    def is_product(self) -> bool:
        """Whether a tensor of all the indices would be larger than the operands and the result."""
        return self.indices > max(self.rank, *(len(each.axes) for each in self.operands))

    @property
    def equation(self) -> Equation:
        inputs = ("".join(ascii_letters[i] for i in each.axes) for each in self.operands)
        return Equation(tuple(inputs), ascii_letters[: self.rank])


class EinsumPlan(NamedTuple):
    """The steps sum. Their ``result`` is then broadcast, and written to a diagonal."""

    steps: tuple[Contraction, ...]
    result: Operand
    """Its axes number the output's different letters."""
    pattern: Partition
    """Which of the output's axes have the same letter."""


class Slicing(NamedTuple):
    """How to run a product two operands at a time, on a few values of one index."""

    sliced: int
    joins: tuple[tuple[Operand, Operand, Axes], ...]
    order: int
    """The most axes that a result has besides ``sliced``."""
    indices: int
    """The most that one join runs over."""


@dataclass(frozen=True)
class ProductPlan:
    """The steps from the factors to the forms of ``pool`` at its ``max_rank``."""

    pool: Route
    steps: tuple[Contraction, ...]
    forms: tuple[int, ...]
    """The ``source`` of each form."""

    def calls(self, num_factors: int) -> tuple[tuple[str, Axes, tuple[Axes, ...]], ...]:
        """Steps with one equation run together: it, their places, and each operand's sources.

        That copies their operands side by side, so a step that shrinks a matrix runs alone.
        """
        depths, groups = [0] * num_factors, defaultdict(list)
        for place, step in enumerate(self.steps, start=num_factors):
            sources = [each.source for each in step.operands]
            depths.append(1 + max(depths[source] for source in sources))
            alone = max(len(each.axes) for each in step.operands) > max(step.rank, 1)
            groups[depths[place], str(step.equation), place * alone].append((place, *sources))
        columns = {key: tuple(zip(*groups[key], strict=True)) for key in sorted(groups)}
        return tuple((equation, own[0], own[1:]) for (_, equation, _), own in columns.items())

    @cached_property
    def passes(self) -> Counter[int]:
        """How often the rows of each order are gone over: for a step, or to rearrange a factor."""
        shared, own = set(), [step.indices for step in self.steps]
        for step in self.steps:
            if step.is_product:
                own += [len(each.axes) for each in step.operands]
            elif len(step.operands) > 1:
                whole = tuple(range(step.indices))
                shared |= {(each, step.indices) for each in step.operands if each.axes != whole}
        return Counter(own + [indices for _, indices in shared])


@cache
def plan_einsum(equation: str) -> EinsumPlan:
    """No step's result is larger than both the output and every operand."""
    inputs, output = Equation.parse(equation)
    labels = renumber(map(ord, output + "".join(inputs)))
    pattern, planner = labels[: len(output)], _Planner(list(map(len, inputs)))
    result = planner.contract(labels[len(output) :], range(num_blocks(pattern)), bounded=True)
    return EinsumPlan(tuple(planner.sources), result, pattern)


@cache
def plan_product(orders: tuple[int, ...], out_order: int) -> ProductPlan:
    route, planner = Route(sum(orders), min(sum(orders), out_order)), _Planner(orders)
    forms = tuple(planner.contract(*form).source for form in route.forms(route.max_rank))
    return ProductPlan(route, tuple(planner.sources), forms)


@cache
def plan_slicing(step: Contraction) -> Slicing:
    """The one whose results are smallest. Its sources count within the step."""
    slicings = (_slicing(step, index) for index in range(step.indices))
    return min(slicings, key=lambda each: (each.indices, each.order))


class _Join(NamedTuple):
    pair: tuple[int, int]
    left: Axes
    indices: int
    kind: int
    """0 if one operand has all the other's indices, 1 if they share some, 2 if they share none."""


class _Planner:
    """Numbers the indices of each step in one way, so that equal steps are shared."""

    def __init__(self, orders: Sequence[int]) -> None:
        self.spans = list(pairwise(accumulate(orders, initial=0)))
        self.sources: dict[Contraction, int] = {}

    def contract(self, labels: Axes, kept: Collection[int], bounded: bool = False) -> Operand:
        """Shrink each factor alone, then always join the two that leave the smallest tensor.

        If ``bounded``, the joins that cannot cost extra come first, and outer products last. Once
        every join would pass the order of the factors and the result, the rest is one step.
        """
        pending = [Operand(t, labels[a:b]) for t, (a, b) in enumerate(self.spans)]
        for place in range(len(pending)):
            pending[place] = self._step([pending[place]], _left(pending, (place,), kept))
        last = _left(pending, range(len(pending)), kept)
        bound = max(len(last), *(len(each.axes) for each in pending)) if bounded else inf
        while len(pending) > 1:
            if not (joins := [each for each in _joins(pending, kept) if len(each.left) <= bound]):
                return self._step(pending, last)
            pair, left, *_ = min(joins, key=lambda j: (j.kind * bounded, len(j.left), j.indices))
            joined = self._step([pending[place] for place in pair], left)
            pending = [joined, *(each for place, each in enumerate(pending) if place not in pair)]
        return pending[0]

    def _step(self, operands: Sequence[Operand], kept: Axes) -> Operand:
        if len(operands) == 1 and sorted(operands[0].axes) == list(kept):
            return operands[0]
        blocks = list(dict.fromkeys((*kept, *(b for each in operands for b in each.axes))))
        renamed = (Operand(source, tuple(map(blocks.index, axes))) for source, axes in operands)
        step = Contraction(tuple(sorted(renamed)), len(kept), len(blocks))
        return Operand(self.sources.setdefault(step, len(self.spans) + len(self.sources)), kept)


def _slicing(step: Contraction, index: int) -> Slicing:
    pending = [Operand(t, tuple(sorted(each.axes))) for t, each in enumerate(step.operands)]
    joins: list[tuple[Operand, Operand, Axes]] = []

    def preference(join: _Join) -> tuple[object, ...]:
        """The smallest result; then one that can overwrite the last; then the least work; then
        leading indices, which a matrix product reads without a copy.
        """
        needs_memory = pending[join.pair[1]].source < len(step.operands)
        return len(set(join.left) - {index}), needs_memory, join.indices, join.left

    while len(pending) > 1:
        pair, left, *_ = min(_joins(pending, range(step.rank)), key=preference)
        joined = Operand(len(step.operands) + len(joins), left)
        joins.append((pending[pair[0]], pending[pair[1]], left))
        pending = [*(each for place, each in enumerate(pending) if place not in pair), joined]
    order = max(len(set(left) - {index}) for *_, left in joins)
    return Slicing(index, tuple(joins), order, max(len({*a.axes, *b.axes}) for a, b, _ in joins))


def _joins(operands: Sequence[Operand], kept: Collection[int]) -> list[_Join]:
    joins = []
    for a, b in combinations(range(len(operands)), 2):
        first, second = set(operands[a].axes), set(operands[b].axes)
        nested, apart = first <= second or second <= first, first.isdisjoint(second)
        joins.append(
            _Join(
                (a, b),
                _left(operands, (a, b), kept),
                len(first | second),
                0 if nested else 1 + apart,
            )
        )
    return joins


def _left(operands: Sequence[Operand], chosen: Collection[int], kept: Collection[int]) -> Axes:
    """The indices of the chosen operands that cannot be summed yet, in ascending order."""
    inside, needed = set[int](), set(kept)
    for place, operand in enumerate(operands):
        (inside if place in chosen else needed).update(operand.axes)
    return tuple(sorted(inside & needed))
