"""Multiply tensors of order 2 along the sides of a clique, and sum over all but two of its nodes.

With three nodes that is a matrix product, and with four ``sum_kl a_ik b_il c_jk d_jl e_kl``. The
result lies on the one side without a factor, (0, 1). So each factor's gradient is again such a
product, and derivatives of any order store no more than the factors.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import combinations, product
from math import comb
from typing import Any

import torch
from torch import Tensor

from pyg_univgnn.algebra.pricing import Pricer, Usage
from pyg_univgnn.kernels.compiled.launch_product import compiled_product, is_compiled
from pyg_univgnn.kernels.compiled.planes import WIDTH
from pyg_univgnn.kernels.tiles import tile_entries
from pyg_univgnn.packed.layout import Layout
from pyg_univgnn.packed.precision import widen

Sides = Sequence[tuple[int, ...]]
"""The two nodes at which each factor is read."""


def clique_sides(order: int) -> Sides:
    """Every side but (0, 1), turned so that a triangle gives the matrix product ``a_ik b_kj``."""
    return [(v, u) if u == 1 else (u, v) for u, v in combinations(range(order), 2)][1:]


def clique_product(layout: Layout, sides: Sides, factors: Sequence[Tensor]) -> Tensor:
    """Within each graph and channel, on packed rows, in at least single precision."""
    return _Clique.apply(layout, tuple(sides), *map(widen, factors))


def price_clique(pricer: Pricer, order: int, channels: int, like: Tensor) -> Usage:
    """The result and the scratch memory of :func:`clique_product`, but not its factors."""
    census, sides = pricer.census, comb(order, 2)
    if order == 3 and is_compiled(census, like):
        copies = pricer.size(2, 3 * (channels + -channels % WIDTH)) if channels % WIDTH else 0
    else:
        block = max((count * n**2 for n, count in census.groups), default=0)
        summed = max((count * n ** (order - 1) for n, count in census.groups), default=0)
        chunk = min(summed * channels, tile_entries(like.device.type))
        copies = pricer.bytes(sides * block * channels + (1 if order == 3 else 3) * chunk)
    work, size = (sides * census.rows(2) + census.rows(order)) * channels, pricer.size(2, channels)
    widened = (sides - 1) * size if pricer.itemsize < 4 else 0
    return pricer.step(widened + size + copies, widened, sides * size + copies, work)


class _Clique(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: Layout, sides: Sides, *factors: Tensor) -> Tensor:
        ctx.layout, ctx.sides = layout, sides
        ctx.save_for_backward(*factors)
        factors = tuple(factor.detach().contiguous() for factor in factors)
        if len(sides) == 2 and is_compiled(layout.census, factors[0]):
            return compiled_product(layout, sides, factors)
        out = torch.empty_like(factors[0])
        with torch.autocast(out.device.type, enabled=False):
            for target, *blocks in zip(
                *(layout.blocks(t, 2) for t in (out, *factors)), strict=True
            ):
                if target.numel():
                    _equal_sizes(target, sides, blocks)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operands = list(zip([(0, 1), *ctx.sides], [grad, *ctx.saved_tensors], strict=True))

        def gradient(side: tuple[int, ...]) -> Tensor:
            nodes = list(dict.fromkeys([*side, *range(_num_nodes(ctx.sides))]))
            others = [(each, factor) for each, factor in operands if each != side]
            sides = [tuple(map(nodes.index, each)) for each, _ in others]
            return clique_product(ctx.layout, sides, [factor for _, factor in others])

        wanted = zip(ctx.sides, ctx.needs_input_grad[2:], strict=True)
        return None, None, *(gradient(side) if needed else None for side, needed in wanted)


def _num_nodes(sides: Sides) -> int:
    return 1 + max(map(max, sides))


def _equal_sizes(out: Tensor, sides: Sides, blocks: Sequence[Tensor]) -> None:
    """A matrix product sums over the last node. The others are then summed a chunk at a time."""
    (count, n, _, channels), last = out.shape, _num_nodes(sides) - 1
    matrices = {
        (min(u, v), max(u, v)): block.permute(0, 3, 1 + (u > v), 2 - (u > v)).reshape(-1, n, n)
        for (u, v), block in zip(sides, blocks, strict=True)
    }
    matrices = {side: matrix.contiguous() for side, matrix in matrices.items()}
    total = out.new_empty(count * channels, n, n)
    for chosen, rows in _chunks(len(total), n, last, out.device.type):
        part = {
            side: matrix[chosen, rows if side[0] == 0 else slice(None)]
            for side, matrix in matrices.items()
        }
        left = reduce(
            torch.mul, (_on_axes(part[u, last], u, last - 1, last) for u in range(last - 1))
        )
        summed = (left.flatten(1, -2) @ part[last - 1, last].mT).view(left.shape)
        for (u, v), matrix in part.items():
            if v < last:
                summed *= _on_axes(matrix, u, v, last)
        total[chosen, rows] = summed.flatten(3).sum(3) if last > 2 else summed
    out.copy_(total.view(count, channels, n, n).movedim(1, 3))


def _on_axes(matrices: Tensor, u: int, v: int, order: int) -> Tensor:
    """``[count, rows, columns]``, viewed on axes u < v of a tensor of this order."""
    shape = [1] * order
    shape[u], shape[v] = matrices.shape[1:]
    return matrices.view(len(matrices), *shape)


def _chunks(count: int, n: int, order: int, device: str) -> Iterator[tuple[slice, slice]]:
    """Cut ``count`` tensors of this order along that axis and their first."""
    rows = max(tile_entries(device) // n ** (order - 1), 1)
    at_once = max(rows // n, 1)
    for first, row in product(range(0, count, at_once), range(0, n, rows)):
        yield slice(first, first + at_once), slice(row, row + rows)
