"""Turn a row-wise program into the tables that its compiled loop reads.

The loop takes the rows in *spans*: a graph, or all the rows of a thread. Within a span it runs one
*stage* after another. A stage is a run of instructions that all take a tile of 64 rows at a time,
or, for a graph norm, the span at once. Each matrix has a *home*, where the loop finds it.

The loop computes only on contiguous rows of whole vectors. A ``copy`` takes any other matrix in or
out, and every weight.
"""

from collections import defaultdict
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyg_univgnn._algebra.rowwise import CACHED_PROGRAMS, Program, Step
from pyg_univgnn._kernels.numba.loops import WIDTH, padded

TILE_ROWS = 64

OPERATIONS = (
    *("add", "mul", "relu", "sigmoid", "tanh", "silu"),
    *("relu_gradient", "sigmoid_gradient", "tanh_gradient", "silu_gradient"),
    *("copy", "matmul", "outer_sum", "sum"),
    *("row_norm", "row_norm_gradient", "graph_norm", "graph_norm_gradient"),
)
ADD, MUL, RELU, SIGMOID, TANH, SILU, OF_RELU, OF_SIGMOID, OF_TANH, OF_SILU = range(10)
COPY, MATMUL, OUTER_SUM, SUM, ROW_NORM, OF_ROW_NORM, GRAPH_NORM, OF_GRAPH_NORM = range(10, 18)

TENSOR, FIXED, TILE, SPAN = range(4)
"""The homes: a tensor of torch's, or scratch memory for a weight, a tile's rows or a span's."""

BEFORE, BY_TILE, BY_GRAPH, AFTER = range(4)
"""When an instruction runs: before all spans, on each tile, on each span, or after all spans."""


class Scratch(NamedTuple):
    """The floats of scratch memory that a thread needs, for each kind of home."""

    fixed: int
    tile: int
    span: int
    """For each row of a span."""


class Schedule(NamedTuple):
    """A program as arrays. Matrices are numbered by the steps that compute them."""

    instructions: NDArray[np.int64]
    """Rows of an operation, its result, three operands or -1, and the step's ``number``."""
    eps: NDArray[np.float32]
    """For each instruction."""
    stages: NDArray[np.int64]
    """Rows of a timing, a first instruction, and the last one + 1."""
    homes: NDArray[np.int64]
    """For each matrix: its home, which tensor or offset there, its width and its height."""
    scratch: Scratch
    tensors: tuple[Step, ...]
    """The steps whose home is a tensor: arguments, some of them to ``transpose``, and results."""
    results: tuple[int, ...]
    """The places of the results among ``tensors``."""


@lru_cache(CACHED_PROGRAMS)
def schedule(program: Program, strided: tuple[bool, ...]) -> Schedule:
    """Return the tables of a program, given which of its arguments are not contiguous."""
    program = _with_copies(program, strided)
    steps, results = program.steps, program.results

    # Put the instructions in order, and cut them into stages.
    timing = {
        place: _timing(step, place in results)
        for place, step in enumerate(steps)
        if step.operation in OPERATIONS
    }
    order = sorted(timing, key=lambda place: {BEFORE: 0, AFTER: 2}.get(timing[place], 1))
    stages = [(when, list(places)) for when, places in groupby(order, timing.get)]
    stage_of = {place: stage for stage, (_, places) in enumerate(stages) for place in places}

    # Give each matrix a home. A tile is reused after its last reader, to stay in the first cache.
    last_reader = {source: place for place in order for source in steps[place].reads}
    homes: list[tuple[int, int, int, int]] = []
    free_tiles: dict[int, list[int]] = defaultdict(list)  # Offsets, by the padded width.
    used = dict.fromkeys((TENSOR, FIXED, TILE, SPAN), 0)
    for place, step in enumerate(steps):
        width = padded(step.width)
        if place in results or place not in timing:
            home, size = TENSOR, 1
        elif step.height:
            home, size = FIXED, step.height * width
        elif timing[place] == BY_TILE and stage_of[last_reader[place]] == stage_of[place]:
            home, size = TILE, TILE_ROWS * width
        else:
            home, size = SPAN, width
        if home == TILE and free_tiles[width]:
            offset = free_tiles[width].pop()
        else:
            offset, used[home] = used[home], used[home] + size
        homes.append((home, offset, step.width, step.height))
        for source in set(step.reads):
            if last_reader[source] == place and homes[source][0] == TILE:
                free_tiles[padded(steps[source].width)].append(homes[source][1])

    instructions = [
        [OPERATIONS.index(step.operation), place, *(*step.reads, -1, -1)[:3], step.number]
        for place, step in ((place, steps[place]) for place in order)
    ]
    ranges = [(when, order.index(run[0]), order.index(run[-1]) + 1) for when, run in stages]
    return Schedule(
        np.array(instructions, np.int64).reshape(-1, 6),
        np.array([steps[place].eps for place in order], np.float32),
        np.array(ranges, np.int64).reshape(-1, 3),
        np.array(homes, np.int64).reshape(-1, 4),
        Scratch(used[FIXED], used[TILE], used[SPAN]),
        tuple(step for step, home in zip(steps, homes, strict=True) if home[0] == TENSOR),
        tuple(homes[place][1] for place in results),
    )


def _timing(step: Step, is_result: bool) -> int:
    if step.operation == "copy" and step.height:  # A weight comes in, or its gradient goes out.
        return AFTER if is_result else BEFORE
    return BY_GRAPH if step.operation.startswith("graph_norm") else BY_TILE


def _with_copies(program: Program, strided: tuple[bool, ...]) -> Program:
    """Return the program with a ``copy`` of each argument and result that the loop needs one of.

    An argument is copied just before its first reader, and so in the stage that reads it.
    """
    steps: list[Step] = []
    readable: dict[int, int] = {}  # For each old step, the new one that its readers read.

    def add(step: Step) -> int:
        steps.append(step)
        return len(steps) - 1

    def copy(place: int) -> int:
        return add(steps[place]._replace(operation="copy", reads=(place,)))

    def read(old: int) -> int:
        if old not in readable:  # It is an argument, or the transpose of one.
            step = program.steps[old]
            if step.operation == "transpose":
                step = step._replace(reads=(), number=program.steps[step.reads[0]].number)
            is_direct = not (step.height or step.width % WIDTH or strided[step.number])
            readable[old] = add(step) if is_direct else copy(add(step))
        return readable[old]

    results = {}
    for old, step in enumerate(program.steps):
        if step.operation in OPERATIONS:
            results[old] = readable[old] = add(step._replace(reads=tuple(map(read, step.reads))))
            if old in program.results and (step.height or step.width % WIDTH):
                results[old] = copy(readable[old])
        elif old in program.results:  # A gradient is returned as it came.
            results[old] = add(step)
    return Program(tuple(steps), tuple(results[old] for old in program.results))
