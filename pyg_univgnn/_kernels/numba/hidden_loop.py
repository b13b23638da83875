"""The loop over the cube ``act(a_ij + b_ik + c_jk + diagonals)``, forwards or backwards.

The cube is given, and pooled, as six *planes* of n x n entries. The loop copies a few rows of them
into scratch memory, for sixteen channels at a time, and runs along each fibre ``(i, j, :)``.

A sigmoid needs no exponential inside the cube, since ``exp(-z)`` is the product of the planes'.
"""

from typing import Any

from numba import njit

from pyg_univgnn._kernels.numba.activations import decay, sigmoid
from pyg_univgnn._kernels.numba.caching import cached
from pyg_univgnn._kernels.numba.lanes import (
    all_at_most,
    at_least,
    fill,
    inner,
    load,
    outer,
    prefetch,
    root,
    store,
    where_at_most,
)
from pyg_univgnn._kernels.numba.planes import (
    BLOCK,
    COLUMN,
    DIAGONAL,
    ENTRY,
    IIK,
    IJ,
    IJI,
    IJJ,
    IK,
    JK,
    ROW,
    WIDTH,
    Forms,
)

Place = tuple[int, int, int, int, int]
"""A row of a plane: the graph, its size, the plane, the row's node and the first channel."""

RELU, SIGMOID, FACTORED = range(3)
"""How the cube is activated. If it is factored, the planes hold ``exp(-z)``."""

MAX_EXPONENT = 80
"""Of the terms of an entry together. No product of their exponentials then leaves float32."""


@inner
def _add(array: Any, start: int, value: Any) -> None:
    store(array, start, load(array, start) + value)


@inner
def _clear(array: Any, length: int) -> None:
    for start in range(0, length, WIDTH):
        store(array, start, fill(0))


@inner
def _nodes(forms: Forms, place: Place, way: int, node: int) -> tuple[int, int]:
    """Where the form that makes up a plane in one way holds a node's entry, and the step."""
    graph, _, plane, _, channel = place
    _, count, channels = forms.nodes.shape
    row = forms.first_rows[graph, 0] + node
    return (row * count + forms.columns[plane, way]) * channels + channel, count * channels


@inner
def _pairs(forms: Forms, place: Place) -> tuple[int, int]:
    graph, n, plane, u, channel = place
    _, count, channels = forms.pairs.shape
    row = forms.first_rows[graph, 1] + u * n
    return (row * count + forms.columns[plane, ENTRY]) * channels + channel, count * channels


@inner
def _scale(forms: Forms, place: Place) -> Any:
    _, n, plane, _, _ = place
    return fill(1) / fill(n if forms.mean and plane in (IJ, IK, JK) else 1)


@outer
def _read(forms: Forms, place: Place, row: Any) -> None:
    """Broadcast the forms to one row of a plane."""
    _, n, plane, u, _ = place
    nodes, ways, scale = forms.nodes, forms.columns[plane], _scale(forms, place)
    constant = load(nodes, _nodes(forms, place, ROW, u)[0]) if ways[ROW] >= 0 else fill(0)
    (column, down), (entry, across) = _nodes(forms, place, COLUMN, 0), _pairs(forms, place)
    has_columns, has_entries = ways[COLUMN] >= 0, ways[ENTRY] >= 0
    for v in range(n):
        value = constant + load(nodes, column + v * down) if has_columns else constant
        if has_entries:
            prefetch(forms.pairs, entry + (v + n) * across)
            value = value + scale * load(forms.pairs, entry + v * across)
        store(row, v * WIDTH, value)
    if ways[DIAGONAL] >= 0:
        _add(row, u * WIDTH, load(nodes, _nodes(forms, place, DIAGONAL, u)[0]))


@outer
def _write(forms: Forms, place: Place, row: Any) -> None:
    """Pool one row of a plane: add to ``forms.nodes``, and overwrite in ``forms.pairs``."""
    _, n, plane, u, _ = place
    nodes, ways, scale = forms.nodes, forms.columns[plane], _scale(forms, place)
    (column, down), (entry, across) = _nodes(forms, place, COLUMN, 0), _pairs(forms, place)
    has_columns, has_entries, total = ways[COLUMN] >= 0, ways[ENTRY] >= 0, fill(0)
    for v in range(n):
        value = load(row, v * WIDTH)
        total = total + value
        if has_columns:
            _add(nodes, column + v * down, value)
        if has_entries:
            prefetch(forms.pairs, entry + (v + n) * across)
            store(forms.pairs, entry + v * across, scale * value)
    if ways[ROW] >= 0:
        _add(nodes, _nodes(forms, place, ROW, u)[0], total)
    if ways[DIAGONAL] >= 0:
        _add(nodes, _nodes(forms, place, DIAGONAL, u)[0], load(row, u * WIDTH))


@inner
def _join(way: int, a: Any, b: Any) -> Any:
    return a * b if way == FACTORED else a + b


@inner
def _entry(way: int, backward: bool, z: Any, grad: Any) -> Any:
    if way == RELU:
        return where_at_most(z, fill(0), fill(0), grad if backward else z)
    value = fill(1) / (z + fill(1)) if way == FACTORED else sigmoid(z)
    return grad * (fill(1) - value) * value if backward else value


@inner
def _patch(way: int, planes: Any, along: int, n: int, i: int, j: int) -> tuple[Any, Any]:
    """Join the fibre's entries of the diagonals k = i and k = j to the row that runs along it."""
    at_i, at_j = along + i * WIDTH, along + j * WIDTH
    before = load(planes, at_i), load(planes, at_j)
    store(planes, at_i, _join(way, before[0], load(planes, (IJI * n + j) * WIDTH)))
    store(planes, at_j, _join(way, load(planes, at_j), load(planes, (IJJ * n + j) * WIDTH)))
    return before


@inner
def _restore(planes: Any, along: int, i: int, j: int, before: tuple[Any, Any]) -> None:
    store(planes, along + i * WIDTH, before[0])
    store(planes, along + j * WIDTH, before[1])


@inner
def _fibre(way: int, backward: bool, rows: Any, jk: Any, n: int, i: int, j: int) -> None:
    """Activate and pool ``(i, j, :)``. Patching the diagonals in leaves one loop with no branch."""
    (z, grad, sums), (jk_z, jk_grad, jk_sums) = rows, jk
    along, across = (IIK if i == j else IK) * n * WIDTH, j * n * WIDTH
    z_ij, grad_ij = load(z, (IJ * n + j) * WIDTH), load(grad, (IJ * n + j) * WIDTH)
    z_before = _patch(way, z, along, n, i, j)
    grad_before = _patch(SIGMOID, grad, along, n, i, j) if backward else z_before

    def entry(k: int) -> Any:
        return _entry(
            way,
            backward,
            _join(way, _join(way, z_ij, load(z, along + k)), load(jk_z, across + k)),
            grad_ij + load(grad, along + k) + load(jk_grad, across + k),
        )

    total = fill(0)
    for k in range(0, n * WIDTH, WIDTH):
        value = entry(k)
        total = total + value
        _add(sums, along + k, value)
        _add(jk_sums, across + k, value)
    store(sums, (IJ * n + j) * WIDTH, total)
    store(sums, (IJI * n + j) * WIDTH, entry(i * WIDTH))
    store(sums, (IJJ * n + j) * WIDTH, entry(j * WIDTH))
    _restore(z, along, i, j, z_before)
    if backward:
        _restore(grad, along, i, j, grad_before)


@inner
def _add_plane(planes: Any, n: int, target: int, source: int) -> None:
    for k in range(n):
        _add(planes, (target * n + k) * WIDTH, load(planes, (source * n + k) * WIDTH))


@outer
def _block(way: int, backward: bool, rows: Any, jk: Any, n: int, first: int, stop: int) -> None:
    """All the fibres of a range of i."""
    planes = jk[0], jk[1], jk[2]
    for j in range(n):
        for i in range(first, stop):
            own = rows[0, i - first], rows[1, i - first], rows[2, i - first]
            # Constants give each case a loop of its own.
            if way == FACTORED and backward:
                _fibre(FACTORED, True, own, planes, n, i, j)
            elif way == FACTORED:
                _fibre(FACTORED, False, own, planes, n, i, j)
            elif way == RELU and backward:
                _fibre(RELU, True, own, planes, n, i, j)
            elif way == RELU:
                _fibre(RELU, False, own, planes, n, i, j)
            else:
                _fibre(SIGMOID, backward, own, planes, n, i, j)


@outer
def _largest(array: Any, start: int, stop: int) -> Any:
    """In absolute value. It passes over NaN, which any way hands on."""
    square = fill(0)
    for entry in range(start, stop, WIDTH):
        square = at_least(square, load(array, entry) * load(array, entry))
    return root(square)


@outer
def _factor(array: Any, length: int) -> None:
    for entry in range(0, length, WIDTH):
        store(array, entry, decay(load(array, entry)))


@outer
def _can_factor(rows: Any, count: int, row: int, of_jk: Any) -> bool:
    for slot in range(count):
        total = of_jk
        for plane in range(JK):
            total = total + _largest(rows[0, slot], plane * row, (plane + 1) * row)
        if not all_at_most(total, fill(MAX_EXPONENT)):
            return False
    return True


@outer
def _read_jk(forms: Forms, graph: int, n: int, channel: int, plane: Any) -> None:
    for j in range(n):
        _read(forms, (graph, n, JK, j, channel), plane[j * n * WIDTH :])


@cached
@njit(nogil=True, _nrt=False)
def run(
    relu: bool,
    backward: bool,
    inputs: tuple[Forms, Forms],
    own: Forms,
    shared: Forms,
    spans: Any,
    rows: Any,
    jk: Any,
) -> None:
    """Pool the cube into ``own``, but its JK plane into ``shared``, for some ranges of i.

    ``inputs`` are the pieces and the output's gradient. With ``backward`` the cube is the
    gradient of the pre-activation. ``spans`` holds rows of ``(graph, n, first i, last i + 1)``.
    The scratch memory holds those two inputs and the sums: ``rows`` is
    ``[3, BLOCK, 5 * n * WIDTH]`` and ``jk`` is ``[3, n * n * WIDTH]``, for the largest n.
    """
    for span in range(len(spans)):
        graph, n, start, stop = spans[span, 0], spans[span, 1], spans[span, 2], spans[span, 3]
        row = n * WIDTH
        for channel in range(0, own.nodes.shape[2], WIDTH):
            for side in range(1 + backward):
                _read_jk(inputs[side], graph, n, channel, jk[side])
            _clear(jk[2], n * row)
            way, of_jk = RELU if relu else FACTORED, fill(0)
            if way == FACTORED:
                of_jk = _largest(jk[0], 0, n * row)
                _factor(jk[0], n * row)
            for first in range(start, stop, BLOCK):
                count = min(BLOCK, stop - first)
                for slot in range(count):
                    _clear(rows[2, slot], JK * row)
                    for side in range(1 + backward):
                        for plane in range(JK):
                            place = graph, n, plane, first + slot, channel
                            _read(inputs[side], place, rows[side, slot, plane * row :])
                        _add_plane(rows[side, slot], n, IIK, IK)
                if way == FACTORED and not _can_factor(rows, count, row, of_jk):
                    way = SIGMOID
                    _read_jk(inputs[0], graph, n, channel, jk[0])
                for slot in range(count if way == FACTORED else 0):
                    _factor(rows[0, slot], JK * row)
                _block(way, backward, rows, jk, n, first, first + count)
                for slot in range(count):
                    _add_plane(rows[2, slot], n, IK, IIK)
                    for plane in range(JK):
                        place = graph, n, plane, first + slot, channel
                        _write(own, place, rows[2, slot, plane * row :])
            for j in range(n):
                _write(shared, (graph, n, JK, j, channel), jk[2, j * row :])
