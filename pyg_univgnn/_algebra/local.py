"""Plan an einsum on local pairs.

Such a tensor is zero outside its support, and a result is kept only inside it. So the order of the
sums matters here: a partial result must not lose an entry that a later step would read.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from pyg_univgnn._algebra.equation import Equation


class Term(NamedTuple):
    source: int
    """Which tensor is read: the inputs are numbered first, and then the results of the steps."""
    letters: str


@dataclass(frozen=True)
class LocalStep:
    """The product of some terms, summed over all letters but those of ``output``."""

    terms: tuple[Term, ...]
    output: str

    @cached_property
    def letters(self) -> str:
        """All its letters, the output's first. With three or more, the step is a product."""
        return _distinct(self.output + "".join(term.letters for term in self.terms))

    @property
    def is_matrix_product(self) -> bool:
        """Whether it is ``ik,kj->ij``, with either factor transposed or not."""
        return len(self.letters) == 3 and len(self.output) == len(self.terms) == 2

    @cached_property
    def factors(self) -> list[tuple[int, bool]]:
        """Read as ``sum_k a_ik b_jk``: the places of a and b, and whether each is transposed."""
        i, _, k = list(self.letters)
        places = (0, 1) if i in self.terms[0].letters else (1, 0)
        return [(place, self.terms[place].letters[0] == k) for place in places]


@cache
def plan_local(equation: str) -> tuple[LocalStep, ...]:
    """Return the steps. The last one gives the result, on the output's different letters."""
    inputs, output = Equation.parse(equation)
    kept, steps = _distinct(output), list[LocalStep]()

    def add_step(terms: list[Term], letters: str) -> Term:
        if len(terms) == 1 and sorted(terms[0].letters) == sorted(letters):
            return terms[0]
        steps.append(LocalStep(tuple(terms), letters))
        return Term(len(inputs) + len(steps) - 1, letters)

    # Diagonals are taken first.
    pending = [add_step([Term(place, axes)], _distinct(axes)) for place, axes in enumerate(inputs)]
    while summed := [letter for letter in _letters(pending) if letter not in kept]:
        # A letter is summed alone only if that leaves a node, or a pair which another term or the
        # output confines to the support anyway.
        confined = [set(kept), *(set(term.letters) for term in pending)]
        around = {k: _letters(_holding(pending, k)).replace(k, "") for k in summed}
        alone = [k for k in summed if len(around[k]) < 2 or set(around[k]) in confined]
        if alone:
            letter = min(alone, key=lambda k: len(around[k]))
            group, result = _holding(pending, letter), around[letter]
        else:
            group = _connected(pending, summed)
            result = "".join(k for k in kept if k in _letters(group)) or summed[0]
        pending = [term for term in pending if term not in group]
        result = kept if set(result) == set(kept) else result
        if alone and len(result) == 2:
            # Multiplying the terms on each side first leaves a matrix product, which has kernels.
            sides = _holding(group, result[0]), [t for t in group if result[0] not in t.letters]
            group = [add_step(side, _letters(side)) for side in sides]
        pending.append(add_step(group, result))
    if not steps or pending != [Term(len(inputs) + len(steps) - 1, kept)]:
        steps.append(LocalStep(tuple(pending), kept))
    return tuple(steps)


def as_triangle(equation: str) -> tuple[tuple[int, bool], ...]:
    """Return, for each factor of ``ij,ik,kj->i``, its place in the equation and whether it is
    transposed there. The result is empty for an equation of any other shape.
    """
    inputs, i = Equation.parse(equation)
    if len(i) == 1 and len(inputs) == 3:
        sides = list(map(sorted, inputs))
        for k, j in (list(side) for side in inputs if len(side) == len(set(side) - {i}) == 2):
            wanted = i + j, i + k, k + j
            if all(sorted(side) in sides for side in wanted):
                places = [sides.index(sorted(side)) for side in wanted]
                return tuple((p, inputs[p] != side) for p, side in zip(places, wanted, strict=True))
    return ()


def spans_graphs(equation: str) -> bool:
    """Return whether it sums over a whole graph, and so depends on which nodes form one."""
    return any(step.letters and not step.output for step in plan_local(equation))


def _distinct(letters: str) -> str:
    return "".join(dict.fromkeys(letters))


def _letters(terms: list[Term]) -> str:
    return _distinct("".join(term.letters for term in terms))


def _holding(terms: list[Term], letters: str) -> list[Term]:
    """Return the terms that have any of these letters."""
    return [term for term in terms if set(term.letters) & set(letters)]


def _connected(terms: list[Term], summed: list[str]) -> list[Term]:
    """Return the terms that a chain of summed letters links to the first summed letter."""
    group = _holding(terms, summed[0])
    for _ in summed:
        group = _holding(terms, "".join(k for k in _letters(group) if k in summed))
    return group
