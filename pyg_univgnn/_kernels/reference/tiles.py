"""Pool and broadcast along a route, on one *tile*: a box in a tensor that is never stored."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, reduce
from itertools import product
from math import ceil

import torch
from torch import Tensor

from pyg_univgnn._algebra.partitions import Partition, num_blocks, partitions
from pyg_univgnn._algebra.pooling import Pooling, Route
from pyg_univgnn._kernels.reference.tuning import for_cpu

CPU_TILE_ENTRIES = 2**20
"""Large enough to hide the cost of dispatching a tile's operations, small enough for the cache."""

DEVICE_TILE_ENTRIES = 2**25
"""An accelerator needs more work to hide a launch. A tile of float32 takes 128 MiB."""

Blocks = dict[Pooling, Tensor]
"""Pooled forms of equal-sized graphs, as ``[graphs, n, ..., n, C]``."""


@dataclass(frozen=True)
class Tile:
    """A box in the tensors of some equal-sized graphs.

    Every axis is cut at the same places, so a diagonal either crosses the box from corner to
    corner or misses it. ``diagonals`` holds the range of each block for those that cross it.
    """

    graphs: slice
    ranges: tuple[slice, ...]
    diagonals: dict[Partition, tuple[slice, ...]]

    def broadcast(self, route: Route, rank: int, leaves: Blocks) -> Tensor:
        """Return, as a new tensor, the tile of the sum of ``leaves``, the forms of ``rank``."""
        totals = {
            form: self.window(form, block)
            for form, block in leaves.items()
            if form.pattern in self.diagonals
        }
        whole = tuple(range(route.order))
        sides = [side.stop - side.start for side in (self.graphs, *self.ranges)]
        # Each form is added into its parent while both are small. What is left is a list of terms
        # for the tile or one of its diagonals.
        pending = []
        for child, parent, axis in reversed(_steps(route, rank)):
            if child not in totals:
                continue
            piece = totals.pop(child)
            if axis is not None:
                piece = piece.unsqueeze(1 + axis)
            if axis is None or parent.rank == route.order:
                pending.append((child.pattern, piece))
            else:
                totals[parent] = totals[parent] + piece if parent in totals else piece
        # The terms of the whole tile come first. Adding two of them also allocates it.
        first = pending.pop(0)[1].expand(*sides, -1)
        if pending and pending[0][0] == whole:
            tile = (first + pending.pop(0)[1]).contiguous()
        else:
            tile = first.new_empty(first.shape).copy_(first)
        for pattern, piece in pending:
            diagonal(tile, pattern).add_(piece)
        return tile

    def pool_into(self, route: Route, rank: int, tile: Tensor, leaves: Blocks) -> None:
        """Add the tile's share of the route's forms of ``rank`` to ``leaves``."""
        forms = {route.forms(route.order)[0]: tile}
        for child, parent, axis in _steps(route, rank):
            if child.pattern not in self.diagonals:
                continue
            if axis is None:
                forms[child] = diagonal(tile, child.pattern)
            else:
                forms[child] = forms[parent].sum(1 + axis)
            if child in leaves:
                self.window(child, leaves[child]).add_(forms[child])

    def padding(self, absent: Tensor) -> Tensor:
        """Return, in one channel, whether each entry has a node that is ``absent [graphs, n]``."""
        ones = [1] * len(self.ranges)
        sides = (absent[self.graphs, side].unflatten(1, (-1, *ones)) for side in self.ranges)
        return reduce(torch.logical_or, (x.movedim(1, 1 + axis) for axis, x in enumerate(sides)))

    def window(self, form: Pooling, block: Tensor) -> Tensor:
        """Return the part of a pooled form that the tile touches."""
        ranges = self.diagonals[form.pattern]
        return block[(self.graphs, *(ranges[axis] for axis in form.kept))]


@cache
def _steps(route: Route, rank: int) -> list[tuple[Pooling, Pooling, int | None]]:
    """Return each form's ``(child, parent, summed axis)``, from the whole tensor down to ``rank``.

    Forms with fewer sums come first, so every form comes after its parent. A broadcast goes
    backwards, and has added all sums into a diagonal before it adds that into the tile.
    """
    steps = [step for lower in range(rank, route.order) for step in route.steps(lower)]
    steps.sort(key=lambda step: (len(step.child.summed), step.child))
    return [(step.child, step.parent, step.summed_axis) for step in steps]


def tile_entries(device: str) -> int:
    return CPU_TILE_ENTRIES if for_cpu(device) else DEVICE_TILE_ENTRIES


def tiles(n: int, count: int, order: int, channels: int, device: str) -> Iterator[Tile]:
    """Yield tiles that cover ``count`` graphs: each is some small graphs, or a cube of one."""
    if n == 0:
        return
    rows = max(tile_entries(device) // channels, 1)
    cuts, groups = _cut(n, int(rows ** (1 / order))), _cut(count, max(rows // n**order, 1))
    for ranges in product(cuts, repeat=order):
        diagonals = {}
        for pattern in partitions(order):
            tied = tuple(ranges[pattern.index(block)] for block in range(num_blocks(pattern)))
            if all(tied[block] == side for block, side in zip(pattern, ranges, strict=True)):
                diagonals[pattern] = tied
        for graphs in groups:
            yield Tile(graphs, ranges, diagonals)


def _cut(length: int, longest: int) -> list[slice]:
    """Return the fewest ranges of about equal length that cover ``length``."""
    parts = ceil(length / longest)
    return [slice(length * part // parts, length * (part + 1) // parts) for part in range(parts)]


def diagonal(tile: Tensor, pattern: Partition) -> Tensor:
    """Return a view with an axis for each block, which steps along all the axes that it ties."""
    sides, strides = [0] * num_blocks(pattern), [0] * num_blocks(pattern)
    for axis, block in enumerate(pattern, start=1):
        sides[block] = tile.size(axis)
        strides[block] += tile.stride(axis)
    return tile.as_strided(
        (tile.size(0), *sides, tile.size(-1)), (tile.stride(0), *strides, tile.stride(-1))
    )
