"""A row-wise program as the tables that its compiled loop reads."""

from collections import defaultdict
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyg_univgnn.algebra.rowwise import Program, Step

TILE_ROWS = 64

OPERATIONS = (
    *("add", "mul", "relu", "sigmoid", "tanh", "silu"),
    *("relu_gradient", "sigmoid_gradient", "tanh_gradient", "silu_gradient"),
    *("matmul", "outer_sum", "sum"),
    *("row_norm", "row_norm_gradient", "graph_norm", "graph_norm_gradient"),
)
ADD, MUL, RELU, SIGMOID, TANH, SILU, OF_RELU, OF_SIGMOID, OF_TANH, OF_SILU = range(10)
MATMUL, OUTER_SUM, SUM, ROW_NORM, OF_ROW_NORM, GRAPH_NORM, OF_GRAPH_NORM = range(10, 17)

BATCH, FIXED, SPAN, TILE = range(4)
"""A value is a tensor of all the rows or of none, or scratch memory for a graph or for a tile."""

SUMS = "outer_sum", "sum"


class Schedule(NamedTuple):
    instructions: NDArray[np.int64]
    """Rows of an operation, its result, three operands or -1, and its ``number``."""
    eps: NDArray[np.float32]
    stages: NDArray[np.int64]
    """Ranges of the instructions. One of graph norms takes a whole graph, and others a tile."""
    homes: NDArray[np.int64]
    """For each step: where its value is, which tensor or first scratch column, and its width."""
    tensors: tuple[int, ...]
    """The steps whose values are tensors."""
    span_width: int
    tile_width: int


def reads_graphs(step: Step) -> bool:
    return step.operation.startswith("graph_norm")


@cache
def schedule(program: Program) -> Schedule:
    steps, results = program
    run = [place for place, step in enumerate(steps) if step.operation in OPERATIONS]
    stages = [list(own) for _, own in groupby(run, lambda place: reads_graphs(steps[place]))]
    stage_of = {place: stage for stage, own in enumerate(stages) for place in own}
    last_read = {source: place for place in run for source in steps[place].reads}
    homes: list[tuple[int, int, int]] = []
    tensors: list[int] = []
    columns = {SPAN: 0, TILE: 0}
    free: dict[tuple[int, int], list[int]] = defaultdict(list)
    for place, step in enumerate(steps):
        if place in results or place not in stage_of:
            home = FIXED if step.operation in ("weight", "transpose", *SUMS) else BATCH
            homes.append((home, len(tensors), step.width))
            tensors.append(place)
        else:
            is_passed_on = stage_of[last_read.get(place, place)] != stage_of[place]
            home = SPAN if is_passed_on or reads_graphs(step) else TILE
            if not free[home, step.width]:
                free[home, step.width].append(columns[home])
                columns[home] += step.width
            homes.append((home, free[home, step.width].pop(), step.width))
        # Reusing memory keeps a tile in the first cache.
        for source in set(step.reads):
            if last_read.get(source) == place and homes[source][0] == TILE:
                free[TILE, steps[source].width].append(homes[source][1])
    instructions = [
        [OPERATIONS.index(s.operation), place, *(*s.reads, -1, -1)[:3], s.number]
        for place, s in ((place, steps[place]) for place in run)
    ]
    return Schedule(
        np.array(instructions, np.int64).reshape(-1, 6),
        np.array([steps[place].eps for place in run], np.float32),
        np.cumsum([0, *map(len, stages)], dtype=np.int64),
        np.array(homes, np.int64).reshape(-1, 3),
        tuple(tensors),
        columns[SPAN],
        columns[TILE],
    )
