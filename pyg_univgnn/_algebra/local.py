"""Plan an einsum on local pairs: zero outside the support, and kept only inside it."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from pyg_univgnn._algebra.equation import Equation


class Term(NamedTuple):
    source: int
    """A place among the operands, followed by the results of the steps."""
    letters: str


@dataclass(frozen=True)
class LocalStep:
    terms: tuple[Term, ...]
    output: str

    @cached_property
    def letters(self) -> str:
        """All of them, the output's first. With three or more, the step is a product."""
        return _distinct(self.output + "".join(each.letters for each in self.terms))


@cache
def plan_local(equation: str) -> tuple[LocalStep, ...]:
    """The last step gives the result, on the output's different letters.

    A letter is summed alone only if that leaves at most a pair which another operand, or the
    output, confines to the support anyway. So no step loses an entry that a later one would read.
    """
    inputs, output = Equation.parse(equation)
    kept, steps = _distinct(output), list[LocalStep]()

    def step(terms: list[Term], letters: str) -> Term:
        if len(terms) == 1 and sorted(terms[0].letters) == sorted(letters):
            return terms[0]
        steps.append(LocalStep(tuple(terms), letters))
        return Term(len(inputs) + len(steps) - 1, letters)

    pending = [step([Term(*each)], _distinct(each[1])) for each in enumerate(inputs)]
    while summed := [each for each in _letters(pending) if each not in kept]:
        confined = [set(kept), *(set(each.letters) for each in pending)]
        around = {k: _letters(_holding(pending, k)).replace(k, "") for k in summed}
        alone = [k for k in summed if len(around[k]) < 2 or set(around[k]) in confined]
        if alone:
            letter = min(alone, key=lambda k: len(around[k]))
            group, left = _holding(pending, letter), around[letter]
        else:
            group = _connected(pending, summed)
            left = "".join(each for each in kept if each in _letters(group)) or summed[0]
        pending = [each for each in pending if each not in group]
        left = kept if set(left) == set(kept) else left
        if alone and len(left) == 2:
            sides = _holding(group, left[0]), [t for t in group if left[0] not in t.letters]
            group = [step(side, _letters(side)) for side in sides]
        pending.append(step(group, left))
    if not steps or pending != [Term(len(inputs) + len(steps) - 1, kept)]:
        steps.append(LocalStep(tuple(pending), kept))
    return tuple(steps)


def _distinct(letters: str) -> str:
    return "".join(dict.fromkeys(letters))


def _letters(terms: list[Term]) -> str:
    return _distinct("".join(each.letters for each in terms))


def _holding(terms: list[Term], letters: str) -> list[Term]:
    return [each for each in terms if set(each.letters) & set(letters)]


def _connected(terms: list[Term], summed: list[str]) -> list[Term]:
    """Those that summed letters link to the first of them."""
    group = _holding(terms, summed[0])
    for _ in summed:
        group = _holding(terms, "".join(each for each in _letters(group) if each in summed))
    return group


def as_triangle(equation: str) -> tuple[tuple[int, bool], ...]:
    """If it is ``ij,ik,kj->i`` but for order: each factor's place, and whether it is transposed."""
    inputs, i = Equation.parse(equation)
    others = _distinct("".join(inputs)).replace(i, "")
    if len(i) == 1 and len(inputs) == 3 and len(others) == 2:
        k, j = list(next((each for each in inputs if sorted(each) == sorted(others)), others))
        found = [
            (place, each != wanted)
            for wanted in (i + j, i + k, k + j)
            for place, each in enumerate(inputs)
            if each in (wanted, wanted[::-1])
        ]
        if len(found) == len(set(map(frozenset, inputs))) == 3:
            return tuple(found)
    return ()


def spans_graphs(equation: str) -> bool:
    """Whether it sums over a whole graph, and so depends on which nodes form one."""
    return any(step.letters and not step.output for step in plan_local(equation))
