"""A row-wise program as the tables that its compiled loop reads.

The loop computes on rows of whole vectors. A ``copy`` takes any other matrix in or out.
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
"""A value is the caller's, or in scratch memory: a weight or a sum, a tile's rows, or a graph's."""

BEFORE, BY_TILE, BY_GRAPH, AFTER = range(4)
"""When an instruction runs."""


class Room(NamedTuple):
    """A thread's scratch memory, in floats: for a ``SPAN``, in each of its rows."""

    fixed: int
    tile: int
    span: int


class Schedule(NamedTuple):
    instructions: NDArray[np.int64]
    """Rows of an operation, its result, three operands or -1, and its ``number``."""
    eps: NDArray[np.float32]
    stages: NDArray[np.int64]
    """Rows of a timing, a first instruction and the last + 1."""
    homes: NDArray[np.int64]
    """For each value: where it is, which tensor or place there, its width and its height."""
    room: Room
    tensors: tuple[Step, ...]
    """The arguments, some of them to ``transpose``, and the steps that write results."""
    results: tuple[int, ...]
    """Among the tensors."""


@lru_cache(CACHED_PROGRAMS)
def schedule(program: Program, strided: tuple[bool, ...]) -> Schedule:
    """``strided`` tells which arguments are not contiguous."""
    program = _with_copies(program, strided)
    steps, results = program.steps, program.results
    timing = {p: _timing(s, p in results) for p, s in enumerate(steps) if s.operation in OPERATIONS}
    run = sorted(timing, key=lambda p: (timing[p] != BEFORE) + (timing[p] == AFTER))
    stages = [(when, list(own)) for when, own in groupby(run, timing.get)]
    stage_of = {place: stage for stage, (_, own) in enumerate(stages) for place in own}
    last_read = {source: place for place in run for source in steps[place].reads}
    homes: list[tuple[int, int, int, int]] = []
    free: dict[int, list[int]] = defaultdict(list)
    used = dict.fromkeys((TENSOR, FIXED, TILE, SPAN), 0)
    for place, step in enumerate(steps):
        width = padded(step.width)
        if place in results or place not in timing:
            home, size = TENSOR, 1
        elif step.height:
            home, size = FIXED, step.height * width
        elif timing[place] == BY_TILE and stage_of[last_read.get(place, place)] == stage_of[place]:
            home, size = TILE, TILE_ROWS * width
        else:
            home, size = SPAN, width
        is_reused = home == TILE and bool(free[width])  # That keeps a tile in the first cache.
        homes.append(
            (home, free[width].pop() if is_reused else used[home], step.width, step.height)
        )
        used[home] += 0 if is_reused else size
        for source in set(step.reads):
            if last_read[source] == place and homes[source][0] == TILE:
                free[padded(steps[source].width)].append(homes[source][1])
    instructions = [
        [OPERATIONS.index(steps[p].operation), p, *(*steps[p].reads, -1, -1)[:3], steps[p].number]
        for p in run
    ]
    ranges = [(when, run.index(own[0]), run.index(own[-1]) + 1) for when, own in stages]
    return Schedule(
        np.array(instructions, np.int64).reshape(-1, 6),
        np.array([steps[place].eps for place in run], np.float32),
        np.array(ranges, np.int64).reshape(-1, 3),
        np.array(homes, np.int64).reshape(-1, 4),
        Room(used[FIXED], used[TILE], used[SPAN]),
        tuple(step for step, home in zip(steps, homes, strict=True) if home[0] == TENSOR),
        tuple(homes[each][1] for each in results),
    )


def _timing(step: Step, is_result: bool) -> int:
    if step.operation == "copy" and step.height:
        return AFTER if is_result else BEFORE
    return BY_GRAPH if step.operation.startswith("graph_norm") else BY_TILE


def _with_copies(program: Program, strided: tuple[bool, ...]) -> Program:
    """Each copy comes as late as it can, and so in the stage that reads it."""
    steps: list[Step] = []
    places: dict[int, int] = {}

    def add(step: Step, copies: bool = False) -> int:
        steps.append(step)
        return (
            add(step._replace(operation="copy", reads=(len(steps) - 1,)))
            if copies
            else len(steps) - 1
        )

    def read(old: int) -> int:
        if old not in places:
            step = program.steps[old]
            if step.operation == "transpose":
                step = step._replace(reads=(), number=program.steps[step.reads[0]].number)
            places[old] = add(step, bool(step.height or step.width % WIDTH or strided[step.number]))
        return places[old]

    results = {}
    for old, step in enumerate(program.steps):
        if step.operation in OPERATIONS:
            copies = old in program.results and bool(step.height or step.width % WIDTH)
            results[old] = add(step._replace(reads=tuple(map(read, step.reads))), copies)
            places[old] = results[old] - copies
        elif old in program.results:
            results[old] = add(step)
    new = tuple(results[each] for each in program.results)
    return Program(tuple(steps), new)
