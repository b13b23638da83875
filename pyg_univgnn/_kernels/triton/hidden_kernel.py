"""The sums of the cube ``act(a_ij + b_ik + c_jk + diagonals)``, forwards or backwards.

A program names the axes ``(u, v, w)``, going round from its own ``axis``. It holds a tile of
``(u, v)``, and sums along w. So each entry is computed once for each axis, and in return every sum
has one writer, and needs no atomic addition.

A *side* is the forms that add up to a cube, or that it is pooled as, for one graph. For each axis
there is a form of each kind below.
"""

import triton
import triton.language as tl

from pyg_univgnn._kernels.triton.common_kernel import kernel, lane_offsets, program, read_tile

WHOLE = tl.constexpr(0)
"""A form of the whole cube. It keeps the axis, and at rank 2 the next one too."""
LONE = tl.constexpr(1)
"""A form of the diagonal that ties the other axes. It keeps the axis, and at rank 2 those too."""
TIED = tl.constexpr(2)
"""A form of that same diagonal, at rank 1. It keeps the tied axes."""
CORNER = tl.constexpr(3)
"""The diagonal that ties all three, at rank 1. It is listed for axis 0 alone."""


@triton.jit
def _side(forms: tl.tuple, scale: tl.tensor, graph: tl.tuple, channel: tl.tensor) -> tl.tuple:
    """Return a side at this graph and channel. ``scale`` is on its ``WHOLE`` forms of rank 2."""
    nodes, width, columns, pairs = forms
    n, node, pair, channels = graph
    nodes, pairs = nodes + node * width + channel, pairs + pair * 6 * channels + channel
    return nodes, width.to(tl.int64), columns.to(tl.int64), pairs, n.to(tl.int64), channels, scale


@triton.jit
def _column(columns: tl.tensor, kind: tl.constexpr, axis: tl.tensor) -> tl.tensor:
    """Return the column of a form of rank 1, or -1 if it is absent."""
    return (columns >> 4 * (3 * kind + axis % 3) & 15) - 1


@triton.jit
def _node(side: tl.tuple, kind: tl.constexpr, axis: tl.tensor, a: tl.tensor) -> tl.tuple:
    """Return where a form of rank 1 has a node's entry, and whether the side has that form."""
    nodes, width, columns, _, _, channels, _ = side
    column = _column(columns, kind, axis)
    present = tl.full((1, 1, 1), 0, tl.int64) <= column  # The interpreter mistypes a scalar mask.
    return nodes + column * channels + a * width, present


@triton.jit
def _pair(
    side: tl.tuple, kind: tl.constexpr, axis: tl.tensor, a: tl.tensor, b: tl.tensor
) -> tl.tensor:
    """Return where a form of rank 2 has (a, b). Its columns are ``iik, iji, ijj, ij, ik, jk``."""
    _, _, _, pairs, n, channels, _ = side
    if kind == WHOLE:
        column, flipped = 3 + 2 * axis % 3, axis % 3 == 2
    else:
        column, flipped = 2 - axis % 3, axis % 3 > 0
    a_step, b_step = tl.where(flipped, 1, n) * 6 * channels, tl.where(flipped, n, 1) * 6 * channels
    return pairs + column * channels + a * a_step + b * b_step


@triton.jit
def _read(side: tl.tuple, kind: tl.constexpr, axis: tl.tensor, a: tl.tensor) -> tl.tensor:
    pointer, present = _node(side, kind, axis, a)
    return tl.load(pointer, present, 0)


@triton.jit
def _read_whole(side: tl.tuple, axis: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return side[6] * tl.load(_pair(side, WHOLE, axis, a, b))


@triton.jit
def _fixed(
    side: tl.tuple, axis: tl.tensor, u: tl.tensor, v: tl.tensor, PAIRS: tl.constexpr
) -> tl.tensor:
    """Return the terms of an entry that do not depend on w."""
    total = _read(side, WHOLE, axis, u) + _read(side, WHOLE, axis + 1, v)
    if PAIRS:
        total += _read_whole(side, axis, u, v)
    return tl.where(u == v, total + _read(side, TIED, axis + 2, u), total)


@triton.jit
def _moving(
    side: tl.tuple, axis: tl.tensor, u: tl.tensor, v: tl.tensor, w: tl.tensor, PAIRS: tl.constexpr
) -> tl.tensor:
    """Return the terms that depend on w, if w is neither u nor v."""
    total, tied = _read(side, WHOLE, axis + 2, w), _read(side, LONE, axis + 2, w)
    if PAIRS:
        total = total + _read_whole(side, axis + 2, w, u)
        tied = tied + tl.load(_pair(side, LONE, axis + 2, w, u))
    total = tl.where(u == v, total + tied, total)
    if PAIRS:
        total += _read_whole(side, axis + 1, v, w)
    return total


@triton.jit
def _diagonal(
    side: tl.tuple, axis: tl.tensor, a: tl.tensor, b: tl.tensor, PAIRS: tl.constexpr
) -> tl.tensor:
    """Return the terms that an entry gains if it has a on this axis, and b on both others."""
    total = _read(side, LONE, axis, a) + _read(side, TIED, axis, b)
    if PAIRS:
        total += tl.load(_pair(side, LONE, axis, a, b))
    return total


@triton.jit
def _ends(
    side: tl.tuple, axis: tl.tensor, u: tl.tensor, v: tl.tensor, PAIRS: tl.constexpr
) -> tl.tuple:
    """Return all the terms that depend on w: at w = u if that is not v, and at w = v."""
    on_u, on_v = _diagonal(side, axis + 1, v, u, PAIRS), _diagonal(side, axis, u, v, PAIRS)
    on_v = tl.where(u == v, on_v + on_u + _read(side, CORNER, 0, u), on_v)
    at_u = _moving(side, axis, u, v, u, PAIRS) + on_u
    return at_u, _moving(side, axis, u, v, v, PAIRS) + on_v


@triton.jit
def _entry(z: tl.tensor, grad: tl.tensor, RELU: tl.constexpr, BACKWARD: tl.constexpr) -> tl.tensor:
    """Return ``act(z)``, or going backwards ``grad * act'(z)``."""
    if RELU:
        value = tl.where(z <= 0, 0.0, grad if BACKWARD else z)  # Unlike a maximum, it keeps NaN.
    else:
        value = 1 / (1 + tl.exp(-z))
        if BACKWARD:
            value = grad * (1 - value) * value
    return value


@triton.jit
def _write(
    side: tl.tuple,
    kind: tl.constexpr,
    axis: tl.tensor,
    a: tl.tensor,
    value: tl.tensor,
    mask: tl.tensor,
) -> None:
    pointer, present = _node(side, kind, axis, a)
    tl.store(pointer, value, mask & present)


@kernel
def run(
    last: tl.int64,
    channels: tl.int64,
    out_nodes: tl.tensor,
    out_width: tl.int64,
    out_columns: tl.int64,
    out_pairs: tl.tensor,
    nodes: tl.tensor,
    width: tl.int64,
    columns: tl.int64,
    pairs: tl.tensor,
    grad_nodes: tl.tensor,
    grad_width: tl.int64,
    grad_columns: tl.int64,
    grad_pairs: tl.tensor,
    strips: tl.tensor,
    parts: tl.int32,
    num_nodes: tl.int64,
    mean: tl.int32,
    writes_pairs: tl.int32,
    RELU: tl.constexpr,
    BACKWARD: tl.constexpr,
    SOURCE_PAIRS: tl.constexpr,
    GRAD_PAIRS: tl.constexpr,
    SIDE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Pool the cube, or going backwards the gradient of its input, for a strip of values of u.

    ``parts`` programs take the strip's tiles in turn, and each has its own matrix in ``out_nodes``.
    With ``mean``, the hidden tensor's forms of rank 2 are means along the third axis.
    """
    task, channel = program(last, channels, LANES)
    axis, part = (task % 3).to(tl.int32), (task // 3 % parts).to(tl.int32)
    n, node, pair, strip = read_tile(strips, task // 3 // parts)
    # Past an edge the last entry is read again, so only sums and stores need a mask.
    graph, lane = (n, node, pair, channels), lane_offsets(channel, channels, 1)
    scale = 1 / tl.where(mean != 0, n, 1).to(tl.float32)
    source = _side((nodes, width, columns, pairs), 1.0, graph, lane)
    grad = _side((grad_nodes, grad_width, grad_columns, grad_pairs), scale, graph, lane)
    out_nodes += part.to(tl.int64) * num_nodes * out_width
    out = _side((out_nodes, out_width, out_columns, out_pairs), 1.0, graph, lane)
    rows = strip * SIDE + tl.arange(0, SIDE)[:, None, None]
    u, inside = tl.minimum(rows, n - 1), (rows < n) & (channel < channels)
    # A graph's output reads the whole cube along one axis only.
    length = tl.where((writes_pairs != 0) | (_column(out_columns, WHOLE, axis) >= 0), n, 0)

    zeros = tl.full((SIDE, 1, LANES), 0, tl.float32)
    whole, lone, tied, corner = zeros, zeros, zeros, zeros
    for left in range(part * SIDE, n, parts * SIDE):
        across = left + tl.arange(0, SIDE)[None, :, None]
        v = tl.minimum(across, n - 1)
        # The entries at w = u and w = v lie on diagonals, and are computed apart from the loop.
        z = _fixed(source, axis, u, v, SOURCE_PAIRS)
        g = _fixed(grad, axis, u, v, GRAD_PAIRS) if BACKWARD else z
        z_u, z_v = _ends(source, axis, u, v, SOURCE_PAIRS)
        g_u, g_v = _ends(grad, axis, u, v, GRAD_PAIRS) if BACKWARD else (z, z)
        at_u = _entry(z + z_u, g + g_u, RELU, BACKWARD)
        at_v = _entry(z + z_v, g + g_v, RELU, BACKWARD)
        lone += tl.sum(tl.where(across < n, at_v, 0.0), 1, keep_dims=True)
        at_u = tl.where(u == v, at_v, at_u)
        tied += tl.sum(tl.where(across < n, at_u, 0.0), 1, keep_dims=True)
        corner += tl.sum(tl.where(across == u, at_v, 0.0), 1, keep_dims=True)
        if writes_pairs:
            tl.store(_pair(out, LONE, axis, u, v), at_v, inside & (across < n))

        total = tl.where(u == v, at_v, at_u + at_v)
        for w in range(length):
            z_w = _moving(source, axis, u, v, w, SOURCE_PAIRS)
            g_w = _moving(grad, axis, u, v, w, GRAD_PAIRS) if BACKWARD else z_w
            value = _entry(z + z_w, g + g_w, RELU, BACKWARD)
            total = tl.where((u == w) | (v == w), total, total + value)
        whole += tl.sum(tl.where(across < n, total, 0.0), 1, keep_dims=True)
        if writes_pairs:
            total = total if BACKWARD else total * scale
            tl.store(_pair(out, WHOLE, axis, u, v), total, inside & (across < n))
    _write(out, WHOLE, axis, u, whole, inside)
    _write(out, LONE, axis, u, lone, inside)
    _write(out, TIED, axis + 1, u, tied, inside)
    _write(out, CORNER, axis, u, corner, inside)
