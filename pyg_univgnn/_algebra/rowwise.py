"""Programs that map each row of some matrices to rows of others, and their gradients.

Only a norm over a graph reads other rows, and only the gradient of a weight sums over them.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

KEPT = "relu", "sigmoid", "tanh"
"""The activations whose gradient reads their result. That of ``silu`` reads its input."""

Shapes = tuple[tuple[int, ...], ...]
"""Of a program's weights, and of one row of each other argument."""


class Step(NamedTuple):
    operation: str
    """``rows`` and ``weight`` are arguments. ``matmul`` reads rows, a ``transpose``, and a bias."""
    width: int
    reads: tuple[int, ...] = ()
    """Earlier steps."""
    number: int = 0
    """An argument's place, or the letters that were summed before a ``graph_norm``."""
    eps: float = 0.0
    height: int = 0
    """Of a weight or its gradient, and 1 for a bias. Other values have a row for each entry."""

    @property
    def is_argument(self) -> bool:
        return self.operation in ("rows", "weight")


class Program(NamedTuple):
    steps: tuple[Step, ...]
    results: tuple[int, ...]


@cache
def shapes_of(program: Program) -> Shapes:
    return tuple((s.height or 1, s.width) for s in program.steps if s.is_argument)


@cache
def saved(program: Program) -> tuple[bool, ...]:
    """Of the arguments and then the results, those on which the gradient may depend.

    It does not on an argument that is only added to results.
    """
    steps, matters = program.steps, set[int]()
    for place in reversed(range(len(steps))):
        if steps[place].operation != "add" or place in matters:
            matters.update(steps[place].reads)
    arguments = (place in matters for place, step in enumerate(steps) if step.is_argument)
    return *arguments, *(steps[each].operation in KEPT for each in program.results)


@cache
def derive(program: Program, needs: tuple[bool, ...]) -> Program:
    """The gradients of the arguments that need one, each of which must reach a result.

    Its own arguments are the program's, then the results, then their gradients. Of the results it
    reads only the ``KEPT`` ones, and it computes again whatever else it needs.
    """
    (forward, results), steps = program, list(program.steps)
    terms: dict[int, list[int]] = {}

    def new(operation: str, like: int, *reads: int) -> int:
        steps.append(forward[like]._replace(operation=operation, reads=reads))
        return len(steps) - 1

    for place, result in enumerate(results, start=len(needs)):
        if forward[result].operation in KEPT:
            steps[result] = Step("rows", forward[result].width, number=place)
        terms.setdefault(result, []).append(len(steps))
        steps.append(Step("rows", forward[result].width, number=place + len(results)))
    found = {}
    for place in reversed(range(len(forward))):
        if place not in terms:
            continue
        (grad, *others), step = terms[place], forward[place]
        for other in others:
            grad = new("add", place, grad, other)
        operation, reads = step.operation, step.reads
        if step.is_argument:
            found[step.number], parts = grad, []
        elif operation == "add":
            parts = [grad, grad]
        elif operation == "mul":
            parts = [new("mul", place, grad, other) for other in reversed(reads)]
        elif operation == "matmul":
            x, (weight,), *bias = reads[0], forward[reads[1]].reads, *reads[2:]
            reads = x, weight, *bias
            parts = [new("matmul", x, grad, weight), new("outer_sum", weight, grad, x)]
            parts += [new("sum", each, grad) for each in bias]
        else:
            known = (place,) * (operation != "silu") + reads * (operation not in KEPT)
            parts = [new(f"{operation}_gradient", place, grad, *known)]
        for source, part in zip(reads, parts, strict=True):
            terms.setdefault(source, []).append(part)
    return _pruned(steps, [found[place] for place, need in enumerate(needs) if need])


def _pruned(steps: Sequence[Step], results: Sequence[int]) -> Program:
    """Without the steps that no result reads."""
    live = set(results)
    for place in reversed(range(len(steps))):
        live.update(steps[place].reads if place in live else ())
    new = {old: place for place, old in enumerate(sorted(live))}
    kept = (steps[old]._replace(reads=tuple(new[r] for r in steps[old].reads)) for old in new)
    return Program(tuple(kept), tuple(new[each] for each in results))
