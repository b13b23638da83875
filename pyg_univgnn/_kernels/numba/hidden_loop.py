"""The loop over the *cube* ``act(a_ij + b_ik + c_jk + diagonals)``, a hidden tensor of order 3.

The cube is given, and pooled, as six *planes* of n x n entries, which are its forms of rank 2. A
form of rank 1 is part of one plane: it is that plane's diagonal, or is constant along its rows or
its columns.

For sixteen channels at a time, the loop copies the JK plane and a few rows of the others into
scratch memory, and runs along each fibre ``(i, j, :)``. Going backwards is the same loop, on the
cube of the pre-activation's gradient.

A sigmoid needs no exponential inside the cube, since ``exp(-z)`` is the product of the planes'.
"""

from typing import NamedTuple

from pyg_univgnn._kernels.numba.activations import decay, sigmoid
from pyg_univgnn._kernels.numba.lanes import (
    Lanes,
    add_to,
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
from pyg_univgnn._kernels.numba.loops import WIDTH, Floats, Integers
from pyg_univgnn._kernels.numba.shares import Shares
from pyg_univgnn._kernels.numba.threads import spans_of, threaded

BLOCK = 12
"""Values of i that share one pass over the JK plane. Their rows should fit the second cache."""

IJ, IK, IIK, IJI, IJJ, JK = range(6)
"""The planes. All but the last have one row for each i."""

ROW, COLUMN, DIAGONAL, ENTRY = range(4)
"""How a form makes up a plane: in the first three ways at rank 1, and entry by entry at rank 2."""


class Forms(NamedTuple):
    """The forms that add up to the planes, or that the planes are pooled to."""

    nodes: Floats
    """``[nodes, forms, channels]``, with no forms if rank 1 is absent."""
    pairs: Floats
    """``[pairs, forms, channels]``, with no forms if rank 2 is absent."""
    columns: Integers
    """``[planes, ways]``: the form that makes up a plane in that way, or -1."""
    mean: bool
    """Whether ``pairs`` holds means along the third axis, and not sums."""


Place = tuple[int, int, int, int]
"""A row of a plane: the size of the graph, the plane, the row's node and the first channel."""

Scratch = tuple[Floats, Floats, Floats]
"""Copies of the pre-activation and of the output's gradient, and the sums, all in one layout."""

RELU, SIGMOID, FACTORED = range(3)
"""The modes of activation. ``FACTORED`` is a sigmoid whose planes hold ``exp(-z)``."""

MAX_EXPONENT = 80
"""While an entry's terms add up to no more in size, no product of exponentials leaves float32."""


@inner
def _clear(array: Floats, length: int) -> None:
    for start in range(0, length, WIDTH):
        store(array, start, fill(0))


@inner
def _nodes(forms: Forms, place: Place, way: int, node: int) -> tuple[int, int]:
    """Return where the form that makes up a plane in one way has a node, and the next's offset."""
    (_, plane, _, channel), (_, count, channels) = place, forms.nodes.shape
    return (node * count + forms.columns[plane, way]) * channels + channel, count * channels


@inner
def _pairs(forms: Forms, place: Place) -> tuple[int, int]:
    """Return where a plane's form of rank 2 starts the row, and the offset of the next entry."""
    (n, plane, u, channel), (_, count, channels) = place, forms.pairs.shape
    return (u * n * count + forms.columns[plane, ENTRY]) * channels + channel, count * channels


@inner
def _scale(forms: Forms, n: int, plane: int) -> Lanes:
    return fill(1) / fill(n if forms.mean and plane in (IJ, IK, JK) else 1)


@outer
def _read(forms: Forms, place: Place, row: Floats) -> None:
    """Broadcast the forms to one row of a plane."""
    n, plane, u, _ = place
    nodes, ways, scale = forms.nodes, forms.columns[plane], _scale(forms, n, plane)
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
        add_to(row, u * WIDTH, load(nodes, _nodes(forms, place, DIAGONAL, u)[0]))


@outer
def _write(forms: Forms, place: Place, row: Floats) -> None:
    """Pool one row of a plane: add to ``forms.nodes``, and overwrite in ``forms.pairs``."""
    n, plane, u, _ = place
    nodes, ways, scale = forms.nodes, forms.columns[plane], _scale(forms, n, plane)
    (column, down), (entry, across) = _nodes(forms, place, COLUMN, 0), _pairs(forms, place)
    has_columns, has_entries, total = ways[COLUMN] >= 0, ways[ENTRY] >= 0, fill(0)
    for v in range(n):
        value = load(row, v * WIDTH)
        total = total + value
        if has_columns:
            add_to(nodes, column + v * down, value)
        if has_entries:
            prefetch(forms.pairs, entry + (v + n) * across)
            store(forms.pairs, entry + v * across, scale * value)
    if ways[ROW] >= 0:
        add_to(nodes, _nodes(forms, place, ROW, u)[0], total)
    if ways[DIAGONAL] >= 0:
        add_to(nodes, _nodes(forms, place, DIAGONAL, u)[0], load(row, u * WIDTH))


@inner
def _join(mode: int, a: Lanes, b: Lanes) -> Lanes:
    return a * b if mode == FACTORED else a + b


@inner
def _patch(mode: int, planes: Floats, along: int, n: int, i: int, j: int) -> tuple[Lanes, Lanes]:
    """Join the diagonals k = i and k = j to the row along a fibre, and return what was there."""
    at_i, at_j = along + i * WIDTH, along + j * WIDTH
    before = load(planes, at_i), load(planes, at_j)
    store(planes, at_i, _join(mode, before[0], load(planes, (IJI * n + j) * WIDTH)))
    store(planes, at_j, _join(mode, load(planes, at_j), load(planes, (IJJ * n + j) * WIDTH)))
    return before


@inner
def _restore(planes: Floats, along: int, i: int, j: int, before: tuple[Lanes, Lanes]) -> None:
    store(planes, along + i * WIDTH, before[0])
    store(planes, along + j * WIDTH, before[1])


@inner
def _fibre(mode: int, backward: bool, rows: Scratch, jk: Scratch, n: int, i: int, j: int) -> None:
    """Activate and pool ``(i, j, :)``. Patching the diagonals in leaves one loop with no branch."""
    (z, grad, sums), (jk_z, jk_grad, jk_sums) = rows, jk
    along, across = (IIK if i == j else IK) * n * WIDTH, j * n * WIDTH
    z_ij, grad_ij = load(z, (IJ * n + j) * WIDTH), load(grad, (IJ * n + j) * WIDTH)
    z_before = _patch(mode, z, along, n, i, j)
    grad_before = _patch(SIGMOID, grad, along, n, i, j) if backward else z_before

    def entry(k: int) -> Lanes:
        z_ijk = _join(mode, _join(mode, z_ij, load(z, along + k)), load(jk_z, across + k))
        grad_ijk = grad_ij + load(grad, along + k) + load(jk_grad, across + k)
        return _activate(mode, backward, z_ijk, grad_ijk)

    total = fill(0)
    for k in range(0, n * WIDTH, WIDTH):
        value = entry(k)
        total = total + value
        add_to(sums, along + k, value)
        add_to(jk_sums, across + k, value)
    store(sums, (IJ * n + j) * WIDTH, total)
    store(sums, (IJI * n + j) * WIDTH, entry(i * WIDTH))
    store(sums, (IJJ * n + j) * WIDTH, entry(j * WIDTH))
    _restore(z, along, i, j, z_before)
    if backward:
        _restore(grad, along, i, j, grad_before)


@inner
def _activate(mode: int, backward: bool, z: Lanes, grad: Lanes) -> Lanes:
    """Return ``act(z)``, or going backwards ``grad * act'(z)``."""
    if mode == RELU:
        return where_at_most(z, fill(0), fill(0), grad if backward else z)
    value = fill(1) / (z + fill(1)) if mode == FACTORED else sigmoid(z)
    return grad * (fill(1) - value) * value if backward else value


@inner
def _add_row(planes: Floats, n: int, target: int, source: int) -> None:
    for k in range(n):
        add_to(planes, (target * n + k) * WIDTH, load(planes, (source * n + k) * WIDTH))


@outer
def _block(
    mode: int, backward: bool, rows: Floats, jk: Floats, n: int, first: int, stop: int
) -> None:
    """Activate and pool all the fibres of a range of i."""
    planes = jk[0], jk[1], jk[2]
    for j in range(n):
        for i in range(first, stop):
            rows_i = rows[0, i - first], rows[1, i - first], rows[2, i - first]
            # Constants give each case a loop of its own.
            if mode == FACTORED and backward:
                _fibre(FACTORED, True, rows_i, planes, n, i, j)
            elif mode == FACTORED:
                _fibre(FACTORED, False, rows_i, planes, n, i, j)
            elif mode == RELU and backward:
                _fibre(RELU, True, rows_i, planes, n, i, j)
            elif mode == RELU:
                _fibre(RELU, False, rows_i, planes, n, i, j)
            else:
                _fibre(SIGMOID, backward, rows_i, planes, n, i, j)


@outer
def _largest(array: Floats, start: int, stop: int) -> Lanes:
    """Return the largest absolute value. It skips NaN, which reaches the output in every mode."""
    square = fill(0)
    for entry in range(start, stop, WIDTH):
        square = at_least(square, load(array, entry) * load(array, entry))
    return root(square)


@outer
def _factor(array: Floats, length: int) -> None:
    for entry in range(0, length, WIDTH):
        store(array, entry, decay(load(array, entry)))


@outer
def _can_factor(rows: Floats, count: int, row: int, largest_jk: Lanes) -> bool:
    for slot in range(count):
        total = largest_jk
        for plane in range(JK):
            total = total + _largest(rows[0, slot], plane * row, (plane + 1) * row)
        if not all_at_most(total, fill(MAX_EXPONENT)):
            return False
    return True


@outer
def _read_jk(forms: Forms, n: int, channel: int, plane: Floats) -> None:
    for j in range(n):
        _read(forms, (n, JK, j, channel), plane[j * n * WIDTH :])


@inner
def _from_row(forms: Forms, node: int, pair: int) -> Forms:
    return Forms(forms.nodes[node:], forms.pairs[pair:], forms.columns, forms.mean)


@threaded
@outer
def run(
    share: int,
    relu: bool,
    backward: bool,
    forms: tuple[Forms, Forms, Forms, Forms],
    starts: tuple[Integers, Integers],
    shares: Shares,
    scratch: tuple[Floats, Floats],
) -> None:
    """Pool the cube, for a share of the nodes i.

    ``forms`` are the pieces, the output's gradient, the result and the spills (see ``hidden``).
    ``starts`` has each graph's first node and first pair. ``scratch`` is a ``Scratch`` for each
    share: ``[shares, 3, BLOCK, 5 n WIDTH]`` for the rows and ``[shares, 3, n² WIDTH]`` for JK.
    """
    rows, jk, num_inputs = scratch[0][share], scratch[1][share], 2 if backward else 1
    for graph, n, start, stop in spans_of(shares, share):
        row, node, pair = n * WIDTH, starts[0][graph], starts[1][graph]
        inputs = _from_row(forms[0], node, pair), _from_row(forms[1], node, pair)
        out = out_jk = _from_row(forms[2], node, pair)
        if start:  # Another thread has this graph's first nodes, and so owns its sums over i.
            spill = forms[3]
            out_jk = Forms(spill.nodes[share - 1], spill.pairs[share - 1], spill.columns, out.mean)
            out = Forms(out_jk.nodes, out.pairs, out.columns, out.mean)
        for channel in range(0, out.nodes.shape[2], WIDTH):
            for side in range(num_inputs):
                _read_jk(inputs[side], n, channel, jk[side])
            _clear(jk[2], n * row)
            mode, largest_jk = RELU if relu else FACTORED, fill(0)
            if mode == FACTORED:
                largest_jk = _largest(jk[0], 0, n * row)
                _factor(jk[0], n * row)
            for first in range(start, stop, BLOCK):
                count = min(BLOCK, stop - first)
                for slot in range(count):
                    _clear(rows[2, slot], JK * row)
                    for side in range(num_inputs):
                        for plane in range(JK):
                            place = n, plane, first + slot, channel
                            _read(inputs[side], place, rows[side, slot, plane * row :])
                        # The fibre j = i reads the row IIK in place of IK, and sums into it too.
                        _add_row(rows[side, slot], n, IIK, IK)
                if mode == FACTORED and not _can_factor(rows, count, row, largest_jk):
                    mode = SIGMOID
                    _read_jk(inputs[0], n, channel, jk[0])
                for slot in range(count if mode == FACTORED else 0):
                    _factor(rows[0, slot], JK * row)
                _block(mode, backward, rows, jk, n, first, first + count)
                for slot in range(count):
                    _add_row(rows[2, slot], n, IK, IIK)
                    for plane in range(JK):
                        place = n, plane, first + slot, channel
                        _write(out, place, rows[2, slot, plane * row :])
            for j in range(n):
                _write(out_jk, (n, JK, j, channel), jk[2, j * row :])
