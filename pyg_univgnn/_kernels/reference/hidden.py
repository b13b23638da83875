"""Stream a hidden tensor: each tile is computed, pooled at once, and computed again going back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import inf, nan

import torch
from torch import Tensor

from pyg_univgnn._algebra.plan import HiddenPlan
from pyg_univgnn._algebra.pooling import Pooling, Route
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._kernels.pointwise import Activation, from_key, with_gradient
from pyg_univgnn._kernels.reference.maxima import lowest_tie
from pyg_univgnn._kernels.reference.padding import SizeClass, size_classes
from pyg_univgnn._kernels.reference.routes import average, follow
from pyg_univgnn._kernels.reference.tiles import Blocks, Tile, diagonal, tiles


def run(
    plan: HiddenPlan, layout: Layout, act: str, mean: bool, lower: Tensor, pieces: Tensor
) -> tuple[Tensor, Tensor]:
    pieces, rank = _joined(plan, layout, lower, pieces), plan.out_rank
    sums = _Sums(plan, layout, from_key(act), pieces).forward()
    if rank == 1:
        return sums, sums.new_empty(0, 0)
    below = follow(plan.pool, layout, sums, rank, rank - 1)
    return below, average(plan.pool, layout, sums, rank) if mean else sums


def gradient(
    plan: HiddenPlan, layout: Layout, act: str, mean: bool, *tensors: Tensor
) -> tuple[Tensor, Tensor]:
    (lower, pieces, grad, grad_top), rank = tensors, plan.out_rank
    if rank > 1:
        grad = follow(plan.pool, layout, grad, rank - 1, rank)
        grad += average(plan.pool, layout, grad_top, rank) if mean else grad_top
    grad = _Sums(plan, layout, from_key(act), _joined(plan, layout, lower, pieces)).backward(grad)
    if not lower.size(1):
        return torch.empty_like(lower), grad
    return follow(plan.broadcast, layout, grad, plan.in_rank, plan.in_rank - 1), grad


def _joined(plan: HiddenPlan, layout: Layout, lower: Tensor, pieces: Tensor) -> Tensor:
    if not lower.size(1):
        return pieces
    return follow(plan.broadcast, layout, lower, plan.in_rank - 1, plan.in_rank).add_(pieces)


class _Tiled:
    def __init__(self, plan: HiddenPlan, layout: Layout, act: Activation, pieces: Tensor) -> None:
        self.plan, self.layout, self.act, self.pieces = plan, layout, act, pieces.detach()
        self.channels = pieces.size(1) // len(plan.broadcast.forms(plan.in_rank))
        self.classes = size_classes(layout.census, plan.order, self.channels, pieces.device.type)

    def _preactivations(self, size: SizeClass) -> Iterator[tuple[Tile, Tensor]]:
        """Each tile of a size class, with its entries."""
        plan = self.plan
        sources = self._read(size, plan.broadcast, {plan.in_rank: self.pieces})
        for tile in tiles(size.n, size.count, plan.order, self.channels, self.pieces.device.type):
            yield tile, tile.broadcast(plan.broadcast, plan.in_rank, sources)

    def _masked(self, size: SizeClass, tile: Tile, entries: Tensor, value: float) -> Tensor:
        if not size.is_padded:
            return entries
        return entries.masked_fill(tile.padding(size.absent(self.layout)), value)

    def _add_piece_grads(
        self, size: SizeClass, total: Tensor, hidden_grad: Callable[[Tile, Tensor], Tensor]
    ) -> None:
        plan = self.plan
        with self._update(size, plan.broadcast, {plan.in_rank: total}) as targets:
            for tile, preactivation in self._preactivations(size):
                hidden, pull_back = with_gradient(self.act, preactivation)
                grad = self._masked(size, tile, pull_back(hidden_grad(tile, hidden)), 0)
                tile.pool_into(plan.broadcast, plan.in_rank, grad, targets)

    def _read(self, size: SizeClass, route: Route, levels: dict[int, Tensor]) -> Blocks:
        """The forms in each rank's matrix."""
        return self._split(route, [size.read(self.layout, x, rank) for rank, x in levels.items()])

    @contextmanager
    def _update(self, size: SizeClass, route: Route, levels: dict[int, Tensor]) -> Iterator[Blocks]:
        """The same, to be changed in place."""
        blocks = [size.read(self.layout, matrix, rank) for rank, matrix in levels.items()]
        yield self._split(route, blocks)
        for (rank, matrix), block in zip(levels.items(), blocks, strict=True):
            if size.is_padded and rank:
                size.write(self.layout, matrix, block)

    def _split(self, route: Route, blocks: Sequence[Tensor]) -> Blocks:
        return {
            form: part
            for each in blocks
            for form, part in zip(
                route.forms(each.dim() - 2), each.split(self.channels, -1), strict=True
            )
        }

    def _filled(self, rank: int, value: float) -> Tensor:
        width = len(self.plan.pool.forms(rank)) * self.channels
        return self.pieces.new_full((self.layout.num_rows(rank), width), value)


class _Sums(_Tiled):
    """From the pieces to the summed forms of ``plan.out_rank``."""

    def forward(self) -> Tensor:
        plan, total = self.plan, self._filled(self.plan.out_rank, 0)
        for size in self.classes:
            with self._update(size, plan.pool, {plan.out_rank: total}) as targets:
                for tile, preactivation in self._preactivations(size):
                    hidden = self._masked(size, tile, self.act(preactivation), 0)
                    tile.pool_into(plan.pool, plan.out_rank, hidden, targets)
                    del hidden
        return total

    def backward(self, grad: Tensor) -> Tensor:
        total, grad = self.pieces.new_zeros(self.pieces.shape), grad.contiguous()
        for size in self.classes:
            self._backward(size, grad, total)
        return total

    def _backward(self, size: SizeClass, grad: Tensor, total: Tensor) -> None:
        route, rank = self.plan.pool, self.plan.out_rank
        upstream = self._read(size, route, {rank: grad})
        self._add_piece_grads(size, total, lambda tile, _: tile.broadcast(route, rank, upstream))


class Maxima(_Tiled):
    """From the pieces to the maxima of every rank up to ``plan.pool.max_rank``."""

    def forward(self) -> list[Tensor]:
        maxima = [self._filled(rank, -inf) for rank in range(self.plan.pool.max_rank + 1)]
        for size in self.classes:
            with self._update(size, self.plan.pool, dict(enumerate(maxima))) as targets:
                for tile, preactivation in self._preactivations(size):
                    hidden = self._masked(size, tile, self.act(preactivation), -inf)
                    for form, best in _windows(tile, targets):
                        found = _reduce(torch.amax, form, diagonal(hidden, form.pattern))
                        torch.maximum(best, found, out=best)
        return maxima

    def backward(self, outputs: Sequence[Tensor], grads: Sequence[Tensor]) -> Tensor:
        total, bars = self.pieces.new_zeros(self.pieces.shape), list(map(lowest_tie, outputs))
        for size in self.classes:
            self._backward(size, bars, grads, total)
        return total

    def _backward(
        self, size: SizeClass, lowest: Sequence[Tensor], grads: Sequence[Tensor], total: Tensor
    ) -> None:
        bars, shares = (
            self._read(size, self.plan.pool, dict(enumerate(x))) for x in (lowest, grads)
        )

        def winners(tile: Tile, hidden: Tensor) -> Iterator[Tensor]:
            hidden = self._masked(size, tile, hidden, nan)  # Which is above no bar.
            for form, bar in _windows(tile, bars):
                yield diagonal(hidden, form.pattern) >= bar

        # Entries in several tiles may tie, so counting them takes a pass of its own.
        ties = {form: torch.zeros_like(bar) for form, bar in bars.items()}
        for tile, preactivation in self._preactivations(size):
            masks = winners(tile, self.act(preactivation))
            for (form, count), mask in zip(_windows(tile, ties), masks, strict=True):
                count += _reduce(torch.sum, form, mask)
        shares = {form: torch.div(shares[form], tie, out=tie) for form, tie in ties.items()}

        def hidden_grad(tile: Tile, hidden: Tensor) -> Tensor:
            grad, masks = torch.zeros_like(hidden), winners(tile, hidden)
            for (form, share), mask in zip(_windows(tile, shares), masks, strict=True):
                diagonal(grad, form.pattern).addcmul_(share, mask)
            return grad

        self._add_piece_grads(size, total, hidden_grad)


def _windows(tile: Tile, blocks: Blocks) -> Iterator[tuple[Pooling, Tensor]]:
    """The parts of the forms that a tile touches, with an axis of length 1 for each pooled one."""
    for form, block in blocks.items():
        if form.pattern in tile.diagonals:
            window = tile.window(form, block)
            for axis in form.summed:
                window = window.unsqueeze(1 + axis)
            yield form, window


def _reduce(reduction: Callable[..., Tensor], form: Pooling, entries: Tensor) -> Tensor:
    # Given no axes, torch would reduce them all.
    axes = [1 + axis for axis in form.summed]
    return reduction(entries, axes, keepdim=True) if axes else entries
