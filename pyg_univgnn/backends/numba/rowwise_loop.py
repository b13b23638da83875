"""Run a row-wise program on a few rows at a time, so that its steps meet in the cache."""

from typing import Any

from numba import njit

from pyg_univgnn.backends.numba import schedule as s
from pyg_univgnn.backends.numba.activations import sigmoid, tanh
from pyg_univgnn.backends.numba.caching import cached
from pyg_univgnn.backends.numba.lanes import fill, inner, load, outer, store, where_at_most
from pyg_univgnn.backends.numba.matrices import across_channels
from pyg_univgnn.backends.numba.moments import Group, moments, pull_scores_back, write_scores
from pyg_univgnn.backends.numba.planes import WIDTH

Addresses = tuple[int, int, int, int]
"""Of a result and its operands, at the first of their rows. One that is absent is 0."""


@inner
def _entry(operation: int, a: Any, b: Any) -> Any:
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


@outer
def _entrywise(operation: int, at: Addresses, count: int) -> None:
    out, a, b = at[0], at[1], at[2] or at[1]
    for entry in range(0, count, WIDTH):
        store(out, entry, _entry(operation, load(a, entry), load(b, entry)))


@inner
def _norm(backward: bool, at: Addresses, group: Group, eps: float) -> None:
    mean, scale = moments(at[3] if backward else at[1], group, eps)
    if backward:
        pull_scores_back(at[0], at[1], at[2], group, scale)
    else:
        write_scores(at[0], at[1], group, mean, scale)


@outer
def _execute(
    operation: int, at: Addresses, rows: int, width: int, given: int, n: int, eps: float
) -> None:
    """``given`` is the width of the first operand, and ``n`` the size of the graph."""
    out, vectors = (at[0], width, WIDTH), width // WIDTH
    if operation == s.MATMUL:
        weight, bias = (at[2], WIDTH, width), (at[3], 0, WIDTH)
        across_channels(out, (at[1], given, 1), weight, bias, rows, vectors, given)
    elif operation == s.OUTER_SUM:
        across_channels(out, (at[1], 1, given), (at[2], WIDTH, width), out, given, vectors, rows)
    elif operation == s.SUM:
        for lane in range(0, width, WIDTH):
            total = fill(0)
            for entry in range(lane, rows * width, width):
                total = total + load(at[1], entry)
            store(at[0], lane, load(at[0], lane) + total)
    elif operation >= s.GRAPH_NORM:
        for lane in range(0, width, WIDTH):
            _norm(operation == s.OF_GRAPH_NORM, at, (lane, n, n, width, False), eps)
    elif operation >= s.ROW_NORM:
        for first in range(0, rows * width, width):
            _norm(operation == s.OF_ROW_NORM, at, (first, 1, vectors, WIDTH, True), eps)
    else:
        _entrywise(operation, at, rows * width)


@cached
@njit(nogil=True, _nrt=False)
def run(
    instructions: Any,
    eps: Any,
    stages: Any,
    homes: Any,
    tile_width: int,
    tensors: Any,
    room: int,
    spans: Any,
) -> None:
    """The first five are a ``Schedule``'s. ``tensors`` and the scratch ``room`` are addresses.

    ``spans`` holds rows of ``(graph, n, first row, last row + 1)``.
    """

    def address(value: int, first: int, row: int, stop: int) -> int:
        if value < 0:
            return 0
        home, place, width = homes[value, 0], homes[value, 1], homes[value, 2]
        if home == s.TILE:
            return room + 4 * place * s.TILE_ROWS
        if home == s.SPAN:
            start = tile_width * s.TILE_ROWS + place * (stop - first)
            return room + 4 * (start + (row - first) * width)
        return tensors[place] + 4 * row * width * (home == s.BATCH)

    for span in range(len(spans)):
        n, first, stop = spans[span, 1], spans[span, 2], spans[span, 3]
        for stage in range(len(stages) - 1):
            is_whole = instructions[stages[stage], 0] >= s.GRAPH_NORM
            for row in range(first, stop, stop - first if is_whole else s.TILE_ROWS):
                for place in range(stages[stage], stages[stage + 1]):
                    own = instructions[place]
                    at = (
                        address(own[1], first, row, stop),
                        address(own[2], first, row, stop),
                        address(own[3], first, row, stop),
                        address(own[4], first, row, stop),
                    )
                    rows, floor = min(s.TILE_ROWS, stop - row), eps[place] * float(n) ** own[5]
                    _execute(own[0], at, rows, homes[own[1], 2], homes[own[2], 2], n, floor)
