"""Run a row-wise program on a few rows at a time, so that its steps meet in the cache.

The loop interprets the tables of ``schedule.py``, so one compilation serves every program.
"""

from typing import Any

from pyg_univgnn._kernels.numba import schedule as s
from pyg_univgnn._kernels.numba.activations import sigmoid, tanh
from pyg_univgnn._kernels.numba.lanes import (
    fill,
    floats_at,
    inner,
    load,
    load_lanes,
    outer,
    store,
    store_lanes,
    where_at_most,
)
from pyg_univgnn._kernels.numba.loops import WIDTH, padded
from pyg_univgnn._kernels.numba.matrices import NOTHING, View, across_channels
from pyg_univgnn._kernels.numba.moments import Group, moments, pull_scores_back, write_scores
from pyg_univgnn._kernels.numba.threads import threaded

_padded = inner(padded)

Addresses = tuple[int, int, int, int]
"""The addresses of the first rows of a result and of three operands. An absent operand has 0."""


@inner
def _entry(operation: int, a: Any, b: Any) -> Any:
    """Return one vector of a result. For a gradient, ``a`` arrives and ``b`` was saved."""
    zero, one = fill(0), fill(1)
    if operation == s.ADD:
        return a + b
    if operation == s.MUL:
        return a * b
    if operation == s.RELU:
        return where_at_most(a, zero, zero, a)
    if operation == s.OF_RELU:
        return where_at_most(b, zero, zero, a)
    if operation == s.SIGMOID:
        return sigmoid(a)
    if operation == s.OF_SIGMOID:
        return a * (one - b) * b
    if operation == s.TANH:
        return tanh(a)
    if operation == s.OF_TANH:
        return a * (one - b * b)
    if operation == s.SILU:
        return a * sigmoid(a)
    gate = sigmoid(b)
    return a * gate * (one + b * (one - gate))


@inner
def _map(operation: int, at: Addresses, count: int) -> None:
    out, a, b = at[0], at[1], at[2] or at[1]
    for entry in range(0, count, WIDTH):
        store(out, entry, _entry(operation, load(a, entry), load(b, entry)))


@outer
def _entrywise(operation: int, at: Addresses, count: int) -> None:
    """Run an entrywise operation. A constant gives a cheap one a loop with no branch inside."""
    if operation == s.ADD:
        _map(s.ADD, at, count)
    elif operation == s.MUL:
        _map(s.MUL, at, count)
    elif operation == s.RELU:
        _map(s.RELU, at, count)
    elif operation == s.OF_RELU:
        _map(s.OF_RELU, at, count)
    else:
        _map(operation, at, count)


@inner
def _norm(backward: bool, at: Addresses, group: Group, eps: float) -> None:
    """Standardise a group, or pull a gradient back, inputs the norm's result and its input."""
    mean, scale = moments(at[3] if backward else at[1], group, eps)
    if backward:
        pull_scores_back(at[0], at[1], at[2], group, scale)
    else:
        write_scores(at[0], at[1], group, mean, scale)


@outer
def _copy(out: View, source: View, rows: int, width: int, stop: int) -> None:
    """Write ``stop`` floats of each row of ``out``, of which those past ``width`` are padding."""
    address, down, across = source
    if across > 1:
        target, floats = floats_at(out[0]), floats_at(address)
        for row in range(rows):
            for column in range(stop):
                is_inside = column < width
                target[row * out[1] + column] = (
                    floats[row * down + column * across] if is_inside else 0
                )
        return
    for row in range(rows):
        for lane in range(0, width, WIDTH):
            if across:
                value = load_lanes(address, row * down + lane, 0, width - lane)
            else:  # One channel was expanded to all.
                value = fill(floats_at(address)[row * down])
            store_lanes(out[0], row * out[1] + lane, 0, stop - lane, value)


@outer
def _execute(
    operation: int, at: Addresses, rows: int, channels: int, inputs: int, n: int, eps: float
) -> None:
    """Run one instruction on so many rows, or a graph norm on a graph of ``n`` nodes.

    The result has ``channels``, and the first operand has ``inputs``.
    """
    width, step = _padded(channels), _padded(inputs)
    out, vectors = (at[0], width, WIDTH), width // WIDTH
    if operation == s.MATMUL:
        weight, bias = (at[2], WIDTH, width), (at[3], 0, WIDTH)
        across_channels(out, (at[1], step, 1), weight, bias, rows, vectors, inputs)
    elif operation == s.OUTER_SUM:
        across_channels(out, (at[1], 1, step), (at[2], WIDTH, width), out, inputs, vectors, rows)
    elif operation == s.SUM:
        for lane in range(0, width, WIDTH):
            total = fill(0)
            for entry in range(lane, rows * width, width):
                total = total + load(at[1], entry)
            store(at[0], lane, load(at[0], lane) + total)
    elif operation >= s.GRAPH_NORM:
        for lane in range(0, width, WIDTH):
            _norm(operation == s.OF_GRAPH_NORM, at, (lane, n, n, width, 0), eps)
    elif operation >= s.ROW_NORM:
        for first in range(0, rows * width, width):
            _norm(operation == s.OF_ROW_NORM, at, (first, 1, vectors, WIDTH, channels), eps)
    else:
        _entrywise(operation, at, rows * width)


@inner
def _view(memory: Any, value: int, first: int, row: int, stop: int) -> View:
    """Return a matrix from ``row`` on, within the span of the rows from ``first`` to ``stop``."""
    homes, sizes, tensors, thread, scratch = memory
    if value < 0:
        return NOTHING
    home, place, width = homes[value, 0], homes[value, 1], _padded(homes[value, 2])
    if home == s.TENSOR:
        start = thread * tensors[place, 1] + row * tensors[place, 2]
        return tensors[place, 0] + 4 * start, tensors[place, 2], tensors[place, 3]
    if home == s.SPAN:
        place = sizes[1] + place * (stop - first) + (row - first) * width
    return scratch + 4 * (place if home == s.FIXED else sizes[0] + place), width, 1


@threaded
@outer
def run(
    share: int,
    instructions: Any,
    eps: Any,
    stages: Any,
    homes: Any,
    sizes: tuple[int, int, int],
    tensors: Any,
    scratches: int,
    scratch_size: int,
    spans: Any,
    cuts: Any,
) -> None:
    """Run one thread's share of a program. The five arguments after it are a ``Schedule``'s.

    ``scratches`` is the address of all the threads' scratch memory, ``scratch_size`` floats each.
    ``tensors`` holds rows of an address and the strides of threads, rows and columns, and ``spans``
    rows of ``(graph, n, first row, last row + 1)``.
    """
    scratch = scratches + 4 * share * scratch_size
    memory = homes, sizes, tensors, share, scratch
    for entry in range(0, sizes[0], WIDTH):  # The gradients of weights are summed from zero.
        store(scratch, entry, fill(0))
    # One more round before the spans copies weights in, and one after them copies gradients out.
    for span in range(cuts[share] - 1, cuts[share + 1] + 1):
        n, first, stop, timing = 0, 0, 1, s.BEFORE if span < cuts[share] else s.AFTER
        if cuts[share] <= span < cuts[share + 1]:
            n, first, stop, timing = spans[span, 1], spans[span, 2], spans[span, 3], s.BY_TILE
        for stage in range(len(stages)):
            by_graph = stages[stage, 0] == s.BY_GRAPH
            if (s.BY_TILE if by_graph else stages[stage, 0]) != timing:
                continue
            for row in range(first, stop, stop - first if by_graph else s.TILE_ROWS):
                for place in range(stages[stage, 1], stages[stage, 2]):
                    code, rows = instructions[place], min(s.TILE_ROWS, stop - row)
                    out = _view(memory, code[1], first, row, stop)
                    source = _view(memory, code[2], first, row, stop)
                    home, width, height = homes[code[1], 0], homes[code[1], 2], homes[code[1], 3]
                    if code[0] == s.COPY:
                        written = width if home == s.TENSOR else out[1]
                        _copy(out, source, height or rows, width, written)
                        continue
                    second = _view(memory, code[3], first, row, stop)[0]
                    at = out[0], source[0], second, _view(memory, code[4], first, row, stop)[0]
                    floor = eps[place] * float(n) ** code[5] if by_graph else eps[place]
                    _execute(code[0], at, rows, width, homes[code[2], 2], n, floor)
