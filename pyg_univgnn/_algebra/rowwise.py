"""Row-wise programs, and the programs that compute their gradients.

A row-wise program is a list of steps on matrices that have equally many rows. Each row of a result
depends only on the same row of the arguments, with two exceptions: a ``graph_norm`` reads all the
rows of a graph, and the gradient of a weight sums over all rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

CACHED_PROGRAMS = 1024

GRADIENT_READS_RESULT = "relu", "sigmoid", "tanh"
"""The activations whose gradient needs only their result. That of ``silu`` needs its input."""


class Step(NamedTuple):
    """One matrix of a program, and how it is computed."""

    operation: str
    """``rows`` and ``weight`` are arguments. ``matmul`` reads rows, a ``transpose``, and a bias."""
    width: int
    """The columns of the matrix."""
    reads: tuple[int, ...] = ()
    """The places of the earlier steps that are its operands."""
    number: int = 0
    """An argument's place among the arguments, or the ``summed`` of a ``graph_norm``."""
    eps: float = 0.0
    """What a norm adds to the variance."""
    height: int = 0
    """The rows of a weight or of its gradient, and 1 for a bias. It is 0 for all other matrices."""

    @property
    def is_argument(self) -> bool:
        return self.operation in ("rows", "weight")


@dataclass(frozen=True, eq=False)
class Program:
    """Steps, and the places of those that are returned.

    Caches know a program by its identity, which is far quicker to hash than its steps.
    """

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    @cached_property
    def arguments(self) -> tuple[int, ...]:
        """The numbers of the arguments that the program reads."""
        return tuple(step.number for step in self.steps if step.is_argument)

    @cached_property
    def widest(self) -> int:
        return max((step.width for step in self.steps), default=0)

    @cached_property
    def sources(self) -> tuple[frozenset[int], ...]:
        """For each result, the numbers of the arguments on which it depends."""
        sources: list[frozenset[int]] = []
        for step in self.steps:
            itself = frozenset([step.number] if step.is_argument else [])
            sources.append(itself.union(*(sources[place] for place in step.reads)))
        return tuple(sources[place] for place in self.results)

    @cached_property
    def has_matmul(self) -> bool:
        return any(step.operation == "matmul" for step in self.steps)

    @cached_property
    def saved(self) -> tuple[bool, ...]:
        """For each argument and then each result, whether the gradient may read it.

        It does not read an argument that is only added to results.
        """
        steps, is_read = self.steps, set[int]()
        for place in reversed(range(len(steps))):
            if steps[place].operation != "add" or place in is_read:
                is_read.update(steps[place].reads)
        arguments = (place in is_read for place, step in enumerate(steps) if step.is_argument)
        results = (steps[place].operation in GRADIENT_READS_RESULT for place in self.results)
        return *arguments, *results


@lru_cache(CACHED_PROGRAMS)
def program_of(
    recorded: tuple[tuple[object, ...], ...], results: tuple[int, ...]
) -> tuple[Program, tuple[int, ...]]:
    """The program of the steps that the results need, and the numbers of the arguments it takes.

    ``recorded`` has the leading fields of each step. The program numbers its arguments anew.
    """
    needed = _pruned([Step(*fields) for fields in recorded], results)  # type: ignore[arg-type]
    steps = (
        step._replace(number=needed.arguments.index(step.number)) if step.is_argument else step
        for step in needed.steps
    )
    return Program(tuple(steps), needed.results), needed.arguments


@lru_cache(CACHED_PROGRAMS)
def derive(
    program: Program, needs: tuple[bool, ...], seeds: tuple[int | None, ...]
) -> tuple[Program, tuple[int, ...]]:
    """The program that computes gradients of arguments, and the numbers of those arguments.

    Its own arguments are the program's, then the program's results, then one gradient for each of
    the ``seeds``. It computes again whatever it needs that is not :attr:`Program.saved`.

    Args:
        needs: For each argument, whether its gradient is wanted.
        seeds: For each gradient that arrives, the place of its step, or None if it is absent.
    """
    forward, steps = program.steps, list(program.steps)
    for number, place in enumerate(program.results, start=len(needs)):
        if forward[place].operation in GRADIENT_READS_RESULT:
            steps[place] = Step("rows", forward[place].width, number=number)
    terms: dict[int, list[int]] = {}  # For each step, the steps that add up to its gradient.
    for number, seed in enumerate(seeds, start=len(needs) + len(program.results)):
        if seed is not None:
            terms.setdefault(seed, []).append(len(steps))
            steps.append(Step("rows", forward[seed].width, number=number))

    def new(operation: str, shaped_as: int, *reads: int) -> int:
        steps.append(forward[shaped_as]._replace(operation=operation, reads=reads))
        return len(steps) - 1

    gradients = {}
    for place in reversed(range(len(forward))):
        if place not in terms:
            continue
        (grad, *others), step = terms[place], forward[place]
        for other in others:
            grad = new("add", place, grad, other)
        operation, reads = step.operation, step.reads
        if step.is_argument:
            gradients[step.number], parts = grad, []
        elif operation == "add":
            parts = [grad, grad]
        elif operation == "mul":
            parts = [new("mul", place, grad, other) for other in reversed(reads)]
        elif operation == "matmul":
            x, transposed, *biases = reads
            (weight,) = forward[transposed].reads
            reads = x, weight, *biases
            parts = [new("matmul", x, grad, weight), new("outer_sum", weight, grad, x)]
            parts += [new("sum", bias, grad) for bias in biases]
        elif operation in GRADIENT_READS_RESULT:
            parts = [new(f"{operation}_gradient", place, grad, place)]
        elif operation == "silu":
            parts = [new("silu_gradient", place, grad, *reads)]
        else:  # The gradient of a norm reads both its result and its input.
            parts = [new(f"{operation}_gradient", place, grad, place, *reads)]
        for source, part in zip(reads, parts, strict=True):
            terms.setdefault(source, []).append(part)
    numbers = tuple(number for number in gradients if needs[number])
    return _pruned(steps, [gradients[number] for number in numbers]), numbers


def _pruned(steps: Sequence[Step], results: Sequence[int]) -> Program:
    """The program without the steps that no result reads."""
    needed = set(results)
    for place in reversed(range(len(steps))):
        if place in needed:
            needed.update(steps[place].reads)
    moved = {old: new for new, old in enumerate(sorted(needed))}
    kept = (steps[old]._replace(reads=tuple(moved[r] for r in steps[old].reads)) for old in moved)
    return Program(tuple(kept), tuple(moved[place] for place in results))
