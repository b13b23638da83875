"""The loop over the cube ``act(a_ij + b_ik + c_jk + diagonals)``, forwards or backwards.

The cube is given, and pooled, as six *planes* of n x n entries. The loop copies a few rows of them
into scratch memory, for sixteen channels at a time, and runs along each fibre ``(i, j, :)``.
"""

from contextlib import suppress
from math import log
from typing import Any

import numpy as np
from numba import njit
from numpy.polynomial import Chebyshev, Polynomial

from pyg_univgnn.kernels.compiled.lanes import (
    fill,
    load,
    low_bits_as_exponent,
    store,
    where_at_most,
)
from pyg_univgnn.kernels.compiled.planes import (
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
    WIDTH,
    Forms,
)

Place = tuple[int, int, int, int, int]
"""A row of a plane: the graph, its size, the plane, the row's node and the first channel."""

_LN2 = log(2)
_EXP = tuple(Chebyshev.interpolate(np.exp, 5, [-_LN2 / 2, _LN2 / 2]).convert(kind=Polynomial).coef)
_ROUNDER = 1.5 * 2**23 + 127
"""Adding it rounds to an integer, and leaves that, biased as an exponent, in the lowest bits."""

# The caller owns every array, so counting references to them would only cost time.
_inner = njit(_nrt=False, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
_outer = njit(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)


@_inner
def _sigmoid(z: Any) -> Any:
    # Past these bounds the result rounds to 1, and exp overflows to give 0.
    low, high = fill(-89), fill(87)
    z = where_at_most(z, low, low, where_at_most(high, z, high, z))
    rounded = fill(_ROUNDER) - z * fill(1 / _LN2)
    rest = (fill(_ROUNDER) - rounded) * fill(_LN2) - z
    series = fill(_EXP[5]) * rest + fill(_EXP[4])
    series = (series * rest + fill(_EXP[3])) * rest + fill(_EXP[2])
    series = (series * rest + fill(_EXP[1])) * rest + fill(_EXP[0])
    return fill(1) / (series * low_bits_as_exponent(rounded) + fill(1))


@_inner
def _add(array: Any, start: int, value: Any) -> None:
    store(array, start, load(array, start) + value)


@_inner
def _clear(array: Any, length: int) -> None:
    for start in range(0, length, WIDTH):
        store(array, start, fill(0))


@_inner
def _locate(forms: Forms, place: Place, way: int) -> tuple[int, int, int, int]:
    """Where a row's entry 0 lies in ``forms``, the step to the next, and the range of entries."""
    graph, n, plane, u, channel = place
    column, (_, count, channels) = forms.columns[plane, way], forms.values.shape
    row = forms.first_rows[graph] + (u * n if way == ENTRY else 0 if way == COLUMN else u)
    step = count * channels if way in (ENTRY, COLUMN) else 0
    first, stop = (0, 0) if column < 0 else (u, u + 1) if way == DIAGONAL else (0, n)
    return (row * count + column) * channels + channel, step, first, stop


@_outer
def _read(forms: Forms, place: Place, row: Any) -> None:
    _clear(row, place[1] * WIDTH)
    for way in range(4):
        start, step, first, stop = _locate(forms, place, way)
        for v in range(first, stop):
            _add(row, v * WIDTH, load(forms.values, start + v * step))


@_outer
def _write(forms: Forms, place: Place, row: Any) -> None:
    for way in range(4):
        start, step, first, stop = _locate(forms, place, way)
        for v in range(first, stop):
            _add(forms.values, start + v * step, load(row, v * WIDTH))


@_inner
def _fibre(planes: Any, jk: Any, n: int, i: int, j: int, out: Any) -> None:
    """Broadcast the planes to the fibre ``(i, j, :)``."""
    row = n * WIDTH
    constant = load(planes, IJ * row + j * WIDTH)
    for k in range(0, row, WIDTH):
        store(out, k, constant + load(planes, IK * row + k) + load(jk, k))
    if i == j:
        for k in range(0, row, WIDTH):
            _add(out, k, load(planes, IIK * row + k))
    _add(out, i * WIDTH, load(planes, IJI * row + j * WIDTH))
    _add(out, j * WIDTH, load(planes, IJJ * row + j * WIDTH))


@_inner
def _activate_and_pool(
    fibre: Any, grad: Any, planes: Any, jk: Any, n: int, i: int, j: int, relu: bool, backward: bool
) -> None:
    row, zero = n * WIDTH, fill(0)
    total = zero
    for k in range(0, row, WIDTH):
        z = load(fibre, k)
        if relu:
            value = where_at_most(z, zero, zero, load(grad, k) if backward else z)
        else:
            value = _sigmoid(z)
            if backward:
                value = load(grad, k) * (fill(1) - value) * value
        total = total + value
        store(fibre, k, value)
        _add(planes, IK * row + k, value)
        _add(jk, k, value)
    store(planes, IJ * row + j * WIDTH, total)
    store(planes, IJI * row + j * WIDTH, load(fibre, i * WIDTH))
    store(planes, IJJ * row + j * WIDTH, load(fibre, j * WIDTH))
    if i == j:
        for k in range(0, row, WIDTH):
            store(planes, IIK * row + k, load(fibre, k))


@njit(nogil=True, _nrt=False)
def run(
    relu: bool,
    backward: bool,
    pieces: Forms,
    grads: Forms,
    own: Forms,
    shared: Forms,
    spans: Any,
    scratch: Any,
) -> None:
    """Add the pooled cube to ``own``, or its JK plane to ``shared``, for a range of i.

    With ``backward`` the cube is instead the gradient of the pre-activation, given ``grads``.
    ``spans`` holds rows of ``(graph, n, first i, last i + 1)``, and ``scratch`` is
    ``[3, BLOCK + 2, 5 * largest n * WIDTH]``.
    """
    inputs, upstream, sums = scratch[0], scratch[1], scratch[2]
    jk_input, jk_upstream, jk_sum = inputs[BLOCK], upstream[BLOCK], sums[BLOCK]
    fibre, grad = inputs[BLOCK + 1], upstream[BLOCK + 1]
    for span in range(len(spans)):
        graph, n, start, stop = spans[span, 0], spans[span, 1], spans[span, 2], spans[span, 3]
        row, blocks = n * WIDTH, (stop - start + BLOCK - 1) // BLOCK
        for block in range(blocks):
            first = start + (stop - start) * block // blocks
            count = start + (stop - start) * (block + 1) // blocks - first
            for channel in range(0, pieces.values.shape[2], WIDTH):
                for slot in range(count):
                    _clear(sums[slot], JK * row)
                    for plane in range(JK):
                        place = graph, n, plane, first + slot, channel
                        _read(pieces, place, inputs[slot, plane * row :])
                        if backward:
                            _read(grads, place, upstream[slot, plane * row :])
                for j in range(n):
                    place = graph, n, JK, j, channel
                    _read(pieces, place, jk_input)
                    if backward:
                        _read(grads, place, jk_upstream)
                    _clear(jk_sum, row)
                    for slot in range(count):
                        i = first + slot
                        _fibre(inputs[slot], jk_input, n, i, j, fibre)
                        if backward:
                            _fibre(upstream[slot], jk_upstream, n, i, j, grad)
                        _activate_and_pool(fibre, grad, sums[slot], jk_sum, n, i, j, relu, backward)
                    _write(shared, place, jk_sum)
                for slot in range(count):
                    for plane in range(JK):
                        place = graph, n, plane, first + slot, channel
                        _write(own, place, sums[slot, plane * row :])


# With no writable folder for the cache, each process compiles for itself.
with suppress(RuntimeError):
    run.enable_caching()
