"""Pool and broadcast along a route, on one cache-sized tile of a tensor that is never stored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import ceil

from torch import Tensor

from pyg_univgnn.algebra.partitions import Partition, num_blocks, partitions
from pyg_univgnn.algebra.pooling import Pooling, Route
from pyg_univgnn.packed.layout import Layout

TILE_ENTRIES = 2**20
"""Large enough to hide the cost of dispatching a tile's operations, small enough for the cache."""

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

    def broadcast(self, route: Route, leaves: Blocks) -> Tensor:
        """The tile of the sum of all the broadcast leaves, as a new tensor."""
        totals = {
            form: self._window(form, block)
            for form, block in leaves.items()
            if form.pattern in self.diagonals
        }
        (whole,) = route.roots
        sides = [side.stop - side.start for side in (self.graphs, *self.ranges)]
        pending = []
        for child, parent, summed in reversed(route.steps):
            if child not in totals:
                continue
            piece = totals.pop(child)
            if summed is not None:
                piece = piece.unsqueeze(1 + parent.kept.index(summed))
            if parent != whole:
                totals[parent] = totals[parent] + piece if parent in totals else piece
            else:
                pending.append((child.pattern, piece))
        # Pieces that cover the whole tile come before those on diagonals; two make it in one pass.
        first = pending.pop(0)[1].expand(*sides, -1)
        if pending and pending[0][0] == whole.pattern:
            tile = (first + pending.pop(0)[1]).contiguous()
        else:
            tile = first.new_empty(first.shape).copy_(first)
        for pattern, piece in pending:
            _diagonal(tile, pattern).add_(piece)
        return tile

    def pool_into(self, route: Route, tile: Tensor, leaves: Blocks) -> None:
        """Add the tile's share of each pooled form to ``leaves``."""
        forms = {route.roots[0]: tile}
        for child, parent, summed in route.steps:
            if child.pattern not in self.diagonals:
                continue
            if summed is None:
                forms[child] = _diagonal(tile, child.pattern)
            else:
                forms[child] = forms[parent].sum(1 + parent.kept.index(summed))
            if child in leaves:
                self._window(child, leaves[child]).add_(forms[child])

    def _window(self, form: Pooling, block: Tensor) -> Tensor:
        ranges = self.diagonals[form.pattern]
        return block[(self.graphs, *(ranges[axis] for axis in form.kept))]


def by_size(route: Route, layout: Layout, leaves: Sequence[Tensor]) -> list[Blocks]:
    """Views of a route's packed leaves, one set for each distinct graph size."""
    blocks = (
        layout.blocks(leaf, form.rank) for form, leaf in zip(route.leaves, leaves, strict=True)
    )
    return [dict(zip(route.leaves, group, strict=True)) for group in zip(*blocks, strict=True)]


def tiles(n: int, count: int, order: int, channels: int) -> Iterator[Tile]:
    """Cover ``count`` graphs of ``n`` nodes: several small graphs, or a cube of a large one."""
    if n == 0:
        return
    rows = max(TILE_ENTRIES // channels, 1)
    cuts = _cut(n, int(rows ** (1 / order)))
    groups = _cut(count, max(rows // n**order, 1))
    for ranges in product(cuts, repeat=order):
        diagonals = {}
        for pattern in partitions(order):
            tied = tuple(ranges[pattern.index(block)] for block in range(num_blocks(pattern)))
            if all(tied[block] == side for block, side in zip(pattern, ranges, strict=True)):
                diagonals[pattern] = tied
        for graphs in groups:
            yield Tile(graphs, ranges, diagonals)


def _cut(length: int, longest: int) -> list[slice]:
    parts = ceil(length / longest)
    return [slice(length * part // parts, length * (part + 1) // parts) for part in range(parts)]


def _diagonal(tile: Tensor, pattern: Partition) -> Tensor:
    """A view with one axis for each block. Stepping along it steps along all the tied axes."""
    sides, strides = [0] * num_blocks(pattern), [0] * num_blocks(pattern)
    for axis, block in enumerate(pattern, start=1):
        sides[block] = tile.size(axis)
        strides[block] += tile.stride(axis)
    return tile.as_strided(
        (tile.size(0), *sides, tile.size(-1)), (tile.stride(0), *strides, tile.stride(-1))
    )
