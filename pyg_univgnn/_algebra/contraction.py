"""Plan an einsum on dense tensors as a few small contractions.

The same planner serves one equation, and all the pooled forms of an outer product, which share
most of their steps. Indices are small integers here, and not letters.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import cache
from itertools import accumulate, combinations, pairwise
from math import inf
from string import ascii_letters
from typing import NamedTuple

from pyg_univgnn._algebra.equation import Equation
from pyg_univgnn._algebra.partitions import Partition, num_blocks, renumber
from pyg_univgnn._algebra.pooling import Route

Axes = tuple[int, ...]
"""The index on each axis of a tensor. An index that repeats takes a diagonal."""


class Operand(NamedTuple):
    source: int
    """Which tensor is read: the inputs are numbered first, and then the results of the steps."""
    axes: Axes


class Contraction(NamedTuple):
    """An einsum over the indices below ``indices``. It keeps the first ``rank``, in order."""

    operands: tuple[Operand, ...]
    rank: int
    indices: int

    @property
    def is_product(self) -> bool:
        """Whether a tensor of all the indices would be larger than the operands and the result."""
        return self.indices > max(self.rank, *(len(axes) for _, axes in self.operands))

    @property
    def sides(self) -> tuple[Axes, ...]:
        """The operands' indices, sorted, which is the same however they are transposed."""
        return tuple(sorted(tuple(sorted(axes)) for _, axes in self.operands))


class EinsumPlan(NamedTuple):
    """The ``steps`` take all sums. Their ``result`` is broadcast, and written to a diagonal."""

    steps: tuple[Contraction, ...]
    result: Operand
    """Its axes number the output's different letters."""
    pattern: Partition
    """Which of the output's axes have the same letter."""


class Slicing(NamedTuple):
    """How to run a product two operands at a time, on a few values of the index ``sliced``."""

    sliced: int
    joins: tuple[tuple[Operand, Operand, Axes], ...]
    """The two operands and the result's axes. Their sources count within the product."""
    order: int
    """The most axes that a result has besides ``sliced``."""
    indices: int
    """The most indices that one join runs over."""


Call = tuple[str, tuple[int, ...], tuple[tuple[int, ...], ...]]
"""Steps that run as one einsum, with their tensors side by side in the channels: the equation, the
sources that the results become, and for each operand the sources that make it up."""


class ProductPlan(NamedTuple):
    """How to get the highest pooled forms of an outer product from its factors."""

    steps: tuple[Contraction, ...]
    calls: tuple[Call, ...]
    """The same steps, grouped as they run."""
    forms: tuple[int, ...]
    """The source of each form."""

    @property
    def passes(self) -> Counter[int]:
        """How often the rows of each order are gone over: for a step, or to rearrange a factor."""
        orders, gathered = [step.indices for step in self.steps], set()
        for step in self.steps:
            if step.is_product:
                orders += [len(axes) for _, axes in step.operands]
            elif len(step.operands) > 1:
                whole = tuple(range(step.indices))
                gathered |= {(x, step.indices) for x in step.operands if x.axes != whole}
        return Counter(orders + [order for _, order in gathered])


@cache
def plan_einsum(equation: str) -> EinsumPlan:
    """Return a plan in which no step's result is larger than both the output and every operand."""
    inputs, output = Equation.parse(equation)
    labels = renumber(map(ord, output + "".join(inputs)))
    pattern, planner = labels[: len(output)], _Planner(list(map(len, inputs)))
    result = planner.contract(labels[len(output) :], range(num_blocks(pattern)), bounded=True)
    return EinsumPlan(tuple(planner.sources), result, pattern)


@cache
def plan_product(orders: tuple[int, ...], out_order: int) -> ProductPlan:
    """Return the plan for factors of these ``orders``, whose product is mapped to ``out_order``."""
    route, planner = Route(sum(orders), min(sum(orders), out_order)), _Planner(orders)
    forms = tuple(planner.contract(*form).source for form in route.forms(route.max_rank))
    depths, groups = [0] * len(orders), defaultdict(list)
    for step, result in planner.sources.items():
        sources, all_axes = zip(*step.operands, strict=True)
        depths.append(1 + max(depths[source] for source in sources))
        inputs = tuple("".join(ascii_letters[index] for index in axes) for axes in all_axes)
        equation = str(Equation(inputs, ascii_letters[: step.rank]))
        # Steps of one depth and equation run together. That copies their operands, which would
        # cost more than the step itself if it shrinks a matrix.
        runs_alone = max(map(len, all_axes)) > max(step.rank, 1)
        groups[depths[result], equation, result if runs_alone else 0].append((result, *sources))
    calls = []
    for (_, equation, _), steps in sorted(groups.items()):
        results, *operands = zip(*steps, strict=True)
        calls.append((equation, results, tuple(operands)))
    return ProductPlan(tuple(planner.sources), tuple(calls), forms)


@cache
def plan_slicing(step: Contraction) -> Slicing:
    """Return the slicing with the least work, and then with the smallest results."""
    slicings = (_slicing(step, index) for index in range(step.indices))
    return min(slicings, key=lambda slicing: (slicing.indices, slicing.order))


class _Join(NamedTuple):
    """A way to contract two of the pending operands."""

    pair: tuple[int, int]
    result: Axes
    indices: int
    kind: int
    """0 if one operand has all the other's indices, 1 if they share some, 2 if they share none."""


class _Planner:
    """Collects steps. It numbers the indices of each in one way, so that equal steps are shared."""

    def __init__(self, orders: Sequence[int]) -> None:
        self.spans = list(pairwise(accumulate(orders, initial=0)))
        self.sources: dict[Contraction, int] = {}

    def contract(self, labels: Axes, kept: Collection[int], bounded: bool = False) -> Operand:
        """Return the product of the inputs, whose axes have these ``labels``, summed to ``kept``.

        It shrinks each input alone, and then always joins the two that leave the smallest tensor.
        If ``bounded``, joins are taken by ascending ``kind`` first. Once every join would have a
        higher order than the inputs and the result, the rest becomes a single step.
        """
        pending = [Operand(source, labels[a:b]) for source, (a, b) in enumerate(self.spans)]
        for place in range(len(pending)):
            pending[place] = self._step([pending[place]], _needed(pending, (place,), kept))
        output = _needed(pending, range(len(pending)), kept)
        bound = max(len(output), *(len(axes) for _, axes in pending)) if bounded else inf
        while len(pending) > 1:
            if not (joins := [join for join in _joins(pending, kept) if len(join.result) <= bound]):
                return self._step(pending, output)
            best = min(joins, key=lambda j: (j.kind if bounded else 0, len(j.result), j.indices))
            joined = self._step([pending[place] for place in best.pair], best.result)
            pending = [joined, *_without(pending, best.pair)]
        return pending[0]

    def _step(self, operands: Sequence[Operand], kept: Axes) -> Operand:
        """Return the result of a step, which is recorded unless it is known or does nothing."""
        if len(operands) == 1 and sorted(operands[0].axes) == list(kept):
            return operands[0]
        indices = list(dict.fromkeys((*kept, *(index for _, axes in operands for index in axes))))
        renamed = (Operand(source, tuple(map(indices.index, axes))) for source, axes in operands)
        step = Contraction(tuple(sorted(renamed)), len(kept), len(indices))
        return Operand(self.sources.setdefault(step, len(self.spans) + len(self.sources)), kept)


def _slicing(step: Contraction, sliced: int) -> Slicing:
    pending = [Operand(place, tuple(sorted(axes))) for place, (_, axes) in enumerate(step.operands)]
    joins: list[tuple[Operand, Operand, Axes]] = []

    def preference(join: _Join) -> tuple[int, bool, int, Axes]:
        # The smallest result comes first; then one that can overwrite an earlier result; then the
        # least work; then leading indices, which a matrix product reads without a copy.
        needs_memory = pending[join.pair[1]].source < len(step.operands)
        return len(set(join.result) - {sliced}), needs_memory, join.indices, join.result

    while len(pending) > 1:
        pair, result, _, _ = min(_joins(pending, range(step.rank)), key=preference)
        joined = Operand(len(step.operands) + len(joins), result)
        joins.append((pending[pair[0]], pending[pair[1]], result))
        pending = [*_without(pending, pair), joined]
    order = max(len(set(result) - {sliced}) for _, _, result in joins)
    return Slicing(sliced, tuple(joins), order, max(len({*a.axes, *b.axes}) for a, b, _ in joins))


def _joins(operands: Sequence[Operand], kept: Collection[int]) -> list[_Join]:
    """Return the join of each two operands."""
    joins = []
    for pair in combinations(range(len(operands)), 2):
        first, second = (set(operands[place].axes) for place in pair)
        kind = 0 if first <= second or second <= first else 1 if first & second else 2
        joins.append(_Join(pair, _needed(operands, pair, kept), len(first | second), kind))
    return joins


def _needed(operands: Sequence[Operand], chosen: Collection[int], kept: Collection[int]) -> Axes:
    """Return, sorted, the chosen operands' indices that the others or the output still need."""
    inside = {index for place in chosen for index in operands[place].axes}
    outside = {index for _, axes in _without(operands, chosen) for index in axes}
    return tuple(sorted(inside & {*outside, *kept}))


def _without(operands: Sequence[Operand], places: Collection[int]) -> list[Operand]:
    return [operand for place, operand in enumerate(operands) if place not in places]
